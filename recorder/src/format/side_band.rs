//! Parses and writes side-band records, which are needed to interpret samples: mappings, thread
//! names, forks, exits, kernel symbols and cgroups. It also writes the records that report losses.

use std::fmt;

use bytes::{BufMut, BytesMut};

use super::attr::Attr;
use super::cursor::{Cursor, put_padded, until_nul};
use super::record::{Kind, Mode, Record, Trailer, misc, put_record};
use super::{Pid, Tid};

/// Longer names are truncated when they are written. This is the kernel's `PATH_MAX`.
const MAX_NAME_BYTES: usize = 4096;

/// The identity of a binary. perf.data holds at most 20 bytes of it.
#[derive(Clone, Copy, Debug, Eq)]
pub struct BuildId {
    bytes: [u8; 20],
    len: u8,
}

impl BuildId {
    /// `None` if the id is empty or all zeros.
    pub fn new(id: &[u8]) -> Option<Self> {
        let len = id.len().min(20);
        let mut bytes = [0; 20];
        bytes[..len].copy_from_slice(&id[..len]);
        (bytes != [0; 20]).then_some(Self { bytes, len: len as u8 })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    pub(super) fn padded(&self) -> &[u8; 20] {
        &self.bytes
    }
}

/// Ignores the length, since old files pad a short id with zeros and give no length.
impl PartialEq for BuildId {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Ord for BuildId {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.bytes.cmp(&other.bytes)
    }
}

impl PartialOrd for BuildId {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl std::hash::Hash for BuildId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Identifies the file behind a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    Inode { major: u32, minor: u32, inode: u64, generation: u64 },
    Build(BuildId),
}

impl FileIdentity {
    pub const UNKNOWN: Self = Self::Inode { major: 0, minor: 0, inode: 0, generation: 0 };

    /// A checksum of the file's size and times, which distinguishes the contents that one inode has
    /// had. The kernel's inode generation has only 32 bits, so this is stored in the upper half of
    /// that field. 0 if it is not known.
    pub fn edition(self) -> u32 {
        match self {
            Self::Inode { generation, .. } => (generation >> 32) as u32,
            Self::Build(_) => 0,
        }
    }

    pub fn build_id(self) -> Option<BuildId> {
        match self {
            Self::Build(id) => Some(id),
            Self::Inode { .. } => None,
        }
    }
}

/// Bits of [`Mmap::protection`] and [`Mmap::flags`].
pub mod map_bits {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 2;
    pub const EXECUTE: u32 = 4;
    pub const SHARED: u32 = 1;
    pub const PRIVATE: u32 = 2;
}

/// An MMAP or MMAP2 record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mmap<'a> {
    pub mode: Mode,
    pub pid: Pid,
    pub tid: Tid,
    pub start: u64,
    pub len: u64,
    pub file_offset: u64,
    pub identity: FileIdentity,
    pub protection: u32,
    pub flags: u32,
    pub path: &'a [u8],
}

/// A COMM record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Comm<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub name: &'a [u8],
    pub exec: bool,
}

/// A FORK or EXIT record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub pid: Pid,
    pub parent_pid: Pid,
    pub tid: Tid,
    pub parent_tid: Tid,
    /// The task was already running, and does not inherit its parent's mappings.
    pub synthesized: bool,
}

