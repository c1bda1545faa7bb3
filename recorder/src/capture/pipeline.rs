//! Hands batches of records to a thread that writes them, so that a slow disk cannot stall the
//! drain. The buffers come back to be used again.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use bytes::BytesMut;

use crate::store::{Sink, Written};

/// Past this, samples are left in their rings, where the kernel counts what overflows.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch this large is handed over without waiting for the end of the round.
const BATCH_BYTES: usize = 128 << 10;
const MAX_SPARE_BUFFERS: usize = 4;

struct Batch {
    records: BytesMut,
    /// When the drain began that this batch completes.
    drained: Option<u64>,
}

pub struct Pipeline {
    /// The records that are not yet handed over.
    pub batch: BytesMut,
    outgoing: Sender<Batch>,
    returned: Receiver<BytesMut>,
    spare: Vec<BytesMut>,
    queued_bytes: usize,
    writer: JoinHandle<Result<Written>>,
}

impl Pipeline {
    /// `make_sink` runs on the new thread, so the sink may hold what threads cannot share.
    pub fn start(make_sink: impl FnOnce() -> Box<dyn Sink> + Send + 'static) -> Result<Self> {
        let ((outgoing, incoming), (give_back, returned)) = (channel::<Batch>(), channel());
        let write_all = move || {
            let mut sink = make_sink();
            for Batch { records, drained } in incoming {
                sink.write(&records)?;
                drained.map(|began| sink.drained(began)).transpose()?;
                let _ = give_back.send(records);
            }
            sink.finish()
        };
        let writer = std::thread::Builder::new().name("recorder-write".into()).spawn(write_all);
        let writer = writer.context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self {
            batch: BytesMut::new(),
            outgoing,
            returned,
            spare: Vec::new(),
            queued_bytes: 0,
            writer,
        })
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

    /// Whether the writer has given up. `finish` tells why.
    pub fn has_failed(&self) -> bool {
        self.writer.is_finished()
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
            let _ = self.outgoing.send(Batch { records: batch, drained });
        }
    }

    pub fn finish(mut self) -> Result<Written> {
        self.send(None);
        drop(self.outgoing);
        self.writer.join().map_err(|_| anyhow!("the writing thread panicked"))?
    }
}
