//! Paths as another process sees them.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use crate::format::Pid;

/// A folder that stands for `/`. No link under it leads out of it, so a container cannot point the
/// recorder at the host's files.
pub struct Root(OwnedFd);

impl Root {
    pub fn at(folder: &Path) -> io::Result<Self> {
        Ok(Self(open(folder, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn of(pid: Pid) -> io::Result<Self> {
        Self::at(format!("/proc/{}/root", pid.0).as_ref())
    }

    /// An `O_PATH` descriptor of what has the name. If that is a link, it is not followed.
    pub fn locate(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::NOFOLLOW)
    }

    /// An `O_PATH` descriptor of a folder.
    pub fn folder(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::DIRECTORY)
    }

    fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        Ok(openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?.into())
    }
}
