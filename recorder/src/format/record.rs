//! The layout that all records share: a header, a body and, for some, a trailer.

use bytes::{BufMut, BytesMut};

use super::attr::{Attr, Flags, SampleType};
use super::cursor::Cursor;
use super::{Pid, Tid};

pub const HEADER_BYTES: usize = 8;

/// The type of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind(pub u32);

macro_rules! kinds {
    ($($name:ident = $number:literal),* $(,)?) => {
        impl Kind {
            $(pub const $name: Self = Self($number);)*

            /// perf's name for the type, if it is a known one.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    MMAP = 1, LOST = 2, COMM = 3, EXIT = 4, THROTTLE = 5, UNTHROTTLE = 6, FORK = 7, READ = 8,
    SAMPLE = 9, MMAP2 = 10, AUX = 11, ITRACE_START = 12, LOST_SAMPLES = 13, SWITCH = 14,
    SWITCH_CPU_WIDE = 15, NAMESPACES = 16, KSYMBOL = 17, BPF_EVENT = 18, CGROUP = 19,
    TEXT_POKE = 20, AUX_OUTPUT_HW_ID = 21, CALLCHAIN_DEFERRED = 22,
    ATTR = 64, EVENT_TYPE = 65, TRACING_DATA = 66, BUILD_ID = 67, FINISHED_ROUND = 68,
    ID_INDEX = 69, AUXTRACE_INFO = 70, AUXTRACE = 71, AUXTRACE_ERROR = 72, THREAD_MAP = 73,
    CPU_MAP = 74, STAT_CONFIG = 75, STAT = 76, STAT_ROUND = 77, EVENT_UPDATE = 78, TIME_CONV = 79,
    FEATURE = 80, COMPRESSED = 81, FINISHED_INIT = 82, COMPRESSED2 = 83, BPF_METADATA = 84,
}

impl Kind {
    /// Whether the kernel defines the type. The others belong to tools and have no trailer.
    #[inline]
    pub fn is_kernel(self) -> bool {
        self.0 < Self::ATTR.0
    }
}

/// Bits of a header's `misc`. The meaning of the high ones depends on the record's type.
pub mod misc {
    pub const MMAP_DATA: u16 = 0x2000;
    pub const COMM_EXEC: u16 = 0x2000;
    /// The FORK describes a task that was already running, whose maps follow.
    pub const FORK_SYNTHESIZED: u16 = 0x2000;
    pub const SWITCH_OUT: u16 = 0x2000;
    pub const SWITCH_OUT_PREEMPT: u16 = 0x4000;
    pub const MMAP_BUILD_ID: u16 = 0x4000;
    pub const BUILD_ID_SIZE: u16 = 0x8000;
    pub const LOST_SAMPLES_BPF: u16 = 0x8000;
    /// recorder's own: the position of the two bits that hold a wait's state.
    pub const STATE_SHIFT: u16 = 6;
    /// recorder's own: the waker is an interrupt, not a thread.
    pub const BY_INTERRUPT: u16 = 0x40;
    /// recorder's own: the waker is not one of the target's threads.
    pub const OUTSIDE_TARGET: u16 = 0x80;
    /// recorder's own: the sample is a piece of a wait that was still going on.
    pub const UNFINISHED: u16 = 0x1000;
    /// recorder's own, and never in a file: see `Sample::is_preview`.
    pub const PREVIEW: u16 = 0x2000;
    /// recorder's own: see `Sample::is_weighted`.
    pub const WEIGHTED: u16 = 0x8000;
}

/// The privilege level that an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u16)]
pub enum Mode {
    Unknown,
    Kernel,
    User,
    Hypervisor,
    GuestKernel,
    GuestUser,
}

impl Mode {
    #[inline]
    pub fn from_misc(misc: u16) -> Self {
        match misc & 7 {
            1 => Self::Kernel,
            2 => Self::User,
            3 => Self::Hypervisor,
            4 => Self::GuestKernel,
            5 => Self::GuestUser,
            _ => Self::Unknown,
        }
    }
}

/// One whole record, borrowed from a ring or a file.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    /// The record at the front of `bytes`, if all of it is there.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let &[.., low, high] = bytes.first_chunk::<HEADER_BYTES>()?;
        let size = usize::from(u16::from_le_bytes([low, high]));
        if size < HEADER_BYTES {
            return None;
        }
        bytes.get(..size).map(Self)
    }

    /// The whole records at the front of `bytes`.
    #[inline]
    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let record = Self::first(bytes)?;
            bytes = &bytes[record.0.len()..];
            Some(record)
        })
    }

    /// How many consecutive records at the front of `bytes` have the same header and first word as
    /// this one. Their offsets are known in advance, so this is much faster than following each
    /// record's size.
    #[inline]
    pub fn repeats_in(self, bytes: &[u8]) -> usize {
        let Some(front) = self.0.first_chunk::<{ HEADER_BYTES + 8 }>() else { return 0 };
        let mut rest = bytes;
        let mut repeats = 0;
        while let Some((next, after)) = rest.split_at_checked(self.0.len())
            && next.first_chunk() == Some(front)
        {
            rest = after;
            repeats += 1;
        }
        repeats
    }

    #[inline]
    pub fn kind(self) -> Kind {
        Kind(u32::from_le_bytes([self.0[0], self.0[1], self.0[2], self.0[3]]))
    }

    #[inline]
    pub fn misc(self) -> u16 {
        u16::from_le_bytes([self.0[4], self.0[5]])
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// Everything after the header, the trailer included.
    #[inline]
    pub fn body(self) -> &'a [u8] {
        &self.0[HEADER_BYTES..]
    }

    /// The body's word at `index`.
    #[inline]
    pub fn word(self, index: usize) -> Option<u64> {
        Cursor::new(self.body().get(index * 8..)?).u64()
    }
}

