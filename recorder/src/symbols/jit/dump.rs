//! jitdump files, in which a compiler logs each function with the time when it made or moved it.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use super::store::Store;
use crate::format::{Cursor, until_nul};

const MAGIC: u32 = 0x4A69_5444;
const HEADER_BYTES: usize = 40;
const RECORD_HEAD_BYTES: usize = 16;
/// The rest of a record is code, or a name beyond any use.
const MAX_READ_BYTES: usize = 16 << 10;

const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
/// A flag: times are readings of the CPU's own counter.
const COUNTS_CYCLES: u64 = 1;

/// Whether a mapping of this file announces a dump.
pub fn is_dump(path: &[u8]) -> bool {
    let name = path.strip_suffix(b".dump").and_then(|it| it.rsplit(|&byte| byte == b'/').next());
    let pid = name.and_then(|name| name.strip_prefix(b"jit-"));
    pid.is_some_and(|pid| !pid.is_empty() && pid.iter().all(u8::is_ascii_digit))
}

/// A dump that may still grow. It stays open, so it outlives its name and its container.
pub struct JitDump {
    file: File,
    is_big_endian: bool,
    /// Whether its times are those of the monotonic clock.
    pub is_monotonic: bool,
    /// Of the first record, and of the next.
    start: u64,
    position: u64,
}

impl JitDump {
    /// `None` if it is no dump, or not yet.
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
            is_monotonic: flags & COUNTS_CYCLES == 0,
            start: len.into(),
            position: len.into(),
        })
    }

    /// Has the next reading start at the first record.
    pub fn rewind(&mut self) {
        self.position = self.start;
    }

    /// Reads the whole records that are new, and returns whether there were any. `time_of` gives the
    /// time that a record's is to the recording.
    pub fn catch_up(&mut self, store: &mut Store, time_of: impl Fn(u64) -> Option<u64>) -> bool {
        let (start, len) = (self.position, self.file.metadata().map_or(0, |file| file.len()));
        if start >= len || self.file.seek(SeekFrom::Start(start)).is_err() {
            return false;
        }
        let (mut reader, mut body) = (BufReader::new(&self.file), Vec::new());
        let mut take_record = || {
            let mut head = [0; RECORD_HEAD_BYTES];
            reader.read_exact(&mut head).ok()?;
            let mut head = Cursor::with_order(&head, self.is_big_endian);
            let (kind, record_len, time) = (head.u32()?, head.u32()?, head.u64()?);
            let body_len = (record_len as usize).checked_sub(RECORD_HEAD_BYTES)?;
            let end = self.position + u64::from(record_len);
            (end <= len).then_some(())?;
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

/// `None` if the record is cut short.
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
