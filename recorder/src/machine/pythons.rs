//! The processes that run Python, and the DSOs that hold the names of their functions.

use std::ops::Range;
use std::rc::Rc;

use super::{Machine, Mapping, binaries};
use crate::format::Pid;
use crate::format::interpreted::{Volume, addresses_of};
use crate::format::record::{Mode, Record};
use crate::format::side_band::{Mmap, SideBand};
use crate::symbols::python::Build;
use crate::symbols::{Description, DsoId, Origin};

/// A process's interpreter.
#[derive(Clone, Debug)]
pub struct Python {
    pub build: Rc<Build>,
    /// The addresses of [`Build::eval_loop`].
    pub eval_loop: Range<u64>,
}

impl Machine {
    /// The interpreter whose evaluator a mapping holds.
    pub(super) fn python_in(&mut self, map: &Mmap) -> Option<Python> {
        (self.looks_for_python && map.is_executable()).then_some(())?;
        let (description, bias) = binaries::describe(map, map.pid, None);
        let build = self.symbols.python_in(&description)?;
        let eval_loop =
            build.eval_loop.start.wrapping_add(bias)..build.eval_loop.end.wrapping_add(bias);
        (eval_loop.start.wrapping_sub(map.start) < map.len).then_some(Python { build, eval_loop })
    }

    /// For records that `prescan` has seen: each process that maps code, and any interpreter in that.
    pub fn new_code(&mut self, records: &[u8]) -> impl Iterator<Item = (Pid, Option<Python>)> {
        Record::all(records).filter_map(|record| match SideBand::parse(record)? {
            SideBand::Mmap(map) if map.mode == Mode::User && map.is_executable() => {
                Some((map.pid, self.python_in(&map)))
            }
            _ => None,
        })
    }

    /// The DSO of a volume that is new. The one before the last is forgotten.
    pub fn open_volume(&mut self, volume: Volume) -> DsoId {
        let Range { start, end } = addresses_of(volume.wrapping_sub(2));
        if let Some(old) = self.interpreted.find(start) {
            self.symbols.forget(old.dso);
            self.interpreted.remove(start, end);
        }
        let (path, origin) = (b"[python]".into(), Origin::Interpreted(volume));
        let dso = self.symbols.register(Description { path, origin, build_id: None }, None, 0);
        self.map_volume(dso);
        dso
    }

    /// If the DSO is a volume, every process then has it.
    pub(super) fn map_volume(&mut self, dso: DsoId) {
        if let Origin::Interpreted(volume) = self.symbols.dso(dso).description.origin {
            let addresses = addresses_of(volume);
            self.interpreted
                .insert(Mapping { bias: addresses.start, ..Mapping::of_code(addresses, dso) });
        }
    }
}
