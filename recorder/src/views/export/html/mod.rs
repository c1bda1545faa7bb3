//! One page with a heat map of time above a flame graph, which it draws for any range.
//!
//! The page has the boxes as a tree, and the samples added up by box, thread and cell of the map.
//! All of that is in Base64, so no text of the recording is ever markup.

use std::io::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use foldhash::HashMap;
use serde_json::{Value, json};

use super::folded::Lines;
use super::markers::Loss;
use super::tree::{Tree, as_waiting, colour, legend, whole_period, without_suffix};
use super::{Chosen, Picture};
use crate::format::event_kind::{SampleRole, Unit};
use crate::format::record::Record;
use crate::format::sample::Sample;
use crate::format::{Header, Tid};
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::profile::collect::{Breakdown, Collector, Profile};
use crate::profile::frames::Detail;
use crate::profile::histogram::Weight;
use crate::profile::intern::Interner;
use crate::text::printable;
use crate::views::calls::ending_key;

const PAGE: &str = include_str!("page.html");
const SCRIPT: &str = include_str!("page.js");

/// Of the heat map, whose time runs down each column.
const ROWS: u64 = 50;
const MAX_COLUMNS: u64 = 150;
/// These bound the page's size and the time that it takes to redraw.
const MAX_BOXES: usize = 100_000;
const MAX_CALLS: usize = 1000;
/// Periods are rounded to this part of their mean, unless they are all multiples of something larger.
const PERIOD_STEPS: u64 = 2000;

struct Moment {
    /// A wait's end.
    time: u64,
    weight: Weight,
    bucket: u32,
    /// Whether its period is the time before that.
    is_interval: bool,
}

/// Every sample is kept in memory, since the size of a cell is known only at the end.
pub struct Gatherer {
    collector: Collector,
    history: History,
}

#[derive(Default)]
pub struct History {
    moments: Vec<Moment>,
    losses: Vec<(u64, Loss)>,
}

impl Gatherer {
    pub fn new(detail: Detail) -> Self {
        let breakdown =
            Breakdown { comm: true, thread: true, stack: true, detail, ..Breakdown::default() };
        Self { collector: Collector::new(breakdown), history: History::default() }
    }

    pub fn finish(self, machine: Machine) -> (Profile, History) {
        (self.collector.finish(machine), self.history)
    }
}

impl Consumer for Gatherer {
    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let (time, weight) = (sample.time, Weight::of(sample));
        let is_interval = sample.is_interval();
        let bucket = self.collector.add_to_bucket(machine, sample);
        self.history.moments.extend(bucket.map(|bucket| Moment {
            time,
            weight,
            bucket,
            is_interval,
        }));
        Ok(())
    }

    fn woken_by(&mut self, machine: &mut Machine, waker: &Sample) {
        self.collector.woken_by(machine, waker);
    }

    fn record(&mut self, header: &Header, machine: &mut Machine, record: Record) -> Result<()> {
        self.history.losses.extend(Loss::told_by(header, record));
        self.collector.record(header, machine, record)
    }

    fn mappings_changed(&mut self) {
        self.collector.mappings_changed();
    }
}

struct Grid {
    start: u64,
    cell_ns: u64,
    cells: u64,
}

impl Grid {
    /// A column is a round time.
    fn over(moments: &[Moment]) -> Self {
        let start = moments.iter().map(Moment::start).min().unwrap_or(0);
        let length = moments.iter().map(|moment| moment.time - start).max().unwrap_or(0);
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

impl Moment {
    fn start(&self) -> u64 {
        self.time.saturating_sub(if self.is_interval { self.weight.period } else { 0 })
    }
}

/// In LEB128.
#[derive(Default)]
struct Numbers(Vec<u8>);

impl Numbers {
    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        numbers.into_iter().for_each(|number| prost::encoding::encode_varint(number, &mut self.0));
    }
}

/// The finest that has no more than `MAX_BOXES`. A box stays for its samples or for its period.
fn tree<'a>(lines: &'a Lines<'a>, mean_period: u64) -> Tree<'a> {
    let mut least = (lines.profile.buckets().count() / MAX_BOXES).max(1) as u64;
    loop {
        let is_wide = |it: Weight| it.samples >= least || it.period / mean_period >= least;
        match Tree::grow(lines, is_wide, MAX_BOXES) {
            Some(tree) => return tree,
            None => least = least.saturating_mul(4),
        }
    }
}

/// Writes each box's parent and name, and returns the names with their colours. The boxes for
/// stacks that go on unseen are added, and `tree.ends` then leads to them.
fn put_boxes(tree: &mut Tree, out: &mut Numbers) -> Value {
    let (mut names, mut rare) = (Interner::default(), HashMap::default());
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
    boxes
        .into_iter()
        .for_each(|(parent, name)| out.put([parent, names.intern(name)].map(u64::from)));
    let describe =
        |name: &&str| json!([without_suffix(name), colour(name), colour(&as_waiting(name))]);
    names.values().iter().map(describe).collect()
}

fn greatest_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_divisor(b, a % b) }
}

