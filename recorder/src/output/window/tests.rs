//! Tests that replaying a window gives the same samples as reading the whole recording.

use std::path::Path;

use anyhow::Result;

use super::*;
use crate::format::LiveStream;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::host::clock::Clock;
use crate::machine::{Excerpt, Machine};
use crate::output::{EmbedLevel, Forwarder, Serializer, Symbolizer};
use crate::pipeline::{Config, Consumer, Pipeline};
use crate::symbols::SymbolSources;
use crate::synthetic::{FIRST_PID, FUNCTIONS, MAPPING_BYTES, Script, binary, build};

/// For each sample, a text with all that a view or a filter could ask about it.
#[derive(Default)]
struct Descriptions(Vec<String>);

impl Consumer for Descriptions {
    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let thread = machine.view(sample.pid, sample.tid);
        let Machine { symbols, cgroups, .. } = thread.machine;
        let name = |(_, address)| {
            let symbol = symbols.symbol_at(thread.locate(Mode::User, address));
            symbol.map(|it| symbols.raw_name(it).escape_ascii().to_string())
        };
        self.0.push(format!(
            "{} {:?} {:?} {:?}",
            thread.machine.comm(thread.comm).escape_ascii(),
            Vec::from_iter(sample.frames().map(name)),
            thread.is_stale(),
            cgroups.path(sample.details().unwrap().cgroup),
        ));
        Ok(())
    }
}

struct Rig {
    script: Script,
    window: Window,
    feeding: (LiveStream, Pipeline<Forwarder>),
    /// The reference to compare with: a pipeline that sees the whole side-band and the binaries.
    reference: (LiveStream, Pipeline<Descriptions>),
}

fn pipeline<C: Consumer>(machine: Machine, consumer: C) -> Pipeline<C> {
    Pipeline::new(machine, Config::default(), consumer)
}

impl Rig {
    fn new(bytes: usize) -> Self {
        let script = Script::default();
        let window = Window::new(Size { length: Duration::from_secs(600), bytes });
        let feed = Feed::new(window.clone(), script.header.clone(), script.out.clone()).unwrap();
        let mut serializer =
            Serializer::new(Vec::new(), None, Some(Symbolizer::new(EmbedLevel::Names)));
        serializer.excerpt = Some(Excerpt::new(script.header.events[0].attr));
        let forwarder = Forwarder { serializer, output: Box::new(feed) };
        let stream = || LiveStream::new(script.header.clone());
        let machine = || Machine::recorded(SymbolSources::default());
        let feeding = (stream(), pipeline(machine(), forwarder));
        let reference = (stream(), pipeline(machine(), Descriptions::default()));
        Self { script, window, feeding, reference }
    }

    /// Sets a mark. Returns it, and the reference's descriptions of the samples since the last
    /// mark.
    fn mark(&mut self) -> (Mark, Vec<String>) {
        let records = self.script.take();
        let (stream, feeding) = &mut self.feeding;
        let (reference_stream, reference) = &mut self.reference;
        stream.feed(&records, feeding).and_then(|()| stream.release(u64::MAX, feeding)).unwrap();
        reference_stream
            .feed(&records, reference)
            .and_then(|()| reference_stream.release(u64::MAX, reference))
            .unwrap();
        feeding.consumer.flush().unwrap();
        feeding.consumer.output.rotate(&feeding.machine, Clock::MONOTONIC.now_ns()).unwrap();
        (*self.window.0.marks.borrow(), std::mem::take(&mut reference.consumer.0))
    }

