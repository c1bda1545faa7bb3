//! What needs no privilege works for an ordinary user.

use recorder_tests::{host, sandbox};

use crate::safety::doctor::remedy;

macro_rules! user_sandbox {
    () => {{
        if !host::can_have_default_paranoia() {
            return host::not_applicable("needs perf_event_paranoid = 2, as in `cargo xtask vm`");
        }
        let sandbox = sandbox!();
        let user = sandbox.as_user(&[]);
        (sandbox, user)
    }};
}

#[test]
fn stacks_of_every_kind_are_recorded() {
    let (sandbox, user) = user_sandbox!();
    let all = ["-g", "--call-graph dwarf", "--user-callchains", "--filter 'stack == work'"];
    for flags in all {
        sandbox
            .run(&format!("{user} recorder record -e page-faults -c 1 {flags} -- faults 20 0"))
            .succeeds();
        let folded = sandbox.run("recorder export -f --format folded").succeeds().stdout;
        assert!(
            folded.lines().any(|it| it.contains(";main;work;") && it.ends_with("touch_wanted 20")),
            "{flags}: {folded}"
        );
    }
    let doctor = sandbox.run(&format!("{user} recorder doctor")).succeeds();
    assert_eq!(["(-g)", "unwind stacks"].map(|ability| remedy(&doctor, ability)), [None, None]);
}

#[test]
fn each_documented_command_runs() {
    let (sandbox, user) = user_sandbox!();
    let recordings = [
        "record",
        "record -e cpu-clock:u -g",
        "record --all-user -z3 --aio --duration 9.5",
        "record --call-graph dwarf,65528",
        "record --call-graph dwarf --keep-stacks",
        "record -e page-faults -c 1 -d -W --sample-cpu --switch-events --all-cgroups --user-regs",
        "record --switch-output=50K --switch-max-files 2 -g",
        "record --overwrite=1M -g",
        "record -N -B -i -F max",
        "record --dry-run -g",
        "flamegraph -g",
        "flamegraph",
    ];
    let readings = [
        "report --header",
        "report --hierarchy",
        "report --filter 'stack == sweep'",
        "script --inline",
        "annotate touch_wanted",
        "export -o out.pb.gz",
        "export -o out.json",
        "diff",
        "filter -o small.data 'sym == touch_wanted'",
        "archive -o whole.data",
        "repair -o mended.data",
        "evlist -v",
        "buildid-list",
        "list",
    ];
    let recordings = recordings.map(|flags| format!("{flags} -- faults 30000 0"));
    for line in recordings.iter().map(String::as_str).chain(readings) {
        sandbox.run(&format!("{user} recorder {line}")).succeeds();
    }
    let piped = "recorder record -g -o - -- faults 30000 0 | recorder report -i -";
    assert!(
        sandbox.run(&format!("{user} sh -c '{piped}'")).succeeds().stdout.contains("touch_wanted")
    );
}

#[test]
fn a_dry_run_shows_what_this_user_would_get() {
    let (sandbox, user) = user_sandbox!();
    let dry_run = |flags| {
        sandbox.run(&format!("{user} recorder record --dry-run -e cpu-clock {flags}")).succeeds()
    };
    let plain = dry_run("-g");
    assert!(plain.stdout.starts_with("cpu-clock:u:") && plain.stderr.is_empty(), "{plain:?}");
    dry_run("--filter 'cpu == 0'").says(&["would be refused", "CAP_BPF"]);
    dry_run("-a").says(&["would be refused", "perf_event_paranoid"]);
}
