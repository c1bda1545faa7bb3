//! `--runtimes`: makes Node write a perf map for its JIT code, and removes those files
//! afterwards.

mod environment;
mod leftovers;
mod node_log;
mod tmp;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::info;

pub use environment::Variable;
use leftovers::Leftovers;
use tmp::Tmp;

use super::workload::Workload;
use crate::format::Pid;
use crate::plan::options::Options;
use crate::symbols::image::{Image, open_regular};
use crate::symbols::jit::Runtime;

const NODE_OPTIONS: &str = "NODE_OPTIONS";

/// What the pipeline needs for `--runtimes`.
#[derive(Clone)]
pub struct JitSetup {
    /// Set if the recorded runtimes were started with our options.
    pub launched: Option<Launched>,
}

enum Message {
    Launched(Leftovers),
    Stop,
}

/// Lets the pipeline report each recorded process that turns out to be a runtime, and how far it has
/// got.
#[derive(Clone)]
pub struct Launched {
    messages: Sender<Message>,
    progress: Arc<AtomicU64>,
}

impl Launched {
    pub fn add(&self, pid: Pid, runtime: Runtime) {
        if runtime == Runtime::Node
            && let Some(leftovers) = Leftovers::track(pid)
        {
            let _ = self.messages.send(Message::Launched(leftovers));
        }
    }

    /// The records up to `time`, by the monotonic clock, have been processed.
    pub fn advance_to(&self, time: u64) {
        self.progress.store(time, Ordering::Relaxed);
    }
}

/// The variables to set in the command's environment.
pub fn environment(options: &Options) -> Vec<Variable> {
    if !options.launches_runtimes() {
        return Vec::new();
    }
    let value = environment::node_options(std::env::var_os(NODE_OPTIONS));
    info!("the command gets {NODE_OPTIONS}='{}'", value.display());
    vec![(NODE_OPTIONS, value)]
}

/// The command's arguments, with any that Node needs in addition.
pub fn command(options: &Options) -> Vec<OsString> {
    if options.launches_runtimes() {
        node_log::with_log_redirected(&options.command)
    } else {
        options.command.clone()
    }
}

fn is_node(program: &Path) -> bool {
    let image = open_regular(program).ok().and_then(|file| Image::new(&file));
    image.is_some_and(|image| Runtime::of_image(&image) == Some(Runtime::Node))
}

/// Owns the thread that watches the runtimes. Dropping it removes their files.
pub struct JitRuntimes {
    pub setup: JitSetup,
    messages: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl JitRuntimes {
    /// `None` without `--runtimes`. `paused` is the command, which has not done its exec yet.
    pub fn start(options: &Options, paused: Option<&Workload>) -> Result<Option<Self>> {
        if !options.runtimes {
            return Ok(None);
        }
        let (messages, inbox) = channel();
        let progress = Arc::<AtomicU64>::default();
        let launched = (options.launches_runtimes())
            .then(|| Launched { messages: messages.clone(), progress: Arc::clone(&progress) });
        // If the command itself is Node, we know that before it runs, so there is no race for its
        // map.
        let node_command = paused.filter(|paused| launched.is_some() && is_node(&paused.program));
        if let Some((launched, paused)) = launched.as_ref().zip(node_command) {
            Tmp::of(paused.pid()).map_or(Ok(()), |tmp| tmp.make_map_private()).with_context(|| {
                format!(
                    "--runtimes: Node would abort, since it cannot write /tmp/perf-{}.map; make /tmp \
                     writable, or try again",
                    paused.pid().0
                )
            })?;
            launched.add(paused.pid(), Runtime::Node);
        }
        let setup = JitSetup { launched };
        let watcher = Watcher {
            leftovers: Vec::new(),
            node_command: node_command.map(Workload::pid),
            progress,
        };
        let thread =
            thread::Builder::new().name("runtimes".into()).spawn(move || watcher.run(&inbox));
        let thread = thread.context("cannot start a thread; check `ulimit -u`")?;
        Ok(Some(Self { setup, messages, thread: Some(thread) }))
    }
}

impl Drop for JitRuntimes {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The state of the thread that removes leftover files.
struct Watcher {
    leftovers: Vec<Leftovers>,
    /// The command, if it is Node itself.
    node_command: Option<Pid>,
    /// See [`Launched::advance_to`].
    progress: Arc<AtomicU64>,
}

impl Watcher {
    fn run(mut self, inbox: &Receiver<Message>) {
        loop {
            let now = Instant::now();
            let progress = self.progress.load(Ordering::Relaxed);
            self.leftovers.retain_mut(|it| it.next_check > now || it.check(progress));
            let due = self.leftovers.iter().map(|it| it.next_check).min();
            let wait = due.map_or(Duration::MAX, |due| due.saturating_duration_since(now));
            match inbox.recv_timeout(wait) {
                Ok(Message::Launched(leftovers)) => self.add(leftovers),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// A runtime can be reported twice, for example for its executable and for its library.
    fn add(&mut self, new: Leftovers) {
        if self.leftovers.iter().any(|known| known.is_same_runtime(&new)) {
            return new.keep_files();
        }
        if Some(new.pid) != self.node_command {
            new.warn_if_log_is_printed();
        }
        self.leftovers.push(new);
    }
}
