//! The times of a recording, as text.

use crate::calendar;
use crate::format::Header;

/// As `script` prints it, and `--time` takes it.
pub fn recorded(time: u64) -> String {
    format!("{}.{:06}", time / 1_000_000_000, time % 1_000_000_000 / 1000)
}

/// From one time to another, in each way that the recording allows.
pub fn span(header: &Header, (first, last): (u64, u64)) -> String {
    let wall = |time| header.features.wall_clock(time);
    let dates = wall(first).zip(wall(last)).map(|(first, last)| {
        format!(", or {} to {}", calendar::date_and_time(first, 3), calendar::in_full(last, 3))
    });
    let length = (last - first) as f64 / 1e9;
    format!(
        "{} to {}, or +0 to +{length:.3}{}",
        recorded(first),
        recorded(last),
        dates.unwrap_or_default()
    )
}
