//! A thread as it waits, or as it ends another's wait, on the way to becoming a sample.

use bytes::BufMut;
use recorder_common::field::{Field, Values};
use recorder_common::waits::{Wait, kind};
use zerocopy::FromBytes;

use crate::format::attr::{Attr, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::note::Marks;
use crate::format::record::{Kind, Mode, misc, put_record};
use crate::format::sample::{Sample, marker};
use crate::format::stack_copy::{Owner, StackCopy};
use crate::format::{Pid, Tid};
use crate::host::scheduler::Scheduler;
use crate::queue::Queue;

/// An event that snapshots are written as.
#[derive(Clone, Copy)]
pub struct Layout {
    pub event: usize,
    pub id: u64,
    /// As the pipeline takes it.
    pub attr: Attr,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub wait: Wait,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u32,
    /// Each from the leaf on.
    pub kernel_frames: Vec<u64>,
    pub user_frames: Vec<u64>,
    pub marks: Marks,
    /// The user registers and the stack dump as a sample has them. Empty if it has none.
    pub dump: Vec<u8>,
    pub copy: Option<StackCopy>,
    pub is_interrupt: bool,
}

impl Snapshot {
    /// From what a program has relayed.
    pub fn of_sample(
        sample: &Sample,
        copy: Option<StackCopy>,
        scheduler: &Scheduler,
    ) -> Option<Self> {
        let details = sample.details()?;
        let (mut wait, _) = Wait::read_from_prefix(details.raw).ok()?;
        if sample.attr.samples(SampleType::CGROUP) {
            wait.cgroup = details.cgroup;
        }
        let frames_in = |mode| {
            Vec::from_iter(sample.frames().filter(|frame| frame.0 == mode).map(|frame| frame.1))
        };
        let in_kernel = frames_in(Mode::Kernel);
        let (own, cpu) = (scheduler.without_hook(&in_kernel), sample.cpu.unwrap_or(0));
        // The thread that an interrupt happens to strike has woken no one.
        if let Some(frames) = scheduler.of_interrupt(own).filter(|_| wait.kind == kind::WAKING) {
            (wait.ip, wait.in_user_space) = (frames[0], 0);
            let (kernel_frames, is_interrupt) = (frames.into(), true);
            return Some(Self { wait, cpu, kernel_frames, is_interrupt, ..Self::default() });
        }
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
            is_interrupt: false,
        })
    }

    /// Makes it stand for another piece of the same wait.
    pub fn set_times(&mut self, piece: &Wait) {
        (self.wait.time, self.wait.period) = (piece.time, piece.period);
        self.wait.length = piece.length;
    }

    fn mode(&self) -> Mode {
        if self.wait.in_user_space != 0 { Mode::User } else { Mode::Kernel }
    }

    /// For a filter's tests on numbers.
    pub fn values(&self) -> Values {
        let (wait, mut values) = (&self.wait, Values::default());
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
        fields.into_iter().for_each(|(field, value)| values.set(field, value));
        values
    }

    pub fn put(self, Layout { event, id, attr }: &Layout, queue: &mut Queue) {
        use SampleType as T;
        let wait = &self.wait;
        let own_bits = match attr.event_kind() == EventKind::Waker {
            true => u16::from(self.is_interrupt) * misc::BY_INTERRUPT,
            false => (wait.state as u16) << misc::STATE_SHIFT,
        };
        let misc = self.marks.put_into(self.mode() as u16 | own_bits);
        put_record(&mut queue.batch, Kind::SAMPLE, misc, |out| {
            let put = |out: &mut bytes::BytesMut, fields: &[(T, u64)]| {
                let present = fields.iter().filter(|(field, _)| attr.samples(*field));
                present.for_each(|&(_, word)| out.put_u64_le(word));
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
            for (marker, frames) in halves.filter(|_| attr.samples(T::CALLCHAIN)) {
                [marker].into_iter().chain(*frames).for_each(|&word| out.put_u64_le(word));
            }
            out.put_slice(&self.dump);
            if self.dump.is_empty() {
                put(out, &[(T::REGS_USER, 0), (T::STACK_USER, 0)]);
            }
            put(out, &[(T::WEIGHT, wait.length), (T::CGROUP, wait.cgroup)]);
        });
        let owner = Owner { time: wait.time, pid: self.pid, tid: self.tid, event: *event };
        queue.stacks.copies.extend(self.copy.map(|copy| (owner, copy)));
    }
}
