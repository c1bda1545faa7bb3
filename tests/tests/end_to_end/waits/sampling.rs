//! Short waits are sampled once they come fast, and each function keeps its time.

use recorder_tests::sandbox;

use super::*;

/// Takes about 50,000 waits at once.
const BURST: &str = "ping_pong 50";

#[test]
fn each_function_has_its_time_and_every_long_wait_is_kept() {
    let sandbox = sandbox!(Alone);
    // The outer recording has every wait of the same run.
    let line =
        format!("recorder record {WAITS} -o exact -- recorder record --off-cpu -- known_waits");
    let functions = sandbox.run(&line).succeeds().stdout;
    let waits = balanced_ledger(&sandbox, "");
    assert!(number(&waits, "sampled_out") > 0 && number(&waits, "filtered") == 0, "{waits}");
    let profiles =
        ["perf.data", "exact"].map(|file| Folded::of(&sandbox, &format!("{WAITS} -i {file}")));
    assert_eq!(functions.lines().count(), 6);
    for function in functions.lines() {
        let [sampled, exact] = profiles.each_ref().map(|it| it.time(&[&format!(";{function};")]));
        assert!(sampled.abs_diff(exact) < exact * 3 / 100, "{function}: {sampled} ns for {exact}");
    }
    let buckets = waits["lengths"].as_array().unwrap().iter();
    let long = buckets.filter(|it| number(it, "from") >= 10 * MILLISECOND);
    let kept = ledger_of(&sandbox, "offcpu-time", "--filter 'wait >= 10ms'");
    let total = |key| long.clone().map(|it| number(it, key)).sum::<u64>();
    assert_eq!(
        [number(&kept, "kept"), number(&kept, "kept_period")],
        [total("waits"), total("period")]
    );
}

#[test]
fn only_a_flag_of_waits_samples_and_only_a_busy_program() {
    let sandbox = sandbox!();
    let sampled_out = |flags: &str| {
        sandbox.run(&format!("recorder record -g -m 16M {flags}")).succeeds();
        number(&balanced_ledger(&sandbox, ""), "sampled_out")
    };
    for flags in ["-e offcpu-time", "--wall --exact-waits", "--off-cpu --off-cpu-thresh 0"] {
        assert_eq!(sampled_out(&format!("{flags} -- ping_pong 10")), 0, "{flags}");
    }
    assert_eq!(sampled_out("--wall -- ping_pong 1"), 0);
    for flags in ["--wall", "--wall --aggregate"] {
        assert!(sampled_out(&format!("{flags} -- {BURST}")) > 40_000, "{flags}");
    }
    sandbox.run("recorder record --exact-waits -- true").exits_with(1).says(&["add --off-cpu"]);
}

#[test]
fn filtered_waits_are_counted_apart_and_views_say_what_was_sampled_out() {
    let sandbox = sandbox!();
    // Under emulation, a fast clock would slow the waits nearly to the rate at which all are kept.
    let line = format!("recorder record -F 99 --wall --filter 'state != preempted' -- {BURST}");
    sandbox.run(&line).succeeds().says(&["sampled out"]);
    let waits = balanced_ledger(&sandbox, "");
    let [kept, filtered, sampled_out] =
        ["kept", "filtered", "sampled_out"].map(|it| number(&waits, it));
    // How many are kept follows the time that the burst takes, which a busy host stretches in a guest.
    let least = if is_emulated() { 0 } else { kept };
    assert!(filtered > 0 && sampled_out > least, "{waits}");
    let [by_wait, by_period] = ["wait", "period"]
        .map(|term| ledger_of(&sandbox, "offcpu-time", &format!("--filter '{term} > 1ns'")));
    assert_eq!([&by_wait["kept"], &by_period["kept"]], [kept, kept]);
    for view in ["report --stdio", "export --format svg"] {
        let text = sandbox.run(&format!("recorder {view}")).succeeds().stdout;
        assert!(text.contains(&format!("{sampled_out} short waits")), "{view}");
    }
    for perf in sandbox.perfs() {
        let script = sandbox.perf_on_filtered(perf, "script -G -F event,period");
        let periods = script.lines().filter(|line| line.contains("offcpu-time"));
        let periods =
            periods.map(|line| line.split_whitespace().next().unwrap().parse::<u64>().unwrap());
        assert_eq!(periods.sum::<u64>(), number(&waits, "kept_period"), "{perf}");
    }
}
