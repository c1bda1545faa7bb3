//! Dates and times of day, in the time zone of whoever reads a recording.

use std::sync::LazyLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

pub static LOCAL: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

/// Takes nanoseconds since 1970.
pub fn local(wall_ns: u64) -> Zoned {
    Timestamp::from_nanosecond(wall_ns.into()).unwrap_or_default().to_zoned(LOCAL.clone())
}

/// With so many digits of the second's fraction.
pub fn date_and_time(wall_ns: u64, digits: usize) -> String {
    format!("{:.digits$}", local(wall_ns).datetime()).replace('T', " ")
}

/// The same with its zone.
pub fn in_full(wall_ns: u64, digits: usize) -> String {
    format!("{} {}", date_and_time(wall_ns, digits), local(wall_ns).strftime("%Z"))
}
