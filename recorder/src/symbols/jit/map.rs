//! The maps in which JIT compilers name their code. Lines are `START SIZE NAME`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::symbols::text_tables::{MAX_FILE_BYTES, for_each_line, take_hex};

/// So much of what was read last shows whether a map was only added to.
const TAIL_BYTES: u64 = 256;

/// A map that may still grow. It stays open, so it outlives its name and its container.
#[derive(Default)]
pub struct JitMap {
    file: Option<File>,
    /// Its length when it was read, and where its last whole line ended.
    len: u64,
    lines_end: u64,
    tail: Vec<u8>,
}

/// What has become of a map since it was read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Grown,
    /// It is new, or was written anew.
    Replaced,
}

impl JitMap {
    pub fn was_found(&self) -> bool {
        self.file.is_some()
    }

    /// `find` is asked while there is no file, or only one that was deleted.
    pub fn look(&mut self, find: impl FnOnce() -> Option<File>) -> Option<Change> {
        let is_in_place = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
        if !self.file.as_ref().is_some_and(is_in_place)
            && let Some(file) = find()
        {
            *self = Self { file: Some(file), ..Self::default() };
        }
        let file = self.file.as_ref()?;
        let len = file.metadata().map_or(0, |file| file.len()).min(MAX_FILE_BYTES);
        let is_continued = self.len > 0 && tail_before(file, self.len) == self.tail;
        // One that is empty is being written anew, or was cleared away.
        if len == 0 || is_continued && len == self.len {
            return None;
        }
        (self.len, self.tail) = (len, tail_before(file, len));
        self.lines_end = if is_continued { self.lines_end } else { 0 };
        Some(if is_continued { Change::Grown } else { Change::Replaced })
    }

    /// Has the next reading start at the first line.
    pub fn rewind(&mut self) {
        self.lines_end = 0;
    }

    /// Visits the entries that the last look found. Without `whole_only`, those include a last line
    /// that lacks its end, which is visited again once it has grown.
    pub fn read(&mut self, whole_only: bool, mut visit: impl FnMut(Range<u64>, &[u8])) {
        let Some(mut file) = self.file.as_ref() else { return };
        if file.seek(SeekFrom::Start(self.lines_end)).is_err() {
            return;
        }
        // Each waits for the next, since only the end tells whether it is whole.
        let (mut entry, mut name) = (None, Vec::new());
        let text = file.take(self.len.saturating_sub(self.lines_end));
        self.lines_end += for_each_line(text, |line| {
            if let Some(range) = entry.take() {
                visit(range, &name);
            }
            let (start, rest) = take_hex(line)?;
            let (len, rest) = take_hex(rest)?;
            rest.clone_into(&mut name);
            entry = Some(start..start.saturating_add(len));
            Some(())
        });
        if let Some(range) = entry.filter(|_| !whole_only) {
            visit(range, &name);
        }
    }
}

fn tail_before(file: &File, end: u64) -> Vec<u8> {
    let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
    let start = end - tail.len() as u64;
    file.read_exact_at(&mut tail, start).map_or(Vec::new(), |()| tail)
}
