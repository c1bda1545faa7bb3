//! Reads source lines and inlined functions from DWARF. Opening DWARF is expensive, so it is only
//! done when first needed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use addr2line::gimli::{self, DwarfSections, EndianSlice, RunTimeEndian, SectionId};
use addr2line::{Context, LookupContinuation, LookupResult};
use object::Object;
use typed_arena::Arena;

use super::image::Image;
use super::locate::SymbolSources;
use super::section::Section;
use super::split::{DwoReference, SplitFiles};
use crate::format::side_band::BuildId;

/// The limit on the depth of inlining at one address.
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
pub struct FunctionScope {
    pub function: Option<Vec<u8>>,
    pub line: Option<SourceLine>,
}

/// The DWARF sections of one file.
pub struct DebugFile {
    sections: DwarfSections<Section>,
    endian: RunTimeEndian,
}

impl DebugFile {
    pub fn new(image: &Arc<Image>) -> Option<Self> {
        Self::with_names(image, |id| Some(id.name()))
    }

    /// For a `.dwo` file.
    pub fn dwo(image: &Arc<Image>) -> Option<Self> {
        Self::with_names(image, SectionId::dwo_name)
    }

    fn with_names(image: &Arc<Image>, name: fn(SectionId) -> Option<&'static str>) -> Option<Self> {
        let load = |id: SectionId| {
            let name = if is_needed(id) { name(id) } else { None };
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

    /// Like [`Self::dwarf`], with `shared` as the supplementary file. See [`shared_file`].
    pub fn dwarf_with<'a>(&'a self, shared: Option<&'a Self>) -> gimli::Dwarf<Slice<'a>> {
        let mut dwarf = self.dwarf();
        if let Some(shared) = shared {
            dwarf.set_sup(shared.dwarf());
        }
        dwarf
    }
}

/// The files that hold a binary's DWARF: its own, dwz's supplementary file, and split DWARF.
struct DwarfFiles {
    own: DebugFile,
    shared: Option<DebugFile>,
    split: SplitFiles,
    /// The `.dwo` files that have been opened.
    dwo_files: Arena<DebugFile>,
}

self_cell::self_cell!(
    struct Opened {
        owner: DwarfFiles,
        #[not_covariant]
        dependent: Parsed,
    }
);

pub struct Dwarf(Opened);

/// Opens the supplementary file, into which dwz moves the DWARF that several binaries share.
pub(super) fn shared_file(image: &Image, sources: &SymbolSources) -> Option<Arc<Image>> {
    let (path, id) = image.elf()?.gnu_debugaltlink().ok()??;
    let shared = sources.with_build_id(BuildId::new(id)?, [OsStr::from_bytes(path).into()])?;
    shared.charge_to(&sources.budget);
    Some(Arc::new(shared))
}

impl Dwarf {
    pub fn open(image: &Arc<Image>, sources: &SymbolSources, split: SplitFiles) -> Option<Self> {
        let shared = shared_file(image, sources).as_ref().and_then(DebugFile::new);
        let files =
            DwarfFiles { own: DebugFile::new(image)?, shared, split, dwo_files: Arena::new() };
        let opened = Opened::try_new(files, |files| {
            Context::from_dwarf(files.own.dwarf_with(files.shared.as_ref()))
        });
        opened.ok().map(Self)
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        self.0.with_dependent(|_, parsed| source_line(parsed.find_location(address).ok()??))
    }

    /// The functions that are active at an address, innermost first. Names are not demangled.
    pub fn scopes(&self, address: u64) -> Vec<FunctionScope> {
        self.0.with_dependent(|files, parsed| {
            let mut lookup = parsed.find_frames(address);
            let mut frames = loop {
                let (load, continuation) = match lookup {
                    LookupResult::Output(Ok(frames)) => break frames,
                    LookupResult::Output(Err(_)) => return Vec::new(),
                    LookupResult::Load { load, continuation } => (load, continuation),
                };
                let reference =
                    DwoReference { id: load.dwo_id, directory: load.comp_dir, name: load.path };
                let dwo =
                    files.split.load(&reference, &load.parent, |it| files.dwo_files.alloc(it));
                lookup = continuation.resume(dwo.map(Arc::new));
            };
            let scopes = std::iter::from_fn(|| frames.next().ok()?).map(|frame| FunctionScope {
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
