//! Tests of the verdicts that the pipeline gives to synthetic samples, including when binaries are
//! missing or replaced and when records are lost.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use tempfile::TempDir;

use super::*;
use crate::format::ledger::{Tally, sum};
use crate::format::note::UndecidedCause;
use crate::format::side_band::FileIdentity;
use crate::format::{LiveStream, Pid};
use crate::host::clock::Clock;
use crate::synthetic::{FIRST_PID, FUNCTIONS, Script, binary, build, inode_of};

const A: i32 = FIRST_PID;
const B: i32 = FIRST_PID + 1;
const BASE: u64 = 0x10_0000;
const FIRST: u64 = BASE + FUNCTIONS[0];
const SECOND: u64 = BASE + FUNCTIONS[1];
const UNREADABLE: Verdict = Verdict::Undecided(UndecidedCause::UnreadableBinary);
const UNDESCRIBED: Verdict = Verdict::Undecided(UndecidedCause::LostRecords);
const CUT: Verdict = Verdict::Undecided(UndecidedCause::CutStack);

/// A consumer that stores, for each kept sample, the cause if it was undecided.
#[derive(Default)]
pub struct Marks(pub Vec<Option<UndecidedCause>>);

impl Consumer for Marks {
    const KEEPS_IDS: bool = false;

    fn sample(&mut self, _: &Header, _: &mut Machine, sample: &Sample) -> Result<()> {
        self.0.push(sample.marks.undecided);
        Ok(())
    }
}

struct Rig {
    script: Script,
    stream: LiveStream,
    pipeline: Pipeline<Marks>,
    directory: TempDir,
}

impl Rig {
    fn new(filter: &str) -> Self {
        Self::with(filter, Undecided::Keep)
    }

