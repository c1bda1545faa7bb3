//! Explains why some of a DSO's code has no symbols.

use super::jit::Distrust;
use super::{DsoId, Origin, Symbols};

/// What is missing to symbolize an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    /// No record says what is at the address.
    Mapping,
    /// The binary was read, and has no symbol there.
    Symbols,
    /// The binary cannot be read, and the recording embeds nothing for it.
    Binary,
    JitMap,
    /// There is a JIT map or dump, but it is not known to belong to the process.
    TrustedJitMap(Distrust),
    JitMapEntry,
    KernelSymbols,
}

impl Symbols {
    /// What is missing for the DSO's addresses without a symbol. `None` if a warning has already
    /// explained that.
    pub fn lack(&self, id: DsoId) -> Option<Lack> {
        let dso = self.dso(id);
        let is_embedded = self.embedded(id).is_some();
        Some(match dso.description.origin {
            Origin::File { .. } | Origin::Vdso { .. } => match self.names(id) {
                None if dso.was_warned_of.get() => return None,
                None if !is_embedded => Lack::Binary,
                _ => Lack::Symbols,
            },
            Origin::Jit(_) if self.has_jit_names(id) => Lack::JitMapEntry,
            Origin::Jit(_) => self.jit_distrust(id).map_or(Lack::JitMap, Lack::TrustedJitMap),
            Origin::Kernel | Origin::Module { .. } if self.kernel.was_warned_of() => return None,
            Origin::Kernel | Origin::Module { .. } => Lack::KernelSymbols,
            Origin::Interpreted(_) | Origin::Generated { .. } | Origin::Anonymous => Lack::Mapping,
        })
    }
}
