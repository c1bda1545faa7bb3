//! Carries batches of records from the drain to whoever works on them, so that a slow disk cannot
//! stall the drain. The buffers come back to be used again.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use bytes::BytesMut;
use recorder_common::calls::Report;

use crate::filter::Filter;
use crate::format::attr::Attr;
use crate::format::stack_copy::StackCopies;
use crate::host::clock::Clock;

/// Past this, samples are left in their rings, where the kernel counts what overflows. As much
/// again is taken of the side-band before that has to stay too.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch this large is handed over without waiting for the end of the round.
const BATCH_BYTES: usize = 128 << 10;
/// Waking the far end costs about as much as a ring's worth of samples, so where nothing is urgent
/// this much is gathered first.
const GATHERED_BYTES: usize = 1 << 20;
/// What a batch costs besides its records.
const JOB_BYTES: usize = 256;
const MAX_SPARE_BUFFERS: usize = 4;
/// A larger buffer is kept only while recent batches fill it well, so that a burst leaves nothing behind.
const SMALL_BUFFER_BYTES: usize = 1 << 20;

/// One moment by both clocks that matter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// By the clock of the records.
    pub recorded: u64,
    /// By that of eBPF.
    pub monotonic: u64,
}

impl Moment {
    pub fn now(clock: Clock) -> Self {
        Self { recorded: clock.now_ns(), monotonic: Clock::MONOTONIC.now_ns() }
    }
}

/// An event's own count, just before and just after the end of a file.
#[derive(Clone)]
pub struct Count {
    pub event: usize,
    pub attr: Attr,
    pub bounds: RangeInclusive<u64>,
}

pub type Counts = Vec<Count>;

/// Another filter for each event, from some time on.
pub struct FilterUpdate {
    pub time: u64,
    /// The times around it at which the kernel may not have tested the clauses that only it can.
    pub untested: Range<u64>,
    pub version: u64,
    /// For each event, the clauses that userspace tests.
    pub filters: Vec<Option<Arc<Filter>>>,
}

/// The kernel's reports of ended calls, since the last such job.
pub struct CallReports {
    pub reports: Vec<Report>,
    /// Every report from before this time is among these or earlier ones, unless it was lost.
    pub time: u64,
    /// Set if some reports were lost before this time.
    pub lost_until: Option<u64>,
}

pub enum Job {
    Records(BytesMut, StackCopies),
    /// Every ring has been drained since this moment, and all of that was sent.
    Drained(Moment),
    /// For `--slower-than`. They overtake the jobs that it holds back.
    CallReports(CallReports),
    /// It comes before any sample that it bears on.
    Refilter(FilterUpdate),
    /// Ends a part, or takes a snapshot, with the records up to `time`.
    Rotate {
        time: u64,
        counts: Counts,
    },
    /// Without counts if the ledger could not be completed.
    Finish(Option<Counts>),
}

pub struct Queue {
    /// The records that are not yet handed over.
    pub batch: BytesMut,
    /// The stacks of its samples.
    pub stacks: StackCopies,
    outgoing: Sender<Job>,
    returned: Receiver<(BytesMut, usize)>,
    spare: Vec<BytesMut>,
    queued_bytes: usize,
    /// What the last whole round left in the queue.
    queued_after_round: usize,
    /// The size of the largest batch, fading with each later one.
    recent_batch_bytes: usize,
}

/// The far end of a [`Queue`].
pub struct Jobs {
    pub incoming: Receiver<Job>,
    returning: Sender<(BytesMut, usize)>,
}

impl Jobs {
    /// Waits for a job, and takes more of those that wait until they have `bytes` together. None
    /// means that the queue is gone.
    pub fn take(&self, bytes: usize) -> Vec<Job> {
        let (mut jobs, mut total) = (Vec::new(), 0);
        for job in self.incoming.recv().into_iter().chain(self.incoming.try_iter()) {
            if let Job::Records(records, stacks) = &job {
                total += records.len() + stacks.bytes;
            }
            jobs.push(job);
            if total >= bytes {
                break;
            }
        }
        jobs
    }

    /// `stack_bytes` is the size of the parcel that came with the records.
    pub fn give_back(&self, records: BytesMut, stack_bytes: usize) {
        let _ = self.returning.send((records, stack_bytes));
    }
}

impl Queue {
    pub fn new() -> (Self, Jobs) {
        let ((outgoing, incoming), (returning, returned)) = (channel(), channel());
        let (batch, spare) = (BytesMut::new(), Vec::new());
        let queue = Self {
            batch,
            stacks: StackCopies::default(),
            outgoing,
            returned,
            spare,
            queued_bytes: 0,
            queued_after_round: 0,
            recent_batch_bytes: 0,
        };
        (queue, Jobs { incoming, returning })
    }

    fn take_back(&mut self, (mut buffer, stack_bytes): (BytesMut, usize)) {
        self.queued_bytes -= buffer.len() + stack_bytes + JOB_BYTES;
        self.recent_batch_bytes = buffer.len().max(self.recent_batch_bytes / 8 * 7);
        let is_oversized = buffer.capacity() > SMALL_BUFFER_BYTES.max(4 * self.recent_batch_bytes);
        if self.spare.len() < MAX_SPARE_BUFFERS && !is_oversized {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    fn collect_returned(&mut self) {
        while let Ok(buffer) = self.returned.try_recv() {
            self.take_back(buffer);
        }
    }

    /// Waits until another thread has dealt with all that was sent.
    pub fn catch_up(&mut self) {
        self.send_batch();
        while self.queued_bytes > 0
            && let Ok(buffer) = self.returned.recv()
        {
            self.take_back(buffer);
        }
    }

    pub fn is_congested(&mut self) -> bool {
        self.collect_returned();
        self.queued_bytes > MAX_QUEUED_BYTES
    }

    /// Whether the far end is so far behind that even the side-band must wait.
    pub fn is_jammed(&mut self) -> bool {
        self.is_congested() && self.queued_bytes > self.queued_after_round + MAX_QUEUED_BYTES
    }

    pub fn send_if_large(&mut self) {
        if self.batch.len() + self.stacks.bytes >= BATCH_BYTES {
            self.send_batch();
        }
    }

    pub fn has_gathered_enough(&self) -> bool {
        self.batch.len() >= GATHERED_BYTES
    }

    pub fn send_if_any(&mut self) {
        if !self.batch.is_empty() {
            self.send_batch();
        }
    }

    fn send_batch(&mut self) {
        self.collect_returned();
        let batch = std::mem::replace(&mut self.batch, self.spare.pop().unwrap_or_default());
        let stacks = std::mem::take(&mut self.stacks);
        self.queued_bytes += batch.len() + stacks.bytes + JOB_BYTES;
        let _ = self.outgoing.send(Job::Records(batch, stacks));
    }

    /// Notes that every ring was emptied.
    pub fn end_round(&mut self) {
        self.send_if_any();
        self.queued_after_round = self.queued_bytes;
    }

    /// Sends a job after the records so far.
    pub fn send(&mut self, job: Job) {
        self.send_if_any();
        let _ = self.outgoing.send(job);
    }
}
