//! A process's /tmp, where runtimes write their perf maps. The process's user controls the names
//! and symlinks there, so every file operation is done with that user's credentials.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustix::fs::{Mode, OFlags};

use crate::format::Pid;
use crate::host::procfs;
use crate::host::root::Root;
use crate::host::users::Credentials;

const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// The recorder's own /tmp. Most processes share it, and so need no descriptor of their own.
static OWN_TMP: LazyLock<Option<Arc<File>>> = LazyLock::new(|| {
    Root::at("/".as_ref()).and_then(|it| it.directory("/tmp".as_ref())).ok().map(Arc::new)
});

#[derive(Clone)]
pub struct Tmp {
    /// An open descriptor, which stays usable after the process and its container have gone.
    dir: Arc<File>,
    pub user: Credentials,
    /// The process's pid in its own pid namespace.
    pub inner_pid: Pid,
}

pub fn is_same_file(a: &File, b: &File) -> bool {
    let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino())).ok();
    identity(a) == identity(b)
}

impl Tmp {
    /// `None` if the process has gone.
    pub fn of(pid: Pid) -> Option<Self> {
        let status = procfs::status(pid.main_thread())?;
        let dir = Root::of(pid).ok()?.directory("/tmp".as_ref()).ok()?;
        let shared = OWN_TMP.clone().filter(|own| is_same_file(own, &dir));
        let dir = shared.unwrap_or_else(|| Arc::new(dir));
        Some(Self { dir, user: status.effective, inner_pid: status.innermost_pid })
    }

    /// For a process that exited before it could be examined. It most likely had the recorder's own
    /// /tmp, user and pid namespace.
    pub fn presumed(pid: Pid) -> Option<Self> {
        Some(Self { inner_pid: pid, ..Self::of(Pid::own())? })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        procfs::path_of(&*self.dir).join(name)
    }

    pub fn map(&self) -> PathBuf {
        self.path(&format!("perf-{}.map", self.inner_pid.0))
    }

    /// Creates the map, or changes its mode, so that only its owner can read it.
    ///
    /// A map contains addresses, symbols and paths. Runtimes create it world-readable, but keep the
    /// mode of an existing file. Another user's file in its place is removed, if the process's user
    /// may do that.
    pub fn make_map_private(&self) -> io::Result<()> {
        let path = self.map();
        self.user.act(|| {
            let replace =
                |error| std::fs::remove_file(&path).map_or(Err(error), |()| open_or_create(&path));
            Ok(rustix::fs::fchmod(open_or_create(&path).or_else(replace)?, PRIVATE)?)
        })
    }

    pub fn remove(&self, path: &Path) {
        let _ = self.user.act(|| std::fs::remove_file(path));
    }
}

/// Fails unless the file is a regular file that the calling thread's user owns.
fn open_or_create(path: &Path) -> io::Result<File> {
    let flags =
        OFlags::RDONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, PRIVATE)?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("another user's file is in the way"));
    }
    Ok(file)
}
