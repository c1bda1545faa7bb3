//! Unwinds a user stack from its registers and a dump of its top, by DWARF call frame information.
//!
//! Every register is tracked and expressions are evaluated, because signal frames, the dynamic
//! linker's resolver and realigned frames all need one or the other.

mod cfi;
mod rule;

use std::collections::hash_map::Entry;
use std::rc::Rc;

use foldhash::HashMap;

pub(super) use cfi::Cfi;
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
    pub time: u64,
}

#[derive(Default)]
pub struct Unwinder {
    /// Each with the time from which it holds. `None` where a binary has no rule.
    rules: HashMap<Place, (Option<Rc<Rule>>, u64)>,
}

impl Unwinder {
    /// Visits the user frames, leaf first. A caller's address is that of its call's last byte, as
    /// in perf. `machine` is as `uname -m` gives it. `before_opening` is told each address whose
    /// binary is about to be needed.
    pub fn unwind(
        &mut self,
        machine: &str,
        dump: Dump<impl Iterator<Item = (u32, u64)>>,
        symbols: &Symbols,
        locate: impl Fn(u64) -> Place,
        before_opening: impl Fn(u64),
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
            let (rule, doubt) =
                match self.rule(symbols, locate(address), dump.time, architecture, || {
                    before_opening(address);
                }) {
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

    /// Drops the rules of the binaries that are closed.
    pub fn tidy(&mut self, symbols: &Symbols) {
        self.rules.retain(|place, _| symbols.is_open(place.dso));
    }

    fn rule(
        &mut self,
        symbols: &Symbols,
        place: Place,
        time: u64,
        architecture: &Architecture,
        before_opening: impl FnOnce(),
    ) -> Result<Rc<Rule>, Cut> {
        if self.rules.len() == MAX_CACHED_RULES {
            self.rules.clear();
        }
        let (rule, valid_from) = match self.rules.entry(place) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                before_opening();
                let dso = symbols.dso(place.dso);
                let files = symbols.files(place.dso).ok_or(match dso.description.origin {
                    Origin::File { .. } | Origin::Vdso { .. } => Cut::NoBinary,
                    Origin::Jit(_) => Cut::NoUnwindInfo,
                    _ => Cut::BadStack,
                })?;
                let rule = files.cfi().rule(place.offset, architecture);
                if !files.binary.is_intact() {
                    return Err(Cut::NoBinary);
                }
                new.insert((rule.map(Rc::new), dso.valid_from()))
            }
        };
        if time < *valid_from { Err(Cut::NoBinary) } else { rule.clone().ok_or(Cut::NoUnwindInfo) }
    }
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use super::*;
    use crate::format::Pid;
    use crate::host::procfs;
    use crate::symbols::{Description, Sources};

    const STACK_POINTER: u32 = 7;
    const INSTRUCTION_POINTER: u32 = 8;

    /// Unwinds a stack of this very program's functions, each at its first instruction, where the
    /// return address is all that its frame holds. Returns how many were found.
    fn unwind(
        unwinder: &mut Unwinder,
        symbols: &Symbols,
        dso: DsoId,
        is_full: bool,
    ) -> (usize, Cut) {
        let functions = [Symbols::new as *const (), Symbols::retry as _, procfs::processes as _];
        let functions = functions.map(|function| function.addr() as u64);
        let maps = std::fs::read("/proc/self/maps").unwrap();
        let maps =
            maps.split(|&byte| byte == b'\n').filter_map(|line| procfs::parse_map(line, Pid(1)));
        let text =
            maps.into_iter().find(|map| functions[0].wrapping_sub(map.start) < map.len).unwrap();
        let locate = |address: u64| Place { dso, offset: address - text.start + text.file_offset };

        let bytes: Vec<u8> = functions[1..].iter().flat_map(|at| (at + 1).to_le_bytes()).collect();
        let registers = [(STACK_POINTER, 0x7000), (INSTRUCTION_POINTER, functions[0])].into_iter();
        let (dump, mut found) = (Dump { registers, bytes: &bytes, is_full, time: 0 }, Vec::new());
        let outcome = unwinder.unwind("x86_64", dump, symbols, locate, |_| {}, |at| found.push(at));
        assert_eq!(found, functions[..found.len()]);
        (found.len(), outcome.unwrap_err())
    }

    #[test]
    fn callers_are_found_once_the_binary_is_and_the_cause_of_the_end_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut symbols) = (folder.path().join("app"), Symbols::new(Sources::default()));
        let (origin, name) = (Origin::File { inode: None }, path.as_os_str().as_encoded_bytes());
        let dso =
            symbols.register(Description { path: name.into(), origin, build_id: None }, None, 0);
        let mut unwinder = Unwinder::default();
        assert_eq!(unwind(&mut unwinder, &symbols, dso, true), (1, Cut::NoBinary));

        std::os::unix::fs::symlink(std::env::current_exe().unwrap(), &path).unwrap();
        symbols.retry();
        assert_eq!(unwind(&mut unwinder, &symbols, dso, true), (3, Cut::DumpTooSmall));
        assert_eq!(unwind(&mut unwinder, &symbols, dso, false), (3, Cut::BadStack));

        symbols.retain(|_| false);
        unwinder.tidy(&symbols);
        assert!(unwinder.rules.is_empty());
    }
}
