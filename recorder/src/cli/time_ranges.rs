//! Parses `--time`: time ranges in perf's syntax, or with timestamps as logs write them.

use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::values;
use crate::calendar;
use crate::format::features::Features;
use crate::quantity;

const SECOND: u64 = 1_000_000_000;
/// 100%, in billionths of a percent.
const WHOLE: u64 = 100 * SECOND;
/// A time of day without a date means its first occurrence from this long before the first sample
/// (or, for a stop, before the start of its range).
const LOOKBACK: SignedDuration = SignedDuration::from_hours(6);

const USAGE: &str = "give START,STOP: in seconds as 120.5,121, from the first sample as +2,+2.5s, as \
    times such as 14:03:07.2 or 2026-01-31T14:03:07Z, or as percentages such as 10%-20% or 10%/2";

#[derive(Clone, Debug, PartialEq)]
enum TimePoint {
    /// Nanoseconds by the recording's clock.
    Recorded(u64),
    /// Nanoseconds after the first sample.
    AfterFirst(u64),
    /// A fraction of the recording's length, where [`WHOLE`] is all of it.
    Share(u64),
    /// A wall-clock time. Without a UTC offset, it is in the local time zone.
    Civil(Option<Date>, Time, Option<Offset>),
}

/// The value of `--time`: the start and stop of each range. `None` is an open end.
#[derive(Clone, Debug)]
pub struct TimeChoice(Vec<[Option<TimePoint>; 2]>);

fn share(text: &str) -> Option<u64> {
    quantity::scaled(text.strip_suffix('%')?, SECOND).ok().filter(|&share| share <= WHOLE)
}

/// Parses `10%-20%`, or `10%/2` for the second slice of 10%, or `10%` for the first.
fn slice(text: &str) -> Option<[Option<TimePoint>; 2]> {
    let (from, to) = match (text.split_once('-'), text.split_once('/')) {
        (Some((from, to)), _) => (share(from)?, share(to)?),
        (_, Some((size, nth))) => {
            let (size, nth) = (share(size)?, nth.parse::<u64>().ok()?);
            (size.checked_mul(nth.checked_sub(1)?)?, size.checked_mul(nth)?)
        }
        _ => (0, share(text)?),
    };
    (from <= to && to <= WHOLE).then_some([from, to].map(|share| Some(TimePoint::Share(share))))
}

/// Parses a UTC offset: `Z`, `UTC`, `+01`, `+0100` or `+01:00`.
fn offset(text: &str) -> Option<Offset> {
    if ["Z", "UTC", "GMT"].contains(&text.to_uppercase().as_str()) {
        return Some(Offset::UTC);
    }
    let moment: Timestamp = format!("1970-01-01T00:00{text}").parse().ok()?;
    Offset::from_seconds((-moment.as_second()).try_into().ok()?).ok()
}

fn civil(text: &str) -> Option<TimePoint> {
    let (date, rest) = match text.split_once(['T', 't']).filter(|parts| !parts.0.contains(':')) {
        Some((date, rest)) => (Some(date.replace('/', "-").parse().ok()?), rest),
        None if !text.contains(':') => {
            return Some(TimePoint::Civil(Some(text.parse().ok()?), Time::MIN, None));
        }
        None => (None, text),
    };
    let end =
        rest.find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.').unwrap_or(rest.len());
    let (time, zone) = rest.split_at(end);
    let padding = if time.find(':') == Some(1) { "0" } else { "" };
    let zone = if zone.is_empty() { None } else { Some(offset(zone)?) };
    Some(TimePoint::Civil(date, format!("{padding}{time}").parse().ok()?, zone))
}

fn time_point(text: &str) -> Option<TimePoint> {
    match text.strip_prefix('+') {
        Some("0" | "0s" | "0ms") => Some(TimePoint::AfterFirst(0)),
        Some(time) => Some(TimePoint::AfterFirst(values::duration(time).ok()?.as_nanos() as u64)),
        None if text.contains([':', '-']) => civil(text),
        None => quantity::scaled(text, SECOND).ok().map(TimePoint::Recorded),
    }
}

