//! The recording of `serve`, which fills a window in memory. When the set of CPUs changes, a new
//! session is opened that feeds the same window.

use std::time::Duration;

use anyhow::{Result, bail};
use log::{info, warn};

use super::event_loop::{Recording, Stop, end_workload, finish_writing};
use super::jit::JitRuntimes;
use super::readiness::Signals;
use super::session::Session;
use super::start::Planned;
use super::workload::{ProcessExit, Workload};
use super::writer::{Store, Writer};
use super::{fork_command, runtime};
use crate::host::cpus::{CpuList, CpuSnapshot};
use crate::output::window::Window;
use crate::perf::may_open_events;
use crate::plan::options::{Options, Target};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct Service<'a> {
    options: Options,
    /// The target with its offline CPUs, which `options.target` leaves out after a restart.
    target: Target,
    window: &'a Window,
    jit: Option<JitRuntimes>,
}

/// One session, and the set of CPUs that its events were opened for.
struct Run {
    session: Session,
    writer: Writer,
    cpu_snapshot: CpuSnapshot,
}

/// Samples into `window` until the command or the target ends, or a signal arrives. `announce` runs
/// once sampling has started.
pub fn record_into_window(
    window: &Window,
    options: Options,
    announce: impl FnOnce() -> Result<()>,
) -> Result<ProcessExit> {
    let mut workload = fork_command(&options)?;
    let mut service = Service { target: options.target.clone(), options, window, jit: None };
    runtime()?.block_on(async {
        let mut signals = Signals::catch(true)?;
        let first = service.start(workload.as_ref())?;
        announce()?;
        if let Some(workload) = &mut workload {
            workload.release()?;
        }
        let stop = service.run(first, workload.as_ref(), &mut signals).await;
        let ending = match &workload {
            Some(it) => {
                end_workload(it, *stop.as_ref().unwrap_or(&Stop::Done), &mut signals).await?
            }
            None => ProcessExit::Exited(0),
        };
        stop.map(|_| ending)
    })
}

impl Service<'_> {
    /// `command` must still be paused before its exec.
    fn start(&mut self, command: Option<&Workload>) -> Result<Run> {
        let cpu_snapshot = CpuSnapshot::present()?;
        let store = Store::Window(self.window.clone());
        let (session, writer) =
            Planned::new(&self.options)?.start(command, &mut self.jit, store)?;
        Ok(Run { session, writer, cpu_snapshot })
    }

    async fn run(
        &mut self,
        mut run: Run,
        workload: Option<&Workload>,
        signals: &mut Signals,
    ) -> Result<Stop> {
        loop {
            match self.record_until_stop(run, workload, signals).await? {
                Stop::CpusChanged if !may_open_events() => bail!(
                    "the set of CPUs has changed, and sampling them needs CAP_SYS_ADMIN, which was \
                     given up; start recorder again, as its systemd unit does by itself"
                ),
                Stop::CpusChanged => info!("the set of CPUs has changed, so sampling starts again"),
                stop => return Ok(stop),
            }
            run = tokio::select! {
                next = self.start_again() => match next {
                    Some(next) => next,
                    None => return Ok(Stop::Done),
                },
                signal = signals.next_to_finish() => return Ok(Stop::Signalled(signal)),
            };
        }
    }

    async fn record_until_stop(
        &mut self,
        run: Run,
        workload: Option<&Workload>,
        signals: &mut Signals,
    ) -> Result<Stop> {
        let Run { mut session, mut writer, cpu_snapshot } = run;
        let mut recording = Recording::new(&self.options, &mut session, &writer, workload, None);
        // If events cannot be opened again, a change of CPUs ends the service. That must not end a
        // command, so with a command the existing events are kept instead.
        recording.cpu_snapshot = (workload.is_none() || may_open_events()).then_some(cpu_snapshot);
        let stop = recording.run(signals).await;
        if let Some(texts) = recording.latest_filter {
            self.options.set_filters(&texts);
        }
        self.target.tasks = session.current_tasks(&self.target.tasks);
        let closed = session.close();
        let written = finish_writing(&mut writer, signals).await;
        stop.and_then(|stop| written.and(closed).map(|()| stop))
    }

    /// Opens a new session, and retries until that works, since more CPUs may be coming online.
    /// Returns `None` once the target has ended.
    async fn start_again(&mut self) -> Option<Run> {
        let mut has_warned = false;
        loop {
            self.options.target = self.target.remaining(&CpuList::online().unwrap_or_default())?;
            match self.start(None) {
                Ok(run) => return Some(run),
                Err(error) => {
                    if !has_warned {
                        has_warned = true;
                        warn!("nothing is sampled until this passes: {error:#}");
                    }
                }
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}
