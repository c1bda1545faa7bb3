//! Reads perf maps, in which JIT compilers list their functions as lines of `START SIZE NAME`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use crate::symbols::text_tables::{MAX_FILE_BYTES, for_each_line, take_hex};

/// This many bytes at the end of the text read so far are compared, to tell a map that was appended
/// to from a rewritten one.
const TAIL_BYTES: u64 = 256;

/// A map that may still grow. It stays open, so it can be read after it is deleted or its container
/// is gone.
#[derive(Default)]
pub struct JitMap {
    file: Option<File>,
    /// The file's length at the last [`Self::poll`].
    len: u64,
    /// The end of the last complete line that was read.
    lines_end: u64,
    /// Up to [`TAIL_BYTES`] bytes before `len`.
    tail: Vec<u8>,
}

/// How a map has changed since it was last read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Grown,
    /// The map is new, or was rewritten.
    Replaced,
}

impl JitMap {
    pub fn was_found(&self) -> bool {
        self.file.is_some()
    }

    /// Checks whether the map has changed. Calls `find` if no file is open, or if the open file was
    /// deleted.
    pub fn poll(&mut self, find: impl FnOnce() -> Option<File>) -> Option<Change> {
        let is_in_place = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
        if !self.file.as_ref().is_some_and(is_in_place)
            && let Some(file) = find()
        {
            *self = Self { file: Some(file), ..Self::default() };
        }
        let file = self.file.as_ref()?;
        let len = file.metadata().map_or(0, |file| file.len()).min(MAX_FILE_BYTES);
        let is_continued = self.len > 0 && tail_before(file, self.len) == self.tail;
        // An empty map is ignored: it is being rewritten, or was truncated as a cleanup.
        if len == 0 || is_continued && len == self.len {
            return None;
        }
        self.len = len;
        self.tail = tail_before(file, len);
        if is_continued {
            Some(Change::Grown)
        } else {
            self.lines_end = 0;
            Some(Change::Replaced)
        }
    }

    /// Makes the next read start at the first line.
    pub fn rewind(&mut self) {
        self.lines_end = 0;
    }

    /// Visits the new entries that the last [`Self::poll`] found. Unless `complete_lines_only` is
    /// set, they include a last line without a newline, which is visited again once it has grown.
    pub fn read(&mut self, complete_lines_only: bool, mut visit: impl FnMut(Range<u64>, &[u8])) {
        let Some(mut file) = self.file.as_ref() else { return };
        if file.seek(SeekFrom::Start(self.lines_end)).is_err() {
            return;
        }
        // An entry is visited only when the next line arrives, since the last line may be
        // incomplete.
        let mut entry = None;
        let mut name = Vec::new();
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
        if !complete_lines_only && let Some(range) = entry {
            visit(range, &name);
        }
    }
}

fn tail_before(file: &File, end: u64) -> Vec<u8> {
    let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
    let start = end - tail.len() as u64;
    file.read_exact_at(&mut tail, start).map_or(Vec::new(), |()| tail)
}
