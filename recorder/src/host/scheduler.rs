//! What the kernel's symbols tell of its scheduler: where to hook it, and which frames are whose.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use super::running_kernel::KALLSYMS;

/// A hook's own frames lie among so many.
const MAX_HOOK_FRAMES: usize = 8;

/// How the functions start that take an interrupt, on x86-64 and on aarch64.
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

/// Where the kernel hides its addresses, only the names are known.
#[derive(Clone, Debug, Default)]
pub struct Scheduler {
    /// Whether it has `sched_exit_tp`, as from Linux 6.16 on.
    pub has_exit_tracepoint: bool,
    /// The name that the compiler has left `finish_task_switch` with.
    pub switch_function: Option<String>,
    /// An address in `__schedule`.
    pub address: u64,
    /// The functions that a thread can block in.
    pub text: Range<u64>,
    hooks: Vec<Range<u64>>,
    interrupts: Vec<Range<u64>>,
}

fn lies_in(ranges: &[Range<u64>], address: u64) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

impl Scheduler {
    pub fn of_this_kernel() -> Self {
        File::open(KALLSYMS).map(|file| Self::read(BufReader::new(file))).unwrap_or_default()
    }

    /// The kernel's own symbols come first, by address.
    fn read(mut kallsyms: impl BufRead) -> Self {
        let (mut found, mut line) = (Self::default(), String::new());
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
        // A function is open, and empty, until a symbol comes after it.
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
            _ if is_switch || is_of_tracepoint => self.hooks.push(address..address),
            _ if starts_with_any(&INTERRUPT_ENTRIES) => self.interrupts.push(address..address),
            _ => {}
        }
        self.has_exit_tracepoint |= name == "__traceiter_sched_exit_tp";
        if is_switch {
            self.switch_function = Some(name.into());
        }
    }

    /// Takes kernel frames from the leaf on, and leaves out those of the program and its hook.
    pub fn without_hook<'a>(&self, frames: &'a [u64]) -> &'a [u64] {
        let innermost = &frames[..frames.len().min(MAX_HOOK_FRAMES)];
        let last = innermost.iter().rposition(|&frame| lies_in(&self.hooks, frame));
        &frames[last.map_or(0, |last| last + 1)..]
    }

    /// The frames of the interrupt that they were taken in, if they were.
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
