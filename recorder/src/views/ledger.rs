//! Formats the ledger, which accounts for every sample, as a table, as warnings and as JSON.

use serde_json::{Value, json};

use super::heap;
use super::waits;
use crate::format::Header;
use crate::format::attr::UserStack;
use crate::format::event_kind::{SampleRole, Unit};
use crate::format::event_name::{WALL, split_core_pmu};
use crate::format::events::Event;
use crate::format::filter_changes::FilterChange;
use crate::format::heap::HeapFigure;
use crate::format::ledger::{Ledger, Tally, sum};
use crate::format::note::{Cut, UndecidedCause};
use crate::source;
use crate::text::{counted, how_often, printable, seconds};

/// For each [`Cut`], its JSON key and a text with the cause and the remedy.
const CUTS: [(&str, &str); Cut::ALL.len()] = [
    (
        "dump_too_small",
        "at the end of the kernel's stack dump; record with --call-graph dwarf,65528, or with CAP_BPF, CAP_PERFMON and no size",
    ),
    (
        "no_unwind_info",
        "in code without unwind information; unless a JIT compiler made it, build it with unwind tables or frame pointers",
    ),
    (
        "no_binary",
        "in a binary that could not be opened; record with --keep-stacks and read with --symfs",
    ),
    (
        "bad_stack",
        "where no caller could be found, as on a page that was not in memory; nothing helps",
    ),
    (
        "depth_limit",
        "at the kernel's limit on frames, kernel.perf_event_max_stack; record with --call-graph dwarf",
    ),
    ("no_frame_pointer", "in code without frame pointers; record with --call-graph dwarf"),
    (
        "too_deep",
        "for being deeper than 512 KiB, 8,000 frames or 1,024 interpreted ones; nothing helps",
    ),
];

/// For each [`UndecidedCause`], its JSON key and a text with the cause and the remedy.
const UNDECIDED_CAUSES: [(&str, &str); UndecidedCause::ALL.len()] = [
    (
        "unreadable_binary",
        "a binary could not be read; leave binaries in place while they are recorded, record with \
         CAP_SYS_PTRACE, or give a reading command --symfs",
    ),
    (
        "lost_records",
        "the records that describe their process or cgroup were lost or never came; record with a \
         larger --side-band-pages, and with CAP_SYS_PTRACE",
    ),
    (
        "cut_stack",
        "their stack was cut short before the answer; if it was recorded with -g or a size, record with --call-graph dwarf",
    ),
    (
        "open_call",
        "their call's length was not known, as it began before it was seen (as in a child that is \
         forked inside it), it outlasted the recording, or too many samples were waiting; for the \
         last, record with a lower -F or --slower-than",
    ),
    (
        "unnamed_code",
        "they have frames of an interpreter or of JIT code that are not named; if it was recorded \
         without --runtimes, record with it, and if a JIT map came late, filter the recording again",
    ),
    (
        "filter_change",
        "they were taken so near a change of filter that the filter then in effect may not have \
         tested them",
    ),
    (
        "open_wait",
        "they are pieces of waits that were still going on, and the filter tests a wait's whole \
         length; a later file or profile has the rest of each that matched",
    ),
    (
        "unseen_call",
        "their thread may have been in a call that began before its probes were in place, as in a \
         new process or library; `--filter 'stack == FUNCTION'` selects by their stacks",
    ),
    (
        "unknown_label",
        "a label that the filter tests could not be read, as in a process that has just started or \
         through a bad pointer; `--sort label.NAME` shows them as [unknown]",
    ),
];

pub fn undecided_key(cause: UndecidedCause) -> &'static str {
    UNDECIDED_CAUSES[cause as usize].0
}

/// Each event that takes samples, with its index and its tally.
pub fn sampled_events<'a>(
    header: &'a Header,
    ledger: &'a Ledger,
) -> impl Iterator<Item = (usize, &'a Event, Tally)> {
    let all =
        header.events.iter().enumerate().map(|(index, event)| (index, event, ledger.tally(index)));
    all.filter(|(_, event, tally)| !event.attr.is_dummy() || tally.kept > 0)
}

/// Combines events that are shown as one: an event's copies for each type of core, or the two
/// events of `--wall`.
pub fn merged(header: &Header, ledger: &Ledger, indexes: &[usize]) -> (Event, Tally) {
    let mut event = header.events[indexes[0]].clone();
    let mut tally = ledger.tally(indexes[0]);
    for &other in &indexes[1..] {
        tally.merge(ledger.tally(other));
        event.name = split_core_pmu(&header.events[other].name).map_or(event.name, |parts| parts.1);
    }
    if header.events.wall().is_some_and(|both| both == indexes) {
        event.name = WALL.into();
    }
    (event, tally)
}

