//! Finds everywhere that some functions are inlined. That takes a pass over all of a binary's debug
//! information, so its strings are searched for the names first.

use std::ops::Range;
use std::sync::Arc;

use addr2line::gimli::{
    self, AttributeValue, DebugInfoOffset, Dwarf, EndianSlice, RunTimeEndian, Unit, UnitHeader,
    UnitOffset,
};
use foldhash::HashMap;
use memchr::memmem;

use super::dwarf::{DebugFile, shared_file};
use super::image::Image;
use super::locate::Sources;
use super::section::Section;

/// From an inlined copy to its function, and on to that one's declaration.
const MAX_REFERENCES: usize = 16;
const MAX_OPEN_UNITS: usize = 64;

type Slice<'a> = EndianSlice<'a, RunTimeEndian>;

/// The addresses of the copies, each with what `choose` made of its function's name.
pub fn find<T: Copy>(
    image: &Arc<Image>,
    sources: &Sources,
    clues: &[&str],
    mut choose: impl FnMut(&[u8]) -> Option<T>,
) -> Vec<(Range<u64>, T)> {
    let shared = shared_file(image, sources);
    let mut found = Vec::new();
    let may_hold = |image: &Arc<Image>| may_hold_name(image, clues, |name| choose(name).is_some());
    if [image].into_iter().chain(&shared).any(may_hold)
        && let Some(own) = DebugFile::new(Arc::clone(image))
    {
        let (shared, mut dwarf) = (shared.and_then(DebugFile::new), own.dwarf());
        if let Some(shared) = &shared {
            dwarf.set_sup(shared.dwarf());
        }
        let (mut origins, mut chosen) = (Origins::new(&dwarf), HashMap::default());
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            // A damaged unit hides its inlined functions from the views too.
            let _ = for_each_copy(
                &dwarf,
                header,
                |origin| *chosen.entry(origin).or_insert_with(|| choose(origins.name(origin)?)),
                &mut found,
            );
        }
    }
    found
}

fn may_hold_name(
    image: &Arc<Image>,
    clues: &[&str],
    mut is_chosen: impl FnMut(&[u8]) -> bool,
) -> bool {
    let section = |name| Section::read(image, name);
    // Compilers put names of up to three letters into the entries themselves, and Go puts all there.
    if clues.iter().any(|clue| clue.len() < 4) {
        return true;
    }
    let Some(strings) = section(".debug_str").filter(|_| !image.is_go()) else {
        let entries = section(".debug_info").unwrap_or_default();
        return clues.iter().any(|clue| memmem::find(&entries, clue.as_bytes()).is_some());
    };
    // A linker lets a string share the end of a longer one, so a name can start anywhere.
    let is_name_at = |at: usize| {
        let start = memchr::memrchr(0, &strings[..at]).map_or(0, |nul| nul + 1);
        let end = memchr::memchr(0, &strings[at..]).map_or(strings.len(), |len| at + len);
        let is_plain = !strings[start..].starts_with(b"_Z") && !strings[start..].starts_with(b"_R");
        (start..=if is_plain { at } else { start }).any(|start| is_chosen(&strings[start..end]))
            || is_chosen(&strings[at..end])
    };
    clues.iter().flat_map(|clue| memmem::find_iter(&strings, clue.as_bytes())).any(is_name_at)
}

/// An entry, in the binary's own debug information or in what it shares.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Reference {
    is_shared: bool,
    offset: usize,
}

impl Reference {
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

fn for_each_copy<'a, T: Copy>(
    dwarf: &Dwarf<Slice<'a>>,
    header: UnitHeader<Slice<'a>>,
    mut choose: impl FnMut(Reference) -> Option<T>,
    found: &mut Vec<(Range<u64>, T)>,
) -> gimli::Result<()> {
    let unit = dwarf.unit(header)?;
    let mut entries = unit.entries_raw(None)?;
    while !entries.is_empty() {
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
                origin = Reference::new(attribute.value(), &unit, false);
            }
        }
        if let Some(value) = origin.and_then(&mut choose) {
            let mut ranges = dwarf.die_ranges(&unit, &unit.entry(offset)?)?;
            while let Some(range) = ranges.next()? {
                // The linker leaves code that it has discarded at address 0.
                found.extend(
                    (1..range.end)
                        .contains(&range.begin)
                        .then_some((range.begin..range.end, value)),
                );
            }
        }
    }
    Ok(())
}

/// Reads the names of the functions that copies refer to.
struct Origins<'d, 'a> {
    /// The binary's own and the shared, each with its units in order.
    files: Vec<(&'d Dwarf<Slice<'a>>, Vec<UnitHeader<Slice<'a>>>)>,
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

    /// The one that the views show: the linkage name, or else the plain one.
    fn name(&mut self, mut reference: Reference) -> Option<&'a [u8]> {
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
            reference = Reference::new(next, unit, reference.is_shared)?;
        }
        None
    }
}
