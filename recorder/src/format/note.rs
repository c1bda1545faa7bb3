//! Notes: the records that recorder adds to perf.data. They have the obsolete type EVENT_TYPE,
//! which other readers skip.
//!
//! A body is the magic, a 16-bit format version, a 16-bit kind, a 32-bit event index and a
//! payload. A reader skips kinds and counters that it does not know.

use super::calls::CallsOfValue;
use super::cursor::padded_len;
use bytes::{BufMut, BytesMut};
use recorder_common::lengths;

use super::calls::{Call, CallRules, Ending};
use super::cursor::{Cursor, put_padded, until_nul};
use super::heap::HeapNote;
use super::record::{Kind, Record, put_record};
use super::{Pid, Tid};

const MAGIC: [u8; 8] = *b"recorder";
pub const FORMAT_VERSION: u16 = 1;
/// The longest text that one note holds.
pub const MAX_TEXT_BYTES: usize = 60 << 10;

/// Identifies a figure of the ledger that perf's records cannot hold. Each [`Note::Add`] gives an
/// increment, and a reader sums them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(u64);

impl Counter {
    /// The summed period of the samples that a filter dropped.
    pub const FILTERED_PERIOD: Self = Self(1);
    /// The event's own count.
    pub const COUNT: Self = Self(2);
    /// Timer ticks that fired too late to produce samples of their own.
    pub const MISSED_TICKS: Self = Self(3);
    /// Records other than samples that a full ring lost.
    pub const SIDE_BAND_LOST: Self = Self(4);
    /// How many of the filtered samples were dropped in userspace.
    pub const FILTERED_IN_USERSPACE: Self = Self(5);
    /// The samples that a flight recorder overwrote, and their summed period.
    pub const OVERWRITTEN: Self = Self(10);
    pub const OVERWRITTEN_PERIOD: Self = Self(11);
    /// How often the set of online CPUs changed.
    pub const CPU_CHANGES: Self = Self(12);
    /// How often the event was throttled, not counting the THROTTLE records in the file.
    pub const THROTTLED: Self = Self(13);
    /// How often the events were moved to a cgroup that had been deleted and created again.
    pub const CGROUP_CHANGES: Self = Self(17);
    /// How long a hardware event was enabled, and for how much of that time it had a counter.
    pub const ENABLED_NS: Self = Self(18);
    pub const RUNNING_NS: Self = Self(19);
    /// Nonzero if throttling of the event, or its losses at the very end, could not be counted.
    pub const BLIND_TO_THROTTLING: Self = Self(20);
    pub const BLIND_TO_LOSSES: Self = Self(21);
    /// The number of already running children of the target that were not recorded. Unlike other
    /// counters, a new value replaces the old one.
    pub const CHILDREN_LEFT_OUT: Self = Self(22);
    /// The summed period of the lost samples. It is written only for waits.
    pub const LOST_PERIOD: Self = Self(23);
    /// How often a thread's waits could not be timed, for lack of room in the kernel's table.
    pub const UNTRACKED: Self = Self(24);
    /// How often a process or a library got its probes only after it had started, and how often one
    /// could not be probed at all.
    pub const PROBED_LATE: Self = Self(26);
    pub const UNPROBED: Self = Self(27);
    /// Nonzero if waits were recorded of a Go program, whose parked goroutines are no waits of any
    /// thread.
    pub const GO_PROCESSES: Self = Self(30);
    /// The short waits that were sampled out, and their time. The waits that were kept in their
    /// place have `ADDED_PERIOD` more period than their own time.
    pub const SAMPLED_OUT: Self = Self(33);
    pub const SAMPLED_OUT_PERIOD: Self = Self(34);
    pub const ADDED_PERIOD: Self = Self(35);
    /// The most that probes took of a thread's time, in thousandths. The highest value counts.
    pub const PROBE_PEAK: Self = Self(36);
    /// Nonzero if probes went over their budget, which ended the recording.
    pub const OVER_BUDGET: Self = Self(37);
    /// For how long sampling was on.
    pub const SAMPLED_NS: Self = Self(39);
    const FIRST_OF_HEAP: u64 = 900;
    const FIRST_OF_LENGTHS: u64 = 1000;
    const FIRST_OF_CALLS: u64 = 2000;

