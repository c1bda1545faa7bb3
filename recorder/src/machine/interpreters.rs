//! Finds the processes that run an interpreter, and keeps the DSOs for interpreted functions'
//! names.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::{Machine, Mapping, binaries};
use crate::format::Pid;
use crate::format::interpreted::{Volume, addresses_of};
use crate::format::record::{Mode, Record};
use crate::format::side_band::{Mmap, SideBand};
use crate::interpreter::{Build, RUNTIMES, Runtime};
use crate::symbols::{Description, DsoId, Origin, Symbols};

/// The cache of searched binaries is cleared when it has this many entries.
const MAX_SEARCHED: usize = 4096;

/// A process's interpreter.
#[derive(Clone)]
pub struct MappedInterpreter {
    pub build: Rc<Build>,
    /// The addresses of [`Build::eval_loop`].
    pub eval_loop: Range<u64>,
}

/// For each binary that was searched, the interpreter found in it, if any.
#[derive(Default)]
pub(super) struct Builds(HashMap<Description, Option<Rc<Build>>>);

impl Builds {
    /// Returns the interpreter in a binary. Only a pinned binary can be searched.
    fn of(&mut self, description: &Description, symbols: &Symbols) -> Option<Rc<Build>> {
        let name = description.path.rsplit(|&byte| byte == b'/').next()?;
        let mut candidates = RUNTIMES.into_iter().filter(|it| it.may_be_in(name)).peekable();
        candidates.peek()?;
        if let Some(known) = self.0.get(description) {
            return known.clone();
        }
        let image = symbols.pinned_binary(description)?;
        let build = candidates.find_map(|runtime| runtime.recognize(&image)).map(Rc::new);
        image.release_pages();
        if self.0.len() == MAX_SEARCHED {
            self.0.clear();
        }
        self.0.insert(description.clone(), build.clone());
        build
    }
}

impl Machine {
    /// From now on, each binary that a process maps is searched for an interpreter.
    pub fn look_for_interpreters(&mut self) {
        self.interpreter_builds = Some(Builds::default());
    }

    /// The interpreter whose eval loop lies in this mapping, if any.
    pub(super) fn interpreter_in(&mut self, map: &Mmap) -> Option<MappedInterpreter> {
        let builds = self.interpreter_builds.as_mut()?;
        if !map.is_executable() {
            return None;
        }
        let (description, bias) = binaries::describe(map, map.pid, None);
        let build = builds.of(&description, &self.symbols)?;
        let eval_loop =
            build.eval_loop.start.wrapping_add(bias)..build.eval_loop.end.wrapping_add(bias);
        let is_in_mapping = eval_loop.start.wrapping_sub(map.start) < map.len;
        is_in_mapping.then_some(MappedInterpreter { build, eval_loop })
    }

    /// Yields the pid of each executable user mapping in `records`, and any interpreter in the
    /// mapping. [`Self::prescan`] must have seen the records, so that their binaries are pinned.
    pub fn new_code_mappings(
        &mut self,
        records: &[u8],
    ) -> impl Iterator<Item = (Pid, Option<MappedInterpreter>)> {
        Record::all(records).filter_map(|record| match SideBand::parse(record)? {
            SideBand::Mmap(map) if map.mode == Mode::User && map.is_executable() => {
                Some((map.pid, self.interpreter_in(&map)))
            }
            _ => None,
        })
    }

    /// Creates and maps the DSO of a new volume. It has the runtime's name, in brackets.
    pub fn open_volume(&mut self, volume: Volume, runtime: &dyn Runtime) -> DsoId {
        let path = format!("[{}]", runtime.name().to_lowercase()).as_bytes().into();
        let description = Description { path, origin: Origin::Interpreted(volume), build_id: None };
        let dso = self.symbols.register(description, None, 0);
        self.map_volume(dso);
        dso
    }

    pub fn forget_volume(&mut self, volume: Volume) {
        let Range { start, end } = addresses_of(volume);
        if let Some(old) = self.interpreted.find(start) {
            self.symbols.forget(old.dso);
            self.interpreted.remove(start, end);
        }
    }

    /// If the DSO is a volume, maps it for all processes.
    pub(super) fn map_volume(&mut self, dso: DsoId) {
        if let Origin::Interpreted(volume) = self.symbols.dso(dso).description.origin {
            let addresses = addresses_of(volume);
            self.interpreted
                .insert(Mapping { bias: addresses.start, ..Mapping::of_code(addresses, dso) });
        }
    }
}
