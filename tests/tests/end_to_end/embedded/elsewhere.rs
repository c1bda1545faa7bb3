//! On another host, a recording reads as it does with the binaries of the host that made it.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::servers::Postgres;

use super::{
    FAULTS, assert_reads_the_same, embedded_samples_of, read_elsewhere, shell, without_names,
};

const VIEWS: [&str; 5] = [
    "report",
    "script -F comm,ip,sym,symoff,dso",
    "export --format folded",
    "export --format svg --no-inline",
    "export --format firefox --no-inline",
];
const ARCHIVED_VIEWS: [&str; 3] = [
    "report --inline --no-children -s srcline -g none",
    "export --format svg",
    "script --inline -F ip,sym,srcline",
];

#[test]
fn postgresql_and_a_program_in_a_container() {
    let sandbox = sandbox!(Paired);
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let container = "mount -t tmpfs none box; cp bin/spin box/app; exec box/app 300";
    let script =
        format!("mkdir -p box; unshare --mount sh -ec '{container}'; {}", postgres.load(1));
    fs::write(sandbox.path("load"), script).unwrap();
    let recordings = [("walked", "-g"), ("unwound", "--call-graph dwarf")];
    for (file, stacks) in recordings {
        let targets = format!("-p {},$$", postgres.server.pid());
        shell(&sandbox, &format!("mkfifo go; recorder record -e cpu-clock {stacks} {targets} -o {file} -- sh -c 'echo > go; cat go' &
            cat go; sh load; echo > go; wait; rm go"));
    }
    drop(postgres);
    for (file, _) in recordings {
        fs::rename(sandbox.path(file), sandbox.path("perf.data")).unwrap();
        assert_reads_the_same(
            &sandbox,
            ["perf.data"; 2],
            &[&VIEWS[..], &["report --json"]].concat(),
        );
        assert!(embedded_samples_of(&sandbox, "perf.data", "burn") > 300);
        assert!(embedded_samples_of(&sandbox, "perf.data", "base_yyparse") > 0);

        // The container's binary is gone, so only PostgreSQL's embedded symbols can be compared
        // with symbols read from the binaries.
        without_names(&sandbox, "perf.data", "bare.data");
        let of_server = VIEWS.map(|view| format!("{view} --filter 'comm == postgres'"));
        let filters =
            ["stack == standard_planner", "sym in {malloc, base_yyparse} || sym ~ \"*_softirq*\""];
        let filtered =
            filters.map(|it| format!("export --format folded --filter 'comm == postgres, {it}'"));
        let commands = Vec::from_iter(of_server.iter().chain(&filtered).map(String::as_str));
        assert_reads_the_same(&sandbox, ["bare.data", "perf.data"], &commands);
    }
    sandbox.run("recorder archive -o whole.data").succeeds().says(&["no lines or code of app"]);
    let commands =
        ["annotate base_yyparse", "annotate -d libc.so.6", "annotate -d postgres --json --full"];
    assert_reads_the_same(&sandbox, ["perf.data", "whole.data"], &[&VIEWS[..], &commands].concat());
}

#[test]
fn an_archive_has_lines_inlined_functions_code_and_source() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("inlined.c"), include_str!("../../../workloads/inlined.c")).unwrap();
    shell(
        &sandbox,
        "chmod 755 .; chmod 644 inlined.c; cc -O2 -g -fno-omit-frame-pointer inlined.c -o app",
    );
    let others =
        ["annotate main", "annotate main --json", "script --filter 'stack == poke' --no-inline"];
    let commands = [&ARCHIVED_VIEWS[..], &others].concat();
    for stacks in ["-g", "--call-graph dwarf", "--call-graph dwarf --keep-stacks"] {
        sandbox.run(&format!("recorder record {FAULTS} {stacks} -- ./app")).succeeds();
        sandbox.run("recorder archive -o whole.data").succeeds();
        // With `--keep-stacks`, skip `report`: the archive's report also counts the stacks that
        // were cut when `archive` unwound them.
        let skipped = usize::from(stacks.contains("--keep-stacks"));
        assert_reads_the_same(&sandbox, ["perf.data", "whole.data"], &commands[skipped..]);
    }
    assert!(
        read_elsewhere(&sandbox, "annotate main -i whole.data")
            .stdout
            .contains("inlined.c:7  *page = 1;")
    );
    for copy in ["archive", "filter 'period > 0'", "repair"] {
        read_elsewhere(&sandbox, &format!("{copy} -i whole.data -o again.data"));
        fs::rename(sandbox.path("away/again.data"), sandbox.path("again.data")).unwrap();
        // Skip the first two views, which print the filter and so differ.
        assert_reads_the_same(&sandbox, ["perf.data", "again.data"], &commands[2..]);
    }
    for perf in sandbox.perfs() {
        assert!(sandbox.perf(perf, "script -i whole.data -F ip,sym").contains(" main"));
    }
}

