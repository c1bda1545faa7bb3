//! Tests that a recording has the right names after its binary is deleted.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::format::{LiveStream, Reader};
use crate::host::clock::Clock;
use crate::machine::Machine;
use crate::output::{Forwarder, Output, Serializer, Series};
use crate::pipeline::{Config, Consumer, Pipeline};
use crate::symbols::SymbolSources;
use crate::synthetic::{FIRST_PID, FUNCTIONS, Script, binary, build};

const BASE: u64 = 0x10_0000;

/// A recording in progress.
struct Rig {
    script: Script,
    stream: LiveStream,
    pipeline: Pipeline<Forwarder>,
    directory: TempDir,
}

/// Collects the symbol that each sample has when the reader delivers it.
#[derive(Default)]
struct SampleSymbols(Vec<String>);

impl Consumer for SampleSymbols {
    const KEEPS_IDS: bool = false;

    fn sample(
        &mut self,
        _: &crate::format::Header,
        machine: &mut Machine,
        sample: &Sample,
    ) -> anyhow::Result<()> {
        let thread = machine.view(sample.pid, sample.tid);
        let symbols = &thread.machine.symbols;
        let symbol = symbols.symbol_at(thread.locate(Mode::User, sample.ip));
        self.0.push(String::from_utf8_lossy(symbol.map_or(b"-", |it| symbols.raw_name(it))).into());
        Ok(())
    }
}

impl Rig {
    fn new(make: fn(crate::output::OutputFile, Series) -> Box<dyn Output>) -> Self {
        let script = Script::default();
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("perf.data");
        let series =
            Series::new(path.clone(), script.header.clone(), script.out.clone(), None, None);
        let (draft, first) = series.start(path).unwrap();
        draft.publish().unwrap();
        let serializer =
            Serializer::new(Vec::new(), None, Some(Symbolizer::new(EmbedLevel::Names)));
        let forwarder = Forwarder { serializer, output: make(first, series) };
        let machine = Machine::live(Clock::REALTIME);
        let pipeline = Pipeline::new(machine, Config::default(), forwarder);
        Self { stream: LiveStream::new(script.header.clone()), script, pipeline, directory }
    }

    fn app(&self) -> PathBuf {
        self.directory.path().join("app")
    }

    fn start(&mut self) {
        let path = self.app();
        self.script.rename(FIRST_PID, "app", true).map(FIRST_PID, BASE, path, build(1));
    }

    fn sample(&mut self, offset: u64) {
        let records = self.script.sample(FIRST_PID, &[BASE + offset]).take();
        self.stream.feed(&records, &mut self.pipeline).unwrap();
        self.stream.release(u64::MAX, &mut self.pipeline).unwrap();
        self.pipeline.consumer.flush().unwrap();
    }

    /// Finishes the recording, deletes the binary, and returns each sample's symbol from the file.
    fn finish(mut self) -> Vec<String> {
        self.pipeline.machine.symbols.retry();
        let symbolizer = self.pipeline.consumer.serializer.symbolizer.as_mut().unwrap();
        symbolizer.upkeep(&self.pipeline.machine.symbols, true);
        self.pipeline.consumer.flush().unwrap();
        fs::remove_file(self.app()).unwrap();
        let written = self.pipeline.consumer.output.finish().unwrap();
        let machine = Machine::recorded(SymbolSources::default());
        let mut pipeline = Pipeline::new(machine, Config::default(), SampleSymbols::default());
        Reader::open(&written.path).unwrap().read(&mut pipeline, |_| {}).unwrap();
        pipeline.consumer.0
    }
}

#[test]
fn a_binary_that_becomes_readable_later_symbolizes_the_earlier_samples_too() {
    let mut rig = Rig::new(|first, _| Box::new(first));
    rig.start();
    [FUNCTIONS[0], FUNCTIONS[1], 0x10, FUNCTIONS[0] + 1].into_iter().for_each(|at| rig.sample(at));
    binary(&rig.app(), ["f", "g"], build(1));
    assert_eq!(rig.finish(), ["f", "g", "-", "f"]);
}

#[test]
fn a_file_that_is_written_over_gives_no_wrong_names() {
    let mut rig = Rig::new(|first, _| Box::new(first));
    binary(&rig.app(), ["f", "g"], build(1));
    rig.start();
    rig.sample(FUNCTIONS[0]);
    binary(&rig.app(), ["x", "y"], build(2));
    FUNCTIONS.into_iter().for_each(|offset| rig.sample(offset));
    assert_eq!(rig.finish(), ["f", "f", "-"]);
}

#[test]
fn a_flight_recorder_has_the_names_of_its_queued_samples_and_drops_older_names() {
    let mut rig = Rig::new(|first, series| {
        let flight =
            crate::output::Flight::new(first, series, 4096, Machine::live(Clock::REALTIME));
        Box::new(flight.with_names_lifetime(std::time::Duration::ZERO))
    });
    binary(&rig.app(), ["long_ago", "g"], build(1));
    rig.start();
    rig.sample(FUNCTIONS[0]);
    (0..500).for_each(|_| rig.sample(FUNCTIONS[1]));
    let file = fs::File::open(rig.directory.path().join("perf.data")).unwrap();
    let names = rig.finish();
    assert!(names.len() > 20 && names.iter().all(|name| name == "g"), "{names:?}");
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut &file, &mut bytes).unwrap();
    assert!(bytes.len() < 8192 && memchr::memmem::find(&bytes, b"long_ago").is_none());
}
