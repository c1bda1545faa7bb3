//! With a filter, stacks are walked only after the filter has run. The file must not show the
//! difference.

use recorder_tests::faults::{KEEP_WANTED, WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::perf_data::{PerfData, Sample};
use recorder_tests::{host, sandbox};
use rustix::time::ClockId;

use super::{read, record_stopped};

const FILTER_FIRST: &str = "the filter runs first";
const REGISTERS: &str = if cfg!(target_arch = "aarch64") { "pc,sp" } else { "ip,sp" };
const KERNEL_MARKER: u64 = -128_i64 as u64;

/// Formats samples without the fields in which two events must differ, and sorts them so that the
/// order of the rings does not matter.
fn comparable<'a>(samples: impl Iterator<Item = &'a Sample>) -> Vec<String> {
    let text =
        |sample: &Sample| format!("{:x?}", Sample { event: 0, id: 0, time: 0, ..sample.clone() });
    let mut texts: Vec<_> = samples.map(text).collect();
    texts.sort();
    texts
}

#[track_caller]
fn assert_twins(recording: &PerfData, is_kept: impl Fn(&Sample) -> bool) {
    assert_eq!(recording.events[0].sample_type, recording.events[1].sample_type);
    let relayed = comparable(recording.samples_of(0));
    let plain = comparable(recording.samples_of(1).filter(|sample| is_kept(sample)));
    assert_eq!(relayed.len(), plain.len());
    relayed.iter().zip(&plain).for_each(|(relayed, plain)| assert_eq!(relayed, plain));
}

#[test]
fn they_equal_plain_samples_field_by_field() {
    let sandbox = sandbox!();
    let page_size = if host::kernel_is_at_least(5, 11) { "--code-page-size" } else { "" };
    let extras =
        format!("-P --user-regs={REGISTERS} --intr-regs={REGISTERS} {page_size} --all-cgroups -W");
    for fields in ["", &extras] {
        let events = format!("{KEEP_WANTED} -e page-faults -g --sample-cpu {fields}");
        let line = format!("recorder record -v {events} -- faults -t 1 -c 1 100 100");
        sandbox.run(&line).succeeds().says(&[FILTER_FIRST]);
        let recording = sandbox.recording();
        assert_eq!(sorted_addresses(recording.samples_of(0)), wanted_addresses(0..3, 100));
        assert!(recording.samples_of(0).all(|sample| sample.callchain.len() > 3));
        assert_twins(&recording, |sample| WANTED.contains(&sample.addr));
        sandbox.stats().events[0].assert_balanced();
    }
}

#[test]
fn they_have_the_same_kernel_frames() {
    let sandbox = sandbox!();
    let events = "-e page-faults --filter 'addr > 0' -e page-faults -c 1 -d -g";
    let recording =
        sandbox.record(&format!("{events} -- dd if=/dev/zero of=/dev/null bs=1M count=1"));
    let in_kernel = |sample: &&Sample| sample.callchain[0] == KERNEL_MARKER;
    assert!(recording.samples_of(0).filter(in_kernel).count() > 100);
    assert_twins(&recording, |sample| sample.addr > 0);
}

#[test]
fn a_timer_keeps_its_period_and_its_stack() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e cpu-clock -F 2000 -g --filter 'sym == burn' -- spin 100");
    assert!(recording.samples.len() > 20);
    assert!(recording.samples.iter().all(|it| it.period == 500_000 && it.callchain[1] == it.ip));
    assert_eq!(sandbox.functions(), [("burn".to_owned(), recording.samples.len() as u64)]);
}

#[test]
fn they_follow_the_chosen_clock_and_perf_names_them() {
    let sandbox = sandbox!();
    for (name, clock) in [("monotonic", ClockId::Monotonic), ("realtime", ClockId::Realtime)] {
        let start = host::now(clock);
        let workload = "sh -c 'faults 50 50; exec faults 50 50'";
        let line = format!("recorder record -v -k {name} {KEEP_WANTED} -g -- {workload}");
        sandbox.run(&line).succeeds().says(&[FILTER_FIRST]);
        let during = start..host::now(clock);
        assert!(sandbox.recording().samples.iter().all(|sample| during.contains(&sample.time)));
        for perf in sandbox.perfs() {
            let script = read(&sandbox, perf, "script -F ip,sym");
            for function in [" touch_wanted", " main"] {
                assert_eq!(script.lines().filter(|line| line.ends_with(function)).count(), 100);
            }
        }
    }
}

#[test]
fn the_ledger_is_exact_when_the_ring_overflows() {
    let sandbox = sandbox!();
    record_stopped(&sandbox, &format!("-m 1 -g {KEEP_WANTED}"), "faults -t 1 -c 2 1000 1000");
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.kept > 0 && event.lost > 3000, "{event:?}");
    assert_eq!(event.kept + event.lost, 4000);
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), event.kept)]);
}

#[test]
fn the_plain_path_takes_over_and_says_why() {
    let sandbox = sandbox!();
    for (flags, reason) in [
        ("-e page-faults:p", "precise"),
        ("-e page-faults --phys-data", "data address"),
        ("-e page-faults --filter 'time > 0'", "`time`"),
    ] {
        let line = format!("recorder record {flags} {} -c 1 -d -g -- faults 20 20", super::WANTED);
        let quiet = sandbox.run(&line).succeeds();
        assert!(!quiet.stderr.contains("plain path"), "{}", quiet.stderr);
        sandbox
            .run(&line.replace("record ", "record -v "))
            .succeeds()
            .says(&["plain path", reason]);
        let recording = sandbox.recording();
        assert_eq!(sorted_addresses(&recording.samples), wanted_addresses(0..1, 20));
        assert!(recording.samples.iter().all(|sample| sample.callchain.len() > 3));
    }
}
