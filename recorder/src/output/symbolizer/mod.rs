//! Writes the names of what was sampled into the recording, ahead of the samples that need them.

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
use binary::{Binary, Role};
pub use prefilter::Prefilter;
use seen::{Salts, Seen};

use crate::format::note::Note;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::format::{Pid, Tid};
use crate::machine::{Machine, ThreadView};
use crate::symbols::{DsoId, Symbols};

/// How much is said of each binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Its names, and anything more that the input says of it.
    Names,
    /// Also its lines, inlined functions and code.
    Archive,
}

pub struct Symbolizer {
    depth: Depth,
    seen: Seen,
    /// Of the latest sample, until another kind of record comes.
    thread: Option<(Pid, Tid)>,
    salts: Salts,
    /// Kept for its buffer.
    new: Vec<(Mode, u64, Role)>,
    binaries: HashMap<DsoId, Binary>,
    /// Those from before the last new start that still wait for some names.
    earlier: HashMap<DsoId, Binary>,
    archiver: Archiver,
    /// Those that may have items to write.
    touched: BTreeSet<DsoId>,
    has_announced_lateness: bool,
}

impl Symbolizer {
    pub fn new(depth: Depth) -> Self {
        Self {
            depth,
            seen: Seen::default(),
            thread: None,
            salts: Salts::default(),
            new: Vec::new(),
            binaries: HashMap::default(),
            earlier: HashMap::default(),
            archiver: Archiver::default(),
            touched: BTreeSet::new(),
            has_announced_lateness: false,
        }
    }

    /// For an output that no longer has what was written so far.
    pub fn start_anew(&mut self) {
        let mut earlier = std::mem::take(&mut self.binaries);
        earlier.retain(|_, binary| binary.may_have_late_names());
        *self = Self { earlier, ..Self::new(self.depth) };
    }

    /// Any record but a sample may change a thread's mappings.
    pub fn record(&mut self) {
        self.thread = None;
    }

    #[inline]
    pub fn sample(&mut self, machine: &mut Machine, sample: &Sample) {
        if self.thread.replace((sample.pid, sample.tid)) != Some((sample.pid, sample.tid)) {
            let view = machine.view(sample.pid, sample.tid);
            self.salts = Salts::new(view.version(Mode::Kernel), view.version(Mode::User));
        }
        // Only an archive says more of a sampled address than of a frame.
        let may_archive = !machine.is_live();
        self.seen.add(&self.salts, sample, may_archive, |mode, address, role| {
            self.new.push((mode, address, role));
        });
        if !self.new.is_empty() {
            self.name_new(&machine.view(sample.pid, sample.tid));
        }
    }

    #[cold]
    fn name_new(&mut self, thread: &ThreadView) {
        let symbols = &thread.machine.symbols;
        for (mode, address, role) in self.new.drain(..) {
            let Some(mapping) = thread.mapping(mode, address) else { continue };
            let place = mapping.place(address);
            let binary = match self.binaries.entry(place.dso) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(free) => match Binary::new(symbols, place.dso, self.depth) {
                    Some(binary) => free.insert(binary),
                    None => continue,
                },
            };
            if binary.is_new(place.offset, role) {
                if mode == Mode::User {
                    thread.offer_way_to(mapping);
                }
                let may_wait = thread.machine.is_live() && mapping.is_executable();
                binary.name(symbols, (address, place.offset), role, may_wait, &mut self.archiver);
                self.touched.insert(place.dso);
            }
        }
    }

    /// See [`crate::pipeline::Consumer::names_changed`].
    pub fn names_changed(&mut self, dso: DsoId) {
        for binary in
            [self.binaries.get_mut(&dso), self.earlier.get_mut(&dso)].into_iter().flatten()
        {
            binary.has_changed = true;
        }
    }

    /// Names what could not be named at first, and lets go of what is not needed. It is called a few
    /// times a second while recording, and with `is_last` before a file is finished.
    pub fn tend(&mut self, symbols: &Symbols, is_last: bool) {
        for (&dso, binary) in self.earlier.iter_mut().chain(&mut self.binaries) {
            if symbols.has(dso) && binary.catch_up(symbols, is_last, &mut self.archiver) {
                self.touched.insert(dso);
            }
        }
        for binaries in [&mut self.earlier, &mut self.binaries] {
            binaries.retain(|dso, _| symbols.has(*dso) || self.touched.contains(dso));
        }
    }

    /// Writes the notes that are due.
    pub fn put(&mut self, out: &mut BytesMut) {
        for dso in std::mem::take(&mut self.touched) {
            for binary in
                [self.earlier.get_mut(&dso), self.binaries.get_mut(&dso)].into_iter().flatten()
            {
                if binary.may_have_late_names()
                    && !std::mem::replace(&mut self.has_announced_lateness, true)
                {
                    Note::NamesMayBeLate.put(out);
                }
                binary.put(out);
            }
        }
    }

    /// What an archive had to leave out.
    pub fn warnings(&self) -> Vec<String> {
        if self.depth == Depth::Archive { self.archiver.warnings() } else { Vec::new() }
    }
}
