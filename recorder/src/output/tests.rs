//! Tests of parts and the flight recorder, which write synthetic records and read the files back.

use std::fs;
use std::path::Path;

use bytes::BytesMut;
use fastrand::Rng;
use tempfile::TempDir;

use super::*;
use crate::format::Reader;
use crate::format::ledger::Tally;
use crate::format::note::{Marks, Note, UndecidedCause};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::pipeline::{Config, Consumer, Pipeline};
use crate::symbols::SymbolSources;
use crate::synthetic::{FIRST_PID, Script, build};

struct Rig {
    script: Script,
    machine: Machine,
    output: Box<dyn Output>,
    directory: TempDir,
}

fn machine() -> Machine {
    Machine::recorded(SymbolSources::default())
}

impl Rig {
    fn new(max_files: Option<usize>, make: fn(OutputFile, Series) -> Box<dyn Output>) -> Self {
        let script = Script::default();
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("perf.data");
        let series =
            Series::new(path.clone(), script.header.clone(), script.out.clone(), None, max_files);
        let (draft, first) = series.start(path).unwrap();
        draft.publish().unwrap();
        Self { script, machine: machine(), output: make(first, series), directory }
    }

    fn parts(max_files: Option<usize>) -> Self {
        Self::new(max_files, |first, series| Box::new(Parts::new(first, series)))
    }

    fn write(&mut self) {
        let records = self.script.take();
        Record::all(&records).for_each(|record| self.machine.observe(&self.script.header, record));
        self.output.write(&records).unwrap();
    }

    fn rotate(&mut self) {
        self.write();
        self.output.rotate(&self.machine, 0).unwrap();
    }

    fn dated_files(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.directory.path()).unwrap().map(|entry| entry.unwrap().path());
        let mut dated: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|it| it.len() == 16)).collect();
        dated.sort();
        dated
    }

    /// Execs a new program and samples it, with 2 lost and 3 filtered samples. Returns the thread
    /// name of each kept sample.
    fn run_job(&mut self, rng: &mut Rng) -> Vec<String> {
        let pid = FIRST_PID + rng.i32(0..3);
        let name = format!("job-{}", rng.u16(..));
        self.script.rename(pid, &name, true).map(pid, 0x1000, format!("/{name}"), build(1));
        let samples = rng.usize(1..200);
        for _ in 0..samples {
            let start = self.script.out.len();
            self.script.sample(pid, &[0x1000]);
            if rng.bool() {
                let misc = &mut self.script.out[start + 4..start + 6];
                misc.copy_from_slice(
                    &Marks { undecided: Some(UndecidedCause::CutStack), cut: None }
                        .put_into(misc[0].into())
                        .to_le_bytes(),
                );
            }
        }
        self.script.encoder().lost_samples(2);
        self.script.encoder().filtered(3);
        vec![name; samples]
    }
}

/// Collects each sample's thread name, which must equal its binary's name, and counts the undecided
/// samples.
#[derive(Default)]
struct ThreadNames(Vec<String>, u64);

impl Consumer for ThreadNames {
    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let thread = machine.view(sample.pid, sample.tid);
        let name = thread.machine.comm(thread.comm);
        let dso = thread.locate(sample.mode(), sample.ip).dso;
        assert_eq!(thread.machine.symbols.dso(dso).short_name, name);
        self.0.push(String::from_utf8_lossy(name).into());
        self.1 += u64::from(sample.marks.undecided.is_some());
        Ok(())
    }
}

fn read(path: &Path) -> (Vec<String>, Tally) {
    let mut pipeline = Pipeline::new(machine(), Config::default(), ThreadNames::default());
    let (_, summary) = Reader::open(path).unwrap().read(&mut pipeline, |_| {}).unwrap();
    let ThreadNames(names, marked) = pipeline.consumer;
    let tally = summary.ledger.tally(0);
    assert!(
        summary.warnings().is_empty() && tally.undecided_kept == [0, 0, marked, 0, 0, 0, 0, 0, 0]
    );
    (names, tally)
}

