//! JIT maps that are written late, overwritten or deleted.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::{AS_USER, Sandbox};

use super::{FAULTS, read_elsewhere};

/// Returns how many samples `script` and a filter each find in `function`, once the map is gone.
fn found(sandbox: &Sandbox, function: &str) -> [usize; 2] {
    let script = read_elsewhere(sandbox, "script -F ip,sym -G").stdout;
    let kept =
        read_elsewhere(sandbox, &format!("script -F ip -G --filter 'sym == {function}'")).stdout;
    [script.matches(&format!(" {function}\n")).count(), kept.lines().count()]
}

#[test]
fn the_later_entry_wins_even_if_it_comes_long_after_the_samples() {
    let sandbox = sandbox!();
    let steps = "'name=200000000000 100 old' run=10 run=80 run=200 wait \
        'name=200000000008 10 new' 'name=0X200000000200 8 late'";
    for flags in ["", "-z -g", "--overwrite"] {
        let mut recorder =
            sandbox.spawn(&format!("recorder record {FAULTS} {flags} -- jit {steps}"));
        let map = recorder.read_line();
        recorder.read_line();
        std::thread::sleep(std::time::Duration::from_millis(700));
        recorder.finish().succeeds();
        fs::remove_file(map).unwrap();
        assert_eq!(
            ["old", "new", "late"].map(|name| found(&sandbox, name)),
            [[100; 2]; 3],
            "{flags}"
        );
    }
}

#[test]
fn a_map_that_its_process_cleans_up_or_takes_with_its_container() {
    let sandbox = sandbox!();
    let jit = "jit \"name=200000000000 8 compiled\" run=0 wait run=0";
    let container = format!(
        "unshare --mount --pid --fork sh -c 'exec 3< bin/jit; mount -t tmpfs none /tmp; exec /dev/fd/3 {}'",
        &jit[4..]
    );
    for command in [format!("{jit} forget"), container] {
        let mut recorder = sandbox.spawn(&format!("recorder record {FAULTS} -- {command}"));
        recorder.read_line();
        recorder.read_line();
        std::thread::sleep(std::time::Duration::from_millis(700));
        recorder.finish().succeeds();
        assert_eq!(found(&sandbox, "compiled"), [200; 2], "{command}");
    }
}

#[test]
fn advice_fits_jit_code() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{FAULTS} -- jit run=0"));
    sandbox
        .run("recorder report")
        .succeeds()
        .says(&["JIT code without a map", "--perf-basic-prof"]);
    let map = sandbox
        .run(&format!("recorder record {FAULTS} -- jit 'name=200000000000 8 f' run=0"))
        .succeeds()
        .stdout;
    fs::remove_file(map.trim()).unwrap();
    let refusal =
        sandbox.run("recorder annotate f").exits_with(1).says(&["compiled as its process ran"]);
    assert!(!refusal.stderr.contains("vmlinux"));
}

#[test]
fn an_embedded_name_stays_text_and_a_long_one_loses_its_end() {
    let sandbox = sandbox!();
    let names =
        format!("'name=200000000000 8 a\x1b[2J;<b>' 'name=200000000010 8 {}'", "x".repeat(40_000));
    let record = format!("recorder record {FAULTS} -- jit {names} run=0 run=10");
    fs::remove_file(sandbox.run(&record).succeeds().stdout.trim()).unwrap();
    for (view, shown) in [
        ("script", r"a\x1b[2J;<b>"),
        ("export --format folded", r"a\x1b[2J:<b>"),
        ("export --format svg", r"a\x1b[2J;&lt;b&gt;"),
    ] {
        let text = read_elsewhere(&sandbox, view).stdout;
        assert!(text.contains(shown) && !text.contains('\x1b'), "{view}");
        assert_eq!(text.split(|c| c != 'x').map(str::len).max(), Some(32 << 10), "{view}");
    }
}

