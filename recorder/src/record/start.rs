//! The one way to start a recording, whatever its records go to.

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

/// The far end of a recording's queue.
pub trait Sink {
    /// What takes the jobs once the recording runs.
    type Open;

    fn open(
        self,
        options: &Options,
        session: &Session,
        config: ProcessorConfig,
        jobs: Jobs,
    ) -> Result<Self::Open>;

    /// Returns once it has dealt with all that the session has sent, just before sampling starts.
    fn catch_up(open: &mut Self::Open, session: &mut Session) -> Result<()>;
}

/// A recording whose flags have been checked, and of which nothing is open yet.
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

    /// Opens the events, describes what is running, and starts sampling.
    ///
    /// `command` has yet to be released. `jit` is started if the options ask for it, unless an
    /// earlier recording has done that.
    pub fn start<S: Sink>(
        self,
        command: Option<&Workload>,
        jit: &mut Option<JitRuntimes>,
        sink: S,
    ) -> Result<(Session, S::Open)> {
        let Self { options, plan, host } = self;
        let (mut session, links) = Session::open(options, plan, command, &host)?;
        drop(host);
        // Capabilities belong to threads, so this comes before any lasting one is started.
        session.give_up_privileges()?;
        if jit.is_none() {
            *jit = JitRuntimes::start(options, command)?;
        }
        let setup = jit.as_ref().map(|jit| jit.setup.clone());
        let config = session.processor_config(options, links.tables, links.questions, setup)?;
        let mut open = sink.open(options, &session, config, links.jobs)?;
        session.describe(options, command.map(Workload::pid))?;
        S::catch_up(&mut open, &mut session)?;
        session.start(options)?;
        Ok((session, open))
    }

    /// Loads the programs and opens the events, but samples nothing. The recorder stands in for a
    /// command. Returns the plan as the kernel has left it, and each event's filter or the refusal.
    pub fn dry_run(mut self) -> (Plan, Result<Vec<Option<KernelFilter>>>) {
        let attached = attach(self.options, &mut self.plan, Some(Pid::own()), &self.host);
        let tried = source::ALL.iter().try_for_each(|it| it.try_out(&self.plan, &self.host));
        (self.plan, attached.and_then(|attached| tried.map(|()| attached.filters)))
    }
}
