//! Fetches files from debuginfod servers, through elfutils' client, which also keeps them in a cache.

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
    /// For all requests together.
    time_left: Cell<Duration>,
    answers: RefCell<HashMap<(BuildId, Artifact), Option<PathBuf>>>,
    has_fetched: Cell<bool>,
    /// What the client said of the last request that failed.
    last_error: RefCell<String>,
}

impl Debuginfod {
    /// Without `urls`, they are those of the environment.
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

    /// Where the file is now.
    pub fn fetch(&self, id: BuildId, artifact: Artifact) -> Option<PathBuf> {
        let mut answers = self.answers.borrow_mut();
        if answers.len() == MAX_REMEMBERED {
            answers.clear();
        }
        let answer = answers.entry((id, artifact)).or_insert_with_key(|(_, it)| self.ask(id, it));
        answer.clone()
    }

    fn ask(&self, id: BuildId, artifact: &Artifact) -> Option<PathBuf> {
        let (kind, path) = match artifact {
            _ if self.time_left.get().is_zero() => return None,
            Artifact::Binary => ("executable", None),
            Artifact::DebugFile => ("debuginfo", None),
            Artifact::Source(path) => ("source", Some(path.starts_with('/').then_some(path)?)),
        };
        let mut command = Command::new(CLIENT);
        command.arg(kind).arg(id.to_string()).args(path).env(URLS_VARIABLE, &self.urls);
        // Either would fill a pipe that is read only at the end.
        command.env_remove("DEBUGINFOD_PROGRESS").env_remove("DEBUGINFOD_VERBOSE");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (start, mut client) = (Instant::now(), command.spawn().ok()?);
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

/// The client's exit status does not tell a file that the servers lack from a server that is out of
/// reach. So its own words are shown if no request at all has succeeded.
impl Drop for Debuginfod {
    fn drop(&mut self) {
        let error = self.last_error.get_mut();
        if !self.has_fetched.get() && !error.is_empty() {
            warn!("debuginfod at {} gave no file ({error}); check the address", self.urls);
        }
    }
}
