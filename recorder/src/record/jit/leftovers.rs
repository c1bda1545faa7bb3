//! Removes the files that Node writes because of our options: its perf map, and
//! a log in its working directory, which contains heap addresses.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant, SystemTime};

use super::node_log;
use super::tmp::{Tmp, is_same_file};
use crate::format::Pid;
use crate::host::clock::Clock;
use crate::host::procfs;

/// A map is kept until the pipeline, which may lag, is this far past its process's exit.
const GRACE_NS: u64 = 5_000_000_000;
/// A process is checked again after half its age, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// With one of these among its arguments, the process would have written the file without us.
const OWN_MAP_OPTIONS: [&str; 2] = ["--perf-basic-prof", "--perf-basic-prof-only-functions"];
const OWN_LOG_OPTIONS: [&str; 8] = [
    "--no-logfile-per-isolate",
    "--prof",
    "--log-all",
    "--log-code",
    "--log-deopt",
    "--log-function-events",
    "--log-ic",
    "--log-maps",
];

/// The files of one runtime process. They are removed when this is dropped.
pub struct Leftovers {
    pub pid: Pid,
    tmp: Tmp,
    /// `None` until the process's arguments have been read, which is not possible during its exec.
    wanted: Option<Wanted>,
    /// Each worker thread starts a log in the working directory of that moment.
    working_dir: Option<WorkingDir>,
    seen: Instant,
    /// By the monotonic clock.
    ended: Option<u64>,
    pub next_check: Instant,
}

/// The files that the user asked for, and that are therefore kept.
#[derive(Clone, Copy, Default)]
struct Wanted {
    map: bool,
    log: bool,
}

struct WorkingDir {
    handle: File,
    /// The directory's mtime at the last search. `None` if that was so recent that a later change
    /// might not alter it.
    modified: Option<SystemTime>,
}

impl WorkingDir {
    fn at(path: &str) -> Option<Self> {
        let flags = libc::O_PATH | libc::O_DIRECTORY;
        let handle = File::options().read(true).custom_flags(flags).open(path).ok()?;
        Some(Self { handle, modified: None })
    }

    /// Removes the process's V8 logs. V8 keeps writing to a log that has been removed.
    fn remove_logs(&mut self, tmp: &Tmp) {
        let modified = self.handle.metadata().and_then(|metadata| metadata.modified()).ok();
        if modified.is_some() && modified == self.modified {
            return;
        }
        self.modified = modified.filter(|it| it.elapsed().is_ok_and(|age| age.as_secs() > 1));
        for entry in fs::read_dir(procfs::path_of(&self.handle)).into_iter().flatten().flatten() {
            if entry.file_name().to_str().and_then(writer_of_log) == Some(tmp.inner_pid) {
                tmp.remove(&entry.path());
            }
        }
    }
}

/// The pid in the name of a V8 log, which is `isolate-ADDRESS-PID-v8.log`.
fn writer_of_log(name: &str) -> Option<Pid> {
    let (_, pid) = name.strip_prefix("isolate-0x")?.strip_suffix("-v8.log")?.split_once('-')?;
    pid.parse().ok().map(Pid)
}

impl Leftovers {
    /// Call this as early in the process's life as possible, to create its map with private
    /// permissions before the runtime creates it.
    pub fn track(pid: Pid) -> Option<Self> {
        let tmp = match Tmp::of(pid) {
            Some(tmp) => {
                let _ = tmp.make_map_private();
                tmp
            }
            None => Tmp::presumed(pid)?,
        };
        let working_dir =
            WorkingDir::at(&format!("/proc/{}/cwd", pid.0)).or_else(|| WorkingDir::at("."));
        let now = Instant::now();
        let mut leftovers =
            Self { pid, tmp, wanted: None, working_dir, seen: now, ended: None, next_check: now };
        leftovers.read_arguments();
        Some(leftovers)
    }

    /// Whether `other` is the same runtime in the same process, and not a new process with its pid.
    pub fn is_same_runtime(&self, other: &Self) -> bool {
        self.pid == other.pid && (self.ended.is_none() || procfs::has_ended(other.pid))
    }

    pub fn warn_if_log_is_printed(&self) {
        if let Some(dir) = &self.working_dir
            && !self.wanted.unwrap_or_default().log
        {
            node_log::warn_if_printed(self.pid, &self.tmp, &procfs::path_of(&dir.handle));
        }
    }

    /// Drops this without removing the files.
    pub fn keep_files(mut self) {
        self.wanted = Some(Wanted { map: true, log: true });
    }

    fn read_arguments(&mut self) {
        let Some(arguments) = procfs::arguments(self.pid) else { return };
        let has_any = |options: &[&str]| {
            arguments.iter().any(|argument| options.contains(&&*argument.replace('_', "-")))
        };
        self.wanted =
            Some(Wanted { map: has_any(&OWN_MAP_OPTIONS), log: has_any(&OWN_LOG_OPTIONS) });
    }

    fn remove_logs(&mut self) {
        if let Some(dir) = &mut self.working_dir
            && !self.wanted.unwrap_or_default().log
        {
            dir.remove_logs(&self.tmp);
        }
    }

    /// Removes any new log. Returns whether the map is still needed by a pipeline that has processed
    /// the records up to `progress`, by the monotonic clock.
    pub fn check(&mut self, progress: u64) -> bool {
        let now = Instant::now();
        if let Some(ended) = self.ended {
            self.next_check = now + Duration::from_nanos(GRACE_NS / 2);
            return progress < ended + GRACE_NS;
        }
        if self.wanted.is_none() {
            self.read_arguments();
        }
        let has_ended = procfs::has_ended(self.pid);
        self.remove_logs();
        if has_ended {
            self.working_dir = None;
            self.ended = Some(Clock::MONOTONIC.now_ns());
            return true;
        }
        if let Some(known) = &mut self.working_dir
            && let Some(present) = WorkingDir::at(&format!("/proc/{}/cwd", self.pid.0))
            && !is_same_file(&known.handle, &present.handle)
        {
            *known = present;
        }
        self.next_check = now + ((now - self.seen) / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        true
    }
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        self.remove_logs();
        if !self.wanted.unwrap_or_default().map {
            self.tmp.remove(&self.tmp.map());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_map_stays_until_the_pipeline_has_passed_the_end_of_its_process() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut leftovers = Leftovers::track(Pid(child.id() as i32)).unwrap();
        let before_end = Clock::MONOTONIC.now_ns();
        child.wait().unwrap();
        assert!(leftovers.check(before_end) && leftovers.check(before_end + GRACE_NS));
        assert!(!leftovers.check(Clock::MONOTONIC.now_ns() + GRACE_NS));
    }
}
