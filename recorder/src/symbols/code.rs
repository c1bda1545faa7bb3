//! The machine code at a place, and the text of its source.

use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use foldhash::HashMap;

use super::section::Section;
use super::{DsoId, Origin, Place, SourceLine, SymbolId, Symbols};

const MAX_SOURCE_BYTES: u64 = 32 << 20;
const MAX_OPEN_SOURCE_BYTES: usize = 64 << 20;

pub struct FunctionCode {
    bytes: Section,
    /// Of its first byte, in its binary.
    pub address: u64,
    /// As ELF numbers it.
    pub machine: u16,
}

impl FunctionCode {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Symbols {
    pub fn code_of(&self, symbol: SymbolId) -> Option<FunctionCode> {
        let range = symbol.range();
        if let Some(code) = self.carried(symbol.dso).and_then(|it| it.code.get(&range)) {
            let bytes = Section::Owned(code.bytes.clone());
            return Some(FunctionCode { bytes, address: code.address, machine: code.machine });
        }
        let addresses = self.addresses(symbol.dso).filter(|it| !it.image.is_stand_in())?;
        let (address, image) = (addresses.of(range.start)?, addresses.image);
        let start = usize::try_from(image.offset_of(address)?).ok()?;
        let room = image.bytes().len().checked_sub(start)?;
        let len = room.min(range.end.wrapping_sub(range.start) as usize);
        let machine = image.machine()?;
        Some(FunctionCode { bytes: Section::InFile(image, start..start + len), address, machine })
    }

    /// False only if the binary is here, and has data at all those offsets.
    pub fn may_hold_code(&self, id: DsoId, offsets: Range<u64>) -> bool {
        let overlaps =
            |(_, code): (u64, Range<u64>)| code.start < offsets.end && offsets.start < code.end;
        self.files(id).is_none_or(|files| files.binary.code_segments().any(overlaps))
    }

    /// Whether the code just before a place may be a call. `None` if that cannot be told.
    pub fn follows_call(&self, place: Place) -> Option<bool> {
        let Some(files) = self.files(place.dso) else {
            let is_compiled = matches!(self.dso(place.dso).description.origin, Origin::Jit(_));
            let carried = self.carried(place.dso).filter(|_| !is_compiled)?;
            return Some(!carried.after_no_call.contains(&place.offset));
        };
        let code = files.binary.bytes().get(..place.offset as usize)?.last_chunk()?;
        Some(files.binary.architecture()?.may_end_with_call(u64::from_le_bytes(*code)))
    }
}

#[derive(Default)]
struct SourceFile {
    text: Vec<u8>,
    newlines: Vec<u32>,
}

/// The text of source lines, from the recording or from files.
#[derive(Default)]
pub struct SourceFiles {
    /// Whether to pass over the files that not everyone may read. Debug information can name any.
    only_public: bool,
    files: HashMap<(DsoId, String), SourceFile>,
    bytes: usize,
}

impl SourceFiles {
    /// For text that is passed on. root takes none that a binary's owner might not have seen.
    pub fn for_sharing() -> Self {
        Self { only_public: rustix::process::geteuid().is_root(), ..Self::default() }
    }

    /// Without the space around it. Empty if it cannot be had.
    pub fn text<'a>(&'a mut self, symbols: &'a Symbols, dso: DsoId, line: &SourceLine) -> &'a [u8] {
        if let Some(text) = symbols.carried(dso).and_then(|it| it.source(line)) {
            return text;
        }
        if self.bytes > MAX_OPEN_SOURCE_BYTES {
            (self.files, self.bytes) = (HashMap::default(), 0);
        }
        let SourceFile { text, newlines } =
            self.files.entry((dso, line.file.clone())).or_insert_with(|| {
                let file =
                    symbols.sources.source(&line.file, symbols.dso(dso).description.build_id);
                let is_public =
                    |file: &std::fs::File| file.metadata().is_ok_and(|it| it.mode() & 0o004 != 0);
                let mut text = Vec::new();
                if let Some(file) = file.filter(|file| !self.only_public || is_public(file)) {
                    let _ = file.take(MAX_SOURCE_BYTES).read_to_end(&mut text);
                }
                let newlines =
                    Vec::from_iter(memchr::memchr_iter(b'\n', &text).map(|at| at as u32));
                self.bytes += line.file.len() + text.len() + size_of_val(&newlines[..]);
                SourceFile { text, newlines }
            });
        let after =
            |count: usize| newlines.get(count - 1).map_or(text.len(), |&at| at as usize + 1);
        match line.line as usize {
            0 => &[],
            1 => text[..after(1)].trim_ascii(),
            number => text[after(number - 1)..after(number)].trim_ascii(),
        }
    }
}
