//! Source lines and inlined functions. Opening DWARF is costly, so it waits until it is needed.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use addr2line::Context;
use addr2line::gimli::{self, EndianSlice, RunTimeEndian, SectionId};
use object::{Object, ObjectSection};

use super::demangle::demangle;
use super::image::Image;
use super::locate::Sources;
use crate::format::side_band::BuildId;

const MAX_SECTION_BYTES: u64 = 4 << 30;

type Slice = EndianSlice<'static, RunTimeEndian>;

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

/// Its sections are leaked: what is opened is used until the process ends.
pub struct Dwarf(Context<Slice>);

impl Dwarf {
    pub fn open(image: &Arc<Image>, sources: &Sources) -> Option<Self> {
        let image: &'static Image = Box::leak(Box::new(Arc::clone(image)));
        let elf = image.elf()?;
        let mut dwarf = gimli::Dwarf::load(|id| Ok::<_, ()>(section(&elf, id))).ok()?;
        // dwz moves what several binaries share into a file of its own.
        let shared = elf.gnu_debugaltlink().ok().flatten().and_then(|(path, id)| {
            sources.with_build_id(BuildId::new(id)?, [OsStr::from_bytes(path).into()])
        });
        if let Some(shared) = shared.and_then(|shared| Box::leak(Box::new(shared)).elf()) {
            dwarf.load_sup(|id| Ok::<_, ()>(section(&shared, id))).ok()?;
        }
        Context::from_dwarf(dwarf).ok().map(Self)
    }

    pub fn line(&self, address: u64) -> Option<SourceLine> {
        source_line(self.0.find_location(address).ok()??)
    }

    /// Innermost first.
    pub fn scopes(&self, address: u64) -> Vec<Scope> {
        let Ok(mut frames) = self.0.find_frames(address).skip_all_loads() else {
            return Vec::new();
        };
        let scopes = std::iter::from_fn(|| frames.next().ok()?).map(|frame| Scope {
            function: frame.function.map(|function| demangle(function.name.slice()).into_owned()),
            line: frame.location.and_then(source_line),
        });
        scopes.collect()
    }
}

fn source_line(location: addr2line::Location) -> Option<SourceLine> {
    Some(SourceLine { file: location.file?.into(), line: location.line? })
}

fn section(elf: &object::File<'static>, id: SectionId) -> Slice {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    let is_needed = !matches!(
        id,
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
    );
    let data = elf.section_by_name(id.name()).filter(|_| is_needed).and_then(|section| {
        section
            .compressed_data()
            .ok()
            .filter(|data| data.uncompressed_size <= MAX_SECTION_BYTES)?
            .decompress()
            .ok()
    });
    let bytes = match data.unwrap_or_default() {
        Cow::Borrowed(bytes) => bytes,
        Cow::Owned(bytes) => bytes.leak(),
    };
    EndianSlice::new(
        bytes,
        if elf.is_little_endian() { RunTimeEndian::Little } else { RunTimeEndian::Big },
    )
}
