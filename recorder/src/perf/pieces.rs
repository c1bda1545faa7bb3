//! Reassembles the stacks that the eBPF program sends in pieces. See `recorder_common::stack`.
//!
//! A copy of a stack can be larger than any record, so it is passed on beside its sample rather
//! than in it. Copies share the pages that did not change between them.

use std::sync::Arc;

use bytes::BytesMut;
use foldhash::HashMap;
use recorder_common::interpreter::{self, Entry};
use recorder_common::stack::{PAGE_BYTES, PieceHeader, SLOTS, piece, slot_of};
use zerocopy::FromBytes;

use crate::format::interpreted::{Code, InterpretedStack};
use crate::format::record::{Kind, Record};
use crate::format::stack_copy::{Piece, SampleKey, StackCopies, StackCopy};
use crate::format::{Pid, Tid};
use crate::interpreter::runtime_with_id;

/// Where a piece starts in a record's body: after the stack output event's id, and the size of its
/// raw data.
const PIECE_OFFSET: usize = 12;

/// Reassembles the stacks of one ring. The ring must hold the samples of only one event.
pub struct Assembler {
    event: usize,
    stack_output_id: u64,
    /// The cache of pages, which mirrors the program's.
    slots: Vec<Option<Arc<[u8]>>>,
    /// The cache of interpreted code objects, by slot, which also mirrors the program's.
    codes: HashMap<usize, Arc<dyn Code>>,
    /// The stack so far of the sample that comes next.
    pending: Option<StackCopy>,
    /// The code objects that the next sample's own have evicted from the cache. Its frames may
    /// still refer to them.
    evicted: Vec<Arc<dyn Code>>,
}

impl Assembler {
    pub fn new(event: usize, stack_output_id: u64) -> Self {
        Self {
            event,
            stack_output_id,
            slots: vec![None; SLOTS],
            codes: HashMap::default(),
            pending: None,
            evicted: Vec::new(),
        }
    }

    /// Appends a ring's records, except the pieces, to `out`, and each sample's stack to
    /// `stack_copies`. `front` and `back` are the bytes before and after the ring wraps.
    pub fn take(
        &mut self,
        [front, back]: [&[u8]; 2],
        out: &mut BytesMut,
        stack_copies: &mut StackCopies,
    ) {
        let mut take_whole = |records: &[u8]| {
            Record::all(records)
                .map(|record| self.take_one(record, out, stack_copies))
                .sum::<usize>()
        };
        let rest = &front[take_whole(front)..];
        // A record can wrap around the ring's end, but its header is aligned and so never does.
        let len =
            rest.get(6..8).map_or(0, |size| usize::from(u16::from_le_bytes([size[0], size[1]])));
        let (missing, back) = back.split_at(len.saturating_sub(rest.len()).min(back.len()));
        take_whole(&[rest, missing].concat());
        take_whole(back);
    }

    /// Returns the record's length.
    fn take_one(
        &mut self,
        record: Record,
        out: &mut BytesMut,
        stack_copies: &mut StackCopies,
    ) -> usize {
        let is_piece =
            record.kind() == Kind::SAMPLE && record.word(0) == Some(self.stack_output_id);
        if is_piece {
            stack_copies.bytes += record.bytes().len();
            self.add_piece(record);
        } else {
            match record.kind() {
                Kind::SAMPLE => self.finish_copy(record, stack_copies),
                // The sample that the pending stack belongs to may be among the lost.
                Kind::LOST => self.pending = None,
                _ => {}
            }
            out.extend_from_slice(record.bytes());
        }
        record.bytes().len()
    }

    fn add_piece(&mut self, record: Record) -> Option<()> {
        let (header, rest) =
            PieceHeader::read_from_prefix(record.body().get(PIECE_OFFSET..)?).ok()?;
        let bytes = rest.get(..header.len as usize)?;
        let has = |flag| header.flags & flag != 0;
        if has(piece::INTERPRETED_CODE) {
            return runtime_with_id(header.address)?
                .decode_code(bytes)
                .map(|code| self.add_code(code));
        } else if has(piece::INTERPRETED_FRAMES) {
            self.pending.as_mut()?.interpreted =
                Some(Box::new(self.interpreted_stack(bytes, header.end)));
            return Some(());
        }
        let bytes = Arc::from(bytes);
        if !has(piece::ENDS_RANGE) {
            self.slots[slot_of(header.address)] = Some(bytes);
            return Some(());
        }
        if has(piece::FIRST_RANGE) {
            let is_complete = has(piece::REACHES_TOP);
            let reaches_limit = has(piece::REACHES_LIMIT);
            self.pending = Some(StackCopy { is_complete, reaches_limit, ..StackCopy::default() });
            self.evicted.clear();
        }
        let copy = self.pending.as_mut()?;
        let above = (header.address + u64::from(header.len)..header.end).step_by(PAGE_BYTES);
        let pages =
            above.take(SLOTS).map(|address| (address, self.slots[slot_of(address)].clone()));
        for (address, bytes) in [(header.address, Some(bytes))].into_iter().chain(pages) {
            let slot = slot_of(address);
            let was_read = header.unread[slot / 64] >> (slot % 64) & 1 == 0;
            match bytes {
                Some(bytes) if was_read => copy.pieces.push(Piece { address, bytes }),
                _ => copy.is_complete = false,
            }
        }
        Some(())
    }

