//! What all interpreters share in userspace: running a reader for a blocked thread, and taking apart a
//! code object that it has copied.

use std::sync::Arc;

use foldhash::HashMap;
use recorder_common::interpreter::{
    CodeHeader, CodeWithTexts, FrameReader, Interpreter, MAX_ENTRIES, MAX_SEARCH_STEPS, Memory,
    Reading, Search, Step, TextSize, Thread, ending,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Runtime;
use crate::format::interpreted::{Code, InterpretedStack};

pub fn read<R: FrameReader>(
    runtime: &dyn Runtime,
    memory: &dyn Memory,
    interpreter: &Interpreter,
    thread: Thread,
) -> InterpretedStack {
    let (memory, mut reader, mut reading) = (&memory, R::new_zeroed(), Reading::new_zeroed());
    let (mut entries, mut codes) = (Vec::new(), HashMap::<_, Option<Arc<dyn Code>>>::default());
    reader.begin(memory, interpreter, thread);
    let found = (0..MAX_SEARCH_STEPS).map(|_| reader.search(memory)).find(|&it| it != Search::GoOn);
    let step = |_| {
        match reader.step(memory, &mut reading) {
            Step::Ended => return Some(ending::WHOLE),
            Step::Broken => return Some(ending::BROKEN),
            Step::Skipped => return None,
            Step::Moved if entries.len() == MAX_ENTRIES => return Some(ending::TOO_DEEP),
            Step::Moved => entries.push(reading.entry),
        }
        if reading.entry.fingerprint != 0 {
            codes.entry(reading.entry.fingerprint).or_insert_with(|| {
                let mut copy = CodeWithTexts::new_zeroed();
                reader.locate_code(memory, &mut reading.code);
                reading.code.copy(memory, &mut copy);
                runtime.decode_code(copy.as_bytes())
            });
        }
        None
    };
    let end_reason = match found {
        Some(Search::Found) => (0..MAX_SEARCH_STEPS).find_map(step),
        Some(_) => Some(ending::WHOLE),
        None => None,
    };
    let end_reason = end_reason.unwrap_or(ending::TOO_DEEP);
    InterpretedStack::new(entries.into_iter(), end_reason, |fingerprint| {
        codes[&fingerprint].clone()
    })
}

/// The parts of a copied code object.
pub struct CodeParts<'a> {
    pub header: CodeHeader,
    pub name: &'a [u8],
    pub file: &'a [u8],
    pub tables: [&'a [u8]; 2],
}

impl<'a> CodeParts<'a> {
    pub fn of(bytes: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = CodeHeader::read_from_prefix(bytes).ok()?;
        let mut take = |bytes: u32| rest.split_off(..bytes as usize);
        let (name, file) = (take(header.name.bytes.into())?, take(header.file.bytes.into())?);
        Some(Self {
            header,
            name,
            file,
            tables: [take(header.table_bytes[0])?, take(header.table_bytes[1])?],
        })
    }
}

/// `None` if the text could not be read.
pub fn utf8(text: &[u8], size: TextSize) -> Option<String> {
    (size.width != 0).then(|| String::from_utf8_lossy(text).into())
}
