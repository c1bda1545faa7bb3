//! The sample of a wait or of a waker, in a form that can be changed, and its encoding as a SAMPLE
//! record.

use bytes::BufMut;
use recorder_common::field::{Field, Values};
use recorder_common::program::{Program, Verdict};
use recorder_common::waits::{Wait, kind};
use zerocopy::FromBytes;

use crate::format::Cursor;
use crate::format::attr::{Attr, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::note::{Marks, UndecidedCause};
use crate::format::record::{Kind, Mode, misc, put_record};
use crate::format::sample::put_labels;
use crate::format::sample::{Sample, marker};
use crate::format::stack_copy::{SampleKey, StackCopy};
use crate::format::{Pid, Tid};
use crate::host::scheduler::Scheduler;
use crate::queue::Queue;

/// The event that a [`WaitSample`] is written for.
#[derive(Clone, Copy)]
pub struct Layout {
    pub event: usize,
    pub id: u64,
    /// The layout that the pipeline expects of the event's samples.
    pub attr: Attr,
}

#[derive(Clone, Default)]
pub struct WaitSample {
    pub wait: Wait,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u32,
    /// Both lists of frames are leaf first.
    pub kernel_frames: Vec<u64>,
    pub user_frames: Vec<u64>,
    pub marks: Marks,
    /// The user registers and the stack dump, encoded as in a SAMPLE record. Empty if there are
    /// none.
    pub dump: Vec<u8>,
    pub copy: Option<StackCopy>,
    /// Its raw list of labels.
    pub labels: Vec<u8>,
    /// recorder's own bits of the record's `misc`, besides the marks and the state.
    pub flags: u16,
}

impl WaitSample {
    /// Decodes a sample that the eBPF program has relayed.
    pub fn of_sample(
        sample: &Sample,
        copy: Option<StackCopy>,
        scheduler: &Scheduler,
    ) -> Option<Self> {
        let details = sample.details()?;
        let (mut wait, rest) = Wait::read_from_prefix(details.raw).ok()?;
        let mut rest = Cursor::new(rest);
        let labels = rest.u64().and_then(|len| rest.bytes(len)).unwrap_or_default();
        if sample.attr.samples(SampleType::CGROUP) {
            wait.cgroup = details.cgroup;
        }
        let frames_in = |mode| {
            Vec::from_iter(sample.frames().filter(|frame| frame.0 == mode).map(|frame| frame.1))
        };
        let in_kernel = frames_in(Mode::Kernel);
        let own = scheduler.without_hook(&in_kernel);
        let cpu = sample.cpu.unwrap_or(0);
        // If an interrupt did the waking, the thread that it interrupted is not the waker.
        let is_waker = matches!(wait.kind, kind::WAKING | kind::WAKING_FROM_OUTSIDE);
        if is_waker && let Some(frames) = scheduler.of_interrupt(own) {
            wait.ip = frames[0];
            wait.in_user_space = 0;
            let kernel_frames = frames.into();
            let flags = misc::BY_INTERRUPT;
            return Some(Self { wait, cpu, kernel_frames, flags, ..Self::default() });
        }
        let flags = match wait.kind {
            kind::WAKING_FROM_OUTSIDE => misc::OUTSIDE_TARGET,
            kind::WHOLE if wait.period > wait.length => misc::WEIGHTED,
            _ => 0,
        };
        Some(Self {
            wait,
            pid: sample.pid,
            tid: sample.tid,
            cpu,
            kernel_frames: own.into(),
            user_frames: frames_in(Mode::User),
            marks: sample.marks,
            dump: sample.dump(&details).into(),
            copy,
            labels: labels.into(),
            flags,
        })
    }

    /// Takes over the time, the period and the length of another piece of the same wait.
    pub fn set_times(&mut self, piece: &Wait) {
        self.wait.time = piece.time;
        self.wait.period = piece.period;
        self.wait.length = piece.length;
    }

    fn mode(&self) -> Mode {
        if self.wait.in_user_space != 0 { Mode::User } else { Mode::Kernel }
    }

    /// Tests the wait's numbers, and leaves the tests on names to the pipeline. Returns false if the
    /// filter drops the wait. Marks a piece as undecided if its verdict depends on the rest.
    pub fn passes(&mut self, filter: Option<&Program>) -> bool {
        let Some(filter) = filter else { return true };
        let verdict = if self.flags & misc::UNFINISHED != 0 {
            filter.evaluate_growing(Field::Wait, &self.values())
        } else {
            Some(filter.evaluate(&self.values()))
        };
        self.marks.undecided = verdict.is_none().then_some(UndecidedCause::OpenWait);
        verdict != Some(Verdict::Drop)
    }

    fn values(&self) -> Values {
        let wait = &self.wait;
        let mut values = Values::default();
        let fields = [
            (Field::Ip, wait.ip),
            (Field::Mode, self.mode() as u64),
            (Field::Pid, (self.pid.0 as u32).into()),
            (Field::Tid, (self.tid.0 as u32).into()),
            (Field::Cpu, self.cpu.into()),
            (Field::Time, wait.time),
            (Field::Period, wait.period),
            (Field::Wait, wait.length),
            (Field::State, wait.state.into()),
            (Field::Uid, wait.uid.into()),
            (Field::Gid, wait.gid.into()),
            (Field::Cgroup, wait.cgroup),
        ];
        for (field, value) in fields {
            values.set(field, value);
        }
        values
    }

    /// Appends the SAMPLE record to the queue, together with its stack copy.
    pub fn put(self, Layout { event, id, attr }: &Layout, queue: &mut Queue) {
        use SampleType as T;
        let wait = &self.wait;
        let state = if attr.event_kind() == EventKind::Waker { 0 } else { wait.state as u16 };
        let misc =
            self.marks.put_into(self.mode() as u16 | state << misc::STATE_SHIFT | self.flags);
        put_record(&mut queue.batch, Kind::SAMPLE, misc, |out| {
            let put = |out: &mut bytes::BytesMut, fields: &[(T, u64)]| {
                for &(field, word) in fields {
                    if attr.samples(field) {
                        out.put_u64_le(word);
                    }
                }
            };
            let halves = [(marker::KERNEL, &self.kernel_frames), (marker::USER, &self.user_frames)];
            let halves = halves.iter().filter(|(_, frames)| !frames.is_empty());
            let head = [
                (T::IDENTIFIER, *id),
                (T::IP, wait.ip),
                (T::TID, u64::from(self.pid.0 as u32) | u64::from(self.tid.0 as u32) << 32),
                (T::TIME, wait.time),
                (T::ADDR, wait.woken.into()),
                (T::CPU, self.cpu.into()),
                (T::PERIOD, wait.period),
                (T::CALLCHAIN, halves.clone().map(|(_, frames)| 1 + frames.len() as u64).sum()),
            ];
            put(out, &head);
            if attr.samples(T::CALLCHAIN) {
                for (marker, frames) in halves {
                    out.put_u64_le(*marker);
                    for &frame in *frames {
                        out.put_u64_le(frame);
                    }
                }
            }
            out.put_slice(&self.dump);
            if self.dump.is_empty() {
                put(out, &[(T::REGS_USER, 0), (T::STACK_USER, 0)]);
            }
            put(out, &[(T::WEIGHT, wait.length), (T::CGROUP, wait.cgroup)]);
            if attr.has_labels() {
                put_labels(&self.labels, out);
            }
        });
        let owner = SampleKey { time: wait.time, pid: self.pid, tid: self.tid, event: *event };
        if let Some(copy) = self.copy {
            queue.stacks.copies.push((owner, copy));
        }
    }
}
