//! `cargo xtask bench`: compares recorder with perf, and checks the project's performance targets.
//!
//! Each group of cases is a file that exports `CASES`.

mod binaries;
mod busy_servers;
mod calls;
mod defaults;
mod dwarf;
mod gate;
mod harness;
mod heap;
mod hosts;
mod labels;
mod names;
mod overhead;
mod reading;
mod record;
mod redis;
mod runtimes;
mod serve;
mod servers;
mod showing;
mod soak;
mod stack_filter;
mod switches;
mod table;
mod waits;

use std::path::{self, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, build_recorder, build_workload, cargo, is_root, target_dir};
use crate::{packages, peers, suite};
use harness::Bench;
use table::Row;

const GROUPS: [&[Case]; 20] = [
    busy_servers::CASES,
    switches::CASES,
    record::CASES,
    defaults::CASES,
    overhead::CASES,
    dwarf::CASES,
    stack_filter::CASES,
    redis::CASES,
    names::CASES,
    labels::CASES,
    heap::CASES,
    hosts::CASES,
    waits::CASES,
    calls::CASES,
    runtimes::CASES,
    serve::CASES,
    binaries::CASES,
    reading::CASES,
    showing::CASES,
    gate::CASES,
];
const WORKLOADS: [&str; 20] = [
    "allocations",
    "two_processes",
    "known_waits",
    "guarded_calls",
    "ping_pong",
    "bystander",
    "churn",
    "spin",
    "stopwatch",
    "frames",
    "frequent_faults",
    "faults",
    "stacks",
    "huge_function",
    "two_sides",
    "many_binaries",
    "interruptions",
    "rare_calls",
    "short_threads",
    "distinct_stacks",
];

struct Case {
    name: &'static str,
    measure: fn(&Bench) -> Result<Row>,
}

#[derive(clap::Args)]
pub struct Args {
    /// The perf to compare with; it needs BPF filters [default: perf 6.12, built on first use]
    #[arg(long, value_name = "PATH")]
    perf: Option<PathBuf>,
    /// How many times each command is measured
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Use the binaries in this target folder, so that cargo does not run under sudo
    #[arg(long, hide = true)]
    built_in: Option<PathBuf>,
    /// Run only the cases whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
}

pub fn run(args: &Args) -> Result<()> {
    // The soak tests are long, so they run only when the filter is their exact name.
    let soak = soak::CASES.iter().chain([&serve::SOAK]).filter(|case| case.name == args.filter);
    let matching = GROUPS.into_iter().flatten().filter(|case| case.name.contains(&args.filter));
    let cases: Vec<_> = matching.chain(soak).collect();
    ensure!(!cases.is_empty(), "no case has such a name");
    let perf = match &args.perf {
        Some(perf) => path::absolute(perf)?,
        None => peers::perf_6_12()?,
    };
    if args.built_in.is_none() {
        packages::install(&[
            "time",
            "curl",
            "g++",
            "python3",
            "redis-server",
            "redis-tools",
            "postgresql",
            "heaptrack",
            "ruby3.1",
            "php8.2-cli",
            "default-jdk-headless",
        ])?;
        build_recorder("release")?;
        WORKLOADS.into_iter().try_for_each(|name| build_workload(name).map(drop))?;
        if cases.iter().any(|case| case.name.starts_with("rings/")) {
            let mut build = cargo();
            build.args([
                "test",
                "--no-run",
                "--locked",
                "--release",
                "--package=recorder",
                "--lib",
            ]);
            let copy = target_dir().join("xtask-workloads").join(hosts::UNIT_TESTS);
            fs::copy(suite::executable("recorder", true, build)?, copy)?;
        }
    }
    let target = args.built_in.clone().unwrap_or_else(target_dir);
    if !is_root() {
        let mut elevated = as_root(env::current_exe()?);
        elevated.args(["bench", &args.filter, "--runs", &args.runs.to_string()]);
        return elevated.arg("--perf").arg(perf).arg("--built-in").arg(target).run();
    }

    let bench = Bench::new(&target, perf, args.runs)?;
    table::print_heading(args.runs);
    let mut missed = Vec::new();
    for case in cases {
        let row = (case.measure)(&bench)?;
        row.print(case.name);
        if row.is_missed() {
            missed.push(case.name);
        }
    }
    ensure!(missed.is_empty(), "missed the target: {}", missed.join(", "));
    Ok(())
}
