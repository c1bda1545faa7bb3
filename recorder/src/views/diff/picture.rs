//! The differential flame graph. Widths are those of the later side. A box is painted only if the table
//! has a change of its function beyond noise, and that box is where it happened.

use std::io::Write;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::change::{Change, Estimate};
use super::text::{amount, relative};
use super::{Comparison, Key};
use crate::profile::collect::Bucket;
use crate::profile::intern::Interner;
use crate::views::export::flame;
use crate::views::export::folded::{FoldedLines, Name, NameId};
use crate::views::export::svg::{self, Look, Picture};
use crate::views::export::tree::{Figures, ROOT, Rgb, Stacks, Tree, whole_period};

const UNCHANGED: Rgb = [215, 215, 215];

/// The stacks of all recordings, with one table of names. Those of the earlier side have no width.
struct AllStacks<'a> {
    names: Interner<Name>,
    /// For each recording, its lines, and the id in `names` of each of their names.
    recordings: Vec<(FoldedLines<'a>, Vec<NameId>)>,
    /// For each stack, its recording and its bucket.
    stacks: Vec<(u32, u32)>,
    first_later: u32,
}

impl<'a> AllStacks<'a> {
    fn new(comparison: &Comparison<'a>, has_label_roots: bool) -> Self {
        let first_later = comparison.sides[0].len() as u32;
        let mut all = Self {
            names: Interner::default(),
            recordings: Vec::new(),
            stacks: Vec::new(),
            first_later,
        };
        let matching = &comparison.matching;
        for (run, recording) in comparison.recordings().enumerate() {
            let profile = &recording.profile;
            let mut lines = FoldedLines::renamed(
                profile,
                |it| matching.function(run, it),
                |it| matching.thread(run, it),
            );
            if !has_label_roots {
                lines.remove_label_roots();
            }
            let ids =
                lines.names.values().iter().map(|name| all.names.intern(name.clone())).collect();
            all.stacks.extend((0..lines.count()).map(|bucket| (run as u32, bucket)));
            all.recordings.push((lines, ids));
        }
        all
    }

    fn bucket(&self, (run, bucket): (u32, u32)) -> Bucket<'a> {
        self.recordings[run as usize].0.profile.bucket(bucket)
    }

    /// The boxes that a stack counts for, as it does for rows: that of its leaf, or with `has_children` all.
    fn charged_boxes(&self, stack: usize, tree: &Tree, has_children: bool) -> Vec<usize> {
        let (end, is_cut_off) = tree.ends[stack];
        let path = std::iter::successors(Some(end as usize), |&node| Some(tree.nodes[node].parent));
        let mut path = Vec::from_iter(path.take_while(|&node| node != ROOT));
        if !has_children {
            let (lines, ids) = &self.recordings[self.stacks[stack].0 as usize];
            let bucket = self.bucket(self.stacks[stack]);
            let leaf = lines.name_of(bucket.leaf);
            let mut beyond = (path.len()..).map_while(|position| lines.name(&bucket, position));
            let is_leaf_drawn = !is_cut_off || beyond.all(|name| name != leaf);
            path.retain(|&node| is_leaf_drawn && tree.nodes[node].name == ids[leaf as usize]);
            path.truncate(1);
        }
        path
    }
}

impl Stacks for AllStacks<'_> {
    fn count(&self) -> u32 {
        self.stacks.len() as u32
    }

    fn step(&self, stack: u32, position: usize) -> (Option<NameId>, Figures) {
        let (run, bucket) = self.stacks[stack as usize];
        let (lines, ids) = &self.recordings[run as usize];
        let (name, figures) = lines.step(bucket, position);
        (
            name.map(|name| ids[name as usize]),
            if run < self.first_later { Figures::default() } else { figures },
        )
    }
}

/// Red for growth and blue for shrinking, and deeper up to a change by half of the box's width.
fn colour(part_of_box: f64) -> Rgb {
    let pale = (205.0 - 170.0 * part_of_box.abs().min(0.5)) as u8;
    if part_of_box > 0.0 { [255, pale, pale] } else { [pale, pale + 20, 255] }
}

