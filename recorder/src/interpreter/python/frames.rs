//! Reads the Python frames of a blocked thread from userspace, with the same reader as the eBPF
//! program.

use std::sync::Arc;

use foldhash::HashMap;
use recorder_common::interpreter::python::{MAX_THREADS, Reader, Search};
use recorder_common::interpreter::{CodeWithTexts, Interpreter, MAX_ENTRIES, Memory, Step, ending};
use zerocopy::{FromZeros, IntoBytes};

use crate::format::interpreted::{Code, InterpretedStack};

pub fn read(
    memory: &impl Memory,
    interpreter: Interpreter,
    thread_pointer: u64,
) -> InterpretedStack {
    let mut reader = Reader::new_zeroed();
    reader.interpreter = interpreter;
    reader.thread_pointer = thread_pointer;
    reader.begin(memory);
    let mut entries = Vec::new();
    let mut codes = HashMap::default();
    let mut searches = (0..MAX_THREADS).map(|_| reader.search(memory));
    let end_reason = match searches.find(|&outcome| outcome != Search::GoOn) {
        None => ending::TOO_DEEP,
        Some(Search::Found) => loop {
            match reader.step(memory) {
                Step::Ended => break ending::WHOLE,
                Step::Broken => break ending::BROKEN,
                Step::Moved if entries.len() == MAX_ENTRIES => break ending::TOO_DEEP,
                Step::Moved => entries.push(reader.entry),
            }
            if reader.entry.fingerprint != 0 {
                codes.entry(reader.entry.fingerprint).or_insert_with(|| describe(&reader, memory));
            }
        },
        Some(_) => ending::WHOLE,
    };
    InterpretedStack::new(entries.into_iter(), end_reason, |fingerprint| {
        codes[&fingerprint].clone()
    })
}

fn describe(reader: &Reader, memory: &impl Memory) -> Option<Arc<dyn Code>> {
    let mut code = CodeWithTexts::new_zeroed();
    reader.describe(memory, &mut code);
    super::code::decode(code.as_bytes())
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;
    use crate::format::interpreted::Link;
    use crate::interpreter::python::builds::PYTHON_3_12;

    const THREAD_POINTER: u64 = 0x7000;

    /// A process's memory, starting at address 0.
    struct Words(Vec<u64>);

    impl Memory for Words {
        fn read(&self, address: u64, into: &mut [u8]) -> bool {
            if address == 0 {
                return false;
            }
            let rest = self.0.as_bytes().get(address as usize..);
            rest.and_then(|it| it.get(..into.len())).map(|it| into.copy_from_slice(it)).is_some()
        }
    }

    /// The memory of a process with one thread, in a function that was called from C. `name` is the
    /// function's one-letter name.
    fn process(name: u8) -> Words {
        let (runtime, state, thread, activation, frame, shim) = (8, 100, 200, 400, 500, 600);
        let (code, kind, text) = (700, 900, 1000);
        let members = [
            (runtime + 40, 2 * state),
            (2 * state + 72, 2 * thread),
            (2 * thread + 136, THREAD_POINTER),
            (2 * thread + 56, 2 * activation),
            (2 * activation, 2 * frame),
            (2 * frame, 2 * code),
            (2 * frame + 8, 2 * shim),
            (2 * shim + 64, 3 << 48),
            (2 * code + 8, 2 * kind),
            (2 * kind + 32, 192),
            (2 * code + 128, 2 * text),
            (2 * text + 16, 1),
            (2 * text + 32, 0b110_0100),
            (2 * text + 40, name.into()),
        ];
        let mut words = vec![0; 300];
        for (address, value) in members {
            words[address as usize / 8] = value;
        }
        Words(words)
    }

    fn stack_of(memory: &Words) -> InterpretedStack {
        read(
            memory,
            Interpreter { key: 1, runtime: 1, state: 8, layout: zerocopy::transmute!(PYTHON_3_12) },
            THREAD_POINTER,
        )
    }

    #[test]
    fn a_function_in_the_place_of_another_has_another_fingerprint() {
        let [f, g] = [b'f', b'g'].map(|name| match &stack_of(&process(name)).links[..] {
            [Link::Frame(code, _), Link::End(1200)] => Arc::clone(code),
            other => panic!("{other:?}"),
        });
        assert_eq!([f.name(), g.name()], [Some("f"), Some("g")]);
        assert_ne!(f.fingerprint(), g.fingerprint());
    }

    #[test]
    fn any_memory_gives_a_bounded_stack() {
        let (mut random, mut cuts) = (fastrand::Rng::with_seed(16), Vec::new());
        for _ in 0..3000 {
            let mut memory = process(b'f');
            let pointers = Vec::from_iter(memory.0.iter().copied().filter(|&word| word != 0));
            for _ in 0..random.usize(1..40) {
                let wild = u64::read_from_bytes(&[random.u8(..); 8]).unwrap();
                let value = if random.bool() { wild } else { *random.choice(&pointers).unwrap() };
                memory.0[random.usize(..300)] = value;
            }
            let InterpretedStack { links, cut } = stack_of(&memory);
            assert!(links.len() <= MAX_ENTRIES);
            if !cuts.contains(&cut) {
                cuts.push(cut);
            }
        }
        assert_eq!(cuts.len(), 3, "{cuts:?}");
    }
}