/// A row for each event, followed by the events' remarks and the changes of filter.
pub fn table(header: &Header, ledger: &Ledger) -> Vec<String> {
    let mut rows =
        vec![["event", "kept", "filtered", "lost", "throttled", "count"].map(String::from)];
    let mut notes = Vec::new();
    for (_, event, tally) in sampled_events(header, ledger) {
        let name = printable(event.name.as_bytes());
        let unit = if event.attr.unit() == Unit::Nanoseconds { " ns" } else { "" };
        let count = tally.count.map_or("-".into(), |count| format!("{count}{unit}"));
        let [kept, filtered, lost, throttled] =
            [tally.kept, tally.filtered, tally.lost, tally.throttled].map(|n| n.to_string());
        rows.push([name.to_string(), kept, filtered, lost, throttled, count]);
        notes.extend(
            remarks(event, &tally, ledger.is_excerpt)
                .into_iter()
                .map(|remark| format!("{name}: {remark}")),
        );
    }
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 6]| {
        let figures = (1..row.len()).map(|column| format!("  {:>1$}", row[column], width(column)));
        format!("{:<2$}{}", row[0], figures.collect::<String>(), width(0).min(256))
    };
    rows.iter()
        .map(line)
        .chain(notes)
        .chain(heap::remarks(header, ledger))
        .chain(filter_changes(ledger))
        .collect()
}

/// A line for each of the last few changes of filter, with its time on the recording's clock.
pub fn filter_changes(ledger: &Ledger) -> impl Iterator<Item = String> {
    const SHOWN: usize = 5;
    let latest = &ledger.filter_changes.latest;
    latest.iter().skip(latest.len().saturating_sub(SHOWN)).map(|FilterChange { time, text }| {
        let filter = if text.is_empty() { "no filter".into() } else { format!("filter {text}") };
        let (seconds, micros) = (time / 1_000_000_000, time % 1_000_000_000 / 1000);
        format!("from {seconds}.{micros:06} s on: {}", printable(filter.as_bytes()))
    })
}

/// The histogram of wait lengths, with a row for each power of ten.
pub fn wait_histograms(header: &Header, ledger: &Ledger) -> Vec<String> {
    let tallies = sampled_events(header, ledger);
    tallies
        .flat_map(|(.., tally)| waits::histogram(&tally.lengths, waits::ONE_PER_DECADE, "waits"))
        .collect()
}

/// A line for each event whose stacks were unwound and never cut. It is said explicitly, since no
/// remark could also mean that cuts were not looked for, as with plain `-g`.
pub fn uncut_stack_remarks(header: &Header, ledger: &Ledger) -> Vec<String> {
    let whole = sampled_events(header, ledger).filter(|(_, event, tally)| {
        event.attr.user_stack() == UserStack::Unwound
            && tally.kept > 0
            && sum(tally.cut_stacks) == 0
    });
    whole
        .map(|(_, event, _)| {
            format!("{}: no stack was cut short", printable(event.name.as_bytes()))
        })
        .collect()
}

/// What an event's row in the table does not show, such as its filter and its cut stacks.
pub fn remarks(event: &Event, tally: &Tally, is_excerpt: bool) -> Vec<String> {
    let mut remarks = Vec::new();
    if let Some(text) = filter_text(tally) {
        remarks.push(format!("filter {}", printable(text.as_bytes())));
    }
    if event.attr.event_kind().accounts_for_periods() {
        remarks.push(waits::times(tally));
        remarks.extend(waits::sampled_out(tally));
    }
    if event.attr.role() == SampleRole::Memory {
        remarks.push(heap::bytes(event, tally));
    }
    if event.attr.role() == SampleRole::Cause {
        if tally.filtered > 0 {
            remarks.push(counted(
                tally.filtered,
                "ended a wait that was not kept",
                "ended waits that were not kept",
            ));
        }
    } else if tally.filtered_in_userspace > 0 {
        remarks.push(format!(
            "{} filtered in the kernel and {} in userspace",
            counted(tally.filtered_in_kernel(), "was", "were"),
            tally.filtered_in_userspace
        ));
    }
    for (count, (_, why)) in tally.cut_stacks.iter().zip(CUTS).filter(|(count, _)| **count > 0) {
        remarks.push(format!("{} cut short {why}", counted(*count, "stack was", "stacks were")));
    }
    if tally.overwritten > 0 {
        remarks.push(counted(
            tally.overwritten,
            "older sample was overwritten",
            "older samples were overwritten",
        ));
    }
    if tally.missed_ticks > 0 {
        remarks.push(counted(
            tally.missed_ticks,
            "timer tick came too late to be a sample of its own",
            "timer ticks came too late to be samples of their own",
        ));
    }
    remarks.extend(uncounted_figures(tally).map(|(_, remark)| remark.into()));
    if let Some(count @ 1..) = tally.unaccounted(event)
        && !is_excerpt
    {
        let what = match event.attr.unit() {
            Unit::Nanoseconds => format!("{} were timed", seconds(count)),
            Unit::Occurrences | Unit::Bytes => {
                counted(count, "occurrence was counted", "occurrences were counted")
            }
        };
        remarks.push(format!("{what}, but the kernel offered no sample"));
    }
    remarks
}

