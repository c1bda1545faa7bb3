//! Many kinds of failure in one recording, in an order that `RECORDER_SEED` chooses.

use std::fs;

use fastrand::Rng;
use recorder_tests::cgroup::Cgroup;
use recorder_tests::faults::WANTED;
use recorder_tests::perf_data::PerfData;
use recorder_tests::process::Signal;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};

use super::{EVERY_FAULT, Shell, write_build};
use crate::safety::{dated_files, stats_of};

const PAGES: u64 = 20;
const FILTERS: usize = 4;

/// One run of `two_sides`.
#[derive(Clone, Copy, Debug)]
struct Run {
    is_swapped: bool,
    has_build_id: bool,
    has_wanted_name: bool,
    is_in_cgroup: bool,
    pages: [u64; 2],
}

impl Run {
    /// Returns, for each filter, whether it should keep this run's faults in the function `side`.
    fn wants(&self, side: usize) -> [bool; FILTERS] {
        let is_side_a = side == usize::from(self.is_swapped);
        [is_side_a, is_side_a, self.has_wanted_name, self.is_in_cgroup]
    }
}

struct Chaos<'a> {
    shell: Shell,
    cgroup: &'a Cgroup,
    rng: Rng,
    runs: Vec<Run>,
}

impl<'a> Chaos<'a> {
    fn start(sandbox: &Sandbox, cgroup: &'a Cgroup, flags: &str) -> Self {
        for (is_swapped, id) in [(false, 0), (true, 0), (false, 1), (true, 2)] {
            write_build(sandbox, &format!("build-{is_swapped}-{}", id > 0), is_swapped, id);
        }
        fs::create_dir(sandbox.path("app")).unwrap();
        let in_cgroup = format!("cgroup == /{}", cgroup.name);
        let filters: [&str; FILTERS] =
            ["sym == side_a", "stack == side_a", "comm == wanted", &in_cgroup];
        let events = filters.map(|filter| format!("{EVERY_FAULT} --filter '{filter}'")).join(" ");
        let shell = Shell::record(sandbox, &format!("{events} -m 64 --side-band-pages 16 {flags}"));
        Self { shell, cgroup, rng: host::seeded(), runs: Vec::new() }
    }

    /// The command line that puts a build in place and runs it.
    fn command(&mut self, run: Run, steps: &str) -> String {
        let build = format!("build-{}-{}", run.is_swapped, run.has_build_id);
        let path = if run.has_wanted_name { "app/wanted" } else { "app/other" };
        let (number, [first, second]) = (self.runs.len(), run.pages);
        self.runs.push(run);
        let procs = self.cgroup.dir.join("cgroup.procs");
        let join =
            if run.is_in_cgroup { format!("echo 0 > {};", procs.display()) } else { String::new() };
        let mishap = self.rng.u8(..6);
        let vanish = if mishap == 4 { "vanish" } else { "" };
        let exec = format!("{join} exec {path} {number} {first} {second} {vanish} {steps}");
        match mishap {
            0 | 4 => format!("cp {build} {path}; ({exec})"),
            1 => format!("cp -p {build} {path}; ({exec})"),
            2 => format!("cp {build} new; mv new {path}; ({exec})"),
            3 => format!("cp {build} {path}; ({exec}); rm {path}"),
            _ => format!("unshare -m sh -c 'mount -t tmpfs none app; cp {build} {path}; {exec}'"),
        }
    }

    fn any_run(&mut self, steps: &str) -> String {
        let [is_swapped, has_build_id, has_wanted_name, is_in_cgroup] =
            [(); 4].map(|()| self.rng.bool());
        let run =
            Run { is_swapped, has_build_id, has_wanted_name, is_in_cgroup, pages: [PAGES; 2] };
        self.command(run, steps)
    }

    /// Returns a command that takes `pages` faults. Every filter wants all of them, so that a lost
    /// unwanted sample cannot hide a wanted one that was dropped.
    fn flood(&mut self, pages: u64) -> String {
        let run = Run {
            is_swapped: false,
            has_build_id: true,
            has_wanted_name: true,
            is_in_cgroup: true,
            pages: [pages, 0],
        };
        self.command(run, "")
    }

    fn episode(&mut self, kind: u8) {
        let steps = ["", "rest", "rest warm rest"][self.rng.usize(..3)];
        match kind {
            0 => {
                let line = self.flood(6000);
                self.shell.run_while_stopped(&line);
                self.shell.run("sleep 0.1");
            }
            // The side-band ring overflows, so the run's exec record is lost. The run takes its
            // faults while recorder is finding that out.
            1 => {
                let storms = host::cpus()
                    .into_iter()
                    .map(|cpu| format!("taskset -c {cpu} two_sides 0 0 0 storm; "));
                let line = storms.collect::<String>()
                    + &format!("({}) & sleep 0.03", self.any_run("rest rest rest"));
                self.shell.run_while_stopped(&line);
                self.shell.run("wait $!");
            }
            2 => {
                let line = self.any_run("storm");
                self.shell.run_while_stopped(&line);
            }
            3 => {
                let line = (0..3).map(|_| self.any_run("")).collect::<Vec<_>>().join("; ");
                self.shell.run_while_stopped(&line);
            }
            4 => self.cgroup.recreate(),
            _ => {
                let line = self.any_run(steps);
                self.shell.run(&line);
            }
        }
    }

