//! Flame graphs as SVG. inferno draws them, and what it cannot is put in afterwards.

use std::io::Write;

use anyhow::{Context, Result};
use foldhash::HashMap;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, TextTruncateDirection};

use super::folded::{Lines, OF_RUNTIME};
use super::tree::{Node, ROOT, Rgb, Tree, colour, legend, whole_period};
use super::{Chosen, Picture};
use crate::profile::collect::Profile;
use crate::text::seconds;

/// The narrowest box is this part of the whole, about a tenth of a pixel.
const FINEST_PART: u64 = 10_000;
const BACKGROUND: Rgb = [250, 250, 250];
/// In pixels.
const LEGEND_HEIGHT: usize = 22;
const LETTER_WIDTH: usize = 8;
/// So many fit into a narrow window at the usual size.
const SUBTITLE_LETTERS: usize = 160;

fn tree<'a>(lines: &'a Lines<'a>) -> Result<Tree<'a>> {
    let least = whole_period(lines.profile)?.div_ceil(FINEST_PART);
    Tree::grow(lines, |weight| weight.period >= least, usize::MAX)
        .context("there are too many boxes")
}

/// For each box, the period of another profile's stacks that end in it.
fn own_periods(tree: &Tree, other: &Profile) -> Vec<u64> {
    let (lines, mut periods) = (Lines::new(other, true), vec![0; tree.nodes.len()]);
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

fn path(tree: &Tree, mut node: usize) -> String {
    let mut names = Vec::new();
    while node != ROOT {
        names.push(tree.name(&tree.nodes[node]));
        node = tree.nodes[node].parent;
    }
    names.reverse();
    if names.is_empty() { "[too narrow to draw]".into() } else { names.join(";") }
}

/// `weights` gives the figures of a box, unless all of it lies in the boxes above.
fn draw(
    tree: &Tree,
    mut options: flamegraph::Options,
    weights: impl Fn(usize, &Node) -> Option<String>,
) -> Result<String> {
    let weighted = |(index, node)| weights(index, node).map(|weights| (path(tree, index), weights));
    let mut stacks: Vec<_> = tree.nodes.iter().enumerate().filter_map(weighted).collect();
    // inferno would sort them as text, which puts `f2` between `f` and `f;g` and so cuts `f` in
    // two. As a chart it keeps their order, and draws from the last.
    stacks.sort_unstable_by(|(a, _), (b, _)| b.split(';').cmp(a.split(';')));
    (options.flame_chart, options.min_width) = (true, 0.0);
    let lines: Vec<_> =
        stacks.into_iter().map(|(path, weights)| format!("{path} {weights}")).collect();
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(String::from_utf8(svg)?.replace(OF_RUNTIME, ""))
}

fn options<'a>(title: &str, subtitle: String, unit: &str) -> flamegraph::Options<'a> {
    let (mut options, [red, green, blue]) = (flamegraph::Options::default(), BACKGROUND);
    (options.title, options.subtitle, options.count_name) =
        (title.into(), Some(subtitle), unit.into());
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(red, green, blue)));
    options.text_truncate_direction = TextTruncateDirection::Right;
    options
}

/// Of a text that ends with a tooltip such as `f (1,500 ns, 2.00%)</title>`: what comes before the
/// bracket, the amount and the share.
fn tooltip(text: &str) -> Option<(&str, &str, &str)> {
    let (front, figures) = text.strip_suffix(")</title>")?.rsplit_once('(')?;
    figures.rsplit_once(", ").map(|(amount, share)| (front, amount, share))
}

/// The same boxes, weighted by samples, have their tooltips in the same order.
fn with_sample_counts(tree: &Tree, svg: &str, is_in_seconds: bool) -> Result<String> {
    let samples = |node: &Node| node.bare().samples.clamp(1, 1 << 40).to_string();
    let counted = draw(tree, options("", String::new(), "samples"), |_, node| {
        (node.bare().period > 0).then(|| samples(node))
    })?;
    let mut out = String::with_capacity(svg.len());
    for (part, counted) in svg.split_inclusive("</title>").zip(counted.split_inclusive("</title>"))
    {
        let Some(((front, amount, share), (_, samples, _))) = tooltip(part).zip(tooltip(counted))
        else {
            out += part;
            continue;
        };
        let ns = amount.strip_suffix(" ns").and_then(|ns| ns.replace(',', "").parse().ok());
        let amount = ns.filter(|_| is_in_seconds).map_or(amount.into(), seconds);
        let samples = if samples == "1 samples" { "1 sample" } else { samples };
        out += &format!("{front}({amount}, {samples}, {share})</title>");
    }
    Ok(out)
}

