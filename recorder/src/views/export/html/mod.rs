//! A self-contained HTML page with a heat map of time above a flame graph. The page's script draws
//! the flame graph for any time range that the user selects.
//!
//! The page contains the tree of boxes, and the samples summed by box, thread and heat map cell.
//! All of this data is in Base64, so no text from the recording can be taken for markup.

mod blocks;

use std::io::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::folded::FoldedLines;
use super::markers::Loss;
use super::tree::{Tree, as_waiting, colour, legend, whole_period, without_suffix};
use super::{ChosenEvent, FlameGraphOptions};
use crate::format::event_kind::{EventKind, SampleRole};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Tid};
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::pipeline::heap::Lifetime;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::Detail;
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::profile::labels::LabelChoice;
use crate::text::printable;
use crate::views::calls::ending_key;

const PAGE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("page.js");

/// The size of the heat map. Time runs down each column.
const ROWS: u64 = 50;
const MAX_COLUMNS: u64 = 150;
/// Limits on boxes and slow calls, which bound the page's size and the time to redraw it.
const MAX_BOXES: usize = 100_000;
const MAX_CALLS: usize = 1000;
/// Periods are rounded to their mean divided by this, unless they have a larger common divisor.
const PERIOD_STEPS: u64 = 2000;

/// A sample's time, weight and bucket.
struct TimedSample {
    /// For a wait, this is when it ended.
    time: u64,
    weight: Weight,
    bucket: u32,
    /// Whether the sample covers the `weight.period` nanoseconds before `time`, as a wait does.
    is_interval: bool,
}

/// Collects the data for the page. Every sample is kept in memory, since the length of a heat map
/// cell is known only at the end.
pub struct HtmlCollector {
    collector: Collector,
    history: History,
    /// That of the next sample, if it is one of `heap` in a file.
    lifetime: Option<Lifetime>,
}

/// The samples and losses with their times, which a [`Profile`] does not keep.
#[derive(Default)]
pub struct History {
    timed_samples: Vec<TimedSample>,
    losses: Vec<(u64, Loss)>,
    /// For `heap`, every block, in place of the samples.
    blocks: Vec<(TimedSample, Lifetime)>,
}

impl HtmlCollector {
    pub fn new(detail: Detail, labels: LabelChoice) -> Self {
        let detail = Detail { marks_undecided: true, ..detail };
        let breakdown =
            Breakdown { comm: true, thread: true, stack: true, detail, ..Breakdown::default() };
        Self {
            collector: Collector::new(breakdown).with_labels(labels),
            history: History::default(),
            lifetime: None,
        }
    }

    pub fn finish(self, machine: Machine) -> (Profile, History) {
        (self.collector.finish(machine), self.history)
    }
}

impl Consumer for HtmlCollector {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, header: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let time = sample.time;
        let weight = Weight::of(sample);
        let is_interval = sample.is_interval();
        if let Some(bucket) = self.collector.add_to_bucket(header, machine, sample)? {
            let timed = TimedSample { time, weight, bucket, is_interval };
            match self.lifetime.take().filter(|_| sample.attr.event_kind() == EventKind::Heap) {
                Some(lifetime) => self.history.blocks.push((timed, lifetime)),
                None => self.history.timed_samples.push(timed),
            }
        }
        Ok(())
    }

    fn draws_freed_blocks(&self) -> bool {
        true
    }

    fn block_lasts(&mut self, lifetime: Lifetime) {
        self.lifetime = Some(lifetime);
    }

    fn draws_wakers(&self) -> bool {
        true
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.collector.woken_by(machine, waker);
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        self.history.losses.extend(Loss::from_record(header, record));
        self.collector.record(header, machine, record)
    }

    fn mappings_changed(&mut self) {
        self.collector.mappings_changed();
    }
}

/// How time is divided into the cells of the heat map.
struct Grid {
    start: u64,
    cell_ns: u64,
    cells: u64,
}

