//! The window of `recorder serve`: the latest samples, in memory, for any number of readers.
//!
//! The window consists of segments of up to 30 s. Each has its own names, and is compressed once it
//! is full. The side-band is not stored as a whole: each sample comes with just the thread names,
//! mappings and cgroup that its segment lacks. So short-lived processes take no room unless they
//! are sampled.
//!
//! Each batch of records is stamped with its arrival time. A reader asks the recording for a
//! [`Mark`], which drains everything as the end of a part does, and gets the batches between two
//! marks. So consecutive intervals that share a mark add up exactly, and so do their ledgers.
//!
//! A mark does not cut the waits that are going on, since that would change the profiles of other
//! readers. It only adds a preview of each, which is seen by the intervals that end at that mark.
//!
//! All times are by the monotonic clock.

mod feed;
mod interval;
mod segment;
mod services;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::{Notify, watch};

pub use feed::Feed;
pub use interval::{Interval, Listing, Start};
use segment::Segment;
use services::Services;
pub use services::{MAX_SERVICES, ServiceSelection};

use crate::format::Header;
use crate::format::ledger::Ledger;

/// How often a request for a mark is repeated. The session that got the request may have been
/// replaced before it set the mark.
const MARK_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The window's limits. The oldest segments are evicted once either is exceeded.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub length: Duration,
    pub bytes: usize,
}

/// A boundary between two batches, at which the rings were drained.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// Every sample up to this time arrived before the mark. It is also the time of its previews.
    pub time: u64,
    /// The mark's position among the arrival times of the batches.
    arrival: u64,
}

#[derive(Clone)]
pub struct Window(Arc<Shared>);

struct Shared {
    size: Size,
    contents: Mutex<Contents>,
    /// Notified when a reader wants a new mark.
    mark_requested: Notify,
    /// The latest mark.
    marks: watch::Sender<Mark>,
}

#[derive(Default)]
pub struct Contents {
    /// The ledger of all records since the set of events last changed, including evicted records.
    pub ledger: Ledger,
    /// How many [`Feed`]s the window has had: one for each time that sampling started.
    pub feeds: u64,
    /// Whether the latest attempt to change the filter was refused.
    pub has_refused_filter: bool,
    pub services: Services,
    /// The full, compressed segments, oldest first.
    sealed: VecDeque<Arc<Segment>>,
    /// The segment that is being filled.
    open: Segment,
    /// Whether a reader wants the heap to be listed at the next mark, and the latest such listing. It has
    /// every block that is in use, however old, and so is no part of any segment.
    pub wants_listing: bool,
    listing: Option<Arc<Segment>>,
}

impl Contents {
    pub fn header(&self) -> &Arc<Header> {
        &self.open.header
    }

    pub fn bytes(&self) -> usize {
        self.sealed.iter().map(|segment| segment.bytes()).sum::<usize>() + self.open.bytes()
    }

    /// When the oldest segment began.
    pub fn start(&self) -> u64 {
        self.sealed.front().map_or(&self.open, |oldest| oldest).arrivals.start
    }
}

impl Window {
    pub fn new(size: Size) -> Self {
        let contents = Mutex::default();
        let marks = watch::Sender::default();
        Self(Arc::new(Shared { size, contents, mark_requested: Notify::new(), marks }))
    }

    pub fn size(&self) -> Size {
        self.0.size
    }

    /// Locks the contents. The recording cannot write to the window until the guard is dropped.
    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the latest mark if it is at or after `time`. Otherwise requests marks until one is.
    pub async fn mark_at_or_after(&self, time: u64) -> Mark {
        let mut marks = self.0.marks.subscribe();
        loop {
            let mark = *marks.borrow_and_update();
            if mark.time >= time {
                return mark;
            }
            self.0.mark_requested.notify_one();
            let _ = tokio::time::timeout(MARK_RETRY_INTERVAL, marks.changed()).await;
        }
    }

    /// Waits until a reader wants a mark.
    pub async fn mark_requested(&self) {
        self.0.mark_requested.notified().await;
    }

    /// See [`Interval::add_heap`].
    pub fn listing(&self) -> Option<Listing> {
        self.contents().listing.clone().map(Listing)
    }

    /// Takes the segments from `start` on. The open segment is copied, and the others are shared.
    pub fn interval(
        &self,
        start: Start,
        end: Mark,
        selection: Option<ServiceSelection>,
    ) -> Interval {
        let contents = self.contents();
        let start =
            if start.arrival() < contents.start() { Start::At(contents.start()) } else { start };
        let sealed = contents.sealed.iter().filter(|it| it.arrivals.end > start.arrival()).cloned();
        let segments = sealed.chain([Arc::new(contents.open.clone())]).collect();
        Interval::new(segments, start, end, selection, contents.ledger.clone())
    }
}
