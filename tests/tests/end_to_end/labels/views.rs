//! Labels in each view, and in each way to keep a recording.

use recorder_tests::pprof::Profile;

use super::*;

fn roots(sandbox: &Sandbox, flags: &str) -> Counts {
    let text = sandbox.run(&format!("recorder export --format folded {flags}")).succeeds().stdout;
    let mut counts = Counts::new();
    for (stack, weight) in text.lines().filter_map(|line| line.rsplit_once(' ')) {
        *counts.entry(stack.split(';').next().unwrap().into()).or_default() +=
            weight.parse::<u64>().unwrap();
    }
    counts
}

#[test]
fn each_view_has_them_as_text() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} -g {QUERY} --label k=kind -- labelled"));
    assert_eq!(
        roots(&sandbox, ""),
        faults([SHAPES[0], SHAPES[1], "<b>\\x1b?:", "[no q]", "[unknown q]"])
    );
    assert_eq!(roots(&sandbox, "--by k"), faults(["1", "2", "3", "0", "0"]));
    assert_eq!(roots(&sandbox, "--by comm"), counts(["labelled"], &[72]));
    sandbox.run("recorder export --format folded --by kk").exits_with(1).says(&["`k`"]);

    for command in ["report --sort label.q", "script", "diff perf.data perf.data --by q"] {
        let text = sandbox.run(&format!("recorder {command}")).succeeds().stdout;
        assert!(
            SHAPES.iter().all(|it| text.contains(it)) && !text.contains('\x1b'),
            "{command}: {text}"
        );
    }
    for name in ["a.svg", "a.html"] {
        sandbox.run(&format!("recorder export -o {name}")).succeeds();
        let text = fs::read_to_string(sandbox.path(name)).unwrap();
        assert!(!text.contains("<b>\\") && !text.contains('\x1b'), "{name}");
    }
    sandbox.run("recorder export --format pprof -o a.pprof").succeeds();
    let stacks = Profile::parse(&fs::read(sandbox.path("a.pprof")).unwrap()).stacks();
    let updates = stacks.iter().filter(|it| it.labels.get("q").is_some_and(|q| q == SHAPES[1]));
    assert_eq!(Vec::from_iter(updates.map(|it| (&it.labels["k"][..], it.samples))), [("2", 20)]);
}

#[test]
fn in_pprof_none_takes_the_place_of_a_label_of_recorders_own() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} --label process_name=kind -- labelled"));
    sandbox.run("recorder export -o a.pprof").succeeds();
    let stacks = Profile::parse(&fs::read(sandbox.path("a.pprof")).unwrap()).stacks();
    assert!(stacks.iter().all(|it| it.labels.contains_key("label_process_name")), "{stacks:?}");
}

#[test]
fn top_shows_each_values_share() {
    let sandbox = sandbox!(Paired);
    let busy = sandbox.spawn("sh -c 'while :; do :; done'");
    let mut top = sandbox.spawn(&format!("recorder top --stdio --label cmdline -p {}", busy.pid()));
    let row = std::iter::repeat_with(|| top.read_line()).take(100).find(|it| it.contains("while"));
    assert!(row.as_ref().is_some_and(|it| it.contains("100.00%")), "{row:?}");
}

#[test]
fn perf_reads_a_file_with_labels() {
    let sandbox = sandbox!(Paired);
    for flags in ["", "-g", "--call-graph dwarf"] {
        sandbox.record(&format!("{KEEP_WANTED} {flags} {QUERY} -- labelled"));
        assert_eq!(samples(&sandbox, "q"), faults_by_query(), "{flags}");
        for perf in sandbox.perfs() {
            let script = sandbox.perf_on_filtered(perf, "script -F ip,sym");
            assert_eq!(script.matches("take_faults").count(), 72, "{perf} {flags}");
            let report = sandbox.perf_on_filtered(perf, "report --stdio --sort sym");
            assert!(report.contains("take_faults"), "{perf} {flags}: {report}");
        }
    }
}

#[test]
fn they_last_through_merging_compression_pipes_parts_and_archives() {
    let sandbox = sandbox!(Paired);
    let record = format!("recorder record {} {QUERY}", KEEP_WANTED.replace(" -d", ""));
    for script in [
        format!("{record} -g --aggregate -- labelled"),
        format!("{record} -z -- labelled"),
        format!("{record} -o - -- labelled > perf.data"),
        format!("{record} --overwrite -- labelled"),
        format!("{record} --switch-output=1G -o part -- labelled; mv part.* perf.data"),
        format!("{record} -o first.data -- labelled; recorder archive -i first.data -o perf.data"),
    ] {
        sandbox.run_script("sh -e", &format!("rm -f perf.data; {script}")).succeeds();
        assert_eq!(totals(&sandbox, "q", "", "period"), faults_by_query(), "{script}");
    }
}
