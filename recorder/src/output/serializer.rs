//! Encodes the samples and records that leave the pipeline, and writes them to an output in
//! batches.
//!
//! Each sample is shown to the symbolizer, whose notes are put at the front of the same batch. So a
//! reader needs only one pass, and a recording that was killed still has its names.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;

use super::merger::Merger;
use super::{EmbedLevel, Output, Symbolizer};
use crate::format::Header;
use crate::format::attr::Attr;
use crate::format::ledger::Ledger;
use crate::format::note::Note;
use crate::format::record::{Kind, Record, put_record};
use crate::format::sample::Sample;
use crate::machine::{Excerpt, Machine};
use crate::pipeline::Consumer;
use crate::symbols::DsoId;

const BATCH_BYTES: usize = 256 << 10;

pub struct Serializer {
    /// The batch that is being built.
    pub out: BytesMut,
    /// For each event whose raw stacks are replaced by call chains, the attr that its samples are
    /// written with.
    pub(super) unwound_attrs: Vec<Option<Attr>>,
    /// If `None`, the names in the input are copied as they are.
    pub symbolizer: Option<Symbolizer>,
    /// If set, the side-band is not copied. Each sample is preceded by just the side-band records
    /// that it needs.
    pub excerpt: Option<Excerpt>,
    /// How long after its timestamp a record can be written. `FINISHED_ROUND` records are written
    /// at least this far apart, since readers sort by them.
    max_lateness: Duration,
    /// When the last `FINISHED_ROUND` was written.
    last_round_end: Instant,
    merger: Merger,
    /// Whether only names are written, because the ring bytes go straight to the output.
    writes_only_names: bool,
}

impl Serializer {
    /// `aggregate` is the interval over which samples are merged, here or in the kernel.
    pub fn new(
        unwound_attrs: Vec<Option<Attr>>,
        aggregate: Option<Duration>,
        symbolizer: Option<Symbolizer>,
    ) -> Self {
        Self {
            out: BytesMut::new(),
            unwound_attrs,
            symbolizer,
            excerpt: None,
            max_lateness: aggregate
                .map(|interval| interval + Duration::from_secs(1))
                .unwrap_or_default(),
            last_round_end: Instant::now(),
            merger: Merger::new(aggregate.unwrap_or_default()),
            writes_only_names: false,
        }
    }

    pub fn for_names_only() -> Self {
        let symbolizer = Some(Symbolizer::behind_prefilter());
        Self {
            writes_only_names: true,
            max_lateness: Duration::MAX,
            ..Self::new(Vec::new(), None, symbolizer)
        }
    }

    /// A serializer for the same events that has written nothing yet. See [`Excerpt::new`].
    pub fn for_excerpt(&self, attr: Attr) -> Self {
        let symbolizer = Some(Symbolizer::new(EmbedLevel::Names));
        Self {
            excerpt: Some(Excerpt::new(attr)),
            ..Self::new(self.unwound_attrs.clone(), None, symbolizer)
        }
    }

    /// Adds the merged samples to the batch, whether or not their interval is over.
    pub fn put_merged(&mut self) {
        self.merger.put(&self.unwound_attrs, &mut self.out);
    }

