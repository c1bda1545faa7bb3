//! Tracepoints: their fields in filters and in `script`.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::play::json_lines;
use crate::refusals::assert_refused;

const WRITE: &str = "-e syscalls:sys_enter_write";
const WRITES: &str =
    "pages=10 write=7 pages=20 write=9 name=worker pages=40 write=7 pages=80 write=11";

/// Runs perf in its own mount namespace. perf looks for tracefs even when it reads a file, and
/// would mount it for the whole host.
fn perf_output(sandbox: &Sandbox, perf: &str, arguments: &str) -> String {
    sandbox.perf(&format!("unshare --mount {perf}"), arguments)
}

#[test]
fn fields_mix_with_other_terms_and_every_hit_is_counted() {
    let sandbox = sandbox!();
    // Each case has a filter, the number of hits that it keeps, and the number that the kernel
    // drops.
    for (filter, kept, in_kernel) in [
        ("count == 7", 50, 100),
        ("count in {9, 11} && fd > 2", 100, 50),
        ("!(count in 7..11)", 80, 70),
        ("count == 7, comm == worker", 40, 100),
        ("count == 7 && sample.pid > 0 && comm != worker", 10, 100),
        ("count == 9 || comm == worker", 140, 0),
    ] {
        sandbox
            .run(&format!("recorder record {WRITE} --filter '{filter}' -- scenes {WRITES}"))
            .succeeds();
        let event = sandbox.stats().only_event();
        let counts = (event.kept, event.filtered, event.filtered_in_kernel);
        assert_eq!(counts, (kept, 150 - kept, in_kernel), "{filter}");
        event.assert_balanced();
        let live = json_lines(&sandbox, "-F comm,trace");

        if sandbox.has_perf("perf-6.12") {
            let stats = perf_output(&sandbox, "perf-6.12", "report --stats");
            let dropped = stats.lines().rfind(|line| line.contains("LOST_SAMPLES (BPF)"));
            let count = dropped.and_then(|line| line.split(':').nth(1)?.split_whitespace().next());
            assert_eq!(count, Some(&*event.filtered.to_string()), "{filter}\n{stats}");
        }

        sandbox.run(&format!("recorder record {WRITE} -- scenes {WRITES}")).succeeds();
        let later = json_lines(&sandbox, &format!("-F comm,trace --filter '{filter}'"));
        let brief =
            |line: &serde_json::Value| format!("{} {}", line["comm"], line["fields"]["count"]);
        assert!(live.iter().map(brief).eq(later.iter().map(brief)), "{filter}");
    }
}

#[test]
fn a_field_wins_over_the_term_of_its_name() {
    let sandbox = sandbox!();
    // The tracepoint's fields describe the signal's receiver, and the sample describes its sender.
    let mut receiver = sandbox.spawn("scenes name=receiver wait");
    let pid = receiver.read_line();
    for (filter, kept) in [
        (format!("pid == {pid}"), 1),
        (format!("sample.pid == {pid}"), 0),
        ("comm == receiver".to_owned(), 1),
        ("sample.comm == receiver".to_owned(), 0),
        ("sample.comm == sh".to_owned(), 1),
    ] {
        let flags = format!("-e signal:signal_generate --filter 'sig == 18, {filter}'");
        sandbox.run(&format!("recorder record {flags} -- sh -c 'kill -CONT {pid}'")).succeeds();
        assert_eq!(sandbox.stats().only_event().kept, kept, "{filter}");
    }
}

#[test]
fn text_fields_take_names_and_globs() {
    let sandbox = sandbox!();
    let workload = "scenes name=alpha name=beta name=also";
    for (filter, wanted) in [
        ("newcomm == beta", &["beta"][..]),
        ("newcomm ~ \"al*\"", &["alpha", "also"]),
        ("newcomm !~ \"al*\", oldcomm = alpha", &["beta"]),
        ("newcomm == also || comm == alpha", &["beta", "also"]),
    ] {
        let flags = format!("-e task:task_rename --filter '{filter}'");
        sandbox.run(&format!("recorder record {flags} -- {workload}")).succeeds();
        let lines = json_lines(&sandbox, "");
        let names: Vec<_> = lines.iter().map(|line| &line["fields"]["newcomm"]).collect();
        assert_eq!(names, wanted.iter().collect::<Vec<_>>(), "{filter}");
    }
    assert_refused(&sandbox, "", &format!("{WRITE} --filter 'cuont == 7'"), &["cuont", "count"]);
}

