//! `diff`: each function's share of two recordings, and how it changed.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::export::Chosen;
use super::ledger::filter_text;
use crate::profile::collect::Profile;
use crate::text::printable;

/// Shares are in percent of each recording's own weight.
pub struct Change {
    dso: String,
    function: String,
    before: f64,
    after: f64,
}

/// The largest change first. Functions are matched by name, since their addresses move.
pub fn changes(profiles: [&Profile; 2]) -> Vec<Change> {
    let mut shares = BTreeMap::<(String, String), [f64; 2]>::new();
    for (side, profile) in profiles.into_iter().enumerate() {
        let (symbols, mut by_leaf) = (&profile.machine.symbols, BTreeMap::<_, f64>::new());
        profile.buckets().for_each(|bucket| {
            *by_leaf.entry(bucket.leaf).or_default() += bucket.weight.period as f64;
        });
        let whole = by_leaf.values().sum::<f64>().max(1.0);
        for (leaf, period) in by_leaf {
            let frame = profile.frames.get(leaf);
            let names = (
                printable(&symbols.dso(frame.dso).short_name).into(),
                printable(&profile.frames.label(symbols, frame)).into(),
            );
            shares.entry(names).or_default()[side] += 100.0 * period / whole;
        }
    }
    let changes = shares.into_iter().map(|((dso, function), [before, after])| Change {
        dso,
        function,
        before,
        after,
    });
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by(|a, b| b.delta().abs().total_cmp(&a.delta().abs()));
    changes
}

impl Change {
    pub fn delta(&self) -> f64 {
        self.after - self.before
    }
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

pub fn write_text(
    out: &mut impl Write,
    changes: &[Change],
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
    let width =
        changes.iter().map(|change| change.dso.chars().count()).fold(13, usize::max).min(60);
    writeln!(out, "#\n#  Before     After     Delta  {:width$}  Symbol", "Shared Object")?;
    for change @ Change { dso, function, before, after } in changes {
        let (on, off) = match change.delta() {
            _ if !colour => ("", ""),
            0.005.. => ("\x1b[31m", "\x1b[0m"),
            ..-0.005 => ("\x1b[34m", "\x1b[0m"),
            _ => ("", ""),
        };
        writeln!(
            out,
            "{before:8.2}% {after:8.2}% {on}{:+8.2}%{off}  {dso:width$}  {function}",
            change.delta()
        )?;
    }
    Ok(())
}

pub fn json(changes: &[Change], chosen: [&Chosen; 2]) -> Value {
    let row = |change: &Change| json!({ "dso": change.dso, "symbol": change.function, "before_percent": change.before, "after_percent": change.after, "delta_percent": change.delta() });
    let [before, after] =
        chosen.map(|chosen| super::ledger::event_json(&chosen.event, &chosen.tally));
    json!({ "before": before, "after": after, "rows": changes.iter().map(row).collect::<Vec<_>>(), "warnings": warnings(chosen) })
}
