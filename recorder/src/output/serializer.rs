//! Turns what leaves the pipeline back into records.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::BytesMut;

use super::merger::Merger;
use super::{Depth, Output, Symbolizer};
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
    pub out: BytesMut,
    /// For each event whose raw stacks are replaced by call chains, the attr that it is written with.
    pub(super) unwound_attrs: Vec<Option<Attr>>,
    /// Without one, the names that come in go out as they are.
    pub symbolizer: Option<Symbolizer>,
    /// With one, the side-band stays behind, but for what the samples need of it.
    pub excerpt: Option<Excerpt>,
    /// How much later than its time a record can come. Round marks are kept that far apart.
    lateness: Duration,
    last_mark: Instant,
    merger: Merger,
    /// Whether the records themselves take another way to the output.
    writes_only_names: bool,
}

impl Serializer {
    /// `aggregate` is how long samples are merged for, here or in the kernel.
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
            lateness: aggregate
                .map(|interval| interval + Duration::from_secs(1))
                .unwrap_or_default(),
            last_mark: Instant::now(),
            merger: Merger::new(aggregate.unwrap_or_default()),
            writes_only_names: false,
        }
    }

    pub fn for_names_only() -> Self {
        let symbolizer = Some(Symbolizer::new(Depth::Names));
        Self {
            writes_only_names: true,
            lateness: Duration::MAX,
            ..Self::new(Vec::new(), None, symbolizer)
        }
    }

    /// Writes the samples that are being merged, before their time is up.
    pub fn put_merged(&mut self) {
        self.merger.put(&self.unwound_attrs, &mut self.out);
    }

    #[inline]
    pub(super) fn sample(&mut self, machine: &mut Machine, sample: &Sample) {
        if let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.sample(machine, sample);
        }
        if let Some(excerpt) = &mut self.excerpt {
            excerpt.introduce(machine, sample, &mut self.out);
        }
        match self.unwound_attrs.get(sample.event) {
            _ if self.writes_only_names => {}
            Some(Some(layout)) if layout.is_aggregated() => {
                self.merger.add(sample, &machine.view(sample.pid, sample.tid));
            }
            Some(Some(layout)) => sample.put(layout, &mut self.out),
            _ => sample.put_record(&mut self.out),
        }
    }

    /// Records that describe the source's layout are left behind, and so is the note of its end,
    /// which has no time and would come before the records that were waiting.
    pub(super) fn record(&mut self, record: Record) {
        if let Some(symbolizer) = &mut self.symbolizer {
            symbolizer.record();
        }
        let is_embedded = match record.kind() {
            _ if self.excerpt.is_some() => Ledger::is_told_by(record),
            Kind::EVENT_TYPE if Note::is_about_names(record) => self.symbolizer.is_none(),
            Kind::EVENT_TYPE => Note::is_note(record) && Note::parse(record) != Some(Note::End),
            Kind::CALLCHAIN_DEFERRED => false,
            kind => kind == Kind::FINISHED_INIT || kind.is_kernel() && kind.name().is_some(),
        };
        if is_embedded && !self.writes_only_names {
            self.out.extend_from_slice(record.bytes());
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.out.len() >= BATCH_BYTES || self.merger.is_full()
    }

    /// Hands on what has gathered.
    pub fn flush(&mut self, output: &mut dyn Output) -> Result<()> {
        let starts_anew = self.symbolizer.is_some() && output.wants_names_anew();
        if self.merger.is_due() || starts_anew {
            self.put_merged();
        }
        self.put_names_first();
        self.write(output)?;
        if let Some(symbolizer) = self.symbolizer.as_mut().filter(|_| starts_anew) {
            symbolizer.start_anew();
            self.excerpt.iter_mut().for_each(Excerpt::start_anew);
            output.start_names_anew()?;
        }
        Ok(())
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
        if self.last_mark.elapsed() >= self.lateness {
            put_record(&mut self.out, Kind::FINISHED_ROUND, 0, |_| {});
            self.last_mark = Instant::now();
        }
        output.write(&self.out)?;
        self.out.clear();
        Ok(())
    }
}

/// The end of the pipeline while recording.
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
        self.serializer.symbolizer.iter_mut().for_each(Symbolizer::record);
    }

    fn names_changed(&mut self, dso: DsoId) {
        if let Some(symbolizer) = &mut self.serializer.symbolizer {
            symbolizer.names_changed(dso);
        }
    }
}
