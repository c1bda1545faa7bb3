//! From a place in a binary to a function, a source line and code.
//!
//! Everything loads on first use. A failure stands only until [`Symbols::retry`], and what no
//! process uses any more can be let go.

pub mod demangle;
mod description;
pub mod disassemble;
mod dso;
mod dwarf;
mod elf;
mod identity;
pub mod image;
mod inlined;
mod kernel;
mod load;
mod locate;
mod plt;
mod section;
pub mod spelling;
mod table;
mod text_tables;
pub mod unwind;

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

pub use description::{Description, DsoId, Inode, Origin, Place};
pub use dso::Dso;
use dso::{Loaded, Names};
use dwarf::Dwarf;
pub use dwarf::{Scope, SourceLine};
pub use identity::Provenance;
use image::Image;
use kernel::{Kernel, Vmlinux};
pub use locate::{Sources, User};

use crate::format::Pid;
use crate::host::procfs;

/// It holds until its DSO is let go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SymbolId {
    pub dso: DsoId,
    index: u32,
}

/// A DSO's symbols could not be read. A later attempt may succeed.
#[derive(Debug)]
pub struct Unreadable;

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
    /// Each with its process, and its length when it was read.
    jit_maps_read: RefCell<Vec<(DsoId, Pid, u64)>>,
    warnings: Cell<u32>,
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
            unknown: Dso::new(unknown, 0),
            by_description: HashMap::default(),
            last_id: DsoId::UNKNOWN,
            open: RefCell::default(),
            newly_opened: Cell::new(0),
            jit_maps_read: RefCell::default(),
            warnings: Cell::new(0),
        }
    }

    /// The DSO of a mapping that `user` made at `time`.
    pub fn register(&mut self, description: Description, user: Option<User>, time: u64) -> DsoId {
        if let Some(&id) = self.by_description.get(&description) {
            if let Some(user) = &user {
                self.dso(id).add_user(user.clone());
            }
            if self.is_unchanged(self.dso(id)) {
                self.give_another_chance(id);
                return id;
            }
        }
        let dso = Dso::new(description.clone(), time);
        dso.users.borrow_mut().extend(user);
        let id = self.next_id();
        self.dsos.insert(id, Box::new(dso));
        self.by_description.insert(description, id);
        id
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

    /// The new user may reach what the others did not.
    fn give_another_chance(&mut self, id: DsoId) {
        if let Some(dso) = self.dsos.get_mut(&id)
            && dso.loaded.has_failed.get()
            && dso.loaded.names.get().is_none_or(Option::is_none)
        {
            dso.loaded = Loaded::default();
        }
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

    /// Has the JIT maps that changed since they were read be read again. Returns their DSOs.
    pub fn forget_grown_jit_maps(&mut self) -> Vec<DsoId> {
        let mut grown = Vec::new();
        self.jit_maps_read.get_mut().retain(|&(id, pid, len)| {
            let Some(dso) = self.dsos.get_mut(&id) else { return false };
            if self.sources.jit_map(pid).is_some_and(|file| load::file_len(&file) != len) {
                dso.loaded = Loaded::default();
                grown.push(id);
            }
            dso.loaded.holds_anything() && procfs::exists(pid.main_thread())
        });
        grown
    }

    /// Forgets all other DSOs.
    pub fn retain(&mut self, is_mapped: impl Fn(DsoId) -> bool) {
        self.dsos.retain(|&id, _| is_mapped(id));
        self.by_description.retain(|_, id| self.dsos.contains_key(id));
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

    pub fn prefetch_kernel(&self) {
        self.kernel.prefetch(&self.sources);
    }

    /// Whether a place of the DSO that has no symbol now may get one.
    pub fn may_gain_names(&self, id: DsoId) -> bool {
        let dso = self.dso(id);
        dso.loaded.has_failed.get() || matches!(dso.description.origin, Origin::Jit(_))
    }

    /// Visits the offsets and the raw name of each symbol of a DSO. After a failure, those that
    /// were visited are not to be trusted.
    pub fn for_each_symbol(
        &self,
        id: DsoId,
        mut visit: impl FnMut(Range<u64>, &[u8]),
    ) -> Result<(), Unreadable> {
        let dso = self.dso(id);
        let Names { table, shift } =
            self.names(id).filter(|_| !dso.loaded.has_failed.get()).ok_or(Unreadable)?;
        for entry in table.entries() {
            visit(
                entry.start.wrapping_add(*shift)..entry.range().end.wrapping_add(*shift),
                table.raw_name(entry),
            );
        }
        let was_rewritten = dso.version.get().is_some_and(|read| {
            self.present_version(dso).is_some_and(|present| !read.may_be(&present))
        });
        dso.loaded.has_failed.set(was_rewritten || !dso.loaded.is_intact());
        table.release_pages();
        if dso.loaded.has_failed.get() { Err(Unreadable) } else { Ok(()) }
    }

    pub fn symbol_at(&self, place: Place) -> Option<SymbolId> {
        let Names { table, shift } = self.names(place.dso)?;
        Some(SymbolId {
            dso: place.dso,
            index: table.find(place.offset.wrapping_sub(*shift))? as u32,
        })
    }

    fn entry(&self, symbol: SymbolId) -> Option<(&Names, &table::Entry)> {
        let names = self.names(symbol.dso)?;
        Some((names, names.table.entries().get(symbol.index as usize)?))
    }

    /// The offsets that a symbol covers.
    pub fn range(&self, symbol: SymbolId) -> Range<u64> {
        let Some((Names { shift, .. }, entry)) = self.entry(symbol) else { return 0..0 };
        entry.start.wrapping_add(*shift)..entry.range().end.wrapping_add(*shift)
    }

    pub fn raw_name(&self, symbol: SymbolId) -> &[u8] {
        self.entry(symbol).map_or(&[], |(names, entry)| names.table.raw_name(entry))
    }

    pub fn name(&self, symbol: SymbolId) -> Cow<'_, [u8]> {
        demangle::demangle(self.raw_name(symbol))
    }

    fn vmlinux(&self) -> Option<&Vmlinux> {
        self.vmlinux.get_or_init(|| self.kernel.vmlinux(&self.sources)).as_ref()
    }

    /// The image that holds a place's code, and the address that it gives the place.
    pub fn code_at(&self, place: Place) -> Option<(Arc<Image>, u64)> {
        if self.dso(place.dso).description.origin == Origin::Kernel {
            let Vmlinux { image, names } = self.vmlinux()?;
            return Some((Arc::clone(image), place.offset.wrapping_sub(names.shift)));
        }
        let binary = Arc::clone(&self.files(place.dso)?.binary);
        binary.address_of(place.offset).map(|address| (binary, address))
    }

    /// Whether the code just before a place may be a call. `None` if it cannot be read.
    pub fn follows_call(&self, place: Place) -> Option<bool> {
        let binary = &self.files(place.dso)?.binary;
        let code = binary.bytes().get(..place.offset as usize)?.last_chunk()?;
        Some(binary.architecture()?.may_end_with_call(u64::from_le_bytes(*code)))
    }

    pub fn line_at(&self, place: Place) -> Option<SourceLine> {
        let (dwarf, address) = self.dwarf_at(place)?;
        dwarf.line(address)
    }

    /// The functions that are active at a place, innermost first. Empty without DWARF.
    pub fn scopes_at(&self, place: Place) -> Vec<Scope> {
        self.dwarf_at(place).map(|(dwarf, address)| dwarf.scopes(address)).unwrap_or_default()
    }

    /// The offsets at which the functions that `choose` picks by their raw names are inlined. Each
    /// of those names must hold one of `clues`. Nothing stays loaded.
    pub fn inlined<T: Copy>(
        &self,
        id: DsoId,
        clues: &[&str],
        choose: impl FnMut(&[u8]) -> Option<T>,
    ) -> Vec<(Range<u64>, T)> {
        let (binary, kernel_shift) = match (self.dso(id).description.origin, self.files(id)) {
            (Origin::Kernel, _) if let Some(vmlinux) = self.vmlinux() => {
                (Arc::clone(&vmlinux.image), Some(vmlinux.names.shift))
            }
            (_, Some(files)) => (Arc::clone(&files.binary), None),
            _ => return Vec::new(),
        };
        let Some(debug) = self.with_debug_info(id, &binary) else { return Vec::new() };
        let to_offsets = |(addresses, value): (Range<u64>, T)| {
            let start = match kernel_shift {
                Some(shift) => addresses.start.wrapping_add(shift),
                None => binary.offset_of(addresses.start)?,
            };
            Some((start..start.checked_add(addresses.end - addresses.start)?, value))
        };
        let found = inlined::find(&debug, &self.sources, clues, choose);
        debug.release_pages();
        found.into_iter().filter_map(to_offsets).collect()
    }

    fn with_debug_info(&self, id: DsoId, binary: &Arc<Image>) -> Option<Arc<Image>> {
        let debug = self.files(id).and_then(|files| files.debug.clone());
        debug.into_iter().chain([Arc::clone(binary)]).find(|image| image.has_section(".debug_info"))
    }

    fn dwarf_at(&self, place: Place) -> Option<(&Dwarf, u64)> {
        let (binary, address) = self.code_at(place)?;
        let open = || Dwarf::open(self.with_debug_info(place.dso, &binary)?, &self.sources);
        let dwarf = self.dso(place.dso).loaded.dwarf.get_or_init(open);
        Some((dwarf.as_ref()?, address))
    }
}
