//! A recording whose pipeline runs on the caller's thread and feeds a view, for `top`, `stacks` and `doctor`.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::jit::JitRuntimes;
use super::processor::{Processor, ProcessorConfig};
use super::session::Session;
use super::start::{Planned, Sink};
use crate::pipeline::Consumer;
use crate::plan::options::Options;
use crate::queue::{Job, Jobs};

/// How often the rings are drained while the pipeline is busy.
const BUSY_DRAIN_INTERVAL: Duration = Duration::from_millis(10);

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
        view.process(view.queued_jobs())
    }
}

impl<C: Consumer> View<C> {
    fn queued_jobs(&self) -> Vec<Job> {
        self.jobs.incoming.try_iter().collect()
    }

    fn process(&mut self, jobs: Vec<Job>) -> Result<()> {
        for job in jobs {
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

    /// Processes the jobs that are queued now. Reading a large binary for them can take seconds, so
    /// another thread drains the rings meanwhile.
    fn work(&mut self) -> Result<()> {
        let Self { session, view, .. } = self;
        let jobs = view.queued_jobs();
        drain_during(|| view.process(jobs), || session.drain().map(drop))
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
        self.work()
    }

    /// Delivers all samples up to a moment ago to the consumer, and the whole of `heap` anew. Updates
    /// the ledger.
    pub fn collect(&mut self) -> Result<()> {
        self.session.follow_targets();
        self.session.flush_unfinished()?;
        self.session.update_ledger()?;
        self.session.flush_histograms()?;
        self.work()?;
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

/// Runs `work`, while another thread calls `drain` at intervals.
fn drain_during(
    work: impl FnOnce() -> Result<()>,
    mut drain: impl FnMut() -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let (busy, done) = channel::<()>();
        let drainer = thread::Builder::new().spawn_scoped(scope, move || {
            while done.recv_timeout(BUSY_DRAIN_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                drain()?;
            }
            Ok(())
        })?;
        let worked = work();
        drop(busy);
        worked.and(drainer.join().expect("the drain does not panic"))
    })
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn the_drain_goes_on_during_long_work_and_its_failure_is_reported() {
        let ((drained, rounds), mut count) = (channel(), 0);
        let drain = move || {
            count += 1;
            ensure!(count <= 3, "the fourth round");
            Ok(drained.send(count)?)
        };
        // Blocks until the drain has failed.
        let work = || {
            assert_eq!(Vec::from_iter(rounds), [1, 2, 3]);
            Ok(())
        };
        assert_eq!(drain_during(work, drain).unwrap_err().to_string(), "the fourth round");
    }
}
