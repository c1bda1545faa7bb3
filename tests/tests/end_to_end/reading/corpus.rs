//! Recordings from other hosts, tools and years, in the directory that `RECORDER_CORPUS` names.

use std::path::PathBuf;
use std::{env, fs};

use recorder_tests::{host, sandbox};

use super::{FLAT, WIDE, counts_per_event, json};

struct Entry {
    path: String,
    samples: u64,
    perf_reads_it: bool,
}

fn manifest() -> Vec<Entry> {
    let Some(folder) = env::var_os("RECORDER_CORPUS").map(PathBuf::from) else {
        host::skip("needs the public recordings: set RECORDER_CORPUS to their folder");
        return Vec::new();
    };
    let entry = |line: &str| {
        let columns: Vec<_> = line.split('\t').collect();
        Entry {
            path: folder.join(columns[0]).display().to_string(),
            samples: columns[1].parse().unwrap(),
            perf_reads_it: columns[2] == "yes",
        }
    };
    let manifest = fs::read_to_string(folder.join("MANIFEST.tsv")).unwrap();
    let entries: Vec<_> = manifest.lines().skip(1).map(entry).collect();
    assert!(entries.len() >= 45, "the manifest lists only {} files", entries.len());
    entries
}

#[test]
fn every_file_has_the_samples_of_the_manifest() {
    let sandbox = sandbox!();
    for Entry { path, samples, .. } in manifest() {
        let stats = json(&sandbox, &format!("report -f --stats -i {path}"));
        assert_eq!(stats["records"]["SAMPLE"].as_u64().unwrap_or(0), samples, "{path}");
        let kept = stats["events"].as_array().unwrap().iter().map(|event| &event["kept"]);
        let kept: u64 = kept.map(|kept| kept.as_u64().unwrap()).sum();
        let script = sandbox.run(&format!("recorder script -f -F tid -i {path}")).succeeds();
        assert_eq!(super::squeezed(&script.stdout).len() as u64, kept, "{path}");
    }
}

#[test]
fn counts_per_event_command_and_dso_equal_perfs() {
    let sandbox = sandbox!();
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    for entry in manifest().into_iter().filter(|entry| entry.perf_reads_it && entry.samples > 0) {
        let report = format!("report -f {FLAT} --sort comm,dso -i {}", entry.path);
        let ours = sandbox.run(&format!("recorder {report}")).succeeds();
        // perf would otherwise count branches, make samples from AUX data, and merge groups. It
        // can crash on the last two flags, so only the files that need them get them.
        let aux = if ours.stderr.contains("AUX trace") { "--itrace=e" } else { "" };
        let perf = format!("perf-6.12 {report} {WIDE} --no-branch-stack {aux}");
        let mut theirs = sandbox.run(&perf).succeeds();
        if theirs.stdout.contains(" of events '") {
            theirs = sandbox.run(&format!("{perf} --no-group")).succeeds();
        }
        let expected = counts_per_event(&theirs.stdout);
        assert!(!expected.is_empty(), "{}: {}", entry.path, theirs.stderr);
        assert_eq!(counts_per_event(&ours.stdout), expected, "{}", entry.path);
    }
}