    /// Adds a random record to the script, or changes the cgroup of later samples.
    fn add_random_record(&mut self, random: &mut fastrand::Rng, directory: &Path) {
        let [pid, other] = [(); 2].map(|()| FIRST_PID + random.i32(0..4));
        let [slot, frame] = [(); 2].map(|()| random.u64(1..4) * MAPPING_BYTES);
        let script = &mut self.script;
        let number = random.u32(..3);
        match random.u32(..40) {
            0..4 => _ = script.map(pid, slot, directory.join(number.to_string()), build(number)),
            4..6 => _ = script.rename(pid, &format!("name{number}"), random.bool()),
            6 if pid != other => _ = script.fork(other, pid),
            7 => _ = script.lose_records(),
            8..12 => _ = script.mark_described(pid, 0),
            12 => script.cgroup = number.into(),
            _ => _ = script.sample(pid, &[slot + FUNCTIONS[0], frame + FUNCTIONS[1]]),
        }
    }

    fn replay(
        &self,
        start: Mark,
        end: Mark,
        service: Option<&str>,
    ) -> (Vec<String>, u64, std::ops::Range<u64>) {
        let selection = service.map(|key| self.window.contents().services.select(key));
        let interval = self.window.interval(Start::After(start), end, selection);
        let mut reader = pipeline(Machine::of_excerpts(), Descriptions::default());
        let ledger = interval.replay(&mut reader, || Ok(())).unwrap();
        (reader.consumer.0, ledger.tally(0).filtered, interval.times())
    }
}

/// Makes a random recording. Returns each mark with the descriptions of the samples since the
/// previous mark. One sample is filtered before each mark.
fn record(rig: &mut Rig, seed: u64, marks: usize) -> Vec<(Mark, Vec<String>)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let directory = tempfile::tempdir().unwrap();
    for number in 0..3 {
        binary(
            &directory.path().join(number.to_string()),
            [&format!("f{number}"), &format!("g{number}")],
            build(number),
        );
        rig.script.encoder().cgroup(number.into(), format!("/{number}.service").as_bytes());
    }
    (0..4).for_each(|number| _ = rig.script.rename(FIRST_PID + number, "first", true));
    let round = |_| {
        (0..random.usize(..60)).for_each(|_| rig.add_random_record(&mut random, directory.path()));
        rig.script.encoder().filtered(1);
        rig.mark()
    };
    (0..marks).map(round).collect()
}

#[test]
fn any_interval_replays_like_the_whole_recording_without_the_binaries() {
    for seed in 0..10 {
        let mut rig = Rig::new(48 << 10);
        let marks = record(&mut rig, seed, 40);
        assert!(rig.window.contents().sealed.len() > 1);
        for (first, last) in [(0, 39), (3, 4), (7, 26), (12, 12), (38, 39)] {
            let expected =
                Vec::from_iter(marks[first + 1..=last].iter().flat_map(|it| it.1.clone()));
            let (descriptions, filtered, _) = rig.replay(marks[first].0, marks[last].0, None);
            assert_eq!((descriptions, filtered), (expected, (last - first) as u64), "seed {seed}");
        }
    }
}

#[test]
fn services_share_the_samples_and_each_has_the_hosts_filtered_count_even_if_idle() {
    let mut rig = Rig::new(48 << 10);
    let marks = record(&mut rig, 2, 40);
    let (start, end) = (marks[7].0, marks[26].0);
    let replay = |service| {
        let (descriptions, filtered, _) = rig.replay(start, end, service);
        assert_eq!(filtered, 26 - 7, "{service:?}");
        descriptions.len()
    };
    let counts = ["0.service", "1.service", "2.service"].map(|key| replay(Some(key)));
    assert!(counts.iter().all(|&count| count > 0), "{counts:?}");
    assert_eq!(counts.iter().sum::<usize>(), replay(None));
    assert_eq!(replay(Some("idle.service")), 0);
}

#[test]
fn the_oldest_segments_are_evicted_and_an_interval_then_starts_later() {
    let mut rig = Rig::new(32 << 10);
    let marks = record(&mut rig, 1, 400);
    assert!(rig.window.contents().bytes() <= 32 << 10);
    let (_, filtered, times) = rig.replay(marks[0].0, marks[399].0, None);
    assert!((10..300).contains(&filtered) && times.start > marks[100].0.time, "{filtered}");
}
