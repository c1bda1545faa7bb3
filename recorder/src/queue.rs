//! The queue from the drain, which empties the rings, to the pipeline that processes their records.
//!
//! With the queue in between, a slow disk cannot stall the drain. Records travel in batches, whose
//! buffers are sent back for reuse. The channel is unbounded: the drain limits it by checking
//! [`Queue::is_congested`].

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use bytes::BytesMut;
use recorder_common::calls::Report;

use crate::filter::Filter;
use crate::format::Pid;
use crate::format::attr::Attr;
use crate::format::stack_copy::StackCopies;
use crate::host::clock::Clock;

/// Above this size, samples are left in their rings, where the kernel counts any overflow.
/// Side-band records may add this much again before they are left in their rings too.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch this large is sent without waiting for the end of the round.
const BATCH_BYTES: usize = 128 << 10;
/// Waking the writer thread costs about as much as processing a full ring of samples. So when
/// nothing is urgent, this much is gathered before it is sent.
const GATHERED_BYTES: usize = 1 << 20;
/// The size that each batch is charged in addition to its records.
const JOB_OVERHEAD_BYTES: usize = 256;
const MAX_SPARE_BUFFERS: usize = 4;
/// A spare buffer above this size is kept only while recent batches fill a quarter of it, so that
/// the memory of a burst is freed again.
const SMALL_BUFFER_BYTES: usize = 1 << 20;

/// One point in time, read from two clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// By the clock that timestamps the recording's records.
    pub recorded: u64,
    /// By `CLOCK_MONOTONIC`, which eBPF programs use.
    pub monotonic: u64,
}

impl Moment {
    pub fn now(clock: Clock) -> Self {
        Self { recorded: clock.now_ns(), monotonic: Clock::MONOTONIC.now_ns() }
    }
}

/// An event's counter value at the end of a file.
#[derive(Clone)]
pub struct EventCount {
    pub event: usize,
    pub attr: Attr,
    /// The values that were read just before and just after that time.
    pub bounds: RangeInclusive<u64>,
}

pub type EventCounts = Vec<EventCount>;

/// Replaces the filters of all events during a recording.
pub struct FilterUpdate {
    /// When the new filters take effect.
    pub time: u64,
    /// The interval around `time` in which the kernel may have kept a sample without testing the
    /// clauses that userspace cannot test.
    pub untested: Range<u64>,
    /// The version of the new filters in the kernel. Its name tables are tagged with it.
    pub version: u64,
    /// For each event, the clauses that userspace tests.
    pub filters: Vec<Option<Arc<Filter>>>,
}

/// A time in which a process may have been in calls that the kernel did not know of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlindSpot {
    /// `Pid::NONE` for every process.
    pub pid: Pid,
    pub from: u64,
    /// `u64::MAX` until another with the same process and start gives the end.
    pub until: u64,
}

/// What has become known about calls since the previous batch of reports.
#[derive(Default)]
pub struct CallReports {
    pub reports: Vec<Report>,
    /// Every report from before this time is in this batch or an earlier one, unless it was lost.
    pub time: u64,
    /// How many reports have been lost in all, and a time before which that happened.
    pub losses: u32,
    pub losses_by: u64,
    pub blind_spots: Vec<BlindSpot>,
    /// Every blind spot that began before this time is in this batch or an earlier one.
    pub blind_spots_by: u64,
}

/// A message from the session to the pipeline.
pub enum Job {
    /// A batch of records, and the stack copies of its samples.
    Records(BytesMut, StackCopies),
    /// A round has ended: every ring was drained after this moment, and those records were sent.
    Drained(Moment),
    /// For `--calls`. The reports are applied at once, while all other jobs are delayed.
    CallReports(CallReports),
    /// Arrives before any sample that the new filters apply to.
    Refilter(FilterUpdate),
    /// Ends a part, or takes a snapshot, with the records up to `time`. What was unfinished has
    /// been written up to `began` at least.
    Rotate { began: u64, time: u64, counts: EventCounts },
    /// Ends the recording. The counts are `None` if the ledger could not be completed.
    Finish(Option<EventCounts>),
}

