//! Tests the drain, the queue and the writer together, with synthetic rings for 256 CPUs.

use std::path::{Path, PathBuf};

use bytes::BufMut;
use recorder_common::stack::{PieceHeader, piece};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use super::*;
use crate::format::attr::{SampleType, UserStack};
use crate::format::features::Feature;
use crate::format::record::{Mode, Record, put_record};
use crate::format::sample::{Sample, marker};
use crate::format::{Header, Reader, Visitor};
use crate::host::clock::Clock;
use crate::output::Draft;
use crate::perf::pieces::Assembler;
use crate::perf::ring::Ring;
use crate::perf::rings::SampleRing;
use crate::pipeline::Undecided;
use crate::queue::{Moment, Queue};
use crate::synthetic::{FIRST_PID, FUNCTIONS, Script, Tables, binary_with, build};

const CPUS: u32 = 256;
const SAMPLES_PER_DRAIN: u64 = 16;
const RING_BYTES: usize = 64 << 10;
const DEPTH: u64 = 32;
const FRAME_BYTES: u64 = 64;
const CODE: u64 = 0x10_0000;
const STACK: u64 = 0x7000_0000;
const STACK_OUTPUT: u64 = 99;

/// A simulated host, on which each CPU runs its own process.
struct Rig {
    dir: TempDir,
    script: Script,
    is_copied: bool,
    rings: Vec<SampleRing>,
    /// For each ring, the records that it gets in every round, and the offsets of their timestamps.
    ring_contents: Vec<(BytesMut, Vec<usize>)>,
}

/// The addresses of the calls, leaf first.
fn stack(cpu: u32, number: u64) -> impl Iterator<Item = u64> {
    (0..DEPTH).map(move |depth| CODE + FUNCTIONS[1] + (u64::from(cpu) + 7 * number + depth) % 250)
}

fn round_of_records(cpu: u32, is_copied: bool) -> (BytesMut, Vec<usize>) {
    let mut out = BytesMut::new();
    let mut times = Vec::new();
    let task = u64::from(FIRST_PID as u32 + cpu) * (1 << 32 | 1);
    for number in 0..SAMPLES_PER_DRAIN {
        let calls = Vec::from_iter(stack(cpu, number));
        if is_copied {
            put_record(&mut out, Kind::SAMPLE, 0, |out| {
                let len = DEPTH * FRAME_BYTES;
                let flags = piece::ENDS_RANGE | piece::FIRST_RANGE;
                let header = PieceHeader {
                    address: STACK,
                    len: len as u32,
                    flags,
                    end: STACK + len,
                    unread: [0; 2],
                };
                out.put_u64_le(STACK_OUTPUT);
                out.put_u32_le(0);
                out.put_slice(header.as_bytes());
                for depth in 1..=DEPTH {
                    out.put_u64_le(STACK + depth * FRAME_BYTES);
                    out.put_u64_le(calls.get(depth as usize).map_or(0, |call| call + 1));
                    out.put_bytes(0, FRAME_BYTES as usize - 16);
                }
                out.put_u32_le(0);
            });
        }
        times.push(out.len() + 32);
        let rest = if is_copied {
            vec![0, 2, STACK, STACK, calls[0]]
        } else {
            [&[1 + DEPTH, marker::USER], &calls[..]].concat()
        };
        put_record(&mut out, Kind::SAMPLE, Mode::User as u16, |out| {
            [1, calls[0], task, 0].into_iter().chain(rest).for_each(|word| out.put_u64_le(word));
        });
    }
    (out, times)
}

