//! Reads a binary's machine code, from the recording or from the file.

use std::ops::Range;

use super::section::Section;
use super::{DsoId, Origin, Place, SymbolId, Symbols};

pub struct FunctionCode {
    bytes: Section,
    /// The ELF address of the function's first byte.
    pub address: u64,
    /// The ELF `e_machine` value.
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
        if let Some(code) = self.embedded(symbol.dso).and_then(|it| it.code.get(&range)) {
            let bytes = Section::from(code.bytes.clone());
            return Some(FunctionCode { bytes, address: code.address, machine: code.machine });
        }
        let addresses = self.addresses(symbol.dso).filter(|it| !it.image.is_stand_in())?;
        let address = addresses.of(range.start)?;
        let image = addresses.image;
        let start = usize::try_from(image.offset_of(address)?).ok()?;
        let room = image.bytes().len().checked_sub(start)?;
        let len = room.min(range.end.wrapping_sub(range.start) as usize);
        let machine = image.machine()?;
        Some(FunctionCode { bytes: Section::InFile(image, start..start + len), address, machine })
    }

    /// False only if the binary can be opened, and none of its executable segments overlaps
    /// `offsets`.
    pub fn may_contain_code(&self, id: DsoId, offsets: Range<u64>) -> bool {
        let overlaps =
            |(_, code): (u64, Range<u64>)| code.start < offsets.end && offsets.start < code.end;
        self.files(id).is_none_or(|files| files.binary.code_segments().any(overlaps))
    }

    /// Whether the instruction just before a place may be a call. `None` if that is unknown.
    pub fn follows_call(&self, place: Place) -> Option<bool> {
        let Some(files) = self.files(place.dso) else {
            if matches!(self.dso(place.dso).description.origin, Origin::Jit(_)) {
                return None;
            }
            let embedded = self.embedded(place.dso)?;
            return Some(!embedded.after_no_call.contains(&place.offset));
        };
        let code = files.binary.bytes().get(..place.offset as usize)?.last_chunk()?;
        Some(files.binary.architecture()?.may_end_with_call(u64::from_le_bytes(*code)))
    }
}
