//! A copy of a waker's sample, which outlives the record that it came in.

use zerocopy::little_endian::U64;

use super::stored::StoredSample;
use crate::format::attr::SampleType;
use crate::format::record::{HEADER_BYTES, Mode, misc};
use crate::format::sample::{Sample, marker};
use crate::format::{Header, Pid, Tid};
use crate::machine::Machine;

#[derive(Clone, Default)]
pub struct Waker {
    pid: Pid,
    pub tid: Tid,
    /// As the kernel sends a waker, these are the moment of the wake-up and the length of the wait
    /// by then. In a file, they are the end of the wait and the waker's share of it.
    pub time: u64,
    pub period: u64,
    /// Whether it is a thread of a program, as opposed to an interrupt or a kernel thread.
    pub is_user_thread: bool,
    pub is_in_target: bool,
    pub(super) stored: StoredSample,
}

impl Waker {
    pub fn new(sample: &Sample) -> Self {
        let Sample { pid, tid, time, period, .. } = *sample;
        Self {
            pid,
            tid,
            time,
            period,
            is_user_thread: sample.mode() == Mode::User && tid.0 > 0,
            is_in_target: sample.record.misc() & misc::OUTSIDE_TARGET == 0,
            stored: StoredSample::new(sample),
        }
    }

    pub fn sample<'a>(&'a self, header: &'a Header) -> Option<Sample<'a>> {
        self.stored.sample(header)
    }

    /// A copy that stands for `ns` of `wait`. It has the wait's thread in its ADDR field, the wait's
    /// TIME, and `ns` as its PERIOD.
    pub fn for_wait(&self, header: &Header, wait: &Sample, ns: u64) -> Self {
        let mut copy = self.clone();
        let has_cpu = header.events[self.stored.event].attr.samples(SampleType::CPU);
        let fields = [(3, wait.time), (4, wait.tid.0 as u64), (5 + usize::from(has_cpu), ns)];
        for (word, value) in fields {
            copy.stored.record[HEADER_BYTES + 8 * word..][..8]
                .copy_from_slice(&value.to_le_bytes());
        }
        copy
    }

    /// The kernel's frames, which show how it woke the other thread, as by a futex or a pipe.
    pub fn kernel_frames(&self) -> &[U64] {
        self.stored.chain.split(|entry| entry.get() == marker::USER).next().unwrap_or_default()
    }

    pub fn is_same_thread_and_stack(&self, other: &Self) -> bool {
        self.tid == other.tid && self.stored.chain == other.stored.chain
    }

    /// Whether the machine still knows the program that the waker ran, and so can name its frames.
    pub fn has_same_program(&self, machine: &Machine) -> bool {
        machine.knows_thread(self.tid)
            && machine.process(self.pid).exec_time.is_none_or(|time| time <= self.time)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.stored.heap_bytes()
    }
}

#[cfg(test)]
impl Waker {
    /// A thread that ends a wait of `times`, through the kernel function at `how`.
    pub fn of_thread(tid: i32, times: std::ops::Range<u64>, how: u64, is_in_target: bool) -> Self {
        Self {
            tid: Tid(tid),
            time: times.end,
            period: times.end - times.start,
            is_user_thread: tid > 0,
            is_in_target,
            stored: StoredSample {
                chain: [marker::KERNEL, how, marker::USER].map(U64::new).into(),
                ..StoredSample::default()
            },
            ..Self::default()
        }
    }
}