#[test]
fn diff_matches_the_functions_of_two_processes() {
    let sandbox = sandbox!();
    for runs in ["run=0", "run=0 run=0 run=0"] {
        let record =
            format!("recorder record {FAULTS} -- jit 'name=200000000000 8 compiled' {runs}");
        fs::remove_file(sandbox.run(&record).succeeds().stdout.trim()).unwrap();
    }
    let diff = sandbox.run("recorder diff").succeeds().stdout;
    let rows = Vec::from_iter(diff.lines().filter(|row| row.ends_with(" compiled")));
    assert!(rows.len() == 1 && rows[0].contains(" +200 "), "{diff}");
}

#[test]
fn a_map_counts_only_if_it_is_of_the_processs_user_or_root_and_no_older_than_the_process() {
    let sandbox = sandbox!();
    sandbox.open_to_all(&["jit"]);
    let cases = [
        (AS_USER, "chown 54321", None),
        (AS_USER, "chown 0", None),
        (AS_USER, "chown 54329", Some("belongs to user 54329")),
        ("", "chown 54321", Some("belongs to user 54321")),
        ("", "touch -d '1 minute ago'", Some("is older than the process")),
    ];
    for (user, change, complaint) in cases {
        let mut workload = sandbox.spawn(&format!("{user} ./jit wait run=0 wait"));
        let map = workload.read_line();
        workload.read_line();
        fs::write(&map, "200000000000 8 compiled\n").unwrap();
        sandbox.run(&format!("{change} {map}")).succeeds();
        let recorder = sandbox.attach(&format!("{FAULTS} -p {}", workload.pid()));
        workload.send_line();
        workload.read_line();
        recorder.finish().succeeds().says(complaint.as_slice());
        let named = || sandbox.functions().contains(&("compiled".into(), 100));
        assert_eq!(named(), complaint.is_none(), "{user} {change}");
        sandbox.run("recorder report").succeeds().says(complaint.as_slice());
        // A reader must not fall back on the map once the process has gone.
        drop(workload);
        assert_eq!(named(), complaint.is_none(), "{user} {change}");
        fs::remove_file(map).unwrap();
    }
}

#[test]
fn another_users_dump_is_not_the_processs() {
    let sandbox = sandbox!();
    let mut workload = sandbox.spawn("jit load=0,compiled wait run=0 wait");
    workload.read_line();
    workload.read_line();
    sandbox.run(&format!("chown 54321 jit-{}.dump", workload.pid())).succeeds();
    let recorder = sandbox.attach(&format!("{FAULTS} -p {}", workload.pid()));
    workload.send_line();
    workload.read_line();
    recorder.finish().succeeds().says(&[".dump is not used", "belongs to user 54321"]);
    assert!(sandbox.functions().iter().all(|(name, _)| name != "compiled"));
}

#[test]
fn the_map_of_another_users_short_process_names_its_code() {
    let sandbox = sandbox!();
    sandbox.open_to_all(&["jit"]);
    let jit = format!("{AS_USER} ./jit 'name=200000000000 8 compiled' run=0 wait");
    let mut recorder = sandbox.spawn(&format!("recorder record {FAULTS} -- {jit}"));
    let map = recorder.read_line();
    recorder.read_line();
    std::thread::sleep(std::time::Duration::from_millis(150));
    recorder.finish().succeeds();
    fs::remove_file(map).unwrap();
    assert_eq!(found(&sandbox, "compiled"), [100; 2]);
}

#[test]
fn a_map_that_is_too_large_to_keep_still_names_what_was_sampled() {
    let sandbox = sandbox!();
    let mut recorder =
        sandbox.spawn(&format!("recorder record {FAULTS} -- jit wait run=0 run=800"));
    let map = recorder.read_line();
    recorder.read_line();
    let filler = (0..500_000).map(|number| format!("{:x} 10 f{number}\n", (1 << 30) + 16 * number));
    let entries = "200000000000 1000 old\n200000000000 8 compiled\n";
    fs::write(&map, entries.to_owned() + &filler.collect::<String>()).unwrap();
    recorder.finish().succeeds().says(&["too large to keep"]);
    fs::remove_file(map).unwrap();
    assert_eq!(["compiled", "old"].map(|name| found(&sandbox, name)), [[100; 2]; 2]);
}
