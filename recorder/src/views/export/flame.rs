//! Flame graphs as SVG. inferno draws them, and its output is then edited to add what it cannot
//! draw, such as the legend and the sample counts.

use std::io::Write;

use anyhow::{Context, Result};
use foldhash::HashMap;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, TextTruncateDirection};

use super::folded::{FoldedLines, RUNTIME};
use super::tree::{Node, ROOT, Rgb, Tree, colour, legend, whole_period};
use super::{ChosenEvent, FlameGraphOptions};
use crate::profile::collect::Profile;
use crate::text::byte_size;
use crate::text::seconds;

/// The narrowest box has the total period divided by this, which is about a tenth of a pixel.
const NARROWEST_BOX_DIVISOR: u64 = 10_000;
const BACKGROUND: Rgb = [250, 250, 250];
/// In pixels.
const LEGEND_HEIGHT: usize = 22;
const CHAR_WIDTH: usize = 8;
/// How many characters fit in a narrow window at the default font size.
const SUBTITLE_CHARS: usize = 160;

fn tree<'a>(lines: &'a FoldedLines<'a>) -> Result<Tree<'a>> {
    let least = whole_period(lines.profile)?.div_ceil(NARROWEST_BOX_DIVISOR);
    Tree::grow(lines, |weight| weight.period >= least, usize::MAX)
        .context("there are too many boxes")
}

/// For each box, the period of the stacks in `other` that end in that box.
fn own_periods(tree: &Tree, other: &Profile) -> Vec<u64> {
    let lines = FoldedLines::new(other, true);
    let mut periods = vec![0; tree.nodes.len()];
    let boxes = tree.nodes.iter().enumerate().skip(1);
    let children: HashMap<_, _> = boxes
        .map(|(index, node)| ((node.parent, tree.lines.names.get(node.name)), index))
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

/// The folded stack from the root to `node`.
fn path(tree: &Tree, mut node: usize) -> String {
    let mut names = Vec::new();
    while node != ROOT {
        names.push(tree.name(&tree.nodes[node]));
        node = tree.nodes[node].parent;
    }
    names.reverse();
    if names.is_empty() { "[too narrow to draw]".into() } else { names.join(";") }
}

/// Renders the tree with inferno. `weights` returns the figures for a box's folded line, or `None`
/// if the box's children have all of its weight.
fn draw(
    tree: &Tree,
    mut options: flamegraph::Options,
    weights: impl Fn(usize, &Node) -> Option<String>,
) -> Result<String> {
    let weighted = |(index, node)| weights(index, node).map(|weights| (path(tree, index), weights));
    let mut stacks: Vec<_> = tree.nodes.iter().enumerate().filter_map(weighted).collect();
    // inferno would sort the lines as text, which puts `f2` between `f` and `f;g` and so splits `f`
    // in two. In flame chart mode it keeps their order, and draws the last line first.
    stacks.sort_unstable_by(|(a, _), (b, _)| b.split(';').cmp(a.split(';')));
    options.flame_chart = true;
    options.min_width = 0.0;
    let lines: Vec<_> =
        stacks.into_iter().map(|(path, weights)| format!("{path} {weights}")).collect();
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(RUNTIME, ""))
}

fn options<'a>(title: &str, subtitle: String, unit: &str) -> flamegraph::Options<'a> {
    let [red, green, blue] = BACKGROUND;
    let mut options = flamegraph::Options::default();
    options.title = title.into();
    options.subtitle = Some(subtitle);
    options.count_name = unit.into();
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(red, green, blue)));
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}

/// Splits a text that ends with a tooltip such as `f (1,500 ns, 2.00%)</title>` into the text
/// before the parenthesis, the amount and the share.
fn tooltip(text: &str) -> Option<(&str, &str, &str)> {
    let (front, figures) = text.strip_suffix(")</title>")?.rsplit_once('(')?;
    figures.rsplit_once(", ").map(|(amount, share)| (front, amount, share))
}

