//! Parses sorted records into samples for a [`Visitor`], and counts them in a [`Summary`].

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::BytesMut;
use foldhash::HashMap;

use super::Tid;
use super::attr::{Flags, ReadFormat, SampleType};
use super::deferred::{self, Deferred};
use super::header::Header;
use super::ledger::Ledger;
use super::note::FORMAT_VERSION;
use super::record::{Kind, Record};
use super::sample::Sample;
use crate::text::counted;

/// Receives a recording in time order.
pub trait Visitor {
    /// Whether a sample that read several counters is delivered once for each.
    const SPLITS_COUNTERS: bool = true;

    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()>;

    /// Receives every record that is not a sample.
    fn record(&mut self, header: &Header, record: Record) -> Result<()>;
}

/// The counts and problems that were found while reading a recording.
#[derive(Debug, Default)]
pub struct Summary {
    pub ledger: Ledger,
    pub sample_records: u64,
    /// The start of the first sample, and the time of the last.
    pub span: Option<(u64, u64)>,
    /// The number of records of each type other than SAMPLE.
    pub other_records: BTreeMap<Kind, u64>,
    /// Samples too short for their fields, or of an event that the header does not list.
    pub undecodable_samples: u64,
    /// Bytes of AUX trace data, which are skipped.
    pub aux_bytes: u64,
    /// Why the reading ended early, or what is missing.
    pub damage: Option<String>,
}

impl Summary {
    pub fn unknown_records(&self) -> u64 {
        let unknown = self.other_records.iter().filter(|(kind, _)| kind.name().is_none());
        unknown.map(|(_, count)| count).sum()
    }

    /// Everything that a user should know before trusting what was read.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let read = counted(self.sample_records, "sample was read", "samples were read");
        match (&self.damage, self.ledger.version) {
            (Some(damage), _) => warnings.push(format!("{damage}; {read}")),
            (None, Some(_)) if !self.ledger.finished => warnings.push(format!(
                "the recording was not finished, so its last moments are missing; {read}"
            )),
            _ => {}
        }
        if let Some(version) = self.ledger.version.filter(|&version| version > FORMAT_VERSION) {
            warnings.push(format!(
                "the file has format version {version} and this recorder knows {FORMAT_VERSION}, \
                 so its ledger may be incomplete; upgrade recorder"
            ));
        }
        let skipped = [
            (self.undecodable_samples, "sample", "cut short or of no listed event"),
            (self.unknown_records(), "record", "of unknown type"),
            (self.aux_bytes, "byte", "of AUX trace data, which only perf decodes"),
        ];
        for (count, noun, what) in skipped {
            if count > 0 {
                warnings
                    .push(format!("skipped {} {what}", counted(count, noun, &format!("{noun}s"))));
            }
        }
        warnings
    }
}

#[derive(Default)]
pub struct Decoder {
    pub summary: Summary,
    deferred: Deferred,
    /// The last value that was read from each counter, by id and, for inherited events, by thread.
    totals: HashMap<(u64, Option<Tid>), u64>,
}

impl Decoder {
    #[inline(always)]
    pub fn decode(&mut self, header: &Header, record: Record, to: &mut impl Visitor) -> Result<()> {
        if record.kind() != Kind::SAMPLE {
            return self.decode_non_sample(header, record, to);
        }
        self.summary.sample_records += 1;
        let Some(sample) = parse(header, record) else {
            self.summary.undecodable_samples += 1;
            return Ok(());
        };
        let span = self.summary.span.get_or_insert((u64::MAX, 0));
        *span = (span.0.min(sample.start()), span.1.max(sample.time));
        if sample.attr.has(Flags::DEFER_CALLCHAIN) && deferred::cookie(&sample).is_some() {
            return if self.deferred.hold(&sample) { self.flush(header, to) } else { Ok(()) };
        }
        self.sample(header, &sample, to)
    }

    #[inline(never)]
    fn decode_non_sample(
        &mut self,
        header: &Header,
        record: Record,
        to: &mut impl Visitor,
    ) -> Result<()> {
        *self.summary.other_records.entry(record.kind()).or_default() += 1;
        self.summary.ledger.observe(record, &header.events);
        if record.kind() == Kind::CALLCHAIN_DEFERRED
            && let Some((_, trailer)) = header.events.trailer(record)
        {
            let waiting = self.deferred.take(trailer.tid);
            self.complete(header, &waiting, Some(record), to)?;
        }
        to.record(header, record)
    }

    #[inline(always)]
    fn sample<V: Visitor>(&mut self, header: &Header, sample: &Sample, to: &mut V) -> Result<()> {
        let attr = sample.attr;
        if V::SPLITS_COUNTERS
            && attr.samples(SampleType::READ)
            && attr.read_format.contains(ReadFormat::ID)
        {
            return self.sample_per_counter(header, sample, to);
        }
        self.summary.ledger.keep(sample.event, sample.count(), sample.period, sample.marks);
        to.sample(header, sample)
    }

    /// Delivers one sample for each counter that `leader` read. Its period is the counter's
    /// increase since the previous reading.
    #[inline(never)]
    fn sample_per_counter(
        &mut self,
        header: &Header,
        leader: &Sample,
        to: &mut impl Visitor,
    ) -> Result<()> {
        let thread = leader.attr.has(Flags::INHERIT).then_some(leader.tid);
        for (id, total) in leader.counters() {
            let Some(event) = header.events.with_id(id) else { continue };
            let period = total.wrapping_sub(self.totals.insert((id, thread), total).unwrap_or(0));
            if period != 0 {
                let mut sample = *leader;
                (sample.event, sample.id, sample.period) = (event, id, period);
                self.summary.ledger.keep(event, 1, period, sample.marks);
                to.sample(header, &sample)?;
            }
        }
        Ok(())
    }

    /// Delivers the samples that still wait for their user frames.
    pub fn flush(&mut self, header: &Header, to: &mut impl Visitor) -> Result<()> {
        let waiting = self.deferred.take_all();
        self.complete(header, &waiting, None, to)
    }

    /// Delivers the `waiting` samples, with the user frames of `user_half` if it belongs to them.
    fn complete(
        &mut self,
        header: &Header,
        waiting: &[u8],
        user_half: Option<Record>,
        to: &mut impl Visitor,
    ) -> Result<()> {
        let mut completed = BytesMut::new();
        for sample in Record::all(waiting).filter_map(|record| parse(header, record)) {
            deferred::complete(&sample, user_half, &mut completed);
        }
        let mut samples = Record::all(&completed).filter_map(|record| parse(header, record));
        samples.try_for_each(|sample| self.sample(header, &sample, to))
    }
}

#[inline(always)]
fn parse<'a>(header: &'a Header, record: Record<'a>) -> Option<Sample<'a>> {
    let event = header.events.of_sample(record)?;
    Sample::parse(record, &header.events[event].attr, event)
}
