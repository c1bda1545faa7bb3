//! The guide's commands work as printed, and give the results that the guide describes.

use std::fs;

use recorder_tests::process::Outcome;
use recorder_tests::{docs, sandbox};

const PROMPT: &str = "$ ";

/// Returns the first row with a percentage in a report or a diff.
fn top_row(output: &str) -> &str {
    output.lines().find(|line| !line.starts_with('#') && line.contains('%')).unwrap_or("")
}

/// The share in the first column of a function's row.
fn share_of(output: &str, function: &str) -> f64 {
    let row = output.lines().find(|line| line.ends_with(&format!("] {function}")));
    row.and_then(|row| row.split('%').next()?.trim().parse().ok()).unwrap_or(0.0)
}

#[test]
fn each_question_gets_its_answer() {
    let sandbox = sandbox!(Alone);
    if !sandbox.has_program("redis-server") || !sandbox.has_program("cc") {
        return;
    }
    // The sandbox may be on a tmpfs, where nothing waits for a disk.
    let on_disk = tempfile::tempdir_in("/var/tmp").unwrap();
    let program = docs::block(docs::GUIDE, "What changed between two builds?", "c");
    fs::write(on_disk.path().join("count.c"), program).unwrap();
    let lines = docs::GUIDE.lines().filter_map(|line| {
        line.strip_prefix(PROMPT).or(line.starts_with("## ").then_some("echo '<section>'"))
    });
    let commands = Vec::from_iter(lines).join("\n");
    let script = format!("cd {}\n{commands}\n", on_disk.path().display());

    // Use a new network namespace, since the guide's port may be taken on this host.
    let output =
        sandbox.run_script("unshare --net bash -e", &format!("ip link set lo up\n{script}"));
    let Outcome { stdout: output, stderr, .. } = output.succeeds();
    let [_, cpu, idle, slow, labels, leaks, builds, _] =
        Vec::from_iter(output.split("<section>"))[..]
    else {
        panic!("{output}");
    };
    assert!(share_of(cpu, "lrangeCommand") > 20.0, "{cpu}");
    assert!(share_of(idle, "fdatasync") > 5.0 && share_of(idle, "epoll_wait") > 0.0, "{idle}");
    assert!(share_of(slow, "keysCommand") > 90.0 && slow.contains("1001 calls"), "{slow}");
    let has_row = |count: &str, value: &str| {
        labels.lines().any(|row| row.contains(count) && row.trim_end().ends_with(value))
    };
    assert!(has_row(" 2000 ", " LRANGE") && has_row(" 4000 ", " LPUSH"), "{labels}");
    assert!(has_row(".incr.aof ", "fdatasync") && has_row("%", "127.0.0.1:7777"), "{labels}");
    assert!(share_of(leaks, "pushGenericCommand") > 90.0, "{leaks}");
    let used: f64 = leaks
        .split_once("used_memory:")
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let heap =
        stderr.lines().find_map(|it| it.strip_prefix("  heap: ")?.strip_suffix(" MiB in use"));
    let ratio = heap.unwrap().parse::<f64>().unwrap() * f64::from(1 << 20) / used;
    assert!((0.9..1.1).contains(&ratio), "the heap is {ratio} of used_memory");
    assert!(top_row(builds).contains("strlen"), "{builds}");
    for picture in ["cpu", "wall", "slow", "heap", "change"] {
        let svg = fs::read_to_string(on_disk.path().join(format!("{picture}.svg"))).unwrap();
        assert!(svg.contains("<title>main "), "{picture}");
    }
}
