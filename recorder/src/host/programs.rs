//! Finds a program as a shell would.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Access, access};

pub fn find_program(name: &OsStr) -> Result<PathBuf> {
    let is_runnable = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if name.as_bytes().contains(&b'/') {
        let path = Path::new(name);
        let metadata = path.metadata();
        if is_runnable(path) {
            return Ok(path.into());
        }
        return match metadata {
            Ok(_) => {
                Err(anyhow!("cannot run {}: it is not executable; see chmod +x", path.display()))
            }
            Err(error) => {
                Err(anyhow!("command not found: {}: {error}; check the path", path.display()))
            }
        };
    }
    let search = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    // An empty entry means the current directory.
    let mut candidates =
        std::env::split_paths(&search).map(|dir| Path::new(".").join(dir).join(name));
    candidates.find(|path| is_runnable(path)).with_context(|| {
        format!("command not found: {}; check the name and PATH, or give its path", name.display())
    })
}

/// The program or library that a user means: a file by its path, or else a program in `PATH`.
pub fn find_binary(name: &str) -> Option<PathBuf> {
    let path =
        if name.contains('/') { Some(name.into()) } else { find_program(name.as_ref()).ok() };
    path.filter(|path| path.is_file())
}
