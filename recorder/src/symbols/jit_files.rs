//! Finds a process's JIT map and dump, and rejects files that the process did not write.
//!
//! The process whose JIT compiler should have written a file is called its author.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use foldhash::HashMap;

use super::image::reopen_regular;
use super::jit::{Author, Finder, Rejection};
use super::{Dso, Symbols};
use crate::format::Pid;
use crate::host::procfs;
use crate::host::root::Root;

const MAX_AUTHORS: usize = 4096;
/// How often a process is read from /proc at most, by the recording's clock. A compiler can map
/// code thousands of times a second.
const REFRESH_NS: u64 = 1_000_000_000;
/// The slack when a process's start time is compared with the time of its first JIT mapping. A
/// process that was already running is described a moment after the recording starts.
const START_SLACK_NS: u64 = 2_000_000_000;
/// A time that `Provenance::wall_time_of` takes for the start of the recording.
const RECORDING_START: u64 = 0;

/// The processes that recently mapped JIT code, each with the time when it was read from /proc. A
/// process may have ended by the time that its files are needed. When `newer` is full, it replaces
/// `older`.
#[derive(Default)]
pub struct Authors {
    newer: HashMap<Pid, (Author, u64)>,
    older: HashMap<Pid, (Author, u64)>,
}

impl Authors {
    pub fn remember(&mut self, pid: Pid, time: u64) {
        if self.newer.get(&pid).is_some_and(|(_, since)| time.abs_diff(*since) < REFRESH_NS) {
            return;
        }
        if self.newer.len() == MAX_AUTHORS {
            self.older = std::mem::take(&mut self.newer);
        }
        if let Some(author) = Author::running(pid) {
            self.newer.insert(pid, (author, time));
        }
    }

    fn get(&self, pid: Pid) -> Option<Author> {
        Some(self.newer.get(&pid).or(self.older.get(&pid))?.0)
    }
}

pub struct JitFiles<'a> {
    pub symbols: &'a Symbols,
    pub dso: &'a Dso,
    pub pid: Pid,
}

impl JitFiles<'_> {
    /// Opens `inside` in the process's root, or else `outside` in recorder's, whichever passes the
    /// author's check. With `--symfs` the files are copies, whose owners and times mean nothing, so
    /// they are not checked.
    fn first_trusted(
        &self,
        inside: Option<&Path>,
        outside: &Path,
    ) -> Result<Option<File>, Rejection> {
        if let Some(symfs) = &self.symbols.sources.symfs {
            return Ok(open_in(Root::at(symfs).ok(), outside));
        }
        let inside = inside.and_then(|path| open_in(Root::of(self.pid).ok(), path));
        let outside = || open_in(Root::at(Path::new("/")).ok(), outside);
        let mut first_rejection = None;
        for file in inside.into_iter().chain(std::iter::once_with(outside).flatten()) {
            let Ok(metadata) = file.metadata() else { continue };
            let Some(author) = self.author() else { break };
            match author.check(&metadata) {
                Ok(()) => return Ok(Some(file)),
                Err(reason) => first_rejection = first_rejection.or(Some(reason)),
            }
        }
        first_rejection.map_or(Ok(None), Err)
    }

    /// What is known of the process. `None` if another process has reused the pid since the
    /// recording, so that files with this pid are no longer the recorded process's.
    fn author(&self) -> Option<Author> {
        let Symbols { provenance, authors, .. } = self.symbols;
        let running = Author::running(self.pid);
        let mapped_ns = provenance.wall_time_of(self.dso.first_mapped.unwrap_or(RECORDING_START));
        if !provenance.is_live()
            && let Some((started, mapped)) = running.and_then(|it| it.started_ns).zip(mapped_ns)
            && started > mapped.saturating_add(START_SLACK_NS)
        {
            return None;
        }
        if let Some(author) = running.or(authors.get(self.pid)) {
            return Some(author);
        }
        // The process has ended, so its user is unknown, and only the recording can say when it
        // started. If symbols were embedded while recording, a file from before then has had its
        // chance while the process could still be checked, so only a newer file is accepted now.
        let was_checked = !provenance.is_live() && self.symbols.had_names_recorded();
        let started = self.dso.compiler.started.or(was_checked.then_some(RECORDING_START));
        Some(Author { user: None, started_ns: started.and_then(|it| provenance.wall_time_of(it)) })
    }
}

/// Opens a regular file under `root`. It must not itself be a symlink, since that could make
/// recorder, as root, print the text of a file that the link's owner may not read.
fn open_in(root: Option<Root>, path: &Path) -> Option<File> {
    reopen_regular(&root?.locate(path).ok()?).ok()
}

impl Finder for JitFiles<'_> {
    /// A process in a pid namespace names its map after its pid in that namespace.
    fn map(&self) -> Result<Option<File>, Rejection> {
        let path = |pid: Pid| format!("/tmp/perf-{}.map", pid.0);
        let inside = procfs::status(self.pid.main_thread()).map(|it| path(it.innermost_pid));
        self.first_trusted(inside.as_deref().map(Path::new), path(self.pid).as_ref())
    }

    fn dump(&self, path: &[u8]) -> Result<Option<File>, Rejection> {
        let path = Path::new(OsStr::from_bytes(path));
        self.first_trusted(Some(path), path)
    }
}
