//! `cargo xtask test`: the unit tests as the user, then the end-to-end tests as root.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, cargo};
use crate::suite::{PACKAGES, Suite, optional};
use crate::tally::Tally;
use crate::{packages, viewers};

/// The programs that the tests run, and their packages.
const TOOLS: [(&str, &str); 22] = [
    ("cc", "gcc"),
    ("g++", "g++"),
    ("musl-gcc", "musl-tools"),
    ("pg_lsclusters", "postgresql"),
    ("setpriv", "util-linux"),
    ("readelf", "binutils"),
    ("ld.lld", "lld"),
    ("python3", "python3"),
    ("node", "nodejs"),
    ("javac", "default-jdk-headless"),
    ("time", "time"),
    ("debuginfod", "debuginfod"),
    ("ip", "iproute2"),
    ("curl", "curl"),
    ("xz", "xz-utils"),
    ("tmux", "tmux"),
    ("chromium", "chromium"),
    ("chromedriver", "chromium-driver"),
    ("promtool", "prometheus"),
    ("systemd-analyze", "systemd"),
    ("redis-server", "redis-server"),
    ("redis-benchmark", "redis-tools"),
];

/// At most two tests record at a time. The others compile and read meanwhile, or wait for a turn.
const TEST_THREADS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    for (program, package) in TOOLS {
        optional(&format!("the tests with {program}"), packages::program(program, package))?;
    }
    let suite = Suite::prepare()?;
    let mut tally = Tally::default();
    let stages = [
        ("unit tests", unit_tests(args, &suite, &mut tally)),
        ("end-to-end tests", end_to_end_tests(args, &suite, &mut tally)),
    ];
    for (stage, result) in &stages {
        if let Err(error) = result {
            eprintln!("xtask: the {stage} failed: {error:#}");
        }
    }
    println!("{}", tally.summary());
    ensure!(stages.iter().all(|(_, result)| result.is_ok()), "some tests failed");
    Ok(())
}

fn unit_tests(args: &Args, suite: &Suite, tally: &mut Tally) -> Result<()> {
    let mut command = cargo();
    command
        .args(["test", "--locked", "--no-fail-fast", "--lib", "--bin=xtask"])
        .args(PACKAGES)
        .args(&args.filter)
        .envs(suite.environment.iter().filter_map(|setting| setting.split_once('=')));
    tally.run(command)
}

fn end_to_end_tests(args: &Args, suite: &Suite, tally: &mut Tally) -> Result<()> {
    let mut search_path = format!("PATH={}", env::var("PATH")?);
    if let Some(viewers) =
        optional("the tests with Go, pprof and samply", viewers::go_and_samply())?
    {
        search_path.insert_str("PATH=".len(), &format!("{}:", viewers.display()));
    }
    let mut command = match optional("the tests that need root", as_root("true").run())? {
        Some(()) => as_root("env"),
        None => Command::new("env"),
    };
    command.args(&suite.environment).arg(search_path).arg(&suite.executable);
    command.arg(format!("--test-threads={TEST_THREADS}")).args(&args.filter);
    tally.run(command)
}
