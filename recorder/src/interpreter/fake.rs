//! A made-up process for the readers' tests and for fuzzing.

use recorder_common::interpreter::{Interpreter, MAX_ENTRIES, Memory, Thread};

use super::RUNTIMES;
use crate::format::interpreted::Link;

/// Memory from [`START`] on.
#[derive(Clone, Default)]
pub struct FakeMemory(pub Vec<u8>);

pub const START: u64 = 1 << 16;

impl Memory for FakeMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let rest = address.checked_sub(START).and_then(|at| self.0.get(at as usize..));
        into.is_empty()
            || rest.and_then(|it| it.get(..into.len())).map(|it| into.copy_from_slice(it)).is_some()
    }
}

/// Reads this memory as each runtime would.
pub fn read_as_each_runtime(memory: &FakeMemory) {
    let thread = Thread { pointer: START + 128, is_main: true };
    for runtime in RUNTIMES {
        for layout in runtime.layouts() {
            let interpreter = Interpreter { key: 1, runtime: runtime.id(), state: START, layout };
            let stack = runtime.read_frames(memory, &interpreter, thread);
            assert!(stack.links.len() <= MAX_ENTRIES);
            describe(&stack.links);
        }
    }
    super::java::fake::open(memory);
    describe(&super::java::fake::walk(memory).0);
}

#[cfg(test)]
impl FakeMemory {
    /// Adds an object with these bytes, and room for `words`. Returns its address.
    pub fn add_bytes(&mut self, bytes: &[u8], words: usize) -> u64 {
        let at = self.0.len();
        self.0.extend(bytes);
        self.0.resize(at + (8 * words).max(bytes.len() + 1).next_multiple_of(8), 0);
        START + at as u64
    }

    /// Adds an object of 32 words with these members, each at its offset.
    pub fn add(&mut self, members: &[(u64, u64)]) -> u64 {
        let object = self.add_bytes(&[], 32);
        members.iter().for_each(|&(offset, value)| self.set(object + offset, value));
        object
    }

    pub fn set(&mut self, address: u64, value: u64) {
        self.0[(address - START) as usize..][..8].copy_from_slice(&value.to_le_bytes());
    }

    /// A copy in which some words are wild numbers, or copies of other words.
    pub fn damaged(&self, random: &mut fastrand::Rng) -> Self {
        let words = Vec::from_iter(self.0.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)));
        let used = Vec::from_iter((0..words.len()).filter(|&index| words[index] != 0));
        let mut copy = self.clone();
        for _ in 0..random.usize(1..4) {
            let value = match random.u8(..3) {
                0 => u64::from_le_bytes([random.u8(..); 8]),
                1 => random.u64(..) >> random.u32(..64),
                _ => words[used[random.usize(..used.len())]],
            };
            let at = if random.bool() {
                used[random.usize(..used.len())]
            } else {
                random.usize(..words.len())
            };
            copy.set(START + 8 * at as u64, value);
        }
        copy
    }
}

/// Each frame as `name file:line`, and `|` for the end of a run.
pub fn describe(links: &[Link]) -> String {
    let text = |link: &Link| match link {
        Link::End(_) => "|".into(),
        Link::Frame(code, at) => {
            let [name, file] = [code.name(), code.file()].map(|it| it.unwrap_or("?"));
            format!("{name} {file}:{}", code.line_at(*at).unwrap_or(0))
        }
    };
    Vec::from_iter(links.iter().map(text)).join(", ")
}

/// Reads many damaged copies of a process. Each must give a bounded stack, and some a broken one.
#[cfg(test)]
pub fn assert_survives_damage(
    memory: &FakeMemory,
    read: impl Fn(&FakeMemory) -> crate::format::interpreted::InterpretedStack,
) {
    let (mut random, mut cut) = (fastrand::Rng::with_seed(16), 0);
    for _ in 0..3000 {
        let stack = read(&memory.damaged(&mut random));
        assert!(stack.links.len() <= MAX_ENTRIES);
        describe(&stack.links);
        cut += usize::from(stack.cut.is_some());
    }
    assert!((100..2900).contains(&cut), "{cut}");
}
