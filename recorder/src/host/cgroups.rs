//! The cgroup hierarchy that perf events belong to.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::privileges::remedy;
use crate::format::Pid;
use crate::near_misses::nearest;

pub struct Hierarchy {
    mount: PathBuf,
    /// The perf_event controller has a version 1 mount, so its ids are not those of version 2.
    pub is_legacy: bool,
}

/// An open cgroup directory, and the path that it had when it was opened.
pub struct OpenCgroup {
    path: PathBuf,
    pub dir: File,
}

impl OpenCgroup {
    pub fn id(&self) -> Option<u64> {
        self.dir.metadata().ok().map(|dir| dir.ino())
    }

    /// If this cgroup was removed and another was made at the same path, opens the new one.
    pub fn successor(&self) -> Option<Self> {
        let is_same = self.path.metadata().ok()?.ino() == self.id()?;
        if is_same {
            return None;
        }
        let dir = File::open(&self.path).ok()?;
        Some(Self { path: self.path.clone(), dir })
    }
}

/// The kernel writes spaces, tabs, line ends and backslashes in a mount point as `\ooo`, in octal.
fn unescape(path: &[u8]) -> PathBuf {
    let mut parts = path.split(|&byte| byte == b'\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.extend(str::from_utf8(digits).ok().and_then(|it| u8::from_str_radix(it, 8).ok()));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

impl Hierarchy {
    pub fn find() -> Result<Self> {
        let mounts = fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
        let candidates = mounts.split(|&byte| byte == b'\n').filter_map(Self::of_mount);
        candidates
            .min_by_key(|found| !found.is_legacy)
            .context("no cgroup hierarchy is mounted; mount cgroup2 on /sys/fs/cgroup")
    }

    /// Parses a line of /proc/self/mounts. `None` unless it is a hierarchy that perf events can
    /// use.
    fn of_mount(line: &[u8]) -> Option<Self> {
        let mut columns = line.split(|&byte| byte == b' ').skip(1);
        let (mount, kind, options) = (columns.next()?, columns.next()?, columns.next()?);
        let has_perf_event = options.split(|&byte| byte == b',').any(|it| it == b"perf_event");
        let is_legacy = kind == b"cgroup" && has_perf_event;
        (is_legacy || kind == b"cgroup2").then(|| Self { mount: unescape(mount), is_legacy })
    }

    /// The index of the perf_event controller among the kernel's controllers, which /proc/cgroups
    /// lists in order.
    pub fn controller_index() -> Option<u64> {
        let controllers = fs::read_to_string("/proc/cgroups").ok()?;
        let mut rows = controllers.lines().filter(|line| !line.starts_with('#'));
        rows.position(|row| row.starts_with("perf_event\t")).map(|index| index as u64)
    }

    /// The directory of a cgroup. `name` is as in /proc/PID/cgroup, or the directory's full path.
    pub fn dir(&self, name: &str) -> Result<PathBuf> {
        let relative = Path::new(name)
            .strip_prefix(&self.mount)
            .unwrap_or(Path::new(name.trim_start_matches('/')));
        let dir = self.mount.join(relative);
        let device =
            |path: &Path| path.metadata().ok().filter(fs::Metadata::is_dir).map(|dir| dir.dev());
        ensure!(
            !name.is_empty() && device(&dir) == device(&self.mount),
            "{}",
            self.not_found_message(name)
        );
        Ok(dir)
    }

    fn not_found_message(&self, name: &str) -> String {
        let known = self.walk().into_iter().map(|(_, path)| path.to_string_lossy().into_owned());
        let hint = match nearest(&format!("/{}", name.trim_start_matches('/')), known) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => "/proc/PID/cgroup names the cgroup of a process".into(),
        };
        format!("there is no cgroup `{name}` under {}; {hint}", self.mount.display())
    }

    /// A cgroup's path from the root.
    pub fn canonical_path(&self, name: &str) -> Result<String> {
        let dir = self.dir(name)?.canonicalize()?;
        let path = Path::new("/").join(dir.strip_prefix(self.mount.canonicalize()?)?);
        Ok(path.to_string_lossy().into())
    }

    /// Whether the mount is of the whole hierarchy, which in a container it seldom is.
    pub fn shows_root(&self) -> bool {
        self.mount.metadata().is_ok_and(|dir| dir.ino() == 1)
    }

    pub fn open(&self, name: &str) -> Result<OpenCgroup> {
        let path = self.dir(name)?;
        let dir = File::open(&path).with_context(|| {
            format!("cannot open the cgroup `{name}`; {}", remedy("CAP_DAC_READ_SEARCH"))
        })?;
        Ok(OpenCgroup { path, dir })
    }

    /// The processes in a cgroup and in its descendants.
    pub fn processes(&self, name: &str) -> Vec<Pid> {
        let Ok(mount) = self.dir(name) else { return Vec::new() };
        let subtree = Self { mount, ..*self };
        let mut found = Vec::new();
        for (_, path) in subtree.walk() {
            let dir = subtree.mount.join(path.strip_prefix("/").unwrap_or(&path));
            let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            found.extend(listed.lines().flat_map(str::parse).map(Pid));
        }
        found
    }

    /// The id and path of every cgroup. An id is the inode number of the cgroup's directory.
    pub fn walk(&self) -> Vec<(u64, PathBuf)> {
        let mut found = Vec::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(relative) = pending.pop() {
            let dir = self.mount.join(&relative);
            if let Ok(metadata) = dir.metadata() {
                found.push((metadata.ino(), Path::new("/").join(&relative)));
            }
            let children = fs::read_dir(dir).into_iter().flatten().flatten();
            let children =
                children.filter(|child| child.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(children.map(|child| relative.join(child.file_name())));
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_escape_in_a_mount_point_is_undone() {
        let found = Hierarchy::of_mount(br"none /a\040b\011c\012d\134040 cgroup2 rw 0 0").unwrap();
        assert_eq!(found.mount, Path::new("/a b\tc\nd\\040"));
        assert!(Hierarchy::of_mount(b"none /cpu cgroup rw,cpu 0 0").is_none());
    }
}
