//! Reads a DSO's files and symbols.

use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use log::warn;

use super::description::{Description, DsoId, Origin};
use super::dso::{Dso, Files, Names};
use super::identity::FileVersion;
use super::image::Image;
use super::locate::{self, Found, Wanted};
use super::table::SymbolTable;
use super::{Symbols, elf, text_tables};
use crate::format::side_band::BuildId;
use crate::host::running_kernel;
use crate::mapped::Mapped;
use crate::text::printable;

/// Beyond this many, the files that were opened first are closed until they are needed again.
const MAX_OPEN_BINARIES: usize = 1024;
const MAX_WARNINGS: u32 = 20;

impl Symbols {
    /// `None` if they cannot be read at present.
    pub(super) fn names(&self, id: DsoId) -> Option<&Names> {
        let loaded = &self.dso(id).loaded;
        loaded.was_used.set(true);
        let load = || {
            let names = self.load_names(id);
            loaded.has_failed.set(names.is_none());
            names
        };
        loaded.names.get_or_init(load).as_ref()
    }

    fn load_names(&self, id: DsoId) -> Option<Names> {
        let dso = self.dso(id);
        let Description { path, origin, build_id } = &dso.description;
        match *origin {
            Origin::File { .. } | Origin::Vdso { .. } => {
                let files = self.files(id)?;
                let mut table = elf::symbols(&files.binary, files.debug.as_ref());
                if Mapped::are_many() {
                    table.copy_names();
                }
                Some(table.into())
            }
            // Without a map its code has no names, like that of a stripped binary.
            Origin::Jit(pid) => {
                let file = self.sources.jit_map(pid);
                if self.provenance.is_live() {
                    self.jit_maps_read.borrow_mut().push((
                        id,
                        pid,
                        file.as_ref().map_or(0, file_len),
                    ));
                }
                Some(file.map(text_tables::jit_map).unwrap_or_default().into())
            }
            Origin::Kernel => self.kernel.names(&self.sources),
            Origin::Module { start } => {
                self.kernel.module_names(&self.sources, &dso.short_name, start, *build_id)
            }
            Origin::Generated { start, len } => {
                let mut table = SymbolTable::default();
                let entry = table.entry_named(start, len, path);
                table.extend(vec![entry]);
                Some(table.into())
            }
            Origin::Anonymous => Some(SymbolTable::default().into()),
        }
    }

    /// `None` if the DSO is no file, or cannot be opened at present.
    pub(super) fn files(&self, id: DsoId) -> Option<Rc<Files>> {
        let dso = self.dso(id);
        let (loaded, origin) = (&dso.loaded, dso.description.origin);
        loaded.was_used.set(true);
        if let Some(files) = loaded.files.borrow().as_ref().filter(|files| files.binary.is_intact())
        {
            return Some(Rc::clone(files));
        }
        let found = match origin {
            _ if loaded.has_failed.get() => return None,
            Origin::File { .. } => self.find_file(dso),
            Origin::Vdso { is_64_bit } => self.find_vdso(dso.description.build_id, is_64_bit),
            _ => return None,
        };
        if found.saw_another {
            self.warn_of_another_file(dso);
        }
        loaded.has_failed.set(found.binary.is_none());
        let files = Rc::new(Files::new(Arc::new(found.binary?), found.debug.map(Arc::new)));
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

    fn with_wanted<T>(&self, dso: &Dso, look: impl FnOnce(&Wanted) -> T) -> T {
        let Description { ref path, origin, build_id } = dso.description;
        let inode = if let Origin::File { inode } = origin { inode } else { None };
        let (users, provenance) = (&dso.users.borrow(), self.provenance);
        look(&Wanted { path, build_id, inode, users, provenance })
    }

    fn find_file(&self, dso: &Dso) -> Found {
        let found = self.with_wanted(dso, |wanted| self.sources.find(wanted));
        let Some(version) = found.version.filter(|_| found.binary.is_some()) else { return found };
        let is_same = match dso.version.get() {
            Some(known) => known.may_be(&version),
            // Views name an address once for all its samples, so the file must be right for all.
            None => self.provenance.is_live() || version.changed_at <= dso.first_mapped,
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

    fn find_vdso(&self, build_id: Option<BuildId>, is_64_bit: bool) -> Found {
        let is_recorded = |image: &Image| match build_id {
            Some(id) => image.build_id() == Some(id),
            None => is_64_bit && self.kernel.is_running(),
        };
        let cached = || locate::open_image(&self.sources.cache_entry(build_id?)?.join("vdso"));
        let image = running_kernel::vdso()
            .and_then(Image::from_bytes)
            .filter(is_recorded)
            .or_else(|| cached().filter(is_recorded));
        let debug =
            image.as_ref().and_then(|image| self.sources.with_build_id(image.build_id()?, []));
        Found { binary: image, debug, ..Found::default() }
    }

    /// While recording, the ledger tells what that has cost.
    fn warn_of_another_file(&self, dso: &Dso) {
        if self.provenance.is_live() || dso.was_warned_of.replace(true) {
            return;
        }
        let path = printable(&dso.description.path);
        match (
            self.warnings.replace(self.warnings.get().saturating_add(1)),
            dso.description.build_id,
        ) {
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

pub(super) fn file_len(file: &File) -> u64 {
    file.metadata().map_or(0, |file| file.len())
}
