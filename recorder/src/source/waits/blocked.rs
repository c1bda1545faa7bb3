//! Reads the stack of a thread that is still waiting, and so cannot run the program that would send
//! it. The task iterator reports the registers and the kernel stack, and the user stack is read
//! from `/proc/TID/mem`.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use bytes::BufMut;
use recorder_common::kernel::Architecture;
use recorder_common::stack::MAX_STACK_BYTES;
use recorder_common::waits::OpenWait;

use super::wait_sample::WaitSample;
use crate::bpf::InterpreterTable;
use crate::format::attr::{Attr, Flags, SampleType, UserStack};
use crate::format::note::Cut;
use crate::format::stack_copy::{Piece, StackCopy};
use crate::format::{Pid, Tid};
use crate::host::scheduler::Scheduler;
use crate::interpreter::{ProcessMemory, runtime_with_id};

/// How much is copied of a stack whose end is not known, such as a goroutine's.
const GUESSED_STACK_BYTES: u64 = 64 << 10;
/// The largest stack dump that fits in a record beside a kernel stack and the registers.
const MAX_DUMP_BYTES: u32 = 62 << 10;

/// For each of perf's x86 registers, its index in `pt_regs`. The four segment registers from DS to
/// GS are never sampled.
const X86_REGISTER_INDEXES: [usize; 24] =
    [10, 5, 11, 12, 13, 14, 4, 19, 16, 18, 17, 20, 0, 0, 0, 0, 9, 8, 7, 6, 3, 2, 1, 0];

struct Thread<'a> {
    report: &'a OpenWait,
    /// The thread's `/proc/TID/mem`, or `None` if that could not be opened.
    memory: Option<File>,
}

impl Thread<'_> {
    /// Takes the register's index in `pt_regs` on each architecture.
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

    /// Reads up to `len` bytes of the thread's memory, as far as they are mapped.
    fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        let read = self.memory.as_ref().and_then(|memory| memory.read_at(&mut bytes, address).ok());
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    /// Walks the user stack by frame pointers, as the kernel would.
    fn walk(&self, max_frames: usize) -> Vec<u64> {
        let mut frames = vec![self.report.wait.ip];
        let mut pointer = self.register(4, 29);
        while frames.len() < max_frames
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

    /// Copies the part of the user stack that is in use.
    fn copy(&self) -> StackCopy {
        let address = self.stack_pointer() & !7;
        let OpenWait { pid, tid, main_stack_top, thread_pointer, .. } = *self.report;
        let top = if pid == tid { main_stack_top } else { thread_pointer };
        let used = top.wrapping_sub(address).saturating_add(8) & !7;
        let is_known = used <= MAX_STACK_BYTES as u64;
        let wanted = if is_known { used } else { GUESSED_STACK_BYTES };
        let bytes = self.read(address, wanted);
        let is_full = bytes.len() as u64 == wanted;
        let pieces = if bytes.is_empty() {
            Vec::new()
        } else {
            vec![Piece { address, bytes: bytes.into() }]
        };
        StackCopy {
            is_complete: is_known && is_full,
            reaches_limit: !is_known && is_full,
            pieces,
            ..StackCopy::default()
        }
    }

    /// Encodes the user registers and the stack dump, for [`WaitSample::dump`].
    fn dump(&self, attr: &Attr) -> Vec<u8> {
        let mut out = Vec::new();
        if attr.samples(SampleType::REGS_USER) {
            out.put_u64_le(if self.is_32_bit() { 1 } else { 2 });
            for number in (0..64).filter(|number| attr.user_regs >> number & 1 != 0) {
                let index = if cfg!(target_arch = "aarch64") {
                    Some(&number)
                } else {
                    X86_REGISTER_INDEXES.get(number)
                };
                out.put_u64_le(
                    index.and_then(|&at| self.report.registers.get(at).copied()).unwrap_or(0),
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

/// The thread's kernel frames, leaf first. `bpf_get_task_stack` leaves out the scheduler's own
/// frames. They are recovered from the words of the stack that come before the first frame that it
/// does return.
fn kernel_frames(report: &OpenWait, scheduler: &Scheduler) -> Vec<u64> {
    let given = &report.frames[..report.frames.len().min(report.depth as usize)];
    let first = report.kernel_words.iter().position(|word| Some(word) == given.first());
    let before = report.kernel_words[..first.unwrap_or(0)].iter().copied();
    let mut frames = Vec::from_iter(before.filter(|word| scheduler.text.contains(word)));
    frames.dedup();
    frames.extend(given);
    frames
}

/// The sample of a waiting thread, with only what is known without reading the thread's memory.
pub fn sample_without_stack(report: &OpenWait) -> WaitSample {
    let (pid, tid) = (Pid(report.pid as i32), Tid(report.tid as i32));
    WaitSample { wait: report.wait, pid, tid, cpu: report.cpu, ..WaitSample::default() }
}

/// Adds the thread's stack to its sample. Returns false if the user stack is wanted but the
/// recorder may not read the thread's memory.
pub fn add_stack(
    wait_sample: &mut WaitSample,
    report: &OpenWait,
    attr: &Attr,
    scheduler: &Scheduler,
    interpreters: Option<&InterpreterTable>,
) -> bool {
    let has_stacks = attr.samples(SampleType::CALLCHAIN);
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL) {
        wait_sample.kernel_frames = kernel_frames(report, scheduler);
        wait_sample.kernel_frames.truncate(attr.frame_limit() - 1);
    }
    if report.wait.in_user_space == 0 {
        return true;
    }
    let memory = File::open(format!("/proc/{}/mem", report.tid));
    let is_denied = memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    let thread = Thread { report, memory: memory.ok() };
    if has_stacks && !attr.has(Flags::EXCLUDE_CALLCHAIN_USER) {
        wait_sample.user_frames = thread.walk(attr.frame_limit() - wait_sample.kernel_frames.len());
        wait_sample.marks.cut = is_denied.then_some(Cut::BadStack);
    }
    wait_sample.dump = thread.dump(attr);
    wait_sample.copy = (attr.user_stack() == UserStack::Copied).then(|| thread.copy());
    if let Some(copy) = &mut wait_sample.copy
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
