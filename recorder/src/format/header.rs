//! What a recording says about itself before its records: events and features.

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
}

/// What the first 16 bytes say.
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

/// A seekable recording, read with checks against its real length.
struct Sections<'a> {
    file: &'a File,
    len: u64,
    big_endian: bool,
}

impl Sections<'_> {
    fn read(&self, range: &Range<u64>, limit: u64) -> Option<Vec<u8>> {
        let size = range.end - range.start;
        let mut bytes = vec![0; (range.end <= self.len && size <= limit).then_some(size)? as usize];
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

/// Where a file keeps its records.
pub struct DataSection {
    /// Empty if the writer did not live to fill it in.
    pub range: Range<u64>,
    /// Whether features are announced that the file does not hold.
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

    /// Gives tracepoint events that came without a name the one in the tracing data.
    pub(super) fn name_tracepoints(&mut self) {
        let is_unnamed = |event: &Event| event.name == UNKNOWN_TRACEPOINT;
        if !self.events.iter().any(is_unnamed) {
            return;
        }
        let described = self.tracepoints_by_id();
        for index in 0..self.events.len() {
            let event = &self.events[index];
            if let Some(known) = described.get(&event.attr.config).filter(|_| is_unnamed(event)) {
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
        let bytes = sections
            .read(&(0..size), size)
            .filter(|_| size >= OLD_FILE_HEADER_BYTES)
            .ok_or(OpenError::Damaged("it is cut short"))?;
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

    /// Returns whether every announced section is there.
    fn read_features(&mut self, sections: &Sections, bitmap: &[u8], table_start: u64) -> bool {
        let mut complete = true;
        for (index, feature) in announced_features(bitmap, sections.big_endian).enumerate() {
            if feature == Feature::RESERVED {
                continue;
            }
            let start = table_start.saturating_add((index * SECTION_BYTES) as u64);
            let range = sections
                .read(&(start..start.saturating_add(SECTION_BYTES as u64)), u64::MAX)
                .and_then(|entry| section(&mut sections.cursor(&entry)))
                .filter(|range| range.end <= sections.len);
            complete &= range.is_some();
            let known = range.filter(|_| feature <= Feature::LAST_KNOWN);
            match known.and_then(|range| sections.read(&range, MAX_FEATURE_BYTES)) {
                Some(body) => {
                    self.features.absorb(feature, sections.cursor(&body), &mut self.events);
                }
                None => self.features.skipped += 1,
            }
        }
        complete
    }

    /// Takes in a record by which a pipe sends a part of the header. Its body is not swapped.
    pub(super) fn absorb(&mut self, record: Record, big_endian: bool) -> Result<(), OpenError> {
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
                Some(Ok(bit)) => self.features.absorb(Feature(bit), body, &mut self.events),
                _ => self.features.skipped += 1,
            },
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

/// The bitmap is an array of the producer's `long`s. Which width a big-endian producer had shows
/// in where the host name's bit lies, since every perf writes that feature.
fn announced_features(bitmap: &[u8], big_endian: bool) -> impl Iterator<Item = Feature> {
    let is_set = move |bit: u8, byte_flip: usize| {
        bitmap.get(usize::from(bit / 8) ^ byte_flip).is_some_and(|byte| byte >> (bit % 8) & 1 != 0)
    };
    let byte_flip = match big_endian {
        false => 0,
        true if is_set(Feature::HOSTNAME.0, 3) && !is_set(Feature::HOSTNAME.0, 7) => 3,
        true => 7,
    };
    (0..=u8::MAX).filter(move |&bit| is_set(bit, byte_flip)).map(Feature)
}
