//! Why some of a DSO's code has no names.

use super::jit::Distrust;
use super::{DsoId, Origin, Symbols};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    /// No record says what is at the address.
    Mapping,
    /// The binary was read, and has no symbol there.
    Symbols,
    Binary,
    JitMap,
    /// There is one, but it is not known to be the process's.
    TrustedJitMap(Distrust),
    JitMapEntry,
    KernelSymbols,
}

impl Symbols {
    /// `None` if a warning has said it already.
    pub fn lack(&self, id: DsoId) -> Option<Lack> {
        let (dso, is_embedded) = (self.dso(id), self.embedded(id).is_some());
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
