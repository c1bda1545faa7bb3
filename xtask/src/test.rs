//! `cargo xtask test`: the unit tests as the user, then the end-to-end tests as root and in VMs.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, cargo};
use crate::suite::{Suite, optional};
use crate::tally::Tally;
use crate::vm::{self, Machine, Series};
use crate::{packages, viewers};

/// The programs that the tests run, and their packages.
const TOOLS: [(&str, &str); 11] = [
    ("cc", "gcc"),
    ("setpriv", "util-linux"),
    ("readelf", "binutils"),
    ("ld.lld", "lld"),
    ("python3", "python3"),
    ("time", "time"),
    ("xz", "xz-utils"),
    ("tmux", "tmux"),
    ("chromium", "chromium"),
    ("redis-server", "redis-server"),
    ("redis-benchmark", "redis-tools"),
];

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
        ("tests on Linux 6.1", vm_tests(args, &suite, Series::V6_1, &mut tally)),
        ("tests on Linux 6.12", vm_tests(args, &suite, Series::V6_12, &mut tally)),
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
        .args(["test", "--locked", "--no-fail-fast", "--workspace"])
        .args(["--exclude", "recorder-ebpf", "--exclude", "recorder-tests"])
        .args(&args.filter)
        .envs(suite.environment.iter().filter_map(|setting| setting.split_once('=')));
    tally.run(command)
}

fn end_to_end_tests(args: &Args, suite: &Suite, tally: &mut Tally) -> Result<()> {
    let mut search_path = format!("PATH={}", env::var("PATH")?);
    if let Some(viewers) = optional("the tests with pprof and samply", viewers::go_and_samply())? {
        search_path.insert_str("PATH=".len(), &format!("{}:", viewers.display()));
    }
    let mut command = match optional("the tests that need root", as_root("true").run())? {
        Some(()) => as_root("env"),
        None => Command::new("env"),
    };
    command.args(&suite.environment).arg(search_path).arg(&suite.executable).args(&args.filter);
    tally.run(command)
}

fn vm_tests(args: &Args, suite: &Suite, series: Series, tally: &mut Tally) -> Result<()> {
    let mut selection = vm::default_tests(suite)?;
    selection.retain(|test| test.contains(args.filter.as_deref().unwrap_or_default()));
    if selection.is_empty() {
        return Ok(());
    }
    match optional("the tests in a VM", Machine::provision(series))? {
        Some(machine) => machine.test(suite, &selection, tally)?,
        None => tally.skip("needs a virtual machine", selection.len() as u64),
    }
    Ok(())
}
