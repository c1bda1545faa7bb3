//! A filter on the length of a wait that is cut into pieces.

use std::thread::sleep;
use std::time::Duration;

use recorder_tests::agent::Agent;
use recorder_tests::sandbox;

use super::*;
use crate::safety::dated_files;

#[test]
fn a_piece_is_undecided_if_its_verdict_depends_on_the_rest() {
    let sandbox = sandbox!(Paired);
    for (filter, matches) in [("wait >= 900ms", true), ("wait in 50ms..800ms", false)] {
        sandbox.run("sh -c 'rm -f perf.data*'").succeeds();
        let flags = format!("{WAITS} --switch-output=250ms --filter '{filter}'");
        sandbox.run(&format!("recorder record {flags} -- sleep 1")).succeeds();
        let (mut kept, mut certain) = (0, 0);
        for part in dated_files(&sandbox) {
            balanced_ledger(&sandbox, &format!("-i {part}"));
            let script =
                sandbox.run(&format!("recorder script --json -i {part}")).succeeds().stdout;
            for line in script.lines().filter(|line| line.contains("nanosleep")) {
                let period = number(&serde_json::from_str(line).unwrap(), "period");
                let is_undecided = line.contains("open_wait");
                kept += period;
                certain += if is_undecided { 0 } else { period };
                let stacks = Folded::of(&sandbox, &format!("-i {part}"));
                assert_eq!(stacks.time(&["[undecided];", "nanosleep"]) > 0, is_undecided);
            }
        }
        assert!(kept > certain, "{filter}");
        assert!(
            if matches { kept >= 1000 * MILLISECOND } else { certain == 0 },
            "{filter}: {kept}"
        );
    }
}

#[test]
fn a_request_to_serve_does_not_change_another_clients_profile() {
    let sandbox = sandbox!();
    let mut sleeper = sandbox.spawn("sh -c 'echo; while read line; do echo; done'");
    sleeper.read_line();
    let flags = format!("{WAITS} --filter 'wait >= 900ms' -p {}", sleeper.pid());
    let agent = Agent::start(&sandbox, &flags);
    for _ in 0..4 {
        sleep(Duration::from_millis(250));
        agent.client.get("/debug/pprof/offcpu?last=1m").has_status(200);
    }
    sleeper.send_line();
    sleeper.read_line();
    let profile = || agent.client.get("/debug/pprof/offcpu?last=1m");
    let text = profile().decompressed_text();
    let seconds: f64 =
        text.split_once(" s kept").unwrap().0.rsplit(' ').next().unwrap().parse().unwrap();
    // These are the whole wait, and the one that has just begun.
    assert!(seconds >= 1.0 && profile().ledger()[0] <= 2, "{text}");
}
