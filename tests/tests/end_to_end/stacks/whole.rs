//! Whole stacks: what the kernel copies, what it drops by itself, and what stands in without eBPF.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::EventStats;

use super::{CALLERS_FAULTS, WANTED, build_callers, faults_by_caller, read, record_stopped, tally};

fn record(sandbox: &Sandbox, flags: &str, arguments: &str) -> EventStats {
    sandbox
        .run(&format!("recorder record {CALLERS_FAULTS} {flags} -- callers {arguments}"))
        .succeeds();
    let event = sandbox.stats().only_event();
    event.assert_balanced();
    event
}

#[test]
fn each_kind_of_stack_is_copied_whole() {
    let sandbox = sandbox!();
    let scenes =
        ["deep 20", "roomy 20 thread", "sparse 20", "signal-stack 20 thread", "coroutine 20"];
    for arguments in scenes {
        let event = record(&sandbox, "--filter 'stack == wanted'", arguments);
        assert_eq!((faults_by_caller(&sandbox), event.undecided), ([20, 0], 0), "{arguments}");
        assert_eq!(event.cut_stacks, [], "{arguments}");
    }
}

#[test]
fn the_kernel_drops_what_no_word_of_the_stack_leads_to_and_nothing_else() {
    let sandbox = sandbox!();
    for (flags, arguments) in
        [("", "leaf 40000"), ("", "signal-stack 20000 thread"), ("-g", "inlined 40000")]
    {
        let name = if arguments.starts_with("inlined") { "tucked_in" } else { "wanted" };
        let event = record(
            &sandbox,
            &format!(
                "{flags} --filter 'stack == {name}, addr >= 0x200000000000, addr < 0x400000000000'"
            ),
            arguments,
        );
        let faults: u64 = arguments.split(' ').nth(1).unwrap().parse().unwrap();
        assert!(
            event.kept <= faults && event.kept + event.lost >= faults,
            "{arguments}: {event:?}"
        );
        assert_eq!(faults_by_caller(&sandbox)[1], 0, "{arguments}");
        assert!(event.filtered_in_kernel > faults, "{arguments}: {event:?}");
    }
}

#[test]
fn a_pointer_to_the_function_does_not_keep_the_kernel_from_dropping() {
    let sandbox = sandbox!();
    sandbox.record(
        "-e page-faults:u -c 1 -m 4096 --filter 'stack == wanted' -- rare_calls 50000 3000",
    );
    let event = sandbox.stats().only_event();
    assert!(event.kept == 5000 && event.filtered_in_kernel > 20_000, "{event:?}");
}

#[test]
fn a_negated_term_keeps_the_rest() {
    let sandbox = sandbox!();
    for flags in ["", "-g"] {
        record(&sandbox, &format!("{flags} --filter 'stack != wanted'"), "leaf 3000");
        assert_eq!(faults_by_caller(&sandbox), [0, 9000]);
    }
}

#[test]
fn stacks_stay_with_their_samples_when_the_ring_overflows() {
    let sandbox = sandbox!();
    let flags = "-e page-faults:u -c 1 -d -m 64 --call-graph dwarf --filter 'sym == leaf'";
    for flags in [flags, flags.split(" --filter").next().unwrap()] {
        record_stopped(&sandbox, flags, "callers deep 300; callers roomy 300");
        let event = sandbox.stats().only_event();
        event.assert_balanced();
        assert!(event.lost > 0 && event.cut_stacks.is_empty(), "{event:?}");
    }
    // A stack that is larger than the ring gets through a few pages at a time.
    sandbox.record("-e page-faults:u -c 1 -d -m 4 --call-graph dwarf -- callers deep 5000");
    sandbox.stats().only_event().assert_balanced();
    let event = sandbox.stats().only_event();
    assert!(event.lost > 0 && event.cut_stacks.is_empty(), "{event:?}");
    let [wanted, other] = faults_by_caller(&sandbox);
    assert!(wanted > 0 && other > 0);
    sandbox.run("recorder filter -o perf.data 'stack == wanted'").succeeds();
    assert_eq!(faults_by_caller(&sandbox), [wanted, 0]);
}

