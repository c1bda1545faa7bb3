//! The throughput that PostgreSQL and redis keep under the commands that the docs lead with.
//!
//! The servers answer in microseconds and are not pipelined, so they switch as often as they can.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Context, Result};

use super::Case;
use super::harness::{Bench, Tool};
use super::hosts::BackgroundCommand;
use super::servers::Server;
use super::table::{Quartiles, Row, Target};
use crate::shell::Run;

/// recorder's command and perf's.
const CPU: [&str; 2] = ["flamegraph -e cpu-clock", "record -e cpu-clock -g"];
const WALL: [&str; 2] = ["flamegraph --wall", "record -e cpu-clock --off-cpu -g"];
const QUERIES: &str =
    "flamegraph --wall --descendants --calls query__start..query__done --slower-than 100ms";
const COMMANDS: &str = "flamegraph --calls call --slower-than 20ms";

pub const CASES: &[Case] = &[
    Case {
        name: "servers/postgresql-cpu",
        measure: |bench| Load::postgresql()?.beside_perf(bench, CPU),
    },
    Case {
        name: "servers/postgresql-wall",
        measure: |bench| Load::postgresql()?.beside_perf(bench, WALL),
    },
    Case {
        name: "servers/postgresql-calls",
        measure: |bench| Load::postgresql()?.beside_none(bench, QUERIES),
    },
    Case {
        name: "servers/redis-cpu",
        measure: |bench| Load::redis(bench)?.beside_perf(bench, CPU),
    },
    Case {
        name: "servers/redis-wall",
        measure: |bench| Load::redis(bench)?.beside_perf(bench, WALL),
    },
    Case {
        name: "servers/redis-calls",
        measure: |bench| Load::redis(bench)?.beside_none(bench, COMMANDS),
    },
];

struct Load {
    server: Server,
    /// The arguments of the server's load generator: for a moment in which a profiler does what it
    /// does only once, such as reading symbols, and for the measurement.
    arguments: [&'static str; 2],
    /// Finds the requests a second in its output.
    rate: fn(&str) -> Option<&str>,
}

impl Load {
    fn postgresql() -> Result<Self> {
        Ok(Self {
            server: Server::postgresql()?,
            arguments: ["-n -S -c 4 -t 2000", "-n -S -c 4 -T 2"],
            rate: |output| output.split("tps = ").nth(1)?.split(' ').next(),
        })
    }

    fn redis(bench: &Bench) -> Result<Self> {
        Ok(Self {
            server: Server::redis(bench)?,
            arguments: ["-t get -n 40000", "-t get -n 120000"],
            rate: |table| table.lines().last()?.split('"').nth(3),
        })
    }

    /// The requests a second, while `profiler` runs if there is one.
    fn throughput(&self, bench: &Bench, profiler: Option<(Tool, &str)>) -> Result<f64> {
        let log = bench.scratch().join("profiler.log");
        let start = |(tool, words): (Tool, &str)| {
            let mut command = Command::new(bench.program(tool));
            command.args(words.split(' ')).args(["-o", "perf.data"]);
            command.args(["-p", &self.server.pid().to_string(), "--", "sh", "-c", "echo; cat"]);
            command.current_dir(bench.scratch()).env("HOME", bench.scratch());
            BackgroundCommand::start(command.stderr(File::create(&log)?))
        };
        let profiler = profiler.map(start).transpose()?;
        let [warm_up, output] = self.arguments.map(|arguments| {
            Command::new("env")
                .args(format!("{} {arguments}", self.server.client).split(' '))
                .read()
        });
        let output = warm_up.and(output)?;
        (profiler.map(BackgroundCommand::check_still_running).transpose())
            .with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        Ok((self.rate)(&output).context("the load printed no rate")?.parse()?)
    }

    /// For each profiler, its throughputs as percentages of that without one in the same round. The
    /// order rotates, and the first round only warms the caches.
    fn shares(&self, bench: &Bench, profilers: &[(Tool, &str)]) -> Result<Vec<Quartiles>> {
        let turns = profilers.len() + 1;
        let mut shares = vec![Vec::new(); profilers.len()];
        for round in 0..=usize::from(bench.runs) {
            let mut rates = vec![0.0; turns];
            for turn in (round..round + turns).map(|turn| turn % turns) {
                rates[turn] = self.throughput(bench, profilers.get(turn).copied())?;
            }
            for (shares, rate) in shares.iter_mut().zip(&rates).filter(|_| round > 0) {
                shares.push(100.0 * rate / rates[turns - 1]);
            }
        }
        Ok(shares.into_iter().map(Quartiles::of).collect())
    }

    fn beside_perf(&self, bench: &Bench, [ours, perfs]: [&str; 2]) -> Result<Row> {
        let mut shares = self.shares(bench, &[(Tool::Recorder, ours), (Tool::Perf, perfs)])?;
        let perf = shares.pop();
        Ok(Row { unit: "%", target: Target::MinRatio(1.0), recorder: shares.remove(0), perf })
    }

    fn beside_none(&self, bench: &Bench, command: &str) -> Result<Row> {
        let recorder = self.shares(bench, &[(Tool::Recorder, command)])?.remove(0);
        let perf = Some(Quartiles::of(vec![100.0]));
        Ok(Row { unit: "%", target: Target::MinRatio(0.85), recorder, perf })
    }
}
