//! Keeps the names of JIT code up to date as compilers write their maps and dumps.

use std::cmp::Reverse;

use log::warn;

use super::dso::DsoNames;
use super::jit::{Compiler, Era, JitNames, Rejection, Reuse, Runtime, era_shift};
use super::jit_files::JitFiles;
use super::load::MAX_WARNINGS;
use super::{Description, Dso, DsoId, Origin, Place, Symbols};
use crate::format::Pid;
use crate::text::printable;

/// The cache of binaries that were searched for a runtime is cleared when it has this many entries.
const MAX_EXAMINED: usize = 4096;

/// How thoroughly to look for new entries of maps and dumps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum JitSearch {
    /// Read only the files that are already open.
    OpenFiles,
    /// Also look for files that were missing or deleted so far, which is expensive.
    AllFiles,
    /// Like `AllFiles`, and ignore the throttle, since this is the last read.
    LastChance,
}

impl Symbols {
    pub(super) fn empty_jit_names(&self) -> Box<JitNames> {
        Box::new(JitNames::new(self.jit_budgets.clone()))
    }

    pub(super) fn load_jit_names(&self, id: DsoId, pid: Pid) -> DsoNames {
        let mut names = self.empty_jit_names();
        let dso = self.dso(id);
        names.read_new(
            &dso.compiler,
            &self.jit_options,
            Some(&JitFiles { symbols: self, dso, pid }),
        );
        self.warn_of_jit_files(dso, &names);
        if self.provenance.is_live() {
            self.jit_names_read.borrow_mut().insert(id);
        }
        DsoNames::Jit(names)
    }

    /// Warns once per DSO of a file that is rejected or too large. A rejected file is reported here
    /// only while recording. A view reports it in its remark on samples without names.
    fn warn_of_jit_files(&self, dso: &Dso, names: &JitNames) {
        if dso.was_warned_of.get() {
            return;
        }
        let is_live = self.provenance.is_live();
        let problem = if is_live && let Some(rejection) = names.rejection() {
            format!("is not used, since it {}", rejection.explanation())
        } else if names.store.is_whole() {
            return;
        } else if is_live {
            String::from(
                "is too large to keep, so only its entries for sampled code are read; those may \
                 come late, and an address that was used again has its last name",
            )
        } else {
            "is too large to read; record again without -N".into()
        };
        dso.was_warned_of.set(true);
        if self.count_warning() < MAX_WARNINGS {
            let path = dso.compiler.dump.as_deref().unwrap_or(&dso.description.path);
            warn!("{} {problem}", printable(path));
        }
    }

    /// The JIT runtime in a binary, going by its file name. With `--runtimes`, a pinned binary is
    /// also searched, which recognizes Node under any name.
    pub fn runtime_in(&mut self, description: &Description) -> Option<Runtime> {
        let by_name = Runtime::of_binary(&description.path);
        if by_name.is_some() || self.jit_options.clock.is_none() {
            return by_name;
        }
        if let Some(&known) = self.runtimes.get(description) {
            return known;
        }
        let image = self.pinned.get(description)?.binary?;
        let runtime = Runtime::of_image(&image);
        image.release_pages();
        if self.runtimes.len() == MAX_EXAMINED {
            self.runtimes.clear();
        }
        self.runtimes.insert(description.clone(), runtime);
        runtime
    }

    /// Like [`Self::runtime_in`], but searches no binary: it uses the file name and earlier
    /// results.
    pub fn runtime_of_dso(&self, id: DsoId) -> Option<Runtime> {
        let description = &self.dso(id).description;
        Runtime::of_binary(&description.path).or_else(|| *self.runtimes.get(description)?)
    }

    /// Sets the compiler of a JIT DSO. A dump is read at once, since its timestamps decide which
    /// function a sample falls in. So is a map whose entries are dated by when they are first seen.
    pub fn set_compiler(&mut self, id: DsoId, compiler: &Compiler) {
        let Some(dso) = self.dsos.get_mut(&id).filter(|dso| dso.compiler != *compiler) else {
            return;
        };
        dso.compiler = compiler.clone();
        if (compiler.dump.is_some() || self.jit_options.clock.is_some())
            && !self.is_recording_only()
        {
            self.names(id);
            self.read_new_jit_names(id, JitSearch::AllFiles);
        }
    }

