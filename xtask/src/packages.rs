//! Debian packages, installed or downloaded on demand.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, find_program};

/// Finds a program on `PATH`, installing its package first if it is missing.
pub fn program(name: &str, package: &str) -> Result<PathBuf> {
    if find_program(name).is_none() {
        install(&[package])?;
    }
    find_program(name).with_context(|| format!("{name} is not on PATH: install {package}"))
}

/// Installs those of the packages that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    update_lists().with_context(|| format!("cannot install {names}"))?;
    eprintln!("xtask: installing {names}");
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq"])
        .arg("--no-install-recommends")
        .args(missing)
        .read()
        .map(drop)
}

/// Downloads a package into `dir` without installing it, and returns the archive's path.
pub fn download(package: &str, dir: &Path) -> Result<PathBuf> {
    update_lists()?;
    eprintln!("xtask: downloading {package}");
    // apt's own download user cannot write to a private folder.
    let options = ["-qq", "-o", "APT::Sandbox::User=root"];
    Command::new("apt-get").args(options).args(["download", package]).current_dir(dir).run()?;
    let prefix = format!("{package}_");
    let mut files = dir.read_dir()?.filter_map(Result::ok);
    let archive = files.find(|file| file.file_name().to_string_lossy().starts_with(&prefix));
    Ok(archive.with_context(|| format!("apt-get did not download {package}"))?.path())
}

/// The package that a metapackage currently stands for.
pub fn resolve(metapackage: &str) -> Result<String> {
    update_lists()?;
    let relations = Command::new("apt-cache").args(["depends", metapackage]).read()?;
    let target = relations.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(target.with_context(|| format!("apt does not know {metapackage}"))?.to_owned())
}

fn is_installed(package: &str) -> bool {
    let query = ["--show", "--showformat=${db:Status-Status}", package];
    Command::new("dpkg-query").args(query).output().is_ok_and(|found| found.stdout == b"installed")
}

fn update_lists() -> Result<()> {
    static UPDATED: AtomicBool = AtomicBool::new(false);
    ensure!(find_program("apt-get").is_some(), "this system has no apt-get");
    if !UPDATED.swap(true, Ordering::Relaxed) {
        as_root("apt-get").args(["update", "-qq"]).run()?;
    }
    Ok(())
}
