//! The header of a recording, which lists its events and features, and how it is read.

use super::labels::Declared;
use super::ledger::entry;
use super::note::Note;
use recorder_common::labels::MAX_LABELS;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::OpenError;
use super::attr::Attr;
use super::cursor::{Cursor, until_nul};
use super::event_name::UNKNOWN_TRACEPOINT;
use super::events::{Event, Events, MAX_EVENTS, MAX_IDS};
use super::features::{Feature, Features, MAX_FEATURE_BYTES};
use super::record::{Kind, Record};
use super::tracing::{Tracepoint, decode_section};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
const MAGIC_BIG_ENDIAN: &[u8; 8] = b"2ELIFREP";
const MAGIC_OLD: &[u8; 8] = b"PERFFILE";

pub const PIPE_HEADER_BYTES: usize = 16;
pub const FILE_HEADER_BYTES: usize = 104;
/// The size of the header before it had feature bits.
const OLD_FILE_HEADER_BYTES: u64 = 72;
pub const SECTION_BYTES: usize = 16;
const MAX_ATTR_BYTES: u64 = 4096;

#[derive(Clone, Debug, Default)]
pub struct Header {
    pub events: Events,
    pub features: Features,
    /// They are declared by notes, which come before any sample.
    pub labels: Vec<Declared>,
}

/// The first 16 bytes of a recording: the magic, which gives the byte order, and the header's size.
#[derive(Clone, Copy)]
pub struct Signature {
    pub big_endian: bool,
    header_size: u64,
}

impl Signature {
    pub fn parse(bytes: &[u8]) -> Result<Self, OpenError> {
        let mut cursor = Cursor::new(bytes);
        let (magic, size) = cursor.array().zip(cursor.u64()).ok_or(OpenError::NotARecording)?;
        let big_endian = match &magic {
            MAGIC => false,
            MAGIC_BIG_ENDIAN => true,
            // The old magic reads the same in both byte orders.
            MAGIC_OLD => size > u32::MAX.into(),
            _ => return Err(OpenError::NotARecording),
        };
        Ok(Self { big_endian, header_size: if big_endian { size.swap_bytes() } else { size } })
    }

    pub fn is_pipe(self) -> bool {
        self.header_size == PIPE_HEADER_BYTES as u64
    }
}

/// Reads sections of a seekable recording, checking each against the file's real length.
struct Sections<'a> {
    file: &'a File,
    len: u64,
    big_endian: bool,
}

impl Sections<'_> {
    fn read(&self, range: &Range<u64>, limit: u64) -> Option<Vec<u8>> {
        let size = range.end - range.start;
        if range.end > self.len || size > limit {
            return None;
        }
        let mut bytes = vec![0; size as usize];
        self.file.read_exact_at(&mut bytes, range.start).ok().map(|()| bytes)
    }

    fn cursor<'b>(&self, bytes: &'b [u8]) -> Cursor<'b> {
        Cursor::with_order(bytes, self.big_endian)
    }
}

fn section(cursor: &mut Cursor) -> Option<Range<u64>> {
    let start = cursor.u64()?;
    Some(start..start.checked_add(cursor.u64()?)?)
}

fn ids(mut cursor: Cursor) -> Vec<u64> {
    std::iter::from_fn(|| cursor.u64()).collect()
}

/// Where the records are in a file.
pub struct DataSection {
    /// Empty if the writer was killed before it filled in the size.
    pub range: Range<u64>,
    /// Whether the header lists features that the file does not contain.
    pub features_missing: bool,
}

impl Header {
    /// The size that all attrs are written with.
    pub(super) fn attr_size(&self) -> usize {
        self.events.iter().map(|event| event.attr.needed_size()).max().unwrap_or_default()
    }

    pub fn tracepoints_by_id(&self) -> foldhash::HashMap<u64, Tracepoint> {
        let section = self.features.opaque.get(&Feature::TRACING_DATA);
        let described = section.into_iter().flat_map(|section| decode_section(section));
        described.map(|tracepoint| (tracepoint.id, tracepoint)).collect()
    }

    /// Names the tracepoint events that have no name, from the tracing data.
    pub(super) fn name_tracepoints(&mut self) {
        let is_unnamed = |event: &Event| event.name == UNKNOWN_TRACEPOINT;
        if !self.events.iter().any(is_unnamed) {
            return;
        }
        let described = self.tracepoints_by_id();
        for index in 0..self.events.len() {
            let event = &self.events[index];
            if is_unnamed(event)
                && let Some(known) = described.get(&event.attr.config)
            {
                self.events.rename(index, format!("{}:{}", known.system, known.name));
            }
        }
    }

    pub(super) fn read(
        file: &File,
        signature: Signature,
    ) -> Result<(Self, DataSection), OpenError> {
        let sections =
            Sections { file, len: file.metadata()?.len(), big_endian: signature.big_endian };
        let size = signature.header_size.min(FILE_HEADER_BYTES as u64);
        let bytes = match sections.read(&(0..size), size) {
            Some(bytes) if size >= OLD_FILE_HEADER_BYTES => bytes,
            _ => return Err(OpenError::Damaged("it is cut short")),
        };
        let mut cursor = sections.cursor(&bytes[PIPE_HEADER_BYTES..]);
        let (Some(entry_size), Some(attrs), Some(data), _event_types) =
            (cursor.u64(), section(&mut cursor), section(&mut cursor), cursor.words(2))
        else {
            return Err(OpenError::Damaged("a section lies outside any file"));
        };
        let mut header = Self::default();
        header.read_events(&sections, &attrs, entry_size)?;
        let features_missing =
            data.is_empty() || !header.read_features(&sections, cursor.rest(), data.end);
        header.name_tracepoints();
        Ok((header, DataSection { range: data, features_missing }))
    }

