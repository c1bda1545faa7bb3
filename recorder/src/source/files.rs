//! Finds and opens the binaries that a process has mapped, or that a command will map when it
//! starts.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use foldhash::HashSet;

use crate::format::side_band::{FileIdentity, Mmap, map_bits};
use crate::format::{Pid, Tid};
use crate::host::procfs;
use crate::symbols::Mapper;
use crate::symbols::image::{Image, open_regular};
use crate::symbols::sites::SiteFinder;
use crate::symbols::startup;
use crate::target::CodeFile;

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

/// One executable mapping of a file.
#[derive(Clone)]
pub struct CodeMapping {
    pub path: Vec<u8>,
    pub version: FileVersion,
    pub addresses: Range<u64>,
    /// An address, less this, is an offset in the file.
    pub bias: u64,
}

/// The code that a process has mapped at one moment.
#[derive(Default)]
pub struct ProcessCode {
    /// Its first live thread. `None` for a kernel thread, and once the process has ended.
    pub thread: Option<Tid>,
    /// The text of its `maps` file.
    pub maps: Vec<u8>,
    pub mappings: Vec<CodeMapping>,
    /// Whether the recorder may not read its mappings, or cannot open one of their files.
    pub is_incomplete: bool,
}

impl ProcessCode {
    pub fn all_mappings(&self, pid: Pid) -> impl Iterator<Item = Mmap<'_>> {
        let lines = self.maps.split(|&byte| byte == b'\n');
        lines.filter_map(move |line| procfs::parse_map(line, pid))
    }

    /// The address at which the kernel would increment the word at `offset` of a file: that of its
    /// first private and writable mapping.
    pub fn first_writable_address(&self, path: &[u8], offset: u64) -> Option<u64> {
        let maps_it = |map: &Mmap| {
            without_deleted(map.path) == path
                && map.protection & map_bits::WRITE != 0
                && offset.checked_sub(map.file_offset).is_some_and(|within| within < map.len)
        };
        self.all_mappings(Pid::NONE).find(maps_it).map(|map| map.start + offset - map.file_offset)
    }
}

pub fn without_deleted(path: &[u8]) -> &[u8] {
    path.strip_suffix(b" (deleted)").unwrap_or(path)
}

/// Whether a path is that of an ordinary file, as opposed to a device or shared memory.
pub fn is_ordinary(path: &[u8]) -> bool {
    let others: [&[u8]; 4] = [b"//", b"/dev/zero", b"/SYSV", b"/anon_hugepage"];
    path.starts_with(b"/") && !others.iter().any(|prefix| path.starts_with(prefix))
}

/// Opens a path as a process sees it, or failing that as the recorder does, if `is_it` accepts the
/// file.
fn open_in_root(pid: Pid, path: &[u8], is_it: impl Fn(&File) -> bool) -> Option<File> {
    let rooted = [format!("/proc/{}/root", pid.0).as_bytes(), path].concat();
    let open = |path: &[u8]| open_regular(OsStr::from_bytes(path).as_ref()).ok().filter(&is_it);
    open(&rooted).or_else(|| open(path))
}

fn has_identity(file: &File, identity: FileIdentity) -> bool {
    match identity {
        FileIdentity::Inode { inode, .. } => file.metadata().is_ok_and(|it| it.ino() == inode),
        FileIdentity::Build(id) => Image::new(file).is_some_and(|it| it.build_id() == Some(id)),
    }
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
        let user = Mapper { pid: map.pid, addresses: map.start..map.start + map.len };
        let path = without_deleted(map.path);
        let by_name = || open_in_root(map.pid, path, |file| has_identity(file, map.identity));
        let file = open_regular(&user.mapped_file()).ok().or_else(by_name)?;
        Some(Self { version: FileVersion::of(&file)?, file, path: path.into(), user: Some(user) })
    }

    /// A file that a process has mapped according to the side-band, but no longer maps.
    pub fn once_mapped_by(pid: Pid, CodeFile { path, identity }: &CodeFile) -> Option<Self> {
        let path = without_deleted(path);
        let file = open_in_root(pid, path, |file| has_identity(file, *identity))?;
        Some(Self { version: FileVersion::of(&file)?, file, path: path.into(), user: None })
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

/// The code that a process has mapped, and the files of that code.
pub fn of_process(pid: Pid) -> (ProcessCode, Vec<MappedFile>) {
    let with_maps = |tid| Some((tid, maps_of(tid)?));
    let found = with_maps(pid.main_thread())
        .or_else(|| procfs::threads(pid).into_iter().find_map(with_maps));
    let Some((thread, maps)) = found else {
        let is_denied = procfs::maps(&[pid.main_thread()]).is_none() && !procfs::has_ended(pid);
        return (ProcessCode { is_incomplete: is_denied, ..ProcessCode::default() }, Vec::new());
    };
    let code = ProcessCode { thread: Some(thread), maps, ..ProcessCode::default() };
    let (mut mappings, mut files, mut unopened) = (Vec::new(), Vec::new(), Vec::new());
    let executable = code.all_mappings(Pid(thread.0)).filter(Mmap::is_executable);
    for map in executable.filter(|map| is_ordinary(map.path)) {
        let Some(file) = MappedFile::of_mapping(&map) else {
            unopened.push(map.start);
            continue;
        };
        mappings.push(CodeMapping {
            path: file.path.clone(),
            version: file.version,
            addresses: map.start..map.start + map.len,
            bias: map.start.wrapping_sub(map.file_offset),
        });
        files.push(file);
    }
    // It is no failure if the file has been unmapped meanwhile.
    let is_incomplete = !unopened.is_empty() && {
        let later = ProcessCode { maps: maps_of(thread).unwrap_or_default(), ..Default::default() };
        later.all_mappings(pid).any(|map| unopened.contains(&map.start))
    };
    (ProcessCode { mappings, is_incomplete, ..code }, files)
}

/// The inode numbers of the files that any of `processes` has mapped as code. `None` if the recorder
/// may not read other users' mappings. The few that a security module hides from root are left out.
pub fn inodes_of_code(processes: impl Iterator<Item = Pid>) -> Option<HashSet<u64>> {
    let mut inodes = HashSet::default();
    for pid in processes {
        let Some(maps) = procfs::maps(&[pid.main_thread()]) else {
            (rustix::process::geteuid().is_root() || procfs::has_ended(pid)).then_some(())?;
            continue;
        };
        for map in (ProcessCode { maps, ..ProcessCode::default() }).all_mappings(pid) {
            if let (true, FileIdentity::Inode { inode, .. }) = (map.is_executable(), map.identity) {
                inodes.insert(inode);
            }
        }
    }
    Some(inodes)
}

/// A program, and the libraries that it starts with.
pub fn of_program(program: &Path) -> Vec<MappedFile> {
    startup::files_of(program).iter().filter_map(|path| MappedFile::at(path)).collect()
}