/// Without `has_label_roots`, labels that were collected for the table are not drawn.
pub fn write_svg(
    out: &mut impl Write,
    comparison: &Comparison,
    title: &str,
    has_label_roots: bool,
) -> Result<()> {
    let later = comparison.sides[1];
    let stacks = AllStacks::new(comparison, has_label_roots);
    let whole = whole_period(later.iter().map(|it| &it.profile))?;
    let tree = svg::grow(&stacks, whole);
    let recordings = Vec::from_iter(comparison.recordings());
    let mut weights = HashMap::<usize, Vec<Estimate>>::default();
    for (number, &stack) in stacks.stacks.iter().enumerate() {
        for node in stacks.charged_boxes(number, &tree, comparison.has_children) {
            let of_runs = weights
                .entry(node)
                .or_insert_with(|| vec![Estimate::default(); comparison.runs.len()]);
            of_runs[stack.0 as usize]
                .add(recordings[stack.0 as usize].estimate(&stacks.bucket(stack)));
        }
    }
    let measure =
        |weights: &[Estimate]| comparison.measure(&Change::new(&comparison.runs, weights));
    let changes =
        HashMap::from_iter(weights.iter().map(|(&node, weights)| (node, measure(weights))));
    let name = |node: usize| stacks.names.get(tree.nodes[node].name);

    let table = comparison.table(&[Key::Sym]);
    let rows = table.rows.iter().map(|row| (&row.cells[0].shown, comparison.measure(&row.change)));
    let growth = HashMap::from_iter(
        rows.filter(|it| !it.1.is_noise()).map(|(name, it)| (name, it.difference())),
    );
    let agrees = |node: usize| {
        growth.get(&name(node).text).is_some_and(|it| it * changes[&node].difference() > 0.0)
    };
    // A function's change can be spread over boxes so that none has it beyond noise. They then share it.
    let is_clear = |&node: &usize| agrees(node) && !changes[&node].is_noise();
    let with_clear_box =
        HashSet::from_iter(changes.keys().copied().filter(is_clear).map(|node| &name(node).text));

    let chosen = &comparison.last().chosen;
    let look = |node: usize| {
        let period = tree.nodes[node].total.weight.period;
        let share = 100.0 * period as f64 / whole as f64;
        let mut figures =
            format!("{}, {share:.2}%", flame::amount(period / later.len() as u64, chosen));
        let Some(change) = changes.get(&node) else { return Look { figures, fill: UNCHANGED } };
        let is_painted =
            is_clear(&node) || agrees(node) && !with_clear_box.contains(&name(node).text);
        let difference = match comparison.unit() {
            Some(unit) => amount(change.difference(), unit),
            None => format!("{:+.2} points", change.difference()),
        };
        let remark = match (is_painted, change.is_noise()) {
            (true, _) => "",
            (false, true) => ", within noise",
            (false, false) => ", but not for the function as a whole",
        };
        let width =
            if comparison.unit().is_some() { period as f64 / later.len() as f64 } else { share };
        let figure = if comparison.has_children { "total" } else { "own" };
        figures += &format!("; {figure} {difference}, {}{remark}", relative(change));
        Look {
            figures,
            fill: if is_painted { colour(change.difference() / width) } else { UNCHANGED },
        }
    };
    let caption = |(label, side): (&str, &[super::Recording])| match side {
        [only] => format!("{label}: {}", only.chosen.caption()),
        _ => format!(
            "{label}: the mean of {} recordings, the first with {}",
            side.len(),
            side[0].chosen.caption()
        ),
    };
    let captions = ["before", "after"].into_iter().zip(comparison.sides).map(caption);
    let picture = Picture {
        title,
        subtitle: captions.chain(comparison.describe_total()).collect(),
        legend: vec![
            (colour(0.5), if comparison.has_children { "grew" } else { "its own part grew" }),
            (colour(-0.5), "shrank"),
            (UNCHANGED, "no change beyond noise; widths are those after"),
        ],
        tree: &tree,
        names: stacks.names.values(),
    };
    Ok(picture.write(out, look)?)
}
