//! Puts together the stacks that the eBPF program sends in pieces. See `recorder_common::stack`.

use std::sync::Arc;

use bytes::BytesMut;
use foldhash::HashMap;
use recorder_common::interpreter::{self, Entry};
use recorder_common::stack::{PAGE_BYTES, PieceHeader, SLOTS, piece, slot_of};
use zerocopy::FromBytes;

use crate::format::interpreted::{Code, InterpretedStack};
use crate::format::record::{Kind, Record};
use crate::format::stack_copy::{Owner, Piece, StackCopies, StackCopy};
use crate::format::{Pid, Tid};
use crate::interpreter::runtime_with_id;

/// The courier's id, and the size of its raw data.
const PIECE_OFFSET: usize = 12;

/// For one ring, which one event's samples have to themselves.
pub struct Assembler {
    event: usize,
    stack_output_id: u64,
    slots: Vec<Option<Arc<[u8]>>>,
    /// The interpreted functions that the ring has carried, by slot.
    codes: HashMap<usize, Arc<dyn Code>>,
    /// For the sample that comes next, which may still need the codes that its own have displaced.
    pending: Option<StackCopy>,
    displaced: Vec<Arc<dyn Code>>,
}

impl Assembler {
    pub fn new(event: usize, stack_output_id: u64) -> Self {
        let (slots, codes) = (vec![None; SLOTS], HashMap::default());
        Self { event, stack_output_id, slots, codes, pending: None, displaced: Vec::new() }
    }

    /// Appends a ring's records to `out`, less the pieces, and each sample's stack to `stack_copies`.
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
        // Headers are aligned, so the ring's end does not part one.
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
        match record.kind() {
            _ if is_piece => {
                stack_copies.bytes += record.bytes().len();
                self.add_piece(record);
            }
            Kind::SAMPLE => self.hand_over(record, stack_copies),
            // The sample that the pieces so far were for may be among the lost.
            Kind::LOST => self.pending = None,
            _ => {}
        }
        if !is_piece {
            out.extend_from_slice(record.bytes());
        }
        record.bytes().len()
    }

    fn add_piece(&mut self, record: Record) -> Option<()> {
        let (header, rest) =
            PieceHeader::read_from_prefix(record.body().get(PIECE_OFFSET..)?).ok()?;
        let (bytes, has) = (rest.get(..header.len as usize)?, |flag| header.flags & flag != 0);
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
        if !has(piece::ENDS_STRETCH) {
            self.slots[slot_of(header.address)] = Some(bytes);
            return Some(());
        }
        if has(piece::FIRST_STRETCH) {
            let (is_complete, reaches_limit) = (has(piece::REACHES_TOP), has(piece::REACHES_LIMIT));
            self.pending = Some(StackCopy { is_complete, reaches_limit, ..StackCopy::default() });
            self.displaced.clear();
        }
        let copy = self.pending.as_mut()?;
        let above = (header.address + u64::from(header.len)..header.end).step_by(PAGE_BYTES);
        let pages =
            above.take(SLOTS).map(|address| (address, self.slots[slot_of(address)].clone()));
        for (address, bytes) in [(header.address, Some(bytes))].into_iter().chain(pages) {
            let slot = slot_of(address);
            match bytes.filter(|_| header.unread[slot / 64] >> (slot % 64) & 1 == 0) {
                Some(bytes) => copy.pieces.push(Piece { address, bytes }),
                None => copy.is_complete = false,
            }
        }
        Some(())
    }

    fn add_code(&mut self, code: Arc<dyn Code>) {
        let old = self.codes.insert(interpreter::slot_of(code.fingerprint()), code);
        self.displaced.extend(old.filter(|_| self.pending.is_some()));
    }

    fn interpreted_stack(&self, entries: &[u8], ending: u64) -> InterpretedStack {
        let code_of = |fingerprint| {
            let in_slot = self.codes.get(&interpreter::slot_of(fingerprint));
            in_slot
                .into_iter()
                .chain(&self.displaced)
                .find(|it| it.fingerprint() == fingerprint)
                .cloned()
        };
        let entries = entries.chunks(size_of::<Entry>()).flat_map(Entry::read_from_bytes);
        InterpretedStack::new(entries, ending, code_of)
    }

    /// A sample starts with its id, its address, its task and its time.
    fn hand_over(&mut self, sample: Record, stack_copies: &mut StackCopies) {
        if let (Some(mut copy), Some(task), Some(time)) =
            (self.pending.take(), sample.word(2), sample.word(3))
        {
            copy.pieces.sort_by_key(|piece| piece.address);
            stack_copies.bytes += size_of::<(Owner, StackCopy)>() + size_of_val(&copy.pieces[..]);
            stack_copies.copies.push((
                Owner {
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

    /// Of a stack of 16 bytes and two pages.
    fn send_lowest(script: &mut Script, unread_page: Option<u64>) {
        let mut unread = [0; 2];
        if let Some(slot) = unread_page.map(slot_of) {
            unread[slot / 64] = 1 << (slot % 64);
        }
        let flags = piece::ENDS_STRETCH | piece::FIRST_STRETCH | piece::REACHES_TOP;
        send(
            script,
            PieceHeader { address: TOP - 2 * PAGE - 16, len: 16, flags, end: TOP, unread },
            7,
        );
    }

    /// The first byte of each piece of each copy, and whether the copy is complete.
    fn assemble(script: &mut Script) -> Vec<(Vec<u8>, bool)> {
        let (mut assembler, mut stack_copies) =
            (Assembler::new(0, STACK_OUTPUT), StackCopies::default());
        // A drain can come between any two records, and the ring's end within any.
        for record in Record::all(&script.take()) {
            let (mut drained, (front, back)) = (BytesMut::new(), record.bytes().split_at(16));
            assembler.take([front, back], &mut drained, &mut stack_copies);
            assert_eq!(drained.is_empty(), record.word(0) == Some(STACK_OUTPUT));
        }
        let firsts = |copy: &StackCopy| copy.pieces.iter().map(|piece| piece.bytes[0]).collect();
        stack_copies.copies.iter().map(|(_, copy)| (firsts(copy), copy.is_complete)).collect()
    }

    #[test]
    fn a_page_that_is_not_sent_is_as_it_was_unless_it_could_not_be_read() {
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
    fn the_stack_of_a_lost_sample_goes_to_no_other_but_its_pages_count() {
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
