//! Turns the records of a big-endian recording into little-endian ones, in place.

use zerocopy::IntoBytes;

use super::attr::{Attr, BranchType, Flags, ReadFormat, SampleType};
use super::events::Events;
use super::record::{HEADER_BYTES, Kind, Record, Trailer, misc};

/// Byte-swaps fields one after another. Each method returns `None` when the bytes run out.
struct Fields<'a>(&'a mut [u8]);

impl<'a> Fields<'a> {
    fn skip(&mut self, len: u64) -> Option<&'a mut [u8]> {
        let (head, rest) =
            std::mem::take(&mut self.0).split_at_mut_checked(len.try_into().ok()?)?;
        self.0 = rest;
        Some(head)
    }

    /// Swaps a field of at most eight bytes, and returns its value.
    fn swap(&mut self, width: u8) -> Option<u64> {
        let field = self.skip(width.into())?;
        field.reverse();
        Some(field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn swap_each(&mut self, widths: &[u8]) -> Option<()> {
        widths.iter().try_for_each(|&width| self.swap(width).map(drop))
    }

    fn swap_words(&mut self, count: u64) -> Option<()> {
        self.skip(count.checked_mul(8)?)?.chunks_exact_mut(8).for_each(<[u8]>::reverse);
        Some(())
    }

    fn swap_remaining_words(&mut self) -> Option<()> {
        self.swap_words(self.0.len() as u64 / 8)
    }

    /// Swaps the one-word fields among `order` that the event records.
    fn swap_present(&mut self, attr: &Attr, order: &[SampleType]) -> Option<()> {
        order.iter().filter(|&&field| attr.samples(field)).try_for_each(|&field| {
            let is_pair = matches!(field, SampleType::TID | SampleType::CPU);
            self.swap_each(if is_pair { &[4, 4] } else { &[8] })
        })
    }
}

pub fn attr(attr: &mut Attr) {
    let widths = [4, 4, 8, 8, 8, 8, 8, 4, 4, 8, 8, 8, 8, 4, 4, 8, 4, 2, 2, 4, 4, 8, 8];
    Fields(attr.as_mut_bytes()).swap_each(&widths);
    // Big-endian compilers allocate bit fields from the top bit down. Reversing the word puts them
    // in place, but also reverses the two bits of `precise_ip`, which are then put right.
    attr.flags = Flags::from_bits_retain(attr.flags.bits().reverse_bits());
    attr.set_precision(attr.precision().reverse_bits() >> 6);
}

pub fn header(record: &mut [u8]) {
    Fields(record).swap_each(&[4, 2, 2]);
}

/// Swaps the body of a kernel record whose header is swapped already. A body that is too short is
/// left for the parser to reject.
pub fn body(bytes: &mut [u8], events: &Events) -> Option<()> {
    let (kind, bits) = Record::first(bytes).map(|record| (record.kind(), record.misc()))?;
    // The layout depends on the event. To read the event's id, swap the body as plain words, and
    // then swap it back.
    let swap_words = |bytes: &mut [u8]| Fields(&mut bytes[HEADER_BYTES..]).swap_remaining_words();
    swap_words(bytes);
    let record = Record::first(bytes)?;
    let event = match kind {
        Kind::SAMPLE => events.of_sample(record),
        _ => events.trailer(record).map(|(event, _)| event),
    };
    swap_words(bytes);
    let attr = &events[event?].attr;
    let body = &mut bytes[HEADER_BYTES..];
    if kind == Kind::SAMPLE {
        return sample(Fields(body), attr);
    }
    let (body, trailer) = body.split_at_mut(body.len().checked_sub(Trailer::size(attr))?);
    let mut trailer = Fields(trailer);
    Trailer::fields(attr).try_for_each(|field| trailer.swap_present(attr, &[field]))?;
    let mut fields = Fields(body);
    match kind {
        Kind::MMAP => fields.swap_each(&[4, 4, 8, 8, 8]),
        Kind::MMAP2 if bits & misc::MMAP_BUILD_ID != 0 => {
            fields.swap_each(&[4, 4, 8, 8, 8])?;
            fields.skip(24)?;
            fields.swap_each(&[4, 4])
        }
        Kind::MMAP2 => fields.swap_each(&[4, 4, 8, 8, 8, 4, 4, 8, 8, 4, 4]),
        Kind::COMM | Kind::SWITCH_CPU_WIDE | Kind::ITRACE_START => fields.swap_each(&[4, 4]),
        Kind::FORK | Kind::EXIT => fields.swap_each(&[4, 4, 4, 4, 8]),
        Kind::KSYMBOL => fields.swap_each(&[8, 4, 2, 2]),
        Kind::BPF_EVENT => fields.swap_each(&[2, 2, 4]),
        Kind::CGROUP => fields.swap_each(&[8]),
        Kind::TEXT_POKE => fields.swap_each(&[8, 2, 2]),
        Kind::READ | Kind::NAMESPACES => {
            fields.swap_each(&[4, 4])?;
            fields.swap_remaining_words()
        }
        _ => fields.swap_remaining_words(),
    }
}

fn sample(mut fields: Fields, attr: &Attr) -> Option<()> {
    use SampleType as T;
    let fixed =
        [T::IDENTIFIER, T::IP, T::TID, T::TIME, T::ADDR, T::ID, T::STREAM_ID, T::CPU, T::PERIOD];
    fields.swap_present(attr, &fixed)?;
    if attr.samples(T::READ) {
        let format = attr.read_format;
        let words = |among: ReadFormat| u64::from((format & among).bits().count_ones());
        let count = if format.contains(ReadFormat::GROUP) { fields.swap(8)? } else { 1 };
        fields.swap_words(words(ReadFormat::TIME_ENABLED | ReadFormat::TIME_RUNNING))?;
        fields.swap_words(count.checked_mul(1 + words(ReadFormat::ID | ReadFormat::LOST))?)?;
    }
    if attr.samples(T::CALLCHAIN) {
        let depth = fields.swap(8)?;
        fields.swap_words(depth)?;
    }
    if attr.samples(T::RAW) {
        let len = fields.swap(4)?;
        fields.skip(len)?;
    }
    if attr.samples(T::BRANCH_STACK) {
        branch_stack(&mut fields, attr)?;
    }
    if attr.samples(T::REGS_USER) && fields.swap(8)? != 0 {
        fields.swap_words(attr.user_regs.count_ones().into())?;
    }
    if attr.samples(T::STACK_USER) {
        let len = fields.swap(8)?;
        fields.skip(len)?;
        fields.swap_words((len > 0).into())?;
    }
    fields.swap_remaining_words()
}

fn branch_stack(fields: &mut Fields, attr: &Attr) -> Option<()> {
    const FLAG_WIDTHS: [u32; 9] = [1, 1, 1, 1, 16, 4, 2, 4, 3];
    let count = fields.swap(8)?;
    fields.swap_words(attr.branch_type.contains(BranchType::HW_INDEX).into())?;
    for _ in 0..count {
        fields.swap_words(2)?;
        let flags = fields.skip(8)?;
        let from_top = u64::from_be_bytes(flags.try_into().ok()?);
        let mut from_bottom = 0u64;
        let mut shift = 0;
        for width in FLAG_WIDTHS {
            from_bottom |= from_top << shift >> (64 - width) << shift;
            shift += width;
        }
        flags.copy_from_slice(&from_bottom.to_le_bytes());
    }
    fields.swap_words(if attr.branch_type.contains(BranchType::COUNTERS) { count } else { 0 })
}
