//! Statistics on the calls that `--calls` followed, as text and as JSON.

use std::cmp::Reverse;
use std::sync::Arc;

use recorder_common::lengths::{BUCKETS, start_ns};
use serde_json::{Value, json};

use super::labels::{list_json, list_text, value_json};
use super::{times, waits};
use crate::calendar;
use crate::format::Header;
use crate::format::calls::{Call, CallFigures, CallRules, Calls, Ending, Subject};
use crate::format::labels::{self, Entry};
use crate::format::ledger::{Ledger, sum};
use crate::text::{counted, printable, short_time};

/// How many of the slowest calls the text lists.
const MAX_LISTED_CALLS: usize = 10;
/// How many values of each label it lists.
const MAX_LISTED_VALUES: usize = 20;
/// The percentiles that are shown, in thousandths, with their labels.
const PERCENTILES: [(u64, &str); 5] =
    [(500, "p50"), (900, "p90"), (990, "p99"), (999, "p99.9"), (1000, "max")];

/// For each `Ending`, its JSON key and its meaning.
const ENDINGS: [(&str, &str); Ending::ALL.len()] = [
    ("returned", "returned"),
    ("thrown", "ended by an exception"),
    ("unseen", "ended unseen"),
    ("thread_exited", "ended with their thread"),
    ("open", "still open at the end"),
];

pub fn ending_key(ending: Ending) -> &'static str {
    ENDINGS[ending as usize].0
}

/// An upper bound on a percentile of the call lengths: the end of the bucket that contains it.
/// `None` if there are no calls, or if it lies in the last bucket, which has no end.
fn percentile(lengths: &[[u64; 2]], thousandths: u64) -> Option<u64> {
    let all = sum(lengths.iter().map(|[count, _]| *count));
    let wanted = (u128::from(all) * u128::from(thousandths)).div_ceil(1000).max(1);
    let mut passed = 0u128;
    let bucket = lengths.iter().position(|[count, _]| {
        passed += u128::from(*count);
        passed >= wanted
    })?;
    (bucket + 1 < BUCKETS).then(|| start_ns(bucket + 1))
}

fn per_second(figures: &CallFigures) -> f64 {
    figures.calls() as f64 * 1e9 / figures.watched_ns.max(1) as f64
}

/// Describes the calls that the samples were restricted to. `None` if the samples outside of calls
/// were kept too.
pub fn call_restriction(ledger: &Ledger) -> Option<String> {
    let calls = ledger.calls.as_ref().filter(|calls| calls.rules.is_filter)?;
    let (one, many) = if calls.rules.is_innermost {
        ("innermost call", "innermost calls")
    } else {
        ("call", "calls")
    };
    let all = counted(calls.figures().calls(), one, many);
    let names = calls.names();
    Some(match calls.rules.threshold_ns {
        0 => format!("inside {all} of {names}"),
        threshold => format!(
            "inside the {} of {all} of {names} that took {} or more",
            calls.slow(),
            short_time(threshold)
        ),
    })
}

/// Lines that say how many calls there were, how long they took and what the probes cost.
pub fn summary(ledger: &Ledger) -> Vec<String> {
    let Some(calls) = &ledger.calls else { return Vec::new() };
    calls.subjects.iter().flat_map(|subject| summary_of(subject, calls.rules, ledger)).collect()
}

/// Says how many calls were left out for being nested. If nearly all were, as under a loop that
/// never returns, it suggests `--innermost`.
fn nesting(figures: &CallFigures, rules: CallRules) -> String {
    const MIN_NESTED_PER_CALL: u64 = 10;
    let count = counted(figures.nested, "more call", "more calls");
    if figures.nested == 0 {
        String::new()
    } else if rules.is_innermost {
        format!("{count} had another inside, and did not count")
    } else if figures.nested / figures.calls().max(1) < MIN_NESTED_PER_CALL {
        format!("{count} began inside those, and did not count")
    } else {
        format!("{count} began inside those, and did not count; --innermost times them instead")
    }
}

