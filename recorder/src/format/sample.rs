//! A sample as a small view of its record. The bulky fields are parsed only when asked for.

use bytes::{BufMut, BytesMut};
use recorder_common::waits::State;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::attr::{Attr, BranchType, ReadFormat, SampleType};
use super::cursor::Cursor;
use super::event_kind::SampleRole;
use super::interpreted::is_interpreted;
use super::note::{Cut, Marks};
use super::record::{HEADER_BYTES, Kind, Mode, Record, misc, put_record};
use super::{Pid, Tid};

/// perf's `PERF_CONTEXT_*`: entries of a call chain that are not addresses, but give the mode of
/// the entries that follow.
pub mod marker {
    use super::Mode;

    pub const HYPERVISOR: u64 = -32i64 as u64;
    pub const KERNEL: u64 = -128i64 as u64;
    pub const USER: u64 = -512i64 as u64;
    /// A cookie follows, and the user frames come in a later record with that cookie.
    pub const USER_DEFERRED: u64 = -640i64 as u64;
    pub const GUEST_KERNEL: u64 = -2176i64 as u64;
    pub const GUEST_USER: u64 = -2560i64 as u64;
    /// Entries from this value up are markers, and smaller ones are addresses.
    pub const LOWEST: u64 = -4095i64 as u64;

