//! Fetches files from debuginfod servers, through elfutils' client, which also keeps them in a cache.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use log::warn;

use crate::format::side_band::BuildId;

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
    has_warned: Cell<bool>,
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
        let (answers, has_warned) = (RefCell::default(), Cell::new(false));
        Ok(Self { urls, time_left: time_limit.into(), answers, has_warned })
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
        command
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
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
        let (mut found, mut complaint) = (Vec::new(), String::new());
        client.stdout.take()?.read_to_end(&mut found).ok()?;
        client.stderr.take()?.read_to_string(&mut complaint).ok()?;
        let is_answer = complaint.is_empty() || complaint.contains("No such file");
        if found.is_empty() && !is_answer && !self.has_warned.replace(true) {
            warn!("debuginfod at {}: {}; check the address", self.urls, complaint.trim());
        }
        (!found.is_empty()).then(|| OsStr::from_bytes(found.trim_ascii_end()).into())
    }
}
