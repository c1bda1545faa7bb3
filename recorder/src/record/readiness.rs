//! What the event loop waits for: signals, readable descriptors and requests for marks. Each wait
//! is a cancel-safe future, so it can be used in `select!`.

use std::future::{pending, poll_fn};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::session::Session;
use crate::host::sys;
use crate::output::window::Window;
use crate::perf::rings::Rings;

/// The shortest and the longest pause between two miss wakeups that are handled.
const MISS_WAKEUP_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(2)..=Duration::from_millis(50);

/// The signals that finish a recording, and those that ask for a snapshot (SIGUSR2) or a filter
/// reload (SIGHUP).
pub struct Signals {
    streams: Vec<(Signal, tokio::signal::unix::Signal)>,
    /// Whether SIGHUP reloads the filter instead of finishing the recording.
    reloads: bool,
}

impl Signals {
    pub fn catch(reloads: bool) -> Result<Self> {
        // SIGHUP stays ignored if it was, as under nohup, unless it reloads the filter.
        let wanted = [Signal::INT, Signal::TERM, Signal::HUP, Signal::USR2].into_iter();
        let wanted =
            wanted.filter(|&which| which != Signal::HUP || reloads || !sys::is_ignored(which));
        let streams =
            wanted.map(|which| Ok((which, signal(SignalKind::from_raw(which.as_raw()))?)));
        Ok(Self { streams: streams.collect::<Result<_>>()?, reloads })
    }

    pub fn finishes(&self, signal: Signal) -> bool {
        signal != Signal::USR2 && !(signal == Signal::HUP && self.reloads)
    }

    fn poll(&mut self, context: &mut Context) -> Option<Signal> {
        (self.streams.iter_mut())
            .find_map(|(which, stream)| stream.poll_recv(context).is_ready().then_some(*which))
    }

    /// Takes a signal that has already arrived, without waiting, and returns it if it finishes the
    /// recording.
    pub fn pending(&mut self) -> Option<Signal> {
        self.poll(&mut Context::from_waker(Waker::noop())).filter(|&signal| self.finishes(signal))
    }

