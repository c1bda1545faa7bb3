//! The names of a process's JIT code, from its map and its dump.

mod dump;
mod map;
mod runtime;
mod table;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::rc::Rc;

use dump::JitDump;
pub use dump::is_dump;
use map::{Change, JitMap};
pub use runtime::{Runtime, without_v8_tier};
pub use table::{Compiled, Era, JitTable, Reuse, era_of, era_shift};

use crate::host::clock::Clock;

/// What a process's mappings tell of its compiler.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Compiler {
    pub runtime: Option<Runtime>,
    /// The path of its dump.
    pub dump: Option<Rc<[u8]>>,
}

/// How a recording takes what compilers say.
#[derive(Clone, Copy, Default)]
pub struct Listening {
    /// When the recording began, if it goes by the monotonic clock, as dumps do.
    pub monotonic_start: Option<u64>,
    /// With `--runtimes`, the recording's clock. An entry of a map then holds from about when it
    /// was written, and gets a [`Runtime::lasting_name`].
    pub clock: Option<Clock>,
    /// Whether JVMs are asked for their maps, so that their code is yet to get names.
    pub awaits_jvms: bool,
}

/// Where the files that are not yet open may be found.
pub trait Finder {
    fn map(&self) -> Option<File>;
    fn dump(&self, path: &[u8]) -> Option<File>;
}

#[derive(Default)]
pub struct JitNames {
    pub table: JitTable,
    map: JitMap,
    dump: Option<JitDump>,
    /// What is new in the map was compiled after this.
    unchanged_at: Option<u64>,
    /// When it was last written anew.
    replaced_at: Option<u64>,
}

impl JitNames {
    pub fn were_found(&self) -> bool {
        self.map.was_found() || self.dump.is_some()
    }

    /// Whether it has a dump whose times the recording cannot use.
    pub fn lacks_times(&self, listening: &Listening) -> bool {
        self.dump.as_ref().is_some_and(|it| !it.is_monotonic || listening.monotonic_start.is_none())
    }

    /// Reads what is new, and returns whether there was any.
    pub fn catch_up(
        &mut self,
        compiler: &Compiler,
        listening: &Listening,
        finder: Option<&impl Finder>,
    ) -> bool {
        if let (None, Some(path), Some(finder)) = (&self.dump, &compiler.dump, finder) {
            self.dump = finder.dump(path).and_then(JitDump::new);
        }
        let start = listening.monotonic_start.filter(|_| !self.lacks_times(listening));
        let has_loads = self.dump.as_mut().is_some_and(|dump| {
            dump.catch_up(&mut self.table, |time| start.filter(|&start| time > start).map(|_| time))
        });
        let now = listening.clock.map(Clock::now_ns);
        let change = self.map.look(|| finder?.map());
        match (change, now) {
            (None, _) => {}
            (Some(change), Some(now)) if compiler.dump.is_none() => {
                self.read_map_with_times(change, compiler.runtime, now);
            }
            (Some(change), _) => self.read_map(change),
        }
        // A JVM's map is as of the time when it was asked for.
        if compiler.runtime != Some(Runtime::Java) && self.replaced_at.is_some() {
            self.unchanged_at = now;
        }
        has_loads || change.is_some()
    }

    /// The later of two entries wins. A dump knows better than either.
    fn read_map(&mut self, change: Change) {
        if change == Change::Replaced && self.dump.is_none() {
            self.table = JitTable::default();
        }
        self.map.read(false, |range, name| {
            if self.table.latest_era(range.start).is_none() {
                self.table.add(range.clone(), range, name, None);
            }
        });
    }

    fn read_map_with_times(&mut self, change: Change, runtime: Option<Runtime>, now: u64) {
        if change == Change::Replaced {
            self.unchanged_at = self.unchanged_at.max(self.replaced_at.replace(now));
        }
        self.map.read(true, |range, name| {
            let name = runtime.map_or(name.into(), |runtime| runtime.lasting_name(name));
            self.table.load(range, &name, self.unchanged_at);
        });
    }
}