    /// The mode of the entries after a marker. `None` if `entry` is an address.
    #[inline(always)]
    pub fn mode_after(entry: u64) -> Option<Mode> {
        Some(match entry {
            ..LOWEST => return None,
            KERNEL => Mode::Kernel,
            USER => Mode::User,
            HYPERVISOR => Mode::Hypervisor,
            GUEST_KERNEL => Mode::GuestKernel,
            GUEST_USER => Mode::GuestUser,
            _ => Mode::Unknown,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub record: Record<'a>,
    pub attr: &'a Attr,
    /// The index of the sample's event in the recording.
    pub event: usize,
    pub ip: u64,
    pub pid: Pid,
    pub tid: Tid,
    pub time: u64,
    pub addr: u64,
    pub id: u64,
    pub cpu: Option<u32>,
    /// How much of the event the sample stands for.
    pub period: u64,
    /// Leaf first, with [`marker`]s among the addresses.
    pub callchain: &'a [U64],
    /// How many samples the kernel merged into this one. 0 for an ordinary sample.
    pub merged: u32,
    pub marks: Marks,
    /// Set for all but the first of the parts that a sample was split into, so that it counts once.
    pub is_continuation: bool,
    /// The number of bytes of the body that come before the call chain.
    head_len: u16,
    counters: &'a [u8],
    /// The bytes after the call chain, which [`Self::details`] parses.
    tail: &'a [u8],
}

const _: () = assert!(size_of::<Sample>() <= 160);

impl<'a> Sample<'a> {
    /// `None` if the record is too short for the event's fields.
    #[inline(always)]
    pub fn parse(record: Record<'a>, attr: &'a Attr, event: usize) -> Option<Self> {
        let mut cursor = Cursor::new(record.body());
        let mut field = |field, default| cursor.u64_if(attr.samples(field), default);
        let identifier = field(SampleType::IDENTIFIER, 0)?;
        let ip = field(SampleType::IP, 0)?;
        let task = field(SampleType::TID, u64::MAX)?;
        let time = field(SampleType::TIME, 0)?;
        let addr = field(SampleType::ADDR, 0)?;
        let id = field(SampleType::ID, identifier)?;
        field(SampleType::STREAM_ID, 0)?;
        let cpu = field(SampleType::CPU, u32::MAX.into())?;
        let period = field(SampleType::PERIOD, attr.period_or_freq)?;
        let counters =
            if attr.samples(SampleType::READ) { take_counters(&mut cursor, attr)? } else { &[] };
        let head_len = (record.body().len() - cursor.rest().len()) as u16;
        let depth = cursor.u64_if(attr.samples(SampleType::CALLCHAIN), 0)?;
        let callchain = as_words(cursor.words(depth)?);
        let mut marks = Marks::from_misc(record.misc());
        if callchain.len() >= attr.frame_limit() && is_at_limit(callchain, attr) {
            marks.cut = Some(Cut::DepthLimit);
        }
        Some(Self {
            record,
            attr,
            event,
            ip,
            pid: Pid(task as i32),
            tid: Tid((task >> 32) as i32),
            time,
            addr,
            id,
            cpu: Some(cpu as u32).filter(|&cpu| cpu != u32::MAX),
            merged: if attr.is_aggregated() { (cpu >> 32) as u32 } else { 0 },
            marks,
            is_continuation: false,
            head_len,
            period,
            callchain,
            counters,
            tail: cursor.rest(),
        })
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        Mode::from_misc(self.record.misc())
    }

    /// Why the thread was off the CPU. `None` unless the sample is a wait.
    #[inline]
    pub fn off_cpu_state(&self) -> Option<State> {
        let bits = self.record.misc() >> misc::STATE_SHIFT;
        (self.attr.role() == SampleRole::OffCpu).then(|| State::numbered(bits.into()))
    }

    #[inline]
    pub fn state(&self) -> State {
        self.off_cpu_state().unwrap_or(State::Running)
    }

    /// Whether the sample is a single wait, which covers the `period` nanoseconds before its time.
    #[inline]
    pub fn is_interval(&self) -> bool {
        self.attr.role() == SampleRole::OffCpu && self.merged <= 1 && !self.is_weighted()
    }

    /// Whether the sample is a short wait that also stands for others, which were sampled out. Its
    /// period is then the time of all of them, and only its weight field has its own length.
    #[inline]
    pub fn is_weighted(&self) -> bool {
        self.attr.role() == SampleRole::OffCpu && self.record.misc() & misc::WEIGHTED != 0
    }

    #[inline]
    pub fn start(&self) -> u64 {
        if self.is_interval() { self.time.saturating_sub(self.period) } else { self.time }
    }

    /// Whether the sample is a piece of a wait that was still going on.
    pub fn is_unfinished(&self) -> bool {
        self.is_interval() && self.record.misc() & misc::UNFINISHED != 0
    }

    /// Whether the sample shows a wait so far, for the one profile of `serve` that ends at its time.
    /// The wait's own sample comes later, and covers this time too. So no ledger of the whole
    /// recording counts a preview.
    pub fn is_preview(&self) -> bool {
        self.is_interval() && self.record.misc() & misc::PREVIEW != 0
    }

    /// For a waker: whether it is an interrupt rather than a thread.
    pub fn is_interrupt(&self) -> bool {
        self.attr.role() == SampleRole::Cause && self.record.misc() & misc::BY_INTERRUPT != 0
    }

    /// Whether the thread was in the kernel. This is true of every wait and waker, although their
    /// mode is that of the user code that made the system call.
    pub fn was_in_kernel(&self) -> bool {
        self.mode() == Mode::Kernel
            || matches!(self.attr.role(), SampleRole::OffCpu | SampleRole::Cause)
    }

    /// The id and running total of each counter that the sample read.
    pub fn counters(&self) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        let format = self.attr.read_format;
        let words = as_words(self.counters);
        let times = time_words(format);
        let each = counter_words(format);
        let (list, width, id_at) = if format.contains(ReadFormat::GROUP) {
            (words.get(1 + times..).unwrap_or_default(), each, 1)
        } else {
            (words, each + times, 1 + times)
        };
        let list = if format.contains(ReadFormat::ID) { list } else { &[] };
        list.chunks_exact(width).map(move |counter| (counter[id_at].get(), counter[0].get()))
    }

    /// The addresses of the call chain, leaf first, each with the mode that it belongs to.
    #[inline]
    pub fn frames(&self) -> impl Iterator<Item = (Mode, u64)> + use<'a> {
        let mut mode = Mode::User;
        self.callchain.iter().filter_map(move |entry| {
            let Some(marked) = marker::mode_after(entry.get()) else {
                return Some((mode, entry.get()));
            };
            mode = marked;
            None
        })
    }

    /// The address that the sample is attributed to: the interpreted function that was running, if
    /// the leaf frame is one, and otherwise the instruction pointer.
    #[inline(always)]
    pub fn own_address(&self) -> u64 {
        match self.callchain {
            [_, leaf, ..] if is_interpreted(leaf.get()) => leaf.get(),
            _ => self.ip,
        }
    }

    /// How many samples this one stands for.
    #[inline]
    pub fn count(&self) -> u64 {
        if self.is_continuation { 0 } else { self.merged.max(1).into() }
    }

    /// The size of an allocation's block. 0 for any other sample.
    pub fn block_size(&self) -> u64 {
        let details = (self.attr.role() == SampleRole::Memory).then(|| self.details()).flatten();
        details.map_or(0, |details| details.weight)
    }

    /// Where the weight is in the sample's record, if it has one.
    pub fn weight_offset(&self) -> Option<usize> {
        let after_dump = self.details()?.dump_offsets[2];
        let tail = self.record.bytes().len() - self.tail.len();
        self.attr.samples(SampleType::WEIGHT).then_some(tail + after_dump)
    }

    /// The same sample with another call chain. Its record keeps the old one.
    pub fn with_callchain(&self, callchain: &'a [U64]) -> Self {
        Self { callchain, ..*self }
    }

    /// Whether the stack is known to stop short of its entry point. An unwound stack that is cut
    /// ends with a second user marker, and in some files that is the only sign of it.
    pub fn is_cut(&self) -> bool {
        let is_user = |entry: &U64| entry.get() == marker::USER;
        self.marks.cut.is_some()
            || self
                .callchain
                .split_last()
                .is_some_and(|(last, rest)| is_user(last) && rest.iter().any(is_user))
    }

    /// Writes the sample's original record, but with the current `marks`.
    #[inline]
    pub fn put_record(&self, out: &mut BytesMut) {
        let misc = self.marks.put_into(self.record.misc());
        if misc == self.record.misc() {
            out.extend_from_slice(self.record.bytes());
        } else {
            put_record(out, Kind::SAMPLE, misc, |out| out.put_slice(self.record.body()));
        }
    }

    /// Writes the sample with its current call chain. The user registers and the stack dump are
    /// written only if `layout` samples them. A chain that does not fit in the record is cut, and
    /// marked as cut.
    pub fn put(&self, layout: &Attr, out: &mut BytesMut) {
        let [registers, stack, end] = self.details().map_or([0; 3], |details| details.dump_offsets);
        let part = |field, range| if layout.samples(field) { &self.tail[range] } else { &[][..] };
        let tail = [
            &self.tail[..registers],
            part(SampleType::REGS_USER, registers..stack),
            part(SampleType::STACK_USER, stack..end),
            &self.tail[end..],
        ];
        let others = HEADER_BYTES
            + usize::from(self.head_len)
            + 8
            + tail.iter().map(|part| part.len()).sum::<usize>();
        let chain = &self.callchain
            [..self.callchain.len().min(usize::from(u16::MAX).saturating_sub(others) / 8)];
        let cut =
            if chain.len() < self.callchain.len() { Some(Cut::TooDeep) } else { self.marks.cut };
        let misc = Marks { cut, ..self.marks }.put_into(self.record.misc());
        put_record(out, Kind::SAMPLE, misc, |out| {
            out.put_slice(&self.record.body()[..self.head_len.into()]);
            out.put_u64_le(chain.len() as u64);
            out.put_slice(chain.as_bytes());
            for part in tail {
                out.put_slice(part);
            }
        });
    }

    /// The bytes of the user registers and the stack dump.
    pub fn dump(&self, details: &Details) -> &'a [u8] {
        &self.tail[details.dump_offsets[0]..details.dump_offsets[2]]
    }

