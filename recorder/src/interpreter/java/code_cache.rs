//! Finds the blob that has an address, and remembers it.

use std::collections::BTreeMap;

use super::blob::{Blob, Identity};
use super::layout::{Heap, Layout};
use super::memory::{Bytes, Process};

/// The byte of a heap's map for a segment that is not in use.
const FREE: u8 = 0xff;
/// How much of the map is read at once, and at most.
const MAP_BYTES: u64 = 1024;
const MAX_MAP_READS: usize = 32;

/// The blobs by their starts, each with the time at which it was last seen to be there.
#[derive(Default)]
pub struct CodeCache {
    blobs: BTreeMap<u64, (Blob, u64)>,
    pub bytes: usize,
}

/// The start of the block that has an address.
fn block_at(process: &Process, heap: &Heap, address: u64) -> Option<u64> {
    let mut segment = (address - heap.addresses.start) >> heap.segment_bits;
    for _ in 0..MAX_MAP_READS {
        let first = segment.saturating_sub(MAP_BYTES - 1);
        let map = process.bytes(heap.map.checked_add(first)?, segment - first + 1)?;
        while segment >= first {
            match map.0[(segment - first) as usize] {
                0 => return Some(heap.addresses.start + (segment << heap.segment_bits)),
                FREE => return None,
                back => segment = segment.checked_sub(back.into())?,
            }
        }
    }
    None
}

/// The start and the header of the blob that has an address now.
fn header_at(process: &Process, layout: &Layout, address: u64) -> Option<(u64, Bytes)> {
    let at = &layout.blob;
    let block = block_at(process, layout.heap_of(address)?, address)?;
    let mut bytes = process.bytes(block, at.block_size + at.header_size)?;
    (bytes.at(at.block_is_used)? == [1]).then_some(())?;
    Some((block + at.block_size, Bytes(bytes.0.split_off(at.block_size as usize))))
}

impl CodeCache {
    /// The start of the known blob that has an address, and when it was last seen.
    fn known(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, (blob, seen)) = self.blobs.range(..=address).next_back()?;
        blob.addresses.contains(&address).then_some((start, *seen))
    }

    fn start_of_known(&self, address: u64) -> Option<u64> {
        Some(self.known(address)?.0)
    }

    /// A blob that was last seen more than `max_age` nanoseconds ago is looked for again. If its place is
    /// empty by then, it was still there at the time of the sample.
    pub fn get(
        &mut self,
        process: &Process,
        layout: &Layout,
        address: u64,
        max_age: u64,
    ) -> Option<&mut Blob> {
        let known = self.known(address);
        let mut start = known.map(|it| it.0);
        if known.is_none_or(|(_, seen)| process.now - seen > max_age) {
            start = self.read(process, layout, address).or(start);
            self.blobs.get_mut(&start?)?.1 = process.now;
        }
        Some(&mut self.blobs.get_mut(&start?)?.0)
    }

    fn read(&mut self, process: &Process, layout: &Layout, address: u64) -> Option<u64> {
        let (start, header) = header_at(process, layout, address)?;
        let identity = Identity::of(&header, &layout.blob)?;
        if self.blobs.get(&start).is_none_or(|known| known.0.identity != identity) {
            // What was there is gone, even if the new blob cannot be read.
            let old = self.start_of_known(address).and_then(|it| self.blobs.remove(&it));
            self.bytes -= old.map_or(0, |it| it.0.bytes());
            let blob = Blob::read(process, layout, start, &header)?;
            let first = self.start_of_known(start).unwrap_or(start);
            for (_, (old, _)) in self.blobs.extract_if(first..blob.addresses.end, |_, _| true) {
                self.bytes -= old.bytes();
            }
            self.bytes += blob.bytes();
            self.blobs.insert(start, (blob, process.now));
        }
        self.start_of_known(address)
    }
}
