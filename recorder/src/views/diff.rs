//! `diff`: each function's weight in two recordings, and how it changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::export::Chosen;
use super::ledger::filter_text;
use crate::format::event_kind::Unit;
use crate::profile::collect::Profile;
use crate::profile::frames::Function;
use crate::profile::histogram::Weight;
use crate::symbols::Origin;
use crate::text::printable;

/// A difference of fewer standard errors is noise. With two, one row in twenty would pass by chance.
const STANDARD_ERRORS: f64 = 3.0;
const NOISE_MARK: char = '~';
const JIT: &str = "[JIT]";

/// Of one function, or of everything. Each pair is from before and after.
#[derive(Clone, Copy)]
pub struct Change {
    weights: [Weight; 2],
    wholes: [Weight; 2],
}

pub struct Row {
    dso: String,
    function: String,
    pub change: Change,
}

pub struct Changes {
    /// The largest change of share first.
    pub rows: Vec<Row>,
    total: Change,
}

impl Change {
    /// In percent of each recording's own weight.
    fn shares(&self) -> [f64; 2] {
        [0, 1].map(|side| {
            100.0 * self.weights[side].period as f64 / self.wholes[side].period.max(1) as f64
        })
    }

    /// In percentage points.
    pub fn delta(&self) -> f64 {
        let [before, after] = self.shares();
        after - before
    }

    /// In what the event counts.
    fn difference(&self) -> f64 {
        self.weights[1].period as f64 - self.weights[0].period as f64
    }

    fn is_difference_noise(&self) -> bool {
        is_noise(self.difference(), self.weights.map(variance))
    }

    /// A share varies with the function's own weight and with that of the rest.
    fn is_delta_noise(&self) -> bool {
        let variances = [0, 1].map(|side| {
            let (own, whole, share) =
                (self.weights[side], self.wholes[side], self.shares()[side] / 100.0);
            let rest = Weight {
                samples: whole.samples.saturating_sub(own.samples),
                period: whole.period.saturating_sub(own.period),
            };
            let spread = (1.0 - share).powi(2) * variance(own) + share.powi(2) * variance(rest);
            spread * (100.0 / whole.period.max(1) as f64).powi(2)
        });
        is_noise(self.delta(), variances)
    }
}

/// Of a summed period, if samples come by chance. Where every occurrence is a sample, it is zero.
fn variance(weight: Weight) -> f64 {
    let period = weight.period as f64;
    (period * (period / weight.samples.max(1) as f64 - 1.0)).max(0.0)
}

fn is_noise(difference: f64, [before, after]: [f64; 2]) -> bool {
    difference.abs() <= STANDARD_ERRORS * (before + after).sqrt()
}

