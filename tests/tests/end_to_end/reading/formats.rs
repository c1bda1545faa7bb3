//! Every variant of the perf.data format.

use std::fs;

use recorder_tests::perf_data::field;
use recorder_tests::sandbox;

use super::builder::*;
use super::{has_tools, json, lines, shell, squeezed};

const READ: u64 = 1 << 4;
const RAW: u64 = 1 << 10;
const BRANCH_STACK: u64 = 1 << 11;
const STACK_USER: u64 = 1 << 13;

#[test]
fn byte_orders_magics_and_attr_sizes_read_alike() {
    let sandbox = sandbox!();
    let expected = [
        "app 100/101 [003] 1.000000: 7 cpu-clock:",
        "1204 leaf",
        "1008 main",
        "app 100/100 [000] 2.000000: 1 page-faults:",
        "ffffffff81000110 handle_fault",
        "1100 work",
    ];
    let shapes = [(false, 64, 4), (true, 72, 4), (true, 96, 8), (false, 144, 8), (false, 256, 8)];
    for (old_magic, attr_size, long_size) in shapes {
        for big_endian in [false, true] {
            let events = [0, 2].map(|config| Event { config, ..Event::default() }).into();
            let shape = Recording::default();
            let shape = Recording { big_endian, old_magic, attr_size, long_size, events, ..shape };
            let mut recording = shape.with_names(&sandbox);
            let stack = [KERNEL_FRAMES, KERNEL_TEXT + 0x110, USER_FRAMES, WORK];
            recording.sample(Sample { event: 1, ..Sample::at(2 * SECOND, &stack) });
            recording.fork(1, PID, 101);
            let first = Sample::at(SECOND, &[LEAF + 4, MAIN + 8]);
            recording.sample(Sample { tid: 101, cpu: 3, period: 7, ..first });
            recording.save(&sandbox);
            for file in ["perf.data", "pipe.data"] {
                let case = format!("{file}, attr size {attr_size}, big-endian {big_endian}");
                let fields = "comm,pid,tid,cpu,time,period,event,ip,sym";
                let printed = lines(&sandbox, &format!("script -i {file} {NAMES} -F {fields}"));
                // Remove the `:HG` suffix of events that exclude neither host nor guest.
                let printed: Vec<_> = printed.iter().map(|line| line.replace(":HG", "")).collect();
                assert_eq!(printed, expected, "{case}");
                let header = sandbox.run(&format!("recorder report -i {file} --header-only"));
                assert!(header.stdout.contains("hostname : made-up\n# arch : x86_64"), "{case}");
            }
        }
    }
}

#[test]
fn registers_are_found_behind_raw_data_branches_and_stack_dumps() {
    let sandbox = sandbox!();
    for big_endian in [false, true] {
        let more_fields = RAW | BRANCH_STACK | field::REGS_USER | STACK_USER | field::REGS_INTR;
        let events = vec![Event { more_fields, registers: 0b101, ..Event::default() }];
        let mut recording = Recording { big_endian, events, ..Recording::default() };
        let tail = (recording.bytes().number(4, 12).raw(b"twelve bytes"))
            .words(&[2, MAIN, WORK, 0, WORK, LEAF, 0])
            .words(&[2, 0xa1, 0xc1])
            .words(&[16, 0, 0, 16])
            .words(&[2, 0xa2, 0xc2]);
        recording.sample(Sample { tail: &tail.bytes, ..Sample::at(1, &[MAIN]) });
        recording.save(&sandbox);
        assert_eq!(lines(&sandbox, "script -F uregs"), ["ABI:2 AX:0xa1 CX:0xc1"]);
        assert_eq!(lines(&sandbox, "script -F iregs"), ["ABI:2 AX:0xa2 CX:0xc2"]);
    }
}

#[test]
fn a_leader_sample_counts_for_each_member_that_advanced() {
    const GROUP_WITH_IDS_AND_TIME: u64 = 0b1101;
    let sandbox = sandbox!();
    for big_endian in [false, true] {
        let read_format = GROUP_WITH_IDS_AND_TIME;
        let event = |config| Event { config, more_fields: READ, read_format, ..Event::default() };
        let events = vec![event(0), event(2)];
        let mut recording = Recording { big_endian, events, ..Recording::default() };
        for (time, leader, member) in [(1, 100, 5), (2, 250, 5), (3, 300, 12)] {
            let counters = &[2, time, leader, 1, member, 2];
            recording.sample(Sample { counters, ..Sample::at(time, &[MAIN]) });
        }
        recording.save(&sandbox);
        assert_eq!(lines(&sandbox, "script -F period"), ["100", "5", "150", "50", "7"]);
        let events = sandbox.stats().events;
        let totals: Vec<_> = events.iter().map(|event| (event.kept, event.kept_period)).collect();
        assert_eq!(totals, [(3, 300), (2, 12)]);
    }
}

#[test]
fn deferred_user_frames_join_their_samples() {
    const DEFERRED: u64 = -640i64 as u64;
    let sandbox = sandbox!();
    let events = vec![Event { flags: 1 << 38, ..Event::default() }];
    let mut recording = Recording { events, ..Recording::default() }.with_names(&sandbox);
    for (time, cookie) in [(1, 77), (2, 77), (4, 78)] {
        recording.sample(Sample::at(time, &[KERNEL_FRAMES, KERNEL_TEXT + 0x100, DEFERRED, cookie]));
    }
    recording.side_band(22, 2, 3, PID, recording.bytes().words(&[77, 2, WORK, MAIN]));
    recording.save(&sandbox);
    assert_eq!(
        lines(&sandbox, &format!("report {NAMES} --no-children -s sym -g folded,count")),
        ["100.00% [k] handle_fault", "2 handle_fault;work;main", "1 handle_fault"]
    );
}

