//! The output that fills a window, for as long as one set of events is open.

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
use crate::output::{Output, Written};

/// Each segment has its names written anew, so they must not be short.
const SEGMENT_LENGTH: Duration = Duration::from_secs(30);
const MAX_SEGMENT_BYTES: usize = 4 << 20;
/// The window has room for at least so many before they are compressed.
const MIN_SEGMENTS: usize = 4;

pub struct Feed {
    window: Window,
    header: Arc<Header>,
    /// The notes that every file of the recording would start with.
    opening: BytesMut,
    ledger: Ledger,
    last_arrival: u64,
}

impl Feed {
    /// It takes records from a serializer that has an [`crate::machine::Excerpt`].
    pub fn new(window: Window, header: Header, opening: BytesMut) -> Result<Self> {
        let mut contents = window.contents();
        let names =
            |header: &Header| Vec::from_iter(header.events.iter().map(|it| it.name.clone()));
        let has_other_events = names(contents.header()) != names(&header);
        contents.feeds += 1;
        let is_restart = contents.feeds > 1;
        drop(contents);

        let (header, ledger) = (Arc::new(header), Ledger::default());
        let mut feed = Self { window, header, opening, ledger, last_arrival: 0 };
        feed.start_segment()?;
        if has_other_events {
            let mut contents = feed.window.contents();
            (contents.sealed, contents.ledger) = Default::default();
        }
        let mut note = BytesMut::new();
        put_increment(&mut note, 0, Counter::CPU_CHANGES, is_restart.into());
        feed.write(&note).map(|()| feed)
    }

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
        self.let_go_of_oldest(&mut contents);
        Ok(())
    }

    /// It leaves room for the open segment to grow.
    fn let_go_of_oldest(&self, contents: &mut Contents) {
        let room = self.segment_bytes().saturating_sub(contents.open.bytes());
        let (size, mut bytes) = (self.window.size(), contents.bytes() + room);
        let horizon = self.last_arrival.saturating_sub(size.length.as_nanos() as u64);
        while let Some(oldest) =
            contents.sealed.pop_front_if(|it| bytes > size.bytes || it.arrivals.end < horizon)
        {
            bytes -= oldest.bytes();
        }
        contents.services.forget_before(contents.start());
    }

    fn segment_bytes(&self) -> usize {
        MAX_SEGMENT_BYTES.min(self.window.size().bytes / MIN_SEGMENTS)
    }
}

impl Output for Feed {
    fn write(&mut self, records: &[u8]) -> Result<()> {
        let (arrival, mut contents) = (self.next_arrival(), self.window.contents());
        for record in Record::all(records) {
            self.ledger.enter(record, &self.header.events);
            contents.ledger.enter(record, &self.header.events);
            // Each segment tells of a cgroup just before its first sample of it.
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
            self.let_go_of_oldest(&mut contents);
        }
        Ok(())
    }

    fn rotate(&mut self, _: &Machine, time: u64) -> Result<()> {
        let arrival = self.next_arrival();
        self.window.0.marks.send_replace(Mark { time, arrival });
        Ok(())
    }

    fn wants_names_anew(&self) -> bool {
        let open = &self.window.contents().open;
        let age =
            Duration::from_nanos(Clock::MONOTONIC.now_ns().saturating_sub(open.arrivals.start));
        open.bytes() >= self.segment_bytes() || age >= SEGMENT_LENGTH
    }

    fn start_names_anew(&mut self) -> Result<()> {
        self.start_segment()
    }

    fn bytes(&self) -> u64 {
        self.window.contents().bytes() as u64
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn finish(self: Box<Self>) -> Result<Written> {
        let (bytes, header) = (self.bytes(), Header::clone(&self.header));
        Ok(Written { path: Default::default(), header, ledger: self.ledger, bytes })
    }
}