    fn add_code(&mut self, code: Arc<dyn Code>) {
        let old = self.codes.insert(interpreter::slot_of(code.fingerprint()), code);
        if let Some(old) = old
            && self.pending.is_some()
        {
            self.evicted.push(old);
        }
    }

    fn interpreted_stack(&self, entries: &[u8], ending: u64) -> InterpretedStack {
        let code_of = |fingerprint| {
            let in_slot = self.codes.get(&interpreter::slot_of(fingerprint));
            in_slot
                .into_iter()
                .chain(&self.evicted)
                .find(|it| it.fingerprint() == fingerprint)
                .cloned()
        };
        let entries = entries.chunks(size_of::<Entry>()).flat_map(Entry::read_from_bytes);
        InterpretedStack::new(entries, ending, code_of)
    }

    /// Moves the pending stack to `stack_copies`, as that of `sample`. A sample's first words are
    /// its id, its ip, its pid and tid, and its time.
    fn finish_copy(&mut self, sample: Record, stack_copies: &mut StackCopies) {
        if let (Some(mut copy), Some(task), Some(time)) =
            (self.pending.take(), sample.word(2), sample.word(3))
        {
            copy.pieces.sort_by_key(|piece| piece.address);
            stack_copies.bytes +=
                size_of::<(SampleKey, StackCopy)>() + size_of_val(&copy.pieces[..]);
            stack_copies.copies.push((
                SampleKey {
                    time,
                    pid: Pid(task as i32),
                    tid: Tid((task >> 32) as i32),
                    event: self.event,
                },
                copy,
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::format::record::put_record;
    use crate::synthetic::Script;

    const STACK_OUTPUT: u64 = 99;
    const PAGE: u64 = PAGE_BYTES as u64;
    const TOP: u64 = 0x7000_0000;

    fn send(script: &mut Script, header: PieceHeader, fill: u8) {
        put_record(&mut script.out, Kind::SAMPLE, 0, |out| {
            out.put_u64_le(STACK_OUTPUT);
            out.put_u32_le(0);
            out.put_slice(header.as_bytes());
            out.put_bytes(fill, header.len as usize + 4);
        });
    }

    fn send_page(script: &mut Script, address: u64, fill: u8) {
        send(script, PieceHeader { address, len: PAGE as u32, ..PieceHeader::default() }, fill);
    }

    /// Sends the lowest piece of a stack that is 16 bytes and two pages long.
    fn send_lowest(script: &mut Script, unread_page: Option<u64>) {
        let mut unread = [0; 2];
        if let Some(slot) = unread_page.map(slot_of) {
            unread[slot / 64] = 1 << (slot % 64);
        }
        let flags = piece::ENDS_RANGE | piece::FIRST_RANGE | piece::REACHES_TOP;
        send(
            script,
            PieceHeader { address: TOP - 2 * PAGE - 16, len: 16, flags, end: TOP, unread },
            7,
        );
    }

    /// The first byte of each piece of each copy, and whether the copy is complete.
    fn assemble(script: &mut Script) -> Vec<(Vec<u8>, bool)> {
        let mut assembler = Assembler::new(0, STACK_OUTPUT);
        let mut stack_copies = StackCopies::default();
        // A drain can come between any two records, and the ring can wrap inside any record.
        for record in Record::all(&script.take()) {
            let mut drained = BytesMut::new();
            let (front, back) = record.bytes().split_at(16);
            assembler.take([front, back], &mut drained, &mut stack_copies);
            assert_eq!(drained.is_empty(), record.word(0) == Some(STACK_OUTPUT));
        }
        let firsts = |copy: &StackCopy| copy.pieces.iter().map(|piece| piece.bytes[0]).collect();
        stack_copies.copies.iter().map(|(_, copy)| (firsts(copy), copy.is_complete)).collect()
    }

    #[test]
    fn a_page_that_is_not_sent_comes_from_the_cache_unless_it_was_unreadable() {
        let script = &mut Script::default();
        send_page(script, TOP - 2 * PAGE, 1);
        send_page(script, TOP - PAGE, 2);
        send_lowest(script, None);
        script.sample(1, &[0]);
        send_page(script, TOP - 2 * PAGE, 3);
        send_lowest(script, None);
        script.sample(1, &[0]);
        send_lowest(script, Some(TOP - 2 * PAGE));
        script.sample(1, &[0]);
        assert_eq!(
            assemble(script),
            [(vec![7, 1, 2], true), (vec![7, 3, 2], true), (vec![7, 2], false)]
        );
    }

    #[test]
    fn the_stack_of_a_lost_sample_is_discarded_but_its_pages_stay_cached() {
        let script = &mut Script::default();
        send_page(script, TOP - 2 * PAGE, 1);
        send_page(script, TOP - PAGE, 2);
        send_lowest(script, None);
        script.lose_records().sample(1, &[0]);
        send_lowest(script, None);
        script.sample(1, &[0]);
        assert_eq!(assemble(script), [(vec![7, 1, 2], true)]);
    }
}