impl Rig {
    fn new(is_copied: bool) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut script = Script::default();
        let mut attr = script.header.events[0].attr;
        attr.sample_type -= SampleType::CGROUP;
        attr.max_stack = 0;
        if is_copied {
            attr.sample_type |= SampleType::REGS_USER;
            // The frame, stack and instruction pointers.
            attr.user_regs = 0b111 << 6;
            attr.mark_user_stack(UserStack::Copied);
        }
        script.header.events = script.header.events.with_attrs([attr]).unwrap();
        script.header.features.texts.insert(Feature::ARCH, "x86_64".into());
        let program = dir.path().join("program");
        binary_with(&program, ["leaf", "framed"], build(0), Tables::X86_64);
        for pid in FIRST_PID..FIRST_PID + CPUS as i32 {
            script.rename(pid, "program", true).map(pid, CODE, &program, build(0));
        }
        let ring = |cpu| {
            let mut ring = SampleRing::new(Ring::synthetic(cpu, RING_BYTES), vec![0], 4096);
            ring.assembler = is_copied.then(|| Assembler::new(0, STACK_OUTPUT));
            ring
        };
        let (rings, ring_contents) =
            (0..CPUS).map(|cpu| (ring(cpu), round_of_records(cpu, is_copied))).unzip();
        Self { dir, script, is_copied, rings, ring_contents }
    }

    fn output(&self) -> PathBuf {
        self.dir.path().join("perf.data")
    }

    fn start_writer(&self, jobs: Jobs, unwinders: usize) -> std::thread::JoinHandle<()> {
        let header = self.script.header.clone();
        let path = self.output();
        let is_copied = self.is_copied;
        let mut attr = header.events[0].attr;
        if is_copied {
            attr = attr.with_finished_stacks();
            attr.sample_type -= SampleType::REGS_USER;
            attr.user_regs = 0;
        }
        let in_file =
            Header { events: header.events.with_attrs([attr]).unwrap(), ..header.clone() };
        let config = ProcessorConfig {
            program: None,
            calls: None,
            labels: None,
            heap: None,
            jit: None,
            interpreters: None,
            pass: Default::default(),
            first_volume: 0,
            header,
            clock: Clock::REALTIME,
            filters: Vec::new(),
            undecided: Undecided::Keep,
            tables: Vec::new(),
            describe_requests: std::sync::mpsc::channel().0,
            pinning: Some(Duration::ZERO),
            sweeps_rarely: false,
            binary_budget: usize::MAX,
            unwinders,
        };
        std::thread::spawn(move || {
            let (draft, destination) = Draft::prepare(&path).unwrap();
            let output = Box::new(OutputFile::new(path, destination, in_file, None).unwrap());
            let serializer = if is_copied {
                Serializer::new(vec![Some(attr)], None, Some(Symbolizer::new(EmbedLevel::Names)))
            } else {
                Serializer::for_names_only()
            };
            let processor = Box::new(Processor::new(config, Forwarder { serializer, output }));
            let route = Route::Processed(processor, (!is_copied).then(Box::default));
            route.work(&jobs, &Progress::default()).unwrap();
            draft.publish().unwrap();
        })
    }

    /// Sends rounds as fast as the writer takes them. Each round is backdated by `lag`, so that the
    /// writer seems to be behind. `between` runs before each round.
    fn record(
        &mut self,
        rounds: u64,
        unwinders: usize,
        lag: Duration,
        mut between: impl FnMut(u64, &mut Script),
    ) {
        let (mut queue, jobs) = Queue::new();
        let writer = self.start_writer(jobs, unwinders);
        for round in 0..rounds {
            while queue.is_congested() {
                std::thread::sleep(Duration::from_micros(500));
            }
            between(round, &mut self.script);
            queue.batch.extend_from_slice(&self.script.take());
            let monotonic = Clock::MONOTONIC.now_ns() - lag.as_nanos() as u64;
            for (samples, (records, times)) in self.rings.iter_mut().zip(&mut self.ring_contents) {
                for (number, &at) in (0..).zip(&*times) {
                    let time = self.script.time
                        + 1000 * (1 + number * u64::from(CPUS) + u64::from(samples.ring.cpu));
                    records[at..at + 8].copy_from_slice(&time.to_le_bytes());
                }
                samples.ring.write(records);
                samples.drain(&mut queue.batch, &mut queue.stacks);
                queue.send_if_large();
            }
            self.script.time += 1000 * (1 + SAMPLES_PER_DRAIN * u64::from(CPUS));
            put_record(&mut queue.batch, Kind::FINISHED_ROUND, 0, |_| {});
            queue.end_round();
            queue.send(Job::Drained(Moment { recorded: self.script.time, monotonic }));
        }
        queue.send(Job::Finish(Some(Vec::new())));
        writer.join().unwrap();
    }
}

/// The pid and the frames of each sample, in order.
#[derive(Default)]
struct Stacks(Vec<(i32, Vec<u64>)>);

impl Visitor for Stacks {
    fn sample(&mut self, _: &Header, sample: &Sample) -> Result<()> {
        self.0.push((sample.pid.0, sample.frames().map(|(_, address)| address).collect()));
        Ok(())
    }

    fn record(&mut self, _: &Header, _: Record) -> Result<()> {
        Ok(())
    }
}

fn read(path: &Path) -> Vec<(i32, Vec<u64>)> {
    let mut stacks = Stacks::default();
    Reader::open(path).unwrap().read(&mut stacks, |_| {}).unwrap();
    stacks.0
}

#[test]
fn every_sample_of_256_cpus_comes_out_in_order_with_its_stack() {
    let round = (0..SAMPLES_PER_DRAIN).flat_map(|number| {
        (0..CPUS).map(move |cpu| (FIRST_PID + cpu as i32, stack(cpu, number).collect()))
    });
    let expected = Vec::from_iter(std::iter::repeat_n(round, 5).flatten());
    for (is_copied, unwinders) in [(false, 1), (true, 1), (true, 4)] {
        let mut rig = Rig::new(is_copied);
        rig.record(5, unwinders, Duration::from_secs(1), |_, _| {});
        assert!(read(&rig.output()) == expected, "{is_copied} {unwinders}");
    }
}

#[test]
fn a_stack_that_was_unwound_ahead_is_not_used_once_its_code_has_changed() {
    let stacks = [1, 4].map(|unwinders| {
        let mut rig = Rig::new(true);
        // This binary's unwind tables are for another architecture, so unwinding stops in it.
        let program = rig.dir.path().join("other");
        binary_with(&program, ["leaf", "framed"], build(1), Tables::Aarch64);
        rig.record(6, unwinders, Duration::from_secs(1), |round, script| {
            if round == 4 {
                script.map(FIRST_PID, CODE, &program, build(1));
            }
        });
        read(&rig.output())
    });
    let changed = stacks[0].iter().filter(|(_, frames)| frames.len() != DEPTH as usize);
    assert_eq!(changed.count() as u64, 2 * SAMPLES_PER_DRAIN);
    assert!(stacks[0] == stacks[1]);
}

/// Prints the sustained rate, in samples per second.
#[test]
#[ignore = "`cargo xtask bench rings/` runs it"]
fn measure_the_rate() {
    const ROUNDS: u64 = 250;
    let (is_copied, unwinders) = match std::env::var("RECORDER_RINGS").unwrap().as_str() {
        "walked" => (false, 1),
        "unwound-by-one" => (true, 1),
        _ => (true, std::thread::available_parallelism().unwrap().get()),
    };
    let mut rig = Rig::new(is_copied);
    let began = Instant::now();
    rig.record(ROUNDS, unwinders, Duration::ZERO, |_, _| {});
    let samples = ROUNDS * SAMPLES_PER_DRAIN * u64::from(CPUS);
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(read(&rig.output()).len() as u64, samples);
    println!("rate {}", samples as f64 / seconds);
}
