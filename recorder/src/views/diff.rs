//! `diff`: each function's weight in two recordings, and how it changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::export::ChosenEvent;
use super::labels::value_json;
use super::ledger::filter_text;
use crate::format::event_kind::Unit;
use crate::profile::collect::Profile;
use crate::profile::frames::Function;
use crate::profile::histogram::Weight;
use crate::symbols::Origin;
use crate::text::byte_size;
use crate::text::printable;

/// A difference of up to this many standard errors counts as noise. With a limit of two, one row in
/// twenty would exceed it by chance.
const STANDARD_ERRORS: f64 = 3.0;
const NOISE_MARK: char = '~';
const JIT: &str = "[JIT]";

/// The weight of one function, or of all samples, in both recordings. Arrays are `[before, after]`.
#[derive(Clone, Copy)]
pub struct Change {
    weights: [Weight; 2],
    /// The total weight of each recording.
    totals: [Weight; 2],
    /// See [`Profile::alloc_interval`].
    alloc_intervals: [Option<u64>; 2],
}

/// What a row compares.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Function {
        dso: String,
        function: String,
    },
    /// A value of a label, as text and as JSON.
    Label {
        shown: String,
        json: String,
    },
}

pub struct Row {
    subject: Subject,
    pub change: Change,
}

pub struct Changes {
    /// Sorted by the change in share, largest first.
    pub rows: Vec<Row>,
    total: Change,
    /// The name of the label whose values are the rows, if they are not functions.
    label: Option<String>,
}

impl Change {
    /// The weight as a percentage of each recording's total.
    fn shares(&self) -> [f64; 2] {
        [0, 1].map(|side| {
            100.0 * self.weights[side].period as f64 / self.totals[side].period.max(1) as f64
        })
    }

    /// The change in share, in percentage points.
    pub fn delta(&self) -> f64 {
        let [before, after] = self.shares();
        after - before
    }

    /// The change in period, in the event's unit.
    fn difference(&self) -> f64 {
        self.weights[1].period as f64 - self.weights[0].period as f64
    }

    fn is_difference_noise(&self) -> bool {
        is_noise(self.difference(), [0, 1].map(|side| self.variance(side, self.weights[side])))
    }

    /// Whether the change in share is within sampling noise. The variance of a share depends on
    /// both the function's weight and the weight of all other samples.
    fn is_delta_noise(&self) -> bool {
        let variances = [0, 1].map(|side| {
            let own = self.weights[side];
            let whole = self.totals[side];
            let share = self.shares()[side] / 100.0;
            let rest = Weight {
                samples: whole.samples.saturating_sub(own.samples),
                period: whole.period.saturating_sub(own.period),
            };
            let spread = (1.0 - share).powi(2) * self.variance(side, own)
                + share.powi(2) * self.variance(side, rest);
            spread * (100.0 / whole.period.max(1) as f64).powi(2)
        });
        is_noise(self.delta(), variances)
    }

    /// The variance of a summed period, if occurrences are sampled at random. It is zero if every
    /// occurrence is sampled. Large blocks all are, so an allocation adds at most the interval's square.
    fn variance(&self, side: usize, weight: Weight) -> f64 {
        let (period, samples) = (weight.period as f64, weight.samples as f64);
        match self.alloc_intervals[side] {
            Some(interval) => samples * (interval as f64).powi(2),
            None => (period * (period / samples.max(1.0) - 1.0)).max(0.0),
        }
    }
}

fn is_noise(difference: f64, [before, after]: [f64; 2]) -> bool {
    difference.abs() <= STANDARD_ERRORS * (before + after).sqrt()
}

/// Treats all functions without a symbol as one, in each binary whose build differs between the
/// profiles. Such a function is identified by its offset, which does not survive a rebuild.
pub fn merge_nameless_in_rebuilt_binaries(profiles: [&mut Profile; 2]) {
    let builds = profiles.each_ref().map(|profile| {
        let mut builds = BTreeMap::<_, BTreeSet<_>>::new();
        for dso in profile.frames.all().iter().map(|frame| profile.machine.symbols.dso(frame.dso)) {
            builds.entry(dso.short_name.clone()).or_default().insert(dso.description.build());
        }
        builds
    });
    for (profile, others) in profiles.into_iter().zip(builds.iter().rev()) {
        let is_rebuilt = |id: &_| {
            let dso = profile.machine.symbols.dso(*id);
            others
                .get(&dso.short_name)
                .is_some_and(|builds| !builds.contains(&dso.description.build()))
        };
        profile.frames.ungrouped =
            profile.frames.all().iter().map(|frame| frame.dso).filter(is_rebuilt).collect();
    }
}

