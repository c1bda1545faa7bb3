//! Folded stacks, and the flame graphs that are drawn from them.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, TextTruncateDirection};

use super::Chosen;
use crate::format::record::Mode;
use crate::profile::collect::Profile;
use crate::profile::frames::{FrameId, Function};
use crate::text::printable;

/// The root of a stack that stops short of its entry point.
const CUT: &str = "[stack cut short]";
/// inferno hides these suffixes.
const KERNEL: &str = "_[k]";
const INLINED: &str = "_[i]";

/// Each distinct stack, as `comm;root;...;leaf`, with its summed period.
pub type Folded = BTreeMap<String, u64>;

/// A name that is one frame to every reader of folded lines, which take `;` for a separator, a
/// leading `#` for a comment and a trailing number for a weight.
fn as_frame(name: &[u8]) -> String {
    let mut frame = printable(name).trim().replace(';', ":");
    if let Some((at, space)) = frame.char_indices().rfind(|(_, c)| c.is_whitespace())
        && frame[at..].trim().chars().all(|c| c.is_ascii_digit() || c == '.')
    {
        frame.replace_range(at..at + space.len_utf8(), "_");
    }
    match frame.strip_prefix('#') {
        Some(rest) => format!("\\x23{rest}"),
        None if frame.is_empty() => "[unknown]".into(),
        None => frame,
    }
}

/// With `marked`, kernel and inlined frames and cut stacks are told apart.
pub fn fold(profile: &Profile, marked: bool) -> Folded {
    let name_of = |id: FrameId| {
        let frame = profile.frames.get(id);
        let mark = match (frame.function, frame.mode) {
            (Function::Inlined { .. }, _) if marked => INLINED,
            (_, Mode::Kernel) if marked => KERNEL,
            _ => "",
        };
        as_frame(&profile.frames.label(&profile.machine.symbols, frame)) + mark
    };
    let (mut names, mut folded) = (HashMap::default(), Folded::new());
    for bucket in profile.buckets() {
        let mut line = as_frame(profile.machine.comm(bucket.context.comm));
        if bucket.is_cut && marked {
            line.extend([";", CUT]);
        }
        for &id in bucket.frames().iter().rev() {
            line.extend([";", names.entry(id).or_insert_with(|| name_of(id))]);
        }
        let weight = folded.entry(line).or_default();
        *weight = weight.saturating_add(bucket.weight.period);
    }
    folded
}

pub fn write_folded(out: &mut impl Write, folded: &Folded) -> Result<()> {
    Ok(folded.iter().try_for_each(|(stack, weight)| writeln!(out, "{stack} {weight}"))?)
}

/// A shade of the colour of the frame's kind. It is the same for a name in every graph.
fn colour(frame: &str) -> Color {
    let shade = foldhash::quality::FixedState::with_seed(0).hash_one(frame) as u8 % 64;
    match frame {
        CUT => Color::new(190, 190, 190),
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

/// Takes each stack with its weights. inferno would sort them as text, which puts `f2` between `f`
/// and `f;g` and so cuts `f` in two. As a chart it keeps their order, and draws from the last.
fn draw<'a>(
    out: &mut impl Write,
    mut options: flamegraph::Options,
    stacks: impl Iterator<Item = (&'a String, String)>,
) -> Result<()> {
    let mut stacks: Vec<_> = stacks.collect();
    stacks.sort_by(|(a, _), (b, _)| b.split(';').cmp(a.split(';')));
    options.flame_chart = true;
    let lines: Vec<_> =
        stacks.iter().map(|(stack, weights)| format!("{stack} {weights}")).collect();
    Ok(flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)?)
}

/// inferno adds weights up in 64 bits, and wants some.
fn check_weights(folded: &Folded) -> Result<u64> {
    let total = folded.values().try_fold(0u64, |sum, &weight| sum.checked_add(weight));
    total.filter(|total| (1..1 << 62).contains(total)).ok_or_else(|| anyhow::anyhow!("the samples' periods are zero or absurd, so nothing can be drawn; see `recorder script`"))
}

pub fn write_svg(out: &mut impl Write, folded: &Folded, chosen: &Chosen) -> Result<()> {
    check_weights(folded)?;
    let mut palette = PaletteMap::default();
    // The root, which inferno calls "all", has no name.
    palette.insert("", Color::new(225, 225, 225));
    for frame in folded.keys().flat_map(|stack| stack.split(';')) {
        if palette.get(frame).is_none() {
            palette.insert(frame, colour(frame));
        }
    }
    let mut options = options(
        "Orange: user. Blue: kernel. Green: inlined. Grey: cut short.",
        chosen.caption(),
        chosen.unit(),
    );
    options.palette_map = Some(&mut palette);
    draw(out, options, folded.iter().map(|(stack, weight)| (stack, weight.to_string())))
}

/// Widths are those of `after`, and colours show the change from `before`, scaled to the same total.
pub fn write_differential(
    out: &mut impl Write,
    [before, after]: [&Folded; 2],
    chosen: [&Chosen; 2],
) -> Result<()> {
    let scale = check_weights(after)? as f64 / check_weights(before)? as f64;
    let subtitle = format!("before: {} | after: {}", chosen[0].caption(), chosen[1].caption());
    let options =
        options("Red: grew. Blue: shrank. Widths are those after.", subtitle, chosen[1].unit());
    let stacks = after.keys().chain(before.keys().filter(|stack| !after.contains_key(*stack)));
    let weight = |folded: &Folded, stack| folded.get(stack).copied().unwrap_or(0);
    draw(
        out,
        options,
        stacks.map(|stack| {
            (stack, format!("{:.0} {}", weight(before, stack) as f64 * scale, weight(after, stack)))
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_one_box_beside_a_name_that_extends_its_own() {
        let folded: Folded = ["app;f", "app;f2", "app;f;g"].map(|stack| (stack.into(), 1)).into();
        let (mut svg, stacks) = (Vec::new(), folded.keys().map(|stack| (stack, "1".into())));
        draw(&mut svg, options("", String::new(), "events"), stacks).unwrap();
        assert!(String::from_utf8(svg).unwrap().contains("<title>f (2 events"));
    }

    #[test]
    fn awkward_names_stay_one_frame() {
        let cases: [(&[u8], &str); 5] = [
            (b"a;b", "a:b"),
            (b"pool 12", "pool_12"),
            (b"# x", r"\x23 x"),
            (b" ", "[unknown]"),
            (b"a\nb\xff", r"a\x0ab\xff"),
        ];
        for (name, frame) in cases {
            assert_eq!(as_frame(name), frame);
        }
    }
}
