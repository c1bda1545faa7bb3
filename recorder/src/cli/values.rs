//! Parsers for the values of flags.

use std::time::Duration;

use rustix::param::page_size;

use crate::host::clock::Clock;
use crate::host::users;
use crate::plan::options::CallGraph;
use crate::plan::options::Rate;
use crate::quantity::{self, Unit};
use crate::registers;
use crate::views::report::{GraphOptions, Layout, Order, Value};

/// The kernel's limit for one ring.
const MAX_RING_BYTES: u64 = 1 << 30;
/// Ten years.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn frequency(text: &str) -> Result<Rate, String> {
    if text.eq_ignore_ascii_case("max") {
        return Ok(Rate::MaxFrequency);
    }
    match quantity::integer(text) {
        Some(hertz @ 1..) => Ok(Rate::Frequency(hertz)),
        _ => Err("give samples per second, above 0, or `max`".into()),
    }
}

pub fn period(text: &str) -> Result<Rate, String> {
    let period = quantity::integer(text).filter(|period| (1..1 << 63).contains(period));
    period.map(Rate::Period).ok_or("give a number of occurrences, above 0 and below 2^63".into())
}

/// A number of pages or a size, rounded up to a power of two as perf does.
pub fn ring_pages(text: &str) -> Result<usize, String> {
    let page = page_size() as u64;
    let pages = match quantity::parse(text) {
        Ok((pages, Unit::None)) => pages,
        Ok((bytes, Unit::Size)) => bytes.div_ceil(page),
        _ => text
            .strip_suffix(['b', 'B'])
            .and_then(quantity::integer)
            .map_or(0, |bytes| bytes.div_ceil(page)),
    };
    if !(1..=MAX_RING_BYTES / page).contains(&pages) {
        return Err("give a number of pages or a size such as 4M, from one page to 1G".into());
    }
    Ok(pages.next_power_of_two() as usize)
}

/// Seconds, or a number with a unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = quantity::duration(text).filter(|time| !time.is_zero() && *time <= MAX_DURATION);
    duration.ok_or("give a time above 0, such as 10, 0.5, 250ms, 5m or 1h".into())
}

/// A time that must have a unit, for flags where a bare number could mean seconds or milliseconds.
pub fn time_with_unit(text: &str) -> Result<Duration, String> {
    match duration(text) {
        Ok(time) if text.ends_with(char::is_alphabetic) => Ok(time),
        _ => Err("give a time above 0 with its unit, such as 500us, 20ms or 2s".into()),
    }
}

/// See [`crate::plan::options::Schedule`].
#[derive(Clone, Debug, Default)]
pub struct Delay {
    pub toggles: Vec<Duration>,
    pub waits_for_control: bool,
}

/// Milliseconds, ranges of them such as `10-20,30-40`, or `-1` to wait for a control command.
pub fn delay(text: &str) -> Result<Delay, String> {
    if text == "-1" {
        return Ok(Delay { toggles: Vec::new(), waits_for_control: true });
    }
    let moment =
        |text: &str| text.trim().parse::<u32>().ok().map(|ms| Duration::from_millis(ms.into()));
    let range =
        |text: &str| text.split_once('-').and_then(|(on, off)| Some([moment(on)?, moment(off)?]));
    let toggles = match moment(text) {
        Some(Duration::ZERO) => Some(Vec::new()),
        Some(start) => Some(vec![start]),
        None => {
            text.split(',').map(range).collect::<Option<Vec<_>>>().map(|ranges| ranges.concat())
        }
    };
    let toggles = toggles.filter(|toggles| toggles.is_sorted_by(|a, b| a < b));
    toggles
        .map(|toggles| Delay { toggles, waits_for_control: false })
        .ok_or("give milliseconds, or rising ranges of them such as 10-20,30-40".into())
}

/// A time that is in milliseconds unless it has a unit.
pub fn milliseconds(text: &str) -> Result<Duration, String> {
    quantity::scaled(text, 1_000_000).map(Duration::from_nanos).or_else(|_| duration(text))
}

/// `fp` or `dwarf[,SIZE]`.
pub fn stack_method(text: &str) -> Result<CallGraph, String> {
    let (method, size) = text
        .split_once(',')
        .map_or((text, None), |(method, size)| (method, Some(quantity::parse(size.trim()))));
    match (method, size) {
        ("fp", None) => Ok(CallGraph::FramePointers),
        ("dwarf", None) => Ok(CallGraph::Whole),
        ("dwarf", Some(Ok((bytes @ 1..=65528, Unit::None | Unit::Size)))) => {
            Ok(CallGraph::Dump(bytes.next_multiple_of(8) as u32))
        }
        ("dwarf", _) => {
            Err("the size of a stack dump is from 1 to 65528 bytes; give none for whole stacks"
                .into())
        }
        _ => Err("the methods are `fp` and `dwarf[,SIZE]`".into()),
    }
}

