//! The start-up sequence of a recording, which `record`, `serve`, `top` and `doctor` share.

use anyhow::Result;

use super::attach::attach;
use super::jit::JitRuntimes;
use super::processor::ProcessorConfig;
use super::session::Session;
use super::workload::Workload;
use crate::bpf::KernelFilter;
use crate::format::Pid;
use crate::perf::HostCapabilities;
use crate::plan::Plan;
use crate::plan::options::Options;
use crate::queue::Jobs;
use crate::source;

/// Where a recording's records go: a writer thread, or a view on the caller's thread.
pub trait Sink {
    /// The running form of the sink, which takes the jobs from the queue.
    type Open;

    fn open(
        self,
        options: &Options,
        session: &Session,
        config: ProcessorConfig,
        jobs: Jobs,
    ) -> Result<Self::Open>;

    /// Returns once everything that the session has sent is processed. Called just before sampling
    /// starts.
    fn catch_up(open: &mut Self::Open, session: &mut Session) -> Result<()>;
}

/// A recording whose options have been checked and planned. Nothing is open yet.
pub struct Planned<'a> {
    options: &'a Options,
    plan: Plan,
    host: HostCapabilities,
}

impl<'a> Planned<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        let host = HostCapabilities::default();
        Ok(Self { options, plan: source::plan(options, &host)?, host })
    }

    /// Opens the events, describes the running processes, and starts sampling.
    ///
    /// `command` must still be paused before its exec. `jit` is started if the options ask for it,
    /// unless an earlier recording has already started it.
    pub fn start<S: Sink>(
        self,
        command: Option<&Workload>,
        jit: &mut Option<JitRuntimes>,
        sink: S,
    ) -> Result<(Session, S::Open)> {
        let Self { options, plan, host } = self;
        let (mut session, channels) = Session::open(options, plan, command, &host)?;
        drop(host);
        // Capabilities are per thread, so this must come before any long-lived thread is started.
        session.give_up_privileges()?;
        if jit.is_none() {
            *jit = JitRuntimes::start(options, command)?;
        }
        let setup = jit.as_ref().map(|jit| jit.setup.clone());
        let config = session.processor_config(
            options,
            channels.tables,
            channels.describe_requests,
            command,
            setup,
        )?;
        let mut open = sink.open(options, &session, config, channels.jobs)?;
        session.describe(options, command.map(Workload::pid))?;
        S::catch_up(&mut open, &mut session)?;
        session.start(options)?;
        Ok((session, open))
    }

    /// Loads the programs and opens the events, but takes no samples. The recorder's own process
    /// stands in for a command.
    ///
    /// Returns the plan, with any fallbacks that the kernel forced, and either each event's kernel
    /// filter or the error.
    pub fn dry_run(mut self) -> (Plan, Result<Vec<Option<KernelFilter>>>) {
        let attached = attach(self.options, &mut self.plan, Some(Pid::own()), &self.host);
        let tried = source::ALL.iter().try_for_each(|it| it.check_support(&self.plan, &self.host));
        (self.plan, attached.and_then(|attached| tried.map(|()| attached.filters)))
    }
}