    fn read_events(
        &mut self,
        sections: &Sections,
        attrs: &Range<u64>,
        entry_size: u64,
    ) -> Result<(), OpenError> {
        if !((Attr::OLDEST_SIZE + SECTION_BYTES) as u64..=MAX_ATTR_BYTES).contains(&entry_size) {
            return Err(OpenError::Damaged("the size of an event's attr is impossible"));
        }
        let table = sections
            .read(attrs, MAX_EVENTS as u64 * entry_size)
            .filter(|table| table.len() as u64 >= entry_size)
            .ok_or(OpenError::Damaged("the list of events is missing"))?;
        let mut id_budget = MAX_IDS as u64 * 8;
        for entry in table.chunks_exact(entry_size as usize) {
            let (attr, id_section) = entry.split_at(entry.len() - SECTION_BYTES);
            let id_bytes = section(&mut sections.cursor(id_section))
                .and_then(|range| sections.read(&range, id_budget))
                .ok_or(OpenError::Damaged("an event's ids are missing"))?;
            id_budget -= id_bytes.len() as u64;
            let attr = Attr::parse(attr, sections.big_endian);
            self.events.push(Event::unnamed(attr, ids(sections.cursor(&id_bytes))))?;
        }
        Ok(())
    }

    /// Returns whether every section that the bitmap lists is there.
    fn read_features(&mut self, sections: &Sections, bitmap: &[u8], table_start: u64) -> bool {
        let mut complete = true;
        for (index, feature) in listed_features(bitmap, sections.big_endian).enumerate() {
            if feature == Feature::RESERVED {
                continue;
            }
            let start = table_start.saturating_add((index * SECTION_BYTES) as u64);
            let range = sections
                .read(&(start..start.saturating_add(SECTION_BYTES as u64)), u64::MAX)
                .and_then(|entry| section(&mut sections.cursor(&entry)))
                .filter(|range| range.end <= sections.len);
            complete &= range.is_some();
            if feature <= Feature::LAST_KNOWN
                && let Some(range) = range
                && let Some(body) = sections.read(&range, MAX_FEATURE_BYTES)
            {
                self.features.add_section(feature, sections.cursor(&body), &mut self.events);
            } else {
                self.features.skipped += 1;
            }
        }
        complete
    }

    /// Applies a record with which a pipe sends part of the header, and ignores other records. The
    /// record's body must still be in the recording's byte order.
    pub(super) fn apply_record(
        &mut self,
        record: Record,
        big_endian: bool,
    ) -> Result<(), OpenError> {
        const UPDATE_NAME: u64 = 2;
        let mut body = Cursor::with_order(record.body(), big_endian);
        match record.kind() {
            Kind::ATTR => {
                let declared = Attr::parse(record.body(), big_endian).size as usize;
                let attr = body
                    .bytes(declared.max(Attr::OLDEST_SIZE) as u64)
                    .ok_or(OpenError::Damaged("an event's attr is cut short"))?;
                self.events.push(Event::unnamed(Attr::parse(attr, big_endian), ids(body)))?;
            }
            Kind::FEATURE => match body.u64().map(u8::try_from) {
                // perf closes the list with an empty feature, one past the last that it knows.
                _ if body.rest().is_empty() => {}
                Some(Ok(bit)) => self.features.add_section(Feature(bit), body, &mut self.events),
                _ => self.features.skipped += 1,
            },
            Kind::EVENT_TYPE => {
                if let Some(Note::Label { index: index @ ..MAX_LABELS, name, expression }) =
                    Note::parse(record)
                {
                    let [name, expression] =
                        [name, expression].map(|it| String::from_utf8_lossy(it).into());
                    *entry(&mut self.labels, index) = Declared { name, expression };
                }
            }
            Kind::BUILD_ID => drop(self.features.parse_binary(&mut Cursor::new(record.bytes()))),
            Kind::EVENT_UPDATE if body.u64() == Some(UPDATE_NAME) => {
                if let Some(index) = body.u64().and_then(|id| self.events.with_id(id)) {
                    self.events
                        .rename(index, String::from_utf8_lossy(until_nul(body.rest())).into());
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// The features whose bits are set. The bitmap is an array of the writer's `long`s. For a
/// big-endian writer, their width is inferred from the position of the HOSTNAME bit, which every
/// perf sets.
fn listed_features(bitmap: &[u8], big_endian: bool) -> impl Iterator<Item = Feature> {
    let is_set = move |bit: u8, byte_flip: usize| {
        bitmap.get(usize::from(bit / 8) ^ byte_flip).is_some_and(|byte| byte >> (bit % 8) & 1 != 0)
    };
    let byte_flip = if !big_endian {
        0
    } else if is_set(Feature::HOSTNAME.0, 3) && !is_set(Feature::HOSTNAME.0, 7) {
        3
    } else {
        7
    };
    (0..=u8::MAX).filter(move |&bit| is_set(bit, byte_flip)).map(Feature)
}
