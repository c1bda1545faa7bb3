//! The end-to-end test binary, which runs both on this system and in a virtual machine.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, cargo, target_dir, workspace};
use crate::statics::Architecture;
use crate::{packages, peers, pythons};

/// The package selection that builds share. A different one would change the dependencies'
/// features, and so rebuild them.
pub const PACKAGES: [&str; 4] = [
    "--workspace",
    "--exclude=recorder-ebpf",
    "--exclude=recorder-sampler",
    "--exclude=tokio-callers",
];

const JAVA_CLASS: &str = "RECORDER_JAVA_CLASS";

#[derive(Clone)]
pub struct Suite {
    pub executable: PathBuf,
    /// `NAME=value` for each variable that the tests read.
    pub environment: Vec<String>,
}

impl Suite {
    pub const RECORDER: &str = "RECORDER_BIN";

    /// Builds only the tests and their workloads, for a guest of another architecture.
    pub fn for_guest(architecture: Architecture) -> Result<Self> {
        let mut command = architecture.cargo("test", "std")?;
        command.args([
            "--no-run",
            "--package=recorder-tests",
            "--test=end_to_end",
            "--profile=quick",
        ]);
        let path = format!(
            "PATH=/usr/bin:/usr/lib/jvm/java-17-openjdk-{}/bin",
            architecture.debian_name()
        );
        let classes = optional("the tests with Java", java_class())?
            .map(|it| format!("{JAVA_CLASS}={}", it.display()));
        let environment =
            inherited(&["CI", "RECORDER_SEED"]).chain([path]).chain(classes).collect();
        Ok(Self { executable: executable("end_to_end", true, command)?, environment })
    }

    /// Sets an environment variable for the tests, overriding any earlier value.
    pub fn set(&mut self, variable: &str, path: &Path) {
        self.environment.push(format!("{variable}={}", path.display()));
    }

    /// Builds recorder and the tests, and provisions the programs that they compare it with.
    pub fn prepare() -> Result<Self> {
        // Provision during the build, since downloading and unpacking leave CPUs idle.
        let (built, peers) = std::thread::scope(|scope| {
            let peers = scope.spawn(provision_peers);
            (build_programs(), peers.join().expect("provisioning does not panic"))
        });
        let ((executable, programs), peers) = (built?, peers?);
        let provisioned = (programs.into_iter().chain(peers))
            .map(|(name, path)| format!("{name}={}", path.display()));
        let inherited = inherited(&["PATH", "CI", "RECORDER_CORPUS", "RECORDER_SEED"]);
        Ok(Self { executable, environment: provisioned.chain(inherited).collect() })
    }
}

/// Pairs of an environment variable and the path of the program that the tests find through it.
type Programs = Vec<(&'static str, PathBuf)>;

/// Builds and returns the test executable and the programs that it runs.
fn build_programs() -> Result<(PathBuf, Programs)> {
    let everything = [&["build", "--bins", "--test=end_to_end"][..], &PACKAGES].concat();
    let recorder = match env::var_os(Suite::RECORDER) {
        Some(chosen) => std::path::absolute(chosen)?,
        None => build("recorder", &everything)?,
    };
    let executable = build("end_to_end", &everything)?;
    let callers = build("tokio-callers", &["build", "-p", "tokio-callers", "--profile=ordinary"])?;
    let programs = vec![
        (Suite::RECORDER, recorder),
        ("RECORDER_TOKIO_CALLERS", callers),
        ("RECORDER_RUST_REQUESTS", rust_program("requests")?),
        ("RECORDER_RUST_ALLOCATIONS", rust_program("allocations")?),
    ];
    Ok((executable, programs))
}

fn provision_peers() -> Result<Programs> {
    let peers = [
        (peers::PERF_6_1_VARIABLE, optional("the tests with perf 6.1", peers::perf_6_1())?),
        (peers::PERF_6_12_VARIABLE, optional("the tests with perf 6.12", peers::perf_6_12())?),
        ("RECORDER_PYTHONS", optional("the tests with other Pythons", pythons::provision())?),
        (JAVA_CLASS, optional("the tests with Java", java_class())?),
        ("RECORDER_RECENT_NODE", optional("the tests with Node 24", peers::recent_node())?),
    ];
    Ok(peers.into_iter().filter_map(|(name, path)| Some((name, path?))).collect())
}

/// Compiles a Rust workload in advance, since the tests run as root, which may have no rustc.
fn rust_program(name: &str) -> Result<PathBuf> {
    let source = workspace().join(format!("tests/programs/{name}.rs"));
    let program = target_dir().join(format!("rust-{name}"));
    Command::new("rustc").args(["-O", "--edition=2024", "-o"]).arg(&program).arg(source).run()?;
    Ok(program)
}

/// Compiles the Java workload in advance, since that is slow, above all in a guest.
fn java_class() -> Result<PathBuf> {
    let source = workspace().join("tests/programs/Rounds.java");
    let javac = packages::program("javac", "default-jdk-headless")?;
    Command::new(javac).args(["--release", "17", "-d"]).arg(target_dir()).arg(source).run()?;
    Ok(target_dir().join("Rounds.class"))
}

fn inherited(names: &[&str]) -> impl Iterator<Item = String> {
    names.iter().filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?)))
}

/// Turns a failure to provision into a loud skip, except in CI, where everything has to run.
pub fn optional<T>(skipped: &str, provisioned: Result<T>) -> Result<Option<T>> {
    match provisioned {
        Err(error) if env::var("CI").as_deref() != Ok("true") => {
            eprintln!("xtask: SKIPPING {skipped}: {error:#}");
            Ok(None)
        }
        result => result.map(Some).with_context(|| format!("CI cannot skip {skipped}")),
    }
}

fn build(target: &str, arguments: &[&str]) -> Result<PathBuf> {
    let mut command = cargo();
    command.args(arguments).arg("--locked");
    executable(target, target == "end_to_end", command)
}

/// Runs cargo, and returns the executable that it built for `target`.
pub fn executable(target: &str, is_test: bool, mut cargo: Command) -> Result<PathBuf> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == target)
        .filter(|message| message["profile"]["test"] == is_test)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no executable for {target}"))
}
