//! Runs of the `scenes` workload, in which the thread name, DSO and stack of every fault are known
//! in advance.

use std::collections::BTreeMap;

use recorder_tests::faults::WANTED;
use recorder_tests::perf_data::Sample;
use recorder_tests::sandbox::Sandbox;
use serde_json::Value;

/// The number of faults in each step that touches pages.
pub const PAGES: usize = 20;

/// A filter, and the scenes that it keeps.
pub type Case = (String, Box<dyn Fn(&Scene) -> bool>);

pub fn case(filter: &str, keeps: impl Fn(&Scene) -> bool + 'static) -> Case {
    (filter.to_owned(), Box::new(keeps))
}

/// A step that touches pages, and the names that its faults should have.
#[derive(Clone, Debug)]
pub struct Scene {
    pub step: u64,
    pub comm: String,
    pub dso: String,
    /// Empty if the faults happen in the kernel.
    pub function: String,
    pub caller: &'static str,
}

impl Scene {
    pub fn in_kernel(&self) -> bool {
        self.function.is_empty()
    }
}

pub fn scenes(steps: &str) -> Vec<Scene> {
    let (mut scenes, mut outer) = (Vec::new(), Vec::new());
    let (mut comm, mut program) = ("scenes", "scenes");
    for (step, word) in (0..).zip(steps.split_whitespace()) {
        let (verb, value) = word.split_once('=').unwrap_or((word, ""));
        let mut work = |dso: &str, function: &str, caller| {
            let [comm, dso, function] = [comm, dso, function].map(str::to_owned);
            scenes.push(Scene { step, comm, dso, function, caller });
        };
        match verb {
            "parse" => work(program, "json_parse", "handle_request"),
            "emit" => work(program, "json_emit", "flush_log"),
            "next" => work(program, "reader_next", "flush_log"),
            "read" => work("[kernel.kallsyms]", "", "vfs_read"),
            "load" => {
                let name = value.strip_prefix("bin/lib").unwrap();
                work(&format!("lib{name}"), &format!("{name}_touch"), "handle_request");
            }
            "name" => comm = value,
            "exec" => (comm, program) = (value, value),
            "thread" | "fork" => outer.push((comm, program)),
            "end" => (comm, program) = outer.pop().unwrap(),
            _ => {}
        }
    }
    scenes
}

/// Counts the samples of each step, which a sample's address identifies.
pub fn by_step<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> BTreeMap<u64, usize> {
    let mut counts = BTreeMap::new();
    for sample in samples.into_iter().filter(|sample| WANTED.contains(&sample.addr)) {
        *counts.entry((sample.addr - WANTED.start) >> 36).or_default() += 1;
    }
    counts
}

pub fn json_lines(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    let lines = sandbox.run(&format!("recorder script --json {flags}")).succeeds().stdout;
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The flags that record every fault once unfiltered, as event 0, and once for each filter.
pub fn twins(cases: &[Case]) -> String {
    let filtered = cases.iter().map(|(filter, _)| format!(" -e page-faults --filter '{filter}'"));
    format!(
        "-c 1 -d --call-graph dwarf -m 4M -e page-faults/name=all/{}",
        filtered.collect::<String>()
    )
}

/// Checks a recording of [`twins`]: each filter kept the scenes that it should, and exactly the
/// samples that it selects from the unfiltered twin afterwards.
#[track_caller]
pub fn check(sandbox: &Sandbox, steps: &str, cases: &[Case]) {
    let (recording, stats) = (sandbox.recording(), sandbox.stats());
    let all = recording.samples_of(0).count() as u64;
    for (event, (filter, keeps)) in (1..).zip(cases) {
        let wanted = scenes(steps).into_iter().filter(keeps).map(|scene| (scene.step, PAGES));
        assert_eq!(by_step(recording.samples_of(event)), wanted.collect(), "{filter}\n{steps}");

        let hex = |text: &Value| u64::from_str_radix(&text.as_str().unwrap()[2..], 16).unwrap();
        let lines = json_lines(sandbox, &format!("-G -F event,tid,ip,addr --filter '{filter}'"));
        let mut later: Vec<_> = (lines.iter().filter(|line| line["event"] == "all"))
            .map(|line| [line["tid"].as_u64().unwrap(), hex(&line["ip"]), hex(&line["addr"])])
            .collect();
        // Where the CPU does not mark pages as accessed, a new child's stack cannot be read, so its
        // samples may be undecided.
        let ledger = &stats.events[event];
        let excused = if cfg!(target_arch = "aarch64") { ledger.cut("bad_stack") } else { 0 };
        assert!(ledger.undecided <= excused, "{filter}: {ledger:?}");
        let decided = recording.samples_of(event).filter(|sample| !sample.is_undecided);
        let mut live: Vec<_> = decided.map(|s| [s.tid, s.ip, s.addr]).collect();
        later.sort_unstable();
        live.sort_unstable();
        let odd = live.iter().chain(&later).find(|s| live.contains(s) != later.contains(s));
        assert!(live == later, "{filter}: {} live, {} later; {odd:x?}", live.len(), later.len());

        assert_eq!(
            (ledger.kept - ledger.undecided, ledger.kept + ledger.filtered),
            (live.len() as u64, all),
            "{filter}"
        );
        assert_eq!(ledger.filtered_in_kernel + ledger.filtered_in_userspace, ledger.filtered);
    }
}

/// Records the steps under the filters, and checks the result. Returns the workload's output.
#[track_caller]
pub fn perform(sandbox: &Sandbox, steps: &str, cases: &[Case]) -> String {
    let line = format!("recorder record {} -- scenes {steps}", twins(cases));
    let printed = sandbox.run(&line).succeeds().stdout;
    check(sandbox, steps, cases);
    printed
}
