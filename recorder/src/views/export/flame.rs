//! A profile's flame graph, as SVG.

use std::io::Write;

use anyhow::Result;

use super::folded::FoldedLines;
use super::svg::{self, Look, Picture, grouped};
use super::tree::{Figures, ROOT, colour, legend, whole_period};
use super::{ChosenEvent, FlameGraphOptions};
use crate::profile::collect::Profile;
use crate::text::{byte_size, seconds};

/// A period with its unit.
pub fn amount(period: u64, chosen: &ChosenEvent) -> String {
    match chosen.unit() {
        "ns" if chosen.has_waits => seconds(period),
        "bytes" => byte_size(period),
        unit => format!("{} {unit}", grouped(period)),
    }
}

pub fn write_svg(
    out: &mut impl Write,
    profile: &Profile,
    chosen: &ChosenEvent,
    options: &FlameGraphOptions,
) -> Result<()> {
    let mut lines = FoldedLines::for_pictures(profile);
    lines.is_reversed = options.is_reversed;
    let tree = svg::grow(&lines, whole_period([profile])?);
    let whole = tree.nodes[ROOT].total.weight.period as f64;
    let look = |node: usize| {
        let Figures { weight, waiting } = tree.nodes[node].total;
        let noun = if weight.samples == 1 { "sample" } else { "samples" };
        let share = 100.0 * weight.period as f64 / whole;
        let mut figures = format!(
            "{}, {} {noun}, {share:.2}%",
            amount(weight.period, chosen),
            grouped(weight.samples)
        );
        let is_mixed = chosen.is_wall() && waiting > 0;
        if is_mixed {
            figures += &format!("; {} waiting", seconds(waiting));
        }
        let is_waiting = is_mixed && waiting > weight.period - waiting;
        Look { figures, fill: colour(lines.names.get(tree.nodes[node].name), is_waiting) }
    };
    let picture = Picture {
        title: &options.title,
        subtitle: vec![chosen.caption()],
        legend: legend(&tree, &lines, chosen),
        tree: &tree,
        names: lines.names.values(),
    };
    Ok(picture.write(out, look)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::profile_of;

    /// The name and the number of samples in each tooltip, in the order of drawing.
    fn drawn(profile: &Profile, is_reversed: bool) -> String {
        let options = FlameGraphOptions { title: String::new(), is_reversed };
        let mut svg = Vec::new();
        write_svg(&mut svg, profile, &ChosenEvent::plain(), &options).unwrap();
        let svg = String::from_utf8(svg).unwrap();
        let tips = svg.split("<title>").skip(1).map(|tip| {
            let words = Vec::from_iter(tip.splitn(5, ' '));
            format!("{} {}", words[0], words[3])
        });
        Vec::from_iter(tips).join(", ")
    }

    #[test]
    fn a_function_is_one_box_beside_a_name_that_extends_its_own() {
        let profile = profile_of(&["f", "f2", "g"], &[vec![0], vec![1], vec![0, 2]]);
        assert_eq!(drawn(&profile, false), "all 3, app 3, f 2, g 1, f2 1");
    }

    #[test]
    fn reversed_stacks_merge_by_their_leaves() {
        let profile = profile_of(&["f", "g", "leaf"], &[vec![0, 2], vec![1, 2]]);
        assert_eq!(drawn(&profile, true), "all 2, leaf 2, f 1, app 1, g 1, app 1");
    }

    #[test]
    fn narrow_boxes_are_not_built_and_their_weight_stays_with_their_caller() {
        let mut stacks = vec![vec![0, 1]; 19_997];
        stacks.extend([vec![0, 2, 1], vec![0, 2, 2], vec![0, 3, 1, 1]]);
        let profile = profile_of(&["root", "wide", "thin", "unseen"], &stacks);
        assert_eq!(
            drawn(&profile, false),
            "all 20,000, app 20,000, root 20,000, thin 2, wide 19,997"
        );
    }
}
