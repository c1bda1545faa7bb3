//! Gets and unwinds the user stack of a thread, without stopping it.

use std::os::fd::AsFd;
use std::time::Instant;

use bytes::BytesMut;
use recorder_common::kernel;
use recorder_common::probes::ListedThread;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::param::page_size;

use crate::format::attr::{Attr, Flags, SampleType, pmu, software};
use crate::format::record::{Kind, Record};
use crate::format::sample::Sample;
use crate::format::stack_copy::{Piece, StackCopy};
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::machine::Machine;
use crate::perf::event::{EventFd, Subject};
use crate::perf::ring::Ring;
use crate::pipeline::UserCode;
use crate::registers;
use crate::source::files::ProcessCode;
use crate::source::stopped_thread::StoppedThread;
use crate::symbols::unwind::{Architecture, Frame, Memory, Unwinder};

/// How long a thread runs before it is sampled.
const ONE_SHOT_PERIOD_NS: u64 = 20_000;
const DUMP_BYTES: u32 = 60 << 10;
const RING_BYTES: usize = 128 << 10;

/// An event that takes one sample of a thread, with its registers and the inner part of its stack.
pub struct OneShot {
    attr: Attr,
    ring: Ring,
}

impl OneShot {
    pub fn arm(thread: &ListedThread) -> Option<Self> {
        let attr = Attr {
            period_or_freq: ONE_SHOT_PERIOD_NS,
            sample_type: SampleType::REGS_USER | SampleType::STACK_USER,
            flags: Flags::DISABLED,
            wakeup_after: 1,
            user_regs: registers::samplable().map(|(number, _)| 1 << number).sum(),
            user_stack_bytes: DUMP_BYTES,
            ..Attr::new(pmu::SOFTWARE, software::CPU_CLOCK)
        };
        let event =
            EventFd::open(&attr, Subject::Thread(Tid(thread.tid as i32)), None, None).ok()?;
        let ring = Ring::of_event(event, 0, RING_BYTES / page_size(), Clock::MONOTONIC).ok()?;
        ring.owner.enable_once().ok()?;
        Some(Self { attr, ring })
    }

    /// Waits for the sample, and returns the ring's records.
    fn take(&mut self, deadline: Instant) -> BytesMut {
        let timeout = deadline.saturating_duration_since(Instant::now()).try_into().ok();
        let owner = self.ring.owner.as_fd();
        let _ = poll(&mut [PollFd::new(&owner, PollFlags::IN)], timeout.as_ref());
        let mut records = BytesMut::new();
        self.ring.drain(&mut records);
        records
    }
}

/// A frame's instruction, which for a caller is the last byte of its call, and its stack pointer.
#[derive(Clone, Copy)]
pub struct StackFrame {
    pub address: u64,
    pub stack_pointer: u64,
}

pub struct Stack<'a> {
    /// Innermost first.
    pub frames: Vec<StackFrame>,
    /// If unwinding stopped short, every word that may be the address of a missing caller. `None` if
    /// those are not known.
    pub unexplored: Option<Vec<u64>>,
    pub thread: StoppedThread<'a>,
}

pub struct StackReader {
    machine: Machine,
    unwinder: Unwinder,
}

impl StackReader {
    pub fn new<'a>(processes: impl Iterator<Item = (Pid, &'a ProcessCode)>) -> Self {
        let mut machine = Machine::live(Clock::MONOTONIC);
        for (pid, code) in processes {
            let maps = code.all_mappings(pid).filter(|map| map.is_executable());
            maps.for_each(|map| machine.add_running(&map));
        }
        Self { machine, unwinder: Unwinder::default() }
    }

    /// The stack of a thread that is off its CPU. It is valid only if the thread has not run since it
    /// was listed.
    pub fn read<'a>(&mut self, listed: &'a ListedThread) -> Stack<'a> {
        let thread = StoppedThread::new(listed.pid, listed.tid, &listed.user);
        let registers = registers::samplable().map(|(it, _)| (it as u32, thread.perf_register(it)));
        let frame = Frame::new(Architecture::of(kernel::Architecture::NATIVE), registers);
        self.unwind(listed, frame, &thread.copy(), thread)
    }

    /// `None` if the thread has not run by the deadline.
    pub fn read_sampled<'a>(
        &mut self,
        listed: &'a ListedThread,
        mut one_shot: OneShot,
        deadline: Instant,
    ) -> Option<Stack<'a>> {
        let records = one_shot.take(deadline);
        let record = Record::all(&records).find(|record| record.kind() == Kind::SAMPLE)?;
        let details = Sample::parse(record, &one_shot.attr, 0)?.details()?;
        let frame =
            Frame::new(Architecture::of(kernel::Architecture::NATIVE), details.user_regs.iter())?;
        // The outer part is read afterwards. It can have changed only if the thread has left it.
        let thread = StoppedThread::new(listed.pid, listed.tid, &listed.user);
        let address = frame.stack_pointer();
        let later = thread.copy_from(address);
        let outer = later.pieces.first().and_then(|it| it.bytes.get(details.user_stack.len()..));
        let bytes = [details.user_stack, outer.unwrap_or_default()].concat().into();
        let copy = StackCopy { pieces: vec![Piece { address, bytes }], ..later };
        Some(self.unwind(listed, Some(frame), &copy, thread))
    }

    fn unwind<'a>(
        &mut self,
        listed: &ListedThread,
        frame: Option<Frame>,
        copy: &StackCopy,
        thread: StoppedThread<'a>,
    ) -> Stack<'a> {
        let mut frames = Vec::new();
        let Some(mut frame) = frame else { return Stack { frames, unexplored: None, thread } };
        let view = self.machine.view(Pid(listed.pid as i32), Tid(listed.tid as i32));
        let code = UserCode { thread: &view, time: Clock::MONOTONIC.now_ns(), architecture: None };
        let outcome =
            self.unwinder.unwind(&mut frame, &Memory::of_copy(copy), &code, &mut (), |frame| {
                frames.push(StackFrame {
                    address: frame.address,
                    stack_pointer: frame.stack_pointer(),
                });
            });
        let rest = || {
            let words = copy
                .pieces
                .iter()
                .flat_map(|it| (it.address..).step_by(8).zip(it.bytes.as_chunks().0));
            let outer = words.filter(|&(address, _)| address >= frame.stack_pointer());
            outer
                .map(|(_, word)| u64::from_le_bytes(*word))
                .chain(frame.known_registers())
                .collect()
        };
        let unexplored =
            if outcome.is_ok() { Some(Vec::new()) } else { copy.is_complete.then(rest) };
        Stack { frames, unexplored, thread }
    }
}
