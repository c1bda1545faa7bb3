//! Finds the source line and the inlined functions at a place: in the recording if they are
//! embedded, or else in DWARF or Go's function table.

use std::ops::Range;
use std::sync::Arc;

use super::demangle::demangle;
use super::dwarf::{Dwarf, FunctionScope, SourceLine};
use super::go_table::GoTable;
use super::image::Image;
use super::split::SplitFiles;
use super::{DsoId, Origin, Place, Symbols, Unreadable, inlined};

pub(super) enum DebugInfo {
    Dwarf(Dwarf),
    Go(Box<GoTable>),
}

/// Converts between the offsets of a DSO's places and the ELF addresses in its image.
pub(super) struct Addresses {
    pub image: Arc<Image>,
    /// Only for the kernel, whose places are runtime addresses and not file offsets: the runtime
    /// address minus the address in vmlinux.
    shift: Option<u64>,
}

impl Addresses {
    /// The ELF address of a place's offset.
    pub fn of(&self, offset: u64) -> Option<u64> {
        self.shift.map_or_else(|| self.image.address_of(offset), |it| Some(offset.wrapping_sub(it)))
    }

    fn offset_of(&self, address: u64) -> Option<u64> {
        self.shift
            .map_or_else(|| self.image.offset_of(address), |it| Some(address.wrapping_add(it)))
    }
}

/// The function table of a Go binary.
pub struct GoFunctions(GoTable, Addresses);

impl GoFunctions {
    /// The line at which each function of [`Symbols::scopes_at`] is declared. Go's compiler counts from
    /// there to find a profile's calls in a later version of the source.
    pub fn start_lines(&self, offset: u64) -> Vec<u32> {
        self.1.of(offset).and_then(|address| self.0.start_lines(address)).unwrap_or_default()
    }
}

impl Symbols {
    pub fn go_functions(&self, id: DsoId) -> Option<GoFunctions> {
        let addresses = self.addresses(id)?;
        Some(GoFunctions(GoTable::find(&addresses.image)?, addresses))
    }

    pub(super) fn addresses(&self, id: DsoId) -> Option<Addresses> {
        if self.dso(id).description.origin == Origin::Kernel && !self.is_recording_only() {
            let vmlinux =
                self.vmlinux.get_or_init(|| self.kernel.vmlinux(&self.sources)).as_ref()?;
            return Some(Addresses {
                image: Arc::clone(&vmlinux.image),
                shift: Some(vmlinux.table.shift),
            });
        }
        Some(Addresses { image: Arc::clone(&self.files_or_stand_in(id)?.binary), shift: None })
    }

    /// Whether a file with the DSO's code or its debug information can be opened.
    pub fn has_files(&self, id: DsoId) -> bool {
        self.addresses(id).is_some()
    }

    /// The image that has the DSO's DWARF: its debug file, or else `binary`.
    fn image_with_dwarf(&self, id: DsoId, binary: &Arc<Image>) -> Option<Arc<Image>> {
        let debug = self.files_or_stand_in(id).and_then(|files| files.debug.clone());
        debug.into_iter().chain([Arc::clone(binary)]).find(|image| image.has_section(".debug_info"))
    }

    fn split_files(&self, id: DsoId) -> SplitFiles {
        self.with_wanted(self.dso(id), |wanted| self.sources.split_files(wanted))
    }

    /// The debug information of a place's DSO, and the place's ELF address.
    fn debug_info_at(&self, place: Place) -> Option<(&DebugInfo, u64)> {
        let addresses = self.addresses(place.dso)?;
        let open = || match self.image_with_dwarf(place.dso, &addresses.image) {
            Some(image) => Dwarf::open(&image, &self.sources, self.split_files(place.dso))
                .map(DebugInfo::Dwarf),
            None => Some(DebugInfo::Go(Box::new(GoTable::find(&addresses.image)?))),
        };
        let found = self.dso(place.dso).loaded.debug_info.get_or_init(open);
        Some((found.as_ref()?, addresses.of(place.offset)?))
    }

