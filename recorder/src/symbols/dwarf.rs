//! Source lines and inlined functions. Opening DWARF is costly, so it waits until it is needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use addr2line::Context;
use addr2line::gimli::{DwarfSections, EndianSlice, RunTimeEndian, SectionId};
use object::Object;

use super::demangle::demangle;
use super::image::Image;
use super::locate::Sources;
use super::section::Section;
use crate::format::side_band::BuildId;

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

pub(super) struct DebugFile {
    sections: DwarfSections<Section>,
    endian: RunTimeEndian,
}

impl DebugFile {
    pub fn new(image: Arc<Image>) -> Option<Self> {
        let load = |id: SectionId| {
            let section = is_needed(id).then(|| Section::read(&image, id.name())).flatten();
            Ok::<_, ()>(section.unwrap_or_default())
        };
        let is_little = image.elf()?.is_little_endian();
        Some(Self {
            sections: DwarfSections::load(load).ok()?,
            endian: if is_little { RunTimeEndian::Little } else { RunTimeEndian::Big },
        })
    }

    pub fn dwarf(&self) -> addr2line::gimli::Dwarf<EndianSlice<'_, RunTimeEndian>> {
        self.sections.borrow(|section| EndianSlice::new(section, self.endian))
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

fn is_needed(id: SectionId) -> bool {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes)
}