struct Cells<'a> {
    profile: &'a Profile,
    grid: Grid,
    /// See [`Tree::ends`].
    ends: Vec<(u32, bool)>,
    threads: Interner<Tid>,
    /// The latest of each.
    thread_names: HashMap<Tid, &'a [u8]>,
    period_unit: u64,
}

impl Cells<'_> {
    /// Its box, and twice its thread's number, plus 1 for a wait.
    fn place(&mut self, moment: &Moment) -> [u64; 2] {
        let context = self.profile.bucket(moment.bucket).context;
        self.thread_names.insert(context.tid, self.profile.machine.comm(context.comm));
        let thread = u64::from(self.threads.intern(context.tid));
        [
            self.ends[moment.bucket as usize].0.into(),
            2 * thread + u64::from(context.role == SampleRole::OffCpu),
        ]
    }

    /// Writes the waits that reach over several cells, and then the sums in each cell.
    fn put(&mut self, mut moments: Vec<Moment>, out: &mut Numbers) {
        let is_long = |it: &mut Moment| self.grid.cell(it.start()) != self.grid.cell(it.time);
        let long = Vec::from_iter(moments.extract_if(.., is_long));
        out.put([long.len() as u64]);
        for wait in long {
            out.put([wait.start() - self.grid.start, wait.time - wait.start()]);
            out.put(self.place(&wait));
        }
        moments.sort_by_key(|moment| moment.time);
        let mut rest = &moments[..];
        for cell in 0..self.grid.cells {
            let within = rest.partition_point(|moment| self.grid.cell(moment.time) == cell);
            let mut sums = std::collections::BTreeMap::<_, Weight>::new();
            for moment in rest.split_off(..within).unwrap_or_default() {
                *sums.entry(self.place(moment)).or_default() += moment.weight;
            }
            out.put([sums.len() as u64]);
            let mut last_node = 0;
            for ([node, thread], Weight { samples, period }) in sums {
                let step = node - std::mem::replace(&mut last_node, node);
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

/// Those of each cell, as text.
fn losses(losses: &[(u64, Loss)], grid: &Grid) -> Value {
    let mut sums = std::collections::BTreeMap::<_, u64>::new();
    // A loss is written down a moment after it happens.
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

fn slow_calls(chosen: &Chosen, grid: &Grid) -> Value {
    let shown = (1..)
        .zip(&chosen.slow_calls)
        .filter(|(_, call)| call.end() >= grid.start && call.start < grid.end());
    let described = shown.take(MAX_CALLS).map(|(rank, call)| {
        let (start, ending) = (call.start as f64 - grid.start as f64, ending_key(call.ending));
        json!({ "rank": rank, "tid": call.tid.0, "start": start, "length": call.length, "ending": ending })
    });
    described.collect()
}

pub fn write(
    out: &mut impl Write,
    (profile, History { moments, losses: lost }): (Profile, History),
    header: &Header,
    chosen: &Chosen,
    picture: &Picture,
) -> Result<()> {
    let mean_period = (whole_period(&profile)? / moments.len().max(1) as u64).max(1);
    let (lines, grid, mut numbers) =
        (Lines::new(&profile, true), Grid::over(&moments), Numbers::default());
    let mut tree = tree(&lines, mean_period);
    let names = put_boxes(&mut tree, &mut numbers);
    // Waits differ too much in length to be rounded alike.
    let instants = || moments.iter().filter(|it| !it.is_interval).map(|it| it.weight.period);
    let mean = instants().sum::<u64>() / instants().count().max(1) as u64;
    let common = moments.iter().map(|it| it.weight.period).fold(0, greatest_divisor);
    let period_unit = common.max(mean / PERIOD_STEPS);
    let (threads, thread_names) = (Interner::default(), HashMap::default());
    let mut cells =
        Cells { profile: &profile, grid, ends: tree.ends, threads, thread_names, period_unit };
    cells.put(moments, &mut numbers);
    let (grid, thread) =
        (&cells.grid, |tid: &Tid| json!([tid.0, printable(cells.thread_names[tid])]));
    let facts = json!({
        "title": picture.title,
        "caption": chosen.caption(),
        "isInverted": picture.is_reversed,
        "isTime": chosen.event.attr.unit() == Unit::Nanoseconds,
        "isWall": chosen.is_wall(),
        "isOfCalls": chosen.confinement.is_some(),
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
