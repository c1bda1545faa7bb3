//! `--runtimes`: makes Node and Java write perf maps for their JIT code, and removes those files
//! afterwards.

mod environment;
mod jvm;
mod leftovers;
mod node_log;
mod sigquit;
mod tmp;

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::info;

pub use environment::Variable;
use jvm::Jvm;
use leftovers::Leftovers;
use tmp::Tmp;

use super::workload::Workload;
use crate::format::Pid;
use crate::plan::options::{Options, Tasks};
use crate::symbols::image::{Image, open_regular};
use crate::symbols::jit::Runtime;

/// Each request makes a JVM walk all its compiled code, so the pause between requests keeps
/// doubling.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What the pipeline needs for `--runtimes`.
#[derive(Clone)]
pub struct JitSetup {
    /// Set if the recorded runtimes were started with our options.
    pub launched: Option<Launched>,
    /// Whether JVMs are asked for their maps, so that their code may get symbols later.
    pub awaits_jvms: bool,
}

enum Message {
    Launched(Leftovers),
    /// The sender is dropped once the JVMs have answered.
    RequestFinalMaps(Sender<()>),
    Stop,
}

/// Lets the pipeline report each recorded process that turns out to be a runtime.
#[derive(Clone)]
pub struct Launched(Sender<Message>);

impl Launched {
    pub fn add(&self, pid: Pid, runtime: Runtime) {
        if matches!(runtime, Runtime::Node | Runtime::Java)
            && let Some(leftovers) = Leftovers::track(pid, runtime)
        {
            let _ = self.0.send(Message::Launched(leftovers));
        }
    }
}

/// The variables to set in the command's environment.
pub fn environment(options: &Options) -> Vec<Variable> {
    if !options.launches_runtimes() {
        return Vec::new();
    }
    let variables = environment::variables(std::env::var_os);
    for (name, value) in &variables {
        info!("the command gets {name}='{}'", value.display());
    }
    variables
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
        let named = match &options.target.tasks {
            Tasks::Running { processes, .. } => &processes[..],
            _ => &[],
        };
        let jvms = Vec::from_iter(named.iter().filter_map(|&pid| Jvm::named(pid)));
        let (messages, inbox) = channel();
        let launched = options.launches_runtimes().then(|| Launched(messages.clone()));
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
        let setup = JitSetup { awaits_jvms: launched.is_some() || !jvms.is_empty(), launched };
        let watcher =
            Watcher { jvms, leftovers: Vec::new(), node_command: node_command.map(Workload::pid) };
        let thread =
            thread::Builder::new().name("runtimes".into()).spawn(move || watcher.run(&inbox));
        let thread = thread.context("cannot start a thread; check `ulimit -u`")?;
        Ok(Some(Self { setup, messages, thread: Some(thread) }))
    }

    /// Returns once the JVMs that still run have written their maps again.
    pub fn request_final_maps(&mut self) {
        let (asking, done) = channel();
        let _ = self.messages.send(Message::RequestFinalMaps(asking));
        let _ = done.recv();
    }
}

impl Drop for JitRuntimes {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The state of the thread that asks JVMs for their maps and removes leftover files.
struct Watcher {
    jvms: Vec<Jvm>,
    leftovers: Vec<Leftovers>,
    /// The command, if it is Node itself.
    node_command: Option<Pid>,
}

impl Watcher {
    fn run(mut self, inbox: &Receiver<Message>) {
        let mut next_request = Some(Instant::now());
        let mut pause = FIRST_PAUSE;
        loop {
            if next_request.is_some_and(|due| due <= Instant::now()) {
                self.ask();
                next_request = Some(Instant::now() + pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
            let now = Instant::now();
            self.leftovers.retain_mut(|it| it.next_check > now || it.check());
            let due = self.leftovers.iter().map(|it| it.next_check).chain(next_request).min();
            let wait = due.map_or(LONGEST_PAUSE, |due| due.saturating_duration_since(now));
            match inbox.recv_timeout(wait) {
                Ok(Message::Launched(leftovers)) => self.add(leftovers),
                Ok(Message::RequestFinalMaps(_asking)) => {
                    self.ask();
                    next_request = None;
                }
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
        if new.runtime == Runtime::Java {
            self.jvms.push(Jvm::launched(new.pid, new.tmp.clone()));
        }
        if Some(new.pid) != self.node_command {
            new.warn_if_log_is_printed();
        }
        self.leftovers.push(new);
    }

    fn ask(&mut self) {
        self.jvms.retain_mut(Jvm::ask_for_map);
    }
}
