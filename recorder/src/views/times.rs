//! Formats the timestamps of a recording.

use crate::calendar;
use crate::format::Header;

/// A timestamp in seconds, in the form that `script` prints and `--time` accepts.
pub fn timestamp(time: u64) -> String {
    format!("{}.{:06}", time / 1_000_000_000, time % 1_000_000_000 / 1000)
}

/// A time range as timestamps, as offsets from its start, and as dates if the recording has a
/// wall-clock reference.
pub fn span(header: &Header, (first, last): (u64, u64)) -> String {
    let wall = |time| header.features.wall_clock(time);
    let dates = wall(first).zip(wall(last)).map(|(first, last)| {
        format!(
            ", or {} to {}",
            calendar::date_and_time(first, 3),
            calendar::date_time_and_zone(last, 3)
        )
    });
    let length = (last - first) as f64 / 1e9;
    format!(
        "{} to {}, or +0 to +{length:.3}{}",
        timestamp(first),
        timestamp(last),
        dates.unwrap_or_default()
    )
}
