//! Formats the ledger figures that only waits have: their total times, and the histogram of their
//! lengths. Call lengths use the same histogram.

use recorder_common::lengths::{BUCKETS, start_ns};
use serde_json::{Value, json};

use crate::format::ledger::{Tally, sum};
use crate::text::{counted, seconds, short_time};

const BAR_WIDTH: f64 = 20.0;

/// Histogram rows that start at 1, 10, 100 and so on.
pub const ONE_PER_DECADE: &[u64] = &[1];
/// Histogram rows that start at 1, 2, 5, 10 and so on: three for each power of ten.
pub const THREE_PER_DECADE: &[u64] = &[1, 2, 5];

/// The total time of the kept, filtered, lost and overwritten waits.
pub fn times(tally: &Tally) -> String {
    let [kept, filtered, lost, overwritten] =
        [tally.kept_period, tally.filtered_period, tally.lost_period, tally.overwritten_period]
            .map(seconds);
    let overwritten = (tally.overwritten > 0).then(|| format!(", {overwritten} overwritten"));
    format!("{kept} kept, {filtered} filtered, {lost} lost{}", overwritten.unwrap_or_default())
}

/// `None` unless some waits were sampled out.
pub fn sampled_out(tally: &Tally) -> Option<String> {
    (tally.sampled_out > 0).then(|| {
        format!(
            "{} of {} sampled out, and the kept ones are weighted to stand for them",
            counted(tally.sampled_out, "short wait", "short waits"),
            seconds(tally.sampled_out_period)
        )
    })
}

/// A title and the rows from the first non-empty one to the last. Empty if all rows are.
///
/// `lengths` has a count and a total time for each bucket. `digits` are the leading digits of the
/// lengths at which a row starts. `noun` is the noun for the title, "waits" or "calls".
pub fn histogram(lengths: &[[u64; 2]], digits: &[u64], noun: &str) -> Vec<String> {
    let is_bound =
        |ns: u64| ns == 0 || digits.iter().any(|digit| digit * 10u64.pow(ns.ilog10()) == ns);
    let mut rows = Vec::<(u64, [u64; 2])>::new();
    for (bucket, figures) in lengths.iter().enumerate() {
        if is_bound(start_ns(bucket)) {
            rows.push((start_ns(bucket), [0; 2]));
        }
        if let Some((_, totals)) = rows.last_mut() {
            *totals = [0, 1].map(|figure| totals[figure].saturating_add(figures[figure]));
        }
    }
    let is_filled = |(_, [count, _]): &(u64, [u64; 2])| *count > 0;
    let (Some(first), Some(last)) =
        (rows.iter().position(is_filled), rows.iter().rposition(is_filled))
    else {
        return Vec::new();
    };
    let whole = sum(rows.iter().map(|row| row.1[1])).max(1) as f64;
    let line = |&(start, [count, ns]): &(u64, [u64; 2])| {
        let bar = "#".repeat((BAR_WIDTH * ns as f64 / whole).round() as usize);
        format!("  {:>8} {count:>11} {:>12}  {bar}", short_time(start), seconds(ns))
            .trim_end()
            .to_owned()
    };
    let title = format!("  {:>8} {:>11} {:>12}", "from", format!("all {noun}"), "their time");
    [title].into_iter().chain(rows[first..=last].iter().map(line)).collect()
}

pub fn lengths_json(lengths: &[[u64; 2]], noun: &str) -> Value {
    let filled = lengths.iter().enumerate().filter(|(_, [count, _])| *count > 0);
    let entry = |(bucket, [count, ns]): (usize, &[u64; 2])| {
        let end = (bucket + 1 < BUCKETS).then(|| start_ns(bucket + 1));
        json!({ "from": start_ns(bucket), "below": end, noun: count, "period": ns })
    };
    filled.map(entry).collect()
}

#[cfg(test)]
mod tests {
    use recorder_common::lengths::bucket_of;

    use super::*;

    #[test]
    fn rows_add_up_the_buckets_from_their_bound_to_the_next() {
        let mut tally = Tally::default();
        for ns in [999_999, 1_000_000, 4_000_000, 5_000_000, 9_000_000] {
            tally.add_lengths(bucket_of(ns), [1, ns]);
        }
        let rows = |digits| {
            let lines = histogram(&tally.lengths, digits, "waits");
            Vec::from_iter(
                lines[1..]
                    .iter()
                    .map(|line| Vec::from_iter(line.split_whitespace().take(3)).join(" ")),
            )
        };
        assert_eq!(rows(ONE_PER_DECADE), ["100us 1 0.001", "1ms 4 0.019"]);
        assert_eq!(
            rows(THREE_PER_DECADE),
            ["500us 1 0.001", "1ms 1 0.001", "2ms 1 0.004", "5ms 2 0.014"]
        );
    }
}
