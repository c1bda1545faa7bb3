//! Opens a DSO's files and loads its symbols, when they are first needed.

use std::rc::Rc;
use std::sync::Arc;

use log::warn;

use super::budget::{Account, OverBudget};
use super::description::{Description, DsoId, Origin};
use super::dso::{Dso, DsoNames, Files};
use super::identity::FileVersion;
use super::image::Image;
use super::locate::{self, Found, Wanted};
use super::table::SymbolTable;
use super::{Symbols, Unreadable, elf};
use crate::format::side_band::BuildId;
use crate::host::running_kernel;
use crate::mapped::Mapped;
use crate::text::printable;

/// Beyond this many open binaries, the oldest is closed until it is needed again.
const MAX_OPEN_BINARIES: usize = 1024;
/// The limit on warnings about individual DSOs.
pub(super) const MAX_WARNINGS: u32 = 20;

fn symbol_table(Files { binary, debug, .. }: &Files) -> Result<SymbolTable, OverBudget> {
    let mut table = elf::symbols(binary, debug.as_ref())?;
    let accounts = debug.iter().chain([binary]).map(|image| image.account());
    let account = accounts.min_by_key(Account::room).unwrap_or_default();
    if Mapped::are_many() {
        // The table then does not keep its files mapped.
        table.copy_names(account.room() / 2);
    }
    table.charge_to(&account).map(|()| table)
}

impl Symbols {
    /// A DSO's symbols, which are loaded on first use. `None` if they cannot be read at present.
    pub(super) fn names(&self, id: DsoId) -> Option<&DsoNames> {
        let loaded = &self.dso(id).loaded;
        loaded.was_used.set(true);
        let load = || {
            let names = self.load_names(id);
            // A DSO that is over budget is not marked for a retry, which would cost as much and
            // fail again.
            loaded.has_failed.set(names.is_none() && !loaded.is_over_budget.get());
            names
        };
        loaded.names.get_or_init(load).as_ref()
    }

    fn load_names(&self, id: DsoId) -> Option<DsoNames> {
        let dso = self.dso(id);
        let Description { path, origin, build_id } = &dso.description;
        let is_embedded = self.embedded(id).is_some();
        match *origin {
            Origin::Jit(_) if self.is_recording_only() => {
                Some(DsoNames::Jit(self.empty_jit_names()))
            }
            Origin::Kernel | Origin::Module { .. } if self.is_recording_only() => None,
            Origin::File { .. } | Origin::Vdso { .. } => {
                let files = self.files_or_stand_in(id)?;
                self.within_budget(id, || symbol_table(&files)).ok().map(DsoNames::from)
            }
            // A missing JIT map is no failure: the code has no symbols, as in a stripped binary.
            Origin::Jit(pid) => Some(self.load_jit_names(id, pid)),
            Origin::Kernel => self.kernel.names(&self.sources, is_embedded).map(DsoNames::Table),
            Origin::Module { start } => (self.kernel)
                .module_names(&self.sources, &dso.short_name, start, *build_id, is_embedded)
                .map(DsoNames::Table),
            Origin::Generated { start, len } => {
                let mut table = SymbolTable::default();
                let entry = table.entry_named(start, len, path);
                table.extend(vec![entry]);
                Some(table.into())
            }
            Origin::Interpreted(_) | Origin::Anonymous => Some(SymbolTable::default().into()),
        }
    }

    /// Runs `work`, which reads a DSO's files. If their owner's share of the budget is too small,
    /// this fails, and so does every later call until the DSO is unloaded.
    pub(super) fn within_budget<T>(
        &self,
        id: DsoId,
        work: impl FnOnce() -> Result<T, OverBudget>,
    ) -> Result<T, Unreadable> {
        let dso = self.dso(id);
        if dso.loaded.is_over_budget.get() {
            return Err(Unreadable);
        }
        self.sources.budget.watch(work).flatten().map_err(|OverBudget| {
            dso.loaded.is_over_budget.set(true);
            if !dso.was_warned_of.replace(true) && self.count_warning() < MAX_WARNINGS {
                warn!(
                    "{} is not read, since its owner's binaries would take too much memory; to \
                     symbolize it, record its process alone with -p",
                    printable(&dso.description.path)
                );
            }
            Unreadable
        })
    }

    /// Counts a warning about an individual DSO. Returns how many there were before it.
    pub(super) fn count_warning(&self) -> u32 {
        self.warnings.replace(self.warnings.get().saturating_add(1))
    }

    /// The DSO's open files. `None` if it is not a file, or its binary cannot be opened at present.
    pub(super) fn files(&self, id: DsoId) -> Option<Rc<Files>> {
        self.files_or_stand_in(id).filter(|files| !files.binary.is_stand_in())
    }

