//! `--runtimes`: has Node and Java describe their code, and clears away what they write for it.

mod environment;
mod jvm;
mod leftovers;

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::info;

pub use environment::Variable;
use jvm::Jvm;
use leftovers::Leftovers;

use crate::format::Pid;
use crate::plan::options::{Options, Tasks};
use crate::symbols::jit::Runtime;

/// Each request starts a JVM of its own, so they come less and less often.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const SIGHTING_INTERVAL: Duration = Duration::from_millis(200);

/// What the pipeline needs for `--runtimes`.
#[derive(Clone)]
pub struct Hearing {
    /// If the runtimes among the recorded processes were started with our options.
    pub sightings: Option<Sender<(Pid, Runtime)>>,
    pub awaits_jvms: bool,
}

fn launches(options: &Options) -> bool {
    options.runtimes && matches!(options.target.tasks, Tasks::Command)
}

/// What the command's environment gets.
pub fn environment(options: &Options) -> Vec<Variable> {
    let variables = launches(options).then(|| environment::variables(std::env::var_os));
    let variables = variables.unwrap_or_default();
    for (name, value) in &variables {
        info!("the command gets {name}='{}'", value.display());
    }
    variables
}

/// Removes the runtimes' files when it is dropped.
pub struct Runtimes {
    pub hearing: Hearing,
    /// The thread asks one last time when this closes.
    running: Option<(Sender<()>, JoinHandle<Watcher>)>,
    finished: Option<Watcher>,
}

impl Runtimes {
    /// `None` without the flag.
    pub fn start(options: &Options) -> Result<Option<Self>> {
        if !options.runtimes {
            return Ok(None);
        }
        let named = match &options.target.tasks {
            Tasks::Running { processes, .. } => &processes[..],
            _ => &[],
        };
        let jvms = Vec::from_iter(named.iter().filter_map(|&pid| Jvm::named(pid)));
        let ((sightings, sighted), (stop, stopped)) = (channel(), channel());
        let hearing = Hearing {
            sightings: launches(options).then_some(sightings),
            awaits_jvms: launches(options) || !jvms.is_empty(),
        };
        let watcher = Watcher { sighted, jvms, leftovers: Leftovers::default() };
        let thread =
            thread::Builder::new().name("runtimes".into()).spawn(move || watcher.run(&stopped));
        let thread = thread.context("cannot start a thread; check `ulimit -u`")?;
        Ok(Some(Self { hearing, running: Some((stop, thread)), finished: None }))
    }

    /// Returns once the JVMs that still run have written their maps again.
    pub fn ask_a_last_time(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            self.finished = thread.join().ok();
        }
    }
}

impl Drop for Runtimes {
    fn drop(&mut self) {
        if let Some((stop, _)) = &self.running {
            let _ = stop.send(());
        }
        self.ask_a_last_time();
        if let Some(mut watcher) = self.finished.take() {
            watcher.take_sightings();
            watcher.leftovers.remove_all();
        }
    }
}

struct Watcher {
    sighted: Receiver<(Pid, Runtime)>,
    jvms: Vec<Jvm>,
    leftovers: Leftovers,
}

impl Watcher {
    /// A message on `stopped` means that no more maps are wanted.
    fn run(mut self, stopped: &Receiver<()>) -> Self {
        // Rights that were lent to the recorder are not jcmd's.
        let _ = rustix::thread::clear_ambient_capability_set();
        let (mut due, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            if Instant::now() >= due {
                self.ask();
                (due, pause) = (Instant::now() + pause, LONGEST_PAUSE.min(2 * pause));
                self.leftovers.remove_those_of_ended();
            }
            let outcome = stopped.recv_timeout(SIGHTING_INTERVAL);
            self.take_sightings();
            match outcome {
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => self.ask(),
                Ok(()) => {}
            }
            return self;
        }
    }

    fn take_sightings(&mut self) {
        for (pid, runtime) in self.sighted.try_iter() {
            if self.leftovers.expect(pid, runtime) && runtime == Runtime::Java {
                self.jvms.push(Jvm::launched(pid));
            }
        }
    }

    fn ask(&mut self) {
        self.jvms.retain_mut(Jvm::ask_for_map);
    }
}
