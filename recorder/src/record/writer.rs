//! Hands batches of records to a thread that writes them, so that a slow disk cannot stall the
//! drain. The buffers come back to be used again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, anyhow};
use bytes::BytesMut;
use tokio::sync::oneshot;

use crate::output::{Sink, Written};

/// Past this, samples are left in their rings, where the kernel counts what overflows.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch this large is handed over without waiting for the end of the round.
const BATCH_BYTES: usize = 128 << 10;
const MAX_SPARE_BUFFERS: usize = 4;

enum Job {
    Write {
        records: BytesMut,
        /// When the drain began that this batch completes.
        drained: Option<u64>,
    },
    Cut,
    Finish,
}

/// How far the writer has got.
#[derive(Default)]
struct Progress {
    bytes: AtomicU64,
    bytes_at_last_cut: AtomicU64,
    cuts: AtomicU64,
    /// See `Ledger::totals`.
    totals: [AtomicU64; 3],
}

fn work(
    mut sink: Box<dyn Sink>,
    jobs: Receiver<Job>,
    give_back: &Sender<BytesMut>,
    progress: &Progress,
) -> Result<Written> {
    for job in jobs {
        match job {
            Job::Write { records, drained } => {
                sink.write(&records)?;
                drained.map(|began| sink.drained(began)).transpose()?;
                progress.bytes.store(sink.bytes(), Ordering::Relaxed);
                for (shown, total) in progress.totals.iter().zip(sink.ledger().totals()) {
                    shown.store(total, Ordering::Relaxed);
                }
                let _ = give_back.send(records);
            }
            Job::Cut => {
                sink.cut()?;
                progress.bytes_at_last_cut.store(sink.bytes(), Ordering::Relaxed);
                progress.cuts.fetch_add(1, Ordering::Release);
            }
            Job::Finish => return sink.finish(),
        }
    }
    Err(anyhow!("the recording was abandoned"))
}

pub struct Pipeline {
    /// The records that are not yet handed over.
    pub batch: BytesMut,
    outgoing: Sender<Job>,
    returned: Receiver<BytesMut>,
    spare: Vec<BytesMut>,
    queued_bytes: usize,
    cuts_asked: u64,
    progress: Arc<Progress>,
    outcome: oneshot::Receiver<Result<Written>>,
}

impl Pipeline {
    /// `make_sink` runs on the new thread, so the sink may hold what threads cannot share.
    pub fn start(make_sink: impl FnOnce() -> Box<dyn Sink> + Send + 'static) -> Result<Self> {
        let ((outgoing, jobs), (give_back, returned), (report, outcome)) =
            (channel(), channel(), oneshot::channel());
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let writer = move || drop(report.send(work(make_sink(), jobs, &give_back, &shared)));
        (std::thread::Builder::new().name("recorder-write".into()).spawn(writer))
            .context("cannot start a thread; check `ulimit -u`")?;
        let (batch, spare, queued_bytes, cuts_asked) = Default::default();
        Ok(Self { batch, outgoing, returned, spare, queued_bytes, cuts_asked, progress, outcome })
    }

    fn take_back(&mut self, mut buffer: BytesMut) {
        self.queued_bytes -= buffer.len();
        if self.spare.len() < MAX_SPARE_BUFFERS {
            buffer.clear();
            self.spare.push(buffer);
        }
    }

    fn collect_returned(&mut self) {
        while let Ok(buffer) = self.returned.try_recv() {
            self.take_back(buffer);
        }
    }

    /// Waits until the writer has dealt with all that was sent.
    pub fn catch_up(&mut self) {
        while let Some(buffer) =
            (self.queued_bytes > 0).then(|| self.returned.recv().ok()).flatten()
        {
            self.take_back(buffer);
        }
    }

    pub fn is_congested(&mut self) -> bool {
        self.collect_returned();
        self.queued_bytes > MAX_QUEUED_BYTES
    }

    /// Whether the writer is so far behind that even the side-band must wait.
    pub fn is_jammed(&mut self) -> bool {
        self.is_congested() && self.queued_bytes > 2 * MAX_QUEUED_BYTES
    }

    /// Whether the writer has given up. `finish` tells why.
    pub fn has_stopped(&self) -> bool {
        !self.outcome.is_empty()
    }

    /// Has the sink start a new part, or write a snapshot, after what is sent so far.
    pub fn cut(&mut self) {
        self.send(None);
        self.cuts_asked += 1;
        let _ = self.outgoing.send(Job::Cut);
    }

    pub fn is_cutting(&self) -> bool {
        self.progress.cuts.load(Ordering::Acquire) < self.cuts_asked
    }

    /// The samples kept, filtered and lost so far.
    pub fn totals(&self) -> [u64; 3] {
        self.progress.totals.each_ref().map(|total| total.load(Ordering::Relaxed))
    }

    pub fn bytes_written(&self) -> u64 {
        self.progress.bytes.load(Ordering::Relaxed)
    }

    /// Not counting the records that the part starts with.
    pub fn bytes_in_part(&self) -> u64 {
        if self.is_cutting() {
            0
        } else {
            self.bytes_written()
                .saturating_sub(self.progress.bytes_at_last_cut.load(Ordering::Relaxed))
        }
    }

    pub fn send_if_large(&mut self) {
        if self.batch.len() >= BATCH_BYTES {
            self.send(None);
        }
    }

    pub fn send(&mut self, drained: Option<u64>) {
        if !self.batch.is_empty() {
            self.collect_returned();
            let batch = std::mem::replace(&mut self.batch, self.spare.pop().unwrap_or_default());
            self.queued_bytes += batch.len();
            let _ = self.outgoing.send(Job::Write { records: batch, drained });
        }
    }

    pub async fn finish(&mut self) -> Result<Written> {
        self.send(None);
        let _ = self.outgoing.send(Job::Finish);
        (&mut self.outcome).await.map_err(|_| anyhow!("the writing thread panicked"))?
    }

    /// For callers without a runtime.
    pub fn finish_blocking(self) -> Result<Written> {
        let _ = self.outgoing.send(Job::Finish);
        self.outcome.blocking_recv().map_err(|_| anyhow!("the writing thread panicked"))?
    }
}
