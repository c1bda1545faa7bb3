//! Reads a DSO's files and symbols.

use std::rc::Rc;
use std::sync::Arc;

use log::warn;

use super::budget::{Account, OverBudget};
use super::description::{Description, DsoId, Origin};
use super::dso::{Dso, Files, Names};
use super::identity::FileVersion;
use super::image::Image;
use super::locate::{self, Found, Wanted};
use super::table::SymbolTable;
use super::{Symbols, Unreadable, elf};
use crate::format::side_band::BuildId;
use crate::host::running_kernel;
use crate::mapped::Mapped;
use crate::text::printable;

/// Beyond this many, the files that were opened first are closed until they are needed again.
const MAX_OPEN_BINARIES: usize = 1024;
pub(super) const MAX_WARNINGS: u32 = 20;

fn symbol_table(Files { binary, debug, .. }: &Files) -> Result<SymbolTable, OverBudget> {
    let mut table = elf::symbols(binary, debug.as_ref())?;
    let accounts = debug.iter().chain([binary]).map(|image| image.account());
    let account = accounts.min_by_key(Account::room).unwrap_or_default();
    if Mapped::are_many() {
        table.copy_names(account.room() / 2);
    }
    table.charge_to(&account).map(|()| table)
}

impl Symbols {
    /// `None` if they cannot be read at present.
    pub(super) fn names(&self, id: DsoId) -> Option<&Names> {
        let loaded = &self.dso(id).loaded;
        loaded.was_used.set(true);
        let load = || {
            let names = self.load_names(id);
            // Trying again would cost as much, and end the same.
            loaded.has_failed.set(names.is_none() && !loaded.is_over_budget.get());
            names
        };
        loaded.names.get_or_init(load).as_ref()
    }

    fn load_names(&self, id: DsoId) -> Option<Names> {
        let dso = self.dso(id);
        let Description { path, origin, build_id } = &dso.description;
        let is_embedded = self.embedded(id).is_some();
        match *origin {
            Origin::Jit(_) if self.is_sealed() => Some(Names::Jit(self.no_jit_names())),
            Origin::Kernel | Origin::Module { .. } if self.is_sealed() => None,
            Origin::File { .. } | Origin::Vdso { .. } => {
                let files = self.files_or_stand_in(id)?;
                self.within_budget(id, || symbol_table(&files)).ok().map(Names::from)
            }
            // Without a map its code has no names, like that of a stripped binary.
            Origin::Jit(pid) => Some(self.load_jit_names(id, pid)),
            Origin::Kernel => self.kernel.names(&self.sources, is_embedded).map(Names::Table),
            Origin::Module { start } => (self.kernel)
                .module_names(&self.sources, &dso.short_name, start, *build_id, is_embedded)
                .map(Names::Table),
            Origin::Generated { start, len } => {
                let mut table = SymbolTable::default();
                let entry = table.entry_named(start, len, path);
                table.extend(vec![entry]);
                Some(table.into())
            }
            Origin::Interpreted(_) | Origin::Anonymous => Some(SymbolTable::default().into()),
        }
    }

    /// Does work on a DSO's files. If their owner's share of the budget is too small for that, it is
    /// not tried again while they are open.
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
                     name its code, record its process alone with -p",
                    printable(&dso.description.path)
                );
            }
            Unreadable
        })
    }

    /// Returns how many warnings of single DSOs there were before this one.
    pub(super) fn count_warning(&self) -> u32 {
        self.warnings.replace(self.warnings.get().saturating_add(1))
    }

    /// `None` if the DSO is no file, or cannot be opened at present.
    pub(super) fn files(&self, id: DsoId) -> Option<Rc<Files>> {
        self.files_or_stand_in(id).filter(|files| !files.binary.is_stand_in())
    }

    pub(super) fn files_or_stand_in(&self, id: DsoId) -> Option<Rc<Files>> {
        let dso = self.dso(id);
        let (loaded, origin) = (&dso.loaded, dso.description.origin);
        loaded.was_used.set(true);
        if let Some(files) = loaded.files.borrow().as_ref().filter(|files| files.binary.is_intact())
        {
            return Some(Rc::clone(files));
        }
        let files = match origin {
            _ if loaded.has_failed.get() || self.is_sealed() => return None,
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

    pub(super) fn with_wanted<T>(&self, dso: &Dso, look: impl FnOnce(&Wanted) -> T) -> T {
        let (path, (build_id, inode)) = (&dso.description.path, dso.description.build());
        let (users, provenance) = (&dso.users.borrow(), self.provenance);
        look(&Wanted { path, build_id, inode, users, provenance })
    }

    fn open_files(&self, dso: &Dso) -> Option<Files> {
        let debug_file = |binary| self.with_wanted(dso, |it| self.sources.debug_file(it, binary));
        let found = self.find_file(dso);
        if let Some(binary) = &found.binary {
            let debug = (!binary.has_section(".debug_info")).then(|| debug_file(Some(binary)));
            return Some(Files::new(Arc::clone(binary), debug.flatten().map(Arc::new)));
        }
        // While recording, the binary itself may yet come into reach.
        let Some(debug) = (!self.provenance.is_live()).then(|| debug_file(None)).flatten() else {
            if found.saw_another {
                self.warn_of_another_file(dso);
            }
            return None;
        };
        let binary = if debug.has_section(".text") { debug } else { debug.into_stand_in() };
        Some(Files::new(Arc::new(binary), None))
    }

    fn find_file(&self, dso: &Dso) -> Found {
        // Its own names are right, and another machine's file of that name could only spoil them.
        let is_guess = dso.description.build_id.is_none() && !self.provenance.is_this_host();
        if is_guess && dso.embedded.is_some() && self.sources.symfs.is_none() {
            return Found::default();
        }
        let look = || self.with_wanted(dso, |wanted| self.sources.find(wanted, Image::new));
        let found = self.pinned.get(&dso.description).unwrap_or_else(look);
        let Some(version) = found.version.filter(|_| found.binary.is_some()) else { return found };
        let is_same = match dso.version.get() {
            Some(known) => known.may_be(&version),
            // Views name an address once for all its samples, so the file must be right for all.
            None => self.provenance.is_live() || dso.was_mapped_as(&version),
        };
        if !is_same {
            return Found { saw_another: true, ..Found::default() };
        }
        dso.version.set(dso.version.get().or(Some(version)));
        found
    }

    /// What a file without a build id holds now, if it is in reach.
    pub(super) fn present_version(&self, dso: &Dso) -> Option<FileVersion> {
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

    /// While recording, the ledger tells what that has cost.
    fn warn_of_another_file(&self, dso: &Dso) {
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
