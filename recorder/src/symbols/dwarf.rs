//! Source lines and inlined functions. Opening DWARF is costly, so it waits until it is needed.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use addr2line::Context;
use addr2line::gimli::{DwarfSections, EndianSlice, RunTimeEndian, SectionId};
use object::{Object, ObjectSection};

use super::demangle::demangle;
use super::image::Image;
use super::locate::Sources;
use crate::format::side_band::BuildId;

pub(super) const MAX_SECTION_BYTES: u64 = 4 << 30;

type Parsed<'a> = Context<EndianSlice<'a, RunTimeEndian>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
}

impl SourceLine {
    /// `file.c:12`
    pub fn short(&self) -> String {
        format!("{}:{}", self.file.rsplit('/').next().unwrap_or_default(), self.line)
    }
}

/// A function that is active at an address, inlined or not.
#[derive(Clone, Debug)]
pub struct Scope {
    pub function: Option<Vec<u8>>,
    pub line: Option<SourceLine>,
}

enum Section {
    InFile(Range<usize>),
    Inflated(Vec<u8>),
}

pub(super) struct DebugFile {
    image: Arc<Image>,
    sections: DwarfSections<Section>,
    endian: RunTimeEndian,
}

impl DebugFile {
    pub fn new(image: Arc<Image>) -> Option<Self> {
        let elf = image.elf()?;
        let load = |id| Ok::<_, ()>(section(&elf, id).unwrap_or(Section::InFile(0..0)));
        let sections = DwarfSections::load(load).ok()?;
        let endian =
            if elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big };
        Some(Self { image, sections, endian })
    }

    pub fn dwarf(&self) -> addr2line::gimli::Dwarf<EndianSlice<'_, RunTimeEndian>> {
        self.sections.borrow(|section| {
            let bytes = match section {
                Section::InFile(range) => self.image.bytes().get(range.clone()).unwrap_or_default(),
                Section::Inflated(bytes) => bytes,
            };
            EndianSlice::new(bytes, self.endian)
        })
    }
}

self_cell::self_cell!(
    /// A binary's own debug information, and what it shares with others.
    pub struct Dwarf {
        owner: (DebugFile, Option<DebugFile>),
        #[not_covariant]
        dependent: Parsed,
    }
);

/// dwz moves what several binaries share into a file of its own.
pub(super) fn shared_file(image: &Image, sources: &Sources) -> Option<Arc<Image>> {
    let (path, id) = image.elf()?.gnu_debugaltlink().ok()??;
    sources.with_build_id(BuildId::new(id)?, [OsStr::from_bytes(path).into()]).map(Arc::new)
}

impl Dwarf {
    pub fn open(image: Arc<Image>, sources: &Sources) -> Option<Self> {
        let shared = shared_file(&image, sources).and_then(DebugFile::new);
        let parsed = Self::try_new((DebugFile::new(image)?, shared), |(own, shared)| {
            let mut dwarf = own.dwarf();
            if let Some(shared) = shared {
                dwarf.set_sup(shared.dwarf());
            }
            Context::from_dwarf(dwarf)
        });
        parsed.ok()
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        self.with_dependent(|_, parsed| source_line(parsed.find_location(address).ok()??))
    }

    /// Innermost first.
    pub fn scopes(&self, address: u64) -> Vec<Scope> {
        self.with_dependent(|_, parsed| {
            let Ok(mut frames) = parsed.find_frames(address).skip_all_loads() else {
                return Vec::new();
            };
            let scopes = std::iter::from_fn(|| frames.next().ok()?).map(|frame| Scope {
                function: frame
                    .function
                    .map(|function| demangle(function.name.slice()).into_owned()),
                line: frame.location.and_then(source_line),
            });
            scopes.collect()
        })
    }
}

fn source_line(location: addr2line::Location) -> Option<SourceLine> {
    Some(SourceLine { file: location.file?.into(), line: location.line? })
}

fn section(elf: &object::File, id: SectionId) -> Option<Section> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    if matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes)
    {
        return None;
    }
    let section = elf.section_by_name(id.name())?;
    let data = section.compressed_data().ok();
    match data.filter(|data| data.uncompressed_size <= MAX_SECTION_BYTES)?.decompress().ok()? {
        Cow::Owned(bytes) => Some(Section::Inflated(bytes)),
        Cow::Borrowed(bytes) => {
            let start = section.file_range()?.0 as usize;
            Some(Section::InFile(start..start + bytes.len()))
        }
    }
}
