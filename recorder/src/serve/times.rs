//! The parameters `from` and `to`: dates to the millisecond, which stand for times of the window's clock.

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::host::clock::Clock;

const MILLISECOND: u64 = 1_000_000;

/// The wall clock minus the monotonic one. It is rounded, so that it is the same at each request, and
/// a date always selects the same samples.
fn offset_ns() -> i128 {
    let offset = i128::from(Clock::REALTIME.now_ns()) - i128::from(Clock::MONOTONIC.now_ns());
    offset - offset % i128::from(MILLISECOND)
}

/// The latest time up to `time` that a date can stand for.
pub fn rounded(time: u64) -> u64 {
    time - time % MILLISECOND
}

pub fn date_of(time: u64) -> String {
    format!("{:.3}", Timestamp::from_nanosecond(i128::from(time) + offset_ns()).unwrap_or_default())
}

pub fn parse(key: &str, date: &str) -> Result<u64> {
    // In a query, the `+` of an offset that was not escaped has become a space.
    let with_plus = date.rsplit_once(' ').map(|(time, offset)| format!("{time}+{offset}"));
    let parsed =
        [Some(date), with_plus.as_deref()].into_iter().find_map(|it| it?.parse::<Timestamp>().ok());
    let moment = parsed.with_context(|| {
        format!("give `{key}` a date with its zone, such as 2026-01-31T14:03:07Z")
    })?;
    Ok(rounded((moment.as_nanosecond() - offset_ns()).clamp(0, u64::MAX.into()) as u64))
}
