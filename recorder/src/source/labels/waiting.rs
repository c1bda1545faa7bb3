//! Reads the labels of a thread that is still waiting. The iterator over tasks has read what is in the
//! kernel, and has left what is in the thread's memory to be read from `/proc/TID/mem`.

use recorder_common::interpreter::Memory;
use recorder_common::kernel::Architecture;
use recorder_common::labels::path::{Failure, Path, Recipe, Thread, form};
use recorder_common::labels::{EntryHeader, flag, kind};

use crate::bpf::labels::LabelMaps;
use crate::format::labels::{Entry, Value};
use crate::label::text::{bytes_to_read, text_in};
use crate::source::stopped_thread::StoppedThread;

impl Memory for StoppedThread<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let bytes = StoppedThread::read(self, address, into.len() as u64);
        (bytes.len() == into.len()).then(|| into.copy_from_slice(&bytes)).is_some()
    }
}

impl Thread for StoppedThread<'_> {
    fn architecture(&self) -> Architecture {
        Architecture::NATIVE
    }

    fn register(&self, index: u8) -> Option<u64> {
        self.state.registers.get(usize::from(index)).copied()
    }

    fn thread_pointer(&self) -> u64 {
        self.state.thread_pointer
    }

    fn record(&self) -> u64 {
        0
    }

    fn kernel_word(&self, _: u64) -> Option<u64> {
        None
    }
}

fn put_text(
    thread: &StoppedThread,
    header: EntryHeader,
    [address, limit]: [u64; 2],
    list: &mut Vec<u8>,
) {
    let wanted = bytes_to_read(limit);
    let bytes = thread.read(address, wanted as u64);
    let is_whole = bytes.len() == wanted || header.flags & flag::COUNTED == 0 && bytes.contains(&0);
    let text = is_whole.then(|| text_in(&bytes, header));
    text.as_deref().map_or(Value::Unknown, Value::Text).put(header.label, 0, list);
}

fn put_variable(
    thread: &StoppedThread,
    label: u8,
    (base, recipe): (u64, &Recipe),
    list: &mut Vec<u8>,
) -> Result<(), Failure> {
    let follow = |path: &Path, is_address| {
        let mut value = 0;
        path.begin(thread, base, &mut value)?;
        path.follow(thread, &mut value, is_address).map(|()| value)
    };
    let value = follow(&recipe.value, recipe.is_address())?;
    let header = EntryHeader { label, fold: recipe.fold, ..EntryHeader::default() };
    if let Some(kind) = recipe.number_kind() {
        Entry { header: EntryHeader { kind, ..header }, payload: &value.to_le_bytes() }.put(list);
        return Ok(());
    }
    let flags = match recipe.form {
        form::TEXT => 0,
        form::COUNTED_TEXT => flag::COUNTED,
        _ => return Err(Failure::Unreadable),
    };
    put_text(
        thread,
        EntryHeader { flags, ..header },
        [value, follow(&recipe.length, false)?],
        list,
    );
    Ok(())
}

/// Returns the iterator's list with the rest filled in.
pub fn complete(thread: &StoppedThread, maps: &LabelMaps, incomplete: &[u8]) -> Vec<u8> {
    let mut list = Vec::new();
    for entry in Entry::all(incomplete) {
        let label = entry.header.label;
        match (entry.header.kind, entry.word(0), entry.word(1)) {
            (kind::UNREAD, Some(address), Some(limit)) => {
                put_text(thread, entry.header, [address, limit], &mut list);
            }
            (kind::DEFERRED, Some(base), Some(number))
                if let Some(recipe) = maps.locations.recipe(number) =>
            {
                match put_variable(thread, label, (base, &recipe), &mut list) {
                    Err(Failure::Null) => Value::None.put(label, 0, &mut list),
                    Err(Failure::Unreadable) => Value::Unknown.put(label, 0, &mut list),
                    Ok(()) => {}
                }
            }
            _ => entry.put(&mut list),
        }
    }
    list
}
