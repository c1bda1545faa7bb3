//! The forms of `-e`, and the sampling rate.

use recorder_tests::faults::{WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::{host, sandbox};

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const CACHE: u32 = 3;
const RAW: u32 = 4;

#[test]
fn the_default_is_cycles_or_else_cpu_clock_and_says_so() {
    let sandbox = sandbox!();
    let expected = if host::has_hardware_counters() { "cycles" } else { "cpu-clock" };
    sandbox.run("recorder record -- spin 100").succeeds().says(&[expected]);
    assert!(sandbox.stats().events.iter().all(|event| event.name.contains(expected)));
    assert!(sandbox.recording().events[0].uses_frequency);
    assert_eq!(sandbox.functions()[0].0, "burn");
}

#[test]
fn software_events_come_repeated_and_in_lists() {
    let sandbox = sandbox!();
    let recording = sandbox.record(
        "-e cpu-clock,task-clock -e faults -e cs,cpu-migrations,minor-faults \
         -e major-faults,alignment-faults,emulation-faults -- true",
    );
    let events: Vec<_> = recording.events.iter().map(|event| (event.pmu, event.config)).collect();
    assert_eq!(events, (0..=9).map(|config| (SOFTWARE, config)).collect::<Vec<_>>());
}

#[test]
fn members_of_a_group_sample_and_share_its_modifiers_and_filter() {
    let sandbox = sandbox!();
    let filter = "addr >= 0x200000000000, addr < 0x300000000000";
    let recording = sandbox.record(&format!(
        "-e '{{page-faults,minor-faults}}:u' --filter '{filter}' -c 1 -- faults -c 1 50 50"
    ));
    for member in 0..2 {
        assert!(recording.events[member].excludes_kernel);
        assert_eq!(sorted_addresses(recording.samples_of(member)), wanted_addresses(0..2, 50));
    }
}

#[test]
fn modifiers_split_user_from_kernel() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e page-faults:u,page-faults:k,page-faults -c 1 -- faults 9 9");
    let in_kernel = |event| recording.samples_of(event).map(|s| s.in_kernel).collect::<Vec<_>>();
    let (user, kernel) = (in_kernel(0), in_kernel(1));
    assert!(user.contains(&false) && !user.contains(&true));
    assert!(kernel.contains(&true) && !kernel.contains(&false));
    assert_eq!(user.len() + kernel.len(), in_kernel(2).len());
    assert_eq!(sandbox.stats().events[0].name, "page-faults:u");
    assert_eq!(sandbox.record("-e page-faults:upp -- true").events[0].precision, 2);
}

#[test]
fn pmu_terms_set_the_config_and_period() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e software/config=2,period=1/u -d -- faults 40 0");
    let event = &recording.events[0];
    assert_eq!((event.pmu, event.config, event.excludes_kernel), (SOFTWARE, 2, true));
    assert_eq!(recording.samples.iter().filter(|s| WANTED.contains(&s.addr)).count(), 40);
}

#[test]
fn hardware_events_are_recorded_where_perf_records_them_and_else_refused_by_name() {
    let sandbox = sandbox!();
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    let events = [
        ("instructions", HARDWARE, 1),
        ("L1-dcache-load-misses", CACHE, 0x10000),
        ("rc0", RAW, 0xc0),
    ];
    for (name, pmu, config) in events {
        let line = format!("record -e {name} -- true");
        let perf_records = sandbox.run(&format!("perf-6.12 {line}")).status.success();
        assert!(!perf_records || host::has_hardware_counters(), "perf records {name}");
        let outcome = sandbox.run(&format!("recorder {line}"));
        if perf_records {
            outcome.succeeds();
            let event = &sandbox.recording().events[0];
            assert_eq!((event.pmu, event.config & 0xffff_ffff), (pmu, config));
        } else {
            outcome.exits_with(1).says(&[&format!("cannot open the event `{name}`")]);
        }
    }
}

#[test]
fn breakpoints_count_each_access_and_take_filters() {
    let sandbox = sandbox!();
    for (event, hits) in [("mem:0x200000000000:w", 30), ("mem:0x200000000000/8:rw", 42)] {
        let recording = sandbox.record(&format!("-e {event} -c 1 -- watched 30 12"));
        assert_eq!(recording.samples.len(), hits, "{event}");
    }
    sandbox.record("-e mem:0x200000000000:w -c 1 --filter 'addr == 0' -- watched 30 12");
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.filtered, event.count), (0, 30, Some(30)));
}

#[test]
fn the_rate_is_a_frequency_or_a_period() {
    let sandbox = sandbox!();
    for (flag, uses_frequency, value) in [("-F", true, 997), ("-c", false, 250_000)] {
        let recording = sandbox.record(&format!("-e cpu-clock {flag} {value} -- spin 50"));
        let event = &recording.events[0];
        assert_eq!((event.uses_frequency, event.period_or_frequency), (uses_frequency, value));
        assert!(!recording.samples.is_empty());
    }
}
