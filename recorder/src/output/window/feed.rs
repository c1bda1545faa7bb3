//! The output that fills a window. When the set of CPUs changes, a new session is opened, with a
//! new feed into the same window.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::BytesMut;

use super::segment::Segment;
use super::{Contents, Mark, Window};
use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::format::note::{Counter, put_increment};
use crate::format::record::{Kind, Record};
use crate::format::side_band::SideBand;
use crate::host::clock::Clock;
use crate::machine::Machine;
use crate::machine::owner::Service;
use crate::output::ListingPlace;
use crate::output::{Output, Written};

/// Every segment repeats the names that it needs, so short segments would waste memory.
const SEGMENT_LENGTH: Duration = Duration::from_secs(30);
const MAX_SEGMENT_BYTES: usize = 4 << 20;
/// Segments are sized so that at least this many fit into the window uncompressed.
const MIN_SEGMENTS: usize = 4;

pub struct Feed {
    window: Window,
    header: Arc<Header>,
    /// The notes that a file of this recording would start with.
    opening: BytesMut,
    /// The ledger of this feed's records alone.
    ledger: Ledger,
    last_arrival: u64,
}

impl Feed {
    /// The records must come from a serializer that has an [`crate::machine::Excerpt`]. If the
    /// events differ from those of the previous feed, the window's segments and ledger are dropped.
    pub fn new(window: Window, header: Header, opening: BytesMut) -> Result<Self> {
        let mut contents = window.contents();
        let names =
            |header: &Header| Vec::from_iter(header.events.iter().map(|it| it.name.clone()));
        let has_other_events = names(contents.header()) != names(&header);
        contents.feeds += 1;
        let is_restart = contents.feeds > 1;
        drop(contents);

        let header = Arc::new(header);
        let ledger = Ledger::default();
        let mut feed = Self { window, header, opening, ledger, last_arrival: 0 };
        feed.start_segment()?;
        if has_other_events {
            let mut contents = feed.window.contents();
            contents.sealed = Default::default();
            contents.ledger = Ledger::default();
        }
        let mut note = BytesMut::new();
        put_increment(&mut note, 0, Counter::CPU_CHANGES, is_restart.into());
        feed.write(&note)?;
        Ok(feed)
    }

    /// The current time, adjusted so that no two arrival times are equal.
    fn next_arrival(&mut self) -> u64 {
        self.last_arrival = Clock::MONOTONIC.now_ns().max(self.last_arrival + 1);
        self.last_arrival
    }

    fn start_segment(&mut self) -> Result<()> {
        let mut opening = self.opening.clone();
        self.ledger.filter_changes.put_last(&mut opening);
        let next = Segment::new(Arc::clone(&self.header), opening.freeze(), self.next_arrival());
        let mut contents = self.window.contents();
        let mut full = std::mem::replace(&mut contents.open, next);
        full.compress()?;
        contents.sealed.push_back(Arc::new(full));
        self.evict_oldest(&mut contents);
        Ok(())
    }

    /// Evicts the segments that are too old, and as many more as it takes for the window to stay
    /// within its size once the open segment is full.
    fn evict_oldest(&self, contents: &mut Contents) {
        let reserved = self.segment_bytes().saturating_sub(contents.open.bytes());
        let size = self.window.size();
        let mut bytes = contents.bytes() + reserved;
        let cutoff = self.last_arrival.saturating_sub(size.length.as_nanos() as u64);
        while let Some(oldest) =
            contents.sealed.pop_front_if(|it| bytes > size.bytes || it.arrivals.end < cutoff)
        {
            bytes -= oldest.bytes();
        }
        contents.services.forget_before(contents.start());
    }

    /// The size at which the open segment is full.
    fn segment_bytes(&self) -> usize {
        MAX_SEGMENT_BYTES.min(self.window.size().bytes / MIN_SEGMENTS)
    }
}

impl Output for Feed {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        let arrival = self.next_arrival();
        let mut contents = self.window.contents();
        for record in Record::all(records) {
            self.ledger.count_written(record, &self.header.events);
            contents.ledger.count_written(record, &self.header.events);
            // In each segment, a CGROUP record precedes the first sample of that cgroup.
            if record.kind() == Kind::CGROUP
                && let Some(SideBand::Cgroup { path, .. }) = SideBand::parse(record)
                && let Some(service) = Service::of_cgroup(path)
            {
                contents.open.note_sampled(&service);
                contents.services.note_sampled(service, arrival);
            }
        }
        contents.open.add(records, arrival);
        if contents.open.bytes() > self.segment_bytes() {
            self.evict_oldest(&mut contents);
        }
        Ok(())
    }

    fn rotate(&mut self, _: &Machine, time: u64) -> Result<()> {
        let arrival = self.next_arrival();
        self.window.0.marks.send_replace(Mark { time, arrival });
        Ok(())
    }

    fn listing_place(&mut self) -> ListingPlace {
        let is_wanted = std::mem::take(&mut self.window.contents().wants_listing);
        if is_wanted { ListingPlace::Apart } else { ListingPlace::Nowhere }
    }

    fn write_listing(&mut self, records: &[u8]) -> Result<()> {
        let mut listing = Segment::new(Arc::clone(&self.header), Default::default(), 0);
        listing.add(records, 0);
        listing.compress()?;
        self.window.contents().listing = Some(Arc::new(listing));
        Ok(())
    }

    fn needs_names_again(&self) -> bool {
        let open = &self.window.contents().open;
        let age =
            Duration::from_nanos(Clock::MONOTONIC.now_ns().saturating_sub(open.arrivals.start));
        open.bytes() >= self.segment_bytes() || age >= SEGMENT_LENGTH
    }

    fn restart_names(&mut self) -> Result<()> {
        self.start_segment()
    }

    fn bytes(&self) -> u64 {
        self.window.contents().bytes() as u64
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn finish(self: Box<Self>) -> Result<Written> {
        let bytes = self.bytes();
        let header = Header::clone(&self.header);
        Ok(Written { path: Default::default(), header, ledger: self.ledger, bytes })
    }
}
