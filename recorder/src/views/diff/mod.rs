//! `diff`: each function's weight before and after, and how it changed. Each side is one recording or
//! several.

mod change;
mod gate;
mod json;
mod matching;
mod picture;
mod text;

use std::collections::BTreeMap;

use foldhash::HashMap;

use change::{Change, Estimate, Means, Run};
pub use gate::{Gate, Outcome};
pub use json::json;
use matching::Matching;
pub use picture::write_svg;
pub use text::write_text;

use super::export::ChosenEvent;
use super::labels::value_json;
use super::ledger::filter_text;
use crate::format::event_kind::{SampleRole, Unit};
use crate::interpreter::is_own_code;
use crate::profile::collect::{Bucket, Context, Profile};
use crate::profile::frames::FrameId;
use crate::symbols::{Dso, Origin};
use crate::text::printable;

/// By default, no longer wait is sampled out.
const MAX_SAMPLED_WAIT_NS: u64 = 10_000_000;

const UNEQUAL_RUNTIMES: &str = "only some of the recordings have an interpreter's frames, so their functions do not \
    compare; record all with --runtimes, which `flamegraph` implies";

/// What rows can be told apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Comm,
    Dso,
    Sym,
    /// The label of this index among those that the profiles were collected with.
    Label(usize),
}

pub struct Recording {
    pub profile: Profile,
    pub chosen: ChosenEvent,
}

impl Recording {
    fn estimate(&self, bucket: &Bucket) -> Estimate {
        match bucket.context.role {
            SampleRole::Memory => {
                Estimate::of_sizes(bucket.weight, self.profile.alloc_interval.unwrap_or(0))
            }
            SampleRole::OffCpu if self.chosen.tally.sampled_out > 0 => {
                Estimate::of_sizes(bucket.weight, MAX_SAMPLED_WAIT_NS)
            }
            SampleRole::OffCpu | SampleRole::Cause => Estimate::of_sizes(bucket.weight, 0),
            SampleRole::OnCpu => Estimate::of_occurrences(bucket.weight),
        }
    }
}

/// A row's value of one key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Cell {
    shown: String,
    /// For a label, its value as JSON, which tells a number from text that looks the same.
    json: Option<String>,
}

pub struct Row {
    cells: Vec<Cell>,
    change: Change,
}

pub struct Table {
    keys: Vec<Key>,
    /// Sorted by the change in share, largest first.
    rows: Vec<Row>,
}

pub struct Comparison<'a> {
    /// Before and after. Neither is empty.
    sides: [&'a [Recording]; 2],
    /// One for each recording of both sides.
    runs: Vec<Run>,
    matching: Matching<'a>,
    /// Whether a function's weight includes that of its callees.
    has_children: bool,
    total: Change,
}

impl<'a> Comparison<'a> {
    pub fn new(sides: [&'a [Recording]; 2], has_children: bool) -> Self {
        let recordings =
            || (0..).zip(sides).flat_map(|(side, it)| it.iter().map(move |it| (side, it)));
        let runs = Vec::from_iter(recordings().map(|(side, recording)| {
            let mut whole = Estimate::default();
            recording.profile.buckets().for_each(|bucket| whole.add(recording.estimate(&bucket)));
            Run { side, whole }
        }));
        let total = Change::new(&runs, &Vec::from_iter(runs.iter().map(|run| run.whole)));
        let matching = Matching::new(recordings().map(|it| &it.1.profile).collect());
        Self { sides, runs, matching, has_children, total }
    }

    fn recordings(&self) -> impl Iterator<Item = &'a Recording> + use<'a> {
        self.sides.into_iter().flatten()
    }

    /// The last recording, whose names are shown.
    fn last(&self) -> &'a Recording {
        &self.sides[1][self.sides[1].len() - 1]
    }

    /// The unit of all the events, if they count the same thing so that their weights can be subtracted.
    fn unit(&self) -> Option<Unit> {
        let last = &self.last().chosen.event.attr;
        let is_alike = self.recordings().map(|it| &it.chosen.event.attr).all(|attr| {
            attr.unit() == last.unit()
                && (attr.unit() != Unit::Occurrences
                    || (attr.kind, attr.config) == (last.kind, last.config))
        });
        is_alike.then(|| last.unit())
    }

    /// The figure of a change that counts: its weight, or its share if weights do not compare.
    fn measure(&self, change: &Change) -> Means {
        if self.unit().is_some() { change.period } else { change.share }
    }

