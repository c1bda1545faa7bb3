//! Embeds the symbols of sampled addresses in the recording, so that it can be read without the
//! binaries. Embedded symbols are called "names".
//!
//! Only addresses that are new are looked up, and their notes are written ahead of the samples that
//! need them. Names that are found later, in a JIT map or in a binary that could not be read at
//! first, are marked as late. [`Note::NamesMayBeLate`] announces them, and only a file with that
//! note has to be read twice.

mod archive;
mod binary;
mod prefilter;
mod seen;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use bytes::BytesMut;
use foldhash::HashMap;

use archive::Archiver;
use binary::{AddressRole, BinarySymbolizer};
pub use prefilter::Prefilter;
use seen::{Salts, SeenAddresses};

use crate::format::note::Note;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::format::{Pid, Tid};
use crate::machine::{Machine, ThreadView};
use crate::symbols::{DsoId, Symbols};

/// How much of each binary is embedded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmbedLevel {
    /// Symbols, and anything more that the input recording already embeds.
    Names,
    /// Also source lines, inlined functions and code.
    Archive,
}

/// Which of the samples at an address a symbolizer gets.
#[derive(Clone, Copy)]
enum Input {
    All,
    /// Any one that a [`Prefilter`] passes. Rings are drained in turn, so it need not be the earliest.
    Prefiltered,
}

pub struct Symbolizer {
    depth: EmbedLevel,
    input: Input,
    seen: SeenAddresses,
    /// The thread that `salts` was computed for: that of the latest sample, unless another kind of
    /// record has come since.
    thread: Option<(Pid, Tid)>,
    salts: Salts,
    /// The current sample's new addresses. A field so that its allocation is reused.
    new_addresses: Vec<(Mode, u64, AddressRole)>,
    binaries: HashMap<DsoId, BinarySymbolizer>,
    /// The binaries from before the last [`Self::reset`] that may still get late names.
    earlier: HashMap<DsoId, BinarySymbolizer>,
    archiver: Archiver,
    /// The binaries that may have items to write.
    touched: BTreeSet<DsoId>,
    /// Whether [`Note::NamesMayBeLate`] has been written.
    has_announced_late_names: bool,
}

impl Symbolizer {
    pub fn new(depth: EmbedLevel) -> Self {
        Self {
            depth,
            input: Input::All,
            seen: SeenAddresses::default(),
            thread: None,
            salts: Salts::default(),
            new_addresses: Vec::new(),
            binaries: HashMap::default(),
            earlier: HashMap::default(),
            archiver: Archiver::default(),
            touched: BTreeSet::new(),
            has_announced_late_names: false,
        }
    }

    pub fn behind_prefilter() -> Self {
        Self { input: Input::Prefiltered, ..Self::new(EmbedLevel::Names) }
    }

    /// Forgets which names were written, for an output that needs them again.
    pub fn reset(&mut self) {
        let mut earlier = std::mem::take(&mut self.binaries);
        earlier.retain(|_, binary| binary.may_have_late_names());
        *self = Self { earlier, input: self.input, ..Self::new(self.depth) };
    }

    /// Must be called when a thread's mappings may have changed, as at any record but a sample.
    pub fn forget_cached_thread(&mut self) {
        self.thread = None;
    }

    #[inline]
    pub fn sample(&mut self, machine: &mut Machine, sample: &Sample) {
        if self.thread != Some((sample.pid, sample.tid)) {
            self.thread = Some((sample.pid, sample.tid));
            let view = machine.view(sample.pid, sample.tid);
            self.salts = Salts::new(view.version(Mode::Kernel), view.version(Mode::User));
        }
        // Only an archive embeds more for a sampled address than for a frame, namely its code.
        let may_archive = !machine.is_live();
        self.seen.add(&self.salts, sample, may_archive, |mode, address, role| {
            self.new_addresses.push((mode, address, role));
        });
        if !self.new_addresses.is_empty() {
            self.symbolize_new_addresses(&machine.view(sample.pid, sample.tid));
        }
    }

    #[cold]
    fn symbolize_new_addresses(&mut self, thread: &ThreadView) {
        let symbols = &thread.machine.symbols;
        for (mode, address, role) in self.new_addresses.drain(..) {
            let Some(mapping) = thread.mapping(mode, address) else { continue };
            let place = mapping.place(address);
            let binary = match self.binaries.entry(place.dso) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(free) => {
                    match BinarySymbolizer::new(symbols, place.dso, self.depth, self.input) {
                        Some(binary) => free.insert(binary),
                        None => continue,
                    }
                }
            };
            if binary.is_new(place.offset, role) {
                if mode == Mode::User {
                    thread.note_binary_reachable(mapping);
                }
                let may_wait = thread.machine.is_live() && mapping.is_executable();
                binary.symbolize(
                    symbols,
                    (address, place.offset),
                    role,
                    may_wait,
                    &mut self.archiver,
                );
                self.touched.insert(place.dso);
            }
        }
    }

    /// See [`crate::pipeline::Consumer::names_changed`].
    pub fn names_changed(&mut self, dso: DsoId) {
        for binary in
            [self.binaries.get_mut(&dso), self.earlier.get_mut(&dso)].into_iter().flatten()
        {
            binary.has_new_jit_names = true;
        }
    }

    /// Retries the addresses that could not be symbolized, and drops the binaries that the machine
    /// has evicted. Called a few times a second while recording, and with `is_last` before a file
    /// is finished.
    pub fn upkeep(&mut self, symbols: &Symbols, is_last: bool) {
        for (&dso, binary) in self.earlier.iter_mut().chain(&mut self.binaries) {
            if symbols.has(dso) && binary.upkeep(symbols, is_last, &mut self.archiver) {
                self.touched.insert(dso);
            }
        }
        for binaries in [&mut self.earlier, &mut self.binaries] {
            binaries.retain(|dso, _| symbols.has(*dso) || self.touched.contains(dso));
        }
    }

    /// Writes the notes for all names found since the last call.
    pub fn put(&mut self, out: &mut BytesMut) {
        for dso in std::mem::take(&mut self.touched) {
            for binary in
                [self.earlier.get_mut(&dso), self.binaries.get_mut(&dso)].into_iter().flatten()
            {
                if binary.may_have_late_names() && !self.has_announced_late_names {
                    self.has_announced_late_names = true;
                    Note::NamesMayBeLate.put(out);
                }
                binary.put(out);
            }
        }
    }

    /// Warnings about what an archive had to leave out.
    pub fn warnings(&self) -> Vec<String> {
        if self.depth == EmbedLevel::Archive { self.archiver.warnings() } else { Vec::new() }
    }
}
