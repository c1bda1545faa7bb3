//! jitdump files, and code whose symbol comes late.

use recorder_tests::{host, sandbox};

const FAULTS: &str = "-e page-faults:u -c 1";
const STEPS: &str = "load=0,first run=0 load=0,second run=0 run=0 load=10,third run=10 move=0,10 \
                     load=0,fourth run=10 run=0";
const COUNTS: [(&str, usize); 4] =
    [("first", 100), ("second", 300), ("third", 100), ("fourth", 100)];

#[test]
fn code_that_is_replaced_or_moved_has_the_name_of_its_time() {
    let sandbox = sandbox!();
    for flags in ["", "-N", "--call-graph dwarf", "--overwrite"] {
        sandbox.record(&format!("{FAULTS} {flags} -- jit {STEPS}"));
        if flags != "-N" {
            sandbox.run("sh -c 'rm jit-*.dump'").succeeds();
        }
        let script = sandbox.run("recorder script -F ip,sym,dso,dsoff -G").succeeds().stdout;
        let functions = sandbox.functions();
        for (name, count) in COUNTS {
            let kept = sandbox.run(&format!("recorder script -F ip -G --filter 'sym == {name}'"));
            let found =
                [script.matches(&format!(" {name} (")).count(), kept.stdout.lines().count()];
            assert_eq!(found, [count; 2], "{flags}: {name}");
            assert!(functions.contains(&(name.into(), count as u64)), "{flags}: {functions:?}");
        }
        assert_eq!(script.matches(".map+0x2000000000").count(), 600, "{script}");
    }
}

#[test]
fn replaced_code_keeps_its_name_whichever_ring_is_drained_first() {
    let [one, .., other] = host::cpus()[..] else { return host::skip("needs two CPUs") };
    let sandbox = sandbox!();
    for [early, late] in [[one, other], [other, one]] {
        let steps = format!("cpu={early} load=0,first run=0 cpu={late} load=0,second run=0");
        sandbox.record(&format!("{FAULTS} -- jit {steps}"));
        sandbox.run("sh -c 'rm jit-*.dump'").succeeds();
        let functions = sandbox.functions();
        for name in ["first", "second"] {
            assert!(functions.contains(&(name.into(), 100)), "{steps}: {functions:?}");
        }
    }
}

#[test]
fn a_filter_goes_by_the_name_of_the_time_while_recording() {
    let sandbox = sandbox!();
    sandbox.record(&format!("{FAULTS} --filter 'sym == second' -- jit {STEPS}"));
    let event = sandbox.stats().only_event();
    assert_eq!([event.kept, event.undecided], [300, 0]);
}

#[test]
fn code_that_has_no_name_yet_is_undecided_until_the_map_catches_up() {
    let sandbox = sandbox!();
    let steps = "'name=200000000100 8 other' run=100 run=0 run=10 run=20 wait \
                 'name=200000000000 8 wanted' 'name=200000000010 8 unwanted' wait forget";
    for (flags, expected) in [("", [300, 300]), ("--runtimes", [200, 100])] {
        let filter = "--filter 'addr != 0, sym == wanted'";
        let mut recorder =
            sandbox.spawn(&format!("recorder record {FAULTS} {flags} {filter} -- jit {steps}"));
        recorder.read_line();
        for _ in 0..2 {
            recorder.read_line();
            std::thread::sleep(std::time::Duration::from_millis(700));
            recorder.send_line();
        }
        recorder.finish().succeeds();
        let event = sandbox.stats().only_event();
        assert_eq!([event.kept, event.undecided], expected, "{flags}: {event:?}");
        assert_eq!(event.undecided_by_cause["unnamed_code"], event.undecided);
        event.assert_balanced();
    }
}
