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
use crate::interpreter::java::Exports;
use crate::interpreter::{self, Build};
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

/// A process's HotSpot.
#[derive(Clone)]
pub struct MappedJvm {
    pub exports: Rc<Exports>,
    /// The address of [`Exports::anchor`].
    pub anchor: u64,
}

/// The runtimes in a binary.
#[derive(Clone, Default)]
struct Contents {
    interpreter: Option<Rc<Build>>,
    jvm: Option<Rc<Exports>>,
}

/// What was found in each binary that was searched.
#[derive(Default)]
pub(super) struct Builds(HashMap<Description, Contents>);

impl Builds {
    /// Only a pinned binary can be searched.
    fn of(&mut self, description: &Description, symbols: &Symbols) -> Option<Contents> {
        if let Some(known) = self.0.get(description) {
            return Some(known.clone());
        }
        let image = symbols.pinned_binary(description)?;
        let contents = Contents {
            interpreter: interpreter::recognize(&image).map(Rc::new),
            jvm: Exports::of(&image).map(Rc::new),
        };
        image.release_pages();
        if self.0.len() == MAX_SEARCHED {
            self.0.clear();
        }
        self.0.insert(description.clone(), contents.clone());
        Some(contents)
    }
}

/// What a record says about a process's code.
pub enum CodeChange {
    Exec,
    /// With any interpreter in the mapping.
    Mapped(Option<MappedInterpreter>),
}

impl Machine {
    /// From now on, each binary that a process maps is searched for an interpreter.
    pub fn look_for_interpreters(&mut self) {
        self.interpreter_builds = Some(Builds::default());
    }

    /// The interpreter and the JVM whose code lies in this mapping, if any.
    pub(super) fn runtimes_in(
        &mut self,
        map: &Mmap,
    ) -> (Option<MappedInterpreter>, Option<MappedJvm>) {
        let Some(builds) = self.interpreter_builds.as_mut().filter(|_| map.is_executable()) else {
            return (None, None);
        };
        let (description, bias) = binaries::describe(map, map.pid, None);
        let Contents { interpreter, jvm } =
            builds.of(&description, &self.symbols).unwrap_or_default();
        let address_of = |offset: u64| {
            Some(offset.wrapping_add(bias)).filter(|it| it.wrapping_sub(map.start) < map.len)
        };
        let interpreter = interpreter.and_then(|build| {
            let eval_loop =
                address_of(build.eval_loop.start)?..build.eval_loop.end.wrapping_add(bias);
            Some(MappedInterpreter { build, eval_loop })
        });
        (
            interpreter,
            jvm.and_then(|exports| {
                Some(MappedJvm { anchor: address_of(exports.anchor)?, exports })
            }),
        )
    }

    /// Yields each exec and each executable user mapping in `records`. [`Self::prescan`] must have seen
    /// the records, so that their binaries are pinned.
    pub fn code_changes(&mut self, records: &[u8]) -> impl Iterator<Item = (Pid, CodeChange)> {
        Record::all(records).filter_map(|record| match SideBand::parse(record)? {
            SideBand::Mmap(map) if map.mode == Mode::User && map.is_executable() => {
                Some((map.pid, CodeChange::Mapped(self.runtimes_in(&map).0)))
            }
            SideBand::Comm(comm) if comm.exec => Some((comm.pid, CodeChange::Exec)),
            _ => None,
        })
    }

    /// Creates and maps the DSO of a new volume. It has the runtime's name, in brackets.
    pub fn open_volume(&mut self, volume: Volume, runtime: &str) -> DsoId {
        let path = format!("[{}]", runtime.to_lowercase()).as_bytes().into();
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