/// The weight of each function's own samples. Functions go by name, since their addresses can differ.
fn by_function(profile: &Profile) -> Vec<(Subject, Weight)> {
    let symbols = &profile.machine.symbols;
    let mut by_leaf = BTreeMap::<_, Weight>::new();
    profile.buckets().for_each(|bucket| *by_leaf.entry(bucket.leaf).or_default() += bucket.weight);
    let named = by_leaf.into_iter().map(|(leaf, weight)| {
        let frame = profile.frames.get(leaf);
        let dso = symbols.dso(frame.dso);
        let label = profile.frames.label(symbols, frame);
        // The name of JIT code's DSO has a pid in it, which differs from run to run.
        let (dso, function) = match (dso.description.origin, frame.function) {
            (Origin::Jit(_), Function::Unknown(_)) => (JIT.into(), JIT.into()),
            (Origin::Jit(_), _) => (JIT.into(), printable(&label).into()),
            _ => (printable(&dso.short_name).into(), printable(&label).into()),
        };
        (Subject::Function { dso, function }, weight)
    });
    named.collect()
}

fn by_label(profile: &Profile) -> Vec<(Subject, Weight)> {
    let mut by_set = BTreeMap::<_, Weight>::new();
    profile.buckets().for_each(|it| *by_set.entry(it.context.labels).or_default() += it.weight);
    let named = by_set.into_iter().map(|(set, weight)| {
        let value = profile.labels.value(profile.labels.id(set, 0));
        (Subject::Label { shown: value.shown(), json: value_json(value).to_string() }, weight)
    });
    named.collect()
}

/// Compares two profiles by function, or by the values of the label that they were collected with.
pub fn changes(profiles: [&Profile; 2], is_by_label: bool) -> Changes {
    let mut weights = BTreeMap::<Subject, [Weight; 2]>::new();
    let mut totals = [Weight::default(); 2];
    for (side, profile) in profiles.into_iter().enumerate() {
        for (subject, weight) in if is_by_label { by_label(profile) } else { by_function(profile) }
        {
            weights.entry(subject).or_default()[side] += weight;
            totals[side] += weight;
        }
    }
    let total =
        Change { weights: totals, totals, alloc_intervals: profiles.map(|it| it.alloc_interval) };
    let row = |(subject, weights)| Row { subject, change: Change { weights, ..total } };
    let mut rows = Vec::from_iter(weights.into_iter().map(row));
    rows.sort_by(|a, b| b.change.delta().abs().total_cmp(&a.change.delta().abs()));
    let label = is_by_label.then(|| profiles[0].labels.name(0).into());
    Changes { rows, total, label }
}

/// Warnings for recordings whose events or filters differ, and so may not be comparable.
pub fn warnings([before, after]: [&ChosenEvent; 2]) -> Vec<String> {
    let filter = |chosen: &ChosenEvent| {
        filter_text(&chosen.tally).map_or("none".into(), |text| format!("`{text}`"))
    };
    let settings = [
        ("events", before.event.name.clone(), after.event.name.clone()),
        ("filters", filter(before), filter(after)),
    ];
    let differing = settings.into_iter().filter(|(_, before, after)| before != after);
    differing.map(|(what, before, after)| format!("the recordings have different {what}, {before} and {after}, so their shares may not compare")).collect()
}

/// Formats a difference with its sign, and with its unit if it has one.
fn amount(difference: f64, unit: Unit) -> String {
    let sign = if difference < 0.0 { '-' } else { '+' };
    match unit {
        Unit::Occurrences => return format!("{difference:+.0}"),
        Unit::Bytes => {
            return format!("{sign}{}", byte_size(difference.abs() as u64).replace(' ', ""));
        }
        Unit::Nanoseconds => {}
    }
    match difference.abs() {
        1e9.. => format!("{:+.2}s", difference / 1e9),
        1e6.. => format!("{:+.1}ms", difference / 1e6),
        _ => format!("{:+.0}us", difference / 1e3),
    }
}

/// Whether the two events count the same thing, so that their weights can be subtracted.
fn have_same_unit([before, after]: [&ChosenEvent; 2]) -> bool {
    let [before, after] = [before, after].map(|chosen| &chosen.event.attr);
    before.unit() == after.unit()
        && (before.unit() != Unit::Occurrences
            || (before.kind, before.config) == (after.kind, after.config))
}

/// Marks `text` if the change is noise. Otherwise colours an increase red and a decrease blue.
fn cell(text: String, change: f64, is_noise: bool, colour: bool) -> String {
    if is_noise && change != 0.0 {
        return format!("{text}{NOISE_MARK}");
    }
    match change {
        0.005.. if colour => format!("\x1b[31m{text}\x1b[0m "),
        ..-0.005 if colour => format!("\x1b[34m{text}\x1b[0m "),
        _ => format!("{text} "),
    }
}

