//! Tests of the machine, on synthetic side-band records.

use std::collections::BTreeMap;

use bytes::BytesMut;
use fastrand::Rng;

use super::tasks::EXITED_THREADS_KEPT;
use super::*;
use crate::synthetic::{FIRST_PID, MAPPING_BYTES, Script, build};

const A: i32 = FIRST_PID;
const B: i32 = FIRST_PID + 1;
const C: i32 = FIRST_PID + 2;

fn recorded() -> Machine {
    Machine::recorded(SymbolSources::default())
}

fn play(script: &mut Script, machine: &mut Machine) {
    Record::all(&script.take()).for_each(|record| machine.observe(&script.header, record));
}

fn thread(machine: &mut Machine, pid: i32) -> ThreadView<'_> {
    machine.view(Pid(pid), Tid(pid))
}

fn path_at(machine: &mut Machine, pid: i32, address: u64) -> String {
    let dso = thread(machine, pid).locate(Mode::User, address).dso;
    String::from_utf8_lossy(&machine.symbols.dso(dso).description.path).into()
}

fn name_of(machine: &mut Machine, pid: i32) -> String {
    let comm = thread(machine, pid).comm;
    String::from_utf8_lossy(machine.comm(comm)).into()
}

/// The machine that a reader has after reading the preamble of `machine`.
fn after_preamble(machine: &Machine, header: &Header) -> Machine {
    let (mut preamble, mut next) = (BytesMut::new(), recorded());
    Note::Begin { version: 1 }.put(&mut preamble);
    machine.put_preamble(&header.events, &mut preamble);
    Record::all(&preamble).for_each(|record| next.observe(header, record));
    next
}

#[test]
fn the_mappings_of_a_replaced_program_last_until_the_next_exec() {
    let (mut script, mut machine) = (Script::default(), recorded());
    script.rename(A, "one", true).map(A, 0x1000, "/one", build(1));
    script.rename(A, "two", true).map(A, 0x2000, "/two", build(2));
    play(&mut script, &mut machine);
    assert_eq!(path_at(&mut machine, A, 0x1000), "/one");
    play(script.rename(A, "three", true), &mut machine);
    assert_eq!([0x1000, 0x2000].map(|at| path_at(&mut machine, A, at)), ["[unknown]", "/two"]);
}

#[test]
fn a_loss_makes_every_process_stale_until_it_is_described() {
    let (mut script, mut machine) = (Script::default(), recorded());
    script
        .rename(A, "a", true)
        .map(A, 0x1000, "/old", build(1))
        .rename(B, "b", true)
        .lose_records();
    let since = script.time;
    script.map(A, 0x2000, "/new", build(2)).mark_described(A, since);
    // A stale process stays stale through an exec, and its child is stale too.
    script.rename(B, "b", true).fork(B, C).fork(A, C + 1);
    play(&mut script, &mut machine);
    let mut next = after_preamble(&machine, &script.header);
    for machine in [&mut machine, &mut next] {
        let stale = [A, B, C, C + 1, 0].map(|pid| thread(machine, pid).is_stale());
        assert_eq!(stale, [false, true, true, false, false]);
        assert_eq!([0x1000, 0x2000].map(|at| path_at(machine, A, at)), ["[unknown]", "/new"]);
        assert!(
            machine.current_code_mappings(Pid(A)).is_some()
                && machine.current_code_mappings(Pid(B)).is_none()
        );
    }
}

#[test]
fn lost_records_in_a_recording_by_perf_make_no_process_stale() {
    let (mut script, mut machine) = (Script::default(), recorded());
    script.take();
    play(script.rename(A, "a", true).lose_records(), &mut machine);
    assert!(!thread(&mut machine, A).is_stale());
}

