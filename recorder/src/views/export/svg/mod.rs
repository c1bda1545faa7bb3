//! Draws a tree of boxes as SVG. The root is at the top, so that the file opens on the graph however
//! deep some stacks are. It is complete without its script, which adds the search and the zoom.

use std::io::{self, Write};

use super::SEARCH_SCRIPT;
use super::folded::{Kind, Name};
use super::tree::{ROOT, Rgb, Stacks, Tree};
use crate::text::{Markup, shortened};

const STYLE: &str = include_str!("style.css");
const CONTROLS: &str = include_str!("controls.html");
const SCRIPT: &str = include_str!("zoom.js");

/// The narrowest box has the total period divided by this, which is about a tenth of a pixel.
const NARROWEST_BOX_DIVISOR: u64 = 10_000;
/// In pixels. Labels are cut for a graph of this width, until the script knows the true one.
const ASSUMED_WIDTH: f64 = 1100.0;
const LETTER_WIDTH: f64 = 7.3;
const LINE_HEIGHT: usize = 17;
const CONTROLS_HEIGHT: usize = 60;
/// How many characters fit in a line of the subtitle, at the style's least width.
const LINE_CHARS: usize = 135;
const MAX_SUBTITLE_CHARS: usize = 8 * LINE_CHARS;
const MAX_TOOLTIP_CHARS: usize = 300;

pub struct Picture<'a> {
    pub title: &'a str,
    /// Each paragraph.
    pub subtitle: Vec<String>,
    pub legend: Vec<(Rgb, &'static str)>,
    pub tree: &'a Tree,
    pub names: &'a [Name],
}

/// How one box is drawn.
pub struct Look {
    /// What its tooltip has in parentheses after the name. It must have none itself.
    pub figures: String,
    pub fill: Rgb,
}

/// The tree of the boxes that are wide enough to draw. `whole` is the period of all stacks.
pub fn grow(stacks: &impl Stacks, whole: u64) -> Tree {
    let least = whole.div_ceil(NARROWEST_BOX_DIVISOR);
    Tree::grow(stacks, |weight| weight.period >= least, usize::MAX).expect("there is no limit")
}

