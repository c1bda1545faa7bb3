//! Finds the binaries that a program will map as it starts, before it runs.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::{Object, ObjectSection};

use super::image::{Image, open_regular};
use super::{Description, Origin};
use crate::format::until_nul;

/// A program, and the libraries that it starts with.
pub fn files_of(program: &Path) -> Vec<PathBuf> {
    [vec![program.into()], libraries_of(program).unwrap_or_default()].concat()
}

/// Those of [`files_of`] that have build ids, as their MMAP2 records will describe them.
pub fn descriptions_of(program: &Path) -> Vec<Description> {
    let describe = |path: PathBuf| {
        let path = path.canonicalize().ok()?;
        let build_id = Some(Image::new(&open_regular(&path).ok()?)?.build_id()?);
        let origin = Origin::File { inode: None };
        Some(Description { path: path.into_os_string().into_vec(), origin, build_id })
    };
    files_of(program).into_iter().filter_map(describe).collect()
}

/// Asks the program's dynamic linker for its libraries. That runs the linker, so it is done only if
/// the linker is in one of the system's library directories.
fn libraries_of(program: &Path) -> Option<Vec<PathBuf>> {
    let image = Image::new(&open_regular(program).ok()?)?;
    let linker = until_nul(image.elf()?.section_by_name(".interp")?.data().ok()?);
    let linker = Path::new(OsStr::from_bytes(linker)).canonicalize().ok()?;
    if !["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|dir| linker.starts_with(dir)) {
        return None;
    }
    let mut command = Command::new(linker);
    command.arg("--list").arg(program.canonicalize().ok()?).stdin(Stdio::null());
    let listing = String::from_utf8(command.output().ok()?.stdout).ok()?;
    let path = |line: &str| Some(line.rsplit_once(" (")?.0.rsplit(" => ").next()?.trim().into());
    Some(listing.lines().filter_map(path).collect())
}