/// The JSON key and an explanation of each figure that the ledger could not count.
fn uncounted_figures(tally: &Tally) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
    let figures = [
        (
            tally.blind_to_throttling,
            "throttling",
            "throttling is not counted for a target with so many threads",
        ),
        (
            tally.blind_to_losses,
            "losses",
            "a ring ended full, and before Linux 6.0 only its own CPU can tell what it lost last",
        ),
    ];
    figures.into_iter().filter(|figure| figure.0 > 0).map(|(_, key, remark)| (key, remark))
}

/// Short phrases for what is missing from a recording, but is in none of the ledger's counts of
/// samples. [`warnings`] has the causes and the remedies.
pub fn gaps(tally: &Tally, ledger: &Ledger) -> Vec<&'static str> {
    let untracked_calls = ledger.calls.as_ref().map(|calls| calls.figures());
    let untracked_calls = untracked_calls.map_or(0, |it| it.untracked | it.resumed);
    let gaps = [
        (tally.untracked, "some threads' waits"),
        (untracked_calls, "some calls"),
        (ledger.probed_late, "what ran before its probes were in place"),
        (ledger.unprobed, "what could not be probed"),
        (ledger.go_processes, "parked goroutines"),
        (ledger.heap[HeapFigure::LostFrees] | ledger.heap[HeapFigure::Interruptions], "some frees"),
        (ledger.heap[HeapFigure::OwnInterface], "frees that bypass `free`"),
        (
            ledger.heap[HeapFigure::Unfollowed] | ledger.heap[HeapFigure::UnseenReturns],
            "some blocks",
        ),
        (ledger.heap[HeapFigure::Go] | ledger.heap[HeapFigure::Java], "a runtime's own heap"),
        (tally.throttled, "the time in which sampling was throttled"),
        (tally.blind_to_losses, "a full ring's last losses"),
        (ledger.cpu_changes, "a CPU that came online"),
        (ledger.cgroup_changes, "the start of a cgroup that was made again"),
    ];
    gaps.into_iter().filter(|gap| gap.0 > 0).map(|gap| gap.1).collect()
}

/// A warning for each event that was multiplexed, and so lacked a hardware counter at times.
fn multiplexing_warnings(header: &Header, ledger: &Ledger) -> Vec<String> {
    let warning = |(_, event, tally): (usize, &Event, Tally)| {
        let name = printable(event.name.as_bytes());
        let share = tally.running_ns as f64 / tally.enabled_ns as f64;
        (share < 0.99).then(|| match tally.running_ns {
            0 => format!("{name} never got a hardware counter; record fewer events, or a smaller group"),
            _ => format!(
                "{name} had a hardware counter for only {:.1}% of the time, so its figures are too low \
                 by as much; record fewer events at once",
                100.0 * share
            ),
        })
    };
    sampled_events(header, ledger).filter_map(warning).collect()
}

/// An event's filters at the start of the recording, joined into one text.
fn first_filter(tally: &Tally) -> Option<String> {
    (!tally.filters.is_empty()).then(|| tally.filters.join(", "))
}

/// An event's initial filters, and how often they were changed. `None` if it never had a filter.
pub fn filter_text(tally: &Tally) -> Option<String> {
    if tally.filter_changes == 0 {
        return first_filter(tally);
    }
    let later = how_often(tally.filter_changes);
    Some(format!("{} (changed {later} since)", first_filter(tally).unwrap_or("none".into())))
}

/// Warnings about undecided samples: for each cause, one for the kept and one for the dropped.
fn undecided_warnings(header: &Header, ledger: &Ledger) -> Vec<String> {
    let mut warnings = Vec::new();
    for (cause, (_, why)) in UNDECIDED_CAUSES.iter().enumerate() {
        let tallies = || sampled_events(header, ledger).map(|(.., tally)| tally);
        let outcomes = [
            (
                sum(tallies().map(|tally| tally.undecided_kept[cause])),
                "kept, without being known to match the filter",
            ),
            (
                sum(tallies().map(|tally| tally.undecided_dropped[cause])),
                "left out, without being known to fail the filter",
            ),
        ];
        for (count, outcome) in outcomes.into_iter().filter(|&(count, _)| count > 0) {
            warnings.push(format!(
                "{} {outcome}: {why}",
                counted(count, "undecided sample was", "undecided samples were")
            ));
        }
    }
    warnings
}

