//! Finds every inlined copy of certain functions. That takes a pass over all of a binary's DWARF,
//! so its strings are first searched for the names, and the pass is skipped if they are absent.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use addr2line::gimli::{
    self, AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset,
};
use foldhash::HashMap;
use memchr::memmem;

use super::dwarf::{DebugFile, Slice, shared_file};
use super::image::Image;
use super::locate::SymbolSources;
use super::section::Section;
use super::split::{self, SplitFiles};
use super::table::name_at;

/// The limit on the references that are followed from an inlined copy to its function's name.
const MAX_REFERENCES: usize = 16;
const MAX_OPEN_UNITS: usize = 64;
const MAX_COPIES: usize = 1 << 24;
/// The memory that an inlined copy takes until the filter has built its ranges.
pub const BYTES_PER_COPY: usize = 128;
/// How far before a clue the name that contains it can start.
const MAX_NAME_PREFIX: usize = crate::format::names::MAX_PAYLOAD_BYTES;

/// Returns the address ranges of inlined copies, each with what `choose` returned for the raw name
/// of its function. Functions for which `choose` returns `None` are skipped.
///
/// Every name that `choose` accepts must contain one of `clues` (see [`super::spelling::clue`]).
/// The search stops after `max_copies`.
pub fn find<T: Copy>(
    image: &Arc<Image>,
    sources: &SymbolSources,
    split: &SplitFiles,
    clues: &[&str],
    max_copies: usize,
    choose: impl FnMut(&[u8]) -> Option<T>,
) -> Vec<(Range<u64>, T)> {
    let shared = shared_file(image, sources);
    let max_copies = max_copies.min(MAX_COPIES);
    let mut search = Search { clues, choose, max_copies, found: Vec::new() };
    let may_have_name = [image].into_iter().chain(&shared).any(|image| search.may_be_in(image));
    // With split DWARF the names are in other files. Only a binary with `.debug_addr` can use it.
    if (may_have_name || image.has_section(".debug_addr"))
        && let Some(own) = DebugFile::new(image)
    {
        let shared = shared.as_ref().and_then(DebugFile::new);
        let dwarf = own.dwarf_with(shared.as_ref());
        let mut origins = Origins::new(&dwarf);
        let mut headers = dwarf.units();
        // Errors are ignored: the views cannot show a damaged unit's inlined functions either.
        while let Ok(Some(header)) = headers.next() {
            match dwarf.unit(header) {
                Ok(unit) if unit.dwo_id.is_some() => _ = search.in_split_unit(&dwarf, &unit, split),
                Ok(unit) if may_have_name => _ = search.in_unit(&dwarf, &unit, &mut origins),
                _ => {}
            }
        }
    }
    search.found
}

struct Search<'c, T, F> {
    clues: &'c [&'c str],
    choose: F,
    max_copies: usize,
    found: Vec<(Range<u64>, T)>,
}

impl<T: Copy, F: FnMut(&[u8]) -> Option<T>> Search<'_, T, F> {
    /// False if the image's DWARF certainly has no name that `choose` accepts.
    fn may_be_in(&mut self, image: &Arc<Image>) -> bool {
        // Compilers store names of up to three letters in the DIE itself, and not in `.debug_str`.
        // Go stores all names there.
        if self.clues.iter().any(|clue| clue.len() < 4) {
            return true;
        }
        let Some(strings) = Section::read(image, ".debug_str").filter(|_| !image.is_go()) else {
            let entries = Section::read(image, ".debug_info").unwrap_or_default();
            return self.clues.iter().any(|clue| memmem::find(&entries, clue.as_bytes()).is_some());
        };
        // A linker lets a string share the end of a longer one, so a name can start anywhere.
        let is_name_at = |at: usize| {
            let earliest = at.saturating_sub(MAX_NAME_PREFIX);
            let start = memchr::memrchr(0, &strings[earliest..at])
                .map_or(earliest, |nul| earliest + nul + 1);
            let is_plain =
                !strings[start..].starts_with(b"_Z") && !strings[start..].starts_with(b"_R");
            let mut starts = (start..if is_plain { at } else { start + 1 }).chain([at]);
            starts.any(|start| (self.choose)(name_at(&strings[start..], 0)).is_some())
        };
        self.clues
            .iter()
            .flat_map(|clue| memmem::find_iter(&strings, clue.as_bytes()))
            .any(is_name_at)
    }

    /// Searches the split unit that `skeleton` refers to.
    fn in_split_unit<'a>(
        &mut self,
        parent: &Dwarf<Slice<'a>>,
        skeleton: &Unit<Slice<'a>>,
        split: &SplitFiles,
    ) -> Option<()> {
        let name =
            skeleton.dwo_name().ok()?.and_then(|name| parent.attr_string(skeleton, name).ok());
        let reference =
            split::DwoReference { id: skeleton.dwo_id?, directory: skeleton.comp_dir, name };
        let file = OnceCell::new();
        let dwarf = split.load(&reference, parent, |it| file.get_or_init(|| it))?;
        let mut origins = Origins::new(&dwarf);
        let mut headers = dwarf.units();
        let mut units = std::iter::from_fn(|| dwarf.unit(headers.next().ok()??).ok());
        let mut unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
        unit.low_pc = skeleton.low_pc;
        unit.addr_base = skeleton.addr_base;
        if unit.header.version() < 5 {
            unit.rnglists_base = skeleton.rnglists_base;
        }
        self.in_unit(&dwarf, &unit, &mut origins).ok()
    }

    fn in_unit<'a>(
        &mut self,
        dwarf: &Dwarf<Slice<'a>>,
        unit: &Unit<Slice<'a>>,
        origins: &mut Origins<'_, 'a>,
    ) -> gimli::Result<()> {
        let mut entries = unit.entries_raw(None)?;
        let mut chosen = HashMap::default();
        while !entries.is_empty() && self.found.len() < self.max_copies {
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            if abbreviation.tag() != gimli::DW_TAG_inlined_subroutine {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let mut origin = None;
            for &specification in abbreviation.attributes() {
                let attribute = entries.read_attribute(specification)?;
                if attribute.name() == gimli::DW_AT_abstract_origin {
                    origin = DieReference::new(attribute.value(), unit, false);
                }
            }
            let choose = |origin| {
                *chosen.entry(origin).or_insert_with(|| (self.choose)(origins.name(origin)?))
            };
            if let Some(value) = origin.and_then(choose) {
                let mut ranges = dwarf.die_ranges(unit, &unit.entry(offset)?)?;
                while let Some(range) = ranges.next()?
                    && self.found.len() < self.max_copies
                {
                    // The linker leaves code that it has discarded at address 0.
                    if (1..range.end).contains(&range.begin) {
                        self.found.push((range.begin..range.end, value));
                    }
                }
            }
        }
        Ok(())
    }
}