/// A nameless function is known by its offset, which in another build is another function's. So
/// those of a binary that was rebuilt are compared as one.
pub fn ungroup_rebuilt(profiles: [&mut Profile; 2]) {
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

/// Functions are matched by name, since their addresses move.
pub fn changes(profiles: [&Profile; 2]) -> Changes {
    let mut weights = BTreeMap::<(String, String), [Weight; 2]>::new();
    let mut wholes = [Weight::default(); 2];
    for (side, profile) in profiles.into_iter().enumerate() {
        let (symbols, mut by_leaf) = (&profile.machine.symbols, BTreeMap::<_, Weight>::new());
        for bucket in profile.buckets() {
            *by_leaf.entry(bucket.leaf).or_default() += bucket.weight;
            wholes[side] += bucket.weight;
        }
        for (leaf, weight) in by_leaf {
            let frame = profile.frames.get(leaf);
            let (dso, label) = (symbols.dso(frame.dso), profile.frames.label(symbols, frame));
            // The name of JIT code's DSO has a pid in it, which differs from run to run.
            let names = match (dso.description.origin, frame.function) {
                (Origin::Jit(_), Function::Unknown(_)) => (JIT.into(), JIT.into()),
                (Origin::Jit(_), _) => (JIT.into(), printable(&label).into()),
                _ => (printable(&dso.short_name).into(), printable(&label).into()),
            };
            weights.entry(names).or_default()[side] += weight;
        }
    }
    let row =
        |((dso, function), weights)| Row { dso, function, change: Change { weights, wholes } };
    let mut rows = Vec::from_iter(weights.into_iter().map(row));
    rows.sort_by(|a, b| b.change.delta().abs().total_cmp(&a.change.delta().abs()));
    Changes { rows, total: Change { weights: wholes, wholes } }
}

/// Why the two may not be comparable.
pub fn warnings([before, after]: [&Chosen; 2]) -> Vec<String> {
    let filter = |chosen: &Chosen| {
        filter_text(&chosen.tally).map_or("none".into(), |text| format!("`{text}`"))
    };
    let facts = [
        ("events", before.event.name.clone(), after.event.name.clone()),
        ("filters", filter(before), filter(after)),
    ];
    let differing = facts.into_iter().filter(|(_, before, after)| before != after);
    differing.map(|(what, before, after)| format!("the recordings have different {what}, {before} and {after}, so their shares may not compare")).collect()
}

/// With its sign, and in a unit of time for a clock.
fn amount(difference: f64, is_time: bool) -> String {
    match difference.abs() {
        _ if !is_time => format!("{difference:+.0}"),
        1e9.. => format!("{:+.2}s", difference / 1e9),
        1e6.. => format!("{:+.1}ms", difference / 1e6),
        _ => format!("{:+.0}us", difference / 1e3),
    }
}

/// The weights of different events cannot be subtracted.
fn have_one_unit([before, after]: [&Chosen; 2]) -> bool {
    let [before, after] = [before, after].map(|chosen| &chosen.event.attr);
    before.unit() == Unit::Nanoseconds && after.unit() == Unit::Nanoseconds
        || (before.kind, before.config) == (after.kind, after.config)
}

fn cell(text: String, change: f64, is_noise: bool, colour: bool) -> String {
    match change {
        _ if is_noise && change != 0.0 => format!("{text}{NOISE_MARK}"),
        0.005.. if colour => format!("\x1b[31m{text}\x1b[0m "),
        ..-0.005 if colour => format!("\x1b[34m{text}\x1b[0m "),
        _ => format!("{text} "),
    }
}

pub fn write_text(
    out: &mut impl Write,
    Changes { rows, total }: &Changes,
    chosen: [&Chosen; 2],
    colour: bool,
) -> io::Result<()> {
    for (label, chosen) in ["before", "after "].into_iter().zip(chosen) {
        writeln!(
            out,
            "# {label}: {}; {} {} in all",
            chosen.caption(),
            chosen.tally.kept_period,
            chosen.unit()
        )?;
    }
    let (is_time, is_comparable) =
        (chosen[0].event.attr.unit() == Unit::Nanoseconds, have_one_unit(chosen));
    if is_comparable {
        let growth = 100.0 * total.difference() / total.weights[0].period.max(1) as f64;
        let verdict =
            if total.is_difference_noise() { ", which is within sampling noise" } else { "" };
        writeln!(
            out,
            "# change: {} in all ({growth:+.1}%){verdict}",
            amount(total.difference(), is_time)
        )?;
    }
    let width = rows.iter().map(|row| row.dso.chars().count()).fold(13, usize::max).min(60);
    writeln!(out, "# {NOISE_MARK} marks a difference that is within sampling noise")?;
    writeln!(
        out,
        "#\n#  Before     After     Delta      Change   {:width$}  Symbol",
        "Shared Object"
    )?;
    for Row { dso, function, change } in rows {
        let ([before, after], delta, difference) =
            (change.shares(), change.delta(), change.difference());
        let delta = cell(format!("{delta:+8.2}%"), delta, change.is_delta_noise(), colour);
        let difference = match is_comparable {
            true => cell(
                format!("{:>10}", amount(difference, is_time)),
                difference,
                change.is_difference_noise(),
                colour,
            ),
            false => format!("{:>10} ", "-"),
        };
        writeln!(out, "{before:8.2}% {after:8.2}% {delta} {difference}  {dso:width$}  {function}")?;
    }
    Ok(())
}

pub fn json(Changes { rows, total }: &Changes, chosen: [&Chosen; 2]) -> Value {
    let is_comparable = have_one_unit(chosen);
    let with_weights = |mut value: Value, change: &Change| {
        for (side, weight) in ["before", "after"].into_iter().zip(change.weights) {
            value[format!("{side}_samples")] = weight.samples.into();
            value[format!("{side}_period")] = weight.period.into();
        }
        value["delta_period"] = is_comparable.then_some(change.difference() as i64).into();
        value["delta_period_is_noise"] = is_comparable.then(|| change.is_difference_noise()).into();
        value
    };
    let row = |Row { dso, function, change }: &Row| {
        let [before, after] = change.shares();
        let shares = json!({
            "dso": dso,
            "symbol": function,
            "before_percent": before,
            "after_percent": after,
            "delta_percent": change.delta(),
            "delta_percent_is_noise": change.is_delta_noise(),
        });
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

    /// Of a function with `own` samples among `whole`, each of that period.
    fn change(own: [u64; 2], whole: [u64; 2], period: u64) -> Change {
        let weight = |samples| Weight { samples, period: samples * period };
        Change { weights: own.map(weight), wholes: whole.map(weight) }
    }

    fn noise(change: Change) -> [bool; 2] {
        [change.is_delta_noise(), change.is_difference_noise()]
    }

    #[test]
    fn twice_as_slow_is_no_change_of_share_and_a_certain_one_of_time() {
        assert_eq!(noise(change([500, 1030], [1000, 2000], 250_000)), [true, false]);
        assert_eq!(noise(change([500, 500], [1000, 2000], 250_000)), [false, true]);
    }

    #[test]
    fn counting_every_occurrence_has_no_noise() {
        assert_eq!(noise(change([500, 501], [1000, 1000], 1)), [false, false]);
        assert_eq!(noise(change([500, 501], [1000, 1000], 100)), [true, true]);
    }

    #[test]
    fn chance_alone_is_seldom_taken_for_a_change() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut draw = || (0..4000).filter(|_| rng.u8(..20) == 0).count() as u64;
        let runs = (0..1000).map(|_| noise(change([draw(), draw()], [4000; 2], 250_000)));
        assert!(runs.filter(|noise| *noise != [true; 2]).count() <= 10);
    }
}
