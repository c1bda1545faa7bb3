//! From a place in a binary to a function, a source line and code.
//!
//! Everything loads on first use. A failure stands only until [`Symbols::retry`], and what no
//! process uses any more can be let go.

mod budget;
mod code;
mod compilers;
mod debug_info;
mod debuginfod;
pub mod demangle;
mod description;
pub mod disassemble;
mod dso;
mod dwarf;
mod elf;
mod embedded;
mod go_table;
mod identity;
pub mod image;
mod inlined;
pub mod jit;
mod jit_files;
mod kernel;
mod lack;
mod load;
mod locate;
mod lookup;
pub mod pieces;
mod pinned;
mod plt;
mod section;
pub mod sites;
mod source_files;
pub mod spelling;
mod split;
mod table;
mod text_tables;
pub mod unwind;

use std::cell::{Cell, OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use log::warn;

pub use budget::Budget;
pub use code::FunctionCode;
pub use compilers::JitSearch;
pub use debuginfod::Debuginfod;
pub use description::{Description, DsoId, Inode, Origin, Place};
pub use dso::Dso;
use dso::Loaded;
pub use dwarf::{Scope, SourceLine};
pub use identity::Provenance;
use jit::{JitOptions, Reuse};
use jit_files::Authors;
use kernel::{Kernel, Vmlinux};
pub use lack::Lack;
pub use locate::{Sources, User};
pub use lookup::{SymbolId, Unreadable};
use pinned::PinnedBinaries;
pub use source_files::SourceFiles;

use crate::format::names::{self, Fact};
use crate::host::procfs;

/// The memory that the names in a recording may take.
const MAX_EMBEDDED_BYTES: usize = 512 << 20;

pub struct Symbols {
    sources: Sources,
    pub provenance: Provenance,
    pub kernel: Kernel,
    vmlinux: OnceCell<Option<Vmlinux>>,
    dsos: HashMap<DsoId, Box<Dso>>,
    unknown: Dso,
    /// The latest DSO of each description.
    by_description: HashMap<Description, DsoId>,
    last_id: DsoId,
    /// Those whose files are open, oldest first.
    open: RefCell<VecDeque<DsoId>>,
    /// Since the last look for what is idle.
    newly_opened: Cell<usize>,
    pinned: PinnedBinaries,
    pub jit_options: JitOptions,
    pub jit_budgets: jit::Budgets,
    authors: Authors,
    /// Whether the recording has a [`crate::format::note::Note::NamesMayBeLate`].
    pub expects_late_names: bool,
    /// While recording.
    jit_names_read: RefCell<HashSet<DsoId>>,
    /// Those of them that have changed since they were last asked for.
    renamed: HashSet<DsoId>,
    /// Those that are yet to take effect.
    reuses: BinaryHeap<Reverse<(Reuse, DsoId)>>,
    has_warned_of_clock: bool,
    /// For the binaries that were looked at.
    runtimes: HashMap<Description, Option<jit::Runtime>>,
    embedded_bytes: usize,
    /// What the DSOs take before anything is read of them.
    description_bytes: usize,
    warnings: Cell<u32>,
}

/// A path is kept as the key too, and in part as the short name.
fn bytes_of(description: &Description) -> usize {
    size_of::<(Dso, Description)>() + 3 * description.path.len()
}

impl Symbols {
    pub fn new(sources: Sources) -> Self {
        let unknown =
            Description { path: b"[unknown]".into(), origin: Origin::Anonymous, build_id: None };
        Self {
            sources,
            provenance: Provenance::Unknown,
            kernel: Kernel::default(),
            vmlinux: OnceCell::new(),
            dsos: HashMap::default(),
            unknown: Dso::new(unknown),
            by_description: HashMap::default(),
            last_id: DsoId::UNKNOWN,
            open: RefCell::default(),
            newly_opened: Cell::new(0),
            pinned: PinnedBinaries::default(),
            jit_options: JitOptions::default(),
            jit_budgets: jit::Budgets::while_reading(),
            authors: Authors::default(),
            expects_late_names: false,
            jit_names_read: RefCell::default(),
            renamed: HashSet::default(),
            reuses: BinaryHeap::new(),
            has_warned_of_clock: false,
            runtimes: HashMap::default(),
            embedded_bytes: 0,
            description_bytes: 0,
            warnings: Cell::new(0),
        }
    }

    /// The DSO of a mapping that `user` made at `time`.
    pub fn register(&mut self, description: Description, user: Option<User>, time: u64) -> DsoId {
        let known = self.by_description.get(&description).copied();
        if let (Some(id), Some(user)) = (known, &user) {
            self.dso(id).add_user(user.clone());
        }
        let id = known.filter(|&id| self.is_unchanged(self.dso(id)));
        let id = id.unwrap_or_else(|| self.add(description, user));
        if let Some(dso) = self.dsos.get_mut(&id) {
            dso.first_mapped.get_or_insert(time);
            // The new user may reach what the others did not.
            if dso.loaded.has_failed.get() && dso.loaded.names.get().is_none_or(Option::is_none) {
                dso.loaded = Loaded::default();
            }
        }
        id
    }

    fn add(&mut self, description: Description, user: Option<User>) -> DsoId {
        let (id, dso) = (self.next_id(), Dso::new(description.clone()));
        dso.users.borrow_mut().extend(user);
        self.description_bytes += bytes_of(&description);
        self.dsos.insert(id, Box::new(dso));
        self.by_description.insert(description, id);
        id
    }

    /// What all DSOs would take before anything is read of them, if this one is new.
    pub fn bytes_if_new(&self, description: &Description) -> Option<usize> {
        let is_new = !self.by_description.contains_key(description);
        is_new.then(|| self.description_bytes + bytes_of(description))
    }

    /// Takes in the body of a note with names. Returns the DSO that they are of.
    pub fn learn_names(&mut self, body: &[u8]) -> Option<DsoId> {
        let (subject, items) =
            names::parse(body).filter(|_| self.embedded_bytes <= MAX_EMBEDDED_BYTES)?;
        let description = Description::of_subject(&subject)?;
        let known = self.by_description.get(&description).copied();
        let id = known.unwrap_or_else(|| self.add(description, None));
        let embedded = self.dsos.get_mut(&id)?.embedded.get_or_insert_with(|| {
            self.embedded_bytes += size_of::<(Dso, embedded::Embedded)>() + 3 * subject.path.len();
            Box::default()
        });
        self.embedded_bytes += items.map(|(range, fact)| embedded.add(range, fact)).sum::<usize>();
        self.reuses.extend(embedded.compiled.reuses.drain(..).map(|reuse| Reverse((reuse, id))));
        if self.embedded_bytes > MAX_EMBEDDED_BYTES {
            warn!(
                "the recording's own names take more than {} MiB, so the rest are left to its \
                 binaries; record in parts with --switch-output",
                MAX_EMBEDDED_BYTES >> 20
            );
        }
        Some(id)
    }

    /// As if the recording carried it. The caller keeps it bounded, with `forget`.
    pub fn state_fact(&mut self, id: DsoId, range: Range<u64>, fact: Fact) -> usize {
        self.dsos
            .get_mut(&id)
            .map_or(0, |dso| dso.embedded.get_or_insert_default().add(range, fact))
    }

    pub fn forget(&mut self, id: DsoId) {
        self.dsos.remove(&id);
        self.by_description.retain(|_, known| *known != id);
    }

    #[inline]
    pub fn embeds_any_names(&self) -> bool {
        self.embedded_bytes > 0
    }

    /// Whether names were looked for while recording, even if none was found.
    fn had_names_recorded(&self) -> bool {
        self.embeds_any_names() || self.expects_late_names
    }

    /// See [`Sources::is_sealed`].
    pub fn is_sealed(&self) -> bool {
        self.sources.is_sealed
    }

    fn next_id(&mut self) -> DsoId {
        loop {
            self.last_id = DsoId(self.last_id.0.wrapping_add(1));
            if !self.has(self.last_id) {
                return self.last_id;
            }
        }
    }

    /// Whether a new mapping of a file shows what was read of it.
    fn is_unchanged(&self, dso: &Dso) -> bool {
        let Some(read) = dso.version.get().filter(|_| self.provenance.is_live()) else {
            return true;
        };
        self.present_version(dso).is_some_and(|present| read.is_certainly(&present))
    }

    pub fn has(&self, id: DsoId) -> bool {
        id == DsoId::UNKNOWN || self.dsos.contains_key(&id)
    }

    /// One that is forgotten is the unknown one.
    #[inline]
    pub fn dso(&self, id: DsoId) -> &Dso {
        self.dsos.get(&id).map_or(&self.unknown, |dso| dso)
    }

    pub fn dsos(&self) -> impl Iterator<Item = &Dso> {
        self.dsos.values().map(|dso| &**dso).chain([&self.unknown])
    }

    /// Has what could not be read be tried again when it is next needed.
    pub fn retry(&mut self) {
        for dso in self.dsos.values_mut().filter(|dso| dso.loaded.has_failed.get()) {
            dso.loaded = Loaded::default();
        }
        self.drop_closed_from_open();
    }

    /// Forgets all other DSOs, but for those whose names the recording will not give again.
    pub fn retain(&mut self, is_mapped: impl Fn(DsoId) -> bool) {
        self.dsos.retain(|&id, dso| is_mapped(id) || dso.embedded.is_some());
        self.by_description.retain(|_, id| self.dsos.contains_key(id));
        self.description_bytes = self.dsos.values().map(|dso| bytes_of(&dso.description)).sum();
        // A dump can claim any time, so their turn may never come.
        self.reuses.retain(|Reverse((_, id))| self.dsos.contains_key(id));
        self.drop_closed_from_open();
    }

    /// Lets go of the files and tables that nothing has needed since the last call, unless a
    /// running process still has them. No record tells of an unmapping, so /proc is asked.
    pub fn close_idle(&mut self) {
        self.newly_opened.set(0);
        for dso in self.dsos.values_mut().filter(|dso| dso.loaded.holds_anything()) {
            let is_needed = dso.loaded.was_used.take()
                || match dso.description.origin {
                    Origin::File { .. } => dso.users.get_mut().iter().any(User::still_maps_a_file),
                    Origin::Jit(pid) => procfs::exists(pid.main_thread()),
                    _ => true,
                };
            if !is_needed || !dso.loaded.is_intact() {
                dso.loaded = Loaded::default();
            }
        }
        self.drop_closed_from_open();
    }

    /// Whether so many binaries were opened that `close_idle` should not wait.
    #[inline]
    pub fn has_opened_many(&self) -> bool {
        self.newly_opened.get() >= 32
    }

    fn drop_closed_from_open(&self) {
        self.open.borrow_mut().retain(|&id| self.is_open(id));
    }

    fn is_open(&self, id: DsoId) -> bool {
        self.dso(id).loaded.files.borrow().is_some()
    }

    /// Takes the pages of a DSO's files out of the resident set.
    pub fn release_pages(&self, id: DsoId) {
        self.dso(id).loaded.release_pages();
    }

    /// The recording may make that needless.
    pub fn prefetch_kernel(&self) {
        if !self.embeds_any_names() && !self.is_sealed() || self.sources.name_the_kernel() {
            self.kernel.prefetch(&self.sources);
        }
    }

    /// Whether a place of the DSO that has no symbol now may get one.
    pub fn may_gain_names(&self, id: DsoId) -> bool {
        let dso = self.dso(id);
        dso.loaded.has_failed.get() || matches!(dso.description.origin, Origin::Jit(_))
    }
}
