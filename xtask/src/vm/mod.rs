//! `cargo xtask vm`: runs end-to-end tests on Debian's kernels under software emulation.
//!
//! The guest sees the host's files read-only over 9p, so it runs the very binaries built here.

mod image;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};

use crate::packages;
use crate::shell::Run;
use crate::suite::Suite;
use crate::tally::Tally;
use image::Image;

/// Emulation is slow, so by default only the tests that depend most on the kernel run.
const DEFAULT_SELECTION: &[&str] = &[
    "accounting::exactly_the_wanted_faults_are_kept",
    "accounting::overflow_",
    "filters::a_filter_of_256_tests",
    "filters::each_term_",
    "names::exactness::a_filter_of_256_names",
    "names::exactness::each_kind_of_name",
    "names::tracepoints::text_fields_",
    "privileges::a_filter_needs_both",
    "safety::control::only_what_happens",
    "safety::deaths::no_ebpf_program",
    "safety::doctor::it_tells_root",
    "safety::flight::samples_that_the_filter",
    "safety::machine::",
    "safety::parts::only_the_latest",
    "safety::privilege::the_workload_gets_no",
    "stacks::aggregated::each_stack_",
    "stacks::relayed::they_equal_",
    "stacks::whole::each_kind_",
    "stacks::whole::the_kernel_drops_",
    "targets::a_cgroup_is_recorded",
    "targets::a_process_is_recorded",
    "targets::the_kernel_",
    "undecided::causes::a_binary_that",
    "undecided::causes::a_cgroups_path",
    "undecided::causes::a_stack_that",
];

/// Tells the tests that they may change the kernel's settings and take CPUs offline.
const DISPOSABLE: &str = "RECORDER_DISPOSABLE_VM=1";

const TIME_LIMIT: &str = "30m";

#[derive(clap::Args)]
pub struct Args {
    /// Which of Debian's kernels to boot
    #[arg(long, value_delimiter = ',', default_value = "6.1,6.12")]
    kernel: Vec<Series>,
    /// Run the tests whose names contain this ('' for all), in place of the default selection
    filter: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Series {
    pub fn name(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let suite = Suite::prepare()?;
    let tests = match &args.filter {
        Some(filter) => matching_tests(&suite, &[filter])?,
        None => default_tests(&suite)?,
    };
    ensure!(!tests.is_empty(), "no test has such a name");
    let mut tally = Tally::default();
    let outcomes: Vec<_> = (args.kernel.iter())
        .map(|&series| Machine::provision(series)?.test(&suite, &tests, &mut tally))
        .collect();
    println!("{}", tally.summary());
    outcomes.into_iter().collect()
}

pub fn default_tests(suite: &Suite) -> Result<Vec<String>> {
    let tests = matching_tests(suite, DEFAULT_SELECTION)?;
    for prefix in DEFAULT_SELECTION {
        ensure!(tests.iter().any(|test| test.starts_with(prefix)), "no test is named {prefix}");
    }
    Ok(tests)
}

fn matching_tests(suite: &Suite, filters: &[&str]) -> Result<Vec<String>> {
    let list = Command::new(&suite.executable).arg("--list").args(filters).read()?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

pub struct Machine {
    qemu: PathBuf,
    image: Image,
}

impl Machine {
    pub fn provision(series: Series) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs the host's binaries, on x86-64");
        let qemu = packages::program("qemu-system-x86_64", "qemu-system-x86")?;
        Ok(Self { qemu, image: Image::provision(series)? })
    }

    pub fn test(&self, suite: &Suite, tests: &[String], tally: &mut Tally) -> Result<()> {
        let mut command = suite.environment.clone();
        command.push(DISPOSABLE.into());
        command.push(suite.executable.display().to_string());
        command.extend(["--exact", "--test-threads=1", "--color=never"].map(str::to_owned));
        command.extend_from_slice(tests);
        self.run_with_env(&command, tally)
    }

    /// Boots, runs `env` with these arguments as root, and powers off.
    fn run_with_env(&self, arguments: &[String], tally: &mut Tally) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let initramfs = self.image.initramfs(arguments, scratch.path())?;
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", TIME_LIMIT])
            .arg(&self.qemu)
            // With a thread for each CPU, one can run a breakpoint that the kernel has already taken
            // out again while patching its own code, and the guest dies.
            .args(["-accel", "tcg,thread=single", "-smp", "2", "-m", "2G"])
            .args(["-nodefaults", "-no-reboot", "-display", "none"])
            .args(["-serial", "stdio", "-serial", "file:status"])
            .arg("-virtfs")
            .arg("local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
            // On a busy host, the check of the timer at boot would fail and panic.
            .args(["-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off no_timer_check"])
            .arg("-kernel")
            .arg(self.image.kernel())
            .arg("-initrd")
            .arg(initramfs)
            .current_dir(scratch.path())
            .stdin(Stdio::null());
        tally.run(command)?;
        match fs::read_to_string(scratch.path().join("status"))?.trim() {
            "0" => Ok(()),
            "" => bail!("the guest stopped before its command ended"),
            status => bail!("the guest's command exited with status {status}"),
        }
    }
}
