//! The things that a recording waits for, each as a future that can be dropped and made again.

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

const MISS_WAKEUP_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(2)..=Duration::from_millis(50);

/// The signals that finish a recording, and those that ask something of it.
pub struct Signals {
    streams: Vec<(Signal, tokio::signal::unix::Signal)>,
    /// Whether SIGHUP asks for the filter to be read again.
    reloads: bool,
}

impl Signals {
    pub fn catch(reloads: bool) -> Result<Self> {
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

    /// One that has come already and that finishes the recording.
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

    /// Waits until any becomes readable, and never returns if there are none.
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

/// The kernel's calls to update its tables. While they keep coming, they are heeded less and less
/// often: some samples, such as those of JIT code, can never be decided in the kernel.
pub struct MissWakeups {
    readiness: Readiness,
    pause: Duration,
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

/// Rings that may call at every record. Each call wakes this thread, heeded or not, so while they
/// keep coming the rings are not watched, and looked at often instead.
pub struct PolledRings {
    fds: Vec<OwnedFd>,
    /// `None` while they are not watched.
    readiness: Option<Readiness>,
    may_look_away: bool,
    /// When the present state began, and the calls since then.
    since: Instant,
    calls: u32,
    looks: Ticker,
}

impl PolledRings {
    /// So many calls within so long are too many.
    const LIMIT: (u32, Duration) = (48, Duration::from_millis(200));
    const LOOK_INTERVAL: Duration = Duration::from_millis(4);
    const LOOKING_AWAY: Duration = Duration::from_millis(500);

    pub fn new<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, may_look_away: bool) -> Result<Self> {
        let fds: Vec<_> = fds.map(|fd| fd.try_clone_to_owned()).collect::<Result<_, _>>()?;
        let readiness = Some(Readiness::new(fds.iter().map(AsFd::as_fd))?);
        let looks = Ticker::new(Some(Self::LOOK_INTERVAL));
        Ok(Self { fds, readiness, may_look_away, since: Instant::now(), calls: 0, looks })
    }

    /// The rings must be drained after each return.
    pub async fn next(&mut self) {
        let Some(readiness) = &self.readiness else {
            self.looks.tick().await;
            if self.since.elapsed() >= Self::LOOKING_AWAY {
                self.readiness = Readiness::new(self.fds.iter().map(AsFd::as_fd)).ok();
                (self.since, self.calls) = (Instant::now(), 0);
            }
            return;
        };
        readiness.any().await;
        if self.since.elapsed() > Self::LIMIT.1 {
            (self.since, self.calls) = (Instant::now(), 0);
        }
        self.calls += 1;
        if self.may_look_away && self.calls == Self::LIMIT.0 {
            (self.readiness, self.since) = (None, Instant::now());
        }
    }
}

/// Which of the kernel's channels has something to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    /// A program has met a name that its tables lack.
    Miss,
    Samples,
    SideBand,
    /// The reasons for drops, under `-vv`.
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
        let Rings { samples, side_band } = &session.rings;
        let filters = session.filters.iter().flatten();
        let side_band = side_band.iter().map(|it| it.ring.owner.as_fd());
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

pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// A moment that comes round again and again, or never.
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

/// The calls of a window's readers for marks. However many there are, they take little of the time.
pub struct Demands {
    window: Option<Window>,
    not_before: Instant,
}

impl Demands {
    const LEAST_GAP: Duration = Duration::from_millis(50);
    /// A mark is followed by a gap of so many times what it took.
    const RESTRAINT: u32 = 10;
    const LONGEST_GAP: Duration = Duration::from_secs(2);

    pub fn new(window: Option<Window>) -> Self {
        Self { window, not_before: Instant::now() }
    }

    pub async fn next(&self) {
        let Some(window) = &self.window else { return pending().await };
        if Instant::now() < self.not_before {
            sleep_until(self.not_before).await;
        }
        window.demand().await;
    }

    pub fn meet(&mut self, set_mark: impl FnOnce() -> Result<()>) -> Result<()> {
        let began = Instant::now();
        set_mark()?;
        let gap = (began.elapsed() * Self::RESTRAINT).clamp(Self::LEAST_GAP, Self::LONGEST_GAP);
        self.not_before = Instant::now() + gap;
        Ok(())
    }
}
