//! The maps in which JIT compilers name their code. Lines are `START SIZE NAME`, and where two
//! overlap, the later one wins.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::pieces::Pieces;
use super::table::Text;
use super::text_tables::{MAX_FILE_BYTES, for_each_line, take_hex};

/// So much of what was read last shows whether a map was only added to.
const TAIL_BYTES: u64 = 256;

/// A function, of which later ones may have covered parts.
#[derive(Clone)]
pub struct Compiled {
    pub range: Range<u64>,
    /// In the table's text.
    pub name: u32,
}

#[derive(Default)]
pub struct JitTable {
    pub pieces: Pieces<Compiled>,
    pub text: Text,
}

impl JitTable {
    /// Has `piece` belong to the function.
    pub fn add(&mut self, piece: Range<u64>, function: Range<u64>, name: &[u8]) {
        self.pieces.cover(piece, Compiled { range: function, name: self.text.add(name) });
    }

    /// Returns where the last whole line ends.
    pub fn add_lines(&mut self, text: impl Read) -> u64 {
        for_each_line(text, |line| {
            let (start, rest) = take_hex(line)?;
            let (len, name) = take_hex(rest)?;
            let range = start..start.saturating_add(len);
            self.add(range.clone(), range, name);
            Some(())
        })
    }
}

/// A map that may still grow. It stays open, so it outlives its name and its container.
#[derive(Default)]
pub struct JitMap {
    pub table: JitTable,
    file: Option<File>,
    /// Its length when it was read, and where its last whole line ended.
    len: u64,
    lines_end: u64,
    tail: Vec<u8>,
}

impl JitMap {
    pub fn was_found(&self) -> bool {
        self.file.is_some()
    }

    /// Reads what is new, and returns whether there was any. `find` is asked while there is no
    /// file, or only one that was deleted.
    pub fn catch_up(&mut self, find: impl FnOnce() -> Option<File>) -> bool {
        let is_in_place = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
        if !self.file.as_ref().is_some_and(is_in_place)
            && let Some(file) = find()
        {
            *self = Self { file: Some(file), ..Self::default() };
        }
        let Some(mut file) = self.file.as_ref() else { return false };
        let len = file.metadata().map_or(0, |file| file.len()).min(MAX_FILE_BYTES);
        let is_continued = tail_before(file, self.len) == self.tail;
        // One that is empty is being written anew, or was cleared away.
        if len == 0 || is_continued && len == self.len {
            return false;
        }
        if !is_continued {
            (self.table, self.lines_end) = (JitTable::default(), 0);
        }
        if file.seek(SeekFrom::Start(self.lines_end)).is_ok() {
            self.lines_end += self.table.add_lines(file.take(len.saturating_sub(self.lines_end)));
        }
        (self.len, self.tail) = (len, tail_before(file, len));
        true
    }
}

fn tail_before(file: &File, end: u64) -> Vec<u8> {
    let mut tail = vec![0; end.min(TAIL_BYTES) as usize];
    let start = end - tail.len() as u64;
    file.read_exact_at(&mut tail, start).map_or(Vec::new(), |()| tail)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn name_at(table: &JitTable, address: u64) -> Option<&str> {
        str::from_utf8(table.text.get(table.pieces.at(address)?.1.name)).ok()
    }

    #[test]
    fn a_later_line_wins_where_it_overlaps_and_only_there() {
        let mut table = JitTable::default();
        let lines = "13c 8 old\njunk\n0X100  0x100 Lazy: f a.js:1\n180 10 inner\n1a0 0 empty\n";
        table.add_lines(lines.as_bytes());
        let names = [0xff, 0x140, 0x185, 0x1a0].map(|address| name_at(&table, address));
        assert_eq!(names, [None, Some("Lazy: f a.js:1"), Some("inner"), Some("Lazy: f a.js:1")]);
        assert_eq!(table.pieces.at(0x1a0).unwrap().1.range, 0x100..0x200);
    }

    #[test]
    fn a_map_is_followed_as_it_is_made_added_to_rewritten_and_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut map) = (folder.path().join("map"), JitMap::default());
        let mut follow = |text: Option<&str>| {
            let _ = text.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text));
            let has_changed = map.catch_up(|| File::open(&path).ok());
            let names = [0x10, 0x20].map(|address| name_at(&map.table, address).unwrap_or("-"));
            (has_changed, names.join(" "))
        };
        assert_eq!(follow(None), (false, "- -".into()));
        assert_eq!(follow(Some("10 8 f\n20 8 lo")), (true, "f lo".into()));
        assert_eq!(follow(Some("10 8 f\n20 8 long\n")), (true, "f long".into()));
        assert_eq!(follow(Some("10 8 f\n20 8 long\n")), (false, "f long".into()));
        assert_eq!(follow(Some("20 8 a longer one than before\n")).1, "- a longer one than before");
        assert_eq!(follow(None), (false, "- a longer one than before".into()));
        assert_eq!(follow(Some("10 8 again\n")), (true, "again -".into()));
    }
}
