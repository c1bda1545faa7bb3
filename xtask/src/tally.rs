//! Counts passed, failed and skipped tests from their output. The test harness itself counts a
//! skipped test as passed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const PANIC_LINES: usize = 4;
const PANIC_LINE_CHARS: usize = 300;

#[derive(Default)]
pub struct Tally {
    /// The prefix for each line of output that is forwarded.
    label: String,
    passed: u64,
    failed: u64,
    /// The number of tests that were skipped, wholly or in part, for each reason.
    skipped: BTreeMap<String, u64>,
    /// The tests that have reported a skip since the last `test result:` line.
    skipping: BTreeSet<String>,
    /// The start of each panic's message. The summary repeats them, since logs get cut.
    panics: Vec<String>,
    /// How many more lines of the latest panic to keep.
    panic_lines_wanted: usize,
}

impl Tally {
    /// A tally that prefixes each line with `name`, for test runs whose output is interleaved.
    pub fn labelled(name: &str) -> Self {
        Self { label: format!("[{name}] "), ..Self::default() }
    }

    pub fn add(&mut self, other: Self) {
        (self.passed, self.failed) = (self.passed + other.passed, self.failed + other.failed);
        self.panics.extend(other.panics);
        other.skipped.iter().for_each(|(reason, &tests)| self.skip(reason, tests));
    }

    /// Runs a test command, forwards its output, and counts the results.
    pub fn run(&mut self, mut command: Command) -> Result<()> {
        let (output, input) = io::pipe()?;
        let program = command.get_program().display().to_string();
        let child = command.stdout(input.try_clone()?).stderr(input).spawn();
        let mut child = child.with_context(|| format!("cannot start {program}"))?;
        // The command holds the pipe's write end open, which would keep the loop from ending.
        drop(command);
        for line in BufReader::new(output).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            writeln!(io::stdout(), "{}{line}", self.label)?;
            self.read(line.trim_end());
        }
        let status = child.wait()?;
        ensure!(status.success(), "{program} failed ({status})");
        Ok(())
    }

    fn read(&mut self, line: &str) {
        if line.starts_with("thread '") && line.contains(" panicked at ") {
            self.panic_lines_wanted = PANIC_LINES;
        } else if line.is_empty() || line == "stack backtrace:" {
            self.panic_lines_wanted = 0;
        }
        if self.panic_lines_wanted > 0 {
            self.panic_lines_wanted -= 1;
            self.panics.push(format!("{}{line:.PANIC_LINE_CHARS$}\n", self.label));
        }
        if let Some((test, reason)) =
            line.split_once("SKIPPED ").and_then(|it| it.1.split_once(": "))
        {
            if self.skipping.insert(test.into()) {
                self.skip(reason, 1);
            }
        } else if let Some(results) = line.strip_prefix("test result: ") {
            let words: Vec<_> = results.split([' ', ';']).collect();
            let count = |label| {
                let found = words.array_windows().find(|[_, word]| *word == label);
                found.and_then(|[number, _]| number.parse::<u64>().ok()).unwrap_or(0)
            };
            let skipped = std::mem::take(&mut self.skipping).len() as u64;
            self.passed += count("passed").saturating_sub(skipped);
            self.failed += count("failed");
        }
    }

    fn skip(&mut self, reason: &str, tests: u64) {
        *self.skipped.entry(reason.into()).or_default() += tests;
    }

    pub fn summary(&self) -> String {
        let reasons = self
            .skipped
            .iter()
            .map(|(reason, tests)| format!("xtask: {tests} skipped: {reason}\n"));
        let Self { passed, failed, skipped, .. } = self;
        let skipped: u64 = skipped.values().sum();
        let (reasons, panics) = (reasons.collect::<String>(), self.panics.concat());
        format!("{reasons}{panics}xtask: {passed} passed, {failed} failed, {skipped} skipped")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_repeats_why_a_test_failed() {
        let mut tally = Tally::default();
        let output = "thread 'a' (7) panicked at a.rs:1:2:\n3 is not 4\nstack backtrace:\n 0: main";
        output.lines().for_each(|line| tally.read(line));
        assert_eq!(
            tally.summary(),
            "thread 'a' (7) panicked at a.rs:1:2:\n3 is not 4\nxtask: 0 passed, 0 failed, 0 skipped"
        );
    }

    #[test]
    fn a_test_that_skips_is_counted_once_and_not_as_passed() {
        let mut tally = Tally::default();
        let lines = [
            "test a::b ... SKIPPED a::b: needs root",
            "SKIPPED a::b: needs perf",
            "SKIPPED c: needs root",
            "test result: FAILED. 5 passed; 1 failed; 0 ignored; 0 measured",
        ];
        lines.into_iter().for_each(|line| tally.read(line));
        assert_eq!(
            tally.summary(),
            "xtask: 2 skipped: needs root\nxtask: 3 passed, 1 failed, 2 skipped"
        );
    }
}
