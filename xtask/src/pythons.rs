//! The builds of Python that every run of the tests has besides Debian's, and py-spy.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::shell::{Run, cache_dir};

/// Each build's folder name and conda package. recorder does not support the last.
const BUILDS: [(&str, &str); 2] = [("3.13", "python=3.13"), ("3.14t", "python-freethreading=3.14")];

/// The path of py-spy, relative to the folder that `provision` returns.
pub const PY_SPY: &str = "3.13/bin/py-spy";

/// Installs whatever is missing, and returns a folder with a subfolder for each build.
pub fn provision() -> Result<PathBuf> {
    let folder = cache_dir("recorder-pythons")?;
    for (name, package) in BUILDS {
        if !folder.join(name).join("bin/python3").exists() {
            conda::create(&folder.join(name), &[package, "pip"])?;
        }
    }
    if !folder.join(PY_SPY).exists() {
        let pip = folder.join(PY_SPY).with_file_name("pip");
        Command::new(pip)
            .args(["install", "--quiet", "--root-user-action=ignore", "py-spy"])
            .run()?;
    }
    Ok(folder)
}