/// The drain's end of the queue.
pub struct Queue {
    /// The records that have not been sent yet.
    pub batch: BytesMut,
    /// The stack copies of the samples in `batch`.
    pub stacks: StackCopies,
    outgoing: Sender<Job>,
    /// Processed buffers, each with the size of the stack copies that were sent with it.
    returned: Receiver<(BytesMut, usize)>,
    spare: Vec<BytesMut>,
    /// The size of the batches that were sent and have not been returned.
    queued_bytes: usize,
    /// `queued_bytes` at the end of the last complete round.
    queued_after_round: usize,
    /// The size of the largest recent batch. It decays by an eighth with each smaller batch.
    recent_batch_bytes: usize,
}

/// The pipeline's end of a [`Queue`].
pub struct Jobs {
    pub incoming: Receiver<Job>,
    returning: Sender<(BytesMut, usize)>,
}

impl Jobs {
    /// Blocks until there is a job, and then takes further queued jobs until their total size
    /// reaches `bytes`. An empty result means that the [`Queue`] was dropped.
    pub fn take(&self, bytes: usize) -> Vec<Job> {
        let mut jobs = Vec::new();
        let mut total = 0;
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

    /// Returns a processed batch's buffer, which frees its room in the queue. `stack_bytes` is the
    /// size of the stack copies that came with the batch.
    pub fn return_buffer(&self, records: BytesMut, stack_bytes: usize) {
        let _ = self.returning.send((records, stack_bytes));
    }
}

impl Queue {
    pub fn new() -> (Self, Jobs) {
        let (outgoing, incoming) = channel();
        let (returning, returned) = channel();
        let queue = Self {
            batch: BytesMut::new(),
            stacks: StackCopies::default(),
            outgoing,
            returned,
            spare: Vec::new(),
            queued_bytes: 0,
            queued_after_round: 0,
            recent_batch_bytes: 0,
        };
        (queue, Jobs { incoming, returning })
    }

    fn recycle(&mut self, (mut buffer, stack_bytes): (BytesMut, usize)) {
        self.queued_bytes -= buffer.len() + stack_bytes + JOB_OVERHEAD_BYTES;
        self.recent_batch_bytes = buffer.len().max(self.recent_batch_bytes / 8 * 7);
        let is_oversized = buffer.capacity() > SMALL_BUFFER_BYTES.max(4 * self.recent_batch_bytes);
        if self.spare.len() < MAX_SPARE_BUFFERS && !is_oversized {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    fn collect_returned(&mut self) {
        while let Ok(buffer) = self.returned.try_recv() {
            self.recycle(buffer);
        }
    }

    /// Sends the current batch, and blocks until the writer thread has processed everything.
    pub fn wait_until_processed(&mut self) {
        self.send_batch();
        while self.queued_bytes > 0
            && let Ok(buffer) = self.returned.recv()
        {
            self.recycle(buffer);
        }
    }

    /// Whether the pipeline is so far behind that samples must stay in their rings.
    pub fn is_congested(&mut self) -> bool {
        self.collect_returned();
        self.queued_bytes > MAX_QUEUED_BYTES
    }

    /// Whether the pipeline is so far behind that even side-band records must stay in their rings.
    pub fn is_severely_congested(&mut self) -> bool {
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
        self.queued_bytes += batch.len() + stacks.bytes + JOB_OVERHEAD_BYTES;
        let _ = self.outgoing.send(Job::Records(batch, stacks));
    }

    /// Sends the current batch, and notes that every ring was emptied.
    pub fn end_round(&mut self) {
        self.send_if_any();
        self.queued_after_round = self.queued_bytes;
    }

    /// Sends the current batch, and then `job`.
    pub fn send(&mut self, job: Job) {
        self.send_if_any();
        let _ = self.outgoing.send(job);
    }
}