    /// Whether a binary's debug information is available now, or was available while recording.
    pub fn has_had_debug_info(&self, id: DsoId) -> bool {
        self.embedded(id).is_some_and(|it| it.had_debug_info) || self.has_debug_info(id)
    }

    fn has_debug_info(&self, id: DsoId) -> bool {
        self.files_or_stand_in(id)
            .is_some_and(|it| it.binary.is_go() || self.image_with_dwarf(id, &it.binary).is_some())
    }

    /// Whether a binary had debug information while recording that is now neither archived in the
    /// recording nor available on this machine.
    pub fn has_lost_debug_info(&self, id: DsoId) -> bool {
        self.embedded(id).is_some_and(|it| it.had_debug_info && !it.is_archived)
            && !self.has_debug_info(id)
    }

    /// Whether the recording has the binary's lines, inlined functions and code.
    pub fn is_archived(&self, id: DsoId) -> bool {
        self.embedded(id).is_some_and(|it| it.is_archived)
    }

    pub fn line_at(&self, place: Place) -> Option<SourceLine> {
        let embedded = self.embedded(place.dso).and_then(|it| it.line_at(place.offset));
        embedded.or_else(|| match self.debug_info_at(place)? {
            (DebugInfo::Dwarf(dwarf), address) => dwarf.line(address),
            (DebugInfo::Go(table), address) => table.line(address),
        })
    }

    /// The functions that are active at a place, innermost first. Empty without debug information.
    pub fn scopes_at(&self, place: Place) -> Vec<FunctionScope> {
        let mut scopes = self.raw_scopes_at(place);
        for name in scopes.iter_mut().filter_map(|scope| scope.function.as_mut()) {
            *name = demangle(name).into_owned();
        }
        scopes
    }

    /// Like [`Self::scopes_at`], but the names are not demangled.
    pub fn raw_scopes_at(&self, place: Place) -> Vec<FunctionScope> {
        self.embedded_scopes_at(place).unwrap_or_else(|| match self.debug_info_at(place) {
            Some((DebugInfo::Dwarf(dwarf), address)) => dwarf.scopes(address),
            Some((DebugInfo::Go(table), address)) => table.scopes(address),
            None => Vec::new(),
        })
    }

    /// Like [`Self::raw_scopes_at`], but only from what is embedded in the recording.
    pub fn embedded_scopes_at(&self, place: Place) -> Option<Vec<FunctionScope>> {
        self.embedded(place.dso)?.scopes_at(place.offset)
    }

    /// Finds the ranges of offsets at which certain functions are inlined, as [`inlined::find`]
    /// does. The debug information that it parses does not stay loaded.
    pub fn inlined<T: Copy>(
        &self,
        id: DsoId,
        clues: &[&str],
        choose: impl FnMut(&[u8]) -> Option<T>,
    ) -> Result<Vec<(Range<u64>, T)>, Unreadable> {
        let Some(addresses) = self.addresses(id) else { return Ok(Vec::new()) };
        let dwarf = self.image_with_dwarf(id, &addresses.image);
        let image = dwarf.as_ref().unwrap_or(&addresses.image);
        let found = self.within_budget(id, || {
            let max_copies = image.account().room() / inlined::BYTES_PER_COPY + 1;
            let found = if dwarf.is_some() {
                inlined::find(
                    image,
                    &self.sources,
                    &self.split_files(id),
                    clues,
                    max_copies,
                    choose,
                )
            } else {
                GoTable::find(image).map_or(Vec::new(), |it| it.inlined(clues, max_copies, choose))
            };
            image.account().check(found.len() * inlined::BYTES_PER_COPY).map(|()| found)
        });
        image.release_pages();
        let to_offsets = |(range, value): (Range<u64>, T)| {
            let start = addresses.offset_of(range.start)?;
            Some((start..start.checked_add(range.end - range.start)?, value))
        };
        Ok(found?.into_iter().filter_map(to_offsets).collect())
    }
}
