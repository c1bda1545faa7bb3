//! Sorts and decodes records that come straight from the rings.

use anyhow::{Result, bail};

use super::decode::Visitor;
use super::header::Header;
use super::ledger::Ledger;
use super::stream::{Progress, RecordSource, Stream};

pub struct LiveStream {
    stream: Stream,
    source: RecordSource,
}

impl LiveStream {
    pub fn new(header: Header) -> Self {
        Self { stream: Stream::new(header, false), source: RecordSource::of_rings() }
    }

    pub fn header(&self) -> &Header {
        &self.stream.header
    }

    pub fn ledger(&self) -> &Ledger {
        &self.stream.summary().ledger
    }

    pub fn ledger_mut(&mut self) -> &mut Ledger {
        self.stream.ledger_mut()
    }

    /// Takes whole records, and delivers as many as the FINISHED_ROUND records among them allow.
    pub fn feed(&mut self, mut records: &[u8], to: &mut impl Visitor) -> Result<()> {
        loop {
            match self.stream.advance(&mut self.source, &mut records, to)? {
                Progress::More => {}
                Progress::OutOfInput => return Ok(()),
                Progress::Damaged(why) => bail!("a ring gave what is not a record: {why}"),
            }
        }
    }

    /// Delivers the records whose time is at most `limit`, without waiting for a round to end.
    pub fn release(&mut self, limit: u64, to: &mut impl Visitor) -> Result<()> {
        self.stream.release(limit, to)
    }
}
