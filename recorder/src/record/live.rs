//! A recording whose pipeline runs on its caller's thread and ends in a view, for `top`.

use anyhow::Result;

use super::jit::JitRuntimes;
use super::processor::Processor;
use super::session::Session;
use crate::perf::HostCapabilities;
use crate::pipeline::Consumer;
use crate::plan::options::Options;
use crate::queue::{Job, Jobs};

pub struct Live<C> {
    session: Session,
    jobs: Jobs,
    pub processor: Processor<C>,
    /// Whether the kernel waits to be told of names, or stacks wait for binaries that may go.
    is_urgent: bool,
    _runtimes: Option<JitRuntimes>,
}

impl<C: Consumer> Live<C> {
    /// `options` must have a target that is running already.
    pub fn start(options: &Options, consumer: C) -> Result<Self> {
        Self::start_with(options, consumer, Session::give_up_privileges)
    }

    /// The same, but it keeps the privileges that further recordings need.
    pub(super) fn start_trial(options: &Options, consumer: C) -> Result<Self> {
        Self::start_with(options, consumer, |_| Ok(()))
    }

    fn start_with(
        options: &Options,
        consumer: C,
        once_open: impl FnOnce(&Session) -> Result<()>,
    ) -> Result<Self> {
        let machine = &HostCapabilities::default();
        let (mut session, mut work, jobs) =
            Session::open(options, crate::source::plan(options, machine)?, None, machine)?;
        once_open(&session)?;
        // A view must get merged samples in order, so no round can end before a harvest.
        session.waits_for_harvest = true;
        let is_urgent = !work.tables.is_empty() || session.unwinds;
        let runtimes = JitRuntimes::start(options, None)?;
        work.runtimes = runtimes.as_ref().map(|it| it.setup.clone());
        let processor = Processor::new(work, consumer);
        let mut live = Self { session, jobs, processor, is_urgent, _runtimes: runtimes };
        live.session.describe(options, None)?;
        live.work()?;
        live.session.start(options).map(|()| live)
    }

    fn work(&mut self) -> Result<()> {
        for job in self.jobs.incoming.try_iter() {
            match job {
                Job::Records(mut records, stacks) => {
                    self.processor.prescan(&mut records);
                    let stack_bytes = stacks.bytes;
                    self.processor.feed(&records, stacks)?;
                    self.jobs.give_back(records, stack_bytes);
                }
                Job::Drained(began) => self.processor.drained(began)?,
                Job::CallReports(_) | Job::Refilter(_) | Job::Rotate { .. } | Job::Finish(_) => {}
            }
        }
        self.processor.update_ledger();
        Ok(())
    }

    /// Keeps the rings from filling. It must be called several times a second.
    pub fn tend(&mut self) -> Result<()> {
        self.session.consume_miss_wakeups();
        if self.is_urgent {
            self.session.harvest()?;
        } else {
            self.session.drain()?;
        }
        self.work()
    }

    /// Delivers everything up to a moment ago.
    pub fn collect(&mut self) -> Result<()> {
        self.session.follow_targets();
        self.session.flush_unfinished()?;
        self.session.settle()?;
        self.session.harvest()?;
        self.work()
    }

    pub fn targets_ended(&self) -> bool {
        self.session.targets_ended()
    }
}