impl Grid {
    /// A grid that covers all the times, in which each column is a round length of time.
    fn over(times: impl Iterator<Item = u64> + Clone) -> Self {
        let start = times.clone().min().unwrap_or(0);
        let length = times.max().unwrap_or(0) - start;
        let mut steps = (6..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let cell_ns = steps.find(|step| length / step < MAX_COLUMNS).unwrap_or(u64::MAX) / ROWS;
        Self { start, cell_ns, cells: length / cell_ns + 1 }
    }

    fn cell(&self, time: u64) -> u64 {
        (time.saturating_sub(self.start) / self.cell_ns).min(self.cells - 1)
    }

    fn end(&self) -> u64 {
        self.start.saturating_add(self.cells.saturating_mul(self.cell_ns))
    }
}

impl TimedSample {
    fn start(&self) -> u64 {
        self.time.saturating_sub(if self.is_interval { self.weight.period } else { 0 })
    }
}

/// A buffer of LEB128 integers, which `page.js` decodes.
#[derive(Default)]
struct Varints(Vec<u8>);

impl Varints {
    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        for number in numbers {
            prost::encoding::encode_varint(number, &mut self.0);
        }
    }
}

/// Builds the tree, raising the threshold for a box until there are at most `MAX_BOXES`. A box can
/// reach the threshold by its number of samples or by its period.
fn tree<'a>(lines: &'a FoldedLines<'a>, mean_period: u64) -> Tree<'a> {
    let mut threshold = (lines.profile.buckets().count() / MAX_BOXES).max(1) as u64;
    loop {
        let is_wide = |it: Weight| it.samples >= threshold || it.period / mean_period >= threshold;
        match Tree::grow(lines, is_wide, MAX_BOXES) {
            Some(tree) => return tree,
            None => threshold = threshold.saturating_mul(4),
        }
    }
}

/// Writes each box's parent and name, and returns the names with their colours.
///
/// Stacks that continue past their last box get a `[rare stacks]` box, and `tree.ends` is updated
/// to point to it.
fn put_boxes(tree: &mut Tree, out: &mut Varints) -> Value {
    let mut names = Interner::default();
    let mut rare = HashMap::default();
    let named = tree.nodes[1..]
        .iter()
        .map(|node| (node.parent as u32, tree.lines.names.get(node.name).as_str()));
    let mut boxes = Vec::from_iter(named);
    for (node, _) in tree.ends.iter_mut().filter(|end| end.1) {
        *node = *rare.entry(*node).or_insert_with(|| {
            boxes.push((*node, "[rare stacks]"));
            boxes.len() as u32
        });
    }
    out.put([boxes.len() as u64]);
    for (parent, name) in boxes {
        out.put([parent, names.intern(name)].map(u64::from));
    }
    let describe =
        |name: &&str| json!([without_suffix(name), colour(name), colour(&as_waiting(name))]);
    names.values().iter().map(describe).collect()
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Sums the samples in each cell of the heat map, and encodes the sums.
struct Cells<'a> {
    profile: &'a Profile,
    grid: Grid,
    /// See [`Tree::ends`].
    ends: Vec<(u32, bool)>,
    threads: Interner<Tid>,
    /// The latest name of each thread.
    thread_names: HashMap<Tid, &'a [u8]>,
    /// The periods of the sums are written as multiples of this.
    period_unit: u64,
}

impl Cells<'_> {
    /// The key that a sample is summed under: its box, and `2 * thread index + is_wait`.
    fn key(&mut self, sample: &TimedSample) -> [u64; 2] {
        let context = self.profile.bucket(sample.bucket).context;
        self.thread_names.insert(context.tid, self.profile.machine.comm(context.comm));
        let thread = u64::from(self.threads.intern(context.tid));
        [
            self.ends[sample.bucket as usize].0.into(),
            2 * thread + u64::from(context.role == SampleRole::OffCpu),
        ]
    }

    /// Writes the waits that span several cells, and then the sums for each cell.
    fn put(&mut self, mut timed_samples: Vec<TimedSample>, out: &mut Varints) {
        let is_long = |it: &mut TimedSample| self.grid.cell(it.start()) != self.grid.cell(it.time);
        let long = Vec::from_iter(timed_samples.extract_if(.., is_long));
        out.put([long.len() as u64]);
        for wait in long {
            out.put([wait.start() - self.grid.start, wait.time - wait.start()]);
            out.put(self.key(&wait));
        }
        timed_samples.sort_by_key(|sample| sample.time);
        let mut rest = &timed_samples[..];
        for cell in 0..self.grid.cells {
            let within = rest.partition_point(|sample| self.grid.cell(sample.time) == cell);
            let mut sums = std::collections::BTreeMap::<_, Weight>::new();
            for sample in rest.split_off(..within).unwrap_or_default() {
                *sums.entry(self.key(sample)).or_default() += sample.weight;
            }
            out.put([sums.len() as u64]);
            let mut last_node = 0;
            for ([node, thread], Weight { samples, period }) in sums {
                let step = node - last_node;
                last_node = node;
                out.put([
                    step,
                    thread,
                    samples,
                    ((period + self.period_unit / 2) / self.period_unit).max(1),
                ]);
            }
        }
    }
}

