//! Other tools read the recordings.

use std::fs::File;
use std::io::BufReader;

use linux_perf_data::linux_perf_event_reader::EventRecord;
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use recorder_tests::faults::{KEEP_WANTED, wanted_addresses};
use recorder_tests::sandbox;
use recorder_tests::stats::{BY_FUNCTION, parse_functions};

const WORKLOAD: &str = "faults -t 1 -c 1 200 300";

#[test]
fn perf_report_finds_the_symbols_and_counts() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("-e page-faults -c 1 -- {WORKLOAD}"));
    for perf in sandbox.perfs() {
        let functions = parse_functions(&sandbox.perf(perf, &format!("report {BY_FUNCTION}")));
        assert_eq!(functions[..2], [("touch_other".into(), 900), ("touch_wanted".into(), 600)]);
    }
}

#[test]
fn perf_reads_exactly_the_kept_samples() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} -- {WORKLOAD}"));
    for perf in sandbox.perfs() {
        // perf 6.1 takes filter drops for losses, and warns of them.
        let read = |arguments: &str| match perf {
            "perf-6.1" => sandbox.run(&format!("{perf} {arguments}")).succeeds().stdout,
            _ => sandbox.perf(perf, arguments),
        };
        let functions = parse_functions(&read(&format!("report {BY_FUNCTION}")));
        assert_eq!(functions, [("touch_wanted".into(), 600)], "{perf}");
        let mut addresses = Vec::new();
        for line in read("script -F comm,addr,ip,sym").lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            let ["faults", address, .., "touch_wanted"] = words[..] else { panic!("{line}") };
            addresses.push(u64::from_str_radix(address, 16).unwrap());
        }
        addresses.sort_unstable();
        assert_eq!(addresses, wanted_addresses(0..3, 200), "{perf}");
    }
}

#[test]
fn perf_shows_the_drops() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} -- {WORKLOAD}"));
    let filtered = sandbox.stats().only_event().filtered;
    for perf in sandbox.perfs() {
        let label = if perf == "perf-6.1" { "LOST_SAMPLES" } else { "LOST_SAMPLES (BPF)" };
        let stats = sandbox.run(&format!("{perf} report --stats")).succeeds().stdout;
        let stats = stats.split_whitespace().collect::<Vec<_>>().join(" ") + " ";
        let expected = format!("page-faults stats: SAMPLE events: 600 {label} events: {filtered} ");
        assert!(stats.contains(&expected), "{perf}: {stats}");
    }
}

#[test]
fn perf_lists_the_build_id() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("-e page-faults -c 1 -- {WORKLOAD}"));
    let notes = sandbox.run("readelf -n bin/faults").succeeds().stdout;
    let build_id = notes.lines().find_map(|line| line.trim().strip_prefix("Build ID: ")).unwrap();
    for perf in sandbox.perfs() {
        let list = sandbox.perf(perf, "buildid-list");
        let listed = |line: &str| line.starts_with(build_id) && line.ends_with("/faults");
        assert!(list.lines().any(listed), "{perf} lacks {build_id}:\n{list}");
    }
}

#[test]
fn perf_follows_call_chains() {
    let sandbox = sandbox!(Paired);
    sandbox.record("-e cpu-clock:u -g -- spin 100");
    for perf in sandbox.perfs() {
        let script = sandbox.perf(perf, "script -F ip,sym");
        let frames: Vec<_> =
            script.lines().filter_map(|line| line.split(' ').next_back()).collect();
        // A leaf function may have no frame of its own, which hides its direct caller.
        let frames = frames.join(" ").replace("burn burn_for", "burn");
        assert!(frames.contains("burn main"), "{perf}: {script}");
    }
}

#[test]
fn perf_describes_the_header() {
    let sandbox = sandbox!(Paired);
    sandbox.record("-e '{page-faults,minor-faults}' -- true");
    let release = recorder_tests::host::kernel_setting("osrelease");
    for perf in sandbox.perfs() {
        let header = sandbox.perf(perf, "report --header-only");
        for expected in [&release, std::env::consts::ARCH, "{page-faults,minor-faults}", "# group:"]
        {
            assert!(header.contains(expected), "{perf} lacks {expected}:\n{header}");
        }
    }
}

#[test]
fn the_linux_perf_data_crate_reads_every_record() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} -g -- {WORKLOAD}"));
    let file = BufReader::new(File::open(sandbox.path("perf.data")).unwrap());
    let PerfFileReader { mut perf_file, mut record_iter } =
        PerfFileReader::parse_file(file).unwrap();
    assert_eq!(perf_file.event_attributes()[0].name(), Some("page-faults"));
    assert_eq!(perf_file.arch().unwrap(), Some(std::env::consts::ARCH));
    let mut addresses = Vec::new();
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        match record {
            PerfFileRecord::EventRecord { attr_index, record } => {
                if let EventRecord::Sample(sample) = record.parse().unwrap() {
                    assert_eq!(attr_index, 0);
                    addresses.push(sample.addr.unwrap());
                }
            }
            PerfFileRecord::UserRecord(record) => drop(record.parse().unwrap()),
        }
    }
    addresses.sort_unstable();
    assert_eq!(addresses, wanted_addresses(0..3, 200));
}
