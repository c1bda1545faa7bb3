//! Calls, probes and waits amid forks, late libraries, overflows and rotation, in an order that
//! `RECORDER_SEED` chooses. The recording begins in the middle of a call.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use fastrand::Rng;
use recorder_tests::faults::WANTED;
use recorder_tests::perf_data::PerfData;
use recorder_tests::process::{Running, Signal};
use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::EventStats;
use recorder_tests::{host, sandbox};
use serde_json::Value;

use crate::safety::{dated_files, stats_of};

/// These are as in `late_calls.c`.
const SLOW: u64 = 2;
const PAGES: u64 = 5;
const FLOOD: u64 = 20_000;
const SLOW_NS: u64 = 120_000_000;

const CALLS: &str = "-e page-faults/period=1/ --filter 'addr in 0x200000000000..0x300000000000' \
    -e uprobe:./late_calls:mark_slow,uprobe:./late_calls:mark_fast,offcpu-time \
    --calls handle --slower-than 100ms";

/// What one run of `late_calls` does inside slow calls, while it is recorded.
#[derive(Clone, Copy, Debug)]
struct Run {
    faults: u64,
    /// Its hits of the program's `mark_slow`.
    hits: u64,
}

struct Chaos<'a> {
    sandbox: &'a Sandbox,
    shell: Running,
    recorder: Running,
    rng: Rng,
    runs: Vec<Run>,
}

impl Chaos<'_> {
    fn run(&mut self, line: &str) {
        self.shell.send(&format!("{line}\necho"));
        self.shell.read_line();
    }

    fn run_while_stopped(&mut self, line: &str) {
        self.recorder.signal(Signal::STOP);
        self.recorder.wait_for_state('T');
        self.run(line);
        self.recorder.signal(Signal::CONT);
    }

    /// The command line of a run that serves in one of several ways, after the steps in `first`.
    fn any_run(&mut self, first: &str) -> String {
        let number = self.runs.len();
        let (step, servings, hits) = match self.rng.u8(..4) {
            0 => ("serve".into(), 1, 1),
            1 => ("fork".into(), 3, 3),
            2 => ("load=bin/liblate_calls".into(), 1, 0),
            _ => {
                self.sandbox.run(&format!("cp bin/liblate_calls plug-in-{number}")).succeeds();
                (format!("load=./plug-in-{number}"), 1, 0)
            }
        };
        self.runs.push(Run { faults: servings * 2 * PAGES, hits });
        format!("./late_calls {number} {first} {step}")
    }

    fn episode(&mut self, kind: u8) {
        match kind {
            0 => {
                self.runs.push(Run { faults: FLOOD + 2 * PAGES, hits: 1 });
                self.run_while_stopped(&format!("./late_calls {} flood", self.runs.len() - 1));
                self.run("sleep 0.1");
            }
            1 | 2 => {
                let line = self.any_run(if kind == 1 { "storm" } else { "" });
                self.run_while_stopped(&line);
            }
            3 => {
                let line = format!("{} & {}; wait $!", self.any_run(""), self.any_run(""));
                self.run(&line);
            }
            _ => {
                let line = self.any_run("");
                self.run(&line);
            }
        }
    }

    fn episodes(&mut self) {
        let mut kinds = Vec::from_iter(0..8);
        self.rng.shuffle(&mut kinds);
        for kind in kinds {
            if self.rng.bool() {
                self.recorder.signal(Signal::USR2);
            }
            self.episode(kind);
        }
    }
}

/// The parts of a recording, and the runs in it.
struct Recorded<'a> {
    sandbox: &'a Sandbox,
    parts: Vec<String>,
    runs: Vec<Run>,
}

impl<'a> Recorded<'a> {
    /// With `has_bystander`, a process outside the target runs the program halfway through, so that
    /// from then on each process gets probes of its own.
    fn amid_faults(sandbox: &'a Sandbox, flags: &str, has_bystander: bool) -> Self {
        sandbox.run("cp bin/late_calls .").succeeds();
        let mut stuck = sandbox.spawn("./late_calls 0 stuck");
        stuck.read_line();
        let shell = sandbox.spawn("sh -e");
        let recorder = sandbox.attach(&format!(
            "{flags} -m 64 --side-band-pages 16 --switch-output=signal,70ms -p {},{}",
            shell.pid(),
            stuck.pid()
        ));
        let runs = vec![Run { faults: PAGES, hits: 1 }];
        let mut chaos = Chaos { sandbox, shell, recorder, rng: host::seeded(), runs };
        stuck.send_line();
        stuck.finish().succeeds();
        chaos.episodes();
        if has_bystander {
            sandbox.run("env -C bin ../late_calls 999 serve").succeeds();
        }
        chaos.episodes();
        chaos.recorder.finish().succeeds();
        Self { sandbox, parts: dated_files(sandbox), runs: chaos.runs }
    }

