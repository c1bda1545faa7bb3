//! Tests the name tables by reading them back as the eBPF program does.

use fastrand::Rng;
use recorder_common::files::UnknownFile;
use recorder_common::names::{Tables, UNKNOWN_FILES, WORDS};
use tempfile::TempDir;

use super::*;
use crate::format::Tid;
use crate::pipeline::filter::Filters;
use crate::synthetic::{FIRST_PID, FUNCTIONS, MAPPING_BYTES, Script, binary, build};

const BASE: u64 = 0x10_0000;
/// The number of the fact for each of the test filter's terms.
const COMM: u8 = 0;
const SYM: u8 = 1;
const CGROUP: u8 = 2;

/// Reads the tables as the eBPF program does.
impl Tables for NameTables {
    fn word(&self, index: u32) -> Option<u64> {
        (index < WORDS).then(|| self.load(index))
    }
}

struct Rig {
    script: Script,
    machine: Machine,
    filters: Filters,
    tables: NameTables,
    directory: TempDir,
}

impl Rig {
    /// Creates the binaries `0` and `1`, which have the functions `f` and `g` in opposite orders.
    fn new() -> Self {
        let script = Script::default();
        let directory = tempfile::tempdir().unwrap();
        binary(&directory.path().join("0"), ["f", "g"], build(0));
        binary(&directory.path().join("1"), ["g", "f"], build(1));
        let mut filters =
            Filters::for_every_event(&["comm ~ *7 || sym == f || cgroup == /web".into()]).unwrap();
        filters.compile_for_new_events(&script.header).unwrap();
        let tables =
            NameTables::new(SharedMemory::private(WORDS as usize * 8), true, 2, Clock::MONOTONIC);
        let mut rig =
            Self { script, machine: Machine::live(Clock::MONOTONIC), filters, tables, directory };
        rig.publish();
        rig
    }

    fn observe(&mut self) {
        for record in Record::all(&self.script.take()) {
            self.tables.withdraw_outdated(record);
            self.machine.observe(&self.script.header, record);
        }
    }

    fn publish(&mut self) {
        self.observe();
        self.script.time += SHORTEST_GENERATION_NS;
        self.tables.publish(&self.machine, self.filters.evaluator_of(0).unwrap(), self.script.time);
    }

    /// Does what the pipeline does for a sample that the kernel left undecided.
    fn learn(&mut self, pid: i32) {
        self.observe();
        let evaluator = self.filters.evaluator_of(0).unwrap();
        let thread = self.machine.view(Pid(pid), Tid(pid));
        self.tables.add_thread(&thread, evaluator);
        evaluator.binary_facts(
            &thread.machine.symbols,
            thread.locate(crate::format::record::Mode::User, BASE).dso,
            || {},
        );
        self.publish();
    }

    /// Has `pid` exec a program. Each `alias` spells the path differently, so it counts as another
    /// binary.
    fn start(&mut self, pid: i32, program: u32, alias: usize) {
        let path = format!(
            "{}{}{program}",
            self.directory.path().display(),
            "/".repeat(1 + alias % 100) + &"./".repeat(alias / 100)
        );
        self.script.rename(pid, "app", true).map(pid, BASE, path, build(program));
    }

    fn is_in_f(&self, pid: i32, address: u64) -> Option<bool> {
        let facts = self.tables.facts_of_instruction(
            self.tables
                .mappings_of(pid as u32)
                .filter(|_| self.tables.is_current(pid as u32, 0) == Some(true))?,
            address,
        )?;
        Some(holds(facts, SYM))
    }
}

fn holds(facts: Facts, test: u8) -> bool {
    !(facts & Facts::only(test)).is_empty()
}

#[test]
fn a_new_thread_name_finds_room_after_any_number_of_others() {
    let mut rig = Rig::new();
    let names: Vec<_> = (0..20_000).map(|number| format!("job-{number}")).collect();
    let answer = |rig: &Rig, name: &str| {
        rig.tables.facts_of_key(Key::of_comm(name.as_bytes())).map(|facts| holds(facts, COMM))
    };
    for name in &names {
        rig.script.rename(FIRST_PID, name, false);
        rig.learn(FIRST_PID);
        assert_eq!(answer(&rig, name), Some(name.ends_with('7')));
    }
    assert!(names.iter().all(|name| answer(&rig, name) != Some(!name.ends_with('7'))));
}

#[test]
fn a_cgroup_is_known_from_the_moment_when_it_was_written() {
    let mut rig = Rig::new();
    rig.script.encoder().cgroup(5, b"/web");
    rig.observe();
    let evaluator = rig.filters.evaluator_of(0).unwrap();
    let before = Clock::MONOTONIC.now_ns();
    let knew = [(5, before), (5, before), (5, u64::MAX), (6, u64::MAX)]
        .map(|(id, time)| rig.tables.add_cgroup(id, time, &rig.machine, evaluator));
    assert_eq!(knew, [false, false, true, false]);
    let answers = [5, 6]
        .map(|id| rig.tables.facts_of_key(Key::of_cgroup(id)).map(|facts| holds(facts, CGROUP)));
    assert_eq!(answers, [Some(true), None]);
}