/// Splits the text into ranges. Spaces separate ranges, except for the spaces that logs write
/// between a date and its time, and between a time and its zone.
fn join_words(text: &str) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for word in text.replace(", ", ",").split_whitespace() {
        let before = words.last().and_then(|last| last.rsplit(',').next()).unwrap_or_default();
        let start = word.split(',').next().unwrap_or_default();
        let is_timed = before.contains(':');
        let is_date = !is_timed && before.matches(['-', '/']).count() == 2;
        let follows_time = words.last().is_some_and(|last| last.contains(':'));
        let is_zone = follows_time && offset(start).is_some() && (is_timed || before.len() == 3);
        match words.last_mut() {
            Some(last) if is_date && start.contains(':') => *last += &format!("T{word}"),
            Some(last) if is_zone => *last += word,
            _ => words.push(word.into()),
        }
    }
    words
}

fn range(text: &str) -> Option<[Option<TimePoint>; 2]> {
    let mut parts = Vec::<String>::new();
    for part in text.split(',') {
        // Some logs have a comma before the milliseconds.
        let is_fraction = part.bytes().take_while(u8::is_ascii_digit).count() == 3;
        match parts.last_mut() {
            Some(last) if is_fraction && last.matches(':').count() == 2 && !last.contains('.') => {
                *last += &format!(".{part}");
            }
            _ => parts.push(part.into()),
        }
    }
    let read = |index: usize| match parts.get(index).filter(|part| !part.is_empty()) {
        Some(part) => time_point(part).map(Some),
        None => Some(None),
    };
    let range = [read(0)?, read(1)?];
    let is_backwards = matches!(
        range,
        [Some(TimePoint::Recorded(from)), Some(TimePoint::Recorded(to))] if from > to
    );
    (parts.len() <= 2 && !is_backwards).then_some(range)
}

impl FromStr for TimeChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ranges: Option<Vec<_>> = if text.contains('%') {
            text.split([',', ' ']).filter(|part| !part.is_empty()).map(slice).collect()
        } else {
            join_words(text).iter().map(|word| range(word)).collect()
        };
        ranges.filter(|ranges| !ranges.is_empty()).map(Self).ok_or(USAGE)
    }
}

/// What is needed from a recording to resolve relative and wall-clock times.
pub struct RecordingTimes<'a> {
    pub features: &'a Features,
    /// The times of the first and the last sample.
    pub span: (u64, u64),
}

impl RecordingTimes<'_> {
    /// Converts a wall-clock time to the recording's clock. For the stop of a range, `earlier` is
    /// the range's start, which decides the day if there is no `date`.
    fn civil(
        &self,
        date: Option<Date>,
        time: Time,
        zone: TimeZone,
        earlier: Option<u64>,
    ) -> Result<u64> {
        let (start, wall_start) = self.features.clock_reference().context(
            "the recording does not tie its clock to the time of day; give --time seconds or offsets, \
             or record it with `perf record -k monotonic`",
        )?;
        let shift = i128::from(wall_start) - i128::from(start);
        let floor = Timestamp::from_nanosecond(i128::from(earlier.unwrap_or(self.span.0)) + shift)?;
        let floor = if earlier.is_some() { floor } else { floor.checked_sub(LOOKBACK)? };
        let on = |date: Date| zone.to_timestamp(date.to_datetime(time));
        let today = zone.to_datetime(floor).date();
        // A stop that is a little before its start is a mistake, and does not mean the next day.
        let tolerance = if earlier.is_some() { LOOKBACK } else { SignedDuration::ZERO };
        let moment = match date {
            Some(date) => on(date)?,
            None if on(today)? >= floor.checked_sub(tolerance)? => on(today)?,
            None => on(today.tomorrow()?)?,
        };
        Ok((moment.as_nanosecond() - shift).clamp(0, u64::MAX.into()) as u64)
    }

    fn time_of(&self, moment: &TimePoint, earlier: Option<u64>) -> Result<u64> {
        let (first, last) = self.span;
        Ok(match *moment {
            TimePoint::Recorded(time) => time,
            TimePoint::AfterFirst(offset) => first.saturating_add(offset),
            TimePoint::Share(share) => {
                first + (u128::from(last - first) * u128::from(share) / u128::from(WHOLE)) as u64
            }
            TimePoint::Civil(date, time, offset) => self.civil(
                date,
                time,
                offset.map_or_else(|| calendar::LOCAL.clone(), TimeZone::fixed),
                earlier,
            )?,
        })
    }
}

