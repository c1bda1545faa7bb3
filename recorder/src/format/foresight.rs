//! Brings forward the names that were written after their samples, as those of JIT code can be.
//!
//! That takes a second pass over the file, so it is made only if a note says that there may be any.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::Result;

use super::decode::Visitor;
use super::framer::Framer;
use super::header::Header;
use super::note::Note;
use super::record::{Kind, Record};
use super::sample::Sample;
use super::stream::{Progress, Source, Stream};

/// Records that can be read again, without moving the file's position.
pub struct Data {
    pub file: Rc<File>,
    pub range: Range<u64>,
    /// As it is before the first record.
    pub header: Header,
}

/// Passes everything on, and the late names of its data as soon as they are announced.
pub struct Foresight<'a, V> {
    to: &'a mut V,
    data: Option<Data>,
    has_looked_ahead: bool,
}

impl<'a, V: Visitor> Foresight<'a, V> {
    pub fn new(to: &'a mut V, data: Option<Data>) -> Self {
        Self { to, data, has_looked_ahead: false }
    }

    #[cold]
    fn look_ahead(&mut self, header: &Header) -> Result<()> {
        let Some(Data { file, range, header: first }) = self.data.take() else { return Ok(()) };
        self.has_looked_ahead = true;
        let mut source = Source::new(Framer::new(range.start, false), Some(Rc::clone(&file)));
        let (mut stream, mut input) = (Stream::new(first, false), Stretch { file: &file, range });
        let mut late = LateNames(&mut |record| self.to.record(header, record));
        while let Progress::More = stream.advance(&mut source, &mut input, &mut late)? {}
        Ok(())
    }
}

fn has_late_names(record: Record) -> bool {
    matches!(Note::parse(record), Some(Note::Names { is_late: true, .. }))
}

impl<V: Visitor> Visitor for Foresight<'_, V> {
    const SPLITS_COUNTERS: bool = V::SPLITS_COUNTERS;

    #[inline(always)]
    fn sample(&mut self, header: &Header, sample: &Sample) -> Result<()> {
        self.to.sample(header, sample)
    }

    fn record(&mut self, header: &Header, record: Record) -> Result<()> {
        if record.kind() == Kind::EVENT_TYPE && self.has_looked_ahead && has_late_names(record) {
            return Ok(());
        }
        self.to.record(header, record)?;
        match Note::parse(record) {
            Some(Note::NamesMayBeLate) => {
                self.to.record(header, record)?;
                self.look_ahead(header)
            }
            _ => Ok(()),
        }
    }
}

struct LateNames<'a>(&'a mut dyn FnMut(Record) -> Result<()>);

impl Visitor for LateNames<'_> {
    const SPLITS_COUNTERS: bool = false;

    fn sample(&mut self, _: &Header, _: &Sample) -> Result<()> {
        Ok(())
    }

    fn record(&mut self, _: &Header, record: Record) -> Result<()> {
        if has_late_names(record) { self.0(record) } else { Ok(()) }
    }
}

struct Stretch<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for Stretch<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.range.end.saturating_sub(self.range.start).min(out.len() as u64);
        let read = self.file.read_at(&mut out[..len as usize], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}
