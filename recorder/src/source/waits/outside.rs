//! Takes the stack of a thread that is waiting still, and so cannot send it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use bytes::BufMut;
use recorder_common::kernel::Architecture;
use recorder_common::stack::MAX_STACK_BYTES;
use recorder_common::waits::OpenWait;

use super::snapshot::Snapshot;
use crate::bpf::InterpreterTable;
use crate::format::attr::{Attr, Flags, SampleType, UserStack};
use crate::format::note::Cut;
use crate::format::stack_copy::{Piece, StackCopy};
use crate::format::{Pid, Tid};
use crate::host::scheduler::Scheduler;
use crate::interpreter::{ProcessMemory, runtime_with_id};

/// Of a stack whose end is not known, such as a goroutine's.
const GUESSED_STACK_BYTES: u64 = 64 << 10;
/// What a record has room for beside a kernel stack and the registers.
const MAX_DUMP_BYTES: u32 = 62 << 10;

/// For each of perf's x86 registers, its place in `pt_regs`. Four are never sampled.
const X86_PLACES: [usize; 24] =
    [10, 5, 11, 12, 13, 14, 4, 19, 16, 18, 17, 20, 0, 0, 0, 0, 9, 8, 7, 6, 3, 2, 1, 0];

struct Thread<'a> {
    report: &'a OpenWait,
    /// `None` if it is out of reach.
    memory: Option<File>,
}

impl Thread<'_> {
    fn register(&self, x86_64: u64, aarch64: u64) -> u64 {
        self.report.registers[Architecture::NATIVE.choose(x86_64, aarch64) as usize]
    }

    fn stack_pointer(&self) -> u64 {
        self.register(19, 31)
    }

    fn is_32_bit(&self) -> bool {
        let status = self.register(17, 33);
        if cfg!(target_arch = "aarch64") { status & 0x10 != 0 } else { status as u16 == 0x23 }
    }

    /// As much of it as is mapped.
    fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        let read = self.memory.as_ref().and_then(|memory| memory.read_at(&mut bytes, address).ok());
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    /// By frame pointers, as the kernel would.
    fn walk(&self, most: usize) -> Vec<u64> {
        let (mut frames, mut pointer) = (vec![self.report.wait.ip], self.register(4, 29));
        while frames.len() < most
            && !self.is_32_bit()
            && let ([outer, caller], _) = self.read(pointer, 16).as_chunks()
        {
            frames.push(u64::from_le_bytes(*caller) & Architecture::NATIVE.address_mask());
            let outer = u64::from_le_bytes(*outer);
            if outer <= pointer {
                break;
            }
            pointer = outer;
        }
        frames
    }

    fn copy(&self) -> StackCopy {
        let address = self.stack_pointer() & !7;
        let OpenWait { pid, tid, main_stack_top, thread_pointer, .. } = *self.report;
        let top = if pid == tid { main_stack_top } else { thread_pointer };
        let used = top.wrapping_sub(address).saturating_add(8) & !7;
        let is_known = used <= MAX_STACK_BYTES as u64;
        let wanted = if is_known { used } else { GUESSED_STACK_BYTES };
        let bytes = self.read(address, wanted);
        let is_full = bytes.len() as u64 == wanted;
        StackCopy {
            is_complete: is_known && is_full,
            reaches_limit: !is_known && is_full,
            pieces: Vec::from_iter(
                (!bytes.is_empty()).then(|| Piece { address, bytes: bytes.into() }),
            ),
            ..StackCopy::default()
        }
    }

    /// See [`Snapshot::dump`].
    fn dump(&self, attr: &Attr) -> Vec<u8> {
        let mut out = Vec::new();
        if attr.samples(SampleType::REGS_USER) {
            out.put_u64_le(if self.is_32_bit() { 1 } else { 2 });
            for number in (0..64).filter(|number| attr.user_regs >> number & 1 != 0) {
                let place = if cfg!(target_arch = "aarch64") {
                    Some(&number)
                } else {
                    X86_PLACES.get(number)
                };
                out.put_u64_le(
                    place.and_then(|&at| self.report.registers.get(at).copied()).unwrap_or(0),
                );
            }
        }
        if attr.samples(SampleType::STACK_USER) {
            let room = attr.user_stack_bytes.min(MAX_DUMP_BYTES).into();
            let bytes = self.read(self.stack_pointer(), room);
            out.put_u64_le(room);
            out.put_slice(&bytes);
            out.put_bytes(0, room as usize - bytes.len());
            out.put_u64_le(bytes.len() as u64);
        }
        out
    }
}

/// The kernel gives another task's frames without those of the scheduler. They are among the words
/// of the stack that lie before the first frame that it does give.
fn kernel_frames(report: &OpenWait, scheduler: &Scheduler) -> Vec<u64> {
    let given = &report.frames[..report.frames.len().min(report.depth as usize)];
    let first = report.kernel_words.iter().position(|word| Some(word) == given.first());
    let before = report.kernel_words[..first.unwrap_or(0)].iter().copied();
    let mut frames = Vec::from_iter(before.filter(|word| scheduler.text.contains(word)));
    frames.dedup();
    frames.extend(given);
    frames
}

/// All that is known without reading the thread's memory.
pub fn glance(report: &OpenWait) -> Snapshot {
    let (pid, tid) = (Pid(report.pid as i32), Tid(report.tid as i32));
    Snapshot { wait: report.wait, pid, tid, cpu: report.cpu, ..Snapshot::default() }
}

/// Adds the stack. Returns whether the recorder may read the thread's memory.
pub fn add_stack(
    snapshot: &mut Snapshot,
    report: &OpenWait,
    attr: &Attr,
    scheduler: &Scheduler,
    interpreters: Option<&InterpreterTable>,
) -> bool {
    let has_stacks = attr.samples(SampleType::CALLCHAIN);
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL) {
        snapshot.kernel_frames = kernel_frames(report, scheduler);
        snapshot.kernel_frames.truncate(attr.frame_limit() - 1);
    }
    if report.wait.in_user_space == 0 {
        return true;
    }
    let memory = File::open(format!("/proc/{}/mem", report.tid));
    let is_denied = memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    let thread = Thread { report, memory: memory.ok() };
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_USER) {
        snapshot.user_frames = thread.walk(attr.frame_limit() - snapshot.kernel_frames.len());
        snapshot.marks.cut = is_denied.then_some(Cut::BadStack);
    }
    snapshot.dump = thread.dump(attr);
    snapshot.copy = (attr.user_stack() == UserStack::Copied).then(|| thread.copy());
    if let Some(copy) = &mut snapshot.copy
        && let Some(memory) = &thread.memory
        && let Some((_, interpreter)) = interpreters.and_then(|it| it.find(report.main_stack_top))
        && let Some(runtime) = runtime_with_id(interpreter.runtime)
    {
        let frames =
            runtime.read_frames(&ProcessMemory(memory), interpreter, report.thread_pointer);
        copy.interpreted = Some(Box::new(frames));
    }
    !(is_denied && has_stacks)
}