#[test]
fn aggregated_samples_are_counted_after_unwinding() {
    let sandbox = sandbox!();
    for flags in
        [format!("--call-graph dwarf {WANTED}"), "--filter 'stack == other, sym == leaf'".into()]
    {
        let recording = sandbox.record(&format!(
            "--aggregate=20ms -e page-faults -c 1 -m 4096 {flags} -- frames mixed 20000"
        ));
        assert!(recording.samples.len() < 200, "{} records", recording.samples.len());
        sandbox.stats().only_event().assert_balanced();
        let expected =
            [("other", 10_000), ("plain", 10_000)].map(|(name, count)| (name.to_owned(), count));
        let expected =
            tally(expected.into_iter().take(if flags.contains("stack") { 1 } else { 2 }));
        for tool in sandbox.perfs().into_iter().chain(["recorder"]) {
            let script = read(&sandbox, tool, "script --no-inline -F period,ip,sym");
            let samples =
                script.split("\n\n").map(|sample| Vec::from_iter(sample.split_whitespace()));
            let callers = samples.filter(|words| words.last() == Some(&"_start"));
            assert_eq!(
                tally(callers.map(|words| (words[4].to_owned(), words[0].parse().unwrap()))),
                expected,
                "{tool}"
            );
        }
    }
}

#[test]
fn without_ebpf_the_kernels_dump_stands_in_and_says_what_it_cuts() {
    let sandbox = sandbox!();
    let user = sandbox.as_user(&["perfmon", "ipc_lock"]);
    sandbox.run("cp -L bin/callers .").succeeds();
    let record = |scene| {
        let line = format!(
            "{user} recorder record {CALLERS_FAULTS} --filter 'stack == wanted' -- ./callers {scene} 20"
        );
        sandbox.run(&line).succeeds().says(&["CAP_BPF", "cut after 32 KiB"]);
        (faults_by_caller(&sandbox), sandbox.stats().only_event())
    };
    assert_eq!(record("leaf").0, [20, 0]);
    let (faults, event) = record("roomy");
    assert!(
        faults == [20, 60] && event.undecided >= 80 && event.cut("dump_too_small") >= 80,
        "{event:?}"
    );
}

#[test]
fn a_tracepoint_unwinds_the_kernels_dump() {
    let sandbox = sandbox!();
    let line =
        "recorder record -e signal:signal_generate --filter 'stack == wanted' -- callers signal 20";
    sandbox.run(line).succeeds().says(&["tracepoint", "cut after 32 KiB"]);
    let event = sandbox.stats().only_event();
    assert_eq!((event.kept, event.filtered, event.undecided), (20, 60, 0));
}

#[test]
fn sym_says_when_its_function_exists_only_inlined() {
    let sandbox = sandbox!();
    let line =
        "recorder record -e page-faults -c 1 --filter 'sym == tucked_in' -- callers inlined 5";
    sandbox.run(line).succeeds().says(&["`tucked_in`", "only inlined", "use `stack`"]);
}

#[test]
fn every_name_in_the_picture_selects_its_share() {
    let sandbox = sandbox!();
    if !sandbox.has_program("g++") {
        return;
    }
    build_callers(&sandbox, "g++ -g");
    sandbox.run("strip -K _Z4leafPc built -o stripped").succeeds();
    let script = "./built inlined 5; ./built callback 7; ./stripped leaf 9";
    let flags = "-e page-faults:u -c 1 --call-graph dwarf --filter 'sym == leaf'";
    sandbox.record(&format!("{flags} -- sh -c '{script}'"));
    let folded = sandbox.run("recorder export --format folded --inline").succeeds().stdout;
    let shares = tally(folded.lines().map(|line| line.rsplit_once(' ').unwrap()).flat_map(
        |(stack, weight)| {
            let names = std::collections::BTreeSet::from_iter(stack.split(';').skip(1));
            names.into_iter().map(|name| (name, weight.parse().unwrap()))
        },
    ));
    assert!(["tucked_in", "[stripped]"].iter().all(|name| shares.contains_key(name)), "{shares:?}");
    for (name, samples) in shares {
        let json = sandbox
            .run(&format!("recorder report --stats --json --filter 'stack == \"{name}\"'"))
            .succeeds()
            .stdout;
        assert_eq!(recorder_tests::stats::Stats::parse(&json).only_event().kept, samples, "{name}");
    }
    for name in ["leaf", "\"leaf(char*)\""] {
        assert!(
            sandbox
                .run(&format!("recorder annotate {name}"))
                .succeeds()
                .stdout
                .contains("leaf(char*)")
        );
    }
    sandbox.run("recorder annotate laef").exits_with(1).says(&["did you mean `leaf`"]);
}

#[test]
fn the_kernel_still_drops_for_a_process_that_keeps_mapping_data() {
    let sandbox = sandbox!();
    sandbox.record("-e cpu-clock --filter 'stack == calloc' -- bystander mmap");
    let event = sandbox.stats().only_event();
    assert!(event.filtered_in_kernel > 4 * event.filtered_in_userspace, "{event:?}");
}
