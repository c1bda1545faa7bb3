//! The names of a process's JIT code, from its map and its dump.

mod dump;
mod map;
mod runtime;
mod sampled;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod trust;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dump::JitDump;
pub use dump::is_dump;
use map::{Change, JitMap};
pub use runtime::{Runtime, without_v8_tier};
pub use store::Budgets;
use store::Store;
pub use table::{Compiled, Era, JitTable, Reuse, era_of, era_shift};
pub use trust::{Author, Distrust};

use crate::host::clock::Clock;

/// Reading one process's files may take a hundredth of the time, after a first burst.
const PAUSE_FACTOR: u32 = 100;
const BURST: Duration = Duration::from_secs(2);

/// What the records tell of a process's compiler.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Compiler {
    pub runtime: Option<Runtime>,
    /// The path of its dump.
    pub dump: Option<Rc<[u8]>>,
    /// By the recording's clock: the process started no earlier.
    pub started: Option<u64>,
}

/// How a recording takes what compilers say.
#[derive(Clone, Copy, Default)]
pub struct JitOptions {
    /// When the recording began, if it goes by the monotonic clock, as dumps do.
    pub monotonic_start: Option<u64>,
    /// With `--runtimes`, the recording's clock. An entry of a map then holds from about when it
    /// was written, and gets a [`Runtime::lasting_name`].
    pub clock: Option<Clock>,
    /// Whether JVMs are asked for their maps, so that their code is yet to get names.
    pub awaits_jvms: bool,
}

/// Where the files that are not yet open may be found. Each is `Ok(None)` if there is no such file.
pub trait Finder {
    fn map(&self) -> Result<Option<File>, Distrust>;
    fn dump(&self, path: &[u8]) -> Result<Option<File>, Distrust>;
}

pub struct JitNames {
    pub store: Store,
    budgets: Budgets,
    map: JitMap,
    dump: Option<JitDump>,
    /// The user whose files they are.
    owner: Option<u32>,
    /// Why the last file that was passed over is not the process's.
    distrust: Option<Distrust>,
    /// What is new in the map was compiled after this.
    unchanged_at: Option<u64>,
    /// When it was last written anew.
    replaced_at: Option<u64>,
    /// When the time that reading has taken so far is paid off.
    rested_at: Instant,
}

impl JitNames {
    pub fn new(budgets: Budgets) -> Self {
        Self {
            store: Store::default(),
            budgets,
            map: JitMap::default(),
            dump: None,
            owner: None,
            distrust: None,
            unchanged_at: None,
            replaced_at: None,
            rested_at: Instant::now(),
        }
    }

    pub fn were_found(&self) -> bool {
        self.map.was_found() || self.dump.is_some()
    }

    /// `None` once it has a file of its own.
    pub fn distrust(&self) -> Option<Distrust> {
        self.distrust.filter(|_| !self.were_found())
    }

    /// Whether it has a dump whose times the recording cannot use.
    pub fn lacks_times(&self, jit_options: &JitOptions) -> bool {
        self.dump
            .as_ref()
            .is_some_and(|it| !it.is_monotonic || jit_options.monotonic_start.is_none())
    }

    /// Whether its files have taken so long to read that they should be left alone for now. A
    /// process can write a large one anew again and again.
    pub fn needs_rest(&self) -> bool {
        self.rested_at > Instant::now() + BURST * PAUSE_FACTOR
    }

    /// Reads what is new, and returns whether there was any.
    pub fn catch_up(
        &mut self,
        compiler: &Compiler,
        jit_options: &JitOptions,
        finder: Option<&impl Finder>,
    ) -> bool {
        if let (None, Some(path), Some(finder)) = (&self.dump, &compiler.dump, finder) {
            self.dump = accept(finder.dump(path), &mut self.owner, &mut self.distrust)
                .and_then(JitDump::new);
        }
        let now = jit_options.clock.map(Clock::now_ns);
        let change = self.map.look(|| accept(finder?.map(), &mut self.owner, &mut self.distrust));
        let Some(owner) = self.owner else { return false };
        let began = Instant::now();
        self.store.begin_reading(&self.budgets, owner);
        let has_changed = self.read(change, compiler, jit_options, now);
        self.store.end_reading();
        if has_changed {
            self.rested_at = self.rested_at.max(began) + began.elapsed() * PAUSE_FACTOR;
        }
        // A JVM's map is as of the time when it was asked for.
        if compiler.runtime != Some(Runtime::Java) && self.replaced_at.is_some() {
            self.unchanged_at = now;
        }
        has_changed
    }

    fn read(
        &mut self,
        mut change: Option<Change>,
        compiler: &Compiler,
        jit_options: &JitOptions,
        now: Option<u64>,
    ) -> bool {
        let is_replaced = change == Some(Change::Replaced);
        if self.store.wants_more_pages() || is_replaced && !self.store.is_whole() {
            self.store.clear();
            self.dump.iter_mut().for_each(JitDump::rewind);
            self.map.rewind();
            change = Some(Change::Grown);
        }
        let start = jit_options.monotonic_start.filter(|_| !self.lacks_times(jit_options));
        let has_loads = self.dump.as_mut().is_some_and(|dump| {
            dump.catch_up(&mut self.store, |time| start.filter(|&start| time > start).map(|_| time))
        });
        match (change, now) {
            (None, _) => {}
            // Among sampled pages, nothing tells the dump's entries from those that it outranks.
            (Some(_), _) if self.dump.is_some() && !self.store.is_whole() => {}
            (Some(change), Some(now)) if compiler.dump.is_none() => {
                self.read_map_with_times(change, compiler.runtime, now);
            }
            (Some(change), _) => self.read_map(change),
        }
        has_loads || change.is_some()
    }

    /// The later of two entries wins. A dump knows better than either.
    fn read_map(&mut self, change: Change) {
        if change == Change::Replaced && self.dump.is_none() {
            self.store.clear();
        }
        self.map.read(false, |range, name| self.store.add(range, name));
    }

    fn read_map_with_times(&mut self, change: Change, runtime: Option<Runtime>, now: u64) {
        if change == Change::Replaced {
            self.unchanged_at = self.unchanged_at.max(self.replaced_at.replace(now));
        }
        self.map.read(true, |range, name| {
            let name = runtime.map_or(name.into(), |runtime| runtime.lasting_name(name));
            self.store.load(range, &name, self.unchanged_at);
        });
    }
}

/// Notes whose the file is, or why it was passed over.
fn accept(
    found: Result<Option<File>, Distrust>,
    owner: &mut Option<u32>,
    distrust: &mut Option<Distrust>,
) -> Option<File> {
    let file = found.inspect_err(|&reason| *distrust = Some(reason)).ok()??;
    owner.get_or_insert(file.metadata().ok()?.uid());
    Some(file)
}