#[test]
fn root_archives_only_the_source_that_everyone_or_the_user_of_sudo_can_read() {
    let sandbox = sandbox!();
    // Each source file contains its own name in capitals, and the debug information refers to all
    // of them.
    let script = r#"chmod 755 .; mkdir -m 700 closed users; mkdir -m 711 unlisted
        mkdir -m 755 closed/inner; chown 54321 users
        for file in public unreadable of_nobody closed/behind closed/inner/relative closed/linked \
            closed/inner/by_cwd unlisted/reachable users/own; do
            echo "TEXT_OF_$(basename $file | tr a-z A-Z)" > $file; chmod 644 $file
        done
        chmod 600 unreadable of_nobody; chown nobody of_nobody; ln -s closed/linked link
        { echo 'volatile char pages[1 << 20]; int main() { pages[1 << 19] = 1;'
          for file in /$PWD/public /$PWD/unreadable /$PWD/of_nobody /$PWD/closed/behind relative /$PWD/link \
              /proc/self/cwd/by_cwd /proc/self/maps /$PWD/unlisted/reachable /$PWD/users/own; do
              printf '#line 1 "%s"\npages[0]++;\n' $file
          done; echo '}'; } > app.c
        cc -g -fdebug-prefix-map=$PWD=. app.c -o app"#;
    shell(&sandbox, script);
    sandbox.record(&format!("{FAULTS} -- ./app"));
    let archived = |environment: &str| {
        let line = format!(
            "env -C closed/inner {environment} recorder archive -i ../../perf.data -o ../../whole.data"
        );
        sandbox.run(&line).succeeds().says(&["no source text of", "only what everyone"]);
        shell(&sandbox, "grep -aoE 'TEXT_OF_[A-Z_]+|r--p 0000' whole.data | sort -u | xargs")
    };
    assert_eq!(archived(""), "TEXT_OF_PUBLIC TEXT_OF_REACHABLE\n");
    assert_eq!(
        archived("SUDO_UID=54321 SUDO_GID=54322"),
        "TEXT_OF_OWN TEXT_OF_PUBLIC TEXT_OF_REACHABLE\n"
    );
}

#[test]
fn perfs_recordings_can_be_archived() {
    let sandbox = sandbox!(Paired);
    for perf in sandbox.perfs() {
        sandbox
            .run(&format!("{perf} record -N -o perf.data {FAULTS} --call-graph dwarf inlined"))
            .succeeds();
        sandbox.run("recorder archive -o whole.data").succeeds();
        assert_reads_the_same(
            &sandbox,
            ["perf.data", "whole.data"],
            &["annotate main", ARCHIVED_VIEWS[2]],
        );
    }
}

#[test]
fn without_an_archive_what_is_missing_is_said() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{FAULTS} -g -- inlined"));
    read_elsewhere(&sandbox, "report --filter 'stack == main'").says(&[
        "inlined functions in",
        "inlined",
        "`recorder archive`",
    ]);
    sandbox
        .run(&format!("{} annotate main", super::away(&sandbox)))
        .exits_with(1)
        .says(&["`recorder archive`"]);
    read_elsewhere(&sandbox, "report --filter 'sym == mian'").says(&["near misses: `main`"]);
}

#[test]
fn a_walk_that_was_whole_is_whole_elsewhere() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{FAULTS} -g --filter 'sym ~ \"touch_*\"' -- faults -t 2 100 300"));
    let stats = read_elsewhere(&sandbox, "report --stats --json --filter 'stack == touch_wanted'");
    let event = recorder_tests::stats::Stats::parse(&stats.stdout).only_event();
    assert_eq!((event.kept, event.undecided), (300, 0));
}

#[test]
fn names_can_be_left_out() {
    let sandbox = sandbox!(Paired);
    for (flag, named) in [("", 100), ("-N", 0), ("-B", 0)] {
        sandbox.record(&format!("{FAULTS} {flag} -- faults 100 300"));
        assert_eq!(embedded_samples_of(&sandbox, "perf.data", "touch_wanted"), named, "{flag}");
        assert!(sandbox.functions().contains(&("touch_wanted".into(), 100)));
    }
}

#[test]
fn the_fixture_keeps_its_names() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("perf.data"), include_bytes!("../../../fixtures/format-1-names.data"))
        .unwrap();
    let named =
        ["main", "compiled"].map(|function| embedded_samples_of(&sandbox, "perf.data", function));
    assert_eq!(named, [200, 100]);
    assert!(read_elsewhere(&sandbox, "annotate main").stdout.contains("inlined.c:7  *page = 1;"));
    assert_eq!(read_elsewhere(&sandbox, "script --inline").stdout.matches(" poke+").count(), 200);
}
