//! `--time`: ranges of a recording, as perf takes them and as logs write their times.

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
/// Percentages are counted in billionths of one.
const WHOLE: u64 = 100 * SECOND;
/// A time of day is taken to be the first such from this long before the recording on.
const EARLINESS: SignedDuration = SignedDuration::from_hours(6);

const USAGE: &str = "give START,STOP: in seconds as 120.5,121, from the first sample as +2,+2.5s, as \
    times such as 14:03:07.2 or 2026-01-31T14:03:07Z, or as percentages such as 10%-20% or 10%/2";

#[derive(Clone, Debug, PartialEq)]
enum Moment {
    /// By the recording's clock.
    Recorded(u64),
    AfterFirst(u64),
    /// Of [`WHOLE`].
    Share(u64),
    /// Without an offset, it is local.
    Civil(Option<Date>, Time, Option<Offset>),
}

/// Each range's start and stop, if it has them.
#[derive(Clone, Debug)]
pub struct TimeChoice(Vec<[Option<Moment>; 2]>);

fn share(text: &str) -> Option<u64> {
    quantity::scaled(text.strip_suffix('%')?, SECOND).ok().filter(|&share| share <= WHOLE)
}

/// `10%-20%`, or the nth such slice as `10%/2`, or the first as `10%`.
fn slice(text: &str) -> Option<[Option<Moment>; 2]> {
    let (from, to) = match (text.split_once('-'), text.split_once('/')) {
        (Some((from, to)), _) => (share(from)?, share(to)?),
        (_, Some((size, nth))) => {
            let (size, nth) = (share(size)?, nth.parse::<u64>().ok()?);
            (size.checked_mul(nth.checked_sub(1)?)?, size.checked_mul(nth)?)
        }
        _ => (0, share(text)?),
    };
    (from <= to && to <= WHOLE).then_some([from, to].map(|share| Some(Moment::Share(share))))
}

/// `Z`, `UTC`, `+01`, `+0100` or `+01:00`.
fn offset(text: &str) -> Option<Offset> {
    if ["Z", "UTC", "GMT"].contains(&text.to_uppercase().as_str()) {
        return Some(Offset::UTC);
    }
    let moment: Timestamp = format!("1970-01-01T00:00{text}").parse().ok()?;
    Offset::from_seconds((-moment.as_second()).try_into().ok()?).ok()
}

fn civil(text: &str) -> Option<Moment> {
    let (date, rest) = match text.split_once(['T', 't']).filter(|parts| !parts.0.contains(':')) {
        Some((date, rest)) => (Some(date.replace('/', "-").parse().ok()?), rest),
        None if !text.contains(':') => {
            return Some(Moment::Civil(Some(text.parse().ok()?), Time::MIN, None));
        }
        None => (None, text),
    };
    let end =
        rest.find(|c: char| !c.is_ascii_digit() && c != ':' && c != '.').unwrap_or(rest.len());
    let (time, zone) = rest.split_at(end);
    let padding = if time.find(':') == Some(1) { "0" } else { "" };
    let zone = if zone.is_empty() { None } else { Some(offset(zone)?) };
    Some(Moment::Civil(date, format!("{padding}{time}").parse().ok()?, zone))
}

fn moment(text: &str) -> Option<Moment> {
    match text.strip_prefix('+') {
        Some("0" | "0s" | "0ms") => Some(Moment::AfterFirst(0)),
        Some(time) => Some(Moment::AfterFirst(values::duration(time).ok()?.as_nanos() as u64)),
        None if text.contains([':', '-']) => civil(text),
        None => quantity::scaled(text, SECOND).ok().map(Moment::Recorded),
    }
}

/// Spaces part ranges, but logs also write them before a time of day and before its zone.
fn join_words(text: &str) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for word in text.replace(", ", ",").split_whitespace() {
        let before = words.last().and_then(|last| last.rsplit(',').next()).unwrap_or_default();
        let (start, is_timed) = (word.split(',').next().unwrap_or_default(), before.contains(':'));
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

fn range(text: &str) -> Option<[Option<Moment>; 2]> {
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
        Some(part) => moment(part).map(Some),
        None => Some(None),
    };
    let range = [read(0)?, read(1)?];
    let is_backwards =
        matches!(range, [Some(Moment::Recorded(from)), Some(Moment::Recorded(to))] if from > to);
    (parts.len() <= 2 && !is_backwards).then_some(range)
}

