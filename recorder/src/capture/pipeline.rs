//! Hands batches of records to a thread that writes them, so that a slow disk cannot stall the
//! drain. The buffers come back to be used again.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use bytes::BytesMut;

use super::sink::{Sink, Written};

/// Past this, samples are left in their rings, where the kernel counts what overflows.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// A batch this large is handed over without waiting for the end of the round.
const BATCH_BYTES: usize = 128 << 10;
const MAX_SPARE_BUFFERS: usize = 4;

pub struct Pipeline {
    /// The records that are not yet handed over.
    pub batch: BytesMut,
    outgoing: Sender<BytesMut>,
    returned: Receiver<BytesMut>,
    spare: Vec<BytesMut>,
    queued_bytes: usize,
    writer: JoinHandle<Result<Written>>,
}

impl Pipeline {
    /// `make_sink` runs on the new thread, so the sink may hold what threads cannot share.
    pub fn start(make_sink: impl FnOnce() -> Box<dyn Sink> + Send + 'static) -> Result<Self> {
        let ((outgoing, incoming), (give_back, returned)) = (channel::<BytesMut>(), channel());
        let write_all = move || {
            let mut sink = make_sink();
            for batch in incoming {
                sink.write(&batch)?;
                let _ = give_back.send(batch);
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

    fn collect_returned(&mut self) {
        while let Ok(mut buffer) = self.returned.try_recv() {
            self.queued_bytes -= buffer.len();
            if self.spare.len() < MAX_SPARE_BUFFERS {
                buffer.clear();
                self.spare.push(buffer);
            }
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
            self.send();
        }
    }

    pub fn send(&mut self) {
        if !self.batch.is_empty() {
            self.collect_returned();
            let batch = std::mem::replace(&mut self.batch, self.spare.pop().unwrap_or_default());
            self.queued_bytes += batch.len();
            let _ = self.outgoing.send(batch);
        }
    }

    pub fn finish(mut self) -> Result<Written> {
        self.send();
        drop(self.outgoing);
        self.writer.join().map_err(|_| anyhow!("the writing thread panicked"))?
    }
}
