//! The reading path for records that come straight from rings.

use anyhow::{Result, bail};

use super::decode::Visitor;
use super::framer::Framer;
use super::header::Header;
use super::ledger::Ledger;
use super::stream::{Progress, Source, Stream};

pub struct LiveStream {
    stream: Stream,
    source: Source,
}

impl LiveStream {
    pub fn new(header: Header) -> Self {
        Self {
            stream: Stream::new(header, false),
            source: Source::new(Framer::new(0, false), None),
        }
    }

    pub fn header(&self) -> &Header {
        &self.stream.header
    }

    pub fn ledger(&self) -> &Ledger {
        &self.stream.summary().ledger
    }

    /// Takes whole records, and delivers those that their round marks release.
    pub fn feed(&mut self, mut records: &[u8], to: &mut impl Visitor) -> Result<()> {
        loop {
            match self.stream.advance(&mut self.source, &mut records, to)? {
                Progress::More => {}
                Progress::Dry => return Ok(()),
                Progress::Damaged(why) => bail!("a ring gave what is not a record: {why}"),
            }
        }
    }

    pub fn finish(self, to: &mut impl Visitor) -> Result<Header> {
        Ok(self.stream.finish(to)?.0)
    }
}