    fn total(&self, event: usize, figure: fn(&EventStats) -> u64) -> u64 {
        self.parts.iter().map(|part| figure(&stats_of(self.sandbox, part).events[event])).sum()
    }

    fn total_of_json(&self, pointer: &str) -> u64 {
        let figure = |part: &String| {
            let line = format!("recorder report --stats --json -i {part}");
            let stats: Value =
                serde_json::from_str(&self.sandbox.run(&line).succeeds().stdout).unwrap();
            stats.pointer(pointer).unwrap().as_u64().unwrap()
        };
        self.parts.iter().map(figure).sum()
    }

    fn check_faults(&self) {
        let mut kept = vec![0; self.runs.len()];
        for part in &self.parts {
            stats_of(self.sandbox, part).events[0].assert_balanced();
            let recording = PerfData::parse(&fs::read(self.sandbox.path(part)).unwrap());
            for sample in recording.samples_of(0) {
                let (run, kind) = ((sample.addr - WANTED.start) >> 32, sample.addr >> 28 & 15);
                assert!(kind == SLOW || sample.is_undecided, "kept kind {kind} of run {run}");
                kept[run as usize] += u64::from(kind == SLOW);
            }
        }
        // Only a flood fills the ring, so no loss can hide a drop in another run.
        let mut missing = 0;
        for (number, (run, kept)) in self.runs.iter().zip(kept).enumerate() {
            assert!(kept == run.faults || run.faults > FLOOD, "{kept} of run {number}: {run:?}");
            missing += run.faults - kept;
        }
        assert!((1..=self.total(0, |it| it.lost)).contains(&missing), "{missing}");
        assert!(self.total(0, |it| it.filtered_in_userspace) > 0);
    }

    /// Returns how many of the wanted hits are neither kept nor lost.
    fn check_hits(&self) -> u64 {
        assert_eq!(self.total(2, |it| it.kept), self.total(2, |it| it.undecided));
        assert_eq!(self.total(1, |it| it.filtered), 0);
        let wanted: u64 = self.runs.iter().map(|run| run.hits).sum();
        wanted.checked_sub(self.total(1, |it| it.kept + it.lost)).unwrap()
    }

    fn check_waits(&self, event: usize) {
        let served = fs::read_to_string(self.sandbox.path("served")).unwrap();
        let servers = BTreeSet::from_iter(served.lines().map(|pid| pid.parse::<u64>().unwrap()));
        let mut slept = BTreeMap::<u64, u64>::new();
        for part in &self.parts {
            let script = self.sandbox.run(&format!("recorder script --json -i {part}")).succeeds();
            for line in script.stdout.lines() {
                let sample: Value = serde_json::from_str(line).unwrap();
                if sample["event"] == "offcpu-time" {
                    let pid = sample["pid"].as_u64().unwrap();
                    assert!(servers.contains(&pid) || line.contains("undecided"), "{line}");
                    *slept.entry(pid).or_default() += sample["period"].as_u64().unwrap();
                }
            }
        }
        let missing = |pid| SLOW_NS.saturating_sub(slept.get(pid).copied().unwrap_or(0));
        let lost = self.total_of_json(&format!("/events/{event}/lost_period"));
        assert!(servers.iter().map(missing).sum::<u64>() <= lost, "{slept:?} of {servers:?}");
        assert!(self.total(event, |it| it.filtered) > 0);
        assert!(self.total_of_json("/side_band_lost") > 0 && self.parts.len() > 10);
    }
}

#[test]
fn amid_faults_nothing_in_a_slow_call_is_dropped() {
    let sandbox = sandbox!();
    let recorded = Recorded::amid_faults(&sandbox, CALLS, false);
    recorded.check_faults();
    recorded.check_waits(3);
    assert_eq!(recorded.check_hits(), 0);
}

#[test]
fn amid_faults_nothing_in_a_slow_call_is_dropped_though_every_process_is_probed_late() {
    let sandbox = sandbox!();
    let recorded = Recorded::amid_faults(&sandbox, CALLS, true);
    recorded.check_faults();
    recorded.check_waits(3);
    let (missing, late) = (recorded.check_hits(), recorded.total_of_json("/probed_late"));
    assert!(missing <= late + recorded.total_of_json("/side_band_lost").min(3), "{missing} {late}");
}

#[test]
fn amid_faults_no_wanted_wait_is_dropped() {
    let sandbox = sandbox!();
    let flags = "-e offcpu-time --filter 'wait >= 115ms, stack == slow_nap'";
    Recorded::amid_faults(&sandbox, flags, false).check_waits(0);
}