#[test]
fn other_watchers_of_the_tracepoint_miss_nothing() {
    let sandbox = sandbox!();
    let mut workload = sandbox.spawn(&format!("scenes wait {WRITES}"));
    let pid = workload.read_line();
    let watcher = sandbox.attach(&format!("{WRITE} -p {pid} -o all.data"));
    let filtering =
        sandbox.attach(&format!("{WRITE} -p {pid} --filter 'count == 7, comm == worker'"));
    workload.finish().succeeds();
    watcher.finish().succeeds();
    filtering.finish().succeeds();
    assert_eq!(json_lines(&sandbox, "").len(), 40);
    assert_eq!(json_lines(&sandbox, "-i all.data").len(), 150);
}

#[test]
fn an_absent_tracefs_is_mounted_privately() {
    let sandbox = sandbox!();
    let script = "umount -a -l -t tracefs,debugfs
        recorder record -e 'syscalls:sys_e*_write' -- sh -c 'scenes pages=3 write=7; exit' || exit
        ! grep tracefs /proc/self/mounts";
    sandbox.run_script("unshare --mount --propagation private sh", script).succeeds();
    let events = sandbox.stats().events;
    let mut kept: Vec<_> = events.iter().map(|event| (event.name.as_str(), event.kept)).collect();
    kept.sort_unstable();
    assert_eq!(kept, [("syscalls:sys_enter_write", 3), ("syscalls:sys_exit_write", 3)]);
}

#[test]
fn script_prints_the_fields_as_perf_does() {
    let sandbox = sandbox!();
    let events = "syscalls:sys_e*_read,raw_syscalls:*,sched:sched_switch,sched:sched_process_*,\
        signal:*,kmem:kmalloc,kmem:kfree,kmem:mm_page_alloc,task:*,timer:hrtimer_start";
    let workload = "sh -c 'scenes read rest name=worker; kill -CONT $$'";
    sandbox.run(&format!("recorder record -e '{events}' -m 4M -- {workload}")).succeeds();
    let ours = sandbox.run("recorder script").succeeds().stdout;
    for phrase in ["prev_state=S ==>", "gfp_flags=GFP_KERNEL", "sig=18 ", "newcomm=worker", "NR "] {
        assert!(ours.contains(phrase), "no {phrase}");
    }
    if sandbox.has_perf("perf-6.12") {
        let theirs = perf_output(&sandbox, "perf-6.12", "script");
        ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        assert_eq!(ours.lines().count(), theirs.lines().count());
    }
    if sandbox.has_perf("perf-6.1") {
        assert!(perf_output(&sandbox, "perf-6.1", "script").contains("newcomm=worker"));
    }
}

#[test]
fn field_text_cannot_drive_the_terminal() {
    let sandbox = sandbox!();
    sandbox.run("recorder record -e task:task_rename -- scenes 'name=a\x1b[2J\nb'").succeeds();
    for flags in ["", "--json"] {
        let text = sandbox.run(&format!("recorder script {flags}")).succeeds().stdout;
        assert!(text.contains("x1b[2J") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn a_file_without_event_names_takes_them_from_its_tracing_data() {
    const EVENT_DESCRIPTIONS: u32 = 12;
    let sandbox = sandbox!();
    sandbox.run(&format!("recorder record {WRITE} -- scenes pages=1 write=7")).succeeds();
    // Clear the feature bits from EVENT_DESC on. The remaining features come first in the table of
    // sections, so the table stays valid.
    let mut file = fs::read(sandbox.path("perf.data")).unwrap();
    let features = u64::from_le_bytes(file[72..80].try_into().unwrap());
    file[72..80].copy_from_slice(&(features & ((1 << EVENT_DESCRIPTIONS) - 1)).to_le_bytes());
    fs::write(sandbox.path("perf.data"), file).unwrap();
    assert_eq!(json_lines(&sandbox, "")[0]["event"], "syscalls:sys_enter_write");
}
