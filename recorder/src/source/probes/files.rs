//! Finds and opens the binaries that a process has mapped, or that a command will map when it
//! starts.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::{Object, ObjectSection};

use crate::format::side_band::{FileIdentity, Mmap};
use crate::format::{Pid, Tid, until_nul};
use crate::host::procfs;
use crate::symbols::Mapper;
use crate::symbols::image::{Image, open_regular};
use crate::symbols::sites::SiteFinder;

/// Identifies a file and its present contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub device: u64,
    pub inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl FileVersion {
    fn of(file: &File) -> Option<Self> {
        let stat = file.metadata().ok()?;
        let modified = (stat.mtime(), stat.mtime_nsec());
        Some(Self { device: stat.dev(), inode: stat.ino(), size: stat.len(), modified })
    }
}

pub struct MappedFile {
    pub file: File,
    /// The path as the process that maps the file sees it.
    pub path: Vec<u8>,
    pub version: FileVersion,
    /// The process that maps the file, and where. `None` if the file was opened by its path.
    user: Option<Mapper>,
}

impl MappedFile {
    pub fn at(path: &Path) -> Option<Self> {
        let file = open_regular(path).ok()?;
        let path = path.canonicalize().ok()?;
        let version = FileVersion::of(&file)?;
        let path = path.as_os_str().as_bytes().into();
        Some(Self { file, path, version, user: None })
    }

    /// `map.pid` may be the id of any of the process's threads.
    fn of_mapping(map: &Mmap) -> Option<Self> {
        let FileIdentity::Inode { inode, .. } = map.identity else { return None };
        let user = Mapper { pid: map.pid, addresses: map.start..map.start + map.len };
        let path = map.path.strip_suffix(b" (deleted)").unwrap_or(map.path);
        let by_name = || {
            let rooted = [format!("/proc/{}/root", map.pid.0).as_bytes(), path].concat();
            let file = open_regular(OsStr::from_bytes(&rooted).as_ref()).ok()?;
            (file.metadata().ok()?.ino() == inode).then_some(file)
        };
        let file = open_regular(&user.mapped_file()).ok().or_else(by_name)?;
        Some(Self { version: FileVersion::of(&file)?, file, path: path.into(), user: Some(user) })
    }

    pub fn try_clone(&self) -> Option<Self> {
        let path = self.path.clone();
        let user = self.user.clone();
        Some(Self { file: self.file.try_clone().ok()?, path, version: self.version, user })
    }

    pub fn name(&self) -> &[u8] {
        self.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// Reads the binary, so that it can be searched for sites.
    pub fn search(&self) -> Option<SiteFinder> {
        SiteFinder::new(&self.file, &self.path, self.user.clone())
    }

    pub fn was_overwritten(&self) -> bool {
        FileVersion::of(&self.file).is_some_and(|present| present != self.version)
    }
}

/// The text of a thread's `maps` file. `None` once the thread has exited, even if it is still a
/// zombie.
pub fn maps_of(tid: Tid) -> Option<Vec<u8>> {
    procfs::maps(&[tid]).filter(|text| !text.is_empty())
}

/// The first live thread of a process, and the files that the process has mapped as code.
pub fn of_process(pid: Pid) -> Option<(Tid, Vec<MappedFile>)> {
    let with_maps = |tid| Some((tid, maps_of(tid)?));
    let (tid, text) = with_maps(pid.main_thread())
        .or_else(|| procfs::threads(pid).into_iter().find_map(with_maps))?;
    let maps =
        text.split(|&byte| byte == b'\n').filter_map(|line| procfs::parse_map(line, Pid(tid.0)));
    let code = maps.filter(|map| map.is_executable() && !map.path.starts_with(b"//"));
    Some((tid, code.filter_map(|map| MappedFile::of_mapping(&map)).collect()))
}

/// A program, and the libraries that it starts with.
pub fn of_program(program: &Path) -> Vec<MappedFile> {
    let libraries = libraries_of(program).unwrap_or_default();
    [program.into()].iter().chain(&libraries).filter_map(|path| MappedFile::at(path)).collect()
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
