//! The latest samples, in memory, for any number of readers.
//!
//! Each batch is stamped with its arrival. A reader asks for marks, at which everything is drained,
//! and gets the batches between two of them. So stretches that share a mark add up exactly, with
//! their ledgers. All times are by the monotonic clock.

mod feed;
mod segment;
mod services;
mod stretch;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use feed::Feed;
use segment::Segment;
use services::Services;
pub use services::{MAX_SERVICES, Selection};
pub use stretch::{Start, Stretch};

use crate::format::Header;
use crate::format::ledger::Ledger;

/// Whoever was asked for a mark may have been replaced meanwhile.
const REMINDER: Duration = Duration::from_secs(1);

/// The oldest samples go once either is passed.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub length: Duration,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// All that was sampled up to then has arrived.
    pub time: u64,
    arrival: u64,
}

#[derive(Clone)]
pub struct Window(Arc<Shared>);

struct Shared {
    size: Size,
    contents: Mutex<Contents>,
    demand: Notify,
    marks: watch::Sender<Mark>,
}

#[derive(Default)]
pub struct Contents {
    /// Of all that it was ever given.
    pub ledger: Ledger,
    /// How often it got a feed.
    pub feeds: u64,
    /// Whether the last filter that was offered was refused.
    pub has_refused_filter: bool,
    pub services: Services,
    sealed: VecDeque<Arc<Segment>>,
    open: Segment,
}

impl Contents {
    pub fn header(&self) -> &Arc<Header> {
        &self.open.header
    }

    pub fn bytes(&self) -> usize {
        self.sealed.iter().map(|segment| segment.bytes()).sum::<usize>() + self.open.bytes()
    }

    /// When its oldest samples began to arrive.
    pub fn start(&self) -> u64 {
        self.sealed.front().map_or(&self.open, |oldest| oldest).arrivals.start
    }
}

impl Window {
    pub fn new(size: Size) -> Self {
        let (contents, marks) = (Mutex::default(), watch::Sender::default());
        Self(Arc::new(Shared { size, contents, demand: Notify::new(), marks }))
    }

    pub fn size(&self) -> Size {
        self.0.size
    }

    /// The feed waits while it is held.
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The latest mark, or if that is from before `time`, a new one.
    pub async fn mark_from(&self, time: u64) -> Mark {
        let mut marks = self.0.marks.subscribe();
        loop {
            let mark = *marks.borrow_and_update();
            if mark.time >= time {
                return mark;
            }
            self.0.demand.notify_one();
            let _ = tokio::time::timeout(REMINDER, marks.changed()).await;
        }
    }

    /// Waits until a reader wants a mark.
    pub async fn demand(&self) {
        self.0.demand.notified().await;
    }

    pub fn stretch(&self, start: Start, end: Mark, selection: Option<Selection>) -> Stretch {
        let contents = self.contents();
        let start =
            if start.arrival() < contents.start() { Start::At(contents.start()) } else { start };
        let sealed = contents.sealed.iter().filter(|it| it.arrivals.end > start.arrival()).cloned();
        let segments = sealed.chain([Arc::new(contents.open.clone())]).collect();
        Stretch::new(segments, start, end, selection)
    }
}
