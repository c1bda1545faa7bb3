//! `--runtimes`: has Node and Java describe their code, and clears away what they write for it.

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

/// Each request has a JVM go through all its code, so they come less and less often.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// What the pipeline needs for `--runtimes`.
#[derive(Clone)]
pub struct JitSetup {
    /// If the runtimes among the recorded processes were started with our options.
    pub launched: Option<Launched>,
    pub awaits_jvms: bool,
}

enum Message {
    Launched(Leftovers),
    /// The sender is dropped once the JVMs have answered.
    AskALastTime(Sender<()>),
    Stop,
}

/// Is told of each process that turns out to be a runtime.
#[derive(Clone)]
pub struct Launched(Sender<Message>);

impl Launched {
    pub fn add(&self, pid: Pid, runtime: Runtime) {
        if matches!(runtime, Runtime::Node | Runtime::Java)
            && let Some(leftovers) = Leftovers::expect(pid, runtime)
        {
            let _ = self.0.send(Message::Launched(leftovers));
        }
    }
}

/// What the command's environment gets.
pub fn environment(options: &Options) -> Vec<Variable> {
    let variables = options.launches_runtimes().then(|| environment::variables(std::env::var_os));
    let variables = variables.unwrap_or_default();
    for (name, value) in &variables {
        info!("the command gets {name}='{}'", value.display());
    }
    variables
}

/// The command's words.
pub fn command(options: &Options) -> Vec<OsString> {
    match options.launches_runtimes() {
        true => node_log::diverted(&options.command),
        false => options.command.clone(),
    }
}

fn is_node(program: &Path) -> bool {
    let image = open_regular(program).ok().and_then(|file| Image::new(&file));
    image.is_some_and(|image| Runtime::of_image(&image) == Some(Runtime::Node))
}

/// Removes the runtimes' files when it is dropped.
pub struct JitRuntimes {
    pub setup: JitSetup,
    messages: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl JitRuntimes {
    /// `None` without the flag. `held` is a command that has yet to start.
    pub fn start(options: &Options, held: Option<&Workload>) -> Result<Option<Self>> {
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
        // This one process can be known before it runs, so there is no race for its map.
        let node_command = held.filter(|held| launched.is_some() && is_node(&held.program));
        if let Some((launched, held)) = launched.as_ref().zip(node_command) {
            Tmp::of(held.pid()).map_or(Ok(()), |tmp| tmp.make_map_private()).with_context(|| {
                format!(
                    "--runtimes: Node would abort, since it cannot write /tmp/perf-{}.map; make /tmp \
                     writable, or try again",
                    held.pid().0
                )
            })?;
            launched.add(held.pid(), Runtime::Node);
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
    pub fn ask_a_last_time(&mut self) {
        let (asking, done) = channel();
        let _ = self.messages.send(Message::AskALastTime(asking));
        let _ = done.recv();
    }
}

impl Drop for JitRuntimes {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watcher {
    jvms: Vec<Jvm>,
    leftovers: Vec<Leftovers>,
    /// The command, if it is Node itself.
    node_command: Option<Pid>,
}

impl Watcher {
    fn run(mut self, inbox: &Receiver<Message>) {
        let (mut next_request, mut pause) = (Some(Instant::now()), FIRST_PAUSE);
        loop {
            if next_request.is_some_and(|due| due <= Instant::now()) {
                self.ask();
                next_request = Some(Instant::now() + pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
            let now = Instant::now();
            self.leftovers.retain_mut(|it| it.next_look > now || it.look());
            let due = self.leftovers.iter().map(|it| it.next_look).chain(next_request).min();
            let wait = due.map_or(LONGEST_PAUSE, |due| due.saturating_duration_since(now));
            match inbox.recv_timeout(wait) {
                Ok(Message::Launched(leftovers)) => self.add(leftovers),
                Ok(Message::AskALastTime(_asking)) => {
                    self.ask();
                    next_request = None;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// A runtime can be told of twice, as for its program and for its library.
    fn add(&mut self, new: Leftovers) {
        if self.leftovers.iter().any(|known| known.covers(&new)) {
            return new.dismiss();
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