#[test]
fn names_and_binaries_are_forgotten_with_their_processes() {
    let (mut script, mut machine) = (Script::default(), recorded());
    script.rename(A, "shell", true).map(A, 0x1000, "/shell", build(0));
    for number in 1..20_000 {
        let pid = A + number;
        script.fork(A, pid).rename(pid, &format!("job-{number}"), true);
        play(
            script.map(pid, 0x2000, format!("/job-{number}"), build(number as u32)).exit(pid),
            &mut machine,
        );
        if machine.is_due_for_sweep(script.time) {
            machine.sweep(script.time);
        }
        let sizes = [machine.symbols.dsos().count(), machine.comms().count()];
        assert!(sizes.iter().all(|&size| size < 2 * EXITED_THREADS_KEPT), "{sizes:?}");
    }
    assert_eq!(
        (name_of(&mut machine, A), path_at(&mut machine, A, 0x1000)),
        ("shell".into(), "/shell".into())
    );
}

#[test]
fn threads_whose_exit_was_lost_end_once_the_records_reach_the_time_of_the_audit() {
    let (mut script, mut machine) = (Script::default(), Machine::live(Clock::MONOTONIC));
    let own = std::process::id() as i32;
    play(script.rename(A, "gone", true).rename(own, "here", true).lose_records(), &mut machine);
    let is_running =
        |machine: &Machine| [A, own].map(|pid| machine.tasks.running(Pid(pid)).is_some());
    machine.sweep(1);
    machine.sweep(2);
    assert_eq!(is_running(&machine), [true, true]);
    machine.sweep(Clock::MONOTONIC.now_ns());
    assert_eq!(is_running(&machine), [false, true]);
}

#[test]
fn a_process_whose_mappings_keep_growing_is_described_again() {
    let (mut script, mut machine) = (Script::default(), Machine::live(Clock::MONOTONIC));
    script.rename(A, "jit", true).rename(B, "quiet", true);
    for page in 1..3000 {
        script.map(A, page * MAPPING_BYTES, "//anon", build(0));
    }
    play(&mut script, &mut machine);
    machine.sweep(1);
    assert_eq!(machine.take_description_requests(), [Pid(A)]);
}

/// For each running process: its name, and the path that is mapped at each address.
type Model = BTreeMap<i32, (String, BTreeMap<u64, String>)>;

fn change_something(rng: &mut Rng, script: &mut Script, model: &mut Model) {
    let pid = *rng.choice(model.keys()).unwrap();
    let (other, number) = (FIRST_PID + rng.i32(0..12), rng.u32(..40));
    match rng.u8(..8) {
        0 | 1 if !model.contains_key(&other) => {
            script.fork(pid, other);
            model.insert(other, model[&pid].clone());
        }
        2 if model.len() > 1 => {
            script.exit(pid);
            model.remove(&pid);
        }
        kind @ (3 | 4) => {
            let process = model.get_mut(&pid).unwrap();
            process.0 = format!("name-{number}");
            script.rename(pid, &process.0, kind == 3);
            process.1.retain(|_, _| kind != 3);
        }
        _ => {
            let (address, path) = (rng.u64(1..6) * MAPPING_BYTES, format!("/lib-{number}"));
            script.map(pid, address, &path, build(number));
            model.get_mut(&pid).unwrap().1.insert(address, path);
        }
    }
}

#[test]
fn sweeps_and_preambles_change_no_name_or_mapping() {
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (mut script, mut machine) = (Script::default(), recorded());
        let mut model = Model::from([(A, ("init".into(), BTreeMap::new()))]);
        script.rename(A, "init", true);
        for _ in 0..300 {
            change_something(&mut rng, &mut script, &mut model);
            play(&mut script, &mut machine);
            match rng.u8(..10) {
                0 => machine.sweep(script.time),
                1 => machine = after_preamble(&machine, &script.header),
                _ => {}
            }
            for (&pid, (name, paths)) in &model {
                assert_eq!(&name_of(&mut machine, pid), name, "seed {seed}");
                for (&address, path) in paths {
                    assert_eq!(&path_at(&mut machine, pid, address + 8), path, "seed {seed}");
                }
            }
        }
    }
}
