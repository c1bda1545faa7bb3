//! Filters that change while the recording goes on.

use std::collections::HashMap;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use recorder_tests::faults::{WANTED, paced_times, sorted_addresses, wanted_addresses};
use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};
use serde_json::Value;

use super::control::Controlled;

const CONTROL: &str = "--control fifo:ctl,ack";
const FAULTS: &str = "-e page-faults -c 1 -d";
const IN_RANGE: &str = "addr >= 0x200000000000, addr < 0x300000000000";

/// A filter, and a function that says which pages of `paced_faults` it keeps.
type Known = (&'static str, fn(u64) -> bool);
const FILTERS: [Known; 7] = [
    ("addr & 0x1000", |page| page % 2 == 1),
    ("sym == touch_even", |page| page % 2 == 0),
    ("stack == by_detour", |page| page % 4 >= 2),
    ("comm != paced_faults || addr & 0x4000", |page| page % 8 >= 4),
    ("uid == 1 || addr & 0x8000", |page| page % 16 >= 8),
    ("dso == paced_faults, !(stack == by_detour || sym == touch_odd)", |page| page % 4 == 0),
    ("", |_| true),
];

/// Returns each change of the filter: the time at which it took effect, and the new filter.
fn changes(sandbox: &Sandbox, file: &str) -> Vec<(u64, String)> {
    let stats = sandbox.run(&format!("recorder report -i {file} --stats --json")).succeeds();
    let stats: Value = serde_json::from_str(&stats.stdout).unwrap();
    let change =
        |it: &Value| (it["time"].as_u64().unwrap(), it["filter"].as_str().unwrap_or("").into());
    stats["filter_changes"].as_array().into_iter().flatten().map(change).collect()
}

fn start_paced(sandbox: &Sandbox, flags: &str) -> Controlled {
    let flags = format!("{CONTROL} {FAULTS} --call-graph dwarf -m 16M {flags}");
    let mut run = Controlled::of_workload(sandbox, &flags, "paced_faults");
    run.recorder.process.send_line();
    run
}

#[test]
fn through_a_hundred_changes_each_sample_obeys_the_filter_of_its_time() {
    let sandbox = sandbox!();
    let mut random = host::seeded();
    // The second run starts with a filter, so its samples go through a relay.
    for (first, flags) in [(6, ""), (1, "--filter 'sym == touch_even'")] {
        let mut run = start_paced(&sandbox, flags);
        let chosen = Vec::from_iter((0..100).map(|_| random.choice(FILTERS).unwrap()));
        for (text, _) in &chosen {
            run.send(&format!("filter {text}"));
            // While a filter with `uid` is being installed or replaced, the samples that it keeps
            // are undecided. So leave it in place for longer.
            let ends = if text.starts_with("uid") { 50 } else { 0 };
            sleep(Duration::from_millis(ends + random.u64(..15)));
        }
        let times = paced_times(&mut run.recorder.process);
        run.finish();

        let (changes, ledger) = (changes(&sandbox, "perf.data"), sandbox.stats().only_event());
        assert!(changes.iter().map(|it| &*it.1).eq(chosen.iter().map(|it| it.0)));
        ledger.assert_balanced();
        assert!(ledger.lost == 0 && ledger.filtered_in_kernel > 0 && times.len() > 200);
        let filter_at = |time: u64| match changes.partition_point(|change| change.0 <= time) {
            0 => FILTERS[first],
            made => chosen[made - 1],
        };
        let keeps_at = |time| filter_at(time).1;
        let samples =
            sandbox.recording().samples.into_iter().filter(|it| WANTED.contains(&it.addr));
        let kept: HashMap<_, _> = samples.map(|it| ((it.addr - WANTED.start) / 4096, it)).collect();
        for (page, when) in (0..).zip(times) {
            let turns = changes.iter().map(|it| it.0).filter(|time| when.contains(time));
            match kept.get(&page) {
                Some(it) => assert!(keeps_at(it.time)(page) || it.is_undecided, "{page} was kept"),
                None => assert!(
                    turns.chain([*when.start()]).any(|time| !keeps_at(time)(page)),
                    "{page} was dropped"
                ),
            }
        }
        assert_eq!(ledger.undecided_by_cause["filter_change"], ledger.undecided);
        let is_under_uid = |time| filter_at(time).0.starts_with("uid");
        assert!(kept.values().any(|it| is_under_uid(it.time) && !it.is_undecided));
        let others = kept.values().filter(|it| it.is_undecided && !is_under_uid(it.time));
        assert!(others.count() < 5, "only a CPU that stalls leaves one undecided");
    }
    for perf in sandbox.perfs() {
        assert!(sandbox.perf_on_filtered(perf, "script -F ip,sym").contains("touch_even"));
    }
    let report = sandbox.run("recorder report").succeeds().stdout;
    assert!(
        report.contains("filter sym == touch_even (changed 100 times since)")
            && report.contains(" s on: ")
    );
}

#[test]
fn each_kind_of_term_comes_to_be_tested_in_the_kernel() {
    let sandbox = sandbox!();
    for (text, _) in &FILTERS[..5] {
        let mut run = start_paced(&sandbox, "--filter 'comm ~ \"*\"'");
        run.send(&format!("filter {text}"));
        sleep(Duration::from_millis(if host::is_emulated() { 3000 } else { 400 }));
        run.finish();
        let ledger = sandbox.stats().only_event();
        assert!(2 * ledger.filtered_in_kernel > ledger.filtered, "{text}: {ledger:?}");
    }
}

#[test]
fn a_bad_filter_leaves_the_old_one_running() {
    let sandbox = sandbox!();
    let mut run = Controlled::start(&sandbox, &format!("{FAULTS} --filter '{IN_RANGE}'"), 10);
    let cut_short = format!("pid == 1{} || pid > 1", " ".repeat(70_000));
    for text in ["com == x", "(", "stack == main", "cpu == 0", "sym == a || uid == 1", &cut_short] {
        run.send(&format!("filter {text}"));
    }
    run.recorder.work();
    let causes = ["did you mean `comm`", "--call-graph dwarf", "--sample-cpu", "`uid`", "60 KiB"];
    assert_eq!(run.finish().says(&causes).stderr.matches("the filter stays as it is").count(), 6);
    assert_eq!(sorted_addresses(&sandbox.recording().samples), wanted_addresses(0..1, 10));
    assert_eq!(changes(&sandbox, "perf.data"), []);

    let mut run = Controlled::start(&sandbox, "-e page-faults --aggregate", 10);
    run.send("filter pid == 1");
    run.finish().says(&["the filter stays as it is: --aggregate"]);
    let line = "recorder record --aggregate --filter-file /dev/null -- true";
    sandbox.run(line).exits_with(1).says(&["--aggregate"]);
    sandbox
        .run("recorder record --filter-file ctl -- true")
        .exits_with(1)
        .says(&["no regular file"]);
}

#[test]
fn sighup_reads_the_file_again_and_later_parts_tell_of_it() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("filter"), "# nothing\npid == 1\n").unwrap();
    let mut run =
        Controlled::start(&sandbox, &format!("{FAULTS} --filter-file filter --overwrite"), 10);
    run.recorder.work();
    fs::write(sandbox.path("filter"), IN_RANGE.replace(", ", "\n")).unwrap();
    run.recorder.process.signal(Signal::HUP);
    wait_until("the filter is read", || run.recorder.process.read_stderr().contains("is now"));
    run.recorder.work();
    run.finish();
    assert_eq!(sorted_addresses(&sandbox.recording().samples), wanted_addresses(0..1, 20)[10..]);
    assert_eq!(changes(&sandbox, "perf.data")[0].1, IN_RANGE);
    // A filter that is applied to the file afterwards is combined with each recorded filter.
    let both = format!("{IN_RANGE}, pid > 1");
    sandbox.run("recorder filter -o less.data 'pid > 1'").succeeds();
    assert_eq!(changes(&sandbox, "less.data")[0].1, both);
    assert_eq!(changes(&sandbox, "perf.data --filter 'pid > 1'")[0].1, both);
    sandbox.stats().only_event().assert_balanced();

    let mut run = Controlled::start(&sandbox, &format!("{FAULTS} --switch-output -o part"), 10);
    ["filter pid == 1", "filter pid == 2", "snapshot"].into_iter().for_each(|it| run.send(it));
    assert!(changes(&sandbox, "part").iter().map(|it| &*it.1).eq(["pid == 2"]));
}