pub fn clock(text: &str) -> Result<Clock, String> {
    let name = text.to_ascii_lowercase();
    Ok(Clock(match name.trim_start_matches("clock_") {
        "monotonic" | "mono" | "1" => libc::CLOCK_MONOTONIC,
        "monotonic_raw" | "raw" | "4" => libc::CLOCK_MONOTONIC_RAW,
        "realtime" | "real" | "0" => libc::CLOCK_REALTIME,
        "boottime" | "boot" | "7" => libc::CLOCK_BOOTTIME,
        "tai" | "11" => libc::CLOCK_TAI,
        _ => {
            return Err(
                "the clocks are monotonic, monotonic_raw, realtime, boottime and tai".into()
            );
        }
    }))
}

/// Parses a comma-separated list of registers into perf's register mask.
pub fn registers(text: &str) -> Result<u64, String> {
    text.split(',').map(str::trim).try_fold(0, |mask, name| {
        let chosen = registers::samplable()
            .filter(|(_, known)| name == "all" || known.eq_ignore_ascii_case(name));
        match chosen.map(|(number, _)| 1 << number).sum::<u64>() {
            0 => Err(format!(
                "the registers are {}",
                registers::samplable().map(|(_, name)| name).collect::<Vec<_>>().join(" ")
            )),
            bits => Ok(mask | bits),
        }
    })
}

pub fn user(text: &str) -> Result<u32, String> {
    users::user_id(text).ok_or("there is no such user; give a name or a number".into())
}

pub fn group(text: &str) -> Result<u32, String> {
    users::group_id(text).ok_or("there is no such group; give a name or a number".into())
}

pub fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').parse().ok();
    number
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("give a percentage from 0 to 100".into())
}

pub fn probe_budget(text: &str) -> Result<f64, String> {
    percent(text).ok().filter(|&it| it >= 1.0).ok_or("give a percentage from 1 to 100".into())
}

pub fn separator(text: &str) -> Result<String, String> {
    if matches!(text, "" | ".") {
        Err("give a separator other than a dot, such as a comma".into())
    } else {
        Ok(text.into())
    }
}

#[derive(Clone, Debug)]
pub struct TaskIds(pub Vec<i32>);

/// Pids or tids, separated by commas, or by white space as `pidof` and `pgrep` print them.
pub fn task_ids(text: &str) -> Result<TaskIds, String> {
    let parse = |word: &str| {
        word.parse().ok().filter(|&id| id > 0).ok_or(format!("`{word}` is not a number above 0"))
    };
    let words = text.split(',').flat_map(str::split_whitespace);
    let ids: Vec<_> = words.map(parse).collect::<Result<_, _>>()?;
    if ids.is_empty() {
        Err("it is empty; is the program running?".into())
    } else {
        Ok(TaskIds(ids))
    }
}

#[derive(Clone, Debug)]
pub struct NameList(pub Vec<String>);

/// A comma-separated list. Commas inside the brackets of a C++ or Rust name belong to the name.
pub fn names(text: &str) -> Result<NameList, String> {
    let mut depth = 0u32;
    let names = text.split(|c| {
        match c {
            '(' | '<' => depth += 1,
            ')' | '>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        c == ',' && depth == 0
    });
    let names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    if names.contains(&String::new()) {
        Err("a name is missing".into())
    } else {
        Ok(NameList(names))
    }
}

pub fn call_graph(text: &str) -> Result<GraphOptions, String> {
    let mut options = GraphOptions::default();
    for word in text.split(',').map(str::trim) {
        match word {
            "graph" => options.layout = Layout::Graph,
            "fractal" => options.layout = Layout::Fractal,
            "flat" => options.layout = Layout::Flat,
            "folded" => options.layout = Layout::Folded,
            "none" => options.layout = Layout::None,
            "caller" => options.order = Some(Order::Caller),
            "callee" => options.order = Some(Order::Callee),
            "percent" => options.value = Value::Percent,
            "period" => options.value = Value::Period,
            "count" => options.value = Value::Count,
            "function" => {}
            _ => match percent(word) {
                Ok(threshold) if options.threshold.is_none() => options.threshold = Some(threshold),
                _ => {
                    return Err(format!(
                        "`{word}` is not supported; use graph, fractal, flat, folded or none, one \
                         threshold, caller or callee, and percent, period or count"
                    ));
                }
            },
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn task_ids_are_taken_as_perf_pidof_and_pgrep_write_them() {
        for text in ["7,8,9", "7 8 9", "7\n8\n9\n"] {
            assert_eq!(task_ids(text).unwrap().0, [7, 8, 9]);
        }
        assert!(["", "0", "-1", "7,x"].iter().all(|text| task_ids(text).is_err()));
    }

    #[test]
    fn times() {
        let ms = Duration::from_millis;
        assert_eq!(
            ["0.5", "250ms", "2m", "1_0s"].map(|text| duration(text).unwrap()),
            [500, 250, 120_000, 10_000].map(ms)
        );
        assert_eq!(delay("10-20,30-40").unwrap().toggles, [10, 20, 30, 40].map(ms));
        assert!(duration("0").is_err() && duration("-1").is_err() && duration("4K").is_err());
        assert!(delay("20-10").is_err() && delay("5,6").is_err());
    }

    #[test]
    fn ring_sizes_round_up_to_a_power_of_two() {
        assert_eq!(ring_pages("3"), Ok(4));
        assert_eq!(ring_pages("1M"), Ok((1 << 20) / page_size()));
        assert!(ring_pages("0").is_err() && ring_pages("2G").is_err());
    }
}