pub fn write_text(
    out: &mut impl Write,
    Changes { rows, total, label }: &Changes,
    chosen: [&ChosenEvent; 2],
    colour: bool,
) -> io::Result<()> {
    for (side, chosen) in ["before", "after "].into_iter().zip(chosen) {
        writeln!(
            out,
            "# {side}: {}; {} {} in all",
            chosen.caption(),
            chosen.tally.kept_period,
            chosen.unit()
        )?;
    }
    let unit = chosen[0].event.attr.unit();
    let is_comparable = have_same_unit(chosen);
    if is_comparable {
        let growth = 100.0 * total.difference() / total.weights[0].period.max(1) as f64;
        let remark =
            if total.is_difference_noise() { ", which is within sampling noise" } else { "" };
        writeln!(
            out,
            "# change: {} in all ({growth:+.1}%){remark}",
            amount(total.difference(), unit)
        )?;
    }
    let dso_width = |row: &Row| match &row.subject {
        Subject::Function { dso, .. } => dso.chars().count(),
        Subject::Label { .. } => 0,
    };
    let width = rows.iter().map(dso_width).fold(13, usize::max).min(60);
    writeln!(out, "# {NOISE_MARK} marks a difference that is within sampling noise")?;
    let title = label.clone().unwrap_or_else(|| format!("{:width$}  Symbol", "Shared Object"));
    writeln!(out, "#\n#  Before     After     Delta      Change   {title}")?;
    for Row { subject, change } in rows {
        let name = match subject {
            Subject::Function { dso, function } => &format!("{dso:width$}  {function}"),
            Subject::Label { shown, .. } => shown,
        };
        let [before, after] = change.shares();
        let delta = change.delta();
        let difference = change.difference();
        let delta = cell(format!("{delta:+8.2}%"), delta, change.is_delta_noise(), colour);
        let difference = if is_comparable {
            let text = format!("{:>10}", amount(difference, unit));
            cell(text, difference, change.is_difference_noise(), colour)
        } else {
            format!("{:>10} ", "-")
        };
        writeln!(out, "{before:8.2}% {after:8.2}% {delta} {difference}  {name}")?;
    }
    Ok(())
}

pub fn json(Changes { rows, total, label }: &Changes, chosen: [&ChosenEvent; 2]) -> Value {
    let is_comparable = have_same_unit(chosen);
    let with_weights = |mut value: Value, change: &Change| {
        for (side, weight) in ["before", "after"].into_iter().zip(change.weights) {
            value[format!("{side}_samples")] = weight.samples.into();
            value[format!("{side}_period")] = weight.period.into();
        }
        value["delta_period"] = is_comparable.then_some(change.difference() as i64).into();
        value["delta_period_is_noise"] = is_comparable.then(|| change.is_difference_noise()).into();
        value
    };
    let row = |Row { subject, change }: &Row| {
        let mut shares = match subject {
            Subject::Function { dso, function } => json!({ "dso": dso, "symbol": function }),
            Subject::Label { json, .. } => {
                let value = serde_json::from_str::<Value>(json).unwrap_or_default();
                json!({ "labels": { label.as_deref().unwrap_or_default(): value } })
            }
        };
        let [before, after] = change.shares();
        shares["before_percent"] = before.into();
        shares["after_percent"] = after.into();
        shares["delta_percent"] = change.delta().into();
        shares["delta_percent_is_noise"] = change.is_delta_noise().into();
        with_weights(shares, change)
    };
    let [before, after] =
        chosen.map(|chosen| super::ledger::event_json(&chosen.event, &chosen.tally));
    json!({
        "before": before,
        "after": after,
        "total": with_weights(json!({ "unit": is_comparable.then(|| chosen[0].unit()) }), total),
        "rows": Vec::from_iter(rows.iter().map(row)),
        "warnings": warnings(chosen),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The change of a function that has `own` of `whole` samples, each with this `period`.
    fn change(own: [u64; 2], whole: [u64; 2], period: u64) -> Change {
        let weight = |samples| Weight { samples, period: samples * period };
        Change { weights: own.map(weight), totals: whole.map(weight), alloc_intervals: [None; 2] }
    }

    fn noise(change: Change) -> [bool; 2] {
        [change.is_delta_noise(), change.is_difference_noise()]
    }

    #[test]
    fn share_and_period_are_tested_for_noise_separately() {
        assert_eq!(noise(change([500, 1030], [1000, 2000], 250_000)), [true, false]);
        assert_eq!(noise(change([500, 500], [1000, 2000], 250_000)), [false, true]);
    }

    #[test]
    fn counting_every_occurrence_has_no_noise() {
        assert_eq!(noise(change([500, 501], [1000, 1000], 1)), [false, false]);
        assert_eq!(noise(change([500, 501], [1000, 1000], 100)), [true, true]);
    }

    #[test]
    fn random_variation_is_rarely_reported_as_a_change() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut draw = || (0..4000).filter(|_| rng.u8(..20) == 0).count() as u64;
        let runs = (0..1000).map(|_| noise(change([draw(), draw()], [4000; 2], 250_000)));
        assert!(runs.filter(|noise| *noise != [true; 2]).count() <= 10);
    }
}
