//! What `docs/guarantees.md` promises.

mod changes;
mod control;
mod damage;
mod deaths;
pub mod doctor;
mod flight;
mod load;
mod machine;
mod parts;
mod privilege;

use std::fs;

use recorder_tests::host::seeded;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::{BY_FUNCTION, Stats, parse_functions};

#[track_caller]
pub fn stats_of(sandbox: &Sandbox, file: &str) -> Stats {
    let line = format!("recorder report -f --stats --json -i {file}");
    Stats::parse(&sandbox.run(&line).succeeds().stdout)
}

/// The finished parts or snapshots of `perf.data`, oldest first.
pub fn dated_files(sandbox: &Sandbox) -> Vec<String> {
    let is_date = |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_digit());
    let entries = fs::read_dir(sandbox.path("")).unwrap().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
    names.retain(|name| name.strip_prefix("perf.data.").is_some_and(is_date));
    names.sort();
    names
}

/// Checks that recorder and each version of perf find exactly `samples` samples in `touch_wanted`.
#[track_caller]
fn assert_all_readers_count(sandbox: &Sandbox, file: &str, samples: u64) {
    let arguments = format!("report -f -i {file} -g none {BY_FUNCTION}");
    let mut reports = vec![sandbox.run(&format!("recorder {arguments}")).succeeds().stdout];
    reports.extend(sandbox.perfs().into_iter().map(|perf| perf_output(sandbox, perf, &arguments)));
    for report in reports {
        let expected = ("touch_wanted".to_owned(), samples);
        assert!(parse_functions(&report).contains(&expected), "not {samples} in {file}:\n{report}");
    }
}

/// Runs perf, and returns its output. It may warn only of the losses that the file declares, among
/// which perf 6.1 counts filtered samples.
#[track_caller]
pub fn perf_output(sandbox: &Sandbox, perf: &str, arguments: &str) -> String {
    // perf looks for tracefs even when it reads a file, and would mount it for the whole host.
    let outcome = sandbox.run(&format!("unshare --mount {perf} {arguments}")).succeeds();
    let tells_of_loss = |line: &str| {
        ["", "Warning:", "Check IO/CPU overload!"].contains(&line)
            || line.starts_with("Processed ") && line.contains(" and lost ")
    };
    assert!(outcome.stderr.lines().all(tells_of_loss), "{}\n{}", outcome.line, outcome.stderr);
    outcome.stdout
}

#[track_caller]
fn samples_by_perf(sandbox: &Sandbox, perf: &str, file: &str) -> usize {
    perf_output(sandbox, perf, &format!("script -f -F tid -i {file}")).lines().count()
}

#[track_caller]
fn samples_by_recorder(sandbox: &Sandbox, file: &str) -> usize {
    let line = format!("recorder script -f -F tid -i {file}");
    sandbox.run(&line).succeeds().stdout.lines().count()
}
