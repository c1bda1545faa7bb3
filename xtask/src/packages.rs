//! Debian packages, installed on demand.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, as_root, find_program};

/// Held while apt changes the system, which it refuses to do twice at once. It says whether the lists
/// have been updated.
static APT: Mutex<bool> = Mutex::new(false);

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
    let _turn = APT.lock().expect("no thread panics");
    eprintln!("xtask: installing {names}");
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq"])
        .arg("--no-install-recommends")
        .args(missing)
        .read()
        .map(drop)
}

fn is_installed(package: &str) -> bool {
    let query = ["--show", "--showformat=${db:Status-Status}", package];
    Command::new("dpkg-query").args(query).output().is_ok_and(|found| found.stdout == b"installed")
}

pub fn update_lists() -> Result<()> {
    ensure!(find_program("apt-get").is_some(), "this system has no apt-get");
    let mut is_updated = APT.lock().expect("no thread panics");
    if !std::mem::replace(&mut *is_updated, true) {
        as_root("apt-get").args(["update", "-qq"]).run()?;
    }
    Ok(())
}
