//! Keeps the names of JIT code up with the compilers that make it.

use std::cmp::Reverse;
use std::fs::File;

use log::warn;

use super::dso::Names;
use super::jit::{Compiler, Era, Finder, JitNames, Reuse, Runtime, era_shift};
use super::{DsoId, Origin, Place, Sources, Symbols};
use crate::format::Pid;

struct FilesOf<'a>(Pid, &'a Sources);

impl Finder for FilesOf<'_> {
    fn map(&self) -> Option<File> {
        self.1.jit_map(self.0)
    }

    fn dump(&self, path: &[u8]) -> Option<File> {
        self.1.jit_dump(self.0, path)
    }
}

impl Symbols {
    pub(super) fn load_jit_names(&self, id: DsoId, pid: Pid) -> Names {
        let mut names = Box::<JitNames>::default();
        names.catch_up(&self.dso(id).compiler, &self.listening, Some(&FilesOf(pid, &self.sources)));
        if self.provenance.is_live() {
            self.jit_names_read.borrow_mut().insert(id);
        }
        Names::Jit(names)
    }

    /// Says what a DSO of JIT code comes from. A dump is read at once, since its times bear on
    /// where samples fall. So is a map that gets its times from being watched.
    pub fn introduce(&mut self, id: DsoId, compiler: &Compiler) {
        let Some(dso) = self.dsos.get_mut(&id).filter(|dso| dso.compiler != *compiler) else {
            return;
        };
        dso.compiler = compiler.clone();
        if (compiler.dump.is_some() || self.listening.clock.is_some()) && !self.is_sealed() {
            self.names(id);
            self.catch_up_with(id, true);
        }
    }

    /// Reads what running compilers have added. With `looks_for_new`, also the files that were
    /// missing or deleted so far. Returns the DSOs whose names have changed.
    pub fn follow_jit_maps(&mut self, looks_for_new: bool) -> Vec<DsoId> {
        let mut followed = self.jit_names_read.take();
        followed.retain(|&id| self.catch_up_with(id, looks_for_new).is_some());
        self.jit_names_read.replace(followed);
        self.renamed.drain().collect()
    }

    /// `None` if the names are not loaded.
    fn catch_up_with(&mut self, id: DsoId, looks_for_new: bool) -> Option<()> {
        let dso = self.dsos.get_mut(&id)?;
        let (Origin::Jit(pid), Some(Some(Names::Jit(names)))) =
            (dso.description.origin, dso.loaded.names.get_mut())
        else {
            return None;
        };
        let finder = looks_for_new.then_some(FilesOf(pid, &self.sources));
        if names.catch_up(&dso.compiler, &self.listening, finder.as_ref()) {
            self.renamed.insert(id);
        }
        self.reuses.extend(names.table.reuses.drain(..).map(|reuse| Reverse((reuse, id))));
        if names.lacks_times(&self.listening)
            && !std::mem::replace(&mut self.has_warned_of_clock, true)
        {
            warn!(
                "the jitdump of process {} and the recording go by different clocks, so an address \
                 that was used again has its last name throughout; record with -k monotonic",
                pid.0
            );
        }
        Some(())
    }

    #[inline]
    pub fn has_reuse_by(&self, time: u64) -> bool {
        self.reuses.peek().is_some_and(|Reverse((reuse, _))| reuse.time <= time)
    }

    /// The earliest that has not been taken.
    pub fn take_reuse_by(&mut self, time: u64) -> Option<(Reuse, DsoId)> {
        self.has_reuse_by(time).then(|| self.reuses.pop())?.map(|Reverse(it)| it)
    }

    /// The places that an address of JIT code has had, from an era on, each with its own.
    pub fn history(
        &self,
        dso: DsoId,
        address: u64,
        from: Era,
    ) -> impl Iterator<Item = (Era, Place)> {
        let latest = match self.names(dso) {
            Some(Names::Jit(names)) => names.table.latest_era(address),
            _ => None,
        };
        (from..=latest.unwrap_or(0).max(from))
            .map(move |era| (era, Place { dso, offset: address.wrapping_add(era_shift(era)) }))
    }

    /// A place as the user knows it.
    pub fn without_era(&self, place: Place) -> Place {
        match self.dso(place.dso).description.origin {
            Origin::Jit(_) => Place { offset: place.offset % era_shift(1), ..place },
            _ => place,
        }
    }

    pub(super) fn has_jit_names(&self, id: DsoId) -> bool {
        self.carried(id).is_some()
            || matches!(self.names(id), Some(Names::Jit(names)) if names.were_found())
    }

    /// Whether a place is in code that its compiler describes, or is about to, and has no name.
    pub fn awaits_name(&self, place: Place) -> bool {
        let dso = self.dso(place.dso);
        let is_asked = self.listening.awaits_jvms && dso.compiler.runtime == Some(Runtime::Java);
        matches!(dso.description.origin, Origin::Jit(_))
            && (is_asked || self.has_jit_names(place.dso))
            && self.compiled_at(place).is_none()
    }
}
