//! Reads a binary's USDT markers: no-op instructions that its `.note.stapsdt` section names.

use object::read::elf::NoteIterator;
use object::{LittleEndian, Object, ObjectSection, elf};
use recorder_common::kernel::Architecture;
use recorder_common::probes::Trap;

use crate::symbols::image::Image;
use crate::text::printable;

/// `NT_STAPSDT`.
const NOTE_TYPE: u32 = 3;
const MAX_MARKERS: usize = 1 << 16;
/// Longer names are truncated.
const MAX_NAME_BYTES: usize = 256;
/// A marker with a longer list is taken to have no arguments.
const MAX_ARGUMENT_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Marker {
    pub provider: String,
    pub name: String,
    pub offset: u64,
    /// See [`super::Site::semaphore`].
    pub semaphore: u64,
    pub trap: Trap,
    /// Where its arguments are, each as `SIZE@OPERAND`.
    pub arguments: String,
}

impl Marker {
    /// The event name that perf uses for this marker.
    pub fn event_name(&self) -> String {
        format!("sdt_{}:{}", self.provider, self.name)
    }
}

/// `None` unless `code` starts with a no-op.
fn trap_of_no_op(architecture: Architecture, code: &[u8]) -> Option<Trap> {
    match (architecture, code) {
        (Architecture::X86_64, [0x90, ..]) => Some(Trap::Emulated),
        (Architecture::X86_64, [0x0f, 0x1f, ..]) => Some(Trap::NoOp),
        (Architecture::Aarch64, [0x1f, 0x20, 0x03, 0xd5, ..]) => Some(Trap::NoOp),
        _ => None,
    }
}

pub fn read(binary: &Image, architecture: Architecture) -> Vec<Marker> {
    let Some(file) = binary.elf() else { return Vec::new() };
    let bytes = file.section_by_name(".note.stapsdt").and_then(|notes| notes.data().ok());
    let notes =
        NoteIterator::<elf::FileHeader64<LittleEndian>>::new(LittleEndian, 4, bytes.unwrap_or(&[]));
    // Prelinking moves the sections, and leaves the notes as they were.
    let present_base = file.section_by_name(".stapsdt.base").map(|section| section.address());
    let marker = |description: &[u8]| {
        let (words, texts) = description.split_first_chunk::<24>()?;
        let [address, base, semaphore] =
            [0, 1, 2].map(|it| u64::from_le_bytes(words.as_chunks().0[it]));
        let shift = present_base.map_or(0, |present| present.wrapping_sub(base));
        let place = |address: u64| binary.offset_of(address.wrapping_add(shift));
        let mut texts = texts.split(|&byte| byte == 0);
        let mut text =
            || texts.next().map(|it| printable(&it[..it.len().min(MAX_NAME_BYTES)]).into());
        let (provider, name, offset) = (text()?, text()?, place(address)?);
        let semaphore = if semaphore == 0 { 0 } else { place(semaphore)? };
        let trap = trap_of_no_op(architecture, binary.bytes().get(offset as usize..)?)?;
        let arguments =
            texts.next().filter(|it| it.len() <= MAX_ARGUMENT_BYTES).unwrap_or_default();
        Some(Marker {
            provider,
            name,
            offset,
            semaphore,
            trap,
            arguments: printable(arguments).into(),
        })
    };
    let notes = notes.into_iter().flatten().map_while(Result::ok);
    let ours =
        notes.filter(|note| note.name() == b"stapsdt" && note.n_type(LittleEndian) == NOTE_TYPE);
    ours.filter_map(|note| marker(note.desc())).take(MAX_MARKERS).collect()
}
