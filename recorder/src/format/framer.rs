//! Splits a stream of bytes into blocks of whole records, reusing the blocks' memory.

use std::io::{self, Read};
use std::rc::Rc;

use super::cursor::Cursor;
use super::record::{HEADER_BYTES, Kind};

/// Large enough for the largest record, and small enough to stay in the CPU's cache.
const BLOCK_BYTES: usize = 128 << 10;
const SPARE_BLOCKS: usize = 4;
/// The pool shrinks once in this many rounds.
const ROUNDS_PER_SHRINK: u32 = 16;
/// simpleperf's own types start here, and keep the high half of their size in `misc`.
const FIRST_SIMPLEPERF_KIND: u32 = 32768;

/// Blocks for reuse. A block is free when only the pool refers to it.
#[derive(Default)]
pub struct Pool {
    blocks: Vec<Rc<Vec<u8>>>,
    /// The number of rounds since the pool last shrank.
    rounds: u32,
    /// The most memory that was in use at the end of one of those rounds.
    most_bytes_used: usize,
}

impl Pool {
    /// Removes a free block from the pool, or allocates one. Its contents are unspecified.
    fn take(&mut self) -> Rc<Vec<u8>> {
        let free = self.blocks.iter().rposition(|block| Rc::strong_count(block) == 1);
        free.map_or_else(|| Rc::new(vec![0; BLOCK_BYTES]), |index| self.blocks.remove(index))
    }

    /// Adds a block to the pool, to be reused once nothing else refers to it.
    pub fn track(&mut self, block: &Rc<Vec<u8>>) {
        self.blocks.push(Rc::clone(block));
    }

    /// Periodically frees the blocks that no recent round has needed.
    pub fn end_round(&mut self) {
        self.most_bytes_used = self.most_bytes_used.max(self.bytes_in_use());
        self.rounds = (self.rounds + 1) % ROUNDS_PER_SHRINK;
        if self.rounds != 0 {
            return;
        }
        let needed = std::mem::take(&mut self.most_bytes_used) / BLOCK_BYTES + SPARE_BLOCKS;
        let mut surplus = self.blocks.len().saturating_sub(needed);
        self.blocks.retain(|block| {
            let is_freed = surplus > 0 && Rc::strong_count(block) == 1;
            surplus -= usize::from(is_freed);
            !is_freed
        });
    }

    pub fn bytes_in_use(&self) -> usize {
        self.blocks.iter().filter(|block| Rc::strong_count(block) > 1).count() * BLOCK_BYTES
    }
}

/// Whole records, in the first `len` bytes of a buffer that nothing else refers to yet.
pub struct Block {
    pub buffer: Rc<Vec<u8>>,
    pub len: usize,
    /// The position of the first record in the stream.
    pub position: u64,
    /// The number of bytes that follow the last record and belong to it, though its size does not
    /// include them. Trace data is stored this way.
    pub payload: u64,
}

pub enum Frame {
    Block(Block),
    /// The input has no more bytes for now.
    OutOfInput,
    /// The next record's size is impossible.
    Corrupt,
}

pub struct Framer {
    /// Bytes that were read, but are not yet part of a block.
    leftover: Vec<u8>,
    position: u64,
    big_endian: bool,
}

impl Framer {
    pub fn new(position: u64, big_endian: bool) -> Self {
        Self { leftover: Vec::new(), position, big_endian }
    }

    /// Where in the stream the next record starts.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn holds_partial_record(&self) -> bool {
        !self.leftover.is_empty()
    }

    /// Reads the next block. Record headers are put in the host's byte order, but bodies are not.
    pub fn next(&mut self, input: &mut impl Read, pool: &mut Pool) -> io::Result<Frame> {
        let mut buffer = pool.take();
        let bytes = Rc::make_mut(&mut buffer);
        let mut filled = self.leftover.len();
        bytes[..filled].copy_from_slice(&self.leftover);
        let extent = loop {
            let extent = self.extent(&mut bytes[..filled]);
            if extent.len > 0 || extent.corrupt {
                break extent;
            }
            match input.read(&mut bytes[filled..]) {
                Ok(0) => break extent,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        };
        self.leftover.clear();
        self.leftover.extend_from_slice(&bytes[extent.len..filled]);
        if extent.len == 0 {
            pool.track(&buffer);
            return Ok(if extent.corrupt { Frame::Corrupt } else { Frame::OutOfInput });
        }
        let position = self.position;
        self.position += extent.len as u64;
        Ok(Frame::Block(Block { buffer, len: extent.len, position, payload: extent.payload }))
    }

    /// Copies a block's [`Block::payload`] to `out`. Returns whether all of it was there.
    pub fn copy_payload(
        &mut self,
        len: u64,
        input: &mut impl Read,
        out: &mut impl io::Write,
    ) -> io::Result<bool> {
        let copied = io::copy(&mut self.leftover.as_slice().chain(input).take(len), out)?;
        self.leftover.drain(..self.leftover.len().min(copied as usize));
        self.position += copied;
        Ok(copied == len)
    }

    /// Finds the end of the last whole record, stopping after one that has a payload.
    fn extent(&self, bytes: &mut [u8]) -> Extent {
        let mut extent = Extent { len: 0, payload: 0, corrupt: false };
        while extent.payload == 0 {
            let rest = &mut bytes[extent.len..];
            let mut cursor = Cursor::with_order(rest, self.big_endian);
            let (Some(kind), Some(misc), Some(size)) = (cursor.u32(), cursor.u16(), cursor.u16())
            else {
                break;
            };
            let mut size = usize::from(size);
            if kind >= FIRST_SIMPLEPERF_KIND {
                size |= usize::from(misc) << 16;
            }
            extent.corrupt = size < HEADER_BYTES || kind == 0 || kind >= 2 * FIRST_SIMPLEPERF_KIND;
            if extent.corrupt {
                break;
            }
            if size > u16::MAX.into() {
                // Too large for a block: keep the header, and skip the body as a payload.
                rest[6..8].copy_from_slice(&(HEADER_BYTES as u16).to_le_bytes());
                extent.payload = (size - HEADER_BYTES) as u64;
                size = HEADER_BYTES;
            } else if size > rest.len() {
                break;
            } else if matches!(Kind(kind), Kind::AUXTRACE | Kind::TRACING_DATA) {
                let mut body = Cursor::with_order(&rest[HEADER_BYTES..size], self.big_endian);
                let wide = Kind(kind) == Kind::AUXTRACE;
                extent.payload =
                    if wide { body.u64() } else { body.u32().map(u64::from) }.unwrap_or(0);
            }
            if self.big_endian {
                super::swap::header(rest);
                rest[6..8].copy_from_slice(&(size as u16).to_le_bytes());
            }
            extent.len += size;
        }
        extent
    }
}

/// The whole records at the front of a buffer.
struct Extent {
    len: usize,
    payload: u64,
    corrupt: bool,
}
