//! `/metrics`: the ledger and recorder's own cost, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;

use rustix::time::{ClockId, clock_gettime};

use crate::format::event_kind::EventKind;
use crate::format::event_name::WAITS;
use crate::format::heap::HeapFigure;
use crate::format::ledger::{Tally, sum};
use crate::host::clock::Clock;
use crate::host::procfs;
use crate::output::window::Contents;
use crate::text::printable;
use crate::views::ledger::sampled_events;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
struct Page(String);

impl Page {
    /// Adds a metric: a counter if `name` ends in `_total`, and otherwise a gauge. Each value comes
    /// with its formatted labels.
    fn add<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (String, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.0
            .extend(values.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n")));
    }

    fn add_one(&mut self, name: &str, help: &str, value: impl Display) {
        self.add(name, help, [(String::new(), value)]);
    }
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped =
        |value: &str| printable(value.as_bytes()).replace('\\', r"\\").replace('"', "\\\"");
    let pairs =
        Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}=\"{}\"", escaped(value))));
    format!("{{{}}}", pairs.join(","))
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

/// `replies` has the number of HTTP replies with each status.
pub fn text(window: &Contents, replies: &BTreeMap<u16, u64>) -> String {
    let mut page = Page::default();
    add_ledger(&mut page, window);
    let changes = window.ledger.filter_changes.count;
    page.add_one("recorder_filter_changes_total", "How often the filter was replaced.", changes);
    let is_refused = u8::from(window.has_refused_filter);
    page.add_one(
        "recorder_filter_refused",
        "1 if the last reading of the filter file was refused.",
        is_refused,
    );
    let restarts = window.feeds.saturating_sub(1);
    page.add_one(
        "recorder_restarts_total",
        "How often sampling started again for other CPUs.",
        restarts,
    );
    page.add_one("recorder_window_bytes", "The memory that the window takes.", window.bytes());
    let length = seconds(Clock::MONOTONIC.now_ns().saturating_sub(window.start()));
    page.add_one("recorder_window_seconds", "How far back the window reaches.", length);
    let replies =
        replies.iter().map(|(status, count)| (labels(&[("code", &status.to_string())]), count));
    page.add("recorder_http_requests_total", "The requests that were answered.", replies);
    add_own_cost(&mut page);
    page.0
}

fn add_ledger(page: &mut Page, window: &Contents) {
    let mut tallies = BTreeMap::<&str, Tally>::new();
    let waits = window.header().events.waits().map(|event| window.ledger.tally(event));
    let heap = window.header().events.of_kind(EventKind::Heap);
    // The samples of `heap` are made for each profile.
    let events = sampled_events(window.header(), &window.ledger);
    for (_, event, tally) in events.filter(|it| Some(it.0) != heap) {
        tallies.entry(&event.name).or_default().merge(tally);
    }
    let fates = |event, figures: [u64; 3]| {
        let fates = ["kept", "filtered", "lost"].into_iter().zip(figures);
        fates.map(move |(fate, figure)| (labels(&[("event", event), ("fate", fate)]), figure))
    };
    let samples =
        tallies.iter().flat_map(|(event, it)| fates(*event, [it.kept, it.filtered, it.lost]));
    page.add("recorder_samples_total", "Every sample, by what became of it.", samples);
    let times = waits
        .iter()
        .flat_map(|it| fates(WAITS, [it.kept_period, it.filtered_period, it.lost_period]));
    page.add(
        "recorder_wait_seconds_total",
        "The time of all waits.",
        times.map(|(labels, ns)| (labels, seconds(ns))),
    );
    let sampled_out = waits.iter().map(|it| (labels(&[("event", WAITS)]), it.sampled_out));
    page.add(
        "recorder_sampled_out_total",
        "Short waits that were not kept, and that the weights of kept ones stand for.",
        sampled_out,
    );
    let mut by_event = |name, help, figure: fn(&Tally) -> u64| {
        page.add(
            name,
            help,
            tallies.iter().map(|(event, it)| (labels(&[("event", event)]), figure(it))),
        );
    };
    by_event(
        "recorder_undecided_samples_total",
        "Samples that the filter could not decide.",
        |it| sum(it.undecided()),
    );
    by_event("recorder_cut_stacks_total", "Kept samples whose stacks were cut short.", |it| {
        sum(it.cut_stacks)
    });
    by_event("recorder_throttlings_total", "How often the kernel paused sampling.", |it| {
        it.throttled
    });
    let lost_frees = heap.map(|_| (String::new(), window.ledger.heap[HeapFigure::LostFrees]));
    page.add("recorder_lost_frees_total", "Lost frees, whose blocks look like leaks.", lost_frees);
    let lost = window.ledger.side_band_lost;
    page.add_one("recorder_side_band_lost_total", "Lost records of mappings and tasks.", lost);
}

fn add_own_cost(page: &mut Page) {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let help = "recorder's own CPU time. Taking a sample is charged to the sampled thread.";
    page.add_one(
        "process_cpu_seconds_total",
        help,
        cpu.tv_sec as f64 + seconds(cpu.tv_nsec as u64),
    );
    let bytes = procfs::own_resident_bytes().map(|(all, _)| (String::new(), all));
    page.add("process_resident_memory_bytes", "recorder's resident memory, with its rings.", bytes);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_stays_one_value() {
        assert_eq!(super::labels(&[("a", "\"}\\\n"), ("b", "")]), r#"{a="\"}\\\\x0a",b=""}"#);
    }
}
