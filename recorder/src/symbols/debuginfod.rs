//! Fetches files from debuginfod servers by running elfutils' client, which also caches them.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use log::{debug, warn};

use crate::format::side_band::BuildId;
use crate::text::printable;

const CLIENT: &str = "debuginfod-find";
const URLS_VARIABLE: &str = "DEBUGINFOD_URLS";
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_REMEMBERED: usize = 1 << 14;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Artifact {
    Binary,
    DebugFile,
    Source(String),
}

#[derive(Debug)]
pub struct Debuginfod {
    urls: String,
    /// What remains of the time limit, which all requests share.
    time_left: Cell<Duration>,
    /// The outcome of each earlier request, so that it is not repeated.
    answers: RefCell<HashMap<(BuildId, Artifact), Option<PathBuf>>>,
    has_fetched: Cell<bool>,
    /// The client's error message for the last request that failed.
    last_error: RefCell<String>,
}

impl Debuginfod {
    /// If `urls` is `None`, the servers are taken from `DEBUGINFOD_URLS`.
    pub fn new(urls: Option<&str>, time_limit: Duration) -> Result<Self> {
        let urls =
            urls.map_or_else(|| std::env::var(URLS_VARIABLE).unwrap_or_default(), Into::into);
        ensure!(
            !urls.trim().is_empty(),
            "--debuginfod has no server; pass --debuginfod=URL, or set {URLS_VARIABLE}"
        );
        Command::new(CLIENT).arg("--version").output().with_context(|| {
            format!(
                "--debuginfod needs {CLIENT}; install debuginfod, or elfutils-debuginfod-client"
            )
        })?;
        Ok(Self {
            urls,
            time_left: time_limit.into(),
            answers: RefCell::default(),
            has_fetched: Cell::new(false),
            last_error: RefCell::default(),
        })
    }

    /// Returns the path of the file in the client's cache.
    pub fn fetch(&self, id: BuildId, artifact: Artifact) -> Option<PathBuf> {
        let mut answers = self.answers.borrow_mut();
        if answers.len() == MAX_REMEMBERED {
            answers.clear();
        }
        let answer =
            answers.entry((id, artifact)).or_insert_with_key(|(_, it)| self.run_client(id, it));
        answer.clone()
    }

    fn run_client(&self, id: BuildId, artifact: &Artifact) -> Option<PathBuf> {
        if self.time_left.get().is_zero() {
            return None;
        }
        let (kind, path) = match artifact {
            Artifact::Binary => ("executable", None),
            Artifact::DebugFile => ("debuginfo", None),
            Artifact::Source(path) if path.starts_with('/') => ("source", Some(path)),
            Artifact::Source(_) => return None,
        };
        let mut command = Command::new(CLIENT);
        command.arg(kind).arg(id.to_string()).args(path).env(URLS_VARIABLE, &self.urls);
        // Either variable would make the client fill a pipe that is only read after it exits.
        command.env_remove("DEBUGINFOD_PROGRESS").env_remove("DEBUGINFOD_VERBOSE");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let start = Instant::now();
        let mut client = command.spawn().ok()?;
        while matches!(client.try_wait(), Ok(None)) && start.elapsed() < self.time_left.get() {
            std::thread::sleep(POLL_INTERVAL);
        }
        self.time_left.set(self.time_left.get().saturating_sub(start.elapsed()));
        if matches!(client.try_wait(), Ok(None)) {
            let _ = client.kill().and_then(|()| client.wait());
            warn!(
                "debuginfod has used up its time, so nothing more is fetched; raise \
                 --debuginfod-timeout"
            );
            return None;
        }
        let output = client.wait_with_output().ok()?;
        if !output.status.success() {
            let error = printable(output.stderr.trim_ascii());
            debug!("debuginfod has no {kind} for {id}: {error}");
            self.last_error.replace(error.into());
            return None;
        }
        self.has_fetched.set(true);
        Some(OsStr::from_bytes(output.stdout.trim_ascii_end()).into())
    }
}

/// The client's exit status is the same for a missing file and for an unreachable server. So if no
/// request has succeeded, its error message is shown.
impl Drop for Debuginfod {
    fn drop(&mut self) {
        let error = self.last_error.get_mut();
        if !self.has_fetched.get() && !error.is_empty() {
            warn!("debuginfod at {} gave no file ({error}); check the address", self.urls);
        }
    }
}
