//! `report --stats`: how many records of each type a recording has.

use std::io::{self, Write};

use serde_json::{Map, Value, json};

use super::{calls, ledger, waits};
use crate::format::ledger::sum;
use crate::format::record::Kind;
use crate::format::sample::Sample;
use crate::format::{Header, Summary};
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::text::printable;

/// A consumer that does nothing, since the reader's [`Summary`] already has all the counts.
pub struct CountOnly;

impl Consumer for CountOnly {
    fn sample(&mut self, _: &Header, _: &mut Machine, _: &Sample) -> anyhow::Result<()> {
        Ok(())
    }
}

/// The name and count of each record type that occurs, ordered by type number.
fn record_counts(summary: &Summary) -> Vec<(&'static str, u64)> {
    let mut counts = summary.other_records.clone();
    counts.insert(Kind::SAMPLE, summary.sample_records);
    let known = counts.into_iter().filter_map(|(kind, count)| Some((kind.name()?, count)));
    known.chain([("UNKNOWN", summary.unknown_records())]).filter(|&(_, count)| count > 0).collect()
}

/// Writes the counts in the layout of perf 6.12.
pub fn write_text(out: &mut impl Write, header: &Header, summary: &Summary) -> io::Result<()> {
    let counts = record_counts(summary);
    let total: u64 = counts.iter().map(|(_, count)| count).sum();
    writeln!(out, "\nAggregated stats:\n{:>20} events: {total:10}", "TOTAL")?;
    for (name, count) in counts {
        writeln!(
            out,
            "{name:>20} events: {count:10}  ({:4.1}%)",
            100.0 * count as f64 / total as f64
        )?;
    }
    for (_, event, tally) in ledger::sampled_events(header, &summary.ledger) {
        let lines = [
            ("SAMPLE", tally.kept),
            ("LOST_SAMPLES", tally.lost),
            ("LOST_SAMPLES (BPF)", tally.filtered),
            ("SAMPLED_OUT", tally.sampled_out),
            ("UNDECIDED", sum(tally.undecided())),
        ];
        if lines.iter().any(|&(_, count)| count > 0) {
            writeln!(out, "{} stats:", printable(event.name.as_bytes()))?;
        }
        for (name, count) in lines.into_iter().filter(|&(_, count)| count > 0) {
            writeln!(out, "{name:>20} events: {count:10}")?;
        }
        for line in waits::histogram(&tally.lengths, waits::THREE_PER_DECADE, "waits") {
            writeln!(out, "{line}")?;
        }
    }
    calls::full_report(header, &summary.ledger).iter().try_for_each(|line| writeln!(out, "{line}"))
}

pub fn json(header: &Header, summary: &Summary) -> Value {
    let events = ledger::sampled_events(header, &summary.ledger);
    let records: Map<_, _> = record_counts(summary)
        .into_iter()
        .map(|(name, count)| (name.into(), count.into()))
        .collect();
    let mut document = json!({
        "events": events.map(|(_, event, tally)| ledger::event_json(event, &tally)).collect::<Vec<_>>(),
        "side_band_lost": summary.ledger.side_band_lost,
        "finished": summary.damage.is_none() && (summary.ledger.finished || summary.ledger.version.is_none()),
        "records": records,
        "skipped_features": header.features.skipped,
        "warnings": ([summary.warnings(), ledger::warnings(header, &summary.ledger)].concat()),
    });
    let changes = &summary.ledger.filter_changes.latest;
    if !changes.is_empty() {
        let filter = |text: &String| (!text.is_empty()).then(|| text.clone());
        document["filter_changes"] = changes
            .iter()
            .map(|it| json!({ "time": it.time, "filter": filter(&it.text) }))
            .collect();
    }
    if let Some(heap) = super::heap::json(header, &summary.ledger) {
        document["heap"] = heap;
    }
    if let Some(found) = &summary.ledger.calls {
        document["calls"] = calls::json(header, found);
    }
    if summary.ledger.calls.is_some()
        || header.events.iter().any(|event| event.attr.event_kind().is_from_uprobe())
    {
        document["probed_late"] = summary.ledger.probed_late.into();
        document["probe_peak"] = (summary.ledger.probe_peak as f64 / 1000.0).into();
        document["over_budget"] = (summary.ledger.over_budget > 0).into();
        document["unprobed"] = summary.ledger.unprobed.into();
    }
    document
}
