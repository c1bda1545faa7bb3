//! The things that a recording waits for, each as a future that can be dropped and made again.

use std::future::{pending, poll_fn};
use std::ops::RangeInclusive;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use crate::host::sys;

const TIMER_RESOLUTION: Duration = Duration::from_millis(1);

/// The signals that finish a recording, and SIGUSR2.
pub struct Signals(Vec<(Signal, tokio::signal::unix::Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let wanted = [Signal::INT, Signal::TERM, Signal::HUP, Signal::USR2].into_iter();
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

    /// One that has come already and that finishes the recording.
    pub fn pending(&mut self) -> Option<Signal> {
        self.poll(&mut Context::from_waker(Waker::noop())).filter(|&signal| signal != Signal::USR2)
    }

    pub async fn next_to_finish(&mut self) {
        while self.next().await == Signal::USR2 {}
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

/// Calls from the kernel that are heeded less and less often while they keep coming.
pub struct Nudges {
    readiness: Readiness,
    pauses: RangeInclusive<Duration>,
    pause: Duration,
    resume: Instant,
}

impl Nudges {
    pub fn new(readiness: Readiness, pauses: RangeInclusive<Duration>) -> Self {
        Self { readiness, pause: *pauses.start(), pauses, resume: Instant::now() }
    }

    pub async fn next(&mut self) {
        if Instant::now() < self.resume {
            sleep_until(self.resume).await;
        }
        self.readiness.any().await;
        let was_waiting = self.resume.elapsed() < self.pause + TIMER_RESOLUTION;
        self.pause = if was_waiting {
            self.pause.mul_f32(1.25).min(*self.pauses.end())
        } else {
            *self.pauses.start()
        };
        self.resume = Instant::now() + self.pause;
    }
}

pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// A moment that comes round again and again, or never.
pub struct Ticker {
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