fn summary_of(
    Subject { name, figures, slow, .. }: &Subject,
    rules: CallRules,
    ledger: &Ledger,
) -> Vec<String> {
    let subject = printable(name.as_bytes());
    let has_missed =
        ledger.probed_late | ledger.unprobed | figures.untracked | figures.resumed != 0;
    let rate = per_second(figures);
    let mut counts = format!(
        "{}{}, {rate:.digits$} a second",
        if has_missed { "at least " } else { "" },
        counted(figures.calls(), "call", "calls"),
        digits = if rate < 1.0 && rate > 0.0 { 2 } else { 0 }
    );
    if rules.threshold_ns > 0 {
        counts += &format!("; {slow} took {} or more", short_time(rules.threshold_ns));
    }
    let bounds = PERCENTILES.iter().filter_map(|&(thousandths, name)| {
        Some(format!("{name} < {}", short_time(percentile(&figures.lengths, thousandths)?)))
    });
    let mut bounds = Vec::from_iter(bounds).join(", ");
    let timed = sum(figures.lengths.iter().map(|[count, _]| *count));
    if (1..figures.calls()).contains(&timed) {
        bounds = format!("of the {timed} seen from start to end, {bounds}");
    }
    let unusual = ENDINGS.iter().zip(figures.endings).skip(1).filter(|(_, count)| *count > 0);
    let unusual = unusual.map(|((_, meaning), count)| format!("{count} {meaning}"));
    let already_running = (figures.already_running > 0)
        .then(|| format!("{} already running when first seen", figures.already_running));
    let cost = figures.cost_ns.checked_div(figures.hits).filter(|&each| each > 0).map(|each| {
        let hits = counted(figures.hits, "probe hit", "probe hits");
        let each = short_time(each);
        let percent = 100.0 * figures.cost();
        format!("{hits} of about {each} cost {percent:.1}% of a CPU")
    });
    let lines = [
        counts,
        bounds,
        Vec::from_iter(already_running.into_iter().chain(unusual)).join(", "),
        nesting(figures, rules),
        cost.unwrap_or_default(),
    ];
    lines
        .into_iter()
        .filter(|line| !line.is_empty())
        .map(|line| format!("{subject}: {line}"))
        .collect()
}

/// A table of the [`MAX_LISTED_CALLS`] slowest calls.
fn slowest(header: &Header, all: &Calls) -> Vec<String> {
    let calls = all.ranked_with_labels();
    if calls.is_empty() {
        return Vec::new();
    }
    let row = |(rank, (call, labels)): (usize, &(Call, Arc<[u8]>))| {
        let date =
            header.features.wall_clock(call.start).map(|wall| calendar::date_and_time(wall, 3));
        let ending = if call.ending == Ending::Returned { "" } else { ending_key(call.ending) };
        let length =
            if call.is_lower_bound() { ">= " } else { "" }.to_owned() + &short_time(call.length);
        let subject = match &all.subjects[..] {
            [_] => String::new(),
            subjects => format!("{}  ", printable(subjects[call.subject as usize].name.as_bytes())),
        };
        let start = times::timestamp(call.start);
        let row = format!(
            "  {rank:>8} {length:>11} {:>12}  {start}  {}  {subject}{ending}",
            call.tid.0,
            date.unwrap_or_default()
        );
        format!("{}  {}", row.trim_end(), list_text(&header.labels, labels)).trim_end().to_owned()
    };
    let title = format!("  {:>8} {:>11} {:>12}  start", "--call", "length", "thread");
    let rows = (1..).zip(&calls).take(MAX_LISTED_CALLS).map(row);
    [title].into_iter().chain(rows).collect()
}

/// The calls of a subject that had one value of a label.
struct ValueRow<'a> {
    value: labels::Value<'a>,
    calls: u64,
    total_ns: u64,
    lengths: &'a [[u64; 2]],
}

/// Each label's name with the rows of its values, of which those with the most time come first.
fn values_of<'a>(
    header: &'a Header,
    subject: &'a Subject,
) -> impl Iterator<Item = (&'a str, Vec<ValueRow<'a>>)> {
    (0..).zip(&header.labels).filter(|(_, it)| !it.is_go()).map(|(label, declared)| {
        let rows = subject.values.iter().filter_map(|(entry, lengths)| {
            let value = Entry::all(entry).find(|it| it.header.label == label)?.value();
            let [calls, total_ns] = [0, 1].map(|figure| sum(lengths.iter().map(|it| it[figure])));
            Some(ValueRow { value, calls, total_ns, lengths })
        });
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| Reverse(row.total_ns));
        (declared.name.as_str(), rows)
    })
}

/// For each label that a call had, a table of the [`MAX_LISTED_VALUES`] values with the most time.
fn value_tables(header: &Header, subject: &Subject) -> Vec<String> {
    let line = |figures: Vec<String>, name: &str| {
        format!("  {}  {name}", String::from_iter(figures.iter().map(|it| format!("{it:>10}"))))
    };
    let mut lines = Vec::new();
    for (name, rows) in values_of(header, subject) {
        if rows.iter().all(|row| row.value == labels::Value::None) {
            continue;
        }
        let titles = ["calls", "total"]
            .map(String::from)
            .into_iter()
            .chain(PERCENTILES.map(|it| format!("{} <", it.1)));
        lines.push(line(titles.collect(), &printable(name.as_bytes())));
        for row in rows.iter().take(MAX_LISTED_VALUES) {
            let bounds =
                PERCENTILES.map(|it| percentile(row.lengths, it.0).map_or("-".into(), short_time));
            let figures =
                [row.calls.to_string(), short_time(row.total_ns)].into_iter().chain(bounds);
            lines.push(line(figures.collect(), &row.value.shown()));
        }
        if rows.len() > MAX_LISTED_VALUES {
            lines
                .push(format!("  and {} more, which --json lists", rows.len() - MAX_LISTED_VALUES));
        }
        if rows.iter().any(|row| row.value == labels::Value::Other) {
            lines.push(
                "  [other] is the values that came after too many distinct ones; shape() makes fewer"
                    .into(),
            );
        }
    }
    lines
}

