//! The table in which the program looks up a process's interpreter. See `recorder_common::interpreter`.

use std::sync::atomic::{AtomicU64, Ordering};

use recorder_common::interpreter::{Interpreter, SETS, WAYS, first_place};
use zerocopy::transmute;

use crate::perf::shared::SharedMemory;

/// The key comes first.
const WORDS: usize = size_of::<Interpreter>() / 8;

pub struct InterpreterTable(pub(super) SharedMemory);

impl InterpreterTable {
    pub const PLACES: u32 = SETS * WAYS;

    fn word(&self, place: u32, word: usize) -> &AtomicU64 {
        self.0.word(8 * (place as usize * WORDS + word))
    }

    fn at(&self, place: u32) -> Interpreter {
        let words: [u64; WORDS] =
            std::array::from_fn(|word| self.word(place, word).load(Ordering::Acquire));
        transmute!(words)
    }

    /// With its place.
    pub fn find(&self, key: u64) -> Option<(u32, Interpreter)> {
        let places = (first_place(key)..).take(WAYS as usize);
        places.map(|place| (place, self.at(place))).find(|(_, it)| it.key == key && key != 0)
    }

    pub fn put(&self, place: u32, interpreter: Interpreter) {
        if self.at(place) == interpreter {
            return;
        }
        let words: [u64; WORDS] = transmute!(interpreter);
        self.word(place, 0).store(0, Ordering::Release);
        for (index, word) in words.into_iter().enumerate().rev() {
            self.word(place, index).store(word, Ordering::Release);
        }
    }
}
