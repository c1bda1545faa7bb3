//! Collects the page's data. The heat map's cells and the slow calls are known only at the end, so every
//! sample's time is kept, in a few bytes.

use anyhow::Result;
use prost::encoding::{decode_varint, encode_varint};
use recorder_common::waits::State;

use crate::format::Header;
use crate::format::event_kind::EventKind;
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::pipeline::heap::Lifetime;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::Detail;
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::profile::labels::{LabelChoice, LabelSet, Labels};
use crate::profile::trim::Trim;
use crate::views::export::markers::Loss;

/// All that the page tells samples apart by, except their time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Source {
    pub bucket: u32,
    /// In [`History::labels`].
    pub labels: LabelSet,
    pub state: State,
}

#[derive(Clone, Copy, Default)]
pub struct TimedSample {
    /// For a wait, this is when it ended.
    pub time: u64,
    /// A later part of a wait that is shared among wakers has no samples.
    pub weight: Weight,
    /// In [`History::sources`].
    pub source: u32,
    /// Whether the sample covers the `weight.period` nanoseconds before `time`, as a wait does.
    pub is_interval: bool,
}

impl TimedSample {
    pub fn start(&self) -> u64 {
        self.time.saturating_sub(if self.is_interval { self.weight.period } else { 0 })
    }
}

/// Samples as LEB128 numbers: the step in time, the source with two flags, and the weight if it has
/// changed.
#[derive(Default)]
pub struct SampleLog {
    bytes: Vec<u8>,
    latest: TimedSample,
    pub len: u64,
}

impl SampleLog {
    #[inline]
    fn push(&mut self, sample: TimedSample) {
        let step = sample.time.wrapping_sub(self.latest.time) as i64;
        let has_weight = sample.weight != self.latest.weight;
        let flags = u64::from(has_weight) << 1 | u64::from(sample.is_interval);
        let Weight { samples, period } = sample.weight;
        let numbers = [
            (step << 1 ^ step >> 63) as u64,
            u64::from(sample.source) << 2 | flags,
            samples,
            period,
        ];
        for &number in &numbers[..if has_weight { 4 } else { 2 }] {
            encode_varint(number, &mut self.bytes);
        }
        self.latest = sample;
        self.len += 1;
    }

    /// In the order in which they came, which is that of their times except for some waits.
    pub fn iter(&self) -> impl Iterator<Item = TimedSample> {
        let mut rest = &self.bytes[..];
        let mut sample = TimedSample::default();
        std::iter::from_fn(move || {
            let mut next = || decode_varint(&mut rest).ok();
            let (step, word) = (next()?, next()?);
            sample.time = sample.time.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
            (sample.source, sample.is_interval) = ((word >> 2) as u32, word & 1 != 0);
            if word & 2 != 0 {
                sample.weight = Weight { samples: next()?, period: next()? };
            }
            Some(sample)
        })
    }
}

/// The samples and losses with their times, which a [`Profile`] does not keep.
#[derive(Default)]
pub struct History {
    pub sources: Interner<Source>,
    /// The labels that the page offers a choice of. The profile has only that of the root frames.
    pub labels: Labels,
    pub samples: SampleLog,
    /// For `heap`, every block, in place of the samples.
    pub blocks: Vec<(TimedSample, Lifetime)>,
    pub losses: Vec<(u64, Loss)>,
    /// The earliest and the latest time of a sample or a free.
    pub span: Option<(u64, u64)>,
}

pub struct HtmlCollector {
    collector: Collector,
    history: History,
    /// That of the next sample, if it is one of `heap` in a file.
    lifetime: Option<Lifetime>,
}

impl HtmlCollector {
    /// `root` is the label of the root frames, and `offered` are those to choose from.
    pub fn new(detail: Detail, trim: Trim, root: LabelChoice, offered: LabelChoice) -> Self {
        let detail = Detail { marks_undecided: true, ..detail };
        let breakdown =
            Breakdown { comm: true, thread: true, stack: true, detail, ..Breakdown::default() };
        Self {
            collector: Collector::new(breakdown).with_labels(root).with_trim(trim),
            history: History { labels: Labels::new(offered), ..History::default() },
            lifetime: None,
        }
    }

    pub fn finish(self, machine: Machine) -> (Profile, History) {
        (self.collector.finish(machine), self.history)
    }
}

impl Consumer for HtmlCollector {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let Some(bucket) = self.collector.add_to_bucket(header, machine, sample)? else {
            return Ok(());
        };
        let history = &mut self.history;
        let labels = history.labels.set_of(header, sample)?;
        let timed = TimedSample {
            time: sample.time,
            weight: Weight::of(sample),
            source: history.sources.intern(Source { bucket, labels, state: sample.state() }),
            is_interval: sample.is_interval(),
        };
        let lifetime = self.lifetime.take().filter(|_| sample.attr.event_kind() == EventKind::Heap);
        let end = lifetime.and_then(|it| it.end).unwrap_or(0).max(timed.time);
        let (first, last) = history.span.unwrap_or((u64::MAX, 0));
        history.span = Some((first.min(timed.start()), last.max(end)));
        match lifetime {
            Some(lifetime) => history.blocks.push((timed, lifetime)),
            None => history.samples.push(timed),
        }
        Ok(())
    }

    fn draws_freed_blocks(&self) -> bool {
        true
    }

    fn block_lasts(&mut self, lifetime: Lifetime) {
        self.lifetime = Some(lifetime);
    }

    fn draws_wakers(&self) -> bool {
        true
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.collector.woken_by(machine, waker);
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        self.history.losses.extend(Loss::from_record(header, record));
        self.collector.record(header, machine, record)
    }

    fn mappings_changed(&mut self) {
        self.collector.mappings_changed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_come_back_as_they_went_in_whatever_their_order() {
        let mut rng = fastrand::Rng::with_seed(8);
        let mut sample = |_| TimedSample {
            time: rng.u64(..) >> rng.u32(..64),
            weight: Weight { samples: rng.u64(..2), period: rng.u64(..2) << 63 },
            source: rng.u32(..),
            is_interval: rng.bool(),
        };
        let samples = Vec::from_iter((0..1000).map(&mut sample));
        let mut log = SampleLog::default();
        samples.iter().for_each(|&it| log.push(it));
        let fields = |it: TimedSample| (it.time, it.weight, it.source, it.is_interval);
        assert!(log.iter().map(fields).eq(samples.into_iter().map(fields)));
    }
}
