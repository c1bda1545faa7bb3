//! Node, which lists its JIT code on request.

use std::collections::BTreeSet;
use std::sync::Arc;

use recorder_tests::sandbox;

use recorder_tests::turn::Turn;

use super::*;

const NODE: &str = "node --no-turbo-inlining split.js";

pub fn has_node(sandbox: &Sandbox) -> bool {
    write(sandbox, "split.js", include_str!("../../../programs/split.js"));
    sandbox.has_program("node")
}

/// Finds the files that runtimes leave behind. JIT maps go to the /tmp that all tests share, so
/// this holds the sandbox's turn to keep other tests from recording meanwhile.
pub struct Leftovers<'a> {
    sandbox: &'a Sandbox,
    before: BTreeSet<String>,
    _turn: Arc<Turn>,
}

impl<'a> Leftovers<'a> {
    pub fn from_now_on(sandbox: &'a Sandbox) -> Self {
        Self { _turn: sandbox.take_turn(), before: Self::list(sandbox), sandbox }
    }

    fn list(sandbox: &Sandbox) -> BTreeSet<String> {
        let found = sandbox.run("sh -c 'ls -d /tmp/perf-*.map *.log *.dump'").stdout;
        found.lines().map(String::from).collect()
    }

    pub fn files(&self) -> Vec<String> {
        Self::list(self.sandbox).difference(&self.before).cloned().collect()
    }
}

/// Checks that nearly all samples whose leaf is JIT code have a symbol for it, and have `root` on
/// their stack.
#[track_caller]
fn assert_named(sandbox: &Sandbox, root: &str) {
    let stacks = Stacks::of(sandbox, "");
    assert_near(stacks.split(), SPLIT, 0.04, root);
    let script = sandbox.run("recorder script -F ip,sym,dso").succeeds().stdout;
    let leaves_in_jit =
        |stack: &&str| stack.trim().lines().next().is_some_and(|it| it.contains("/tmp/perf-"));
    let compiled = Vec::from_iter(script.split("\n\n").filter(leaves_in_jit));
    let is_named = |stack: &&&str| {
        stack.contains(root) && !stack.trim().lines().next().unwrap().contains("[unknown]")
    };
    let (named, all) = (compiled.iter().filter(is_named).count(), compiled.len());
    assert!(all > 1000 && named * 100 >= all * 95, "{named} of {all}");
}

/// Checks that a `stack` filter on `function` keeps the right share of the samples, even though the
/// runtime compiles `burn` more than once.
#[track_caller]
fn assert_filter_holds(sandbox: &Sandbox, command: &str, function: &str) {
    let filter = format!("-e cpu-clock --filter 'stack == {function}'");
    sandbox.record(&format!("--runtimes -F 1000 -e cpu-clock {filter} -- {command} 4"));
    let kept = sandbox.run("recorder script -F event,ip,sym,symoff").succeeds().stdout;
    let start = |line: &str| {
        let address = line.split_whitespace().next()?;
        let offset = line.rsplit_once("+0x").filter(|it| it.0.contains("burn"))?.1;
        Some(u64::from_str_radix(address, 16).ok()? - u64::from_str_radix(offset, 16).ok()?)
    };
    assert!(BTreeSet::from_iter(kept.lines().filter_map(start)).len() > 1, "{command}");
    let [all, filtered] = &sandbox.stats().events[..] else { panic!("not two events") };
    let under = kept.split("\n\n").filter(|stack| stack.contains("thirty")).count() as u64;
    let decided = filtered.kept - filtered.undecided;
    assert!(decided.abs_diff(under - decided) * 5 < decided, "{under}: {all:?} {filtered:?}");
    assert!(decided > 1000 && filtered.undecided * 20 < all.kept, "{filtered:?}");
}

#[test]
fn node_by_one_command() {
    let sandbox = sandbox!();
    if has_node(&sandbox) {
        let leftovers = Leftovers::from_now_on(&sandbox);
        let outcome = sandbox.run(&format!("recorder flamegraph --runtimes -F 1000 -- {NODE} 3"));
        outcome.succeeds().says(&["NODE_OPTIONS='--perf-basic-prof"]);
        assert_eq!(leftovers.files(), [""; 0]);
        assert_named(&sandbox, "serve ");
        assert_filter_holds(&sandbox, NODE, "thirty");
    }
}

#[test]
fn stacks_pass_through_built_in_functions_and_a_loop_keeps_its_name() {
    const PROGRAM: &str =
        "function hot() { let x = 1; for (let i = 0; i < 3e8; i++) x = x * 31 + i | 0; return x }
        const bus = new (require('events'))(); bus.on('go', function onGo() { hot() });
        setTimeout(function onTimer() { bus.emit('go') }, 1)";
    let sandbox = sandbox!();
    write(&sandbox, "timer.js", PROGRAM);
    for node in versions(&sandbox, "node", "nodejs", "bin/node") {
        sandbox.record(&format!("--runtimes -F 999 --filter 'stack == hot' -- {node} timer.js"));
        let (event, stacks) = (sandbox.stats().only_event(), Stacks::of(&sandbox, ""));
        assert!(event.kept - event.undecided > 100, "{node}: {event:?}");
        assert!(
            stacks.under(&["uv_run", "onTimer ", "hot "]) > 0.95 * stacks.under(&["hot "]),
            "{node}"
        );
    }
}

#[test]
fn without_the_flag_nothing_is_changed_and_a_note_names_the_remedy() {
    let sandbox = sandbox!();
    let environment = sandbox.run("recorder flamegraph -- env").stdout;
    assert!(environment.contains("PATH=") && !environment.contains("_OPTIONS"), "{environment}");
    if has_node(&sandbox) {
        let outcome = sandbox.run(&format!("recorder flamegraph -- {NODE} 1")).succeeds();
        assert_eq!(
            outcome.says(&["Node", "--runtimes"]).stderr.matches("--perf-basic-prof").count(),
            1
        );
    }
}

#[test]
fn nodes_own_dump_names_its_code() {
    let sandbox = sandbox!();
    if has_node(&sandbox) {
        let node = NODE.replace("node", "node --perf-prof --interpreted-frames-native-stack");
        sandbox.record(&format!("--call-graph dwarf -F 1000 -- {node} 3"));
        sandbox.run("sh -c 'rm jit-*.dump'").succeeds();
        assert_named(&sandbox, "serve ");
    }
}
