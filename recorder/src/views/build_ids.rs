//! `buildid-list`: the binaries of a recording that have build ids.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::Result;

use crate::format::Header;
use crate::format::record::{Mode, Record};
use crate::format::sample::Sample;
use crate::format::side_band::{BuildId, SideBand};
use crate::machine::Machine;
use crate::pipeline::Consumer;
use crate::symbols::DsoId;
use crate::text::printable;

#[derive(Default)]
pub struct BuildIds {
    /// The path and build id of each binary in an MMAP record.
    mapped: BTreeSet<(Vec<u8>, BuildId)>,
    /// The DSOs that contain a sampled instruction or a stack frame.
    hit: BTreeSet<DsoId>,
}

impl Consumer for BuildIds {
    fn wants_stacks(&self, _event: usize) -> bool {
        true
    }

    fn sample(&mut self, _: &Header, machine: &mut Machine, sample: &Sample) -> Result<()> {
        let thread = machine.view(sample.pid, sample.tid);
        let addresses = [(sample.mode(), sample.ip)].into_iter().chain(sample.frames());
        self.hit.extend(addresses.map(|(mode, address)| thread.locate(mode, address).dso));
        Ok(())
    }

    fn record(&mut self, _: &Header, _: &mut Machine, record: Record) -> Result<()> {
        if let Some(SideBand::Mmap(map)) = SideBand::parse(record)
            && let Some(id) = map.identity.build_id()
        {
            // The kernel's path ends with a symbol name, as in `[kernel.kallsyms]_text`.
            let name = map.path.split_inclusive(|&byte| byte == b']' && map.mode == Mode::Kernel);
            self.mapped.extend(name.take(1).map(|name| (name.into(), id)));
        }
        Ok(())
    }
}

impl BuildIds {
    pub fn write(
        mut self,
        out: &mut impl Write,
        header: &Header,
        machine: &Machine,
        only_hit: bool,
    ) -> io::Result<()> {
        let hit = self.hit.iter().map(|&dso| &machine.symbols.dso(dso).description);
        if only_hit {
            self.mapped = hit.filter_map(|it| Some((it.path.clone(), it.build_id?))).collect();
        } else {
            self.mapped
                .extend(header.features.binaries.iter().map(|it| (it.path.clone(), it.build_id)));
        }
        self.mapped
            .iter()
            .try_for_each(|(path, id)| writeln!(out, "{:40} {}", id.to_string(), printable(path)))
    }
}
