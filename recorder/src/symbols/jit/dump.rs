//! Reads jitdump files, in which a compiler logs each function that it compiles or moves, with a
//! timestamp.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use super::store::Store;
use crate::format::{Cursor, until_nul};

const MAGIC: u32 = 0x4A69_5444;
const HEADER_BYTES: usize = 40;
const RECORD_HEAD_BYTES: usize = 16;
/// How much of a record is read. The rest is machine code, or a name too long to be useful.
const MAX_READ_BYTES: usize = 16 << 10;

const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
/// `JITDUMP_FLAGS_ARCH_TIMESTAMP`: timestamps are readings of the CPU's cycle counter.
const ARCH_TIMESTAMP: u64 = 1;

/// Whether the file is named `jit-PID.dump`. A compiler announces its dump by mapping it.
pub fn is_dump(path: &[u8]) -> bool {
    let name = path.strip_suffix(b".dump").and_then(|it| it.rsplit(|&byte| byte == b'/').next());
    let pid = name.and_then(|name| name.strip_prefix(b"jit-"));
    pid.is_some_and(|pid| !pid.is_empty() && pid.iter().all(u8::is_ascii_digit))
}

/// A dump that may still grow. It stays open, so it can be read after it is deleted or its
/// container is gone.
pub struct JitDump {
    file: File,
    is_big_endian: bool,
    /// Whether its times are those of the monotonic clock.
    pub is_monotonic: bool,
    /// The file offset of the first record.
    start: u64,
    /// The file offset of the next record to read.
    position: u64,
}

impl JitDump {
    /// `None` if the file is not a dump, or its header is not complete yet.
    pub fn new(mut file: File) -> Option<Self> {
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header).ok()?;
        let is_big_endian = header.starts_with(&MAGIC.to_be_bytes());
        let mut header = Cursor::with_order(&header, is_big_endian);
        let (magic, _version, len) = (header.u32()?, header.u32()?, header.u32()?);
        let (_machine_pid_and_time, flags) = (header.bytes(20)?, header.u64()?);
        (magic == MAGIC && len as usize >= HEADER_BYTES).then_some(Self {
            file,
            is_big_endian,
            is_monotonic: flags & ARCH_TIMESTAMP == 0,
            start: len.into(),
            position: len.into(),
        })
    }

    /// Makes the next read start at the first record.
    pub fn rewind(&mut self) {
        self.position = self.start;
    }

    /// Reads the new records that are complete, and returns whether there were any. `time_of`
    /// converts a record's timestamp to the recording's time, or to `None` if it is of no use.
    pub fn read_new(&mut self, store: &mut Store, time_of: impl Fn(u64) -> Option<u64>) -> bool {
        let start = self.position;
        let len = self.file.metadata().map_or(0, |file| file.len());
        if start >= len || self.file.seek(SeekFrom::Start(start)).is_err() {
            return false;
        }
        let mut reader = BufReader::new(&self.file);
        let mut body = Vec::new();
        let mut take_record = || {
            let mut head = [0; RECORD_HEAD_BYTES];
            reader.read_exact(&mut head).ok()?;
            let mut head = Cursor::with_order(&head, self.is_big_endian);
            let (kind, record_len, time) = (head.u32()?, head.u32()?, head.u64()?);
            let body_len = (record_len as usize).checked_sub(RECORD_HEAD_BYTES)?;
            let end = self.position + u64::from(record_len);
            if end > len {
                return None;
            }
            body.resize(body_len.min(MAX_READ_BYTES), 0);
            reader.read_exact(&mut body).ok()?;
            reader.seek_relative((body_len - body.len()) as i64).ok()?;
            let body = Cursor::with_order(&body, self.is_big_endian);
            apply(kind, body, time_of(time), store);
            self.position = end;
            Some(())
        };
        while take_record().is_some() {}
        self.position > start
    }
}

/// Adds one record to the store. `None` if the record is malformed.
fn apply(kind: u32, mut body: Cursor, time: Option<u64>, store: &mut Store) -> Option<()> {
    let _pid_tid_and_vma = body.bytes(16)?;
    match kind {
        CODE_LOAD => {
            let (start, len, _index) = (body.u64()?, body.u64()?, body.u64()?);
            store.load(start..start.checked_add(len)?, until_nul(body.rest()), time);
        }
        CODE_MOVE => {
            let (from, to, len) = (body.u64()?, body.u64()?, body.u64()?);
            store.load_moved(from, to..to.checked_add(len)?, time);
        }
        _ => {}
    }
    Some(())
}
