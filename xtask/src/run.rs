//! `cargo xtask run`: builds recorder as the user, and runs it with no more privilege than needed.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::thread::{CapabilitySet, capabilities};

use crate::shell::{Run, as_root, build_recorder, build_workload, target_dir};

/// Keeps the faults in the workload's first address range, and in the first MiB of its second.
const DEMO_FILTER: &str = "addr >= 0x200000000000 && addr < 0x300000100000";

#[derive(clap::Args)]
pub struct Args {
    /// Arguments for recorder
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let recorder = build_recorder("quick")?;
    if args.arguments.is_empty() {
        return demonstrate(&recorder);
    }
    let arguments: Vec<_> = args.arguments.iter().map(String::as_str).collect();
    Err(invoke(&recorder, &arguments)?.exec()).context("cannot start recorder")
}

fn demonstrate(recorder: &Path) -> Result<()> {
    let workload = build_workload("faults")?;
    let recording = target_dir().join("demo.data");
    eprintln!("xtask: recording page faults with --filter '{DEMO_FILTER}'");
    invoke(recorder, &["record", "-q", "-e", "page-faults", "-c", "1", "--filter", DEMO_FILTER])?
        .arg("-o")
        .arg(&recording)
        .arg("--")
        .arg(workload)
        .args(["-t", "2", "-c", "1", "500", "4500"])
        .run()?;
    Command::new(recorder).args(["report", "--stdio", "-n", "-i"]).arg(recording).run()
}

fn invoke(recorder: &Path, arguments: &[&str]) -> Result<Command> {
    let held = capabilities(None)?.effective;
    let privileged = held.contains(CapabilitySet::SYS_ADMIN)
        || held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    let mut command = Command::new(recorder);
    if !privileged && needs_privilege(arguments, paranoid_level()) {
        // sudo resets PATH, where recorder looks for the workload.
        command = as_root("env");
        command.arg(format!("PATH={}", env::var("PATH")?)).arg(recorder);
    }
    command.args(arguments);
    Ok(command)
}

fn paranoid_level() -> i32 {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    level.trim().parse().unwrap_or(2)
}

fn needs_privilege(arguments: &[&str], paranoid_level: i32) -> bool {
    let ["record", rest @ ..] = arguments else { return false };
    let flags: Vec<_> = rest.iter().copied().take_while(|&word| word != "--").collect();
    if flags.iter().any(|&flag| matches!(flag, "-h" | "--help")) {
        return false;
    }
    paranoid_level > 2
        || flags.iter().any(|flag| flag.split('=').next() == Some("--filter"))
        || paranoid_level > 0 && flags.iter().any(|flag| reaches_beyond_own_tasks(flag))
}

fn reaches_beyond_own_tasks(flag: &str) -> bool {
    if let Some(long) = flag.strip_prefix("--") {
        return matches!(long.split('=').next(), Some("all-cpus" | "cpu" | "uid" | "cgroup"));
    }
    // In a cluster such as `-ga`, switches come first; any other letter takes the rest as its value.
    let letters = flag.strip_prefix('-').unwrap_or_default();
    letters
        .trim_start_matches(['g', 'd', 'q', 'v', 'W', 'P', 'T'])
        .starts_with(['a', 'C', 'u', 'G'])
}

#[cfg(test)]
mod tests {
    use super::needs_privilege;

    #[test]
    fn only_filters_and_wide_targets_ask_for_sudo() {
        let asks = |line: &str, level| needs_privilege(&line.split(' ').collect::<Vec<_>>(), level);
        for line in ["record --filter=ip>1 true", "record -ga", "record -C0", "record --cgroup x"] {
            assert!(asks(line, 2), "{line}");
        }
        for line in ["report --filter x", "record -- ls -a", "record -oa.data ls", "record -a -h"] {
            assert!(!asks(line, 2), "{line}");
        }
        assert!(!asks("record -a", 0));
        assert!(asks("record true", 3));
    }
}