    /// Like [`Self::files`], but a debug file may stand in for a missing binary.
    pub(super) fn files_or_stand_in(&self, id: DsoId) -> Option<Rc<Files>> {
        let dso = self.dso(id);
        let loaded = &dso.loaded;
        loaded.was_used.set(true);
        if let Some(files) = loaded.files.borrow().as_ref().filter(|files| files.binary.is_intact())
        {
            return Some(Rc::clone(files));
        }
        if loaded.has_failed.get() || self.is_recording_only() {
            return None;
        }
        let files = match dso.description.origin {
            Origin::File { .. } => self.open_files(dso),
            Origin::Vdso { is_64_bit } => self.open_vdso(dso.description.build_id, is_64_bit),
            _ => return None,
        };
        loaded.has_failed.set(files.is_none());
        let files = Rc::new(files?);
        for image in files.debug.iter().chain([&files.binary]) {
            image.charge_to(&self.sources.budget);
        }
        if loaded.files.replace(Some(Rc::clone(&files))).is_none() {
            let mut open = self.open.borrow_mut();
            if open.len() == MAX_OPEN_BINARIES
                && let Some(oldest) = open.pop_front()
            {
                self.dso(oldest).loaded.files.take();
            }
            open.push_back(id);
            self.newly_opened.set(self.newly_opened.get() + 1);
        }
        Some(files)
    }

    /// Calls `look` with what [`super::Sources`] needs to find the DSO's files.
    pub(super) fn with_wanted<T>(&self, dso: &Dso, look: impl FnOnce(&Wanted) -> T) -> T {
        let path = &dso.description.path;
        let (build_id, inode) = dso.description.build();
        let mappers = dso.mappers.borrow();
        look(&Wanted { path, build_id, inode, mappers: &mappers, provenance: self.provenance })
    }

    fn open_files(&self, dso: &Dso) -> Option<Files> {
        let debug_file = |binary| self.with_wanted(dso, |it| self.sources.debug_file(it, binary));
        let found = self.find_file(dso);
        if let Some(binary) = &found.binary {
            let has_dwarf = binary.has_section(".debug_info");
            let debug = if has_dwarf { None } else { debug_file(Some(binary)) };
            return Some(Files::new(Arc::clone(binary), debug.map(Arc::new)));
        }
        // No debug file stands in while recording, since the binary may become reachable later.
        let debug = if self.provenance.is_live() { None } else { debug_file(None) };
        let Some(debug) = debug else {
            if found.saw_different_file {
                self.warn_of_different_file(dso);
            }
            return None;
        };
        let binary = if debug.has_section(".text") { debug } else { debug.into_stand_in() };
        Some(Files::new(Arc::new(binary), None))
    }

    fn find_file(&self, dso: &Dso) -> Found {
        // Without a build id, a file at the same path on another machine may be a different build.
        // It could only add wrong symbols to the embedded ones, which are right.
        let is_guess = dso.description.build_id.is_none() && !self.provenance.is_this_host();
        if is_guess && dso.embedded.is_some() && self.sources.symfs.is_none() {
            return Found::default();
        }
        let look = || self.with_wanted(dso, |wanted| self.sources.find(wanted, Image::new));
        let found = self.pinned.get(&dso.description).unwrap_or_else(look);
        let (Some(_), Some(version)) = (&found.binary, found.version) else { return found };
        let is_same = match dso.version.get() {
            Some(known) => known.may_be_same_as(&version),
            // Views symbolize an address once for all its samples, so all must have seen this
            // version.
            None => self.provenance.is_live() || dso.was_mapped_as(&version),
        };
        if !is_same {
            return Found { saw_different_file: true, ..Found::default() };
        }
        dso.version.set(dso.version.get().or(Some(version)));
        found
    }

    /// The current version of a file without a build id, if the file is reachable.
    pub(super) fn current_version(&self, dso: &Dso) -> Option<FileVersion> {
        self.with_wanted(dso, |wanted| Some(self.sources.with_inode(wanted)?.1))
    }

    fn open_vdso(&self, build_id: Option<BuildId>, is_64_bit: bool) -> Option<Files> {
        let is_recorded = |image: &Image| match build_id {
            Some(id) => image.build_id() == Some(id),
            None => is_64_bit && self.kernel.is_running(),
        };
        let cached = || locate::open_image(&self.sources.cache_entry(build_id?)?.join("vdso"));
        let image = running_kernel::vdso()
            .and_then(Image::from_bytes)
            .filter(is_recorded)
            .or_else(|| cached().filter(is_recorded))?;
        let debug = image.build_id().and_then(|id| self.sources.with_build_id(id, []));
        Some(Files::new(Arc::new(image), debug.map(Arc::new)))
    }

    /// Warns that the file at the DSO's path is not the recorded one. There is no warning while
    /// recording, since the ledger reports the samples that this affects.
    fn warn_of_different_file(&self, dso: &Dso) {
        if self.provenance.is_live() || dso.embedded.is_some() || dso.was_warned_of.replace(true) {
            return;
        }
        let path = printable(&dso.description.path);
        match (self.count_warning(), dso.description.build_id) {
            (..MAX_WARNINGS, Some(id)) => warn!(
                "{path} has another build id than the recorded {id}, so its addresses stay \
                 unresolved; put the recorded build under a folder and pass --symfs"
            ),
            (..MAX_WARNINGS, None) => warn!(
                "{path} has no build id and has changed since it was recorded, so its addresses \
                 stay unresolved; if it is the same build, pass --symfs /"
            ),
            (MAX_WARNINGS, _) => warn!("the same goes for more binaries"),
            _ => {}
        }
    }
}
