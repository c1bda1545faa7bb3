//! Turns an ordered recording back into records, less the samples that a sieve drops, and with
//! those drops in the ledger.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;
use log::warn;

use super::sink::{Sink, Written};
use crate::format::attr::Attr;
use crate::format::note::{Counter, Note, put_increment};
use crate::format::record::{Kind, Record, put_record};
use crate::format::sample::Sample;
use crate::format::side_band::Encoder;
use crate::format::{Header, Visitor};
use crate::profile::sieve::Sieve;

pub struct Sifter {
    pub sieve: Sieve,
    pub out: BytesMut,
    latest_time: u64,
    /// The note that ends a recording has no time, so it comes before records that were waiting.
    saw_end: bool,
    /// For each event whose stack dumps are replaced by call chains, the attr that it is written with.
    pub unwound_attrs: Vec<Option<Attr>>,
    /// How much later than its time a record can come. Round marks are kept that far apart.
    pub lateness: Duration,
    last_mark: Instant,
}

impl Sifter {
    pub fn new(sieve: Sieve) -> Self {
        Self {
            sieve,
            out: BytesMut::new(),
            latest_time: 0,
            saw_end: false,
            unwound_attrs: Vec::new(),
            lateness: Duration::ZERO,
            last_mark: Instant::now(),
        }
    }

    /// Hands on what has gathered.
    pub fn flush(&mut self, header: &Header, sink: &mut dyn Sink) -> Result<()> {
        for (index, dropped) in self.sieve.take_drops() {
            let event = &header.events[index];
            Encoder {
                out: &mut self.out,
                attr: &event.attr,
                trailer: event.trailer(self.latest_time),
            }
            .filtered(dropped.samples);
            put_increment(&mut self.out, index, Counter::FILTERED_PERIOD, dropped.period);
            put_increment(&mut self.out, index, Counter::FILTERED_IN_USERSPACE, dropped.samples);
        }
        for (event, cause, samples) in self.sieve.take_cuts() {
            put_increment(&mut self.out, event, cause.counter(), samples);
        }
        if !self.out.is_empty() {
            if self.last_mark.elapsed() >= self.lateness {
                put_record(&mut self.out, Kind::FINISHED_ROUND, 0, |_| {});
                self.last_mark = Instant::now();
            }
            sink.write(&self.out)?;
            self.out.clear();
        }
        Ok(())
    }

    pub fn finish(mut self, header: &Header, mut sink: Box<dyn Sink>) -> Result<Written> {
        self.flush(header, &mut *sink)?;
        if self.saw_end {
            Note::End.put(&mut self.out);
            sink.write(&self.out)?;
        }
        let written = sink.finish()?;
        self.sieve.warnings().for_each(|warning| warn!("{warning}"));
        Ok(written)
    }
}

impl Visitor for Sifter {
    #[inline]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        self.latest_time = sample.time;
        self.sieve.sift(header, sample, |sample| {
            match self.unwound_attrs.get(sample.event) {
                Some(Some(layout)) => sample.put(layout, &mut self.out),
                _ => self.out.extend_from_slice(sample.record.bytes()),
            }
            Ok(())
        })
    }

    /// Records that describe the old file's layout are left behind.
    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.sieve.observe(header, record);
        let is_carried = match (record.kind(), Note::parse(record)) {
            (_, Some(Note::End)) => {
                self.saw_end = true;
                false
            }
            (Kind::EVENT_TYPE, _) => Note::is_note(record),
            (Kind::CALLCHAIN_DEFERRED, _) => false,
            (kind, _) => kind == Kind::FINISHED_INIT || kind.is_kernel() && kind.name().is_some(),
        };
        if is_carried {
            self.out.extend_from_slice(record.bytes());
        }
        Ok(())
    }
}
