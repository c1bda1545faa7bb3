//! Flame graphs. Boxes that are too narrow to see are never built.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::io::Write;

use anyhow::{Context, Result};
use foldhash::HashMap;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, TextTruncateDirection};

use super::Chosen;
use super::folded::{CUT, INLINED, KERNEL, Lines, NameId, WAITING, WAKING};
use crate::profile::collect::Profile;
use crate::text::seconds;

/// The narrowest box is this part of the whole, about a tenth of a pixel.
const FINEST_PART: u64 = 10_000;
const ROOT: usize = 0;

#[derive(Default)]
struct Node {
    parent: usize,
    name: NameId,
    /// The period of the stacks that end in it.
    own: u64,
    /// That of its callees that are too narrow.
    hidden: u64,
    /// Whether most of its period is that of waits, in a graph that has others too.
    is_waiting: bool,
}

/// The boxes of a flame graph.
struct Tree<'a> {
    lines: Lines<'a>,
    nodes: Vec<Node>,
    whole: u64,
}

/// inferno adds weights up in 64 bits, and wants some.
fn whole_period(profile: &Profile) -> Result<u64> {
    let total =
        profile.buckets().try_fold(0u64, |sum, bucket| sum.checked_add(bucket.weight.period));
    total.filter(|total| (1..1 << 62).contains(total)).context(
        "the samples' periods are zero or absurd, so nothing can be drawn; see `recorder script`",
    )
}

impl<'a> Tree<'a> {
    /// Grows a row at a time, from the stacks that are still in a box.
    fn new(profile: &'a Profile) -> Result<Self> {
        let (lines, whole) = (Lines::new(profile, true), whole_period(profile)?);
        let (mut nodes, is_mixed) =
            (vec![Node::default()], profile.buckets().any(|it| !it.context.is_wait));
        // Each bucket's number, its box, and the name that comes next.
        let mut growing: Vec<(u32, u32, NameId)> =
            (0..).zip(profile.buckets()).map(|(number, _)| (number, ROOT as u32, 0)).collect();
        let mut position = 0;
        while !growing.is_empty() {
            let (mut periods, mut row) = (HashMap::<_, [u64; 2]>::default(), HashMap::default());
            growing.retain_mut(|(number, node, next)| {
                let bucket = profile.bucket(*number);
                let Some(name) = lines.name(&bucket, position) else {
                    nodes[*node as usize].own += bucket.weight.period;
                    return false;
                };
                *next = name;
                periods.entry((*node, name)).or_default()[usize::from(bucket.context.is_wait)] +=
                    bucket.weight.period;
                true
            });
            for ((parent, name), [running, waiting]) in periods {
                let (period, is_waiting) = (running + waiting, is_mixed && waiting > running);
                if period < whole.div_ceil(FINEST_PART) {
                    nodes[parent as usize].hidden += period;
                } else {
                    row.insert((parent, name), nodes.len() as u32);
                    nodes.push(Node {
                        parent: parent as usize,
                        name,
                        is_waiting,
                        ..Node::default()
                    });
                }
            }
            growing.retain_mut(|(_, node, next)| {
                row.get(&(*node, *next)).map(|&child| *node = child).is_some()
            });
            position += 1;
        }
        Ok(Self { lines, nodes, whole })
    }

    /// For each box, the period of another profile's stacks that end in it.
    fn own_periods_in(&self, other: &Profile) -> Vec<u64> {
        let (lines, mut periods) = (Lines::new(other, true), vec![0; self.nodes.len()]);
        let boxes = self.nodes.iter().enumerate().skip(1);
        let children: HashMap<_, _> = boxes
            .map(|(index, node)| ((node.parent, self.lines.names.get(node.name)), index))
            .collect();
        for bucket in other.buckets() {
            let mut names = (0..).map_while(|position| lines.name(&bucket, position));
            let step = |node, name| children.get(&(node, lines.names.get(name))).copied();
            if let Some(node) = names.try_fold(ROOT, step) {
                periods[node] += bucket.weight.period;
            }
        }
        periods
    }

    /// With the suffix that gives it its colour.
    fn name(&self, node: &Node) -> Cow<'_, str> {
        let name = self.lines.names.get(node.name);
        if !node.is_waiting || name == CUT || name.ends_with(WAITING) || name.ends_with(WAKING) {
            return name.into();
        }
        let plain = name.strip_suffix(KERNEL).or(name.strip_suffix(INLINED));
        [plain.unwrap_or(name), WAITING].concat().into()
    }

    fn path(&self, mut node: usize) -> String {
        let mut names = Vec::new();
        while node != ROOT {
            names.push(self.name(&self.nodes[node]));
            node = self.nodes[node].parent;
        }
        names.reverse();
        if names.is_empty() { "[too narrow to draw]".into() } else { names.join(";") }
    }

    /// `weights` gives the figures of a box, unless all of it lies in the boxes above.
    fn draw(
        &self,
        out: &mut impl Write,
        mut options: flamegraph::Options,
        weights: impl Fn(usize, &Node) -> Option<String>,
    ) -> Result<()> {
        let weighted =
            |(index, node)| weights(index, node).map(|weights| (self.path(index), weights));
        let mut stacks: Vec<_> = self.nodes.iter().enumerate().filter_map(weighted).collect();
        // inferno would sort them as text, which puts `f2` between `f` and `f;g` and so cuts `f` in
        // two. As a chart it keeps their order, and draws from the last.
        stacks.sort_unstable_by(|(a, _), (b, _)| b.split(';').cmp(a.split(';')));
        options.flame_chart = true;
        let lines: Vec<_> =
            stacks.into_iter().map(|(path, weights)| format!("{path} {weights}")).collect();
        Ok(flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?)
    }
}