    /// The fields after the call chain. `None` if the record is too short for them.
    pub fn details(&self) -> Option<Details<'a>> {
        let attr = self.attr;
        let mut cursor = Cursor::new(self.tail);
        let mut details = Details::default();
        if attr.samples(SampleType::RAW) {
            let len = cursor.u32()?;
            details.raw = cursor.bytes(len.into())?;
        }
        if attr.samples(SampleType::BRANCH_STACK) {
            let count = cursor.u64()?;
            cursor.u64_if(attr.branch_type.contains(BranchType::HW_INDEX), 0)?;
            details.branches = as_words(cursor.words(count.checked_mul(3)?)?).as_chunks().0;
            if attr.branch_type.contains(BranchType::COUNTERS) {
                cursor.words(count)?;
            }
        }
        let position = |cursor: &Cursor| self.tail.len() - cursor.rest().len();
        details.dump_offsets[0] = position(&cursor);
        if attr.samples(SampleType::REGS_USER) {
            details.user_regs = Registers::parse(&mut cursor, attr.user_regs)?;
        }
        details.dump_offsets[1] = position(&cursor);
        if attr.samples(SampleType::STACK_USER) {
            let reserved = cursor.u64()?;
            let dump = cursor.bytes(reserved)?;
            details.user_stack = Cursor::new(dump).bytes(cursor.u64_if(reserved > 0, 0)?)?;
        }
        details.dump_offsets[2] = position(&cursor);
        let weight_struct = attr.samples(SampleType::WEIGHT_STRUCT);
        details.weight_parts =
            cursor.u64_if(weight_struct || attr.samples(SampleType::WEIGHT), 0)?;
        details.weight = details.weight_parts & if weight_struct { 0xffff_ffff } else { u64::MAX };
        details.data_source = cursor.u64_if(attr.samples(SampleType::DATA_SRC), 0)?;
        details.transaction = cursor.u64_if(attr.samples(SampleType::TRANSACTION), 0)?;
        if attr.samples(SampleType::REGS_INTR) {
            details.intr_regs = Registers::parse(&mut cursor, attr.intr_regs)?;
        }
        details.phys_addr = cursor.u64_if(attr.samples(SampleType::PHYS_ADDR), 0)?;
        details.cgroup = cursor.u64_if(attr.samples(SampleType::CGROUP), 0)?;
        details.data_page_size = cursor.u64_if(attr.samples(SampleType::DATA_PAGE_SIZE), 0)?;
        details.code_page_size = cursor.u64_if(attr.samples(SampleType::CODE_PAGE_SIZE), 0)?;
        if attr.has_labels() {
            let len = cursor.u64()?;
            details.labels = cursor.bytes(len)?;
        }
        Some(details)
    }

    /// The sample's list of [`super::labels`]. `None` if its event has none.
    #[inline]
    pub fn labels(&self) -> Option<&'a [u8]> {
        self.attr.has_labels().then(|| self.details().map_or(&[][..], |details| details.labels))
    }

    /// Writes the sample's record with another list of labels, or with its first. A list that does not
    /// fit is left out, so that all labels are unknown.
    pub fn put_with_labels(&self, list: &[u8], out: &mut BytesMut) {
        let body = self.record.body();
        let front =
            &body[..body.len().saturating_sub(self.labels().map_or(0, |old| 8 + old.len()))];
        let fits = HEADER_BYTES + front.len() + 8 + list.len() <= u16::MAX.into();
        put_record(out, Kind::SAMPLE, self.record.misc(), |out| {
            out.put_slice(front);
            put_labels(if fits { list } else { &[] }, out);
        });
    }
}