    /// Reads what running compilers have added. Returns the DSOs whose names have changed.
    pub fn follow_jit_maps(&mut self, search: JitSearch) -> Vec<DsoId> {
        let mut followed = self.jit_names_read.take();
        followed.retain(|&id| self.read_new_jit_names(id, search).is_some());
        self.jit_names_read.replace(followed);
        self.jit_names_changed.drain().collect()
    }

    /// Reads what is new in one DSO's files. `None` if its names are not loaded.
    fn read_new_jit_names(&mut self, id: DsoId, search: JitSearch) -> Option<()> {
        let dso = self.dsos.get_mut(&id)?;
        let Origin::Jit(pid) = dso.description.origin else { return None };
        let DsoNames::Jit(mut names) = dso.loaded.names.take()?? else { return None };
        let dso = self.dso(id);
        let finder = JitFiles { symbols: self, dso, pid };
        let finder = (search >= JitSearch::AllFiles).then_some(&finder);
        let has_changed = (search == JitSearch::LastChance || !names.is_throttled())
            && names.read_new(&dso.compiler, &self.jit_options, finder);
        self.warn_of_jit_files(dso, &names);
        if has_changed {
            self.jit_names_changed.insert(id);
        }
        self.reuses.extend(names.store.table.reuses.drain(..).map(|reuse| Reverse((reuse, id))));
        if names.has_unusable_times(&self.jit_options) && !self.has_warned_of_clock {
            self.has_warned_of_clock = true;
            warn!(
                "the jitdump of process {} and the recording go by different clocks, so an address \
                 that was used again has its last name throughout; record with -k monotonic",
                pid.0
            );
        }
        self.dso(id).loaded.names.set(Some(DsoNames::Jit(names))).ok()
    }

    /// Whether a reuse of JIT addresses at or before `time` has yet to be applied.
    #[inline]
    pub fn has_reuse_by(&self, time: u64) -> bool {
        self.reuses.peek().is_some_and(|Reverse((reuse, _))| reuse.time <= time)
    }

    /// Removes and returns the earliest pending reuse, if it is at or before `time`.
    pub fn take_reuse_by(&mut self, time: u64) -> Option<(Reuse, DsoId)> {
        if !self.has_reuse_by(time) {
            return None;
        }
        self.reuses.pop().map(|Reverse(it)| it)
    }

    /// The place of a JIT address in each of its eras, from the era `from` to the latest.
    pub fn places_by_era(
        &self,
        dso: DsoId,
        address: u64,
        from: Era,
    ) -> impl Iterator<Item = (Era, Place)> {
        let latest = match self.names(dso) {
            Some(DsoNames::Jit(names)) => names.store.latest_era(address),
            _ => None,
        };
        (from..=latest.unwrap_or(0).max(from))
            .map(move |era| (era, Place { dso, offset: address.wrapping_add(era_shift(era)) }))
    }

    /// Strips the era from a place in JIT code, which leaves the address that the user knows.
    pub fn without_era(&self, place: Place) -> Place {
        match self.dso(place.dso).description.origin {
            Origin::Jit(_) => Place { offset: place.offset % era_shift(1), ..place },
            _ => place,
        }
    }

    /// Whether a JIT DSO is V8's, and has code of its own for each interpreted function.
    pub fn names_trampolines(&self, id: DsoId) -> bool {
        self.dso(id).compiler.runtime == Some(Runtime::Node)
            && matches!(self.names(id), Some(DsoNames::Jit(names)) if names.have_trampolines())
    }

    pub(super) fn has_jit_names(&self, id: DsoId) -> bool {
        self.embedded(id).is_some()
            || matches!(self.names(id), Some(DsoNames::Jit(names)) if names.were_found())
    }

    /// Why a JIT DSO's map or dump was rejected, if it has no other file.
    pub(super) fn jit_rejection(&self, id: DsoId) -> Option<Rejection> {
        let DsoNames::Jit(names) = self.names(id)? else { return None };
        names.rejection()
    }

    /// Whether a place in JIT code has no name yet but may get one: its compiler writes a map or a
    /// dump, or has a file whose owner could not be confirmed.
    pub fn awaits_name(&self, place: Place) -> bool {
        let dso = self.dso(place.dso);

        matches!(dso.description.origin, Origin::Jit(_))
            && (self.has_jit_names(place.dso)
                || matches!(self.jit_rejection(place.dso), Some(Rejection::OfUnconfirmedUser(_))))
            && self.compiled_at(place).is_none()
    }
}
