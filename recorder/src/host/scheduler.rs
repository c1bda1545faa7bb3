//! Finds in kallsyms where to hook the scheduler, and which kernel frames belong to the scheduler,
//! to a hook or to an interrupt.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::running_kernel::KALLSYMS;

/// A hook's own frames lie among this many innermost frames.
const MAX_HOOK_FRAMES: usize = 8;

/// The name prefixes of the functions that enter an interrupt, on x86-64 and on aarch64.
const INTERRUPT_ENTRIES: [&str; 11] = [
    "asm_sysvec_",
    "asm_common_interrupt",
    "common_interrupt",
    "sysvec_",
    "fred_sysvec_",
    "el0_interrupt",
    "el1_interrupt",
    "el0t_64_irq",
    "el1h_64_irq",
    "el0_irq",
    "el1_irq",
];

/// The scheduler's symbols. If the kernel hides its addresses, only the names are known.
#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    /// Whether the kernel has `sched_exit_tp`, as from Linux 6.16 on.
    pub has_exit_tracepoint: bool,
    /// The symbol of `finish_task_switch`, to which the compiler may have added a suffix.
    pub switch_function: Option<String>,
    /// An address in `__schedule`.
    pub address: u64,
    /// The functions that a thread can block in.
    pub text: Range<u64>,
    /// The functions that run a hook's eBPF program.
    hooks: Vec<Range<u64>>,
    /// The functions in [`INTERRUPT_ENTRIES`].
    interrupts: Vec<Range<u64>>,
}

fn lies_in(ranges: &[Range<u64>], address: u64) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

impl Scheduler {
    pub fn of_this_kernel() -> Self {
        File::open(KALLSYMS).map(|file| Self::read(BufReader::new(file))).unwrap_or_default()
    }

    /// Reads the kernel's own symbols, which come first and are sorted by address. It stops at the
    /// first symbol of a module, whose line has a tab.
    fn read(mut kallsyms: impl BufRead) -> Self {
        let mut found = Self::default();
        let mut line = String::new();
        while kallsyms.read_line(&mut line).is_ok_and(|len| len > 0) && !line.contains('\t') {
            if let Some((address, rest)) = line.trim_end().split_once(' ')
                && let (Ok(address), Some(name)) = (u64::from_str_radix(address, 16), rest.get(2..))
            {
                found.add(address, name);
            }
            line.clear();
        }
        found
    }

    fn add(&mut self, address: u64, name: &str) {
        // A function's range stays empty until a symbol at a higher address ends it.
        for open in [self.hooks.last_mut(), self.interrupts.last_mut()].into_iter().flatten() {
            if open.is_empty() {
                open.end = address;
            }
        }
        let starts_with_any = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let is_switch = name.starts_with("finish_task_switch") && !name.contains("cold");
        let is_of_tracepoint =
            starts_with_any(&["__bpf_trace_sched_", "__traceiter_sched_", "bpf_trace_run"]);
        match name {
            "__sched_text_start" => self.text.start = address,
            "__sched_text_end" => self.text.end = address,
            "__schedule" => self.address = address,
            _ => {
                if is_switch || is_of_tracepoint {
                    self.hooks.push(address..address);
                } else if starts_with_any(&INTERRUPT_ENTRIES) {
                    self.interrupts.push(address..address);
                }
            }
        }
        self.has_exit_tracepoint |= name == "__traceiter_sched_exit_tp";
        if is_switch {
            self.switch_function = Some(name.into());
        }
    }

    /// Takes kernel frames, leaf first, and strips those of the eBPF program and its hook.
    pub fn without_hook<'a>(&self, frames: &'a [u64]) -> &'a [u64] {
        let innermost = &frames[..frames.len().min(MAX_HOOK_FRAMES)];
        let last = innermost.iter().rposition(|&frame| lies_in(&self.hooks, frame));
        &frames[last.map_or(0, |last| last + 1)..]
    }

    /// If `frames` were taken in an interrupt, returns those from the leaf to the interrupt's
    /// entry.
    pub fn of_interrupt<'a>(&self, frames: &'a [u64]) -> Option<&'a [u64]> {
        let entry = frames.iter().position(|&frame| lies_in(&self.interrupts, frame))?;
        Some(&frames[..=entry])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_told_apart_by_the_functions_that_they_lie_in() {
        let symbols = "100 t finish_task_switch.isra.0\n200 T bpf_trace_run4\n200 t alias\n300 T wake\n\
             400 T asm_sysvec_call_function\n500 T __sched_text_start\n510 t __schedule\n\
             600 T __sched_text_end\n700 t finish_task_switch.isra.0.cold\n\
             900 t __traceiter_sched_exit_tp\t[module]\n";
        let scheduler = Scheduler::read(symbols.as_bytes());
        assert_eq!(scheduler.switch_function.as_deref(), Some("finish_task_switch.isra.0"));
        assert!(!scheduler.has_exit_tracepoint && scheduler.text == (0x500..0x600));
        assert_eq!(scheduler.without_hook(&[0x9999, 0x2ff, 0x300, 0x520]), [0x300, 0x520]);
        assert_eq!(scheduler.of_interrupt(&[0x300, 0x410, 0x520]), Some(&[0x300, 0x410][..]));
        assert_eq!(scheduler.of_interrupt(&[0x300, 0x520]), None);
    }
}