/// Appends a record with the body that `body` writes. Panics unless the record is under 64 KiB.
pub fn put_record(out: &mut BytesMut, kind: Kind, misc: u16, body: impl FnOnce(&mut BytesMut)) {
    let start = out.len();
    out.put_u32_le(kind.0);
    out.put_u16_le(misc);
    out.put_u16_le(0);
    body(out);
    let size = u16::try_from(out.len() - start).expect("callers bound the size of a record");
    out[start + 6..start + 8].copy_from_slice(&size.to_le_bytes());
}

/// perf's `sample_id`, which ends each kernel record other than a sample: its task, time, event and
/// CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    pub pid: Pid,
    pub tid: Tid,
    pub time: u64,
    pub id: u64,
    pub cpu: u32,
}

impl Trailer {
    const FIELDS: [SampleType; 6] = [
        SampleType::TID,
        SampleType::TIME,
        SampleType::ID,
        SampleType::STREAM_ID,
        SampleType::CPU,
        SampleType::IDENTIFIER,
    ];

    /// The words of the event's trailers, in order.
    pub(super) fn fields(attr: &Attr) -> impl Iterator<Item = SampleType> {
        let present = |field: &SampleType| attr.has(Flags::SAMPLE_ID_ALL) && attr.samples(*field);
        Self::FIELDS.into_iter().filter(present)
    }

    /// perf's `id_hdr_size`.
    pub fn size(attr: &Attr) -> usize {
        Self::fields(attr).count() * 8
    }

    pub fn parse(record: Record, attr: &Attr) -> Option<Self> {
        let start = record.body().len().checked_sub(Self::size(attr))?;
        let mut cursor = Cursor::new(&record.body()[start..]);
        let mut trailer = Self { pid: Pid::NONE, tid: Tid(-1), ..Self::default() };
        for field in Self::fields(attr) {
            let word = cursor.u64()?;
            match field {
                SampleType::TID => {
                    (trailer.pid, trailer.tid) = (Pid(word as i32), Tid((word >> 32) as i32));
                }
                SampleType::TIME => trailer.time = word,
                SampleType::CPU => trailer.cpu = word as u32,
                SampleType::STREAM_ID => {}
                _ => trailer.id = word,
            }
        }
        Some(trailer)
    }

    pub fn put(&self, attr: &Attr, out: &mut BytesMut) {
        for field in Self::fields(attr) {
            out.put_u64_le(match field {
                SampleType::TID => u64::from(self.pid.0 as u32) | (self.tid.0 as u64) << 32,
                SampleType::TIME => self.time,
                SampleType::CPU => self.cpu.into(),
                _ => self.id,
            });
        }
    }
}
