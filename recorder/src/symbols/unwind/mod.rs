//! Unwinds a user stack from its registers and a dump of its top, by DWARF call frame information.
//!
//! Every register is tracked and expressions are evaluated, because signal frames, the dynamic
//! linker's resolver and realigned frames all need one or the other.

mod cfi;
mod rule;

use std::rc::Rc;

use foldhash::HashMap;

use cfi::Cfi;
use rule::{Architecture, Memory, Registers, Rule};

use super::{DsoId, Origin, Place, Symbols};
use crate::format::note::Cut;

/// Rules are forgotten beyond this many, so that memory stays flat.
const MAX_CACHED_RULES: usize = 1 << 16;
pub const MAX_FRAMES: usize = 4096;

/// The top of a thread's stack.
pub struct Dump<'a, R> {
    /// Numbers and values, in perf's numbering.
    pub registers: R,
    pub bytes: &'a [u8],
    /// Whether the stack went on beyond the dump.
    pub is_full: bool,
}

#[derive(Default)]
pub struct Unwinder {
    tables: HashMap<DsoId, Option<Cfi>>,
    rules: HashMap<Place, Result<Rc<Rule>, Cut>>,
}

impl Unwinder {
    /// Visits the user frames, leaf first. A caller's address is that of its call's last byte, as
    /// in perf. `machine` is as `uname -m` gives it.
    pub fn unwind(
        &mut self,
        machine: &str,
        dump: Dump<impl Iterator<Item = (u32, u64)>>,
        symbols: &Symbols,
        locate: impl Fn(u64) -> Place,
        mut visit: impl FnMut(u64),
    ) -> Result<(), Cut> {
        let architecture = Architecture::named(machine).ok_or(Cut::NoUnwindInfo)?;
        let (mut address, mut registers) =
            Registers::from_perf(architecture, dump.registers).ok_or(Cut::BadStack)?;
        let memory = Memory {
            start: registers.get(architecture.stack_pointer).ok_or(Cut::BadStack)?,
            bytes: dump.bytes,
        };
        let mut is_interrupted = true;
        for _ in 0..MAX_FRAMES {
            visit(address);
            let (rule, doubt) = match self.rule(symbols, locate(address), architecture) {
                Ok(rule) => (rule, None),
                // Code without unwind information may still keep frame pointers, as JIT code does.
                Err(cause) => (Rc::new(Rule::frame_pointer(architecture)), Some(cause)),
            };
            let caller = rule
                .apply(&mut registers, &memory, architecture, is_interrupted)
                .map_err(|cause| match cause {
                    Cut::DumpTooSmall if dump.is_full => doubt.unwrap_or(cause),
                    _ => doubt.unwrap_or(Cut::BadStack),
                })?;
            is_interrupted = rule.is_signal_frame;
            address = match (caller, doubt) {
                (None, None) => return Ok(()),
                (Some(caller), None) => caller - u64::from(!is_interrupted),
                (Some(caller), Some(_)) if locate(caller).dso != DsoId::UNKNOWN => caller - 1,
                (_, Some(cause)) => return Err(cause),
            };
        }
        Err(Cut::BadStack)
    }

    fn rule(
        &mut self,
        symbols: &Symbols,
        place: Place,
        architecture: &Architecture,
    ) -> Result<Rc<Rule>, Cut> {
        if self.rules.len() == MAX_CACHED_RULES {
            self.rules.clear();
        }
        let find = || {
            let cause = match symbols.dso(place.dso).description.origin {
                Origin::File { .. } | Origin::Vdso { .. } => Cut::NoBinary,
                Origin::Jit(_) => Cut::NoUnwindInfo,
                _ => Cut::BadStack,
            };
            let load = || symbols.images(place.dso).map(|(binary, debug)| Cfi::new(binary, debug));
            let cfi = self.tables.entry(place.dso).or_insert_with(load).as_ref().ok_or(cause)?;
            cfi.rule(place.offset, architecture).map(Rc::new).ok_or(Cut::NoUnwindInfo)
        };
        self.rules.entry(place).or_insert_with(find).clone()
    }
}
