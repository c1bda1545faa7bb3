//! Searches a binary for a sampler's probes, or else for an allocator, and notes what it shows about
//! memory that will not be seen.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use recorder_common::allocations::{INTERVAL_VARIABLE, Operands};
use recorder_common::kernel::Architecture;
use recorder_common::labels::path;

use super::own_heaps::{self, OwnHeap};
use crate::bpf::allocations::OperandTable;
use crate::format::Pid;
use crate::format::heap::{HeapFigure, HeapFigures};
use crate::label::arguments::Arguments;
use crate::label::{Expression, Form};
use crate::plan::options::{Options, Tasks};
use crate::source::files::{self, FileVersion, MappedFile, ProcessCode};
use crate::symbols::sites::{HeapRole, Marker, Role, Site, SiteFinder};

const MAX_RUNTIME_BINARIES: usize = 64;
const PROVIDER: &str = "otel_memory";
/// The symbol by which our own sampler says that its probe also has the return address.
const OWN_SAMPLER: &str = "RECORDER_SAMPLER_1";

/// The figures that the prober's thread has for the ledger.
#[derive(Clone, Default)]
pub struct Findings(Arc<Mutex<HeapFigures>>);

impl Findings {
    fn lock(&self) -> MutexGuard<'_, HeapFigures> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, figure: HeapFigure) {
        self.lock().add(figure, 1);
    }

    pub(super) fn take(&self) -> HeapFigures {
        std::mem::take(&mut *self.lock())
    }
}

fn is_marker(marker: &Marker, name: &str) -> bool {
    marker.provider == PROVIDER && marker.name == name
}

/// Whether a program, or a library that it starts with, has a sampler.
pub fn has_sampler(program: &Path) -> bool {
    let mut binaries = files::of_program(program).into_iter().filter_map(|file| file.search());
    binaries.any(|binary| binary.markers().iter().any(|marker| is_marker(marker, "alloc")))
}

pub struct AllocatorSearch {
    operands: OperandTable,
    follows_frees: bool,
    /// If so, only samplers are probed: probes on every process's `malloc` would stall the host.
    pub is_system_wide: bool,
    /// Set if `--alloc-interval` was given for processes whose samplers have read theirs already.
    is_too_late_for_interval: bool,
    /// The sampler that a command will preload.
    pub preloaded: Option<PathBuf>,
    pub findings: Findings,
    /// Whether any binary so far imports an allocator's own interface, exports one, and is a sampler.
    signs_of_unseen_frees: [bool; 3],
    /// The first binaries with a runtime whose own heap a process can turn off.
    optional_heaps: Vec<(FileVersion, &'static OwnHeap)>,
}

impl AllocatorSearch {
    pub fn new(
        operands: OperandTable,
        follows_frees: bool,
        options: &Options,
        preloaded: Option<&Path>,
    ) -> Self {
        let target = &options.target;
        Self {
            operands,
            follows_frees,
            is_system_wide: matches!(target.tasks, Tasks::All) && target.cgroups.is_empty(),
            is_too_late_for_interval: options.alloc_interval.is_some()
                && !matches!(target.tasks, Tasks::Command),
            preloaded: preloaded.map(Path::to_owned),
            findings: Findings::default(),
            signs_of_unseen_frees: [false; 3],
            optional_heaps: Vec::new(),
        }
    }

    pub fn sites_in(&mut self, file: &MappedFile, binary: &SiteFinder) -> Result<Vec<Site>> {
        let markers = binary.markers();
        let is_sampler = markers.iter().any(|marker| is_marker(marker, "alloc"));
        self.look_for_unseen_frees(binary, is_sampler);
        if is_sampler {
            return self.sampler_sites(binary, &markers);
        } else if self.is_system_wide {
            return Ok(Vec::new());
        }
        for heap in own_heaps::ALL.iter().filter(|heap| binary.exports(heap.export)) {
            if heap.is_used_by.is_none() {
                self.findings.note(heap.figure);
            } else if self.optional_heaps.len() < MAX_RUNTIME_BINARIES {
                self.optional_heaps.push((file.version, heap));
            }
        }
        let image = binary.image();
        if image.is_go() {
            self.findings.note(HeapFigure::Go);
        }
        let sites = binary.allocator_sites(self.follows_frees)?;
        let is_static = image.is_program() && !image.has_section(".interp");
        ensure!(
            !sites.is_empty() || !is_static || image.is_go() || image.has_section(".symtab"),
            "it is static and stripped, so its malloc cannot be found; keep its symbols, or link it \
             dynamically"
        );
        Ok(sites)
    }

    /// The process's binaries must have been searched.
    pub fn look_at_process(&self, pid: Pid, code: &ProcessCode) {
        for (version, heap) in &self.optional_heaps {
            if code.mappings.iter().any(|it| it.version == *version)
                && heap.is_used_by.is_some_and(|is_used_by| is_used_by(pid))
            {
                self.findings.note(heap.figure);
            }
        }
    }

    fn look_for_unseen_frees(&mut self, binary: &SiteFinder, is_sampler: bool) {
        let (before, [imports, exports]) = (self.signs_of_unseen_frees, binary.has_own_interface());
        self.signs_of_unseen_frees =
            [before[0] | imports, before[1] | exports, before[2] | is_sampler];
        if self.signs_of_unseen_frees == [true; 3] && before != [true; 3] {
            self.findings.note(HeapFigure::OwnInterface);
        }
    }

    fn sampler_sites(&mut self, binary: &SiteFinder, markers: &[Marker]) -> Result<Vec<Site>> {
        ensure!(
            !self.is_too_late_for_interval,
            "its sampler has an interval already; drop --alloc-interval, or start the process with {}",
            INTERVAL_VARIABLE.to_string_lossy()
        );
        ensure!(
            !self.follows_frees || markers.iter().any(|marker| is_marker(marker, "free")),
            "it has the probe {PROVIDER}:alloc but no {PROVIDER}:free, so every block would look like \
             a leak; record with --allocs"
        );
        let mut sites = Vec::new();
        for marker in markers {
            let (role, count) = if is_marker(marker, "alloc") {
                (HeapRole::SampledAlloc, 3)
            } else if is_marker(marker, "free") && self.follows_frees {
                (HeapRole::SampledFree, 1)
            } else {
                continue;
            };
            let plain = Site::at(marker.offset, Role::Heap(role), marker.trap);
            let mut site = Site { semaphore: marker.semaphore, ..plain };
            self.operands.publish(&mut site, operands_of(binary, marker, count)?)?;
            sites.push(site);
        }
        Ok(sites)
    }
}

/// The first `count` arguments of a probe, and where its caller is.
fn operands_of(binary: &SiteFinder, marker: &Marker, count: usize) -> Result<Operands> {
    let address = binary.image().address_of(marker.offset).context("its probe is in no segment")?;
    let arguments =
        Arguments::Marker { variables: &binary.variables(), address, list: &marker.arguments };
    let mut operands = Operands::default();
    for (number, operand) in operands.iter_mut().enumerate().take(count) {
        let form = Form::Number { value: Expression::Argument(number), is_hex: false };
        *operand = arguments.compile(&form)?.value;
    }
    // The indexes in `pt_regs` of the fourth argument, and of the instruction pointer.
    let (register, addend) = match binary.exports(OWN_SAMPLER) {
        true => (Architecture::NATIVE.choose(11, 3), u64::MAX),
        false => (Architecture::NATIVE.choose(16, 32), 0),
    };
    operands[3] = path::Path {
        start: path::start::REGISTER,
        register: register as u8,
        addend,
        ..path::Path::default()
    };
    Ok(operands)
}