    /// See [`super::heap::HeapFigure`].
    pub(super) fn of_heap(number: u64) -> Self {
        Self(Self::FIRST_OF_HEAP + number)
    }

    /// See [`super::calls::CallFigures`].
    pub fn of_calls(number: u64) -> Self {
        Self(Self::FIRST_OF_CALLS + number)
    }

    pub fn is_for_calls(self) -> bool {
        self.0 >= Self::FIRST_OF_CALLS
    }

    /// The two counters for a bucket of the histogram of wait lengths: the number of waits, and
    /// their summed period.
    pub fn of_lengths(bucket: usize) -> [Self; 2] {
        [0, 1].map(|figure| Self(Self::FIRST_OF_LENGTHS + 2 * bucket as u64 + figure))
    }

    /// The inverse of [`Self::of_lengths`]: the bucket, and which of its two counters this is.
    pub fn position_in_lengths(self) -> Option<(usize, usize)> {
        let index = self.0.checked_sub(Self::FIRST_OF_LENGTHS)? as usize;
        (index / 2 < lengths::BUCKETS).then_some((index / 2, index % 2))
    }
}

/// Why a stack stops short of its entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    DumpTooSmall,
    NoUnwindInfo,
    NoBinary,
    BadStack,
    /// The kernel reached its limit on the number of frames that it walks.
    DepthLimit,
    NoFramePointer,
    /// The stack exceeds one of recorder's own limits.
    TooDeep,
}

/// A number of samples for each [`Cut`].
pub type ByCut = [u64; Cut::ALL.len()];

impl Cut {
    pub const ALL: [Self; 7] = [
        Self::DumpTooSmall,
        Self::NoUnwindInfo,
        Self::NoBinary,
        Self::BadStack,
        Self::DepthLimit,
        Self::NoFramePointer,
        Self::TooDeep,
    ];

    /// The cause that a counter counts, if any. Files whose samples have no [`Marks`] count the
    /// first four causes in counters 6 to 9.
    pub fn of_counter(counter: Counter) -> Option<Self> {
        Self::ALL[..4].get(counter.0.checked_sub(6)? as usize).copied()
    }
}

/// Why a filter could not decide on a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UndecidedCause {
    UnreadableBinary,
    LostRecords,
    CutStack,
    /// The sample is in a call whose length is not known.
    OpenCall,
    /// The sample is in JIT code for which the compiler had not yet written a symbol.
    UnnamedCode,
    /// The sample is so close to a change of filter that the right filter may not have tested it.
    FilterChange,
    /// The sample is a piece of a wait, and its verdict depends on how long the wait will last.
    OpenWait,
    /// The sample's thread may have been in a call whose start no probe saw.
    UnseenCall,
    /// A label that the filter tests could not be read.
    UnknownLabel,
}

/// A number of samples for each [`UndecidedCause`].
pub type ByUndecidedCause = [u64; UndecidedCause::ALL.len()];

impl UndecidedCause {
    pub const ALL: [Self; 9] = [
        Self::UnreadableBinary,
        Self::LostRecords,
        Self::CutStack,
        Self::OpenCall,
        Self::UnnamedCode,
        Self::FilterChange,
        Self::OpenWait,
        Self::UnseenCall,
        Self::UnknownLabel,
    ];

    /// The counter of samples that were dropped for this cause. Kept samples have [`Marks`]
    /// instead.
    pub fn counter(self) -> Counter {
        Counter([14, 15, 16, 25, 28, 29, 31, 32, 38][self as usize])
    }
}

/// Whether a sample was undecided, and whether its stack is cut. Both are stored in bits of `misc`
/// that perf ignores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// Set if the sample was kept although its filter could not decide on it.
    pub undecided: Option<UndecidedCause>,
    pub cut: Option<Cut>,
}

impl Marks {
    const CUT_SHIFT: u16 = 3;
    const UNDECIDED_SHIFT: u16 = 8;
    const BITS: u16 = 7 << Self::CUT_SHIFT | 15 << Self::UNDECIDED_SHIFT;

    #[inline(always)]
    pub fn from_misc(misc: u16) -> Self {
        if misc & Self::BITS == 0 {
            return Self::default();
        }
        let index = |shift: u16, mask: u16| usize::from(misc >> shift & mask).wrapping_sub(1);
        Self {
            undecided: UndecidedCause::ALL.get(index(Self::UNDECIDED_SHIFT, 15)).copied(),
            cut: Cut::ALL.get(index(Self::CUT_SHIFT, 7)).copied(),
        }
    }

