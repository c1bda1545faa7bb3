//! Reads a JVM's memory, at a limited rate.

use std::cell::Cell;

use recorder_common::interpreter::Memory;

/// How many bytes may be read in a second, and at once. A JVM that warms up needs a tenth of that.
const BYTES_PER_SECOND: u64 = 256 << 20;
/// What a system call costs, in bytes that could be copied meanwhile.
const BYTES_PER_READ: u64 = 2048;
/// No part of a compiled method is larger.
const MAX_PART_BYTES: u64 = 2 << 20;

pub struct Process {
    memory: Box<dyn Memory>,
    /// The time of the latest sample.
    pub now: u64,
    allowance: Cell<u64>,
}

impl Process {
    pub fn new(memory: Box<dyn Memory>) -> Self {
        Self { memory, now: 0, allowance: Cell::new(BYTES_PER_SECOND) }
    }

    pub fn advance_to(&mut self, time: u64) {
        let microseconds = time.saturating_sub(self.now).min(1_000_000_000) / 1000;
        let earned = microseconds * BYTES_PER_SECOND / 1_000_000;
        self.allowance.set(BYTES_PER_SECOND.min(self.allowance.get() + earned));
        self.now = self.now.max(time);
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Bytes> {
        (length <= MAX_PART_BYTES).then_some(())?;
        self.allowance.set(self.allowance.get().checked_sub(length + BYTES_PER_READ)?);
        let mut bytes = vec![0; length as usize];
        (length == 0 || self.memory.read(address, &mut bytes)).then_some(Bytes(bytes))
    }

    pub fn between(&self, start: u64, end: u64) -> Option<Bytes> {
        self.bytes(start, end.checked_sub(start)?)
    }

    /// The word at an offset in an object.
    pub fn word(&self, object: u64, offset: u64) -> Option<u64> {
        self.bytes(object.checked_add(offset)?, 8)?.word(0)
    }
}

/// A copy of an object.
#[derive(Default, PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn at<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        self.0.get(offset as usize..)?.first_chunk().copied()
    }

    pub fn word(&self, offset: u64) -> Option<u64> {
        self.at(offset).map(u64::from_le_bytes)
    }

    /// Negative numbers come out above 2^31.
    pub fn int(&self, offset: u64) -> Option<u64> {
        self.at(offset).map(|it| u32::from_le_bytes(it).into())
    }

    pub fn short(&self, offset: u64) -> Option<u64> {
        self.at(offset).map(|it| u16::from_le_bytes(it).into())
    }
}

/// Reads the numbers of a compressed table.
pub struct Stream<'a> {
    pub rest: &'a [u8],
    /// From JDK 20 on, each byte is stored plus one.
    pub excess: u8,
}

impl Stream<'_> {
    pub fn byte(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    /// Each byte counts 64 times the one before. A byte under 192 is the last, and so is the fifth.
    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for index in 0..5 {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excess)?) << (6 * index));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|it| (it >> 1) as i32 ^ -((it & 1) as i32))
    }
}
