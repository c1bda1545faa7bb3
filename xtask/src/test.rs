//! `cargo xtask test`: the end-to-end tests as root, then the unit tests as the user.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, cargo, workspace};
use crate::suite::{PACKAGES, Suite, optional};
use crate::tally::Tally;
use crate::{packages, versions, viewers};

/// The programs that the tests run, and their packages.
const TOOLS: [(&str, &str); 29] = [
    ("cc", "gcc"),
    ("g++", "g++"),
    ("make", "make"),
    ("musl-gcc", "musl-tools"),
    ("pg_lsclusters", "postgresql"),
    ("setpriv", "util-linux"),
    ("readelf", "binutils"),
    ("ld.lld", "lld"),
    ("ld.mold", "mold"),
    ("python3", "python3"),
    ("ruby3.1", "ruby3.1"),
    ("php8.2", "php8.2-cli"),
    ("php-fpm8.2", "php8.2-fpm"),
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
    ("nginx", "nginx-light"),
    ("heaptrack", "heaptrack"),
];

/// The allocators that the sampler is put in front of, and what the tests of Python need.
const LIBRARIES: [&str; 5] = [
    "libjemalloc2",
    "libtcmalloc-minimal4",
    "libmimalloc2.0",
    "python3-greenlet",
    "libpython3.11-dev",
];

/// Parts of the names of the end-to-end tests that take longest: real servers, floods, limits and a
/// second browser. Few tests can record at once, so these would double the time of a run.
const SLOW_TESTS: &[&str] = &[
    "calls::exactness::in_optimised_c",
    "calls::harmlessness::a_high_cost",
    "calls::servers::",
    "events_on::they_follow",
    "guide::",
    "hosts::threads::a_thread_that_starts",
    "in_firefox",
    "labels::recipes::",
    "names::exactness::generated_",
    "names::exactness::nearly_all",
    "page_and_report::",
    "runtimes::harmlessness::nodes_",
    "runtimes::java::flamegraph_and_serve",
    "runtimes::java::javac_",
    "runtimes::java::so_do_they",
    "runtimes::node::",
    "runtimes::python::py_spy",
    "runtimes::unnamed::",
    "safety::changes::through_a_hundred",
    "safety::load::",
    "serve::clients::crowds_",
    "serve::collectors::",
    "serve::memory::",
    "serve::scraping::",
    "stacks::distributions::",
    "stacks::matrix::",
    "undecided::causes::after_an_overflow",
    "undecided::injection::",
    "undecided::late_calls::amid_",
    "undecided::reclaiming::",
    "waits::exactness::a_thread_that_never",
    "waits::filters::a_filter_keeps",
    "waits::outputs::",
    "waits::postgresql::",
    "waits::targets::the_waits_of_very_many",
];

/// At most two tests record at a time. The others compile and read meanwhile, or wait for a turn.
const TEST_THREADS: usize = 20;

const UNIT_TESTS: [&str; 5] = ["test", "--locked", "--no-fail-fast", "--lib", "--bin=xtask"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this, slow or not
    filter: Option<String>,
    /// Run only the slow tests, which are otherwise left out
    #[arg(long, conflicts_with = "filter")]
    slow: bool,
    /// Test each version of Python, Ruby, PHP, Java and Node, from conda-forge and Debian 13. All
    /// tests of runtimes then count as slow
    #[arg(long)]
    all_versions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    for (program, package) in TOOLS {
        optional(&format!("the tests with {program}"), packages::program(program, package))?;
    }
    optional("the tests with further libraries", packages::install(&LIBRARIES))?;
    let is_default = args.filter.is_none() && !args.slow;
    if !is_default {
        optional("the tests with Firefox", packages::program("firefox-esr", "firefox-esr"))?;
    }
    let mut suite = Suite::prepare()?;
    if args.all_versions {
        suite.set(versions::VARIABLE, &versions::provision()?);
    }
    let mut tally = Tally::default();
    let end_to_end = std::thread::scope(|scope| {
        // A whole run starts with tests that leave CPU time over, and do not mind who takes it.
        if is_default {
            scope.spawn(build_unit_tests_while_idle);
        }
        end_to_end_tests(args, &suite, &mut tally)
    });
    let units = if args.slow { Ok(()) } else { unit_tests(args, &suite, &mut tally) };
    let stages = [("end-to-end tests", end_to_end), ("unit tests", units)];
    for (stage, result) in &stages {
        if let Err(error) = result {
            eprintln!("xtask: the {stage} failed: {error:#}");
        }
    }
    println!("{}", tally.summary());
    if is_default {
        println!("xtask: the slow tests were left out; --slow runs them");
    }
    ensure!(stages.iter().all(|(_, result)| result.is_ok()), "some tests failed");
    Ok(())
}

/// A failure is ignored here, since [`unit_tests`] then builds them again and reports it.
fn build_unit_tests_while_idle() {
    let mut command = Command::new("chrt");
    command.args(["--idle", "0"]).arg(cargo().get_program()).args(UNIT_TESTS).args(PACKAGES);
    let _ = command.arg("--no-run").current_dir(workspace()).output();
}

fn unit_tests(args: &Args, suite: &Suite, tally: &mut Tally) -> Result<()> {
    let mut command = cargo();
    command
        .args(UNIT_TESTS)
        .args(PACKAGES)
        .args(&args.filter)
        .envs(suite.environment.iter().filter_map(|setting| setting.split_once('=')));
    tally.run(command)
}

fn end_to_end_tests(args: &Args, suite: &Suite, tally: &mut Tally) -> Result<()> {
    let mut search_path = format!("PATH={}", env::var("PATH")?);
    if let Some(viewers) =
        optional("the tests with Go, pprof, samply and Firefox", viewers::from_conda())?
    {
        search_path.insert_str("PATH=".len(), &format!("{}:", viewers.display()));
    }
    let mut command = match optional("the tests that need root", as_root("true").run())? {
        Some(()) => as_root("env"),
        None => Command::new("env"),
    };
    command.args(&suite.environment).arg(search_path).arg(&suite.executable);
    command.arg(format!("--test-threads={TEST_THREADS}")).args(&args.filter);
    let slow = SLOW_TESTS.iter().copied().chain(args.all_versions.then_some("runtimes::"));
    if args.slow {
        command.args(slow);
    } else if args.filter.is_none() {
        command.args(slow.flat_map(|name| ["--skip", name]));
    }
    tally.run(command)
}
