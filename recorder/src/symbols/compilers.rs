//! Keeps the names of JIT code up with the compilers that make it.

use std::cmp::Reverse;

use log::warn;

use super::dso::Names;
use super::jit::{Compiler, Distrust, Era, JitNames, Reuse, Runtime, era_shift};
use super::jit_files::JitFiles;
use super::load::MAX_WARNINGS;
use super::{Description, Dso, DsoId, Origin, Place, Symbols};
use crate::format::Pid;
use crate::text::printable;

/// Past this many binaries, all are looked at anew.
const MAX_EXAMINED: usize = 4096;

/// How hard to look for what compilers have written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum JitSearch {
    /// Only in the files that are open.
    OpenFiles,
    /// Also for those that were missing or deleted so far, which is dear.
    AllFiles,
    /// The same, however long they take to read, since there will be no other chance.
    LastChance,
}

impl Symbols {
    pub(super) fn no_jit_names(&self) -> Box<JitNames> {
        Box::new(JitNames::new(self.jit_budgets.clone()))
    }

    pub(super) fn load_jit_names(&self, id: DsoId, pid: Pid) -> Names {
        let (mut names, dso) = (self.no_jit_names(), self.dso(id));
        names.catch_up(
            &dso.compiler,
            &self.jit_options,
            Some(&JitFiles { symbols: self, dso, pid }),
        );
        self.warn_of_jit_files(dso, &names);
        if self.provenance.is_live() {
            self.jit_names_read.borrow_mut().insert(id);
        }
        Names::Jit(names)
    }

    /// A view tells of a file that was passed over in its note on samples without names.
    fn warn_of_jit_files(&self, dso: &Dso, names: &JitNames) {
        let problem = match (names.distrust(), self.provenance.is_live()) {
            _ if dso.was_warned_of.get() => return,
            (Some(distrust), true) => format!("is not used, since it {}", distrust.explanation()),
            _ if names.store.is_whole() => return,
            (_, true) => String::from(
                "is too large to keep, so only its entries for sampled code are read; those may \
                 come late, and an address that was used again has its last name",
            ),
            (_, false) => "is too large to read; record again without -N".into(),
        };
        dso.was_warned_of.set(true);
        if self.count_warning() < MAX_WARNINGS {
            let path = dso.compiler.dump.as_deref().unwrap_or(&dso.description.path);
            warn!("{} {problem}", printable(path));
        }
    }

    /// The runtime that a binary is. One that is held is known for Node whatever its name.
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

    /// The same for one that has been through [`Self::runtime_in`], if any has.
    pub fn runtime_of_dso(&self, id: DsoId) -> Option<Runtime> {
        let description = &self.dso(id).description;
        Runtime::of_binary(&description.path).or_else(|| *self.runtimes.get(description)?)
    }

    /// Says what a DSO of JIT code comes from. A dump is read at once, since its times bear on
    /// where samples fall. So is a map that gets its times from being watched.
    pub fn introduce(&mut self, id: DsoId, compiler: &Compiler) {
        let Some(dso) = self.dsos.get_mut(&id).filter(|dso| dso.compiler != *compiler) else {
            return;
        };
        dso.compiler = compiler.clone();
        if (compiler.dump.is_some() || self.jit_options.clock.is_some()) && !self.is_sealed() {
            self.names(id);
            self.catch_up_with(id, JitSearch::AllFiles);
        }
    }

    /// Reads what running compilers have added. Returns the DSOs whose names have changed.
    pub fn follow_jit_maps(&mut self, search: JitSearch) -> Vec<DsoId> {
        let mut followed = self.jit_names_read.take();
        followed.retain(|&id| self.catch_up_with(id, search).is_some());
        self.jit_names_read.replace(followed);
        self.renamed.drain().collect()
    }

    /// `None` if the names are not loaded.
    fn catch_up_with(&mut self, id: DsoId, search: JitSearch) -> Option<()> {
        let dso = self.dsos.get_mut(&id)?;
        let Origin::Jit(pid) = dso.description.origin else { return None };
        let Names::Jit(mut names) = dso.loaded.names.take()?? else { return None };
        let dso = self.dso(id);
        let finder = JitFiles { symbols: self, dso, pid };
        let finder = (search >= JitSearch::AllFiles).then_some(&finder);
        let has_changed = (search == JitSearch::LastChance || !names.needs_rest())
            && names.catch_up(&dso.compiler, &self.jit_options, finder);
        self.warn_of_jit_files(dso, &names);
        if has_changed {
            self.renamed.insert(id);
        }
        self.reuses.extend(names.store.table.reuses.drain(..).map(|reuse| Reverse((reuse, id))));
        if names.lacks_times(&self.jit_options)
            && !std::mem::replace(&mut self.has_warned_of_clock, true)
        {
            warn!(
                "the jitdump of process {} and the recording go by different clocks, so an address \
                 that was used again has its last name throughout; record with -k monotonic",
                pid.0
            );
        }
        self.dso(id).loaded.names.set(Some(Names::Jit(names))).ok()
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
            Some(Names::Jit(names)) => names.store.latest_era(address),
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
        self.embedded(id).is_some()
            || matches!(self.names(id), Some(Names::Jit(names)) if names.were_found())
    }

    /// Why the only file that there is for a DSO of JIT code was passed over.
    pub(super) fn jit_distrust(&self, id: DsoId) -> Option<Distrust> {
        let Names::Jit(names) = self.names(id)? else { return None };
        names.distrust()
    }

    /// Whether a place has no name, and is in code that its compiler describes, is about to, or may.
    pub fn awaits_name(&self, place: Place) -> bool {
        let dso = self.dso(place.dso);
        let is_asked = self.jit_options.awaits_jvms && dso.compiler.runtime == Some(Runtime::Java);
        matches!(dso.description.origin, Origin::Jit(_))
            && (is_asked
                || self.has_jit_names(place.dso)
                || matches!(self.jit_distrust(place.dso), Some(Distrust::OfUnconfirmedUser(_))))
            && self.compiled_at(place).is_none()
    }
}