    pub async fn next_to_finish(&mut self) -> Signal {
        loop {
            let signal = self.next().await;
            if self.finishes(signal) {
                return signal;
            }
        }
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| self.poll(context).map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// Descriptors to wait on.
pub struct Readiness(Vec<AsyncFd<OwnedFd>>);

impl Readiness {
    pub fn new<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        Ok(Self(fds.into_iter().map(sys::watch_readable).collect::<Result<_, _>>()?))
    }

    /// Waits until any of the descriptors becomes readable. Never returns if there are none.
    pub async fn any(&self) {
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

/// The wakeups that an eBPF program sends when its tables lack a name. While they keep coming, they
/// are handled less and less often, because some samples, such as those in JIT code, can never be
/// decided in the kernel.
pub struct MissWakeups {
    readiness: Readiness,
    pause: Duration,
    /// The end of the current pause.
    resume: Instant,
}

impl MissWakeups {
    pub fn new(readiness: Readiness) -> Self {
        Self { readiness, pause: *MISS_WAKEUP_PAUSES.start(), resume: Instant::now() }
    }

    pub async fn next(&mut self) {
        if Instant::now() < self.resume {
            sleep_until(self.resume).await;
        }
        self.readiness.any().await;
        let was_waiting = self.resume.elapsed() < self.pause;
        self.pause = if was_waiting {
            self.pause.mul_f32(1.25).min(*MISS_WAKEUP_PAUSES.end())
        } else {
            *MISS_WAKEUP_PAUSES.start()
        };
        self.resume = Instant::now() + self.pause;
    }
}

/// The side-band rings, which may be set to wake us at every record so that new binaries are pinned
/// at once. A watched ring wakes this thread even if the wakeup is then ignored. So when wakeups
/// come too fast, the rings are unwatched for a while and polled instead.
pub struct PolledRings {
    fds: Vec<OwnedFd>,
    /// `None` while the rings are polled.
    readiness: Option<Readiness>,
    may_poll: bool,
    /// When polling began, or else when the current count of `wakeups` began.
    since: Instant,
    wakeups: u32,
    poll_ticker: Ticker,
}

impl PolledRings {
    /// This many wakeups within [`Self::COUNTING_PERIOD`] start the polling.
    const MAX_WAKEUPS: u32 = 48;
    const COUNTING_PERIOD: Duration = Duration::from_millis(200);
    const POLL_INTERVAL: Duration = Duration::from_millis(4);
    /// How long the rings are polled before they are watched again.
    const POLLING_DURATION: Duration = Duration::from_millis(500);

    pub fn new<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, may_poll: bool) -> Result<Self> {
        let fds: Vec<_> = fds.map(|fd| fd.try_clone_to_owned()).collect::<Result<_, _>>()?;
        let readiness = Some(Readiness::new(fds.iter().map(AsFd::as_fd))?);
        let poll_ticker = Ticker::new(Some(Self::POLL_INTERVAL));
        Ok(Self { fds, readiness, may_poll, since: Instant::now(), wakeups: 0, poll_ticker })
    }

    /// The rings must be drained after each return.
    pub async fn next(&mut self) {
        let Some(readiness) = &self.readiness else {
            self.poll_ticker.tick().await;
            if self.since.elapsed() >= Self::POLLING_DURATION {
                self.readiness = Readiness::new(self.fds.iter().map(AsFd::as_fd)).ok();
                self.since = Instant::now();
                self.wakeups = 0;
            }
            return;
        };
        readiness.any().await;
        if self.since.elapsed() > Self::COUNTING_PERIOD {
            self.since = Instant::now();
            self.wakeups = 0;
        }
        self.wakeups += 1;
        if self.may_poll && self.wakeups == Self::MAX_WAKEUPS {
            self.readiness = None;
            self.since = Instant::now();
        }
    }
}

/// Which of the kernel's channels has something to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    /// An eBPF program has met a name that its tables lack.
    Miss,
    Samples,
    SideBand,
    /// An eBPF program has logged why it dropped a sample, under `-vv`.
    Log,
}

/// All the channels on which the kernel wakes the recorder.
pub struct KernelWakeups {
    misses: MissWakeups,
    samples: Readiness,
    side_band: PolledRings,
    logs: Readiness,
}

impl KernelWakeups {
    pub fn new(session: &Session) -> Result<Self> {
        let Rings { samples, side_band, bystanders } = &session.rings;
        let filters = session.filters.iter().flatten();
        let side_band = side_band.iter().chain(bystanders).map(|it| it.ring.owner.as_fd());
        Ok(Self {
            misses: MissWakeups::new(Readiness::new(
                filters.clone().map(|it| it.miss_wakeups.as_fd()),
            )?),
            samples: Readiness::new(samples.iter().map(|it| it.ring.owner.as_fd()))?,
            side_band: PolledRings::new(side_band, session.plan.needs.mmap_wakeups)?,
            logs: Readiness::new(filters.flat_map(|filter| &filter.reasons).map(AsFd::as_fd))?,
        })
    }

    pub async fn next(&mut self) -> Wakeup {
        tokio::select! {
            biased;
            () = self.misses.next() => Wakeup::Miss,
            () = self.samples.any() => Wakeup::Samples,
            () = self.side_band.next() => Wakeup::SideBand,
            () = self.logs.any() => Wakeup::Log,
        }
    }
}

/// Sleeps until `deadline`, or forever if it is `None`.
pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// A periodic timer. Without a period it never fires.
struct Ticker {
    period: Option<Duration>,
    next: Option<Instant>,
}

impl Ticker {
    pub fn new(period: Option<Duration>) -> Self {
        Self { period, next: period.map(|period| Instant::now() + period) }
    }

    pub async fn tick(&mut self) {
        until(self.next).await;
        *self = Self::new(self.period);
    }
}

/// Requests for a mark, from the readers of `serve`'s window. They are rate-limited, so that
/// setting marks takes a small share of the time however many readers there are.
pub struct MarkRequests {
    window: Option<Window>,
    not_before: Instant,
}

impl MarkRequests {
    const SHORTEST_GAP: Duration = Duration::from_millis(50);
    /// The gap after a mark is this many times as long as it took to set the mark.
    const GAP_FACTOR: u32 = 10;
    const LONGEST_GAP: Duration = Duration::from_secs(2);

    pub fn new(window: Option<Window>) -> Self {
        Self { window, not_before: Instant::now() }
    }

    pub async fn next(&self) {
        let Some(window) = &self.window else { return pending().await };
        if Instant::now() < self.not_before {
            sleep_until(self.not_before).await;
        }
        window.mark_requested().await;
    }

    pub fn serve(&mut self, set_mark: impl FnOnce() -> Result<()>) -> Result<()> {
        let began = Instant::now();
        set_mark()?;
        let gap = (began.elapsed() * Self::GAP_FACTOR).clamp(Self::SHORTEST_GAP, Self::LONGEST_GAP);
        self.not_before = Instant::now() + gap;
        Ok(())
    }
}