    /// Runs each kind of episode `rounds` times, in random order, and calls `between` before each.
    fn episodes(&mut self, rounds: usize, mut between: impl FnMut(&mut Self)) {
        let mut kinds: Vec<u8> = (0..12).cycle().take(12 * rounds).collect();
        self.rng.shuffle(&mut kinds);
        for kind in kinds {
            between(self);
            self.episode(kind);
        }
    }
}

#[derive(Debug, Default)]
struct Sums {
    wanted_kept: u64,
    unwanted_kept: u64,
    lost: u64,
    in_kernel: u64,
}

#[track_caller]
fn check(sandbox: &Sandbox, runs: &[Run], files: &[String]) {
    let (mut sums, mut side_band_lost) = ([(); FILTERS].map(|()| Sums::default()), 0);
    for file in files {
        let stats = stats_of(sandbox, file);
        let recording = PerfData::parse(&fs::read(sandbox.path(file)).unwrap());
        side_band_lost += stats.side_band_lost;
        for (event, (ledger, sums)) in stats.events.iter().zip(&mut sums).enumerate() {
            ledger.assert_balanced();
            let marked = recording.samples_of(event).filter(|sample| sample.is_undecided).count();
            assert_eq!(
                (ledger.kept, ledger.undecided),
                (recording.samples_of(event).count() as u64, marked as u64)
            );
            for sample in recording.samples_of(event) {
                let (run, side) = ((sample.addr - WANTED.start) >> 32, sample.addr >> 31 & 1);
                let is_wanted = runs[run as usize].wants(side as usize)[event];
                assert!(
                    is_wanted || sample.is_undecided,
                    "{:?} kept run {run}: {:?}",
                    ledger.filter,
                    runs[run as usize]
                );
                *if is_wanted { &mut sums.wanted_kept } else { &mut sums.unwanted_kept } += 1;
            }
            sums.lost += ledger.lost;
            sums.in_kernel += ledger.filtered_in_kernel;
        }
    }
    for (event, sums) in sums.iter().enumerate() {
        let faults = |is_wanted| -> u64 {
            let sides = runs
                .iter()
                .flat_map(|run| [0, 1].map(|side| (run.wants(side)[event], run.pages[side])));
            sides.filter(|&(wants, _)| wants == is_wanted).map(|(_, pages)| pages).sum()
        };
        let (wanted, unwanted) = (faults(true), faults(false));
        println!("event {event}: {wanted} wanted, {unwanted} unwanted; {sums:?}");
        assert!(
            (sums.wanted_kept..=sums.wanted_kept + sums.lost).contains(&wanted),
            "event {event}"
        );
        // Keeping every sample would pass the check above, so check that some were dropped.
        assert!(sums.unwanted_kept < unwanted * 9 / 10 && sums.lost > 0 && sums.in_kernel > 0);
    }
    assert!(side_band_lost > 0 && sums[0].unwanted_kept > 0);
}

#[test]
fn amid_faults_no_wanted_sample_is_dropped_and_every_part_balances() {
    let sandbox = sandbox!();
    let Some(cgroup) = Cgroup::create("faults") else { return };
    let mut chaos = Chaos::start(&sandbox, &cgroup, "--switch-output=signal,70ms");
    chaos.episodes(5, |chaos| {
        if chaos.rng.bool() {
            chaos.shell.0.signal(Signal::USR2);
        }
    });
    chaos.shell.finish();
    let parts = dated_files(&sandbox);
    assert!(parts.len() > 10);
    check(&sandbox, &chaos.runs, &parts);
}

#[test]
fn amid_faults_no_wanted_sample_is_dropped_while_the_output_stalls() {
    let sandbox = sandbox!();
    let Some(cgroup) = Cgroup::create("stalls") else { return };
    sandbox.run("mkfifo pipe").succeeds();
    let reader = sandbox.spawn("dd if=pipe of=piped.data bs=64K");
    let mut chaos = Chaos::start(&sandbox, &cgroup, "-o pipe");
    chaos.episodes(2, |_| {});
    // With the reader stopped, the pipeline first lags behind the changes to the binaries, and then
    // the queue fills up.
    reader.signal(Signal::STOP);
    chaos.episodes(1, |_| {});
    let flood = chaos.flood(200_000);
    chaos.shell.run(&flood);
    reader.signal(Signal::CONT);
    chaos.episodes(1, |_| {});
    chaos.shell.finish();
    reader.finish().succeeds();
    sandbox.run("recorder repair -i piped.data -o perf.data").succeeds();
    check(&sandbox, &chaos.runs, &["perf.data".into()]);
}
