//! Other projects' viewers and converters, which exports are tested and measured against.

use std::path::PathBuf;

use anyhow::Result;

use crate::conda;
use crate::shell::{Run, cache_dir, cargo, find_program};

/// Later releases of Go compile pprof on its first use, which takes a minute.
const CONDA_PACKAGES: [&str; 3] = ["go-nocgo<1.25", "samply", "geckodriver"];

/// The folder that has `go`, `samply` and `geckodriver`, from conda-forge.
pub fn from_conda() -> Result<PathBuf> {
    let prefix = cache_dir("recorder-peers")?.join("viewers");
    let programs = prefix.join("bin");
    if !["go", "samply", "geckodriver"].iter().all(|name| programs.join(name).exists()) {
        conda::create(&prefix, &CONDA_PACKAGES)?;
    }
    Ok(programs)
}

/// The folder that has inferno's commands. They are built on first use, unless they are on `PATH`.
pub fn inferno() -> Result<PathBuf> {
    if let Some(program) = find_program("inferno-flamegraph") {
        return Ok(program.with_file_name(""));
    }
    let root = cache_dir("recorder-peers")?.join("inferno");
    if !root.join("bin/inferno-flamegraph").exists() {
        let programs = ["--bin=inferno-collapse-perf", "--bin=inferno-flamegraph"];
        cargo().args(["install", "inferno"]).args(programs).arg("--root").arg(&root).run()?;
    }
    Ok(root.join("bin"))
}