    fn with(filter: &str, undecided: Undecided) -> Self {
        let script = Script::default();
        let filters = Filters::for_every_event(&[filter.into()]).unwrap();
        let config = Config { filters, undecided, ..Config::default() };
        let pipeline = Pipeline::new(Machine::live(Clock::REALTIME), config, Marks::default());
        Self {
            stream: LiveStream::new(script.header.clone()),
            script,
            pipeline,
            directory: tempfile::tempdir().unwrap(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn start(&mut self, pid: i32, name: &str, identity: FileIdentity) {
        let path = self.path(name);
        self.script.rename(pid, name, true).map(pid, BASE, path, identity);
    }

    fn evaluate(&mut self, pid: i32, stack: &[u64]) -> Verdict {
        let records = self.script.sample(pid, stack).take();
        self.stream.feed(&records, &mut self.pipeline).unwrap();
        self.stream.release(u64::MAX, &mut self.pipeline).unwrap();
        self.pipeline
            .consumer
            .0
            .pop()
            .map_or(Verdict::Drop, |mark| mark.map_or(Verdict::Keep, Verdict::Undecided))
    }

    fn pass_time(&mut self) {
        self.script.time += 2_000_000_000;
        self.pipeline.advance_to(self.script.time);
    }

    /// Sleeps, so that the records to come are clearly later than the files' changes so far.
    fn advance_past_file_changes(&mut self) {
        sleep(Duration::from_millis(25));
        self.script.at(Clock::REALTIME.now_ns());
    }

    fn tally(&mut self) -> Tally {
        self.pipeline.conclude(&self.script.header, self.stream.ledger_mut()).unwrap();
        self.stream.ledger().tally(0)
    }
}

#[test]
fn a_binary_that_could_not_be_read_is_tried_again() {
    for trigger_retry in [Rig::pass_time, |rig: &mut Rig| rig.start(B, "app", build(1))] {
        let mut rig = Rig::new("sym == f");
        rig.start(A, "app", build(1));
        assert_eq!([FIRST, SECOND].map(|ip| rig.evaluate(A, &[ip])), [UNREADABLE; 2]);
        binary(&rig.path("app"), ["f", "g"], build(1));
        trigger_retry(&mut rig);
        assert_eq!(
            [FIRST, SECOND].map(|ip| rig.evaluate(A, &[ip])),
            [Verdict::Keep, Verdict::Drop]
        );
        let tally = rig.tally();
        assert_eq!(
            (tally.kept, tally.filtered, tally.undecided_kept),
            (3, 1, [2, 0, 0, 0, 0, 0, 0, 0, 0])
        );
    }
}

#[test]
fn a_sample_is_undecided_only_if_its_verdict_depends_on_what_is_unknown() {
    let cases = [
        ("dso == app", Verdict::Keep),
        ("sym == f || comm == app", Verdict::Keep),
        ("sym == f, dso == other", Verdict::Drop),
        ("sym == f, dso == app", UNREADABLE),
        ("sym != f", UNREADABLE),
        ("stack != f", UNREADABLE),
    ];
    for (filter, verdict) in cases {
        let mut rig = Rig::new(filter);
        rig.start(A, "app", build(1));
        assert_eq!(rig.evaluate(A, &[FIRST]), verdict, "{filter}");
    }
}

#[test]
fn another_build_under_the_same_name_is_not_taken_for_the_recorded_one() {
    let mut rig = Rig::new("sym == f");
    binary(&rig.path("app"), ["g", "f"], build(2));
    rig.start(A, "app", build(1));
    assert_eq!(rig.evaluate(A, &[FIRST]), UNREADABLE);
}

#[test]
fn a_file_without_a_build_id_is_distinguished_from_the_file_that_overwrote_it() {
    let mut rig = Rig::new("sym == f");
    let path = rig.path("app");
    let mut modified = None;
    for (pid, functions, verdict) in
        [(A, ["f", "g"], Verdict::Keep), (B, ["g", "f"], Verdict::Drop)]
    {
        // As by `cp -p`: the inode, the size and the mtime stay.
        binary(&path, functions, FileIdentity::UNKNOWN);
        let file = fs::File::open(&path).unwrap();
        file.set_modified(*modified.get_or_insert(file.metadata().unwrap().modified().unwrap()))
            .unwrap();
        rig.advance_past_file_changes();
        rig.start(pid, "app", inode_of(&path));
        assert_eq!(rig.evaluate(pid, &[FIRST]), verdict);
    }
    assert_eq!(rig.evaluate(A, &[FIRST]), Verdict::Keep);
}

#[test]
fn a_file_without_a_build_id_is_not_used_for_samples_from_before_it_changed() {
    let mut rig = Rig::new("sym == f");
    let path = rig.path("app");
    binary(&path, ["f", "g"], FileIdentity::UNKNOWN);
    rig.advance_past_file_changes();
    rig.start(A, "app", inode_of(&path));
    sleep(Duration::from_millis(25));
    binary(&path, ["g", "f"], FileIdentity::UNKNOWN);
    assert_eq!(rig.evaluate(A, &[FIRST]), UNREADABLE);

    // A file with another inode is not used either.
    binary(&rig.path("other"), ["g", "f"], FileIdentity::UNKNOWN);
    rig.advance_past_file_changes();
    rig.start(B, "other", inode_of(&path));
    assert_eq!(rig.evaluate(B, &[FIRST]), UNREADABLE);
}

#[test]
fn an_idle_binary_is_closed_and_its_facts_stay_cached() {
    let mut rig = Rig::new("sym == f");
    let path = rig.path("app");
    let is_mapped =
        || fs::read_to_string("/proc/self/maps").unwrap().contains(path.to_str().unwrap());
    binary(&path, ["f", "g"], build(1));
    rig.start(A, "app", build(1));
    assert_eq!((rig.evaluate(A, &[FIRST]), is_mapped()), (Verdict::Keep, true));
    fs::remove_file(&path).unwrap();
    for _ in 0..2 {
        rig.pass_time();
    }
    assert_eq!((is_mapped(), rig.evaluate(A, &[FIRST])), (false, Verdict::Keep));
}

#[test]
fn a_stack_that_is_cut_is_undecided_unless_a_known_frame_matches() {
    let mut rig = Rig::new("stack == f");
    binary(&rig.path("app"), ["f", "g"], build(1));
    let app = fs::File::options().write(true).open(rig.path("app")).unwrap();
    app.write_all_at(&[0xe8], FUNCTIONS[1] - 5).unwrap();
    binary(&rig.path("lib"), ["main", "h"], build(2));
    let library = rig.path("lib");
    let in_main = 2 * BASE + FUNCTIONS[0] + 8;
    rig.start(A, "app", build(1));
    rig.script.map(A, 2 * BASE, library, build(2));
    let limit = rig.script.header.events[0].attr.frame_limit();
    let (in_f, in_g) = (FIRST + 8, SECOND + 8);
    assert_eq!(rig.evaluate(A, &[in_g, in_g, in_main]), Verdict::Drop);
    assert_eq!(rig.evaluate(A, &[vec![in_g; limit - 1], vec![in_main]].concat()), Verdict::Drop);
    assert_eq!(rig.evaluate(A, &vec![in_g; limit]), CUT);
    assert_eq!(rig.evaluate(A, &[in_g, in_g]), CUT);
    assert_eq!(rig.evaluate(A, &[in_g, in_f]), Verdict::Keep);
    // The call at the very end of `f` returns to where `g` starts.
    assert_eq!(rig.evaluate(A, &[in_g, SECOND, in_main]), Verdict::Keep);
    let cuts = rig.tally().cut_stacks;
    assert_eq!([Cut::DepthLimit, Cut::NoFramePointer].map(|cause| cuts[cause as usize]), [1, 2]);
}

#[test]
fn a_stack_that_is_cut_is_dropped_unless_its_process_maps_code_that_may_match() {
    let mut rig = Rig::new("stack == f");
    let paths = ["app", "lib", "gone"].map(|name| rig.path(name));
    binary(&paths[0], ["g", "h"], build(1));
    binary(&paths[1], ["f", "h"], build(2));
    for (pid, library) in [(A, &paths[1]), (B, &paths[2])] {
        rig.start(pid, "app", build(1));
        assert_eq!(rig.evaluate(pid, &[FIRST]), Verdict::Drop);
        rig.script.map(pid, 2 * BASE, library, build(2));
        assert_eq!(rig.evaluate(pid, &[FIRST]), CUT);
        rig.start(pid, "app", build(1));
        assert_eq!(rig.evaluate(pid, &[FIRST]), Verdict::Drop);
    }
}

#[test]
fn an_undescribed_process_is_undecided_and_queued_for_reading_from_proc() {
    for filter in ["comm == x", "dso == x", "sym == x", "stack == x", "cgroup == /x"] {
        let mut rig = Rig::new(filter);
        assert_eq!(rig.evaluate(A, &[FIRST]), UNDESCRIBED, "{filter}");
        assert_eq!(rig.pipeline.machine.take_description_requests(), [Pid(A)]);
    }
    assert_eq!(Rig::new("dso == \"[unknown]\"").evaluate(A, &[FIRST]), Verdict::Keep);
}

#[test]
fn a_cgroups_path_means_each_cgroup_that_has_it() {
    let mut rig = Rig::new("cgroup == /web");
    for (id, path, verdict) in
        [(5, "/web", Verdict::Keep), (6, "/db", Verdict::Drop), (7, "/web", Verdict::Keep)]
    {
        rig.script.encoder().cgroup(id, path.as_bytes());
        rig.script.cgroup = id;
        assert_eq!(rig.evaluate(A, &[FIRST]), verdict);
    }
}

#[test]
fn undecided_samples_that_are_dropped_are_still_counted() {
    let mut rig = Rig::with("sym == f", Undecided::Drop);
    rig.start(A, "app", build(1));
    assert_eq!([A, B].map(|pid| rig.evaluate(pid, &[FIRST])), [Verdict::Drop; 2]);
    let tally = rig.tally();
    assert_eq!((tally.kept, tally.filtered), (0, 2));
    assert_eq!(
        (tally.undecided_kept, tally.undecided_dropped),
        ([0; 9], [1, 1, 0, 0, 0, 0, 0, 0, 0])
    );
}

#[test]
fn a_name_that_matched_before_it_was_evicted_is_not_reported_as_unmatched() {
    let mut rig = Rig::new("comm == early || dso == early || comm == never");
    rig.start(A, "early", build(1));
    rig.script.rename(A, "late", true).rename(A, "late", true);
    rig.evaluate(A, &[FIRST]);
    rig.pass_time();
    assert!(rig.pipeline.machine.comms().all(|name| name != b"early"));
    // The name was replaced before any sweep, but not forgotten until then.
    let warnings = rig.pipeline.filter.filters.unmatched_names(&rig.pipeline.machine);
    assert!(warnings.len() == 1 && warnings.first().unwrap().contains("`never`"), "{warnings:?}");
}

/// Processes exec one of two builds whose functions are swapped, while records are lost and files
/// come and go. Returns the number of samples.
fn run_amid_faults(rig: &mut Rig, rng: &mut Rng, is_wanted: fn(bool, bool) -> bool) -> u64 {
    let names = ["even", "odd"];
    let functions = [["f", "g"], ["g", "f"]];
    let mut running = [0; 4];
    let mut samples = 0;
    for process in 0..4 {
        rig.start(A + process, names[0], build(0));
    }
    for _ in 0..400 {
        let process = rng.usize(..4);
        let program = rng.usize(..2);
        let pid = A + process as i32;
        match rng.u8(..20) {
            0 => binary(&rig.path(names[program]), functions[program], build(program as u32)),
            1 => binary(&rig.path(names[program]), functions[1 - program], build(9)),
            2 => drop(fs::remove_file(rig.path(names[program]))),
            3 => rig.pass_time(),
            4 | 5 => {
                running[process] = program;
                rig.start(pid, names[program], build(program as u32));
            }
            6 if rng.bool() => {
                running[process] = program;
                rig.script.lose_records();
            }
            7..=10 => {
                let since = rig.script.time;
                let program = running[process];
                let path = rig.path(names[program]);
                rig.script.rename(pid, names[program], false).map(
                    pid,
                    BASE,
                    path,
                    build(program as u32),
                );
                rig.script.mark_described(pid, since);
            }
            _ => {
                let function = rng.usize(..2);
                let wanted =
                    is_wanted(functions[running[process]][function] == "f", running[process] == 0);
                let verdict = rig.evaluate(pid, &[BASE + FUNCTIONS[function]]);
                assert_ne!(verdict, if wanted { Verdict::Drop } else { Verdict::Keep });
                samples += 1;
            }
        }
    }
    samples
}

#[test]
fn no_fault_causes_a_wrong_verdict() {
    type Truth = fn(bool, bool) -> bool;
    let filters: [(&str, Truth); 4] = [
        ("sym == f", |in_f, _| in_f),
        ("comm == even", |_, is_even| is_even),
        ("stack != f || dso == even", |in_f, is_even| !in_f || is_even),
        ("sym == g, comm != even", |in_f, is_even| !in_f && !is_even),
    ];
    for (filter, is_wanted) in filters {
        let mut totals = [0; 3];
        for seed in 0..10 {
            println!("{filter}: seed {seed}");
            let mut rig = Rig::new(filter);
            let samples = run_amid_faults(&mut rig, &mut Rng::with_seed(seed), is_wanted);
            let tally = rig.tally();
            assert_eq!(tally.kept + tally.filtered, samples);
            let undecided = sum(tally.undecided_kept);
            for (total, more) in
                totals.iter_mut().zip([tally.kept - undecided, undecided, tally.filtered])
            {
                *total += more;
            }
        }
        assert!(totals.iter().all(|&total| total > 100), "{filter}: {totals:?}");
    }
}
