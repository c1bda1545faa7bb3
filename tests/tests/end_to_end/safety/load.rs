//! Many tasks, and more samples than the output can take. The ledger always balances.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};

use super::assert_all_readers_count;

const BY_NAME: &str = "-e page-faults -c 1 --filter 'sym == touch_wanted'";
/// Rings that hold all that these tests record, so that nothing is lost on a busy host.
const LARGE_RINGS: &str = "-m 8M --side-band-pages 4M";

#[track_caller]
fn assert_each_task_was_sampled(sandbox: &Sandbox, tasks: u64) {
    sandbox.stats().only_event().assert_balanced();
    assert_all_readers_count(sandbox, "perf.data", tasks);
}

#[test]
fn two_thousand_threads_started_or_attached_to() {
    let sandbox = sandbox!(Alone);
    let line = format!("recorder record {BY_NAME} {LARGE_RINGS} -- crowd threads 2000");
    sandbox.run(&line).succeeds();
    assert_each_task_was_sampled(&sandbox, 2000);

    let mut crowd = Gated::new(sandbox.spawn("crowd threads 2000"));
    let recorder = sandbox.attach(&format!("{KEEP_WANTED} {LARGE_RINGS} -p {}", crowd.tids[0]));
    crowd.work();
    recorder.finish().succeeds();
    assert_each_task_was_sampled(&sandbox, 2000);
}

#[test]
fn ten_thousand_short_processes() {
    let sandbox = sandbox!(Alone);
    let line = format!("recorder record {BY_NAME} {LARGE_RINGS} -- crowd processes 10000");
    sandbox.run(&line).succeeds();
    assert_each_task_was_sampled(&sandbox, 10_000);
}

#[test]
fn a_stalled_output_costs_counted_samples_and_bounded_memory() {
    let sandbox = sandbox!(Alone);
    sandbox.run("mkfifo out").succeeds();
    // 8 KiB for each sample, 400 MiB in all.
    let flags = "-e page-faults:u -c 1 --call-graph dwarf --keep-stacks -o out";
    let process = sandbox.spawn(&format!("recorder record {flags} -- faults -g 50000 0"));
    let mut pipe = File::open(sandbox.path("out")).unwrap();
    let mut recorder = Gated::new(process);
    recorder.work();
    let peak = recorder.process.thread_status("VmHWM").remove(0);
    assert!(peak.trim_end_matches(" kB").parse::<u64>().unwrap() < 100 << 10, "{peak}");
    let mut file = File::create(sandbox.path("perf.data")).unwrap();
    let copier = std::thread::spawn(move || io::copy(&mut pipe, &mut file).unwrap());
    recorder.process.finish().succeeds().says(&["samples were lost"]);
    copier.join().unwrap();
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert!(event.kept > 0 && event.lost > 40_000, "{event:?}");
}

/// Records the commands, one on each of two CPUs, through a pipe that takes 30 MB a second at most.
/// Returns the CPU of each sample, in order, and the CPUs.
fn record_through_a_slow_pipe(
    sandbox: &Sandbox,
    commands: [&str; 2],
) -> Option<(Vec<u64>, [u64; 2])> {
    let &[first, second, ..] = &host::cpus()[..] else {
        host::not_applicable("needs two CPUs");
        return None;
    };
    sandbox.run("mkfifo out").succeeds();
    let flags = "-e page-faults:u -c 1 --sample-cpu --call-graph dwarf --keep-stacks -m 1M -o out";
    let both =
        format!("taskset -c {first} {} & taskset -c {second} {}; wait", commands[0], commands[1]);
    let recorder = sandbox.spawn(&format!("recorder record {flags} -- sh -c '{both}'"));
    let mut pipe = File::open(sandbox.path("out")).unwrap();
    let mut file = File::create(sandbox.path("perf.data")).unwrap();
    while io::copy(&mut (&mut pipe).take(300_000), &mut file).unwrap() > 0 {
        std::thread::sleep(Duration::from_millis(10));
    }
    recorder.finish().succeeds().says(&["samples were lost"]);
    sandbox.stats().only_event().assert_balanced();
    let cpus = sandbox.run("recorder script -G -F cpu").succeeds().stdout;
    let cpus = cpus.lines().map(|line| line.trim().trim_matches(['[', ']']).parse().unwrap());
    Some((cpus.collect(), [first, second]))
}

#[test]
fn behind_a_slow_output_no_cpu_starves() {
    let sandbox = sandbox!(Alone);
    let flood = "timeout 2 frequent_faults 1000000000";
    let Some((samples, cpus)) = record_through_a_slow_pipe(&sandbox, [flood; 2]) else { return };
    // Skip the first samples: the queue holds about 4,000 before it is full.
    let [first, second] = cpus.map(|cpu| samples[5000..].iter().filter(|&&it| it == cpu).count());
    assert!(first < 3 * second && second < 3 * first, "{first} and {second}");
}

#[test]
fn behind_a_slow_output_a_quiet_cpu_loses_its_share_too() {
    let sandbox = sandbox!(Alone);
    // The quiet CPU takes about 1,500 faults. They come a few dozen at a time, so they alone would
    // not overflow its ring.
    std::fs::write(sandbox.path("quiet"), "for turn in $(seq 20); do sleep 0.08; done").unwrap();
    let commands = ["timeout 2 frequent_faults 1000000000", "sh quiet"];
    let Some((samples, cpus)) = record_through_a_slow_pipe(&sandbox, commands) else { return };
    let kept = samples[5000..].iter().filter(|&&cpu| cpu == cpus[1]).count();
    assert!((1..300).contains(&kept), "{kept}");
}
