//! Reads the names of a process's JIT code from the files that its compiler writes: a perf map
//! (`/tmp/perf-PID.map`, "map" in this module) and a jitdump ("dump").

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
use runtime::Trampolines;
pub use runtime::{Runtime, without_v8_tier};
pub use store::Budgets;
use store::Store;
pub use table::{CompiledFunction, Era, JitTable, Reuse, era_of, era_shift};
pub use trust::{Author, Rejection};

use crate::host::clock::Clock;

/// Reading one process's files may take 1/`THROTTLE_FACTOR` of the time, after an initial `BURST`.
const THROTTLE_FACTOR: u32 = 100;
const BURST: Duration = Duration::from_secs(2);

/// What the side-band shows of a process's JIT compiler.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Compiler {
    pub runtime: Option<Runtime>,
    /// The path of the process's jitdump.
    pub dump: Option<Rc<[u8]>>,
    /// A lower bound on the process's start time, by the recording's clock.
    pub started: Option<u64>,
}

/// How a recording interprets maps and dumps.
#[derive(Clone, Copy, Default)]
pub struct JitOptions {
    /// When the recording began, if it uses the monotonic clock, as dumps do.
    pub monotonic_start: Option<u64>,
    /// With `--runtimes`, the recording's clock. A map's entry then applies from about when it was
    /// written, and its name is reduced to a [`Runtime::stable_name`].
    pub clock: Option<Clock>,
}

/// Opens a process's map and dump. Each method returns `Ok(None)` if there is no such file.
pub trait Finder {
    fn map(&self) -> Result<Option<File>, Rejection>;
    fn dump(&self, path: &[u8]) -> Result<Option<File>, Rejection>;
}

/// The names of one process's JIT code, and the state of reading its files.
pub struct JitNames {
    pub store: Store,
    budgets: Budgets,
    map: JitMap,
    trampolines: Trampolines,
    dump: Option<JitDump>,
    /// The uid that owns the files. Their memory is charged to this user.
    owner: Option<u32>,
    /// Why the most recently rejected file was not accepted as this process's.
    rejection: Option<Rejection>,
    /// Entries that are new in the map were compiled after this time.
    unchanged_at: Option<u64>,
    /// When the map was last found to be new or rewritten.
    replaced_at: Option<u64>,
    /// The throttle's state. Each read advances it by `THROTTLE_FACTOR` times the read's duration.
    throttle_clock: Instant,
}

impl JitNames {
    pub fn new(budgets: Budgets) -> Self {
        Self {
            store: Store::default(),
            budgets,
            map: JitMap::default(),
            trampolines: Trampolines::default(),
            dump: None,
            owner: None,
            rejection: None,
            unchanged_at: None,
            replaced_at: None,
            throttle_clock: Instant::now(),
        }
    }

    pub fn have_trampolines(&self) -> bool {
        self.trampolines.were_seen || self.dump.is_some()
    }

    pub fn were_found(&self) -> bool {
        self.map.was_found() || self.dump.is_some()
    }

    /// Why a file was rejected. `None` once a map or a dump has been accepted.
    pub fn rejection(&self) -> Option<Rejection> {
        if self.were_found() { None } else { self.rejection }
    }

    /// Whether there is a dump whose timestamps are not by the recording's clock.
    pub fn has_unusable_times(&self, jit_options: &JitOptions) -> bool {
        self.dump
            .as_ref()
            .is_some_and(|it| !it.is_monotonic || jit_options.monotonic_start.is_none())
    }

    /// Whether reading the files has taken so long that they should be left alone for now. A
    /// process can rewrite a large file again and again.
    pub fn is_throttled(&self) -> bool {
        self.throttle_clock > Instant::now() + BURST * THROTTLE_FACTOR
    }

    /// Reads what is new in the map and the dump, and returns whether there was anything. Without a
    /// `finder`, only files that are already open are read.
    pub fn read_new(
        &mut self,
        compiler: &Compiler,
        jit_options: &JitOptions,
        finder: Option<&impl Finder>,
    ) -> bool {
        if let (None, Some(path), Some(finder)) = (&self.dump, &compiler.dump, finder) {
            self.dump = accept(finder.dump(path), &mut self.owner, &mut self.rejection)
                .and_then(JitDump::new);
        }
        let now = jit_options.clock.map(Clock::now_ns);
        let change = self.map.poll(|| accept(finder?.map(), &mut self.owner, &mut self.rejection));
        let Some(owner) = self.owner else { return false };
        let began = Instant::now();
        self.store.begin_reading(&self.budgets, owner);
        let has_changed = self.read(change, compiler, jit_options, now);
        self.store.end_reading();
        if has_changed {
            self.throttle_clock =
                self.throttle_clock.max(began) + began.elapsed() * THROTTLE_FACTOR;
        }
        // A JVM writes its map only on request, so an unchanged map does not mean unchanged code.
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
            if let Some(dump) = &mut self.dump {
                dump.rewind();
            }
            self.map.rewind();
            change = Some(Change::Grown);
        }
        let start =
            if self.has_unusable_times(jit_options) { None } else { jit_options.monotonic_start };
        // Code that was loaded before the recording began needs no time.
        let time_of = |time| start.is_some_and(|start| time > start).then_some(time);
        let has_loads =
            self.dump.as_mut().is_some_and(|dump| dump.read_new(&mut self.store, time_of));
        match (change, now) {
            (None, _) => {}
            // The dump takes precedence over the map. But when only sampled pages are kept, the
            // entries of the two cannot be told apart, so the map is skipped.
            (Some(_), _) if self.dump.is_some() && !self.store.is_whole() => {}
            (Some(change), Some(now)) if compiler.dump.is_none() => {
                self.read_map_with_times(change, compiler.runtime, now);
            }
            (Some(change), _) => self.read_map(change),
        }
        has_loads || change.is_some()
    }

    /// Reads a map without times. Of two overlapping entries the later wins, and a dump's entry
    /// wins over both.
    fn read_map(&mut self, change: Change) {
        if change == Change::Replaced && self.dump.is_none() {
            self.store.clear();
        }
        self.map.read(false, |range, name| {
            self.trampolines.note(name);
            self.store.add(range, name);
        });
    }

    /// Reads a map, and dates its new entries to `unchanged_at`.
    fn read_map_with_times(&mut self, change: Change, runtime: Option<Runtime>, now: u64) {
        if change == Change::Replaced {
            self.unchanged_at = self.unchanged_at.max(self.replaced_at.replace(now));
        }
        self.map.read(true, |range, name| {
            self.trampolines.note(name);
            let name = runtime.map_or(name.into(), |runtime| runtime.stable_name(name));
            self.store.load(range, &name, self.unchanged_at);
        });
    }
}

/// Returns the file that was found, and stores its owner, or else the reason for rejecting it.
fn accept(
    found: Result<Option<File>, Rejection>,
    owner: &mut Option<u32>,
    rejection: &mut Option<Rejection>,
) -> Option<File> {
    let file = found.inspect_err(|&reason| *rejection = Some(reason)).ok()??;
    owner.get_or_insert(file.metadata().ok()?.uid());
    Some(file)
}
