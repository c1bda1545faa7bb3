//! Explains why some of a DSO's code has no symbols.

use super::jit::Rejection;
use super::{DsoId, Origin, Symbols};

/// What is missing to symbolize an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingInfo {
    /// No record says what is at the address.
    Mapping,
    /// The binary was read, and has no symbol there.
    Symbols,
    /// The binary cannot be read, and the recording embeds nothing for it.
    Binary,
    JitMap,
    /// There is a JIT map or dump, but it is not known to belong to the process.
    TrustedJitMap(Rejection),
    JitMapEntry,
    KernelSymbols,
}

impl Symbols {
    /// What is missing for the DSO's addresses without a symbol. `None` if a warning has already
    /// explained that.
    pub fn missing_info(&self, id: DsoId) -> Option<MissingInfo> {
        let dso = self.dso(id);
        let is_embedded = self.embedded(id).is_some();
        Some(match dso.description.origin {
            Origin::File { .. } | Origin::Vdso { .. } => match self.names(id) {
                None if dso.was_warned_of.get() => return None,
                None if !is_embedded => MissingInfo::Binary,
                _ => MissingInfo::Symbols,
            },
            Origin::Jit(_) if self.has_jit_names(id) => MissingInfo::JitMapEntry,
            Origin::Jit(_) => {
                self.jit_rejection(id).map_or(MissingInfo::JitMap, MissingInfo::TrustedJitMap)
            }
            Origin::Kernel | Origin::Module { .. } if self.kernel.was_warned_of() => return None,
            Origin::Kernel | Origin::Module { .. } => MissingInfo::KernelSymbols,
            Origin::Interpreted(_) | Origin::Generated { .. } | Origin::Anonymous => {
                MissingInfo::Mapping
            }
        })
    }
}