#[test]
fn what_is_unknown_is_skipped_and_counted() {
    let sandbox = sandbox!();
    let mut recording = Recording::default();
    recording.features.push((200, "from the future"));
    recording.sample(Sample::at(1, &[MAIN]));
    recording.side_band(50, 0, 2, PID, recording.bytes());
    recording.record(120, 0, &recording.bytes().words(&[1, 2, 3]));
    recording.record(71, 0, &recording.bytes().words(&[200_000, 0, 0, 0, 0]));
    recording.data.extend(vec![9; 200_000]);
    recording.sample(Sample::at(3, &[MAIN]));
    recording.save(&sandbox);
    for file in ["perf.data", "pipe.data"] {
        let stats = json(&sandbox, &format!("report --stats -i {file}"));
        let records = &stats["records"];
        assert_eq!(
            [&records["SAMPLE"], &records["UNKNOWN"], &stats["skipped_features"]],
            [2, 2, 1]
        );
        let notices = ["2 records of unknown type", "200000 bytes of AUX trace"];
        sandbox.run(&format!("recorder report -i {file}")).succeeds().says(&notices);
    }
}

#[test]
fn records_straddle_compressed_records_of_both_types() {
    let sandbox = sandbox!();
    for kind in [81, 83] {
        let mut recording = Recording::default();
        (1..=50).for_each(|time| recording.sample(Sample::at(time, &[MAIN])));
        // One zstd frame that never ends, made of stored blocks.
        let mut stream = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0x50];
        for block in std::mem::take(&mut recording.data).chunks(101) {
            stream.extend(Bytes::default().number(3, (block.len() as u64) << 3).raw(block).bytes);
        }
        for part in stream.chunks(333) {
            let body = match kind {
                81 => recording.bytes().raw(part),
                _ => recording.bytes().words(&[part.len() as u64]).text(part),
            };
            recording.record(kind, 0, &body);
        }
        recording.save(&sandbox);
        assert_eq!(sandbox.stats().only_event().kept, 50);
    }
}

#[test]
fn perfs_compressed_threaded_and_piped_recordings_are_read() {
    let sandbox = sandbox!();
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    let record = "perf-6.12 record -N --no-bpf-event -e page-faults -c 1";
    let (workload, report) = ("faults -c 1 3000 4000", "recorder report -n --sort sym");
    let to_file = ["-z", "--threads", "--threads -z"]
        .map(|flags| format!("{record} {flags} -o out -- {workload}; {report} -i out; rm -r out"));
    let piped = ["", "-z"].map(|flags| format!("{record} {flags} -o - {workload} | {report} -i -"));
    for commands in to_file.iter().chain(&piped) {
        let outcome = shell(&sandbox, commands);
        let expected = [("touch_other".to_owned(), 8000), ("touch_wanted".to_owned(), 6000)];
        let functions = recorder_tests::stats::parse_functions(&outcome.stdout);
        assert_eq!(functions[..2], expected, "{commands}");
        assert!(!outcome.stderr.contains("recorder:"), "{commands}: {}", outcome.stderr);
    }
}

#[test]
fn a_damaged_file_gives_what_is_readable_or_a_plain_error() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    (1..=10).for_each(|time| recording.sample(Sample::at(time, &[LEAF, WORK, MAIN])));
    let (file, pipe) = (recording.as_file(), recording.as_pipe());
    fs::write(sandbox.path("perf.data"), &pipe[..pipe.len() - 5]).unwrap();
    sandbox.run("recorder report").succeeds().says(&["cut short", "9 samples were read"]);

    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..200 {
        let mut bytes = [&file, &pipe][round % 2].clone();
        for _ in 0..6 {
            let index = random.usize(8..bytes.len());
            bytes[index] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        fs::write(sandbox.path("perf.data"), bytes).unwrap();
        let command = ["report", "script"][round / 2 % 2];
        let outcome = sandbox.run(&format!("recorder {command} {NAMES}"));
        assert!(matches!(outcome.status.code(), Some(0 | 1)), "round {round}: {outcome:?}");
    }
}

/// Files of format version 1 have to stay readable, with these exact figures.
#[test]
fn the_first_format_keeps_its_ledger() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("perf.data"), include_bytes!("../../../fixtures/format-1.data"))
        .unwrap();
    let stats = sandbox.stats();
    assert_eq!((stats.finished, stats.side_band_lost), (true, 0));
    let event = stats.only_event();
    assert_eq!(event.name, "page-faults");
    assert_eq!(event.filter.as_deref(), Some("addr >= 0x200000000000, addr < 0x300000000000"));
    assert_eq!([event.kept, event.filtered, event.lost, event.throttled], [20, 59, 0, 0]);
    assert_eq!([event.kept_period, event.filtered_period], [20, 59]);
    assert_eq!(event.count, Some(79));
}

#[test]
fn a_slow_read_draws_progress_on_a_terminal_only() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["python3"]) {
        return;
    }
    let mut recording = Recording::default().with_names(&sandbox);
    (1..=50_000).for_each(|time| {
        recording.sample(Sample::at(time, &[MAIN]));
        recording.end_round();
    });
    recording.save(&sandbox);
    // The pipe's reader sleeps, which makes recorder's read of the file slow.
    let slow = "recorder script -F tid,time | { read line; sleep 0.7; wc -l; }";
    let on_terminal =
        format!("TERM=xterm python3 -c \"import pty; pty.spawn(['sh', '-c', '{slow}'])\"");
    assert!(shell(&sandbox, &on_terminal).stdout.contains("reading"));
    let plain = shell(&sandbox, slow);
    assert_eq!((squeezed(&plain.stdout), plain.stderr.as_str()), (vec!["49999".into()], ""));
}