    /// Warnings for recordings whose events or filters differ, and so may not be comparable.
    pub fn warnings(&self) -> Vec<String> {
        let event = |it: &Recording| it.chosen.event.name.clone();
        let filter = |it: &Recording| {
            filter_text(&it.chosen.tally).map_or("none".into(), |text| format!("`{text}`"))
        };
        let warning = |what: &str, setting: &dyn Fn(&Recording) -> String| {
            let last = setting(self.last());
            let other = self.recordings().map(setting).find(|it| *it != last)?;
            Some(format!(
                "the recordings have different {what}, {other} and {last}, so their shares may not compare"
            ))
        };
        let of_runtimes = self.has_unequal_runtimes().then(|| UNEQUAL_RUNTIMES.into());
        let mut warnings = Vec::from_iter(
            [warning("events", &event), warning("filters", &filter), of_runtimes]
                .into_iter()
                .flatten(),
        );
        // A pattern of --hide need match only on one side.
        let of_trim = |it: &Recording| {
            Vec::from_iter(it.profile.frames.trim_warnings(&it.profile.machine.symbols))
        };
        let unmatched = Vec::from_iter(self.recordings().map(of_trim));
        for (recording, own) in self.recordings().zip(&unmatched) {
            for warning in recording.profile.warnings() {
                let holds =
                    !own.contains(&warning) || unmatched.iter().all(|it| it.contains(&warning));
                warnings.extend((holds && !warnings.contains(&warning)).then_some(warning));
            }
        }
        warnings
    }

    /// Whether some recordings have an interpreter's frames, and others only its machine code.
    fn has_unequal_runtimes(&self) -> bool {
        let has = |recording: &Recording, test: &dyn Fn(&Dso) -> bool| {
            let Profile { frames, machine, .. } = &recording.profile;
            frames.all().iter().any(|frame| test(machine.symbols.dso(frame.dso)))
        };
        let has_frames =
            |it| has(it, &|dso| matches!(dso.description.origin, Origin::Interpreted(_)));
        self.recordings().any(has_frames)
            && self
                .recordings()
                .any(|it| !has_frames(it) && has(it, &|dso| is_own_code(&dso.short_name, b"")))
    }

    /// The frames whose rows a bucket counts for.
    fn charged_frames(
        &self,
        profile: &'a Profile,
        bucket: &Bucket,
    ) -> impl Iterator<Item = FrameId> {
        let callers = profile.stacks.frames(if self.has_children {
            bucket.chain
        } else {
            Default::default()
        });
        let is_code =
            |&id: &FrameId| !(profile.frames.get(id).is_label() || profile.frames.get(id).is_waker);
        [bucket.leaf].into_iter().chain(callers.filter(is_code))
    }

    fn cell(
        &self,
        run: usize,
        profile: &Profile,
        key: Key,
        context: &Context,
        frame: FrameId,
    ) -> Cell {
        let frame = profile.frames.get(frame);
        let name = match key {
            Key::Comm => self.matching.thread(run, profile.machine.comm(context.comm)),
            Key::Dso => self.matching.binary(run, frame.dso).into(),
            Key::Sym => self.matching.function(run, frame),
            Key::Label(column) => {
                let value = profile.labels.value(profile.labels.id(context.labels, column));
                return Cell { shown: value.shown(), json: Some(value_json(value).to_string()) };
            }
        };
        Cell { shown: printable(&name).into(), json: None }
    }

    pub fn table(&self, keys: &[Key]) -> Table {
        let mut numbers = BTreeMap::new();
        // For each row, its weight in each run.
        let mut weights = Vec::<Vec<Estimate>>::new();
        for (run, recording @ Recording { profile, .. }) in self.recordings().enumerate() {
            let mut known = HashMap::default();
            let mut rows = Vec::new();
            for bucket in profile.buckets() {
                rows.extend(self.charged_frames(profile, &bucket).map(|frame| {
                    *known.entry((bucket.context, frame)).or_insert_with(|| {
                        let cells = keys
                            .iter()
                            .map(|&key| self.cell(run, profile, key, bucket.context, frame));
                        *numbers.entry(Vec::from_iter(cells)).or_insert_with(|| {
                            weights.push(vec![Estimate::default(); self.runs.len()]);
                            weights.len() - 1
                        })
                    })
                }));
                rows.sort_unstable();
                rows.dedup();
                rows.drain(..).for_each(|row| weights[row][run].add(recording.estimate(&bucket)));
            }
        }
        let row = |(cells, number): (_, usize)| Row {
            cells,
            change: Change::new(&self.runs, &weights[number]),
        };
        let mut rows = Vec::from_iter(numbers.into_iter().map(row));
        rows.sort_by(|a, b| {
            b.change.share.difference().abs().total_cmp(&a.change.share.difference().abs())
        });
        Table { keys: keys.into(), rows }
    }
}

impl Table {
    /// Leaves out the rows whose share changed by less than this many percentage points.
    pub fn limit(&mut self, points: f64) {
        self.rows.retain(|row| row.change.share.difference().abs() >= points);
    }
}
