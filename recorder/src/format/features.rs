//! The feature sections of a header, which describe the machine, the command and the binaries.

use std::collections::BTreeMap;

use bytes::BufMut;

use super::Pid;
use super::attr::Attr;
use super::cursor::{Cursor, padded_len, put_padded, until_nul};
use super::events::{Event, Events};
use super::record::{HEADER_BYTES, Mode, misc};
use super::side_band::BuildId;

/// The largest feature section that is read.
pub const MAX_FEATURE_BYTES: u64 = 64 << 20;

const STRING_ALIGN: usize = 64;

/// A feature's bit in the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Feature(pub u8);

impl Feature {
    /// Has no body. [`super::writer`] uses it to make a feature table look like a record.
    pub const RESERVED: Self = Self(0);
    pub const TRACING_DATA: Self = Self(1);
    pub const BUILD_ID: Self = Self(2);
    pub const HOSTNAME: Self = Self(3);
    pub const OS_RELEASE: Self = Self(4);
    pub const VERSION: Self = Self(5);
    pub const ARCH: Self = Self(6);
    pub const CPU_COUNT: Self = Self(7);
    pub const CPU_DESCRIPTION: Self = Self(8);
    pub const CPU_ID: Self = Self(9);
    pub const TOTAL_MEMORY: Self = Self(10);
    pub const COMMAND_LINE: Self = Self(11);
    pub const EVENT_DESC: Self = Self(12);
    pub const GROUP_DESC: Self = Self(17);
    pub const AUXTRACE: Self = Self(18);
    pub const SAMPLE_TIME: Self = Self(21);
    pub const DIRECTORY: Self = Self(24);
    pub const COMPRESSED: Self = Self(27);
    pub const CLOCK_DATA: Self = Self(29);
    /// The last feature that perf 6.1 and 6.12 know.
    pub const LAST_KNOWN: Self = Self(31);

    fn is_text(self) -> bool {
        matches!(self.0, 3..=6 | 8 | 9)
    }

    /// Whether the section describes how the records are laid out, and so would be wrong in a copy.
    fn describes_layout(self) -> bool {
        matches!(self, Self::AUXTRACE | Self::SAMPLE_TIME | Self::DIRECTORY | Self::COMPRESSED)
    }
}