/// Adds the number of samples to each tooltip. The numbers come from drawing the same boxes again,
/// weighted by samples, which yields the tooltips in the same order.
fn with_sample_counts(tree: &Tree, svg: &str, chosen: &ChosenEvent) -> Result<String> {
    let samples = |node: &Node| node.uncovered_weight().samples.clamp(1, 1 << 40).to_string();
    let counted = draw(tree, options("", String::new(), "samples"), |_, node| {
        (node.uncovered_weight().period > 0).then(|| samples(node))
    })?;
    let mut out = String::with_capacity(svg.len());
    for (part, counted) in svg.split_inclusive("</title>").zip(counted.split_inclusive("</title>"))
    {
        let Some(((front, amount, share), (_, samples, _))) = tooltip(part).zip(tooltip(counted))
        else {
            out += part;
            continue;
        };
        let in_unit = |(number, unit): (&str, &'static str)| {
            Some((number.replace(',', "").parse().ok()?, unit))
        };
        let amount = match amount.split_once(' ').and_then(|it| in_unit((it.0, chosen.unit()))) {
            Some((ns, "ns")) if chosen.has_waits => seconds(ns),
            Some((bytes, "bytes")) => byte_size(bytes),
            _ => amount.into(),
        };
        let samples = if samples == "1 samples" { "1 sample" } else { samples };
        out += &format!("{front}({amount}, {samples}, {share})</title>");
    }
    Ok(out)
}

