//! A recording whose records go to its caller instead of a file, for `top`.

use std::sync::mpsc::{Receiver, channel};

use anyhow::Result;
use bytes::BytesMut;

use super::session::Session;
use crate::format::record::{Kind, put_record};
use crate::format::{Header, LiveStream, Visitor};
use crate::output::Destination;
use crate::perf::event::can_sample;
use crate::plan::Plan;
use crate::plan::options::Options;

pub struct Live {
    session: Session,
    records: Receiver<Vec<u8>>,
    pub stream: LiveStream,
}

impl Live {
    /// `options` must have a target that is running already.
    pub fn start(options: &Options) -> Result<Self> {
        let (sender, records) = channel();
        let mut session = Session::open(
            options,
            Plan::new(options, can_sample)?,
            None,
            Destination::Channel(sender),
        )?;
        session.begin(options, None)?;
        let header = Header { events: session.events.clone(), features: session.features.clone() };
        Ok(Self { session, records, stream: LiveStream::new(header) })
    }

    /// Keeps the rings from filling. It must be called several times a second.
    pub fn tend(&mut self) {
        self.session.consume_nudges();
        self.session.drain();
    }

    /// Delivers everything up to now.
    pub fn collect(&mut self, to: &mut impl Visitor) -> Result<()> {
        self.session.settle(false)?;
        self.session.harvest(true);
        self.session.drain();
        self.session.pipeline.catch_up();
        anyhow::ensure!(
            !self.session.pipeline.has_stopped(),
            "sampling stopped unexpectedly; try `recorder record` for the cause"
        );
        self.records.try_iter().try_for_each(|records| self.stream.feed(&records, to))?;
        // Two marks release all that came before them.
        let mut marks = BytesMut::new();
        (0..2).for_each(|_| put_record(&mut marks, Kind::FINISHED_ROUND, 0, |_| {}));
        self.stream.feed(&marks, to)
    }

    pub fn targets_ended(&self) -> bool {
        self.session.targets_ended()
    }
}