impl Node {
    /// What lies in no box above it.
    fn bare(&self) -> u64 {
        self.own + self.hidden
    }

    fn weight(&self) -> Option<String> {
        (self.bare() > 0).then(|| self.bare().to_string())
    }
}

/// A shade of the colour of the frame's kind. It is the same for a name in every graph.
fn colour(frame: &str) -> Color {
    let shade = foldhash::quality::FixedState::with_seed(0).hash_one(frame) as u8 % 64;
    match frame {
        CUT => Color::new(190, 190, 190),
        _ if frame.ends_with(WAITING) => {
            Color::new(170 + shade / 2, 135 + shade / 2, 225 + shade / 4)
        }
        _ if frame.ends_with(WAKING) => {
            Color::new(80 + shade / 2, 195 + shade / 3, 195 + shade / 3)
        }
        _ if frame.ends_with(KERNEL) => Color::new(110 + shade, 160 + shade / 2, 240),
        _ if frame.ends_with(INLINED) => Color::new(120 + shade, 210 + shade / 4, 140 + shade / 2),
        _ => Color::new(245, 130 + shade + shade / 4, 70 + shade / 2),
    }
}

fn options<'a>(title: &str, subtitle: String, unit: &str) -> flamegraph::Options<'a> {
    let mut options = flamegraph::Options::default();
    (options.title, options.subtitle, options.count_name) =
        (title.into(), Some(subtitle), unit.into());
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(250, 250, 250)));
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}

pub fn write_svg(out: &mut impl Write, profile: &Profile, chosen: &Chosen) -> Result<()> {
    let (tree, mut palette) = (Tree::new(profile)?, PaletteMap::default());
    // The root, which inferno calls "all", has no name.
    palette.insert("", Color::new(225, 225, 225));
    for name in tree.nodes[1..].iter().map(|node| tree.name(node)) {
        palette.insert(&name, colour(&name));
    }
    let has_wakers = profile.frames.all().iter().any(|frame| frame.is_waker);
    let keys = [
        (true, "Orange: user. Blue: kernel. Green: inlined. Grey: cut short."),
        (chosen.is_wall(), " Purple: mostly waiting."),
        (chosen.has_waits && !chosen.is_wall(), " Purple: the state."),
        (has_wakers, " Teal: the waker."),
    ];
    let legend = String::from_iter(keys.iter().filter(|key| key.0).map(|key| key.1));
    let mut options = options(&legend, chosen.caption(), chosen.unit());
    options.palette_map = Some(&mut palette);
    if !chosen.has_waits {
        return tree.draw(out, options, |_, node| node.weight());
    }
    let mut svg = Vec::new();
    tree.draw(&mut svg, options, |_, node| node.weight())?;
    let svg = String::from_utf8(svg)?;
    svg.split_inclusive("</title>")
        .try_for_each(|part| out.write_all(in_seconds(part).as_bytes()))?;
    Ok(())
}

/// inferno counts in whole numbers. This rewrites the `(1,500,000 ns, 2.00%)` that a text ends with.
fn in_seconds(text: &str) -> Cow<'_, str> {
    let rewritten = || {
        let (front, figures) = text.strip_suffix("%)</title>")?.rsplit_once('(')?;
        let (ns, share) = figures.split_once(" ns, ")?;
        Some(format!("{front}({}, {share}%)</title>", seconds(ns.replace(',', "").parse().ok()?)))
    };
    rewritten().map_or(text.into(), Cow::Owned)
}

/// Widths are those of `after`, and colours show the change from `before`, scaled to the same total.
pub fn write_differential(
    out: &mut impl Write,
    [before, after]: [&Profile; 2],
    chosen: [&Chosen; 2],
) -> Result<()> {
    let tree = Tree::new(after)?;
    let scale = tree.whole as f64 / whole_period(before)? as f64;
    let earlier = tree.own_periods_in(before);
    let subtitle = format!("before: {} | after: {}", chosen[0].caption(), chosen[1].caption());
    let options =
        options("Red: grew. Blue: shrank. Widths are those after.", subtitle, chosen[1].unit());
    tree.draw(out, options, |index, node| {
        // A box is coloured by its own change, so what it hides counts as unchanged.
        let before = earlier[index] as f64 * scale + node.hidden as f64;
        (node.bare() > 0 || earlier[index] > 0).then(|| format!("{before:.0} {}", node.bare()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::profile_of;

    fn drawn(tree: &Tree) -> String {
        let mut svg = Vec::new();
        tree.draw(&mut svg, options("", String::new(), "events"), |_, node| node.weight()).unwrap();
        String::from_utf8(svg).unwrap()
    }

    #[test]
    fn a_function_is_one_box_beside_a_name_that_extends_its_own() {
        let profile = profile_of(&["f", "f2", "g"], &[vec![0], vec![1], vec![0, 2]]);
        assert!(drawn(&Tree::new(&profile).unwrap()).contains("<title>f (2 events"));
    }

    #[test]
    fn narrow_boxes_are_not_built_and_their_weight_stays_with_their_caller() {
        let mut stacks = vec![vec![0, 1]; 19_997];
        stacks.extend([vec![0, 2, 1], vec![0, 2, 2], vec![0, 3, 1, 1]]);
        let profile = profile_of(&["root", "wide", "thin", "unseen"], &stacks);
        let tree = Tree::new(&profile).unwrap();
        let svg = drawn(&tree);
        assert_eq!(tree.nodes.len(), 5);
        assert!(
            svg.contains("<title>root (20,000 events") && svg.contains("<title>thin (2 events")
        );
        assert!(!svg.contains("unseen"));
    }
}
