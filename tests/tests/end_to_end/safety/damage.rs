//! Truncated, unfinished and mutated files, and `repair`.

use std::collections::HashSet;
use std::fs;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::process::{Outcome, Signal, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{assert_all_readers_count, perf_output, samples_by_perf, samples_by_recorder, seeded};

/// Returns the bytes of three recordings: a plain file, a compressed file and one in pipe mode.
fn recordings(sandbox: &Sandbox) -> [Vec<u8>; 3] {
    ["-o out", "-z -o out", "-o - > out"].map(|output| {
        let line = format!("recorder record -e page-faults:u -c 1 -g -m 64 {output} faults 3000 0");
        sandbox.run(&line).succeeds();
        fs::read(sandbox.path("out")).unwrap()
    })
}

/// Runs a command on `bytes` under a memory limit. It may refuse them, but must not crash.
#[track_caller]
fn read(sandbox: &Sandbox, command: &str, bytes: &[u8]) -> Outcome {
    fs::write(sandbox.path("damaged"), bytes).unwrap();
    let outcome = sandbox.run(&format!("prlimit --data=500000000 recorder {command} -i damaged"));
    let Outcome { status, stderr, .. } = &outcome;
    assert!(matches!(status.code(), Some(0 | 1)), "{command}: {status}\n{stderr}");
    assert!(!stderr.contains("panicked"), "{command}: {stderr}");
    outcome
}

/// Repairs `file`. Returns the number of samples in the result, on which recorder and perf must
/// agree.
#[track_caller]
fn repair(sandbox: &Sandbox, file: &str) -> usize {
    sandbox.run(&format!("recorder repair -i {file} -o repaired")).succeeds();
    let samples = samples_by_recorder(sandbox, "repaired");
    for perf in sandbox.perfs() {
        assert_eq!(samples_by_perf(sandbox, perf, "repaired"), samples, "{perf}");
    }
    samples
}

#[test]
fn a_cut_file_gives_a_prefix_of_its_samples_and_one_warning() {
    let sandbox = sandbox!(Paired);
    let (mut random, command) = (seeded(), "script -F tid,time");
    for bytes in recordings(&sandbox) {
        let whole = read(&sandbox, command, &bytes).succeeds().stdout;
        let known: HashSet<_> = whole.lines().collect();
        let mut cuts: Vec<_> = (0..25).map(|_| random.usize(..bytes.len())).collect();
        cuts.extend([0, 7, 16, 103, 104, bytes.len() - 1]);
        cuts.sort_unstable();
        let mut most = 0;
        for cut in cuts {
            let Outcome { status, stdout, stderr, .. } = read(&sandbox, command, &bytes[..cut]);
            let samples = stdout.lines().count();
            assert!(samples >= most && stdout.lines().all(|line| known.contains(line)), "{cut}");
            most = samples;
            if samples > 0 {
                assert!(status.success(), "{cut}: {stderr}");
                let told = stderr.matches(&format!("; {samples} samples were read")).count();
                assert_eq!(told, 1, "{cut} of {}: {stderr}", bytes.len());
            }
        }
        assert_eq!(most, whole.lines().count());
    }
}

#[test]
fn mutated_files_crash_no_command() {
    const COMMANDS: [&str; 4] = ["report", "script", "report --stats --json", "repair -o repaired"];
    let sandbox = sandbox!(Paired);
    let mut random = seeded();
    for original in recordings(&sandbox) {
        for command in COMMANDS.repeat(10) {
            let mut bytes = original.clone();
            for _ in 0..random.usize(1..6) {
                // The header, the attributes and the mappings lie near the start.
                let reach = random.choice([104, 1000, 4000, usize::MAX]).unwrap();
                let at = random.usize(..reach.min(bytes.len() - 8)) & !3;
                let values = [0, 1, u64::MAX, 1 << 63, 1 << 31, random.u64(..)];
                let value = random.choice(values).unwrap().to_le_bytes();
                let len = random.usize(1..=8);
                bytes[at..at + len].copy_from_slice(&value[..len]);
            }
            read(&sandbox, command, &bytes);
        }
    }
}

#[test]
fn what_is_no_recording_gets_a_plain_error() {
    let sandbox = sandbox!(Paired);
    for command in ["report", "script", "repair -o repaired"] {
        let outcome = read(&sandbox, command, &b"some text\n".repeat(50)).exits_with(1);
        assert_eq!(outcome.says(&["damaged"]).stderr.lines().count(), 1);
    }
    assert!(!sandbox.path("repaired").exists());
}

#[test]
fn repair_makes_a_cut_file_acceptable_to_perf() {
    let sandbox = sandbox!(Paired);
    for bytes in recordings(&sandbox) {
        fs::write(sandbox.path("cut"), &bytes[..bytes.len() * 9 / 10]).unwrap();
        let readable = samples_by_recorder(&sandbox, "cut");
        assert!(readable > 0);
        assert_eq!(repair(&sandbox, "cut"), readable);
    }
}

#[test]
fn repair_keeps_the_ledger_and_symbols_of_a_whole_file() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} -- faults 70 70"));
    assert_eq!(repair(&sandbox, "perf.data"), 70);
    assert_all_readers_count(&sandbox, "repaired", 70);
    super::stats_of(&sandbox, "repaired").only_event().assert_balanced();
}

/// Starts the command `record`, and kills it once its output file, `killed`, has samples.
fn kill_once_written(sandbox: &Sandbox, record: &str, flags: &str) {
    let _ = fs::remove_file(sandbox.path("killed"));
    let line = format!("unshare --mount {record} -o killed -m 16 {flags} -- faults -g 20000 0");
    let mut recorder = Gated::new(sandbox.spawn(&line));
    recorder.work();
    wait_until("a sample is written", || {
        !sandbox.run("recorder script -F tid -i killed").stdout.is_empty()
    });
    recorder.process.signal(Signal::KILL);
    recorder.process.wait();
}

#[test]
fn repair_rescues_what_a_killed_perf_left() {
    let sandbox = sandbox!(Paired);
    for perf in sandbox.perfs() {
        for event in ["page-faults:u", "syscalls:sys_enter_madvise -m 1"] {
            let record = format!("{perf} record -N --no-bpf-event");
            kill_once_written(&sandbox, &record, &format!("-c 1 -e {event}"));
            sandbox.run("recorder report -i killed").succeeds().says(&["samples were read"]);
            assert_eq!(repair(&sandbox, "killed"), samples_by_recorder(&sandbox, "killed"));
        }
        let fields = perf_output(&sandbox, perf, "script -i repaired");
        assert!(fields.contains("len_in: 0x"), "{fields}");
    }
}

#[test]
fn a_killed_tracepoint_recording_keeps_its_fields() {
    let sandbox = sandbox!(Paired);
    kill_once_written(&sandbox, "recorder record", "-e syscalls:sys_enter_madvise");
    assert!(repair(&sandbox, "killed") > 0);
    for perf in sandbox.perfs() {
        let fields = perf_output(&sandbox, perf, "script -i repaired");
        assert!(fields.contains("len_in: 0x"), "{fields}");
    }
}
