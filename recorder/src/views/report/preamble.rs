//! The comment lines above the tables: the recording's header, and what the figures leave out.

use std::io::{self, Write};

use super::percent;
use crate::calendar;
use crate::format::Header;
use crate::format::attr::{Attr, Flags, pmu};
use crate::format::event_kind::EventKind;
use crate::format::events::Event;
use crate::format::features::Feature;
use crate::format::ledger::{Ledger, Tally, sum};
use crate::text::printable;
use crate::views::{ledger, times};

/// Writes the output of `--header`. `span` has the times of the first and the last sample.
pub fn write_header(
    out: &mut impl Write,
    header: &Header,
    span: Option<(u64, u64)>,
) -> io::Result<()> {
    let features = &header.features;
    let text = |feature| features.text(feature).map(str::to_owned);
    let date = |time| features.wall_clock(time).map(|wall| calendar::date_time_and_zone(wall, 6));
    let properties = [
        ("hostname", text(Feature::HOSTNAME)),
        ("os release", text(Feature::OS_RELEASE)),
        ("perf version", text(Feature::VERSION)),
        ("arch", text(Feature::ARCH)),
        ("nrcpus online", features.cpu_count.map(|count| count.online.to_string())),
        ("nrcpus avail", features.cpu_count.map(|count| count.available.to_string())),
        ("cpudesc", text(Feature::CPU_DESCRIPTION)),
        ("cpuid", text(Feature::CPU_ID)),
        ("total memory", features.memory_kib.map(|kib| format!("{kib} kB"))),
        ("cmdline", Some(features.command_line.join(" ") + " ").filter(|line| line != " ")),
    ];
    let (first, last) = span.unzip();
    let times = [
        ("time of first sample", first.map(times::timestamp)),
        ("time of last sample", last.map(times::timestamp)),
        ("date of first sample", first.and_then(date)),
        ("date of last sample", last.and_then(date)),
        (
            "sample duration",
            span.map(|(first, last)| format!("{:10.3} ms", (last - first) as f64 / 1e6)),
        ),
        (
            "reference time",
            features.clock_reference().and_then(|(start, _)| {
                Some(format!("{} = {}", date(start)?, times::timestamp(start)))
            }),
        ),
    ];
    let events = header.events.iter().map(|event| {
        let attr = &event.attr;
        let rate = if attr.has(Flags::FREQ) { "sample_freq" } else { "sample_period" };
        let fields: Vec<_> = attr.sample_type.iter_names().map(|(name, _)| name).collect();
        let name = &event.name;
        let Attr { kind, config, period_or_freq: value, .. } = *attr;
        ("event", Some(format!("name = {name}, type = {kind}, config = {config:#x}, {rate} = {value}, sample_type = {}", fields.join("|"))))
    });
    writeln!(out, "# ========")?;
    for (label, value) in properties.into_iter().chain(events).chain(times) {
        if let Some(value) = value {
            writeln!(out, "# {label} : {}", printable(value.as_bytes()))?;
        }
    }
    writeln!(out, "# ========\n#")
}

/// A period as a share of the event's total, which includes filtered and lost samples.
pub struct Coverage {
    pub percent: f64,
    /// Whether some filtered or lost samples have an unknown period, and were given the average.
    pub is_estimate: bool,
}

impl Coverage {
    pub fn new(period: u64, tally: &Tally, has_fixed_period: bool) -> Self {
        let missing = [(tally.lost, tally.lost_period), (tally.filtered, tally.filtered_period)];
        let without_period =
            sum(missing.map(|(samples, period)| if period == 0 { samples } else { 0 }));
        let average = tally.kept_period as f64 / tally.kept.max(1) as f64;
        let known = tally.known_period();
        let whole = known.saturating_add((without_period as f64 * average) as u64);
        Self {
            percent: percent(period, whole),
            is_estimate: without_period > 0 && !has_fixed_period,
        }
    }
}

/// Whether a profile of CPU time lasted for some periods, and its target hardly ran.
fn was_idle(header: &Header, ledger: &Ledger) -> bool {
    const MIN_NS: u64 = 50_000_000;
    let is_idle = |(_, Event { attr, .. }, tally): (usize, &Event, Tally)| {
        // A cycle is taken for a nanosecond, which is near enough here.
        let is_cycles = attr.kind == pmu::HARDWARE && attr.config as u32 == 0;
        let period = match attr.has(Flags::FREQ) {
            true => 1_000_000_000 / attr.period_or_freq.max(1),
            false => attr.period_or_freq,
        };
        (attr.is_clock() || is_cycles)
            && ledger.sampled_ns > period.saturating_mul(3).max(MIN_NS)
            && tally.count.is_some_and(|count| count < ledger.sampled_ns / 10)
    };
    ledger::sampled_events(header, ledger).all(is_idle) && ledger.sampled_ns > 0
}

/// Explains why there are no samples to show, and what to do about it.
pub fn why_empty(header: &Header, ledger: &Ledger) -> String {
    let any = |figure: fn(&Tally) -> u64| {
        ledger::sampled_events(header, ledger).any(|(.., tally)| figure(&tally) > 0)
    };
    let calls = ledger.calls.as_ref().filter(|calls| calls.rules.is_filter);
    if any(|tally| tally.kept) && ledger.calls.is_some() {
        "No sample is in the selection: widen --time or --filter, or choose another --call."
    } else if any(|tally| tally.kept) {
        "No sample is in the selection: widen --time or --filter."
    } else if calls.is_some() && ledger.probed_late > 0 {
        "The recording has no samples, but it may have missed calls: some processes got their \
         probes late. Record for longer, or with a higher -F."
    } else if calls.is_some_and(|calls| calls.figures().calls() == 0) {
        "The recording has no samples: no call was seen. Where a function is inlined it is not \
         called; --filter 'stack == NAME' finds such copies."
    } else if calls.is_some_and(|calls| calls.rules.threshold_ns > 0 && calls.slow() == 0) {
        "The recording has no samples: no call was that slow. `recorder report` shows how long they took."
    } else if calls.is_some() && any(|tally| tally.filtered) || calls.is_some_and(|it| it.slow() > 0) {
        "The recording has no samples: none was in a wanted call, and passed any --filter. If the \
         calls spend their time waiting, record with --wall."
    } else if any(|tally| tally.filtered) {
        "The recording has no samples: its filter dropped them all, or this command's did. Check \
         the filters; `record -vv` shows why a sample is dropped."
    } else if any(|tally| tally.lost) {
        "The recording has no samples: all were lost. Record with a larger -m."
    } else if header.events.of_kind(EventKind::Alloc).is_some() && ledger.children_left_out == 0 {
        "The recording has no samples: the target allocated too little, or not through malloc. Record \
         for longer, or with a smaller --alloc-interval."
    } else if ledger.children_left_out > 0 {
        "The recording has no samples: the target had children, which may do its work and were left \
         out. Record with --descendants."
    } else if any(|tally| u64::from(tally.enabled_ns > 0 && tally.running_ns == 0)) {
        "The recording has no samples: the event never got a hardware counter. Record fewer events, \
         or a smaller group."
    } else if was_idle(header, ledger) {
        "The recording has no samples: the target was idle. `recorder stacks -p PID` shows where its \
         threads are waiting, and --wall records their waits."
    } else {
        "The recording has no samples: the target ended at once, or the event never reached its \
         period. Record for longer, or with a higher -F or a lower -c. If the target was waiting, \
         see `recorder stacks -p PID`, or record with --wall."
    }
    .into()
}