    /// Returns `misc` with its marks replaced by these.
    pub fn put_into(self, misc: u16) -> u16 {
        misc & !Self::BITS
            | self.undecided.map_or(0, |cause| 1 + cause as u16) << Self::UNDECIDED_SHIFT
            | self.cut.map_or(0, |cut| 1 + cut as u16) << Self::CUT_SHIFT
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note<'a> {
    /// recorder wrote the file, in this version of the format.
    Begin {
        version: u16,
    },
    /// The event's samples passed this filter.
    Filter {
        event: usize,
        text: &'a [u8],
    },
    /// Adds `amount` to a counter of the event, or for a counter of calls, of that subject.
    Add {
        event: usize,
        counter: Counter,
        amount: u64,
    },
    /// The recording was finished, and its ledger is complete.
    End,
    /// The file is a part or a snapshot: sampling had begun before it, or went on after it.
    Excerpt,
    /// The records from `since` to `time` give all of a process's thread names and mappings, so it
    /// is no longer stale. This note is sorted by its time, like the kernel's records.
    Described {
        pid: Pid,
        since: u64,
        time: u64,
    },
    /// Embedded names: see [`super::names`]. Unless `is_late`, they come before the samples that
    /// need them.
    Names {
        is_late: bool,
        body: &'a [u8],
    },
    /// From here on, names may come after the samples that need them.
    NamesMayBeLate,
    /// The recording follows the calls of `name`, which is its subject of this index.
    Calls {
        subject: usize,
        rules: CallRules,
        name: &'a [u8],
    },
    /// A call that reached the threshold. The note is sorted by the call's end.
    SlowCall {
        call: Call,
        labels: &'a [u8],
    },
    /// Adds to the calls of a subject that had one value of one label.
    CallsOfValue(CallsOfValue<'a>),
    /// The recording has this label, from the `--label` flag of this index.
    Label {
        index: usize,
        name: &'a [u8],
        expression: &'a [u8],
    },
    /// From `time` on, `text` is the filter of every event. It is empty if there is no filter.
    FilterChange {
        time: u64,
        text: &'a [u8],
    },
    Heap(HeapNote),
}

impl<'a> Note<'a> {
    /// Whether the record is a note, of a known kind or not.
    pub fn is_note(record: Record) -> bool {
        record.kind() == Kind::EVENT_TYPE && record.body().starts_with(&MAGIC)
    }

    pub fn parse(record: Record<'a>) -> Option<Self> {
        if !Self::is_note(record) {
            return None;
        }
        let mut body = Cursor::new(record.body().get(MAGIC.len()..)?);
        let (version, kind, event) = (body.u16()?, body.u16()?, body.u32()? as usize);
        match kind {
            1 => Some(Self::Begin { version }),
            2 => Some(Self::Filter { event, text: until_nul(body.rest()) }),
            3 => Some(Self::Add { event, counter: Counter(body.u64()?), amount: body.u64()? }),
            4 => Some(Self::End),
            5 => Some(Self::Excerpt),
            6 => Some(Self::Described {
                time: body.u64()?,
                since: body.u64()?,
                pid: Pid(body.i32()?),
            }),
            7 | 8 => Some(Self::Names { is_late: kind == 8, body: body.rest() }),
            9 => Some(Self::NamesMayBeLate),
            10 => {
                let (threshold_ns, flags) = (body.u64()?, body.u64()?);
                let rules = CallRules {
                    threshold_ns,
                    is_filter: flags & 1 != 0,
                    is_innermost: flags & 2 != 0,
                };
                Some(Self::Calls { subject: event, rules, name: until_nul(body.rest()) })
            }
            11 => {
                let call = Call {
                    start: body.u64()?,
                    length: body.u64()?,
                    pid: Pid(body.i32()?),
                    tid: Tid(body.i32()?),
                    ending: *Ending::ALL.get(body.u32()? as usize).unwrap_or(&Ending::Unseen),
                    began_earlier: body.u32()? != 0,
                    subject: event as u32,
                };
                Some(Self::SlowCall { call, labels: body.rest() })
            }
            12 => Some(Self::FilterChange { time: body.u64()?, text: until_nul(body.rest()) }),
            13 => {
                let name = until_nul(body.rest());
                let expression = until_nul(body.rest().get(padded_len(name, 8)..)?);
                Some(Self::Label { index: event, name, expression })
            }
            14 => {
                let (pid, len) = (Pid(body.i32()?), body.u32()?);
                let entry = body.bytes(len.into())?;
                Some(Self::CallsOfValue(CallsOfValue {
                    subject: event,
                    pid,
                    entry,
                    buckets: body.rest(),
                }))
            }
            15 => HeapNote::parse(&mut body).map(Self::Heap),
            _ => None,
        }
    }

    pub fn is_about_names(record: Record) -> bool {
        matches!(Note::parse(record), Some(Note::Names { .. } | Note::NamesMayBeLate))
    }

    /// The time by which a record is sorted, if it is a note that has one.
    pub fn time_of(record: Record) -> Option<u64> {
        match Note::parse(record)? {
            Note::Described { time: time @ 1.., .. } => Some(time),
            Note::SlowCall { call, .. } => Some(call.end()),
            Note::Heap(note) => note.time(),
            _ => None,
        }
    }

    pub fn put(self, out: &mut BytesMut) {
        let (kind, event) = match self {
            Self::Begin { .. } => (1, 0),
            Self::Filter { event, .. } => (2, event),
            Self::Add { event, .. } => (3, event),
            Self::End => (4, 0),
            Self::Excerpt => (5, 0),
            Self::Described { .. } => (6, 0),
            Self::Names { is_late, .. } => (7 + u16::from(is_late), 0),
            Self::NamesMayBeLate => (9, 0),
            Self::Calls { subject, .. } => (10, subject),
            Self::SlowCall { call, .. } => (11, call.subject as usize),
            Self::Label { index, .. } => (13, index),
            Self::CallsOfValue(calls) => (14, calls.subject),
            Self::FilterChange { .. } => (12, 0),
            Self::Heap(_) => (15, 0),
        };
        put_record(out, Kind::EVENT_TYPE, 0, |out| {
            out.put_slice(&MAGIC);
            out.put_u16_le(FORMAT_VERSION);
            out.put_u16_le(kind);
            out.put_u32_le(event as u32);
            match self {
                Self::Filter { text, .. } | Self::Names { body: text, .. } => {
                    put_padded(out, text, 8);
                }
                Self::Add { counter, amount, .. } => {
                    out.put_u64_le(counter.0);
                    out.put_u64_le(amount);
                }
                Self::Described { pid, since, time } => {
                    out.put_u64_le(time);
                    out.put_u64_le(since);
                    out.put_i64_le(pid.0.into());
                }
                Self::Calls { rules, name, .. } => {
                    out.put_u64_le(rules.threshold_ns);
                    out.put_u64_le(u64::from(rules.is_filter) | u64::from(rules.is_innermost) << 1);
                    put_padded(out, name, 8);
                }
                Self::SlowCall { call, labels } => {
                    let Call { pid, tid, start, length, ending, began_earlier, .. } = call;
                    out.put_u64_le(start);
                    out.put_u64_le(length);
                    out.put_i32_le(pid.0);
                    out.put_i32_le(tid.0);
                    out.put_u32_le(ending as u32);
                    out.put_u32_le(began_earlier.into());
                    out.put_slice(labels);
                }
                Self::Label { name, expression, .. } => {
                    put_padded(out, name, 8);
                    put_padded(out, expression, 8);
                }
                Self::CallsOfValue(CallsOfValue { pid, entry, buckets, .. }) => {
                    out.put_i32_le(pid.0);
                    out.put_u32_le(entry.len() as u32);
                    out.put_slice(entry);
                    out.put_slice(buckets);
                }
                Self::FilterChange { time, text } => {
                    out.put_u64_le(time);
                    put_padded(out, text, 8);
                }
                Self::Heap(note) => note.put(out),
                Self::Begin { .. } | Self::End | Self::Excerpt | Self::NamesMayBeLate => {}
            }
        });
    }
}

/// Adds to a counter. Writes nothing for an amount of zero.
pub fn put_increment(out: &mut BytesMut, event: usize, counter: Counter, amount: u64) {
    if amount > 0 {
        Note::Add { event, counter, amount }.put(out);
    }
}
