//! Programs as Debian builds them: optimised, stripped and without frame pointers.

use std::fs;

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::servers::{Postgres, Redis};

use super::json_samples;

/// Flags that sample CPU time with two events: `all` is unfiltered, and `some` keeps the stacks
/// with `function`. Their stacks are of the kind that `flamegraph` and filters use by default.
fn flags(function: &str) -> String {
    format!(
        "--call-graph dwarf -e cpu-clock/name=all,freq=1999/ -e cpu-clock/name=some,freq=2503/ --filter 'stack == {function}'"
    )
}

/// Checks that the event `all` has whole stacks, and that `some` kept the same share of its samples
/// as `all` has under `function`.
#[track_caller]
pub fn assert_whole_and_in_proportion(sandbox: &Sandbox, function: &str) {
    let [all, some] = &sandbox.stats().events[..] else { panic!("not two events") };
    let cut: u64 = all.cut_stacks.iter().map(|cut| cut.1).sum();
    assert!(all.kept > 1000 && cut * 200 <= all.kept, "{all:?}");
    assert!(some.undecided * 200 <= some.kept + some.filtered, "{some:?}");

    let folded = sandbox.run("recorder export --format folded --inline -e all").succeeds().stdout;
    let (mut under, mut whole) = (0.0, 0.0);
    for (stack, weight) in folded.lines().map(|line| line.rsplit_once(' ').unwrap()) {
        let weight: f64 = weight.parse().unwrap();
        whole += weight;
        under += if stack.split(';').skip(1).any(|frame| frame == function) { weight } else { 0.0 };
    }
    let offered = (some.kept + some.filtered) as f64;
    let (shown, kept) = (under / whole, some.kept as f64 / offered);
    let error = (shown * (1.0 - shown) * (1.0 / all.kept as f64 + 1.0 / offered)).sqrt();
    println!("{function}: {cut} of {} cut; shown {shown:.3}, kept {kept:.3}; {some:?}", all.kept);
    assert!(
        (0.02..0.98).contains(&shown) && (shown - kept).abs() < 5.0 * error,
        "{shown} and {kept}"
    );
}

/// Checks that stacks are whole without trusting the ledger: they must end in the frames that a
/// single-threaded program has at its root.
#[track_caller]
fn assert_rooted(sandbox: &Sandbox) {
    let samples = json_samples(sandbox);
    let in_user_space: Vec<_> = samples
        .iter()
        .filter(|it| it["stack"][0]["dso"].as_str().is_some_and(|dso| dso.starts_with('/')))
        .collect();
    let is_rooted = |frames: &[serde_json::Value]| {
        let text = |back: usize, key| {
            frames.iter().nth_back(back).and_then(|frame| frame[key].as_str()).unwrap_or_default()
        };
        text(1, "symbol").starts_with("__libc_start_main") || text(0, "dso").contains("/ld-linux")
    };
    let rooted = in_user_space
        .iter()
        .filter(|sample| is_rooted(sample["stack"].as_array().unwrap()))
        .count();
    assert!(
        rooted > 300 && rooted * 1000 >= in_user_space.len() * 995,
        "{rooted} of {}",
        in_user_space.len()
    );
}

#[test]
fn python() {
    let sandbox = sandbox!();
    let program = "import json, re\n\
        for n in range(150000): re.findall('[a-z]+', json.dumps(json.loads('{\"key\": [%d]}' % n)))\n\
        for n in range(300): compile('x = [1, 2, 3]\\n' * 300, 'text', 'exec')";
    fs::write(sandbox.path("busy.py"), program).unwrap();
    let function = "Py_CompileStringObject";
    sandbox
        .run(&format!("recorder record {} -- /usr/bin/python3 busy.py", flags(function)))
        .succeeds();
    assert_whole_and_in_proportion(&sandbox, function);
    assert_rooted(&sandbox);
}

#[test]
fn the_cpp_compiler() {
    let sandbox = sandbox!();
    if !sandbox.has_program("g++") {
        return;
    }
    fs::write(sandbox.path("busy.cc"), "#include <regex>\nstd::regex pattern(\"a+\");").unwrap();
    sandbox
        .run(&format!("recorder record {} -- g++ -O2 -c busy.cc", flags("instantiate_decl")))
        .succeeds();
    assert_whole_and_in_proportion(&sandbox, "instantiate_decl(tree_node*, bool, bool)");
    assert_rooted(&sandbox);
}

#[test]
fn redis() {
    let sandbox = sandbox!();
    let Some(redis) = Redis::start(&sandbox) else { return };
    let load = redis.client("redis-benchmark", "-q -t set,get -n 600000 -r 100000 -P 16");
    sandbox
        .run(&format!(
            "recorder record {} -p {} -- {load}",
            flags("setCommand"),
            redis.server.pid()
        ))
        .succeeds();
    assert_whole_and_in_proportion(&sandbox, "setCommand");
    assert_rooted(&sandbox);
}

#[test]
fn postgresql() {
    let sandbox = sandbox!();
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let (flags, server) = (flags("standard_planner"), postgres.server.pid());
    sandbox.run(&format!("recorder record {flags} -p {server} -- {}", postgres.load(2))).succeeds();
    assert_whole_and_in_proportion(&sandbox, "standard_planner");
    assert_rooted(&sandbox);
}
