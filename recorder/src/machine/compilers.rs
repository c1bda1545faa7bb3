//! Identifies a process's JIT compiler from its mappings, and updates the mappings when the
//! compiler reuses addresses. See [`crate::symbols::jit::Era`].

use std::ops::Range;
use std::rc::Rc;

use super::{Machine, Mapping, Process, binaries};
use crate::format::Pid;
use crate::format::record::{Mode, Record};
use crate::format::side_band::SideBand;
use crate::symbols::jit::{Era, Reuse, Runtime, era_shift, is_dump};
use crate::symbols::{DsoId, Origin};

impl Process {
    /// Moves the parts of `addresses` that are mapped to `dso` into an era, by changing their bias.
    fn enter_era(&mut self, dso: DsoId, addresses: Range<u64>, era: Era) {
        let mappings = self.space.mappings();
        let from = mappings.partition_point(|mapping| mapping.end <= addresses.start);
        let overlapping = mappings[from..].iter().take_while(|it| it.start < addresses.end);
        let changed = overlapping.filter(|mapping| mapping.dso == dso).map(|mapping| Mapping {
            start: mapping.start.max(addresses.start),
            end: mapping.end.min(addresses.end),
            bias: era_shift(era).wrapping_neg(),
            ..*mapping
        });
        for mapping in Vec::from_iter(changed) {
            self.space.insert(mapping);
        }
    }
}

impl Machine {
    /// Handles a new executable mapping, which may be JIT code, a jitdump or a runtime's binary.
    pub(super) fn update_compiler(&mut self, pid: Pid, mapping: &Mapping, path: &[u8]) {
        let Some(process) = self.tasks.process_mut(pid) else { return };
        let is_own_code = |dso| self.symbols.dso(dso).description.origin == Origin::Jit(pid);
        if is_own_code(mapping.dso) {
            // A compiler that switches its pages between writable and executable maps them again
            // each time. The new mapping must keep the eras of the old one.
            for (addresses, &era) in
                Rc::clone(&process.eras).overlapping(mapping.start..mapping.end)
            {
                process.enter_era(mapping.dso, addresses, era);
            }
            return self.symbols.set_compiler(mapping.dso, &process.compiler);
        }
        if is_dump(path) {
            process.compiler.dump = Some(path.into());
        } else if let Some(runtime) = self.symbols.runtime_of_dso(mapping.dso) {
            process.compiler.runtime = Some(runtime);
        } else {
            return;
        }
        if let Some(dso) =
            process.space.mappings().iter().map(|it| it.dso).find(|&it| is_own_code(it))
        {
            self.symbols.set_compiler(dso, &process.compiler);
        }
    }

    /// Yields each process that maps a JIT runtime in `records`. [`Self::prescan`] must have seen
    /// the records, so that their binaries are pinned.
    pub fn new_runtimes(&mut self, records: &[u8]) -> impl Iterator<Item = (Pid, Runtime)> {
        Record::all(records).filter_map(|record| match SideBand::parse(record)? {
            SideBand::Mmap(map) if map.mode == Mode::User && map.is_executable() => {
                let (description, _) = binaries::describe(&map, map.pid, None);
                Some((map.pid, self.symbols.runtime_in(&description)?))
            }
            _ => None,
        })
    }

    /// Applies the reuses of JIT addresses up to `time`, so that each address resolves to the
    /// function that was there at that time.
    #[cold]
    pub fn apply_jit_reuses_up_to(&mut self, time: u64) {
        while let Some((Reuse { start, end, era, .. }, dso)) = self.symbols.take_reuse_by(time) {
            let Origin::Jit(pid) = self.symbols.dso(dso).description.origin else { continue };
            // An excerpt describes a process only at its first sample, so it may not exist yet.
            if self.symbols.is_recording_only() {
                self.tasks.process_of(pid, pid.main_thread());
            }
            let Some(process) = self.tasks.process_mut(pid) else { continue };
            // A reuse may be reported late. Ranges that are already in a later era stay in it.
            let later = process.eras.overlapping(start..end).filter(|(_, other)| **other > era);
            let later = Vec::from_iter(later.map(|(addresses, &other)| (addresses, other)));
            for (addresses, era) in [(start..end, era)].into_iter().chain(later) {
                Rc::make_mut(&mut process.eras).insert(addresses.clone(), era);
                process.enter_era(dso, addresses, era);
            }
        }
    }
}
