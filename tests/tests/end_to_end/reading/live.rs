//! recorder and perf read the same recording of real programs, with user and kernel frames.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{Counts, FLAT, WIDE, counts_per_event, has_tools, shell};

const LEAST_AGREEMENT: f64 = 0.995;

/// Returns the overlap of two sets of counts, as a fraction of the larger total.
fn agreement(ours: &Counts, theirs: &Counts) -> f64 {
    let common = ours.iter().map(|(key, &count)| count.min(theirs.get(key).copied().unwrap_or(0)));
    let total = ours.values().sum::<u64>().max(theirs.values().sum());
    assert!(total > 100, "too few to compare: {theirs:?}");
    common.sum::<u64>() as f64 / total as f64
}

fn line_counts(text: &str) -> Counts {
    let mut counts = Counts::new();
    for line in text.lines().filter(|line| !line.is_empty()) {
        *counts.entry(line.to_owned()).or_default() += 1;
    }
    counts
}

/// Removes the frames of each sample that has none in `of_perf`. perf discards a call chain with a
/// word that looks like a context marker, as code without frame pointers can leave.
fn without_discarded_stacks(script: &str, of_perf: &str) -> String {
    let discarded = Vec::from_iter(of_perf.split("\n\n").filter(|sample| !sample.contains('\n')));
    let samples = script.split("\n\n").map(|sample| {
        sample.lines().next().filter(|header| discarded.contains(header)).unwrap_or(sample)
    });
    Vec::from_iter(samples).join("\n\n")
}

/// Demangles the Rust names that perf leaves mangled or half demangled.
fn with_rust_names(text: &str) -> String {
    let word = |word: &str| {
        let name = word.trim_end_matches([' ', '+', '\n']);
        let mangled = match name.rsplit_once("::h") {
            Some((_, hash)) if hash.len() == 16 => {
                let parts = name.split("::").map(|part| format!("{}{part}", part.len()));
                format!("_ZN{}E", parts.collect::<String>())
            }
            _ => name.to_owned(),
        };
        match rustc_demangle::try_demangle(&mangled) {
            Ok(plain) if mangled.starts_with("_R") || mangled.contains("17h") => {
                format!("{plain:#}{}", &word[name.len()..])
            }
            _ => word.to_owned(),
        }
    };
    text.split_inclusive([' ', '+', '\n']).map(word).collect()
}

/// Adds up each binary's rows without a symbol. perf has one for each address, and recorder for each function.
fn with_nameless_merged(rows: Counts) -> Counts {
    let mut merged = Counts::new();
    for (row, samples) in rows {
        let (front, name) = row.split_once("] ").unwrap_or((&row, ""));
        let is_nameless = name.starts_with("0x") || name.starts_with('[') && name.contains("+0x");
        *merged.entry(if is_nameless { front.into() } else { row.clone() }).or_default() += samples;
    }
    merged
}

fn assert_agreement(sandbox: &Sandbox, workload: &str) {
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    shell(sandbox, &format!("recorder record -e cpu-clock -F 10000 -g -- {workload} > /dev/null"));
    let by_symbol = |text: &str| with_nameless_merged(counts_per_event(text).remove(0));
    let views = [
        ("script --no-inline".to_owned(), "", line_counts as fn(&str) -> Counts),
        (format!("report {FLAT} --sort dso,sym"), WIDE, by_symbol),
    ];
    for (command, perf_flags, count) in views {
        let ours = sandbox.run(&format!("recorder {command}")).succeeds().stdout;
        let printed = sandbox.run(&format!("perf-6.12 {command} {perf_flags}")).succeeds().stdout;
        let ours = count(&without_discarded_stacks(&ours, &printed));
        let theirs = count(&with_rust_names(&printed));
        assert!(theirs.keys().any(|key| key.contains("[kernel.kallsyms]")), "no kernel frames");
        let only = |one: &Counts, other: &Counts| -> Vec<String> {
            one.keys().filter(|key| !other.contains_key(*key)).take(10).cloned().collect()
        };
        let share = agreement(&ours, &theirs);
        let program = workload.split(' ').next().unwrap();
        let (percent, literal) = (100.0 * share, 100.0 * agreement(&ours, &count(&printed)));
        let view = &command[..6];
        println!("{program}, {view}: {percent:.2}% equal, {literal:.2}% with mangled Rust names");
        assert!(
            share >= LEAST_AGREEMENT,
            "{command}: only ours {:#?}, only perf's {:#?}",
            only(&ours, &theirs),
            only(&theirs, &ours)
        );
    }
}

#[test]
fn a_c_compiler() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, &["gcc"]) {
        std::fs::write(sandbox.path("a.c"), include_str!("../../../workloads/stacks.c")).unwrap();
        assert_agreement(&sandbox, "gcc -O2 a.c");
    }
}

#[test]
fn python() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, &["python3"]) {
        let program = "import json, re; [re.sub('1+', '', json.dumps([n])) for n in range(100000)]";
        assert_agreement(&sandbox, &format!("python3 -c \"{program}\""));
    }
}

#[test]
fn a_rust_binary() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -g -- stacks 50000");
    shell(&sandbox, "mv perf.data input");
    assert_agreement(&sandbox, "recorder report -i input");
}
