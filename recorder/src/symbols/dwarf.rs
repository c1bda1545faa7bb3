//! Source lines and inlined functions. Opening DWARF is costly, so it waits until it is needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use addr2line::gimli::{self, DwarfSections, EndianSlice, RunTimeEndian, SectionId};
use addr2line::{Context, LookupContinuation, LookupResult};
use object::Object;
use typed_arena::Arena;

use super::image::Image;
use super::locate::Sources;
use super::section::Section;
use super::split::{Reference, SplitFiles};
use crate::format::side_band::BuildId;

/// Of the functions that are inlined into each other at one place.
const MAX_SCOPES: usize = 1024;

pub type Slice<'a> = EndianSlice<'a, RunTimeEndian>;
type Parsed<'a> = Context<Slice<'a>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

pub struct DebugFile {
    sections: DwarfSections<Section>,
    endian: RunTimeEndian,
}

impl DebugFile {
    pub fn new(image: &Arc<Image>) -> Option<Self> {
        Self::with_names(image, |id| Some(id.name()))
    }

    /// For a `.dwo` file.
    pub fn part(image: &Arc<Image>) -> Option<Self> {
        Self::with_names(image, SectionId::dwo_name)
    }

    fn with_names(image: &Arc<Image>, name: fn(SectionId) -> Option<&'static str>) -> Option<Self> {
        let load = |id: SectionId| {
            let name = name(id).filter(|_| is_needed(id));
            Ok::<_, ()>(name.and_then(|name| Section::read(image, name)).unwrap_or_default())
        };
        let is_little = image.elf()?.is_little_endian();
        Some(Self {
            sections: DwarfSections::load(load).ok()?,
            endian: if is_little { RunTimeEndian::Little } else { RunTimeEndian::Big },
        })
    }

    pub fn dwarf(&self) -> gimli::Dwarf<Slice<'_>> {
        self.sections.borrow(|section| EndianSlice::new(section, self.endian))
    }

    /// With what it shares with other binaries.
    pub fn dwarf_with<'a>(&'a self, shared: Option<&'a Self>) -> gimli::Dwarf<Slice<'a>> {
        let mut dwarf = self.dwarf();
        if let Some(shared) = shared {
            dwarf.set_sup(shared.dwarf());
        }
        dwarf
    }
}

/// A binary's own debug information, what it shares with others, and what was split off.
struct Files {
    own: DebugFile,
    shared: Option<DebugFile>,
    split: SplitFiles,
    parts: Arena<DebugFile>,
}

self_cell::self_cell!(
    struct Opened {
        owner: Files,
        #[not_covariant]
        dependent: Parsed,
    }
);

pub struct Dwarf(Opened);

/// dwz moves what several binaries share into a file of its own.
pub(super) fn shared_file(image: &Image, sources: &Sources) -> Option<Arc<Image>> {
    let (path, id) = image.elf()?.gnu_debugaltlink().ok()??;
    let shared = sources.with_build_id(BuildId::new(id)?, [OsStr::from_bytes(path).into()])?;
    shared.charge_to(&sources.budget);
    Some(Arc::new(shared))
}

impl Dwarf {
    pub fn open(image: &Arc<Image>, sources: &Sources, split: SplitFiles) -> Option<Self> {
        let shared = shared_file(image, sources).as_ref().and_then(DebugFile::new);
        let files = Files { own: DebugFile::new(image)?, shared, split, parts: Arena::new() };
        let opened = Opened::try_new(files, |files| {
            Context::from_dwarf(files.own.dwarf_with(files.shared.as_ref()))
        });
        opened.ok().map(Self)
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        self.0.with_dependent(|_, parsed| source_line(parsed.find_location(address).ok()??))
    }

    /// Innermost first, with the names that the compiler gave them.
    pub fn scopes(&self, address: u64) -> Vec<Scope> {
        self.0.with_dependent(|files, parsed| {
            let mut lookup = parsed.find_frames(address);
            let mut frames = loop {
                let (load, continuation) = match lookup {
                    LookupResult::Output(Ok(frames)) => break frames,
                    LookupResult::Output(Err(_)) => return Vec::new(),
                    LookupResult::Load { load, continuation } => (load, continuation),
                };
                let reference =
                    Reference { id: load.dwo_id, folder: load.comp_dir, name: load.path };
                let part = files.split.load(&reference, &load.parent, |it| files.parts.alloc(it));
                lookup = continuation.resume(part.map(Arc::new));
            };
            let scopes = std::iter::from_fn(|| frames.next().ok()?).map(|frame| Scope {
                function: frame.function.map(|it| super::table::name_at(it.name.slice(), 0).into()),
                line: frame.location.and_then(source_line),
            });
            scopes.take(MAX_SCOPES).collect()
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
