//! Resolves paths as another process sees them, without leaving that process's root.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use crate::format::Pid;

/// A directory that acts as `/`. No link under it can lead out of it, so a container cannot point
/// the recorder at the host's files.
pub struct Root(OwnedFd);

impl Root {
    pub fn at(dir: &Path) -> io::Result<Self> {
        Ok(Self(open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn of(pid: Pid) -> io::Result<Self> {
        Self::at(format!("/proc/{}/root", pid.0).as_ref())
    }

    /// An `O_PATH` descriptor of the file at `path`. If the last component is a symbolic link, the
    /// descriptor is of the link itself.
    pub fn locate(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::NOFOLLOW)
    }

    /// An `O_PATH` descriptor of a directory.
    pub fn directory(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::DIRECTORY)
    }

    fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        Ok(openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?.into())
    }
}
