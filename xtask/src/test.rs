//! `cargo xtask test`: the end-to-end tests as root, then the unit tests as the user.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, cargo, workspace};
use crate::suite::{PACKAGES, Suite, optional};
use crate::tally::Tally;
use crate::{packages, versions, viewers};

/// The programs that the tests run, and their packages.
const TOOLS: [(&str, &str); 30] = [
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
    ("firefox-esr", "firefox-esr"),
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

/// At most two tests record at a time. The others compile and read meanwhile, or wait for a turn.
const TEST_THREADS: usize = 20;

const UNIT_TESTS: [&str; 5] = ["test", "--locked", "--no-fail-fast", "--lib", "--bin=xtask"];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// Test each version of Python, Ruby, PHP, Java and Node, from conda-forge and Debian 13
    #[arg(long)]
    all_versions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    for (program, package) in TOOLS {
        optional(&format!("the tests with {program}"), packages::program(program, package))?;
    }
    optional("the tests with further libraries", packages::install(&LIBRARIES))?;
    let mut suite = Suite::prepare()?;
    if args.all_versions {
        suite.set(versions::VARIABLE, &versions::provision()?);
    }
    let mut tally = Tally::default();
    let end_to_end = std::thread::scope(|scope| {
        // A whole run starts with tests that leave CPU time over, and do not mind who takes it.
        if args.filter.is_none() {
            scope.spawn(build_unit_tests_while_idle);
        }
        end_to_end_tests(args, &suite, &mut tally)
    });
    let stages =
        [("end-to-end tests", end_to_end), ("unit tests", unit_tests(args, &suite, &mut tally))];
    for (stage, result) in &stages {
        if let Err(error) = result {
            eprintln!("xtask: the {stage} failed: {error:#}");
        }
    }
    println!("{}", tally.summary());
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
    tally.run(command)
}
