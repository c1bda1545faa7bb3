//! The versions of each runtime that `cargo xtask test --all-versions` adds to Debian's.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::debian::Archive;
use crate::shell::{Run, cache_dir};
use crate::statics::Architecture;

pub const VARIABLE: &str = "RECORDER_ALL_VERSIONS";

const PACKAGES: [(&str, &[&str]); 5] = [
    ("python", &["3.9", "3.10", "3.12", "3.14", "3.15"]),
    ("ruby", &["3.2", "3.3", "3.4", "4.0"]),
    ("php", &["8.1", "8.5"]),
    ("openjdk", &["21", "25"]),
    ("nodejs", &["26"]),
];

/// Each folder, package and program that comes from Debian 13.
const OF_NEXT_DEBIAN: [(&str, &str, &str); 2] =
    [("php-8.4", "php8.4-cli", "php8.4"), ("ruby-3.3-stripped", "ruby3.3", "ruby3.3")];

/// Installs whatever is missing, and returns a folder with a subfolder `PACKAGE-VERSION` for each.
pub fn provision() -> Result<PathBuf> {
    let folder = cache_dir("recorder-runtimes")?;
    for (package, versions) in PACKAGES {
        for version in versions {
            let prefix = folder.join(format!("{package}-{version}"));
            if !prefix.join("bin").exists() {
                conda::create(&prefix, &[&format!("{package}={version}")])?;
            }
        }
    }
    for (name, package, program) in OF_NEXT_DEBIAN {
        if !folder.join(name).exists() {
            unpack(&folder.join(name), package, program)?;
        }
    }
    Ok(folder)
}

/// Unpacks a package with all that it needs, and writes a script that runs it with its own C library.
fn unpack(prefix: &Path, package: &str, program: &str) -> Result<()> {
    eprintln!("xtask: unpacking {package}");
    let scratch = tempfile::tempdir_in(prefix.with_file_name(""))?;
    let archive = Archive::open("trixie", Architecture::X86_64, scratch.path())?;
    let root = scratch.path().join("root");
    for file in archive.download(&archive.with_dependencies(&[package])?)? {
        Command::new("dpkg-deb").arg("--extract").arg(file).arg(&root).run()?;
    }
    let (usr, command) =
        (prefix.join("usr"), program.trim_end_matches(|it: char| !it.is_alphabetic()));
    let (libraries, script) =
        (format!("{}/lib/x86_64-linux-gnu", usr.display()), root.join("bin").join(command));
    let line = format!(
        "{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {}/bin/{program}",
        usr.display()
    );
    fs::create_dir_all(root.join("bin"))?;
    fs::write(&script, format!("#!/bin/sh\nexec {line} \"$@\"\n"))?;
    fs::set_permissions(script, Permissions::from_mode(0o755))?;
    Ok(fs::rename(root, prefix)?)
}
