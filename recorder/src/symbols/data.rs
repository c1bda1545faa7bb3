//! What a mapped binary has at an address of its data: a constant, or a variable's name.

use std::ops::Range;

use super::variables::Variables;
use super::{DsoId, Symbols};

impl Symbols {
    /// The address in a binary's own terms, if its code is mapped at `code` with this `bias`.
    pub fn data_address(
        &self,
        dso: DsoId,
        code: &Range<u64>,
        bias: u64,
        address: u64,
    ) -> Option<u64> {
        Some(address.wrapping_sub(self.files_or_stand_in(dso)?.binary.load_bias(code, bias)?))
    }

    /// At most `limit` bytes from an address on. `None` unless the binary has them read-only.
    pub fn constant_at(&self, dso: DsoId, address: u64, limit: usize) -> Option<Vec<u8>> {
        let files = self.files_or_stand_in(dso)?;
        let bytes = files.binary.constants_from(address)?;
        Some(bytes[..bytes.len().min(limit)].into())
    }

    /// The binary's variables, if an address is among them.
    pub fn variables_around(&self, dso: DsoId, address: u64) -> Option<Variables> {
        let files = self.files_or_stand_in(dso).filter(|it| it.binary.is_writable_at(address))?;
        Some(Variables::new(files.binary.clone(), files.debug.clone()))
    }
}