/// Writes the last field of a sample with labels.
pub fn put_labels(list: &[u8], out: &mut BytesMut) {
    out.put_u64_le(list.len() as u64);
    out.put_slice(list);
}

/// The fields that most samples lack. Any that the event does not record are zero or empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Details<'a> {
    pub raw: &'a [u8],
    /// The source, target and flags of each branch, latest first.
    pub branches: &'a [[U64; 3]],
    pub user_regs: Registers<'a>,
    /// The part of the stack dump that was filled, from the stack pointer up.
    pub user_stack: &'a [u8],
    pub weight: u64,
    pub weight_parts: u64,
    pub data_source: u64,
    pub transaction: u64,
    pub intr_regs: Registers<'a>,
    pub phys_addr: u64,
    pub cgroup: u64,
    pub data_page_size: u64,
    pub code_page_size: u64,
    labels: &'a [u8],
    /// Where the user registers and the stack dump start, and where the dump ends.
    dump_offsets: [usize; 3],
}

/// A register dump.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers<'a> {
    /// 0 for no dump, 1 for a 32-bit task and 2 for a 64-bit one.
    pub abi: u64,
    mask: u64,
    values: &'a [U64],
}

impl<'a> Registers<'a> {
    fn parse(cursor: &mut Cursor<'a>, mask: u64) -> Option<Self> {
        let abi = cursor.u64()?;
        let mask = if abi == 0 { 0 } else { mask };
        Some(Self { abi, mask, values: as_words(cursor.words(mask.count_ones().into())?) })
    }

    /// Each register's number, in perf's numbering for the architecture, and its value.
    pub fn iter(self) -> impl Iterator<Item = (u32, u64)> {
        let without_lowest = |mask: &u64| Some(mask & mask.wrapping_sub(1));
        let numbers =
            std::iter::successors(Some(self.mask), without_lowest).map(u64::trailing_zeros);
        numbers.zip(self.values.iter().map(|value| value.get()))
    }
}

/// Whether the kernel stopped walking the stack because it reached the frame limit.
#[cold]
fn is_at_limit(callchain: &[U64], attr: &Attr) -> bool {
    callchain.iter().filter(|entry| entry.get() < marker::LOWEST).count() == attr.frame_limit()
}

#[inline]
pub fn as_words(bytes: &[u8]) -> &[U64] {
    <[U64]>::ref_from_prefix(bytes).map_or(&[], |(words, _)| words)
}

/// The number of time fields in a reading of counters.
fn time_words(format: ReadFormat) -> usize {
    (format & (ReadFormat::TIME_ENABLED | ReadFormat::TIME_RUNNING)).bits().count_ones() as usize
}

/// The number of words for each counter: its value, and perhaps its id and its lost count.
fn counter_words(format: ReadFormat) -> usize {
    1 + (format & (ReadFormat::ID | ReadFormat::LOST)).bits().count_ones() as usize
}

fn take_counters<'a>(cursor: &mut Cursor<'a>, attr: &Attr) -> Option<&'a [u8]> {
    let format = attr.read_format;
    let grouped = format.contains(ReadFormat::GROUP);
    let count = cursor.clone().u64_if(grouped, 1)?;
    let preamble = u64::from(grouped) + time_words(format) as u64;
    cursor.words(count.checked_mul(counter_words(format) as u64)?.checked_add(preamble)?)
}
