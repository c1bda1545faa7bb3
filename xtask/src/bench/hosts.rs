//! Large and busy hosts: overhead on unrecorded processes (bystanders), short-lived processes, many
//! threads and many CPUs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use super::Case;
use super::harness::{Bench, Recording, Tool};
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

pub const CASES: &[Case] = &[
    Case { name: "hosts/bystander-mmap", measure: |bench| bystander(bench, "mmap") },
    Case { name: "hosts/bystander-faults", measure: |bench| bystander(bench, "faults") },
    Case { name: "hosts/short-lived", measure: userspace_drop_share },
    Case { name: "hosts/attach", measure: attach },
    Case { name: "rings/walked", measure: |bench| rate(bench, "walked") },
    Case { name: "rings/unwound-by-one", measure: |bench| rate(bench, "unwound-by-one") },
    Case { name: "rings/unwound", measure: |bench| rate(bench, "unwound") },
];

/// The file name of recorder's unit test binary in the workloads folder.
pub const UNIT_TESTS: &str = "unit-tests";

/// A running command that has printed its first line. Dropping it closes its stdin, and waits for
/// it to exit.
pub struct BackgroundCommand(Child);

impl BackgroundCommand {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        BufReader::new(child.stdout.as_mut().context("no output")?).read_line(&mut String::new())?;
        Ok(Self(child))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Ends the command. Fails if it has ended by itself, and so was absent for a part of a run.
    pub fn check_still_running(mut self) -> Result<()> {
        anyhow::ensure!(self.0.try_wait()?.is_none(), "the profiler ended early");
        Ok(())
    }
}

impl Drop for BackgroundCommand {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Times a process while another one is recorded, and for the second column while nothing is.
fn bystander(bench: &Bench, work: &str) -> Result<Row> {
    bench.compare("ns", Target::MaxRatio(1.05), |side| {
        let mut recorder = bench.recorder();
        recorder.args([
            "record",
            "-q",
            "-o",
            "/dev/null",
            "-e",
            "page-faults",
            "--filter",
            "sym == malloc",
        ]);
        recorder.args(["--", "sh", "-c", "echo; cat"]).stderr(Stdio::null());
        let _recorder = matches!(side, Tool::Recorder)
            .then(|| BackgroundCommand::start(&mut recorder))
            .transpose()?;
        // The kernel keeps its perf hooks enabled for a second after the last event is closed.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        Ok(Command::new(bench.workload("bystander")).arg(work).read()?.parse()?)
    })
}

/// Measures the share of filtered samples that userspace has to drop, for short-lived processes.
fn userspace_drop_share(bench: &Bench) -> Result<Row> {
    fs::write(bench.scratch().join("loop.sh"), "for i in $(seq 2000); do faults 1 200; done")?;
    let recording = Recording {
        flags: "-e page-faults:u -c 1 -m 4096",
        filter: Some("sym == touch_wanted"),
        workload: "sh loop.sh",
        samples: 2000..2001,
    };
    let share = |_| {
        bench.record_by_default(Tool::Recorder, &recording)?;
        let stats: Value = bench.output(Tool::Recorder, "report --stats --json")?.parse()?;
        let figure =
            |key: &str| stats["events"][0][key].as_f64().context("the ledger lacks a figure");
        Ok(100.0 * figure("filtered_in_userspace")? / figure("filtered")?)
    };
    let shares = (0..bench.runs.min(3)).map(share).collect::<Result<_>>()?;
    Ok(Row {
        unit: "%",
        target: Target::MaxValue(10.0),
        recorder: Quartiles::of(shares),
        perf: None,
    })
}

/// Times recorder from start to exit as it attaches to 10,000 threads and stops at once.
fn attach(bench: &Bench) -> Result<Row> {
    let crowd = BackgroundCommand::start(
        Command::new(bench.workload("churn")).args(["0", "10000", "sleep"]),
    )?;
    let recording = Recording {
        flags: &format!("-e cpu-clock -g -p {}", crowd.pid()),
        filter: Some("sym == touch_wanted"),
        workload: "true",
        samples: 0..1,
    };
    let time = |_| Ok(bench.record_by_default(Tool::Recorder, &recording)?.wall_ms);
    let times = (0..bench.runs.min(5)).map(time).collect::<Result<_>>()?;
    Ok(Row {
        unit: "ms",
        target: Target::MaxValue(2000.0),
        recorder: Quartiles::of(times),
        perf: None,
    })
}

/// Measures the samples per second that the pipeline sustains from 256 synthetic rings.
fn rate(bench: &Bench, stacks: &str) -> Result<Row> {
    let measure = |_| {
        let mut test = Command::new(bench.workload(UNIT_TESTS));
        let output = test
            .args(["measure_the_rate", "--ignored", "--nocapture"])
            .env("RECORDER_RINGS", stacks)
            .read()?;
        let figure = output.split_whitespace().skip_while(|word| *word != "rate").nth(1);
        Ok(figure.context("the test printed no rate")?.parse::<f64>()? / 1e3)
    };
    let rates = (0..bench.runs.min(5)).map(measure).collect::<Result<_>>()?;
    Ok(Row { unit: "k/s", target: Target::None, recorder: Quartiles::of(rates), perf: None })
}
