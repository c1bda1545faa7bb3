//! The files that runtimes write because of our options.

use std::fs;
use std::path::PathBuf;

use foldhash::{HashMap, HashSet};

use crate::format::Pid;
use crate::host::procfs;
use crate::symbols::jit::Runtime;

#[derive(Default)]
pub struct Leftovers {
    /// For each process, the folder in which Node starts a log beside its map.
    folders: HashMap<Pid, Option<PathBuf>>,
    /// Those that had ended at the last look.
    ended: HashSet<Pid>,
}

impl Leftovers {
    /// Returns whether the process is new, and one that has our options.
    pub fn expect(&mut self, pid: Pid, runtime: Runtime) -> bool {
        let folder = || fs::read_link(format!("/proc/{}/cwd", pid.0)).unwrap_or(".".into());
        let is_new =
            matches!(runtime, Runtime::Node | Runtime::Java) && !self.folders.contains_key(&pid);
        if is_new {
            self.folders.insert(pid, (runtime == Runtime::Node).then(folder));
        }
        is_new
    }

    /// A process's files outlast it by one call, so that they have been read.
    pub fn remove_those_of_ended(&mut self) {
        let due = std::mem::take(&mut self.ended);
        self.remove(&due);
        self.ended.extend(self.folders.keys().filter(|pid| !procfs::exists(pid.main_thread())));
    }

    pub fn remove_all(&mut self) {
        self.remove(&self.folders.keys().copied().collect());
    }

    fn remove(&mut self, pids: &HashSet<Pid>) {
        let mut folders = HashSet::default();
        for pid in pids {
            let _ = fs::remove_file(format!("/tmp/perf-{}.map", pid.0));
            // It may have left the folder that it started in.
            folders.extend(
                self.folders.remove(pid).flatten().into_iter().flat_map(|it| [it, ".".into()]),
            );
        }
        for entry in folders.iter().flat_map(fs::read_dir).flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .and_then(writer_of_log)
                .is_some_and(|pid| pids.contains(&pid))
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// V8 calls its log `isolate-ADDRESS-PID-v8.log`.
fn writer_of_log(name: &str) -> Option<Pid> {
    let (_, pid) = name.strip_prefix("isolate-0x")?.strip_suffix("-v8.log")?.split_once('-')?;
    pid.parse().ok().map(Pid)
}