/// Gives the root its label, makes the subtitle fit, and adds a strip with the legend at the bottom.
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
        x += 32 + LETTER_WIDTH * meaning.len();
    }
    let (body, taller) = (svg.trim_end().strip_suffix("</svg>")?, height + LEGEND_HEIGHT);
    let mut body = body
        .replacen(&format!(" height=\"{height}\""), &format!(" height=\"{taller}\""), 1)
        .replacen(&format!(" {height}\" xmlns"), &format!(" {taller}\" xmlns"), 1);
    let subtitle =
        body.split_once("id=\"subtitle\"")?.1.split_once("</text>")?.0.split_once('>')?.1;
    let pixels = (12 * SUBTITLE_LETTERS / subtitle.chars().count().max(SUBTITLE_LETTERS)).max(7);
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
    chosen: &Chosen,
    picture: &Picture,
) -> Result<()> {
    let (mut lines, mut palette) = (Lines::new(profile, true), PaletteMap::default());
    lines.is_reversed = picture.is_reversed;
    let tree = tree(&lines)?;
    // The root, which inferno calls "all", has no name.
    palette.insert("", Color::new(225, 225, 225));
    for name in tree.nodes[1..].iter().map(|node| tree.name(node)) {
        let [red, green, blue] = colour(&name);
        palette.insert(&name, Color::new(red, green, blue));
    }
    let mut options = options(&picture.title, chosen.caption(), chosen.unit());
    options.palette_map = Some(&mut palette);
    let svg = draw(&tree, options, |_, node| {
        (node.bare().period > 0).then(|| node.bare().period.to_string())
    })?;
    let svg = with_sample_counts(&tree, &svg, chosen.has_waits)?;
    Ok(out.write_all(finish(&svg, &legend(profile, chosen)).unwrap_or(svg).as_bytes())?)
}

/// Widths are those of `after`, and colours show the change from `before`, scaled to the same total.
pub fn write_differential(
    out: &mut impl Write,
    [before, after]: [&Profile; 2],
    chosen: [&Chosen; 2],
    title: &str,
) -> Result<()> {
    let lines = Lines::new(after, true);
    let (tree, scale) = (tree(&lines)?, whole_period(after)? as f64 / whole_period(before)? as f64);
    let earlier = own_periods(&tree, before);
    let subtitle = format!("before: {} | after: {}", chosen[0].caption(), chosen[1].caption());
    let svg = draw(&tree, options(title, subtitle, chosen[1].unit()), |index, node| {
        // A box is coloured by its own change, so what it hides counts as unchanged.
        let (before, after) =
            (earlier[index] as f64 * scale + node.hidden.period as f64, node.bare().period);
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
        let weight =
            |_, node: &Node| (node.bare().period > 0).then(|| (3 * node.bare().period).to_string());
        let svg = draw(tree, options("", String::new(), "events"), weight).unwrap();
        finish(&with_sample_counts(tree, &svg, false).unwrap(), &[(BACKGROUND, "pale")]).unwrap()
    }

    #[test]
    fn a_function_is_one_box_beside_a_name_that_extends_its_own() {
        let profile = profile_of(&["f", "f2", "g"], &[vec![0], vec![1], vec![0, 2]]);
        let svg = drawn(&tree(&Lines::new(&profile, true)).unwrap());
        assert!(svg.contains("<title>f (6 events, 2 samples, 66.67%)"), "{svg}");
        assert!(svg.contains(">all</text>") && svg.contains(">pale</text>"), "{svg}");
    }

    #[test]
    fn reversed_stacks_merge_by_their_leaves() {
        let profile = profile_of(&["f", "g", "leaf"], &[vec![0, 2], vec![1, 2]]);
        let mut lines = Lines::new(&profile, true);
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
        let lines = Lines::new(&profile, true);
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