/// Labels the root, shrinks the subtitle to fit, and adds the legend at the bottom. `None` if the
/// SVG does not have the expected structure.
fn finish(svg: &str, legend: &[(Rgb, &str)]) -> Option<String> {
    let height: usize = svg.split_once(" height=\"")?.1.split_once('"')?.0.parse().ok()?;
    let fill = |[red, green, blue]: Rgb| format!("fill=\"rgb({red},{green},{blue})\"");
    let mut strip = format!(
        r#"<g id="legend"><rect y="{height}" width="100%" height="{LEGEND_HEIGHT}" {}/>"#,
        fill(BACKGROUND)
    );
    let mut x = 10;
    for &(colour, meaning) in legend {
        strip += &format!(
            r#"<rect x="{x}" y="{}" width="12" height="12" {}/>"#,
            height + 2,
            fill(colour)
        );
        strip += &format!(r#"<text x="{}" y="{}">{meaning}</text>"#, x + 16, height + 12);
        x += 32 + CHAR_WIDTH * meaning.len();
    }
    let body = svg.trim_end().strip_suffix("</svg>")?;
    let taller = height + LEGEND_HEIGHT;
    let mut body = body
        .replacen(&format!(" height=\"{height}\""), &format!(" height=\"{taller}\""), 1)
        .replacen(&format!(" {height}\" xmlns"), &format!(" {taller}\" xmlns"), 1);
    let subtitle =
        body.split_once("id=\"subtitle\"")?.1.split_once("</text>")?.0.split_once('>')?.1;
    let pixels = (12 * SUBTITLE_CHARS / subtitle.chars().count().max(SUBTITLE_CHARS)).max(7);
    body = body.replacen(
        "id=\"subtitle\"",
        &format!("id=\"subtitle\" style=\"font-size:{pixels}px\""),
        1,
    );
    let root = body.rfind("<title>all (")?;
    let label = root + body[root..].find("</text>")?;
    body.insert_str(label, if body[..label].ends_with('>') { "all" } else { "" });
    Some(format!("{body}{strip}</g></svg>"))
}

pub fn write_svg(
    out: &mut impl Write,
    profile: &Profile,
    chosen: &ChosenEvent,
    picture: &FlameGraphOptions,
) -> Result<()> {
    let mut lines = FoldedLines::new(profile, true);
    lines.is_reversed = picture.is_reversed;
    let tree = tree(&lines)?;
    let mut palette = PaletteMap::default();
    // The root, which inferno calls "all", has no name.
    palette.insert("", Color::new(225, 225, 225));
    for name in tree.nodes[1..].iter().map(|node| tree.name(node)) {
        let [red, green, blue] = colour(&name);
        palette.insert(&name, Color::new(red, green, blue));
    }
    let mut options = options(&picture.title, chosen.caption(), chosen.unit());
    options.palette_map = Some(&mut palette);
    let svg = draw(&tree, options, |_, node| {
        (node.uncovered_weight().period > 0).then(|| node.uncovered_weight().period.to_string())
    })?;
    let svg = with_sample_counts(&tree, &svg, chosen)?;
    Ok(out.write_all(finish(&svg, &legend(profile, chosen)).unwrap_or(svg).as_bytes())?)
}

/// Writes a differential flame graph. Widths come from `after`. Colours show the change from
/// `before`, which is scaled to the same total.
pub fn write_differential(
    out: &mut impl Write,
    [before, after]: [&Profile; 2],
    chosen: [&ChosenEvent; 2],
    title: &str,
) -> Result<()> {
    let lines = FoldedLines::new(after, true);
    let tree = tree(&lines)?;
    let scale = whole_period(after)? as f64 / whole_period(before)? as f64;
    let earlier = own_periods(&tree, before);
    let subtitle = format!("before: {} | after: {}", chosen[0].caption(), chosen[1].caption());
    let svg = draw(&tree, options(title, subtitle, chosen[1].unit()), |index, node| {
        // A box is coloured by the change in its own weight, so callees that are too narrow to draw
        // count as unchanged.
        let before = earlier[index] as f64 * scale + node.hidden.period as f64;
        let after = node.uncovered_weight().period;
        (after > 0 || earlier[index] > 0).then(|| format!("{before:.0} {after}"))
    })?;
    let legend = [([255, 120, 120], "grew"), ([120, 120, 255], "shrank; widths are those after")];
    Ok(out.write_all(finish(&svg, &legend).unwrap_or(svg).as_bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::profile_of;

    fn drawn(tree: &Tree) -> String {
        let weight = |_, node: &Node| {
            (node.uncovered_weight().period > 0)
                .then(|| (3 * node.uncovered_weight().period).to_string())
        };
        let svg = draw(tree, options("", String::new(), "events"), weight).unwrap();
        finish(
            &with_sample_counts(tree, &svg, &ChosenEvent::plain()).unwrap(),
            &[(BACKGROUND, "pale")],
        )
        .unwrap()
    }

    #[test]
    fn a_function_is_one_box_beside_a_name_that_extends_its_own() {
        let profile = profile_of(&["f", "f2", "g"], &[vec![0], vec![1], vec![0, 2]]);
        let svg = drawn(&tree(&FoldedLines::new(&profile, true)).unwrap());
        assert!(svg.contains("<title>f (6 events, 2 samples, 66.67%)"), "{svg}");
        assert!(svg.contains(">all</text>") && svg.contains(">pale</text>"), "{svg}");
    }

    #[test]
    fn reversed_stacks_merge_by_their_leaves() {
        let profile = profile_of(&["f", "g", "leaf"], &[vec![0, 2], vec![1, 2]]);
        let mut lines = FoldedLines::new(&profile, true);
        lines.is_reversed = true;
        let tree = tree(&lines).unwrap();
        let mut paths =
            Vec::from_iter(tree.ends.iter().map(|&(node, _)| path(&tree, node as usize)));
        paths.sort();
        assert_eq!((tree.nodes.len(), paths), (6, vec!["leaf;f;app".into(), "leaf;g;app".into()]));
    }

    #[test]
    fn narrow_boxes_are_not_built_and_their_weight_stays_with_their_caller() {
        let mut stacks = vec![vec![0, 1]; 19_997];
        stacks.extend([vec![0, 2, 1], vec![0, 2, 2], vec![0, 3, 1, 1]]);
        let profile = profile_of(&["root", "wide", "thin", "unseen"], &stacks);
        let lines = FoldedLines::new(&profile, true);
        let tree = tree(&lines).unwrap();
        let svg = drawn(&tree);
        assert_eq!(tree.nodes.len(), 5);
        assert!(
            svg.contains("<title>root (60,000 events, 20,000 samples")
                && svg.contains("<title>thin (6 events")
        );
        assert!(!svg.contains("unseen"));
    }
}
