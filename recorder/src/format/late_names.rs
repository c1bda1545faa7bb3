//! Delivers late names early. Names are late if they were written after the samples that need them,
//! as can happen with JIT code, or with a binary that could not be read at first.
//!
//! Finding them means reading the file twice, so it is done only if a note says that there may be
//! late names.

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
use super::stream::{Progress, RecordSource, Stream};

/// The records of a file that can be read a second time, without moving the file's position.
pub struct RereadableData {
    pub file: Rc<File>,
    pub range: Range<u64>,
    /// The header as it is before the first record. In pipe mode, records add to it.
    pub header: Header,
}

/// A visitor that forwards everything to another. At the first [`Note::NamesMayBeLate`] it delivers
/// all late names of the file, and skips them when they come up again.
pub struct LookAhead<'a, V> {
    to: &'a mut V,
    data: Option<RereadableData>,
    has_looked_ahead: bool,
}

impl<'a, V: Visitor> LookAhead<'a, V> {
    pub fn new(to: &'a mut V, data: Option<RereadableData>) -> Self {
        Self { to, data, has_looked_ahead: false }
    }

    #[cold]
    fn look_ahead(&mut self, header: &Header) -> Result<()> {
        let Some(RereadableData { file, range, header: initial_header }) = self.data.take() else {
            return Ok(());
        };
        self.has_looked_ahead = true;
        let mut source = RecordSource::new(Framer::new(range.start, false), Some(Rc::clone(&file)));
        let mut stream = Stream::new(initial_header, false);
        let mut input = FileRange { file: &file, range };
        let mut late = OnlyLateNames(&mut |record| self.to.record(header, record));
        while let Progress::More = stream.advance(&mut source, &mut input, &mut late)? {}
        Ok(())
    }
}

fn has_late_names(record: Record) -> bool {
    matches!(Note::parse(record), Some(Note::Names { is_late: true, .. }))
}

impl<V: Visitor> Visitor for LookAhead<'_, V> {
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
            Some(Note::NamesMayBeLate) => self.look_ahead(header),
            _ => Ok(()),
        }
    }
}

/// A visitor that passes only the notes with late names to a callback.
struct OnlyLateNames<'a>(&'a mut dyn FnMut(Record) -> Result<()>);

impl Visitor for OnlyLateNames<'_> {
    const SPLITS_COUNTERS: bool = false;

    fn sample(&mut self, _: &Header, _: &Sample) -> Result<()> {
        Ok(())
    }

    fn record(&mut self, _: &Header, record: Record) -> Result<()> {
        if has_late_names(record) { self.0(record) } else { Ok(()) }
    }
}

/// Reads a range of a file, without moving the file's position.
struct FileRange<'a> {
    file: &'a File,
    range: Range<u64>,
}

impl Read for FileRange<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.range.end.saturating_sub(self.range.start).min(out.len() as u64);
        let read = self.file.read_at(&mut out[..len as usize], self.range.start)?;
        self.range.start += read as u64;
        Ok(read)
    }
}
