//! The flags that add to what is recorded.

use recorder_tests::faults::{KEEP_WANTED, WANTED};
use recorder_tests::perf_data::{field, kind};
use recorder_tests::{host, sandbox};
use rustix::time::ClockId;

#[test]
fn each_flag_adds_its_field_and_perf_still_reads_the_file() {
    let sandbox = sandbox!(Paired);
    let flags = [
        ("-g", field::CALLCHAIN),
        ("-d", field::ADDR),
        ("-d", field::DATA_SRC),
        ("-W", field::WEIGHT | field::WEIGHT_STRUCT),
        ("-P", field::PERIOD),
        ("--sample-cpu", field::CPU),
        ("--phys-data", field::PHYS_ADDR),
        ("--data-page-size", field::DATA_PAGE_SIZE),
        ("--code-page-size", field::CODE_PAGE_SIZE),
        ("--all-cgroups", field::CGROUP),
        ("--transaction", field::TRANSACTION),
        ("--user-regs", field::REGS_USER),
        ("--intr-regs", field::REGS_INTR),
    ];
    let record = |flags: &str| sandbox.record(&format!("-e minor-faults -c 1 {flags} -- true"));
    let plain = record("-T");
    assert!(plain.events[0].has(field::TIME));
    for (flag, field) in flags {
        assert!(!plain.events[0].has(field), "{flag} is on by default");
        assert!(record(flag).events[0].has(field), "{flag}");
    }
    let mut all: Vec<_> = flags.iter().map(|(flag, _)| *flag).collect();
    all.dedup();
    let everything = record(&all.join(" "));
    assert!(everything.records_of(kind::CGROUP).count() > 0);
    for perf in sandbox.perfs() {
        assert_eq!(sandbox.perf(perf, "script -F tid").lines().count(), everything.samples.len());
    }
}

#[test]
fn memory_fields_describe_the_touched_page() {
    let sandbox = sandbox!(Paired);
    let flags = "-e minor-faults -c 1 -d --phys-data --data-page-size";
    let recording = sandbox.record(&format!("{flags} -- faults 20 0"));
    let touched = recording.samples.iter().filter(|sample| WANTED.contains(&sample.addr));
    let pages: Vec<_> =
        touched.map(|sample| (sample.data_page_size, sample.phys_addr != 0)).collect();
    assert_eq!(pages, [(rustix::param::page_size() as u64, true); 20]);
}

#[test]
fn named_registers_are_recorded_in_the_kernels_order() {
    if !cfg!(target_arch = "x86_64") {
        return host::not_applicable("names x86 registers");
    }
    let sandbox = sandbox!(Paired);
    let flags = "--user-regs=ip,di --intr-regs=ip";
    let recording = sandbox.record(&format!("{KEEP_WANTED} {flags} -- faults 20 0"));
    assert_eq!(recording.samples.len(), 20);
    for sample in &recording.samples {
        // The page is the first argument of the function that touches it.
        assert_eq!(sample.user_registers, [sample.addr, sample.ip]);
        assert_eq!(sample.interrupt_registers, [sample.ip]);
    }
}

#[test]
fn times_are_monotonic_unless_another_clock_is_named() {
    let sandbox = sandbox!(Paired);
    for (flag, clock) in [("", ClockId::Monotonic), ("-k realtime", ClockId::Realtime)] {
        let start = host::now(clock);
        let recording = sandbox.record(&format!("-e page-faults -c 1 {flag} -- true"));
        assert!((start..host::now(clock)).contains(&recording.samples[0].time), "{flag}");
        assert!(recording.events.iter().all(|event| event.clock == Some(clock as u32)));
    }
}

#[test]
fn context_switches_are_recorded_on_request() {
    let sandbox = sandbox!(Paired);
    let switches = |flag: &str| {
        let recording = sandbox.record(&format!("-e page-faults {flag} -- sleep 0.05"));
        assert!(recording.events.last().unwrap().is_dummy());
        recording.records_of(kind::SWITCH).count()
    };
    assert_eq!(switches(""), 0);
    assert!(switches("--switch-events") >= 2);
    for perf in sandbox.perfs() {
        assert!(sandbox.perf(perf, "script --show-switch-events").contains("PERF_RECORD_SWITCH"));
    }
}