#[test]
fn each_part_has_its_own_thread_names_mappings_and_ledger() {
    let mut rig = Rig::parts(None);
    let mut rng = Rng::with_seed(1);
    let mut expected = Vec::new();
    rig.script.rename(FIRST_PID - 1, "old", true).map(FIRST_PID - 1, 0x1000, "/old", build(2));
    for jobs in 1..6 {
        rig.script.sample(FIRST_PID - 1, &[0x1000]);
        let names = (0..jobs).flat_map(|_| rig.run_job(&mut rng));
        expected.push((
            Vec::from_iter(["old".to_owned()].into_iter().chain(names)),
            2 * jobs,
            3 * jobs,
        ));
        rig.rotate();
    }
    let parts = rig.dated_files().into_iter().map(|part| read(&part));
    assert_eq!(
        Vec::from_iter(parts.map(|(names, tally)| (names, tally.lost, tally.filtered))),
        expected
    );
}

#[test]
fn a_snapshot_holds_the_latest_samples_and_accounts_for_all() {
    for seed in 0..5 {
        let mut rig =
            Rig::new(None, |last, series| Box::new(Flight::new(last, series, 8 << 10, machine())));
        let mut rng = Rng::with_seed(seed);
        let mut all = Vec::new();
        for jobs in 1..20 {
            all.extend(rig.run_job(&mut rng));
            rig.rotate();
            let (names, tally) = read(rig.dated_files().last().unwrap());
            assert_eq!(names, all[tally.overwritten as usize..], "seed {seed}");
            assert_eq!((tally.lost, tally.filtered), (2 * jobs, 3 * jobs));
            assert_eq!(tally.undecided_kept, rig.output.ledger().tally(0).undecided_kept);
        }
        assert!(rig.output.ledger().tally(0).overwritten > 1000);
    }
}

#[test]
fn a_moved_part_is_left_alone_and_later_parts_rotate_as_usual() {
    let mut rig = Rig::parts(Some(2));
    let current = rig.directory.path().join("perf.data");
    let moved = rig.directory.path().join("moved");
    fs::rename(&current, &moved).unwrap();
    let names = rig.run_job(&mut Rng::with_seed(1));
    for rotations in 0..8 {
        rig.rotate();
        assert!(current.exists());
        assert_eq!(rig.dated_files().len(), rotations.min(2));
    }
    assert_eq!(read(&moved).0, names);
}

#[test]
fn a_file_that_has_taken_an_old_parts_name_is_not_removed() {
    let mut rig = Rig::parts(Some(1));
    rig.rotate();
    let oldest = rig.dated_files().remove(0);
    fs::remove_file(&oldest).and_then(|()| fs::write(&oldest, "mine")).unwrap();
    (0..2).for_each(|_| rig.rotate());
    assert_eq!((fs::read(oldest).unwrap(), rig.dated_files().len()), (b"mine".into(), 2));
}

#[test]
fn a_flight_recorder_is_finished_only_if_it_got_the_end_note() {
    for is_complete in [false, true] {
        let mut rig =
            Rig::new(None, |last, series| Box::new(Flight::new(last, series, 8 << 10, machine())));
        let mut end = BytesMut::new();
        Note::End.put(&mut end);
        rig.output.write(if is_complete { &end } else { &[] }).unwrap();
        assert_eq!(rig.output.finish().unwrap().ledger.finished, is_complete);
    }
}

#[test]
fn a_file_that_has_taken_the_current_parts_name_is_not_replaced() {
    let mut rig = Rig::parts(Some(2));
    let current = rig.directory.path().join("perf.data");
    fs::remove_file(&current).and_then(|()| fs::write(&current, "mine")).unwrap();
    (0..4).for_each(|_| rig.rotate());
    rig.output.finish().unwrap();
    let files = fs::read_dir(rig.directory.path()).unwrap().count();
    assert_eq!((fs::read(current).unwrap(), files), (b"mine".into(), 3));
}
