//! Copies a recording to a new file, in time order and through a filter.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{Destination, FileSink, Output, Sifter, Sink, Written};
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::note::Note;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Visitor};
use crate::profile::sieve::Sieve;

const BATCH_BYTES: usize = 256 << 10;

pub struct Rewriter {
    path: PathBuf,
    output: Output,
    /// Until the header is known, which in a pipe is only once records begin.
    file: Option<Destination>,
    sink: Option<Box<dyn Sink>>,
    declared_events: usize,
    sifter: Sifter,
    texts: Vec<String>,
    /// Adds what the input's header lacks.
    pub complete_header: fn(&mut Header) -> Result<()>,
}

impl Rewriter {
    /// `texts` are what `sieve` was made from.
    pub fn new(path: &Path, sieve: Sieve, texts: &[String]) -> Result<Self> {
        let (output, file) = Output::prepare(path)?;
        Ok(Self {
            path: path.into(),
            output,
            file: Some(file),
            sink: None,
            declared_events: 0,
            sifter: Sifter::new(sieve),
            texts: texts.to_vec(),
            complete_header: |_| Ok(()),
        })
    }

    fn begin(&mut self, header: &Header) -> Result<()> {
        let Some(file) = self.file.take() else {
            ensure!(
                header.events.len() == self.declared_events,
                "the recording adds events midway, which a file cannot; use perf inject"
            );
            return Ok(());
        };
        self.sifter.sieve.learn_events(header)?;
        // Deferred call chains arrive joined.
        let attrs = header
            .events
            .iter()
            .map(|event| Attr { flags: event.attr.flags - Flags::DEFER_CALLCHAIN, ..event.attr });
        let mut copy =
            Header { events: header.events.with_attrs(attrs)?, features: header.features.clone() };
        for (index, event) in header.events.iter().enumerate() {
            let attr = &event.attr;
            for text in self.texts.iter().filter(|_| !attr.is_dummy()) {
                ensure!(
                    !attr.samples(SampleType::READ),
                    "the samples of {} hold running totals, so dropping one would falsify the next; use `report --filter`",
                    event.name
                );
                Note::Filter { event: index, text: text.as_bytes() }.put(&mut self.sifter.out);
            }
        }
        (self.complete_header)(&mut copy)?;
        self.declared_events = header.events.len();
        self.sink = Some(Box::new(FileSink::new(self.path.clone(), file, copy, None)?));
        Ok(())
    }

    fn flush_if_full(&mut self, header: &Header) -> Result<()> {
        if self.sifter.out.len() >= BATCH_BYTES {
            self.begin(header)?;
            self.sink.iter_mut().try_for_each(|sink| self.sifter.flush(header, &mut **sink))?;
        }
        Ok(())
    }

    /// The output takes its name only now, so a failure leaves what was there.
    pub fn finish(mut self, header: &Header) -> Result<Written> {
        self.begin(header)?;
        let written = self.sifter.finish(header, self.sink.expect("begin makes the sink"))?;
        self.output.publish().map(|()| written)
    }
}

impl Visitor for Rewriter {
    const SPLITS_COUNTERS: bool = false;

    #[inline]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        self.sifter.sample(header, sample)?;
        self.flush_if_full(header)
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        self.sifter.record(header, record)?;
        self.flush_if_full(header)
    }
}