/// The position of a DIE, in the binary's own DWARF or in dwz's supplementary file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct DieReference {
    is_shared: bool,
    offset: usize,
}

impl DieReference {
    fn new(value: AttributeValue<Slice>, unit: &Unit<Slice>, is_shared: bool) -> Option<Self> {
        let (is_shared, DebugInfoOffset(offset)) = match value {
            AttributeValue::UnitRef(offset) => {
                (is_shared, offset.to_debug_info_offset(&unit.header)?)
            }
            AttributeValue::DebugInfoRef(offset) => (is_shared, offset),
            AttributeValue::DebugInfoRefSup(offset) => (true, offset),
            _ => return None,
        };
        Some(Self { is_shared, offset })
    }
}

/// Reads the names of the functions that inlined copies refer to with `DW_AT_abstract_origin`.
struct Origins<'d, 'a> {
    /// The binary's own DWARF, then the supplementary file's, each with its unit headers in order.
    files: Vec<(&'d Dwarf<Slice<'a>>, Vec<UnitHeader<Slice<'a>>>)>,
    /// A cache of parsed units, by whether they are in the supplementary file and by index.
    open: HashMap<(bool, usize), Option<Unit<Slice<'a>>>>,
}

impl<'d, 'a> Origins<'d, 'a> {
    fn new(dwarf: &'d Dwarf<Slice<'a>>) -> Self {
        let with_units = |dwarf: &'d Dwarf<Slice<'a>>| {
            let mut units = dwarf.units();
            (dwarf, std::iter::from_fn(|| units.next().ok()?).collect())
        };
        Self {
            files: [dwarf].into_iter().chain(dwarf.sup()).map(with_units).collect(),
            open: HashMap::default(),
        }
    }

    /// The name that the views show: the linkage name, or else `DW_AT_name`.
    fn name(&mut self, mut reference: DieReference) -> Option<&'a [u8]> {
        for _ in 0..MAX_REFERENCES {
            let (dwarf, headers) = self.files.get(usize::from(reference.is_shared))?;
            let index = headers
                .partition_point(|header| header.offset().0 <= reference.offset)
                .checked_sub(1)?;
            if self.open.len() == MAX_OPEN_UNITS {
                self.open.clear();
            }
            let unit = self
                .open
                .entry((reference.is_shared, index))
                .or_insert_with(|| dwarf.unit(headers[index]).ok())
                .as_ref()?;
            let entry = unit.entry(UnitOffset(reference.offset - unit.header.offset().0)).ok()?;
            let names =
                [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name, gimli::DW_AT_name];
            if let Some(name) = names.into_iter().find_map(|name| entry.attr_value(name)) {
                return Some(dwarf.attr_string(unit, name).ok()?.slice());
            }
            let links = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
            let next = links.into_iter().find_map(|link| entry.attr_value(link))?;
            reference = DieReference::new(next, unit, reference.is_shared)?;
        }
        None
    }
}
