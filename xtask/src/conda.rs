//! Programs from conda-forge.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, find_program};

/// Installs packages into a folder of their own.
pub fn create(prefix: &Path, packages: &[&str]) -> Result<()> {
    let micromamba =
        find_program("micromamba").context("micromamba, which installs them, is not on PATH")?;
    eprintln!("xtask: installing {}", packages.join(" "));
    Command::new(micromamba)
        .args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(packages)
        .run()
}
