//! A recording whose pipeline runs on the caller's thread and feeds a view, for `top`, `stacks` and `doctor`.

use std::time::Instant;

use anyhow::Result;

use super::jit::JitRuntimes;
use super::processor::{Processor, ProcessorConfig};
use super::session::Session;
use super::start::{Planned, Sink};
use crate::pipeline::Consumer;
use crate::plan::options::Options;
use crate::queue::{Job, Jobs};

pub struct Live<C> {
    session: Session,
    pub view: View<C>,
    _jit: Option<JitRuntimes>,
}

/// The pipeline and its consumer.
pub struct View<C> {
    jobs: Jobs,
    pub processor: Processor<C>,
    /// Whether samples must be processed promptly: the kernel's name tables need updating, or
    /// stacks must be unwound while their binaries still exist.
    is_urgent: bool,
}

struct ToConsumer<C>(C);

impl<C: Consumer> Sink for ToConsumer<C> {
    type Open = View<C>;

    fn open(
        self,
        _: &Options,
        session: &Session,
        config: ProcessorConfig,
        jobs: Jobs,
    ) -> Result<View<C>> {
        let is_urgent = !config.tables.is_empty() || session.policy.unwinds;
        Ok(View { jobs, processor: Processor::new(config, self.0), is_urgent })
    }

    fn catch_up(view: &mut View<C>, _: &mut Session) -> Result<()> {
        view.work()
    }
}

impl<C: Consumer> View<C> {
    /// Processes all queued jobs, without blocking.
    fn work(&mut self) -> Result<()> {
        for job in self.jobs.incoming.try_iter() {
            match job {
                Job::Records(mut records, stacks) => {
                    self.processor.prescan(&mut records);
                    let stack_bytes = stacks.bytes;
                    self.processor.feed(&records, stacks)?;
                    self.jobs.return_buffer(records, stack_bytes);
                }
                Job::Drained(began) => self.processor.drained(began)?,
                Job::CallReports(_) | Job::Refilter(_) | Job::Rotate { .. } | Job::Finish(_) => {}
            }
        }
        self.processor.update_ledger();
        Ok(())
    }
}

impl<C: Consumer> Live<C> {
    /// The purpose in `options` must be a view, and the target must already be running.
    pub fn start(options: &Options, consumer: C) -> Result<Self> {
        let mut jit = None;
        let (session, view) = Planned::new(options)?.start(None, &mut jit, ToConsumer(consumer))?;
        Ok(Self { session, view, _jit: jit })
    }

    /// Drains the rings, so that they do not overflow. It must be called several times a second.
    pub fn drain(&mut self) -> Result<()> {
        self.session.check_sources()?;
        self.session.move_events()?;
        if self.session.next_repeat().is_some_and(|due| due <= Instant::now()) {
            self.session.repeat_switches();
        }
        self.session.consume_miss_wakeups();
        if self.view.is_urgent {
            self.session.flush_histograms()?;
        } else {
            self.session.drain()?;
        }
        self.view.work()
    }

    /// Delivers all samples up to a moment ago to the consumer, and the whole of `heap` anew. Updates
    /// the ledger.
    pub fn collect(&mut self) -> Result<()> {
        self.session.follow_targets();
        self.session.flush_unfinished()?;
        self.session.update_ledger()?;
        self.session.flush_histograms()?;
        self.view.work()?;
        self.view.processor.list_heap()
    }

    /// Like [`Self::drain`], but leaves the records in the queue. Reading binaries for them could take
    /// seconds, in which the target would go on being sampled.
    pub fn drain_only(&mut self) -> Result<()> {
        self.session.drain().map(drop)
    }

    pub fn resume(&mut self) -> Result<()> {
        self.session.set_sampling(true)
    }

    /// Stops sampling, which ends the waits that are going on, and delivers every sample.
    pub fn stop(&mut self) -> Result<()> {
        self.session.set_sampling(false)?;
        // A round of records is passed on only once the next one has been drained.
        (0..3).try_for_each(|_| self.collect())
    }

    pub fn targets_ended(&self) -> bool {
        self.session.targets_ended()
    }
}
