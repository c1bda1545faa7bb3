//! Runs the two profilers in turn, and measures each run.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

#[derive(Clone, Copy, Debug)]
pub enum Tool {
    Recorder,
    Perf,
}

pub struct Bench {
    recorder: PathBuf,
    perf: PathBuf,
    workloads: PathBuf,
    pub search_path: String,
    scratch: TempDir,
    pub runs: u16,
}

pub struct Measurement {
    pub wall_ms: f64,
    /// User and system time of the profiler and its workload together.
    pub cpu_ms: f64,
    pub own_cpu_ms: f64,
    pub children_cpu_ms: f64,
    /// The peak resident memory of the largest process, which is the profiler if the workload is
    /// small.
    pub peak_mib: f64,
    pub stdout: String,
}

impl Bench {
    pub fn new(target: &Path, perf: PathBuf, runs: u16) -> Result<Self> {
        let workloads = target.join("xtask-workloads");
        Ok(Self {
            recorder: target.join("release/recorder"),
            perf,
            search_path: format!("{}:{}", workloads.display(), env::var("PATH")?),
            workloads,
            scratch: tempfile::tempdir()?,
            runs,
        })
    }

    /// Measures `figure` for each tool over many rounds. The first round only warms the caches, and
    /// the tools swap places every round, so that drift favours neither.
    pub fn compare(
        &self,
        unit: &'static str,
        target: Target,
        figure: impl Fn(Tool) -> Result<f64>,
    ) -> Result<Row> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for round in 0..=self.runs {
            let mut turns = [(Tool::Recorder, &mut ours), (Tool::Perf, &mut theirs)];
            turns.rotate_left(usize::from(round % 2));
            for (tool, figures) in turns {
                let figure = figure(tool).with_context(|| format!("measuring {tool:?}"))?;
                figures.extend((round > 0).then_some(figure));
            }
        }
        Ok(Row { unit, target, recorder: Quartiles::of(ours), perf: Some(Quartiles::of(theirs)) })
    }

    /// Measures `record` at its cheapest: recorder embeds no symbols, and perf runs without its
    /// build-id pass and its BPF side-band thread.
    pub fn record(&self, tool: Tool, recording: &Recording) -> Result<Measurement> {
        let frugal = match tool {
            Tool::Recorder => "-N",
            Tool::Perf => "-N -B --no-bpf-event",
        };
        let flags = &format!("{frugal} {}", recording.flags);
        self.record_by_default(
            tool,
            &Recording { flags, samples: recording.samples.clone(), ..*recording },
        )
    }

    /// Measures `record` with only the recording's own flags, and checks the number of samples.
    pub fn record_by_default(&self, tool: Tool, recording: &Recording) -> Result<Measurement> {
        let _ = fs::remove_file(self.scratch.path().join("perf.data"));
        let mut arguments = vec!["record", "-o", "perf.data"];
        arguments.extend(recording.flags.split_whitespace());
        arguments.extend(recording.filter.into_iter().flat_map(|filter| ["--filter", filter]));
        arguments.push("--");
        arguments.extend(recording.workload.split_whitespace());
        let measurement = self.run(tool, &arguments, Stdio::piped())?;
        let samples = self.samples_recorded()?;
        ensure!(recording.samples.contains(&samples), "{samples} samples were recorded");
        Ok(measurement)
    }

    /// Measures any command of either tool, in the scratch folder.
    pub fn run(&self, tool: Tool, arguments: &[&str], stdout: Stdio) -> Result<Measurement> {
        self.measure(self.program(tool), arguments, stdout)
    }

    pub fn program(&self, tool: Tool) -> &Path {
        match tool {
            Tool::Recorder => &self.recorder,
            Tool::Perf => &self.perf,
        }
    }

    /// Runs a command such as `report` on the latest recording, and returns its output.
    pub fn output(&self, tool: Tool, command: &str) -> Result<String> {
        let arguments = Vec::from_iter(command.split(' ').chain(["-i", "perf.data"]));
        Ok(self.run(tool, &arguments, Stdio::piped())?.stdout)
    }

    /// Returns the CPU time of a workload when it is not being recorded, in milliseconds.
    pub fn cpu_alone(&self, workload: &str) -> Result<f64> {
        let words = Vec::from_iter(workload.split(' '));
        Ok(self.measure(words[0].as_ref(), &words[1..], Stdio::null())?.cpu_ms)
    }

    /// Returns a command that runs recorder with the workloads on its `PATH`.
    pub fn recorder(&self) -> Command {
        let mut command = Command::new(&self.recorder);
        command.env("PATH", &self.search_path);
        command
    }

    pub fn workload(&self, name: &str) -> PathBuf {
        self.workloads.join(name)
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Runs a program, and measures its time and memory. A process's peak memory starts at that of
    /// its parent, so the program is launched by GNU time, which is far smaller than anything
    /// measured.
    pub fn measure(
        &self,
        program: &Path,
        arguments: &[&str],
        stdout: Stdio,
    ) -> Result<Measurement> {
        let mut command = Command::new("time");
        command
            .args(["--format=%M", "--output=usage", "stopwatch", "cpu"])
            .arg(program)
            .args(arguments);
        command.current_dir(&self.scratch).env("PATH", &self.search_path).stdout(stdout);
        // perf's build-id cache is under `HOME`. It fills in the first round, which is discarded.
        command.env("HOME", self.scratch.path());
        let start = Instant::now();
        let output = command.output().context("cannot start GNU time")?;
        let wall_ms = start.elapsed().as_secs_f64() * 1e3;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let complains = ["Error", "Failed", "failed"].iter().any(|word| stderr.contains(word));
        ensure!(output.status.success() && !complains, "{command:?}: {}\n{stderr}", output.status);

        let read = |name| fs::read_to_string(self.scratch.path().join(name));
        let usage = read("cpu")? + &read("usage")?;
        let figures: Vec<f64> = usage.split_whitespace().flat_map(str::parse).collect();
        let [own_cpu_ms, children_cpu_ms, peak_kib] = figures[..] else {
            bail!("cannot parse {usage:?}")
        };
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        Ok(Measurement {
            wall_ms,
            cpu_ms: own_cpu_ms + children_cpu_ms,
            own_cpu_ms,
            children_cpu_ms,
            peak_mib: peak_kib / 1024.0,
            stdout,
        })
    }

    /// Counts the samples in the latest recording. Uses perf, whichever tool wrote the file.
    pub fn samples_recorded(&self) -> Result<u64> {
        let mut report = Command::new(&self.perf);
        let stats = report
            .args(["report", "--stats", "-i", "perf.data"])
            .current_dir(&self.scratch)
            .read()?;
        let count = stats.lines().find_map(|line| line.trim().strip_prefix("SAMPLE events:"));
        Ok(count.and_then(|rest| rest.split_whitespace().next()).unwrap_or("0").parse()?)
    }
}

/// A `record` command that both tools understand.
pub struct Recording<'a> {
    pub flags: &'a str,
    pub filter: Option<&'a str>,
    pub workload: &'a str,
    /// The range that a run's sample count must be in for its figures to be valid.
    pub samples: std::ops::Range<u64>,
}