#[test]
fn without_ebpf_a_new_filter_is_tested_in_userspace() {
    let sandbox = sandbox!();
    let mut run = Controlled::start(&sandbox, "-e syscalls:sys_enter_mmap", 10);
    run.send("filter len == 40960");
    (0..3).for_each(|_| run.recorder.work());
    run.send("filter len == 1");
    run.recorder.work();
    run.finish();
    let since = changes(&sandbox, "perf.data")[0].0;
    let later = sandbox.run(&format!("recorder script --filter 'time > {since}'")).succeeds();
    assert_eq!(later.stdout.lines().count(), 3, "{later:?}");
    sandbox.stats().only_event().assert_balanced();
}

#[test]
fn a_threshold_on_waits_can_be_lowered_and_raised() {
    let sandbox = sandbox!();
    let flags = format!("{CONTROL} -e offcpu-time --filter 'wait >= 10s' --wakers");
    let mut run = Controlled::of_workload(&sandbox, &flags, "paced_faults");
    run.recorder.process.send_line();
    for text in ["wait >= 10us", "wait >= 10s"] {
        sleep(Duration::from_millis(200));
        run.send(&format!("filter {text}"));
    }
    sleep(Duration::from_millis(200));
    run.finish();
    let (changes, recording) = (changes(&sandbox, "perf.data"), sandbox.recording());
    let times = Vec::from_iter(recording.samples_of(0).map(|wait| wait.time));
    assert!(
        times.len() > 20 && times.iter().all(|time| (changes[0].0..changes[1].0).contains(time))
    );
    assert!(sandbox.stats().events[0].filtered > 40);
}