fn percentiles_json(lengths: &[[u64; 2]]) -> Value {
    PERCENTILES
        .iter()
        .map(|&(thousandths, name)| (name, percentile(lengths, thousandths)))
        .collect()
}

fn values_json(header: &Header, subject: &Subject) -> Value {
    let row = |it: &ValueRow| {
        let below = percentiles_json(it.lengths);
        json!({ "value": value_json(it.value), "count": it.calls, "total": it.total_ns, "below": below })
    };
    values_of(header, subject)
        .map(|(name, rows)| (name, Vec::from_iter(rows.iter().map(row))))
        .collect()
}

/// Each subject's summary, histogram of lengths and labels, and then the table of the slowest calls.
pub fn full_report(header: &Header, ledger: &Ledger) -> Vec<String> {
    let Some(calls) = &ledger.calls else { return Vec::new() };
    let subjects = calls.subjects.iter().flat_map(|subject| {
        let histogram =
            waits::histogram(&subject.figures.lengths, waits::THREE_PER_DECADE, "calls");
        [summary_of(subject, calls.rules, ledger), histogram, value_tables(header, subject)]
            .concat()
    });
    subjects.chain(slowest(header, calls)).collect()
}

fn subject_json(Subject { name, figures, slow, .. }: &Subject) -> Value {
    json!({
        "subject": name,
        "count": figures.calls(),
        "per_second": per_second(figures),
        "endings": ENDINGS.iter().zip(figures.endings).map(|(ending, count)| (ending.0, count)).collect::<Value>(),
        "already_running": figures.already_running,
        "nested": figures.nested,
        "resumed": figures.resumed,
        "lengths": waits::lengths_json(&figures.lengths, "calls"),
        "below": percentiles_json(&figures.lengths),
        "hits": figures.hits,
        "cost": (figures.cost_ns > 0).then_some(figures.cost_ns),
        "untracked": figures.untracked,
        "unreported": figures.lost_reports,
        "slow": slow,
    })
}

/// The figures of all subjects together, with those of each under `subjects`.
pub fn json(header: &Header, calls: &Calls) -> Value {
    let with_labels = |mut object: Value, labels: Value| {
        if !header.labels.is_empty() {
            object["labels"] = labels;
        }
        object
    };
    let call = |(call, labels): (Call, Arc<[u8]>)| {
        let object = json!({
            "pid": call.pid.0,
            "tid": call.tid.0,
            "start": call.start,
            "length": call.length,
            "ending": ending_key(call.ending),
            "at_least": call.is_lower_bound(),
            "subject": calls.subjects[call.subject as usize].name,
        });
        with_labels(object, list_json(&header.labels, &labels))
    };
    let CallRules { threshold_ns, is_filter, is_innermost } = calls.rules;
    let all = Subject {
        name: calls.names(),
        figures: calls.figures(),
        slow: calls.slow(),
        ..Subject::default()
    };
    let mut document = subject_json(&all);
    document["threshold"] = (threshold_ns > 0).then_some(threshold_ns).into();
    document["filters"] = is_filter.into();
    document["innermost"] = is_innermost.into();
    let subject = |it| with_labels(subject_json(it), values_json(header, it));
    document["subjects"] = calls.subjects.iter().map(subject).collect();
    document["slowest"] = calls.ranked_with_labels().into_iter().map(call).collect();
    document
}

#[cfg(test)]
mod tests {
    use recorder_common::lengths::bucket_of;

    use super::*;

    #[test]
    fn a_percentile_is_the_end_of_the_bucket_that_contains_it() {
        let mut figures = CallFigures { lengths: vec![[0; 2]; BUCKETS], ..CallFigures::default() };
        assert_eq!(percentile(&figures.lengths, 500), None);
        for (ns, count) in [(1_100, 990), (21_000_000, 9), (900_000_000, 1)] {
            figures.lengths[bucket_of(ns)][0] = count;
        }
        let bounds = PERCENTILES
            .map(|(thousandths, _)| short_time(percentile(&figures.lengths, thousandths).unwrap()));
        assert_eq!(bounds, ["1.25us", "1.25us", "1.25us", "25ms", "1s"]);
    }
}