    #[inline]
    pub(super) fn sample(&mut self, machine: &mut Machine, sample: &Sample) {
        if let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.sample(machine, sample);
        }
        if let Some(excerpt) = &mut self.excerpt {
            excerpt.put_side_band_for(machine, sample, &mut self.out);
        }
        if self.writes_only_names {
            return;
        }
        match self.unwound_attrs.get(sample.event) {
            Some(Some(layout)) if layout.is_aggregated() => {
                self.merger.add(sample, &machine.view(sample.pid, sample.tid));
            }
            Some(Some(layout)) => sample.put(layout, &mut self.out),
            _ => sample.put_record(&mut self.out),
        }
    }

    /// Copies a record other than a sample to the batch, if the output needs it.
    ///
    /// Records that describe the input's layout are dropped. So is [`Note::End`], which has no time
    /// and so would overtake the records that are still being sorted.
    pub(super) fn record(&mut self, record: Record) {
        if let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.forget_cached_thread();
        }
        if self.should_copy(record) && !self.writes_only_names {
            self.out.extend_from_slice(record.bytes());
        }
    }

    fn should_copy(&self, record: Record) -> bool {
        if self.excerpt.is_some() {
            return Ledger::is_changed_by(record);
        }
        match record.kind() {
            Kind::EVENT_TYPE if Note::is_about_names(record) => self.symbolizer.is_none(),
            Kind::EVENT_TYPE => Note::is_note(record) && Note::parse(record) != Some(Note::End),
            Kind::CALLCHAIN_DEFERRED => false,
            kind => kind == Kind::FINISHED_INIT || kind.is_kernel() && kind.name().is_some(),
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.out.len() >= BATCH_BYTES || self.merger.is_full()
    }

    /// Writes the batch to `output`, with its names first.
    pub fn flush(&mut self, output: &mut dyn Output) -> Result<()> {
        let restarts_names = self.symbolizer.is_some() && output.needs_names_again();
        if self.merger.is_due() || restarts_names {
            self.put_merged();
        }
        self.put_names_first();
        self.write(output)?;
        if restarts_names && let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.reset();
            if let Some(excerpt) = &mut self.excerpt {
                excerpt.start_anew();
            }
            output.restart_names()?;
        }
        Ok(())
    }

    /// The batch with all of its names, for a serializer that has no output.
    pub fn into_batch(mut self, machine: &Machine) -> BytesMut {
        self.symbolizer.iter_mut().for_each(|symbolizer| symbolizer.upkeep(&machine.symbols, true));
        self.put_names_first();
        self.out
    }

    fn put_names_first(&mut self) {
        let mut notes = BytesMut::new();
        if let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.put(&mut notes);
        }
        if !notes.is_empty() {
            self.out.extend_from_slice(&notes);
            self.out.rotate_right(notes.len());
        }
    }

    fn write(&mut self, output: &mut dyn Output) -> Result<()> {
        if self.out.is_empty() {
            return Ok(());
        }
        if self.last_round_end.elapsed() >= self.max_lateness {
            put_record(&mut self.out, Kind::FINISHED_ROUND, 0, |_| {});
            self.last_round_end = Instant::now();
        }
        output.write(&self.out)?;
        self.out.clear();
        Ok(())
    }
}

/// By itself, a serializer gathers one batch.
impl Consumer for Serializer {
    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        Serializer::sample(self, machine, sample);
        Ok(())
    }
}

/// The pipeline's consumer while recording: a serializer, and the output that it writes to.
pub struct Forwarder {
    pub serializer: Serializer,
    pub output: Box<dyn Output>,
}

impl Forwarder {
    pub fn flush(&mut self) -> Result<()> {
        self.serializer.flush(&mut *self.output)
    }

    #[inline]
    fn flush_if_full(&mut self) -> Result<()> {
        if self.serializer.is_full() { self.flush() } else { Ok(()) }
    }
}

impl Consumer for Forwarder {
    const KEEPS_IDS: bool = false;

    fn wants_stacks(&self, event: usize) -> bool {
        self.serializer.unwound_attrs.get(event).is_some_and(Option::is_some)
    }

    #[inline]
    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        self.serializer.sample(machine, sample);
        self.flush_if_full()
    }

    fn record(&mut self, _: &Header, _: &mut Machine, record: Record) -> Result<()> {
        self.serializer.record(record);
        self.flush_if_full()
    }

    fn mappings_changed(&mut self) {
        if let Some(symbolizer) = &mut self.serializer.symbolizer {
            symbolizer.forget_cached_thread();
        }
    }

    fn names_changed(&mut self, dso: DsoId) {
        if let Some(symbolizer) = &mut self.serializer.symbolizer {
            symbolizer.names_changed(dso);
        }
    }
}
