//! Builds the tree of a flame graph's boxes. Boxes that would be too narrow to see are never built.

use std::borrow::Cow;
use std::hash::BuildHasher;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::ChosenEvent;
use super::folded::{CUT, FoldedLines, INLINED, KERNEL, NameId, RUNTIME, WAITING, WAKER};
use crate::format::event_kind::SampleRole;
use crate::format::ledger::sum;
use crate::profile::collect::Profile;
use crate::profile::frames::UNDECIDED;
use crate::profile::histogram::Weight;

pub const ROOT: usize = 0;

pub type Rgb = [u8; 3];

/// One box of a flame graph.
#[derive(Default)]
pub struct Node {
    pub parent: usize,
    pub name: NameId,
    /// The weight of the stacks that end in this box.
    pub own: Weight,
    /// The weight of the callees that are too narrow to get a box.
    pub hidden: Weight,
    /// Whether waits make up most of the box's period. Always false in a graph of only waits.
    is_waiting: bool,
}

impl Node {
    /// The weight that no child box covers.
    pub fn uncovered_weight(&self) -> Weight {
        let mut weight = self.own;
        weight += self.hidden;
        weight
    }
}

pub struct Tree<'a> {
    pub lines: &'a FoldedLines<'a>,
    /// The boxes. Each comes after its parent.
    pub nodes: Vec<Node>,
    /// For each bucket, the last box of its stack, and whether the stack continues with frames that
    /// are too narrow to get a box.
    pub ends: Vec<(u32, bool)>,
}

/// The profile's total period. Fails if it is zero, or too large for the 64-bit sums of drawing.
pub fn whole_period(profile: &Profile) -> Result<u64> {
    let total =
        profile.buckets().try_fold(0u64, |sum, bucket| sum.checked_add(bucket.weight.period));
    total.filter(|total| (1..1 << 62).contains(total)).context(
        "the samples' periods are zero or absurd, so nothing can be drawn; see `recorder script`",
    )
}

impl<'a> Tree<'a> {
    /// Builds the tree one level at a time, following only the stacks whose last box `is_wide`.
    /// Returns `None` if the tree would have more than `max_boxes` boxes.
    pub fn grow(
        lines: &'a FoldedLines<'a>,
        is_wide: impl Fn(Weight) -> bool,
        max_boxes: usize,
    ) -> Option<Self> {
        let profile = lines.profile;
        let mut nodes = vec![Node::default()];
        let is_mixed = profile.buckets().any(|it| it.context.role != SampleRole::OffCpu);
        // The stacks still being followed: each bucket's number and its next name.
        let mut growing: Vec<(u32, NameId)> =
            (0..).zip(profile.buckets()).map(|(number, _)| (number, 0)).collect();
        let mut ends = vec![(ROOT as u32, false); growing.len()];
        let mut position = 0;
        while !growing.is_empty() {
            let mut weights = HashMap::<_, (Weight, u64)>::default();
            let mut row = HashMap::default();
            growing.retain_mut(|(number, next)| {
                let bucket = profile.bucket(*number);
                let node = ends[*number as usize].0;
                let Some(name) = lines.name(&bucket, position) else {
                    nodes[node as usize].own += bucket.weight;
                    return false;
                };
                *next = name;
                let (weight, waiting) = weights.entry((node, name)).or_default();
                *weight += bucket.weight;
                if bucket.context.role == SampleRole::OffCpu {
                    *waiting += bucket.weight.period;
                }
                true
            });
            for ((parent, name), (weight, waiting)) in weights {
                if is_wide(weight) {
                    row.insert((parent, name), nodes.len() as u32);
                    let is_waiting = is_mixed && waiting > weight.period - waiting;
                    nodes.push(Node {
                        parent: parent as usize,
                        name,
                        is_waiting,
                        ..Node::default()
                    });
                } else {
                    nodes[parent as usize].hidden += weight;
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
        Some(Self { lines, nodes, ends })
    }

    /// The box's name, with the suffix that selects its colour.
    pub fn name(&self, node: &Node) -> Cow<'_, str> {
        let name = self.lines.names.get(node.name);
        if node.is_waiting { as_waiting(name) } else { name.into() }
    }
}

pub fn without_suffix(name: &str) -> &str {
    let mut plain = [KERNEL, INLINED, WAITING, WAKER, RUNTIME]
        .into_iter()
        .filter_map(|it| name.strip_suffix(it));
    plain.next().unwrap_or(name)
}

/// Gives `name` the suffix of a box that is mostly waits, unless it is a waker, [`CUT`] or
/// [`UNDECIDED`].
pub fn as_waiting(name: &str) -> Cow<'_, str> {
    if name == CUT || name == UNDECIDED || name.ends_with(WAKER) {
        name.into()
    } else {
        [without_suffix(name), WAITING].concat().into()
    }
}

/// The colour for the frame's kind, in a shade that depends only on its name. So a function looks
/// the same in every graph.
pub fn colour(frame: &str) -> Rgb {
    let shade = foldhash::quality::FixedState::with_seed(0).hash_one(frame) as u8 % 64;
    if frame == CUT {
        [190, 190, 190]
    } else if frame == UNDECIDED {
        [250, 235, 90]
    } else if frame.ends_with(WAITING) {
        [170 + shade / 2, 135 + shade / 2, 225 + shade / 4]
    } else if frame.ends_with(WAKER) {
        [80 + shade / 2, 195 + shade / 3, 195 + shade / 3]
    } else if frame.ends_with(KERNEL) {
        [110 + shade, 160 + shade / 2, 240]
    } else if frame.ends_with(INLINED) {
        [120 + shade, 210 + shade / 4, 140 + shade / 2]
    } else if frame.ends_with(RUNTIME) {
        [240, 135 + shade / 2, 165 + shade / 2]
    } else {
        [245, 130 + shade + shade / 4, 70 + shade / 2]
    }
}

/// What each colour means.
pub fn legend(profile: &Profile, chosen: &ChosenEvent) -> Vec<(Rgb, &'static str)> {
    let has_wakers = profile.frames.all().iter().any(|frame| frame.is_waker);
    let has_runtime =
        profile.frames.all().iter().any(|it| it.is_jit_or_interpreted(&profile.machine.symbols));
    let keys = [
        (true, "", "user"),
        (has_runtime, RUNTIME, "runtime"),
        (true, KERNEL, "kernel"),
        (true, INLINED, "inlined"),
        (true, CUT, "cut short"),
        (sum(chosen.tally.undecided_kept) > 0, UNDECIDED, "may not match the filter"),
        (chosen.has_waits, WAITING, if chosen.is_wall() { "mostly waiting" } else { "the state" }),
        (has_wakers, WAKER, "the waker"),
    ];
    keys.into_iter().filter(|key| key.0).map(|(_, kind, meaning)| (colour(kind), meaning)).collect()
}