/// A number with commas between its thousands.
pub fn grouped(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

fn fill([red, green, blue]: Rgb) -> String {
    format!(r#"fill="rgb({red},{green},{blue})""#)
}

/// Breaks a paragraph into lines, after a semicolon where that is possible.
fn lines_of(paragraph: &str) -> Vec<String> {
    let paragraph = shortened(paragraph, MAX_SUBTITLE_CHARS);
    let length = |text: &str| text.chars().count();
    let pieces = paragraph.split_inclusive("; ").flat_map(|part| {
        if length(part) > LINE_CHARS {
            Vec::from_iter(part.split_inclusive(' '))
        } else {
            vec![part]
        }
    });
    let mut lines = Vec::<String>::new();
    for piece in pieces {
        match lines.last_mut() {
            Some(line) if length(line) + length(piece) <= LINE_CHARS => *line += piece,
            _ => lines.push(piece.into()),
        }
    }
    lines
}

/// Where a box is: its row, and the period to its left.
struct Placed {
    node: usize,
    depth: usize,
    start: u64,
}

impl Picture<'_> {
    /// Each box is followed by its callees, in the order of their names.
    fn lay_out(&self) -> Vec<Placed> {
        let nodes = &self.tree.nodes;
        let mut sorted = Vec::from_iter(1..nodes.len());
        sorted.sort_unstable_by_key(|&it| (nodes[it].parent, &self.names[nodes[it].name as usize]));
        let mut placed = Vec::with_capacity(nodes.len());
        let mut pending = vec![Placed { node: ROOT, depth: 0, start: 0 }];
        while let Some(above) = pending.pop() {
            let from = sorted.partition_point(|&it| nodes[it].parent < above.node);
            let (first, mut start) = (pending.len(), above.start);
            for &node in sorted[from..].iter().take_while(|&&it| nodes[it].parent == above.node) {
                pending.push(Placed { node, depth: above.depth + 1, start });
                start += nodes[node].total.weight.period;
            }
            pending[first..].reverse();
            placed.push(above);
        }
        placed
    }

    pub fn write(&self, out: &mut impl Write, look: impl Fn(usize) -> Look) -> io::Result<()> {
        let placed = self.lay_out();
        let subtitle = Vec::from_iter(self.subtitle.iter().flat_map(|it| lines_of(it)));
        let legend_y = 36 + LINE_HEIGHT * subtitle.len();
        let controls_y = legend_y + LINE_HEIGHT + 4;
        let graph_y = controls_y + CONTROLS_HEIGHT;
        let rows = placed.iter().map(|it| it.depth + 1).max().unwrap_or(0);
        let height = graph_y + LINE_HEIGHT * (rows + 1);
        write!(
            out,
            r#"<?xml version="1.0" encoding="UTF-8"?>
<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="{height}">
<style>{STYLE}</style>
<rect id="background" width="100%" height="100%"/>
<svg x="1%" width="98%">
<text id="title" y="24">{}</text>
<text id="subtitle" y="26">"#,
            Markup(self.title)
        )?;
        for line in &subtitle {
            write!(out, r#"<tspan x="0" dy="{LINE_HEIGHT}">{}</tspan>"#, Markup(line))?;
        }
        write!(out, "</text>\n<g id=\"legend\">")?;
        let mut x = 0;
        for &(colour, meaning) in &self.legend {
            write!(
                out,
                r#"<rect x="{x}" y="{legend_y}" width="12" height="12" {}/>"#,
                fill(colour)
            )?;
            write!(out, r#"<text x="{}" y="{}">{meaning}</text>"#, x + 16, legend_y + 10)?;
            x += 36 + 13 * meaning.len() / 2;
        }
        writeln!(
            out,
            r#"</g>
<foreignObject y="{controls_y}" width="100%" height="{CONTROLS_HEIGHT}">{CONTROLS}</foreignObject>
<svg id="frames" y="{graph_y}">"#
        )?;
        for placed in &placed {
            self.write_box(out, placed, look(placed.node))?;
        }
        writeln!(
            out,
            "</svg>\n</svg>\n<script><![CDATA[\n{SEARCH_SCRIPT}{SCRIPT}]]></script>\n</svg>"
        )
    }

    fn write_box(&self, out: &mut impl Write, placed: &Placed, look: Look) -> io::Result<()> {
        let nodes = &self.tree.nodes;
        let node = &nodes[placed.node];
        let percent = |period: u64| 100.0 * period as f64 / nodes[ROOT].total.weight.period as f64;
        let (name, colour) = match placed.node {
            ROOT => (&Name { text: "all".into(), kind: Kind::Owner }, [225; 3]),
            _ => (&self.names[node.name as usize], look.fill),
        };
        let in_tooltip = shortened(&name.text, MAX_TOOLTIP_CHARS);
        write!(out, "<g")?;
        if in_tooltip != name.text {
            write!(out, r#" data-name="{}""#, Markup(&name.text))?;
        }
        if node.hidden > 0 {
            write!(out, r#" data-hidden="{:.6}""#, percent(node.hidden))?;
        }
        if name.kind == Kind::Waker {
            write!(out, r#" class="waker""#)?;
        }
        let (x, width) = (percent(placed.start), percent(node.total.weight.period));
        let y = LINE_HEIGHT * placed.depth;
        write!(
            out,
            r#"><title>{} ({})</title><rect x="{x:.6}%" y="{y}" width="{width:.6}%" height="{}" {}/>"#,
            Markup(&in_tooltip),
            look.figures,
            LINE_HEIGHT - 1,
            fill(colour)
        )?;
        let letters = ((width / 100.0 * ASSUMED_WIDTH - 6.0) / LETTER_WIDTH) as usize;
        if letters >= 3 {
            let label = shortened(&name.text, letters);
            write!(out, r#"<text x="{x:.3}%" y="{}" dx="3">{}</text>"#, y + 12, Markup(&label))?;
        }
        writeln!(out, "</g>")
    }
}