#[test]
fn a_new_binary_finds_room_after_any_number_of_others() {
    let mut rig = Rig::new();
    for number in 0..2 * DSOS.entries as usize {
        let pid = FIRST_PID + number as i32 % 50;
        rig.start(pid, number as u32 % 2, number);
        // The first time may be the one that finds the tables full.
        for _ in 0..3 {
            rig.learn(pid);
        }
        assert_eq!(rig.is_in_f(pid, BASE + FUNCTIONS[0]), Some(number % 2 == 0), "{number}");
        if number % 100 == 0 {
            rig.machine.sweep(rig.script.time);
        }
    }
    assert!(rig.tables.load(names::GENERATION) > 0 && !rig.tables.has_warned);
}

#[test]
fn more_code_than_the_tables_hold_causes_a_warning() {
    let mut rig = Rig::new();
    for page in 0..1 << names::MAPPING_LEVELS {
        rig.script.map(FIRST_PID, 2 * page * MAPPING_BYTES, "//anon", build(0));
    }
    rig.learn(FIRST_PID);
    assert!(rig.tables.has_warned && rig.is_in_f(FIRST_PID, 0).is_none());
}

#[test]
fn a_lookup_is_either_right_or_unknown() {
    for seed in 0..10 {
        let mut rig = Rig::new();
        let mut rng = Rng::with_seed(seed);
        let mut running = [0; 4];
        let mut answers = 0;
        for process in 0..4 {
            rig.start(FIRST_PID + process, 0, 0);
        }
        for _ in 0..500 {
            let process = rng.usize(..4);
            let program = rng.u32(..2);
            let pid = FIRST_PID + process as i32;
            match rng.u8(..16) {
                0 if rng.bool() => {
                    running[process] = program;
                    rig.script.lose_records();
                }
                1 | 2 => {
                    running[process] = program;
                    rig.start(pid, program, rng.usize(..3));
                }
                3..=6 => {
                    let since = rig.script.time;
                    rig.start(pid, running[process], 0);
                    rig.script.mark_described(pid, since);
                }
                7 => rig.tables.generation.is_full = true,
                _ => rig.learn(pid),
            }
            rig.publish();
            for (pid, program) in (FIRST_PID..).zip(running) {
                let answer = rig.is_in_f(pid, BASE + FUNCTIONS[0]);
                assert_ne!(answer, Some(program != 0), "seed {seed}");
                assert_eq!(rig.is_in_f(pid, BASE + MAPPING_BYTES), None, "nothing maps it");
                answers += usize::from(answer.is_some());
            }
        }
        assert!(answers > 200, "seed {seed}: {answers}");
    }
}

#[test]
fn a_file_is_learnt_only_from_a_mapping_that_is_certain_to_be_of_it() {
    const SECOND: u64 = 1_000_000_000;
    let now = Clock::MONOTONIC.now_ns();
    let unknown_file = UnknownFile {
        time: now + 1,
        key: Key::of_file(0x1000, 7),
        changed_at: Clock::REALTIME.now_ns() - SECOND / 2 + 1,
        pid: FIRST_PID as u64,
        address: BASE + FUNCTIONS[0],
    };
    let is_learnt = |unknown_file: UnknownFile, offset, then: fn(&mut Script)| {
        let mut rig = Rig::new();
        rig.script.at(now - 1);
        rig.start(FIRST_PID, 0, 0);
        then(rig.script.exit(FIRST_PID));
        for (word, value) in
            (0..).zip(unknown_file.words().into_iter().chain([unknown_file.seal(offset)]))
        {
            rig.tables.store(UNKNOWN_FILES.word(unknown_file.entry(), word), value);
        }
        rig.learn(FIRST_PID);
        assert_eq!(rig.tables.load(UNKNOWN_FILES.word(unknown_file.entry(), UnknownFile::TIME)), 0);
        let dso = rig.tables.value_of_key(unknown_file.key)?;
        Some(FUNCTIONS.map(|at| {
            holds(rig.tables.facts(rig.tables.class_of_offset(dso, at).unwrap()).unwrap(), SYM)
        }))
    };
    assert_eq!(is_learnt(unknown_file, FUNCTIONS[0], |_| {}), Some([true, false]));
    assert_eq!(is_learnt(unknown_file, FUNCTIONS[1], |_| {}), None);
    assert_eq!(is_learnt(unknown_file, FUNCTIONS[0], |script| _ = script.lose_records()), None);
    let before_the_mapping = UnknownFile { time: now - 1, ..unknown_file };
    let changed_since =
        UnknownFile { changed_at: unknown_file.changed_at + 60 * SECOND, ..unknown_file };
    for unknown_file in [before_the_mapping, changed_since] {
        assert_eq!(is_learnt(unknown_file, FUNCTIONS[0], |_| {}), None);
    }
}
