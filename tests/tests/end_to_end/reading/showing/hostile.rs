//! A name that could break a format, a terminal or a browser is shown as one harmless frame.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::super::builder::{PID, Recording, Sample};
use super::super::elf::{X86_64, map_program};
use super::super::has_tools;
use super::{counts, folded, pprof_top, read, samples, summed, threads};

/// Each name, and how it is shown.
pub const NAMES: [(&[u8], &str); 7] = [
    (b"one;two", "one;two"),
    (b"<script>top.ran=1</script>", "<script>top.ran=1</script>"),
    (b"]]></title><g onload=\"top.ran=1\">", "]]></title><g onload=\"top.ran=1\">"),
    (b"x\" onmouseover='top.ran=1' &lt", "x\" onmouseover='top.ran=1' &lt"),
    (b"line\nbreak", r"line\x0abreak"),
    (b"\x1b[2Jclear", r"\x1b[2Jclear"),
    (b"bad\xff\xfebytes", r"bad\xff\xfebytes"),
];

const COMM: (&[u8], &str) = (b"a;<b>&\n\x1b", r"a;<b>&\x0a\x1b");

/// Writes a recording with one sample for each of [`NAMES`], in a function that `main` calls.
pub fn save_recording(sandbox: &Sandbox) {
    let mut recording = Recording::default();
    recording.comm(0, PID, COMM.0);
    let names = [&b"main"[..]].into_iter().chain(NAMES.map(|(name, _)| name));
    let functions: Vec<_> = names.map(|name| (name, &[0x90; 16][..])).collect();
    let addresses = map_program(sandbox, &mut recording, X86_64, &functions);
    for (time, address) in (1..).zip(&addresses[1..]) {
        recording.sample(Sample::at(time, &[address + 4, addresses[0] + 4]));
    }
    recording.save(sandbox);
}

#[test]
fn in_folded_stacks() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let stack = |name: &str| [COMM.1, "main", name].map(|frame| frame.replace(';', ":")).join(";");
    assert_eq!(folded(&sandbox, ""), summed(NAMES.map(|(_, shown)| (stack(shown), 1))));
}

#[test]
fn in_the_firefox_export() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    sandbox.run("recorder export -o profile.json").succeeds();
    let thread = &threads(&sandbox, "profile.json")[0];
    assert_eq!(thread["name"], COMM.1);
    assert_eq!(samples(thread), NAMES.map(|(_, shown)| (vec!["main", shown], 1)));
}

#[test]
fn in_pprof() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, &["go"]) {
        save_recording(&sandbox);
        sandbox.run("recorder export -o profile.pb.gz").succeeds();
        assert_eq!(
            pprof_top(&sandbox, "profile.pb.gz"),
            counts(NAMES.map(|(_, shown)| (shown, 1)))
        );
    }
}

#[test]
fn in_a_diff() {
    let sandbox = sandbox!();
    save_recording(&sandbox);
    let table = sandbox.run("recorder diff perf.data perf.data -o change.svg").succeeds().stdout;
    for (_, shown) in NAMES {
        assert_eq!(table.lines().filter(|row| row.ends_with(shown)).count(), 1, "{table}");
    }
    let picture = read(&sandbox, "change.svg");
    assert!(picture.contains("&lt;script&gt;top.ran") && !picture.contains("<script>top.ran"));
}