/// Warnings about everything that is missing from the recording, with what to do about it.
pub fn warnings(header: &Header, ledger: &Ledger) -> Vec<String> {
    let total = |figure: fn(&Tally) -> u64| {
        sum(sampled_events(header, ledger).map(|(.., tally)| figure(&tally)))
    };
    let lost = total(|tally| tally.lost);
    let throttled = total(|tally| tally.throttled);
    let mut warnings =
        [undecided_warnings(header, ledger), multiplexing_warnings(header, ledger)].concat();
    if lost > 0 {
        let seconds = |time: u64| format!("{:.2}", time as f64 / 1e9);
        let when = match ledger.loss_times.map(|(first, last)| (seconds(first), seconds(last))) {
            Some((first, last)) if first == last => format!(" just before {first} s"),
            Some((first, last)) => format!(" from just before {first} s to {last} s"),
            None => String::new(),
        };
        let of_wakers =
            sampled_events(header, ledger).filter(|it| it.1.attr.role() == SampleRole::Cause);
        let only_wakers_lost = sum(of_wakers.map(|(.., tally)| tally.lost)) == lost;
        warnings.push(if only_wakers_lost {
            format!(
                "{}{when}: a ring was full, which a larger -m cures, or \
                 an interrupt woke them while another stack was being copied, which -g avoids",
                counted(lost, "wait lost its waker", "waits lost their wakers")
            )
        } else {
            format!(
                "{} lost{when}; record with a larger -m, a lower rate or a filter",
                counted(lost, "sample was", "samples were")
            )
        });
    }
    if ledger.side_band_lost > 0 {
        warnings.push(format!(
            "{} lost, so some samples may lack names; \
             record with a larger --side-band-pages, or -m for switches",
            counted(
                ledger.side_band_lost,
                "mmap, comm, fork or switch record was",
                "mmap, comm, fork or switch records were"
            )
        ));
    }
    warnings.extend(source::ALL.iter().flat_map(|source| source.warnings(header, ledger)));
    if ledger.cpu_changes > 0 {
        warnings.push("a CPU went offline or came online meanwhile, and what ran on it afterwards may be missing; record again".into());
    }
    if ledger.cgroup_changes > 0 {
        warnings.push(
            "a cgroup of -G was made again meanwhile, and the first moments in it are missing; \
             -a with a filter on `cgroup under` misses none"
                .into(),
        );
    }
    if throttled > 0 {
        warnings.push(format!(
            "the kernel paused sampling {} for going too fast; record at a lower rate",
            how_often(throttled)
        ));
    }
    warnings
}

pub fn event_json(event: &Event, tally: &Tally) -> Value {
    let mut value = json!({
        "name": event.name,
        "kept": tally.kept,
        "filtered": tally.filtered,
        "filtered_in_kernel": tally.filtered_in_kernel(),
        "filtered_in_userspace": tally.filtered_in_userspace,
        "undecided": sum(tally.undecided()),
        "undecided_dropped": sum(tally.undecided_dropped),
        "undecided_by_cause": UNDECIDED_CAUSES.iter().zip(tally.undecided()).map(|(cause, count)| (cause.0, count)).collect::<Value>(),
        "lost": tally.lost,
        "overwritten": tally.overwritten,
        "throttled": tally.throttled,
        "missed_ticks": tally.missed_ticks,
        "cut_stacks": CUTS.iter().zip(tally.cut_stacks).map(|(cut, count)| (cut.0, count)).collect::<Value>(),
        "kept_period": tally.kept_period,
        "filtered_period": tally.filtered_period,
        "count": tally.count,
        "time_enabled": (tally.enabled_ns > 0).then_some(tally.enabled_ns),
        "time_running": (tally.enabled_ns > 0).then_some(tally.running_ns),
        "uncounted": Vec::from_iter(uncounted_figures(tally).map(|(key, _)| key)),
        "filter": first_filter(tally),
    });
    if event.attr.event_kind().accounts_for_periods() {
        value["lost_period"] = tally.lost_period.into();
        value["overwritten_period"] = tally.overwritten_period.into();
        value["sampled_out"] = tally.sampled_out.into();
        value["sampled_out_period"] = tally.sampled_out_period.into();
        value["added_period"] = tally.added_period.into();
        value["untracked"] = tally.untracked.into();
        value["lengths"] = waits::lengths_json(&tally.lengths, "waits");
    }
    value
}
