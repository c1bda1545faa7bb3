//! Writes the table in which the program looks up a process's interpreter. See
//! `recorder_common::interpreter`.

use std::sync::atomic::{AtomicU64, Ordering};

use recorder_common::interpreter::{Interpreter, SETS, WAYS, first_index};
use zerocopy::transmute;

use crate::perf::shared::SharedMemory;

/// The words of one entry. The key is the first.
const WORDS: usize = size_of::<Interpreter>() / 8;

pub struct InterpreterTable(pub(super) SharedMemory);

impl InterpreterTable {
    pub const ENTRIES: u32 = SETS * WAYS;

    fn word(&self, index: u32, word: usize) -> &AtomicU64 {
        self.0.word(8 * (index as usize * WORDS + word))
    }

    fn at(&self, index: u32) -> Interpreter {
        let words: [u64; WORDS] =
            std::array::from_fn(|word| self.word(index, word).load(Ordering::Acquire));
        transmute!(words)
    }

    /// Returns the index and the contents of the entry with this key.
    pub fn find(&self, key: u64) -> Option<(u32, Interpreter)> {
        let indexes = (first_index(key)..).take(WAYS as usize);
        indexes.map(|index| (index, self.at(index))).find(|(_, it)| it.key == key && key != 0)
    }

    /// Writes an entry. Its key is 0 meanwhile, so the program never uses a half-written entry.
    pub fn put(&self, index: u32, interpreter: Interpreter) {
        if self.at(index) == interpreter {
            return;
        }
        let words: [u64; WORDS] = transmute!(interpreter);
        self.word(index, 0).store(0, Ordering::Release);
        for (word_index, word) in words.into_iter().enumerate().rev() {
            self.word(index, word_index).store(word, Ordering::Release);
        }
    }
}
