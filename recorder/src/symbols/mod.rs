//! Resolves a [`Place`] in a binary to its function, its source line and its machine code.
//!
//! [`Symbols`] owns a [`Dso`] for each binary. A binary is identified by its build id, or else by
//! its device and inode (see [`identity`]). Its files and tables are loaded on first use, and freed
//! by [`Symbols::close_idle`] once they are idle.
//!
//! A failure to read a binary is never taken to mean that it has no symbols. The binary is tried
//! again when a process maps it, and after [`Symbols::retry`].

mod budget;
mod code;
mod compilers;
mod data;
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
mod load;
mod locate;
mod lookup;
mod missing_info;
mod pinned;
mod plt;
pub mod range_map;
mod section;
pub mod sites;
mod source_files;
pub mod spelling;
mod split;
pub mod startup;
mod table;
mod text_tables;
pub mod types;
pub mod unwind;
pub mod variables;

use std::cell::{Cell, OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use log::warn;

pub use budget::Budget;
pub use code::FunctionCode;
pub use compilers::JitSearch;
pub use debug_info::GoFunctions;
pub use debuginfod::Debuginfod;
pub use description::{Description, DsoId, Inode, Origin, Place};
pub use dso::Dso;
use dso::Loaded;
pub use dwarf::{FunctionScope, SourceLine};
pub use identity::Provenance;
use jit::{JitOptions, Reuse};
use jit_files::Authors;
use kernel::{Kernel, Vmlinux};
pub use locate::{Mapper, SymbolSources};
pub use lookup::{SymbolId, Unreadable};
pub use missing_info::MissingInfo;
use pinned::PinnedBinaries;
pub use source_files::SourceFiles;

use crate::format::names::{self, Property};
use crate::host::procfs;

/// The limit on the memory for the names that are embedded in a recording.
const MAX_EMBEDDED_BYTES: usize = 512 << 20;

/// All the DSOs of one recording, and what has been read of them.
pub struct Symbols {
    sources: SymbolSources,
    pub provenance: Provenance,
    pub kernel: Kernel,
    vmlinux: OnceCell<Option<Vmlinux>>,
    dsos: HashMap<DsoId, Box<Dso>>,
    unknown: Dso,
    /// The latest DSO with each description.
    by_description: HashMap<Description, DsoId>,
    last_id: DsoId,
    /// The DSOs whose files are open, oldest first.
    open: RefCell<VecDeque<DsoId>>,
    /// How many binaries were opened since the last [`Self::close_idle`].
    newly_opened: Cell<usize>,
    pinned: PinnedBinaries,
    pub jit_options: JitOptions,
    pub jit_budgets: jit::Budgets,
    authors: Authors,
    /// Whether the recording has a [`crate::format::note::Note::NamesMayBeLate`].
    pub expects_late_names: bool,
    /// The JIT DSOs whose map or dump has been loaded, and is followed as it grows. Only used while
    /// recording.
    jit_names_read: RefCell<HashSet<DsoId>>,
    /// The JIT DSOs whose names have changed since the last [`Self::follow_jit_maps`].
    jit_names_changed: HashSet<DsoId>,
    /// The reuses of addresses by JIT code that have yet to take effect, earliest first.
    reuses: BinaryHeap<Reverse<(Reuse, DsoId)>>,
    has_warned_of_clock: bool,
    /// The JIT runtime, if any, that was found in each binary that has been examined.
    runtimes: HashMap<Description, Option<jit::Runtime>>,
    /// Roughly the memory that the embedded names take.
    embedded_bytes: usize,
    /// The sum of [`base_bytes_of`] over all DSOs.
    description_bytes: usize,
    /// How many warnings about individual DSOs there have been.
    warnings: Cell<u32>,
}

/// The memory that a DSO takes before anything is read of it. Its path is stored up to three times:
/// in the DSO, in the key of `by_description`, and in part as the short name.
fn base_bytes_of(description: &Description) -> usize {
    size_of::<(Dso, Description)>() + 3 * description.path.len()
}

impl Symbols {
    pub fn new(sources: SymbolSources) -> Self {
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
            jit_names_changed: HashSet::default(),
            reuses: BinaryHeap::new(),
            has_warned_of_clock: false,
            runtimes: HashMap::default(),
            embedded_bytes: 0,
            description_bytes: 0,
            warnings: Cell::new(0),
        }
    }

    /// Returns the DSO for a mapping that `mapper` made at `time`. A new DSO is added if the
    /// description is new, or if its file may have changed since it was read.
    pub fn register(
        &mut self,
        description: Description,
        mapper: Option<Mapper>,
        time: u64,
    ) -> DsoId {
        let known = self.by_description.get(&description).copied();
        if let (Some(id), Some(mapper)) = (known, &mapper) {
            self.dso(id).add_mapper(mapper.clone());
        }
        let id = known.filter(|&id| self.is_unchanged(self.dso(id)));
        let id = id.unwrap_or_else(|| self.add(description, mapper));
        if let Some(dso) = self.dsos.get_mut(&id) {
            dso.first_mapped.get_or_insert(time);
            // The binary may be reachable through this process, so loading is tried again.
            if dso.loaded.has_failed.get() && dso.loaded.names.get().is_none_or(Option::is_none) {
                dso.loaded = Loaded::default();
            }
        }
        id
    }

    fn add(&mut self, description: Description, mapper: Option<Mapper>) -> DsoId {
        let id = self.next_id();
        let dso = Dso::new(description.clone());
        dso.mappers.borrow_mut().extend(mapper);
        self.description_bytes += base_bytes_of(&description);
        self.dsos.insert(id, Box::new(dso));
        self.by_description.insert(description, id);
        id
    }

    /// The memory that all DSOs would take with this one added, before anything is read of them.
    /// `None` if the description is already known.
    pub fn bytes_if_new(&self, description: &Description) -> Option<usize> {
        let is_new = !self.by_description.contains_key(description);
        is_new.then(|| self.description_bytes + base_bytes_of(description))
    }

    /// Stores the embedded names from the body of a note. Returns the DSO that they belong to.
    pub fn learn_names(&mut self, body: &[u8]) -> Option<DsoId> {
        if self.embedded_bytes > MAX_EMBEDDED_BYTES {
            return None;
        }
        let (subject, items) = names::parse(body)?;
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

    /// Adds a fact to a DSO as if the recording had embedded it, and returns about how much memory
    /// that takes. It does not count against [`MAX_EMBEDDED_BYTES`], so the caller must bound the
    /// memory with [`Self::forget`].
    pub fn add_embedded_fact(&mut self, id: DsoId, range: Range<u64>, fact: Property) -> usize {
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

    /// Whether the recording is the only source of symbols, so that no file is opened.
    pub fn is_recording_only(&self) -> bool {
        self.sources.is_recording_only
    }

    fn next_id(&mut self) -> DsoId {
        loop {
            self.last_id = DsoId(self.last_id.0.wrapping_add(1));
            if !self.has(self.last_id) {
                return self.last_id;
            }
        }
    }

    /// Whether a new mapping of the DSO's file has the contents that were read earlier. This is
    /// only checked while recording, and for a file without a build id.
    fn is_unchanged(&self, dso: &Dso) -> bool {
        if !self.provenance.is_live() {
            return true;
        }
        let Some(read) = dso.version.get() else { return true };
        self.current_version(dso).is_some_and(|current| read.is_certainly_same_as(&current))
    }

    pub fn has(&self, id: DsoId) -> bool {
        id == DsoId::UNKNOWN || self.dsos.contains_key(&id)
    }

    /// Returns the `[unknown]` DSO for the id of a DSO that has been forgotten.
    #[inline]
    pub fn dso(&self, id: DsoId) -> &Dso {
        self.dsos.get(&id).map_or(&self.unknown, |dso| dso)
    }

    pub fn dsos(&self) -> impl Iterator<Item = &Dso> {
        self.dsos.values().map(|dso| &**dso).chain([&self.unknown])
    }

    /// Resets the DSOs that could not be read, so that they are tried again when next needed.
    pub fn retry(&mut self) {
        for dso in self.dsos.values_mut().filter(|dso| dso.loaded.has_failed.get()) {
            dso.loaded = Loaded::default();
        }
        self.drop_closed_from_open();
    }

    /// Forgets the DSOs that are not mapped. Those with embedded names stay, since the recording
    /// will not repeat the names.
    pub fn retain(&mut self, is_mapped: impl Fn(DsoId) -> bool) {
        self.dsos.retain(|&id, dso| is_mapped(id) || dso.embedded.is_some());
        self.by_description.retain(|_, id| self.dsos.contains_key(id));
        self.description_bytes =
            self.dsos.values().map(|dso| base_bytes_of(&dso.description)).sum();
        // A jitdump can claim any time, so a reuse might otherwise stay queued forever.
        self.reuses.retain(|Reverse((_, id))| self.dsos.contains_key(id));
        self.drop_closed_from_open();
    }

    /// Frees the files and tables of each DSO that has not been used since the last call, unless a
    /// running process still maps it. perf has no record for `munmap`, so /proc is consulted.
    ///
    /// A DSO whose file was overwritten in place is freed in any case.
    pub fn close_idle(&mut self) {
        self.newly_opened.set(0);
        for dso in self.dsos.values_mut().filter(|dso| dso.loaded.has_anything_loaded()) {
            let is_needed = dso.loaded.was_used.take()
                || match dso.description.origin {
                    Origin::File { .. } => {
                        dso.mappers.get_mut().iter().any(Mapper::still_maps_a_file)
                    }
                    Origin::Jit(pid) => procfs::exists(pid.main_thread()),
                    _ => true,
                };
            if !is_needed || !dso.loaded.is_intact() {
                dso.loaded = Loaded::default();
            }
        }
        self.drop_closed_from_open();
    }

    /// Whether enough binaries have been opened that [`Self::close_idle`] should be called early.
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

    /// Starts reading kallsyms in the background, unless the kernel's symbols are expected to come
    /// from the recording.
    pub fn prefetch_kernel(&self) {
        if !self.embeds_any_names() && !self.is_recording_only()
            || self.sources.override_kernel_symbols()
        {
            self.kernel.prefetch(&self.sources);
        }
    }

    /// Whether a place in the DSO that has no symbol now may get one later.
    pub fn may_gain_names(&self, id: DsoId) -> bool {
        let dso = self.dso(id);
        dso.loaded.has_failed.get() || matches!(dso.description.origin, Origin::Jit(_))
    }
}
