//! Temporary cgroups. Create one before the processes in it, so that it is dropped after them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::host;
use crate::process::wait_until;

pub struct Cgroup {
    /// The path below the cgroup2 mount, without a leading slash.
    pub name: String,
    pub dir: PathBuf,
}

impl Cgroup {
    /// Skips the test where there is no writable cgroup2 mount.
    pub fn create(label: &str) -> Option<Self> {
        let name = format!("recorder-test-{}-{label}", std::process::id());
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some("cgroup2"));
        let dir = mount.and_then(|line| Some(PathBuf::from(line.split(' ').nth(1)?).join(&name)));
        let dir = dir.filter(|dir| fs::create_dir(dir).is_ok());
        if dir.is_none() {
            host::skip("needs a writable cgroup2 mount");
        }
        Some(Self { name, dir: dir? })
    }

    pub fn id(&self) -> u64 {
        self.dir.metadata().unwrap().ino()
    }

    /// Removes and recreates the cgroup, as a service restart does. Waits until it is empty.
    pub fn recreate(&self) {
        wait_until("the cgroup is empty", || fs::remove_dir(&self.dir).is_ok());
        fs::create_dir(&self.dir).unwrap();
    }

    /// Moves a process in, with all its threads.
    pub fn add(&self, pid: u64) {
        fs::write(self.dir.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.dir);
    }
}
