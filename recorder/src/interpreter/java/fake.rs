//! Walks a stack in a made-up JVM, whose structs have one member in each word.

use recorder_common::interpreter::Memory as _;

use super::Jvm;
use super::layout::{BlobLayout, Exports, Heap, Layout, MethodLayout, Parts};
use super::memory::Process;
use crate::format::interpreted::Link;
use crate::interpreter::fake::{FakeMemory, START};
use crate::symbols::unwind::{Architecture, Frame, Memory};

/// The memory starts with the instruction pointer, the frame pointer and the stack.
pub const STACK: u64 = START + 16;
pub const MAP: u64 = START + 512;
/// The code heap has 32 segments of 64 bytes. The interpreter is in the first, and the entry in the second.
pub const HEAP: u64 = START + 1024;
pub const ENTRY_RETURN: u64 = HEAP + 64;
const VARIANT: usize = 1023;

fn layout() -> Layout {
    let parts = Parts::Together {
        code_begin: 64,
        code_end: 72,
        metadata: 80,
        scopes_begin: 88,
        end_of_places: 96,
        deopt_handlers: [104, 104],
    };
    Layout {
        excess: 0,
        heaps: vec![Heap { addresses: HEAP..HEAP + 2048, map: MAP, segment_bits: 6 }],
        interpreter: HEAP..HEAP + 64,
        entry_return: ENTRY_RETURN,
        blob: BlobLayout {
            block_is_used: 0,
            block_size: 8,
            header_size: 112,
            name: 0,
            size: 8,
            frame_words: 16,
            frame_complete: 24,
            method: 32,
            compile_id: 40,
            original_pc: 48,
            places: 56,
            parts,
        },
        method: MethodLayout {
            constant: 0,
            constant_size: 48,
            words: 0,
            flags: 8,
            pool: 16,
            code_bytes: 24,
            name_index: 32,
            signature_index: 40,
            pool_size: 16,
            holder: 0,
            file_index: 8,
            class_name: 0,
            symbol_length: 0,
            symbol_text: 2,
        },
    }
}

/// Takes the first words of the memory for the variables that lead to a JVM's description of itself.
pub fn open(memory: &FakeMemory) {
    let exports = Exports { anchor: 0, distances: std::array::from_fn(|index| 8 * index as u64) };
    let _ = Jvm::open(Box::new(memory.clone()), &exports, START);
}

/// Returns the frames, and whether they reach the JVM's entry.
pub fn walk(memory: &FakeMemory) -> (Vec<Link>, bool) {
    let process = Process::new(Box::new(memory.clone()));
    // A byte that the map of segments does not use chooses among the variants of a JVM.
    let variant = memory.0.get(VARIANT).copied().unwrap_or(0);
    let mut jvm = Jvm::new(process, Layout { excess: variant & 1, ..layout() });
    let [address, frame_pointer] = [START, START + 8].map(|it| memory.word(it).unwrap_or(0));
    let (architecture, numbers) =
        if variant & 2 == 0 { ("x86_64", [8, 7, 6]) } else { ("aarch64", [32, 31, 29]) };
    let registers = numbers.into_iter().zip([address, STACK, frame_pointer]);
    let mut frame = Frame::new(Architecture::named(architecture).unwrap(), registers).unwrap();
    let stack = Memory::of_dump(STACK, memory.0.get(16..512).unwrap_or_default(), false);
    let mut links = Vec::new();
    while let Some(Ok(caller)) = jvm.step(&frame, &stack, &|_| false, &mut links) {
        assert!(caller.stack_pointer > frame.stack_pointer() || frame.is_interrupted());
        if caller.address == ENTRY_RETURN {
            return (links, true);
        }
        frame.return_to(caller);
    }
    (links, false)
}
