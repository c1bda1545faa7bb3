//! Dates and times of day, in the time zone of whoever reads a recording.

use std::sync::LazyLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

pub static LOCAL: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

/// Converts nanoseconds since 1970 to local time.
pub fn local(wall_ns: u64) -> Zoned {
    Timestamp::from_nanosecond(wall_ns.into()).unwrap_or_default().to_zoned(LOCAL.clone())
}

/// The local date and time, with `digits` decimal places for the seconds.
pub fn date_and_time(wall_ns: u64, digits: usize) -> String {
    format!("{:.digits$}", local(wall_ns).datetime()).replace('T', " ")
}

/// As [`date_and_time`], followed by the time zone's abbreviation.
pub fn date_time_and_zone(wall_ns: u64, digits: usize) -> String {
    format!("{} {}", date_and_time(wall_ns, digits), local(wall_ns).strftime("%Z"))
}
