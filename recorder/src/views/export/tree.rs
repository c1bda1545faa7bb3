//! Builds the tree of a flame graph's boxes. Boxes that would be too narrow to see are never built.

use std::hash::BuildHasher;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::ChosenEvent;
use super::folded::{FoldedLines, Kind, Name, NameId};
use crate::format::event_kind::SampleRole;
use crate::profile::collect::Profile;
use crate::profile::histogram::Weight;

pub const ROOT: usize = 0;

pub type Rgb = [u8; 3];

/// The stacks that a tree is grown from, by their numbers.
pub trait Stacks {
    fn count(&self) -> u32;

    /// The name at `position`, or `None` past the stack's end, and what the stack adds to its boxes.
    fn step(&self, stack: u32, position: usize) -> (Option<NameId>, Figures);
}

#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub weight: Weight,
    /// The part of the period that is of waits.
    pub waiting: u64,
}

impl Stacks for FoldedLines<'_> {
    fn count(&self) -> u32 {
        self.profile.buckets().count() as u32
    }

    #[inline]
    fn step(&self, stack: u32, position: usize) -> (Option<NameId>, Figures) {
        let bucket = self.profile.bucket(stack);
        let waiting =
            if bucket.context.role == SampleRole::OffCpu { bucket.weight.period } else { 0 };
        (self.name(&bucket, position), Figures { weight: bucket.weight, waiting })
    }
}

impl Figures {
    fn add(&mut self, other: Self) {
        self.weight += other.weight;
        self.waiting += other.waiting;
    }
}

/// One box of a flame graph.
#[derive(Default)]
pub struct Node {
    pub parent: usize,
    /// Not for the root.
    pub name: NameId,
    pub total: Figures,
    /// The period of the callees that are too narrow to get a box.
    pub hidden: u64,
}

pub struct Tree {
    /// The boxes. Each comes after its parent.
    pub nodes: Vec<Node>,
    /// For each stack, its last box, and whether it continues with frames that are too narrow to get
    /// a box.
    pub ends: Vec<(u32, bool)>,
}

/// The profiles' total period. Fails if it is zero, or too large for the 64-bit sums of drawing.
pub fn whole_period<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> Result<u64> {
    let mut buckets = profiles.into_iter().flat_map(Profile::buckets);
    let total = buckets.try_fold(0u64, |sum, bucket| sum.checked_add(bucket.weight.period));
    total.filter(|total| (1..1 << 62).contains(total)).context(
        "the samples' periods are zero or absurd, so nothing can be drawn; see `recorder script`",
    )
}

impl Tree {
    /// Builds the tree one level at a time, following only the stacks whose last box `is_wide`.
    /// Returns `None` if the tree would have more than `max_boxes` boxes.
    pub fn grow(
        stacks: &impl Stacks,
        is_wide: impl Fn(Weight) -> bool,
        max_boxes: usize,
    ) -> Option<Self> {
        let mut nodes = vec![Node::default()];
        // The stacks still being followed: each one's number and its next name.
        let mut growing = Vec::from_iter((0..stacks.count()).map(|number| (number, 0)));
        let mut ends = vec![(ROOT as u32, false); growing.len()];
        let mut position = 0;
        while !growing.is_empty() {
            let mut totals = HashMap::<_, Figures>::default();
            let mut row = HashMap::default();
            growing.retain_mut(|(number, next)| {
                let (name, figures) = stacks.step(*number, position);
                if position == 0 {
                    nodes[ROOT].total.add(figures);
                }
                let Some(name) = name else { return false };
                *next = name;
                totals.entry((ends[*number as usize].0, name)).or_default().add(figures);
                true
            });
            for ((parent, name), total) in totals {
                if is_wide(total.weight) {
                    row.insert((parent, name), nodes.len() as u32);
                    nodes.push(Node { parent: parent as usize, name, total, hidden: 0 });
                } else {
                    nodes[parent as usize].hidden += total.weight.period;
                }
            }
            if nodes.len() > max_boxes {
                return None;
            }
            growing.retain(|&(number, next)| {
                let end = &mut ends[number as usize];
                *end = row.get(&(end.0, next)).map_or((end.0, true), |&child| (child, false));
                !end.1
            });
            position += 1;
        }
        Some(Self { nodes, ends })
    }
}

/// The colour for the frame's kind, in a shade that depends only on its name. So a function looks
/// the same in every graph. `is_waiting` is for a box of a wall-clock profile that is mostly waits.
pub fn colour(name: &Name, is_waiting: bool) -> Rgb {
    let shade = foldhash::quality::FixedState::with_seed(0).hash_one(&name.text) as u8 % 64;
    match name.kind {
        Kind::Gap => [190, 190, 190],
        Kind::Undecided => [250, 235, 90],
        Kind::Waker => [80 + shade / 2, 195 + shade / 3, 195 + shade / 3],
        kind if is_waiting || kind == Kind::State => {
            [170 + shade / 2, 135 + shade / 2, 225 + shade / 4]
        }
        Kind::Kernel => [110 + shade, 160 + shade / 2, 240],
        Kind::Inlined => [120 + shade, 210 + shade / 4, 140 + shade / 2],
        Kind::Runtime => [240, 135 + shade / 2, 165 + shade / 2],
        _ => [245, 130 + shade + shade / 4, 70 + shade / 2],
    }
}

/// What each colour of the tree's boxes means.
pub fn legend(tree: &Tree, lines: &FoldedLines, chosen: &ChosenEvent) -> Vec<(Rgb, &'static str)> {
    let keys = [
        (Kind::User, "user"),
        (Kind::Runtime, "runtime"),
        (Kind::Kernel, "kernel"),
        (Kind::Inlined, "inlined"),
        (Kind::Gap, "cut short"),
        (Kind::Undecided, "may not match the filter"),
        (Kind::State, if chosen.is_wall() { "mostly waiting" } else { "the state" }),
        (Kind::Waker, "the waker"),
    ];
    let is_drawn = |kind| tree.nodes[1..].iter().any(|it| lines.names.get(it.name).kind == kind);
    let key = |(kind, meaning)| (colour(&Name { text: String::new(), kind }, false), meaning);
    keys.into_iter().filter(|&(kind, _)| is_drawn(kind)).map(key).collect()
}