/// The losses in each cell, as `[cell, text]` pairs.
fn losses(losses: &[(u64, Loss)], grid: &Grid) -> Value {
    let mut sums = std::collections::BTreeMap::<_, u64>::new();
    // A loss is recorded shortly after it happens, so allow for a second past the end of the grid.
    for (time, Loss { what, count }) in losses.iter().filter(|loss| loss.0 >= grid.start) {
        if time.saturating_sub(grid.end()) < 1_000_000_000 {
            let sum = sums.entry((grid.cell(*time), what)).or_default();
            *sum = sum.saturating_add(*count);
        }
    }
    sums.into_iter()
        .map(|((cell, what), count)| json!([cell, format!("{what}: {count}")]))
        .collect()
}

fn slow_calls(chosen: &ChosenEvent, grid: &Grid) -> Value {
    let shown = (1..)
        .zip(&chosen.slow_calls)
        .filter(|(_, call)| call.end() >= grid.start && call.start < grid.end());
    let described = shown.take(MAX_CALLS).map(|(rank, call)| {
        let (start, ending) = (call.start as f64 - grid.start as f64, ending_key(call.ending));
        json!({ "rank": rank, "tid": call.tid.0, "start": start, "length": call.length, "atLeast": call.is_lower_bound(), "ending": ending })
    });
    described.collect()
}

pub fn write(
    out: &mut impl Write,
    (profile, History { timed_samples, losses: lost, blocks }): (Profile, History),
    header: &Header,
    chosen: &ChosenEvent,
    picture: &FlameGraphOptions,
) -> Result<()> {
    let mean_period =
        (whole_period(&profile)? / (timed_samples.len() + blocks.len()).max(1) as u64).max(1);
    let lines = FoldedLines::new(&profile, true);
    let times = timed_samples.iter().flat_map(|it| [it.start(), it.time]);
    let grid = Grid::over(times.chain(blocks::times(&blocks)));
    let mut numbers = Varints::default();
    let mut tree = tree(&lines, mean_period);
    let names = put_boxes(&mut tree, &mut numbers);
    // Waits vary too much in length to be rounded to a common unit, so the mean leaves them out.
    let instants = || timed_samples.iter().filter(|it| !it.is_interval).map(|it| it.weight.period);
    let mean = instants().sum::<u64>() / instants().count().max(1) as u64;
    let common = timed_samples.iter().map(|it| it.weight.period).fold(0, gcd);
    let period_unit = common.max(mean / PERIOD_STEPS).max(1);
    let mut cells = Cells {
        profile: &profile,
        grid,
        ends: tree.ends,
        threads: Interner::default(),
        thread_names: HashMap::default(),
        period_unit,
    };
    let heap = cells.put_blocks(&blocks, chosen, &mut numbers);
    cells.put(timed_samples, &mut numbers);
    let grid = &cells.grid;
    let thread = |tid: &Tid| json!([tid.0, printable(cells.thread_names[tid])]);
    let facts = json!({
        "title": picture.title,
        "caption": chosen.caption(),
        "isInverted": picture.is_reversed,
        "unit": chosen.unit(),
        "heap": heap,
        "isWall": chosen.is_wall(),
        "isOfCalls": chosen.call_restriction.is_some(),
        "legend": legend(&profile, chosen),
        "names": names,
        "threads": cells.threads.values().iter().map(thread).collect::<Value>(),
        "start": grid.start,
        "wallStart": header.features.wall_clock(grid.start),
        "cellNs": grid.cell_ns,
        "cells": grid.cells,
        "rows": ROWS,
        "periodUnit": period_unit,
        "losses": losses(&lost, grid),
        "calls": slow_calls(chosen, grid),
    });
    let [facts, numbers] =
        [facts.to_string().as_bytes(), &numbers.0].map(|it| BASE64_STANDARD.encode(it));
    Ok(write!(
        out,
        "{PAGE}<script type=\"text/plain\" id=\"facts\">{facts}</script>\n\
         <script type=\"text/plain\" id=\"numbers\">{numbers}</script>\n<script>\n{SCRIPT}</script>\n"
    )?)
}
