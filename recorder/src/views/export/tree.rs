//! The boxes of a flame graph. Those that are too narrow to see are never built.

use std::borrow::Cow;
use std::hash::BuildHasher;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::Chosen;
use super::folded::{CUT, INLINED, KERNEL, Lines, NameId, OF_RUNTIME, WAITING, WAKING};
use crate::format::event_kind::SampleRole;
use crate::profile::collect::Profile;
use crate::profile::histogram::Weight;

pub const ROOT: usize = 0;

pub type Rgb = [u8; 3];

#[derive(Default)]
pub struct Node {
    pub parent: usize,
    pub name: NameId,
    /// Of the stacks that end in it.
    pub own: Weight,
    /// Of its callees that are too narrow.
    pub hidden: Weight,
    /// Whether most of its period is that of waits, in a graph that has others too.
    is_waiting: bool,
}

impl Node {
    /// What lies in no box above it.
    pub fn bare(&self) -> Weight {
        let mut weight = self.own;
        weight += self.hidden;
        weight
    }
}

pub struct Tree<'a> {
    pub lines: &'a Lines<'a>,
    /// Each comes after its parent.
    pub nodes: Vec<Node>,
    /// For each bucket, the last box of its stack, and whether that goes on unseen.
    pub ends: Vec<(u32, bool)>,
}

/// Drawing adds periods up in 64 bits, and wants some.
pub fn whole_period(profile: &Profile) -> Result<u64> {
    let total =
        profile.buckets().try_fold(0u64, |sum, bucket| sum.checked_add(bucket.weight.period));
    total.filter(|total| (1..1 << 62).contains(total)).context(
        "the samples' periods are zero or absurd, so nothing can be drawn; see `recorder script`",
    )
}

impl<'a> Tree<'a> {
    /// Grows a row at a time, from the stacks that are still in a box. `None` if that takes more
    /// than `most` boxes.
    pub fn grow(
        lines: &'a Lines<'a>,
        is_wide: impl Fn(Weight) -> bool,
        most: usize,
    ) -> Option<Self> {
        let profile = lines.profile;
        let (mut nodes, is_mixed) = (
            vec![Node::default()],
            profile.buckets().any(|it| it.context.role != SampleRole::OffCpu),
        );
        // Each bucket's number, and the name that comes next.
        let mut growing: Vec<(u32, NameId)> =
            (0..).zip(profile.buckets()).map(|(number, _)| (number, 0)).collect();
        let (mut ends, mut position) = (vec![(ROOT as u32, false); growing.len()], 0);
        while !growing.is_empty() {
            let (mut weights, mut row) =
                (HashMap::<_, (Weight, u64)>::default(), HashMap::default());
            growing.retain_mut(|(number, next)| {
                let (bucket, node) = (profile.bucket(*number), ends[*number as usize].0);
                let Some(name) = lines.name(&bucket, position) else {
                    nodes[node as usize].own += bucket.weight;
                    return false;
                };
                *next = name;
                let (weight, waiting) = weights.entry((node, name)).or_default();
                *weight += bucket.weight;
                *waiting += if bucket.context.role == SampleRole::OffCpu {
                    bucket.weight.period
                } else {
                    0
                };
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
            (nodes.len() <= most).then_some(())?;
            growing.retain(|&(number, next)| {
                let end = &mut ends[number as usize];
                *end = row.get(&(end.0, next)).map_or((end.0, true), |&child| (child, false));
                !end.1
            });
            position += 1;
        }
        Some(Self { lines, nodes, ends })
    }

    /// With the suffix that gives it its colour.
    pub fn name(&self, node: &Node) -> Cow<'_, str> {
        let name = self.lines.names.get(node.name);
        if node.is_waiting { as_waiting(name) } else { name.into() }
    }
}

pub fn without_suffix(name: &str) -> &str {
    let mut plain = [KERNEL, INLINED, WAITING, WAKING, OF_RUNTIME]
        .into_iter()
        .filter_map(|it| name.strip_suffix(it));
    plain.next().unwrap_or(name)
}

/// The name of a box that is mostly waits.
pub fn as_waiting(name: &str) -> Cow<'_, str> {
    match name == CUT || name.ends_with(WAKING) {
        true => name.into(),
        false => [without_suffix(name), WAITING].concat().into(),
    }
}

/// A shade of the colour of the frame's kind. It is the same for a name in every graph.
pub fn colour(frame: &str) -> Rgb {
    let shade = foldhash::quality::FixedState::with_seed(0).hash_one(frame) as u8 % 64;
    match frame {
        CUT => [190, 190, 190],
        _ if frame.ends_with(WAITING) => [170 + shade / 2, 135 + shade / 2, 225 + shade / 4],
        _ if frame.ends_with(WAKING) => [80 + shade / 2, 195 + shade / 3, 195 + shade / 3],
        _ if frame.ends_with(KERNEL) => [110 + shade, 160 + shade / 2, 240],
        _ if frame.ends_with(INLINED) => [120 + shade, 210 + shade / 4, 140 + shade / 2],
        _ if frame.ends_with(OF_RUNTIME) => [240, 135 + shade / 2, 165 + shade / 2],
        _ => [245, 130 + shade + shade / 4, 70 + shade / 2],
    }
}

/// What each colour means.
pub fn legend(profile: &Profile, chosen: &Chosen) -> Vec<(Rgb, &'static str)> {
    let has_wakers = profile.frames.all().iter().any(|frame| frame.is_waker);
    let has_runtime =
        profile.frames.all().iter().any(|it| it.is_of_runtime(&profile.machine.symbols));
    let keys = [
        (true, "", "user"),
        (has_runtime, OF_RUNTIME, "runtime"),
        (true, KERNEL, "kernel"),
        (true, INLINED, "inlined"),
        (true, CUT, "cut short"),
        (chosen.has_waits, WAITING, if chosen.is_wall() { "mostly waiting" } else { "the state" }),
        (has_wakers, WAKING, "the waker"),
    ];
    keys.into_iter().filter(|key| key.0).map(|(_, kind, meaning)| (colour(kind), meaning)).collect()
}