/// A KSYMBOL record: kernel code that was loaded or unloaded, such as an eBPF program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSymbol<'a> {
    pub start: u64,
    pub len: u32,
    pub removed: bool,
    pub name: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SideBand<'a> {
    Mmap(Mmap<'a>),
    Comm(Comm<'a>),
    Fork(Task),
    Exit(Task),
    KernelSymbol(KernelSymbol<'a>),
    Cgroup { id: u64, path: &'a [u8] },
}

impl<'a> SideBand<'a> {
    /// `None` for records of other types, and for those too short for their type.
    pub fn parse(record: Record<'a>) -> Option<Self> {
        let mut cursor = Cursor::new(record.body());
        Some(match record.kind() {
            Kind::MMAP | Kind::MMAP2 => Self::Mmap(Mmap::parse(record)?),
            Kind::COMM => Self::Comm(Comm {
                pid: Pid(cursor.i32()?),
                tid: Tid(cursor.i32()?),
                name: until_nul(cursor.rest()),
                exec: record.misc() & misc::COMM_EXEC != 0,
            }),
            Kind::FORK => Self::Fork(Task::parse(record)?),
            Kind::EXIT => Self::Exit(Task::parse(record)?),
            Kind::KSYMBOL => Self::KernelSymbol(KernelSymbol {
                start: cursor.u64()?,
                len: cursor.u32()?,
                // Two 16-bit fields: the type, and flags of which the lowest is "unregister".
                removed: cursor.u32()? >> 16 & 1 != 0,
                name: until_nul(cursor.rest()),
            }),
            Kind::CGROUP => Self::Cgroup { id: cursor.u64()?, path: until_nul(cursor.rest()) },
            _ => return None,
        })
    }
}

/// Gives an MMAP2 record without a build id its [`FileIdentity::edition`].
pub fn set_edition(record: &mut [u8], edition: u32) {
    const OFFSET: usize = 60;
    record[OFFSET..][..4].copy_from_slice(&edition.to_le_bytes());
}

impl<'a> Mmap<'a> {
    fn parse(record: Record<'a>) -> Option<Self> {
        let mut cursor = Cursor::new(record.body());
        let is_data = record.misc() & misc::MMAP_DATA != 0;
        let mut map = Self {
            mode: Mode::from_misc(record.misc()),
            pid: Pid(cursor.i32()?),
            tid: Tid(cursor.i32()?),
            start: cursor.u64()?,
            len: cursor.u64()?,
            file_offset: cursor.u64()?,
            identity: FileIdentity::UNKNOWN,
            protection: if is_data { 0 } else { map_bits::EXECUTE },
            flags: 0,
            path: &[],
        };
        if record.kind() == Kind::MMAP2 {
            map.identity = if record.misc() & misc::MMAP_BUILD_ID != 0 {
                let [len, _, _, _, id @ ..] = cursor.array::<24>()?;
                BuildId::new(&id[..id.len().min(len.into())])
                    .map_or(FileIdentity::UNKNOWN, FileIdentity::Build)
            } else {
                let (major, minor) = (cursor.u32()?, cursor.u32()?);
                FileIdentity::Inode {
                    major,
                    minor,
                    inode: cursor.u64()?,
                    generation: cursor.u64()?,
                }
            };
            (map.protection, map.flags) = (cursor.u32()?, cursor.u32()?);
        }
        map.path = until_nul(cursor.rest());
        Some(map)
    }

    pub fn is_executable(&self) -> bool {
        self.protection & map_bits::EXECUTE != 0
    }
}

impl Task {
    fn parse(record: Record) -> Option<Self> {
        let mut cursor = Cursor::new(record.body());
        Some(Self {
            pid: Pid(cursor.i32()?),
            parent_pid: Pid(cursor.i32()?),
            tid: Tid(cursor.i32()?),
            parent_tid: Tid(cursor.i32()?),
            synthesized: record.misc() & misc::FORK_SYNTHESIZED != 0,
        })
    }
}

/// Writes records as the kernel would for one event, each with `trailer` at its end.
pub struct Encoder<'a> {
    pub out: &'a mut BytesMut,
    pub attr: &'a Attr,
    pub trailer: Trailer,
}

impl Encoder<'_> {
    fn record(&mut self, kind: Kind, misc: u16, body: impl FnOnce(&mut BytesMut)) {
        put_record(self.out, kind, misc, |out| {
            body(out);
            self.trailer.put(self.attr, out);
        });
    }

    pub fn mmap(&mut self, map: &Mmap) {
        let mut bits = map.mode as u16;
        if !map.is_executable() {
            bits |= misc::MMAP_DATA;
        }
        if map.identity.build_id().is_some() {
            bits |= misc::MMAP_BUILD_ID;
        }
        self.record(Kind::MMAP2, bits, |out| {
            out.put_i32_le(map.pid.0);
            out.put_i32_le(map.tid.0);
            out.put_u64_le(map.start);
            out.put_u64_le(map.len);
            out.put_u64_le(map.file_offset);
            match map.identity {
                FileIdentity::Build(id) => {
                    out.put_u32_le(id.len.into());
                    out.put_slice(id.padded());
                }
                FileIdentity::Inode { major, minor, inode, generation } => {
                    out.put_u32_le(major);
                    out.put_u32_le(minor);
                    out.put_u64_le(inode);
                    out.put_u64_le(generation);
                }
            }
            out.put_u32_le(map.protection);
            out.put_u32_le(map.flags);
            put_name(out, map.path);
        });
    }

    pub fn comm(&mut self, comm: &Comm) {
        self.record(Kind::COMM, if comm.exec { misc::COMM_EXEC } else { 0 }, |out| {
            out.put_i32_le(comm.pid.0);
            out.put_i32_le(comm.tid.0);
            put_name(out, comm.name);
        });
    }

    pub fn fork(&mut self, task: &Task) {
        let time = self.trailer.time;
        self.record(Kind::FORK, if task.synthesized { misc::FORK_SYNTHESIZED } else { 0 }, |out| {
            for id in [task.pid.0, task.parent_pid.0, task.tid.0, task.parent_tid.0] {
                out.put_i32_le(id);
            }
            out.put_u64_le(time);
        });
    }

    pub fn cgroup(&mut self, id: u64, path: &[u8]) {
        self.record(Kind::CGROUP, 0, |out| {
            out.put_u64_le(id);
            put_name(out, path);
        });
    }

    pub fn kernel_symbol(&mut self, symbol: &KernelSymbol) {
        // The type of code: an eBPF program, or any other.
        let kind = if symbol.name.starts_with(b"bpf_") { 1 } else { 2 };
        self.record(Kind::KSYMBOL, 0, |out| {
            out.put_u64_le(symbol.start);
            out.put_u32_le(symbol.len);
            out.put_u16_le(kind);
            out.put_u16_le(symbol.removed.into());
            put_name(out, symbol.name);
        });
    }

    /// Reports side-band records that a full ring lost, from the trailer's time on.
    pub fn lost_side_band(&mut self, records: u64) {
        let id = self.trailer.id;
        self.record(Kind::LOST, 0, |out| {
            out.put_u64_le(id);
            out.put_u64_le(records);
        });
    }

    /// Reports samples that a full ring lost. Writes nothing for 0.
    pub fn lost_samples(&mut self, samples: u64) {
        self.put_lost_samples(samples, 0);
    }

    /// Reports samples that a filter dropped. Writes nothing for 0.
    pub fn filtered(&mut self, samples: u64) {
        self.put_lost_samples(samples, misc::LOST_SAMPLES_BPF);
    }

    fn put_lost_samples(&mut self, samples: u64, misc: u16) {
        if samples > 0 {
            self.record(Kind::LOST_SAMPLES, misc, |out| out.put_u64_le(samples));
        }
    }
}

fn put_name(out: &mut BytesMut, name: &[u8]) {
    put_padded(out, &name[..name.len().min(MAX_NAME_BYTES)], 8);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::attr::{Flags, SampleType};

    #[test]
    fn lost_samples_is_sixteen_bytes_and_the_trailer_for_every_sample_type() {
        use SampleType as T;
        let in_trailer = T::TID | T::TIME | T::ID | T::STREAM_ID | T::CPU | T::IDENTIFIER;
        for bits in 0..1 << 10 {
            let mut attr = Attr { flags: Flags::SAMPLE_ID_ALL, ..Attr::default() };
            // The bit of IP, which no trailer has, stands in for IDENTIFIER.
            attr.sample_type = SampleType::from_bits_retain(bits) - SampleType::IP;
            attr.sample_type.set(SampleType::IDENTIFIER, bits & 1 != 0);
            let mut out = BytesMut::new();
            let trailer = Trailer { id: 77, ..Trailer::default() };
            Encoder { out: &mut out, attr: &attr, trailer }.filtered(1 << 40);

            let trailer_words = (attr.sample_type & in_trailer).bits().count_ones() as usize;
            assert_eq!(out.len(), 16 + 8 * trailer_words);
            let record = Record::first(&out).unwrap();
            assert_eq!((record.misc(), record.word(0)), (0x8000, Some(1 << 40)));
            let has_id = attr.samples(SampleType::ID | SampleType::IDENTIFIER);
            assert_eq!(Trailer::parse(record, &attr).unwrap().id, if has_id { 77 } else { 0 });
        }
    }

    #[test]
    fn no_loss_writes_nothing_and_allocates_nothing() {
        let mut out = BytesMut::new();
        let mut encoder =
            Encoder { out: &mut out, attr: &Attr::default(), trailer: Trailer::default() };
        encoder.lost_samples(0);
        encoder.filtered(0);
        assert_eq!(out.capacity(), 0);
    }
}
