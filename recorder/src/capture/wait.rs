//! Everything that a recording waits for: rings, signals, the command, timers and the eBPF log.

use std::future::{pending, poll_fn};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, sleep_until};

use super::options::Options;
use super::session::Session;
use super::sys;
use super::workload::{Ending, Workload};

/// The longest that a record stays in its ring, or a drop goes unwritten.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// Unwinding needs a process's binaries, which in a container are in reach only while it lives.
const UNWINDING_INTERVAL: Duration = Duration::from_millis(25);
const RETRY_DELAY: Duration = Duration::from_micros(500);
const NUDGE_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(2)..=Duration::from_millis(50);
/// Ctrl-C reaches the command too. It gets this long to act before it is told again.
const INTERRUPT_GRACE: Duration = Duration::from_millis(200);
/// A command that ignores INT or HUP gets TERM after this.
const TERMINATE_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    CommandEnded,
    /// The time is up, the targets are gone, or the file cannot be written.
    Done,
    Signalled(Signal),
}

/// The signals that finish a recording.
pub struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let wanted = [Signal::INT, Signal::TERM, Signal::HUP].into_iter();
        let wanted = wanted.filter(|&which| which != Signal::HUP || !sys::is_ignored(which));
        let streams =
            wanted.map(|which| Ok((which, signal(SignalKind::from_raw(which.as_raw()))?)));
        streams.collect::<Result<_>>().map(Self)
    }

    fn poll(&mut self, context: &mut Context) -> Option<Signal> {
        self.0
            .iter_mut()
            .find_map(|(which, stream)| stream.poll_recv(context).is_ready().then_some(*which))
    }

    fn pending(&mut self) -> Option<Signal> {
        self.poll(&mut Context::from_waker(Waker::noop()))
    }

    async fn next(&mut self) -> Signal {
        poll_fn(|context| self.poll(context).map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// Descriptors to wait on.
struct Readiness(Vec<AsyncFd<OwnedFd>>);

impl Readiness {
    fn new<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        Ok(Self(fds.into_iter().map(sys::watch_readable).collect::<Result<_, _>>()?))
    }

    /// Waits until any becomes readable, and never returns if there are none.
    async fn any(&self) {
        poll_fn(|context| {
            let mut outcome = Poll::Pending;
            for fd in &self.0 {
                if let Poll::Ready(Ok(mut guard)) = fd.poll_read_ready(context) {
                    guard.clear_ready();
                    outcome = Poll::Ready(());
                }
            }
            outcome
        })
        .await;
    }
}

/// The kernel's calls to update its tables. While they keep coming, they are heeded less and less
/// often: some samples, such as those of JIT code, can never be decided in the kernel.
struct Nudges {
    readiness: Readiness,
    pause: Duration,
    resume: Instant,
}

impl Nudges {
    fn new(readiness: Readiness) -> Self {
        Self { readiness, pause: *NUDGE_PAUSES.start(), resume: Instant::now() }
    }

    async fn next(&mut self) {
        if Instant::now() < self.resume {
            sleep_until(self.resume).await;
        }
        self.readiness.any().await;
        let was_waiting = self.resume.elapsed() < self.pause;
        self.pause = if was_waiting {
            self.pause.mul_f32(1.25).min(*NUDGE_PAUSES.end())
        } else {
            *NUDGE_PAUSES.start()
        };
        self.resume = Instant::now() + self.pause;
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// Drains whenever a ring reaches its watermark, until something ends the recording.
pub async fn record(
    session: &mut Session,
    options: &Options,
    workload: Option<&Workload>,
    signals: &mut Signals,
) -> Result<Stop> {
    let rings = Readiness::new(session.rings.all().map(|watched| watched.ring.owner.as_fd()))?;
    let logs = Readiness::new(
        session.filters.iter().flatten().flat_map(|filter| &filter.reasons).map(AsFd::as_fd),
    )?;
    let mut nudges = Nudges::new(Readiness::new(
        session.filters.iter().flatten().map(|filter| filter.nudges.as_fd()),
    )?);
    let command = Readiness::new(workload.map(|workload| workload.exit.as_fd()))?;
    let (start, schedule) = (Instant::now(), &options.schedule);
    let mut harvest = options.sampling.aggregate.map(|interval| start + interval);
    let mut toggles = schedule
        .toggles
        .iter()
        .enumerate()
        .map(|(turn, &at)| (start + at, turn % 2 == 0))
        .peekable();
    let end =
        schedule.duration.map(|duration| toggles.peek().map_or(start, |first| first.0) + duration);
    let period =
        if options.sampling.stack_dump_bytes > 0 { UNWINDING_INTERVAL } else { FLUSH_INTERVAL };
    let mut flush = interval_at(start + period, period);
    flush.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // A ring that reached its watermark before it was watched will not say so again.
    let mut retry = Some(start);
    while !session.pipeline.has_failed() {
        let mut follow_up = false;
        tokio::select! {
            biased;
            signal = signals.next() => return Ok(Stop::Signalled(signal)),
            () = command.any() => {
                // Ctrl-C can end the command before the runtime has passed our own signal on.
                tokio::task::yield_now().await;
                return Ok(signals.pending().map_or(Stop::CommandEnded, Stop::Signalled));
            }
            () = until(end) => break,
            () = until(toggles.peek().map(|toggle| toggle.0)) => {
                toggles.next().map(|(_, enabled)| session.set_sampling(enabled)).transpose()?;
            }
            _ = flush.tick() => {
                if workload.is_none() && session.targets_ended() {
                    break;
                }
                session.settle(false)?;
            }
            () = until(harvest) => {
                session.harvest(false);
                harvest = options.sampling.aggregate.map(|interval| Instant::now() + interval);
            }
            () = nudges.next() => {
                session.consume_nudges();
                // The stage acts on a round once it has seen the next.
                follow_up = true;
            }
            () = rings.any() => {}
            () = until(retry) => {}
            () = logs.any() => session.print_reasons(),
        }
        retry = (!session.drain() || follow_up).then(|| Instant::now() + RETRY_DELAY);
    }
    Ok(Stop::Done)
}

/// Ends the command if it still runs. Returns how the recorder itself should end.
pub async fn end_workload(
    workload: &Workload,
    stop: Stop,
    signals: &mut Signals,
) -> Result<Ending> {
    let exit = Readiness::new([workload.exit.as_fd()])?;
    let first = if let Stop::Signalled(signal) = stop { signal } else { Signal::TERM };
    let nudge = async {
        if first == Signal::INT {
            sleep(INTERRUPT_GRACE).await;
        }
        workload.signal(first);
        sleep(TERMINATE_AFTER).await;
        log::info!("waiting for the command to end; interrupt again to kill it");
        workload.signal(Signal::TERM);
        pending::<()>().await;
    };
    if stop != Stop::CommandEnded {
        tokio::select! {
            () = exit.any() => {}
            () = nudge => {}
            _ = signals.next() => workload.signal(Signal::KILL),
        }
    }
    Ok(match (workload.wait(), stop) {
        (Ending::Killed(_), Stop::Signalled(signal)) => Ending::Killed(signal.as_raw()),
        (Ending::Killed(libc::SIGTERM), Stop::Done) => Ending::Exited(0),
        (Ending::Killed(signal), _) => Ending::Exited(128 + signal as u8),
        (exited, _) => exited,
    })
}