impl TimeChoice {
    /// Whether all times are by the recording's clock, so that no [`RecordingTimes`] has to be
    /// read.
    pub fn is_absolute(&self) -> bool {
        self.0.iter().flatten().flatten().all(|moment| matches!(moment, TimePoint::Recorded(_)))
    }

    pub fn ranges(&self, recording_times: &RecordingTimes) -> Result<Vec<RangeInclusive<u64>>> {
        let range = |[start, stop]: &[Option<TimePoint>; 2]| {
            let from =
                start.as_ref().map(|start| recording_times.time_of(start, None)).transpose()?;
            let mut to =
                stop.as_ref().map_or(Ok(u64::MAX), |stop| recording_times.time_of(stop, from))?;
            ensure!(from.unwrap_or(0) <= to, "--time stops before it starts; give START,STOP");
            // A percentage below 100% is an exclusive stop, so adjacent slices share no sample.
            to -= u64::from(matches!(stop, Some(TimePoint::Share(..WHOLE))) && to > 0);
            Ok(from.unwrap_or(0)..=to)
        };
        self.0.iter().map(range).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::features::Feature;

    const MILLISECOND: u64 = 1_000_000;

    /// Resolves `text` to milliseconds, in a recording from 100 s to 200 s that begins at 23:59:30
    /// UTC.
    fn ranges(text: &str) -> Option<Vec<(u64, u64)>> {
        let wall = "2026-01-31T23:59:30Z".parse::<Timestamp>().unwrap().as_nanosecond() as u64;
        let reference = [1, wall, 100 * SECOND].map(u64::to_le_bytes).concat();
        let features =
            Features { opaque: [(Feature::CLOCK_DATA, reference)].into(), ..Features::default() };
        let recording_times =
            RecordingTimes { features: &features, span: (100 * SECOND, 200 * SECOND) };
        let ranges = text.parse::<TimeChoice>().ok()?.ranges(&recording_times).ok()?;
        let rounded = |time: &u64| time.div_ceil(MILLISECOND).min(999_999);
        Some(ranges.iter().map(|range| (rounded(range.start()), rounded(range.end()))).collect())
    }

    #[test]
    fn every_way_to_write_a_range_gives_the_same() {
        let spellings = [
            "120,140",
            "120.0, 140",
            "+20,+40s",
            "+20000ms,140",
            "20%-40%",
            "20%/2",
            "23:59:50Z,00:00:10Z",
            "23:59:50.000z,0:00:10UTC",
            "2026-01-31T23:59:50Z,2026-02-01T01:00:10+01:00",
            "2026-01-31 23:59:50.000 UTC, 2026-02-01 00:00:10 UTC",
            "2026/01/31 18:59:50 -0500,19:00:10-05",
            "2026-01-31 23:59:50,000 +00:00,2026-02-01 00:00:10,000Z",
        ];
        for text in spellings {
            assert_eq!(ranges(text), Some(vec![(120_000, 140_000)]), "{text}");
        }
    }

    #[test]
    fn ends_may_be_open_and_ranges_several() {
        assert_eq!(ranges(",+0 150"), Some(vec![(0, 100_000), (150_000, 999_999)]));
        assert_eq!(ranges("10%,90%-100%"), Some(vec![(100_000, 110_000), (190_000, 200_000)]));
        assert_eq!(ranges("23:59:00Z,"), Some(vec![(70_000, 999_999)]));
    }

    #[test]
    fn nonsense_is_refused() {
        let texts = [
            "",
            "2,1",
            "+2,+1",
            "1,2,3",
            "10%/11",
            "10%/0",
            "101%",
            "30%-20%",
            "25:00",
            "12:00 CET",
            "-5",
            "23:59:50Z,23:59:40Z",
        ];
        for text in texts {
            assert_eq!(ranges(text), None, "{text}");
        }
    }
}