impl FromStr for TimeChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ranges: Option<Vec<_>> = match text.contains('%') {
            true => text.split([',', ' ']).filter(|part| !part.is_empty()).map(slice).collect(),
            false => join_words(text).iter().map(|word| range(word)).collect(),
        };
        ranges.filter(|ranges| !ranges.is_empty()).map(Self).ok_or(USAGE)
    }
}

/// What a first reading has found of a recording.
pub struct Outline<'a> {
    pub features: &'a Features,
    /// The times of its first and last sample.
    pub span: (u64, u64),
}

impl Outline<'_> {
    /// A bare time of day comes after `earlier`, if that is given.
    fn civil(
        &self,
        date: Option<Date>,
        time: Time,
        zone: TimeZone,
        earlier: Option<u64>,
    ) -> Result<u64> {
        let (start, wall_start) = self.features.clock_reference().context(
            "the recording does not tie its clock to the time of day; give --time seconds or offsets, \
             or have perf record with -k monotonic",
        )?;
        let shift = i128::from(wall_start) - i128::from(start);
        let floor = Timestamp::from_nanosecond(i128::from(earlier.unwrap_or(self.span.0)) + shift)?;
        let floor = if earlier.is_some() { floor } else { floor.checked_sub(EARLINESS)? };
        let on = |date: Date| zone.to_timestamp(date.to_datetime(time));
        let today = zone.to_datetime(floor).date();
        let moment = match date {
            Some(date) => on(date)?,
            // A stop that is a little before its start is a slip, and no day later.
            None if on(today)?
                >= floor.checked_sub(if earlier.is_some() {
                    EARLINESS
                } else {
                    SignedDuration::ZERO
                })? =>
            {
                on(today)?
            }
            None => on(today.tomorrow()?)?,
        };
        Ok((moment.as_nanosecond() - shift).clamp(0, u64::MAX.into()) as u64)
    }

    fn time_of(&self, moment: &Moment, earlier: Option<u64>) -> Result<u64> {
        let (first, last) = self.span;
        Ok(match *moment {
            Moment::Recorded(time) => time,
            Moment::AfterFirst(offset) => first.saturating_add(offset),
            Moment::Share(share) => {
                first + (u128::from(last - first) * u128::from(share) / u128::from(WHOLE)) as u64
            }
            Moment::Civil(date, time, offset) => self.civil(
                date,
                time,
                offset.map_or_else(|| calendar::LOCAL.clone(), TimeZone::fixed),
                earlier,
            )?,
        })
    }
}

impl TimeChoice {
    /// Whether it means the same in any recording.
    pub fn is_absolute(&self) -> bool {
        self.0.iter().flatten().flatten().all(|moment| matches!(moment, Moment::Recorded(_)))
    }

    pub fn ranges(&self, outline: &Outline) -> Result<Vec<RangeInclusive<u64>>> {
        let range = |[start, stop]: &[Option<Moment>; 2]| {
            let from = start.as_ref().map(|start| outline.time_of(start, None)).transpose()?;
            let mut to = stop.as_ref().map_or(Ok(u64::MAX), |stop| outline.time_of(stop, from))?;
            ensure!(from.unwrap_or(0) <= to, "--time stops before it starts; give START,STOP");
            // Slices that meet share no sample.
            to -= u64::from(matches!(stop, Some(Moment::Share(..WHOLE))) && to > 0);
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

    /// In milliseconds, of a recording from 100 s to 200 s that begins at 23:59:30 UTC.
    fn ranges(text: &str) -> Option<Vec<(u64, u64)>> {
        let wall = "2026-01-31T23:59:30Z".parse::<Timestamp>().unwrap().as_nanosecond() as u64;
        let reference = [1, wall, 100 * SECOND].map(u64::to_le_bytes).concat();
        let features =
            Features { opaque: [(Feature::CLOCK_DATA, reference)].into(), ..Features::default() };
        let outline = Outline { features: &features, span: (100 * SECOND, 200 * SECOND) };
        let ranges = text.parse::<TimeChoice>().ok()?.ranges(&outline).ok()?;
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