/// The build id of one binary that the recording mentions.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Binary {
    pub path: Vec<u8>,
    pub build_id: BuildId,
    pub in_kernel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuCount {
    pub available: u32,
    pub online: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Features {
    pub texts: BTreeMap<Feature, String>,
    pub cpu_count: Option<CpuCount>,
    pub memory_kib: Option<u64>,
    pub command_line: Vec<String>,
    pub binaries: Vec<Binary>,
    /// Sections that are not parsed, and are copied unchanged.
    pub opaque: BTreeMap<Feature, Vec<u8>>,
    /// Whether the recording is a directory of files, as `perf record --threads` writes.
    pub is_directory: bool,
    /// The number of sections that were unknown, or too damaged to read.
    pub skipped: u32,
}

impl Features {
    pub fn text(&self, feature: Feature) -> Option<&str> {
        self.texts.get(&feature).map(String::as_str)
    }

    /// The start of the recording, as `(time by the recording's clock, wall-clock time)`.
    pub fn clock_reference(&self) -> Option<(u64, u64)> {
        let mut reference = Cursor::new(self.opaque.get(&Feature::CLOCK_DATA)?.get(8..)?);
        let wall = reference.u64()?;
        Some((reference.u64()?, wall))
    }

    /// Ties the recording's clock to the wall clock, by giving the same moment in both.
    pub fn set_clock_reference(&mut self, clock_id: i32, wall_ns: u64, own_ns: u64) {
        const VERSION: u64 = 1;
        let words = [VERSION | (clock_id as u64) << 32, wall_ns, own_ns];
        self.opaque.insert(Feature::CLOCK_DATA, words.map(u64::to_le_bytes).concat());
    }

    /// Converts a sample's time to nanoseconds since 1970. `None` without a clock reference.
    pub fn wall_clock(&self, time: u64) -> Option<u64> {
        let (start, wall_start) = self.clock_reference()?;
        wall_start.checked_add(time)?.checked_sub(start)
    }

    /// Parses one section, or counts it as skipped.
    pub(super) fn add_section(&mut self, feature: Feature, body: Cursor, events: &mut Events) {
        if feature > Feature::LAST_KNOWN || self.parse(feature, body, events).is_none() {
            self.skipped += 1;
        }
    }

    fn parse(&mut self, feature: Feature, mut body: Cursor, events: &mut Events) -> Option<()> {
        if feature.is_text() {
            self.texts.insert(feature, body.string()?);
            return Some(());
        }
        match feature {
            Feature::CPU_COUNT => {
                self.cpu_count = Some(CpuCount { available: body.u32()?, online: body.u32()? });
            }
            Feature::TOTAL_MEMORY => self.memory_kib = Some(body.u64()?),
            Feature::COMMAND_LINE => {
                self.command_line =
                    (0..body.u32()?).map(|_| body.string()).collect::<Option<_>>()?;
            }
            Feature::BUILD_ID => {
                while !body.rest().is_empty() {
                    self.parse_binary(&mut body)?;
                }
            }
            Feature::EVENT_DESC => parse_event_names(body, events)?,
            Feature::GROUP_DESC => {
                for _ in 0..body.u32()? {
                    body.string()?;
                    events.set_group_size(body.u32()? as usize, body.u32()?);
                }
            }
            Feature::DIRECTORY => self.is_directory = true,
            _ if feature.describes_layout() => {}
            // An unparsed section cannot be swapped, but tracing data declares its own byte order.
            _ if body.is_big_endian() && feature != Feature::TRACING_DATA => {}
            _ => drop(self.opaque.insert(feature, body.rest().to_vec())),
        }
        Some(())
    }

    /// Reads one build-id entry, which is framed like a record.
    pub(super) fn parse_binary(&mut self, cursor: &mut Cursor) -> Option<()> {
        let (_kind, bits, size) = (cursor.u32()?, cursor.u16()?, cursor.u16()?);
        let mut entry =
            Cursor::new(cursor.bytes(u64::from(size).checked_sub(HEADER_BYTES as u64)?)?);
        let (_pid, [id @ .., len, _, _, _]) = (entry.i32()?, entry.array::<24>()?);
        let len = if bits & misc::BUILD_ID_SIZE != 0 { id.len().min(len.into()) } else { id.len() };
        let mode = Mode::from_misc(bits);
        if let (Some(build_id), Mode::Kernel | Mode::User) = (BuildId::new(&id[..len]), mode) {
            let path = until_nul(entry.rest()).to_vec();
            self.binaries.push(Binary { path, build_id, in_kernel: mode == Mode::Kernel });
        }
        Some(())
    }

    /// Encodes the body of every section.
    pub(super) fn encode(&self, events: &[Event], attr_size: usize) -> BTreeMap<Feature, Vec<u8>> {
        let mut sections = self.opaque.clone();
        for (&feature, text) in &self.texts {
            put_string(sections.entry(feature).or_default(), text);
        }
        if let Some(CpuCount { available, online }) = self.cpu_count {
            sections.insert(Feature::CPU_COUNT, [available, online].map(u32::to_le_bytes).concat());
        }
        if let Some(kib) = self.memory_kib {
            sections.insert(Feature::TOTAL_MEMORY, kib.to_le_bytes().into());
        }
        if !self.command_line.is_empty() {
            let out = sections.entry(Feature::COMMAND_LINE).or_default();
            out.put_u32_le(self.command_line.len() as u32);
            for word in &self.command_line {
                put_string(out, word);
            }
        }
        if !self.binaries.is_empty() {
            sections.insert(Feature::BUILD_ID, encode_binaries(&self.binaries));
        }
        sections.insert(Feature::EVENT_DESC, encode_events(events, attr_size));
        if let Some(body) = encode_groups(events) {
            sections.insert(Feature::GROUP_DESC, body);
        }
        sections
    }
}

fn parse_event_names(mut body: Cursor, events: &mut Events) -> Option<()> {
    let (count, attr_size) = (body.u32()?, body.u32()?);
    for position in 0..count as usize {
        body.bytes(attr_size.into())?;
        let (id_count, name) = (body.u32()?, body.string()?);
        let first_id = Cursor::with_order(body.words(id_count.into())?, body.is_big_endian()).u64();
        let index = first_id.and_then(|id| events.with_id(id)).unwrap_or(position);
        events.rename(index, name);
    }
    Some(())
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_u32_le(padded_len(text.as_bytes(), STRING_ALIGN) as u32);
    put_padded(out, text.as_bytes(), STRING_ALIGN);
}

pub(super) fn encode_binaries(binaries: &[Binary]) -> Vec<u8> {
    let mut out = Vec::new();
    for Binary { path, build_id, in_kernel } in binaries {
        let size = HEADER_BYTES + 4 + 24 + padded_len(path, STRING_ALIGN);
        let Ok(size) = u16::try_from(size) else { continue };
        out.put_u32_le(0);
        out.put_u16_le(
            misc::BUILD_ID_SIZE | if *in_kernel { Mode::Kernel } else { Mode::User } as u16,
        );
        out.put_u16_le(size);
        out.put_i32_le(Pid::NONE.0);
        out.put_slice(build_id.padded());
        out.put_u32_le(build_id.bytes().len() as u32);
        put_padded(&mut out, path, STRING_ALIGN);
    }
    out
}

fn encode_events(events: &[Event], attr_size: usize) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_u32_le(events.len() as u32);
    out.put_u32_le(attr_size as u32);
    for event in events {
        Attr::encode(&event.attr, attr_size, &mut out);
        out.put_u32_le(event.ids.len() as u32);
        put_string(&mut out, &event.name);
        for &id in &event.ids {
            out.put_u64_le(id);
        }
    }
    out
}

fn encode_groups(events: &[Event]) -> Option<Vec<u8>> {
    let leaders = || events.iter().enumerate().filter(|(_, event)| event.group_size > 1);
    leaders().next()?;
    let mut out = Vec::new();
    out.put_u32_le(leaders().count() as u32);
    for (index, leader) in leaders() {
        put_string(&mut out, "{anon_group}");
        out.put_u32_le(index as u32);
        out.put_u32_le(leader.group_size);
    }
    Some(out)
}
