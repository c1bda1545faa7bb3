//! `recorder annotate`

use recorder_tests::sandbox;
use serde_json::Value;

use super::builder::*;
use super::elf::{AARCH64, X86_64, map_program};
use super::{MAX_PEAK_KIB, has_tools, json, lines, peak_kib, shell};

/// The offset and the samples of each instruction that has any.
fn hits(annotation: &Value) -> Vec<(u64, u64)> {
    let instructions = annotation["instructions"].as_array().unwrap().iter();
    let pairs = instructions.map(|it| (it["offset"].as_u64().unwrap(), it["samples"].as_u64()));
    pairs.map(|(offset, samples)| (offset, samples.unwrap())).filter(|hit| hit.1 > 0).collect()
}

#[test]
fn a_loop_4_mib_into_a_function_costs_little() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["time"]) {
        return;
    }
    sandbox.record("-e page-faults -c 1 -d --filter 'addr > 0x700000000000' -- huge_function 3000");
    assert_eq!(hits(&json(&sandbox, "annotate huge")), [(4 << 20, 3000)]);
    let text = shell(&sandbox, "command time -f %M -o peak recorder annotate -s huge").stdout;
    assert!(text.contains("100.00") && text.lines().count() < 200, "{text}");
    assert!(peak_kib(&sandbox) < MAX_PEAK_KIB, "{} KiB", peak_kib(&sandbox));
}

#[test]
fn aarch64_is_disassembled() {
    let sandbox = sandbox!();
    let code = [0x9100_0400_u32, 0xf940_0020, 0xd65f_03c0].map(u32::to_le_bytes).concat();
    let mut recording = Recording { features: vec![(ARCH, "aarch64")], ..Recording::default() };
    let start = map_program(&sandbox, &mut recording, AARCH64, &[(b"load", &code)])[0];
    recording.sample(Sample { period: 9, ..Sample::at(1, &[start + 4]) });
    recording.save(&sandbox);
    let annotation = json(&sandbox, "annotate load");
    assert_eq!((annotation["symbol"].as_str(), hits(&annotation)), (Some("load"), vec![(4, 1)]));
    let instructions = annotation["instructions"].as_array().unwrap();
    assert_eq!(instructions[1]["period"], 9);
    let text = |index: usize| instructions[index]["text"].as_str().unwrap().replace(' ', "");
    assert_eq!([text(1), text(2)], ["ldrx0,[x1]", "ret"]);
}

#[test]
fn each_event_has_a_column_and_full_unfolds() {
    let sandbox = sandbox!();
    let events = [0, 2].map(|config| Event { config, ..Event::default() }).into();
    let mut recording = Recording { events, ..Recording::default() };
    let code = [&[0xfc][..], &[0x90; 5000], &[0xc3]].concat();
    let start = map_program(&sandbox, &mut recording, X86_64, &[(b"long", &code)])[0];
    for (event, offset, period) in [(0, 0, 3), (0, 5001, 1), (1, 5001, 8)] {
        recording.sample(Sample { event, period, ..Sample::at(1, &[start + offset]) });
    }
    recording.save(&sandbox);
    let folded = lines(&sandbox, "annotate long");
    let row = |name| folded.iter().find(|line| line.ends_with(name)).unwrap();
    assert!(row("cld").starts_with("75.00 0.00") && row("ret").starts_with("25.00 100.00"));
    let nops = |lines: &[String]| lines.iter().filter(|line| line.ends_with("nop")).count();
    assert!(nops(&folded) < 100);
    assert_eq!(nops(&lines(&sandbox, "annotate --full long")), 5000);
    sandbox.run("recorder annotate lnog").exits_with(1).says(&["lnog", "long"]);
}

#[test]
fn source_lines_come_before_their_instructions() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -- inlined");
    let printed = lines(&sandbox, "annotate main");
    let source = printed.iter().position(|line| line.contains("*page = 1;"));
    let hot = printed.iter().position(|line| line.starts_with("100.00"));
    assert!(source.is_some() && source < hot, "{printed:#?}");
}
