//! Loads the eBPF program with one event's filter, and reads what it counts.

mod histograms;
mod hook;
mod loader;
pub mod relay;
mod settings;
mod tables;

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::{PerfEvent, Program, ProgramFd};
use aya_log::EbpfLogger;
use log::{Level, Log, Metadata, Record, debug, info, log_enabled, trace};
use recorder_common::aggregate::Histogram;
use recorder_common::kernel::{CpuState, Delivery, Settings};
use recorder_common::names;
use recorder_common::stack::SLOTS;
use zerocopy::IntoBytes;

pub use tables::NameTables;

use crate::filter::Filter;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::KernelTypes;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::PlannedEvent;

/// Built from recorder-ebpf by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("recorder.bpf.o");

#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub samples: u64,
    pub period: u64,
    /// Kept samples that could not be relayed, or whose stacks could not be sent.
    pub lost: u64,
}

pub struct KernelFilter {
    /// Holds the hooks in place.
    _ebpf: Ebpf,
    program: ProgramFd,
    states: SharedMemory,
    histograms: Option<SharedMemory>,
    relays: Array<MapData, i32>,
    couriers: Array<MapData, i32>,
    cpus: usize,
    /// Whether the kernel tells the program of new mappings.
    pub sees_mappings: bool,
    /// The tables of names, if the filter has any, until the pipeline takes them.
    pub tables: Option<NameTables>,
    /// Readable when a sample was left to userspace.
    pub nudges: RingBuf<MapData>,
    /// The stream of reasons for drops, under `-vv`.
    pub reasons: Option<EbpfLogger<Reasons>>,
}

impl KernelFilter {
    pub fn load(event: &PlannedEvent, types: &KernelTypes) -> Result<Self> {
        let (name, aggregates) = (&event.spec.name, event.delivery == Delivery::Aggregated);
        if !refusal::can_load_ebpf() {
            return Err(refusal::ebpf_privilege(if aggregates {
                "--aggregate"
            } else {
                "--filter"
            }));
        }
        let keep_all = Filter { texts: Vec::new(), clauses: Vec::new() };
        let filter = event.filter.as_ref().map_or(&keep_all, |placement| &placement.filter);
        let mut settings = settings::for_event(filter, event, types)?;
        let needs_hooks = aggregates || !(settings.code_facts | settings.stack_facts).is_empty();
        let hooked_function =
            needs_hooks.then(|| settings::for_hook(&mut settings, types)).flatten();
        let has_names = settings.has_names();
        let cpus = CpuList::possible()?.index_bound();
        let name_words = match (has_names, aggregates) {
            (true, _) => names::WORDS,
            (_, true) => names::KEYS.word(0, 0),
            _ => 1,
        };
        let sizes = [
            ("STATES", cpus),
            ("RELAYS", cpus),
            ("COURIERS", cpus),
            ("SENT_PAGES", if settings.copies_stacks != 0 { SLOTS as u32 * cpus } else { 1 }),
            ("NAMES", name_words),
            ("HISTOGRAMS", if aggregates { 2 * cpus } else { 1 }),
        ];
        let (mut ebpf, program) = load_object(filter, &settings, &sizes).with_context(|| {
            format!(
                "the kernel refused the program for `{name}`; it needs CONFIG_BPF_EVENTS, and no \
                 user namespace, seccomp or lockdown policy in the way"
            )
        })?;
        debug!("loaded the filter of {name} into the kernel");

        let sees_mappings = needs_hooks && attach_hooks(&mut ebpf, hooked_function, aggregates)?;
        let map = |name, entries: u32, entry_bytes: usize| {
            map_array(&ebpf, name, entries as usize * entry_bytes)
        };
        let (states, tables) = (
            map("STATES", cpus, size_of::<CpuState>())?,
            has_names.then(|| map("NAMES", name_words, 8)),
        );
        let histograms = aggregates.then(|| map("HISTOGRAMS", 2 * cpus, size_of::<Histogram>()));
        let reasons = log_enabled!(Level::Trace).then(|| {
            let clauses = filter.clauses.iter().map(|clause| clause.text.clone()).collect();
            EbpfLogger::init_with_logger(&mut ebpf, Reasons { event: name.clone(), clauses })
        });
        Ok(Self {
            program,
            states,
            histograms: histograms.transpose()?,
            relays: take_descriptors(&mut ebpf, "RELAYS")?,
            couriers: take_descriptors(&mut ebpf, "COURIERS")?,
            cpus: cpus as usize,
            sees_mappings,
            tables: tables.transpose()?.map(|memory| {
                NameTables::new(memory, sees_mappings, cpus, Clock(event.spec.attr.clock_id))
            }),
            nudges: take_map(&mut ebpf, "NUDGES")?.try_into()?,
            reasons: reasons.transpose()?,
            _ebpf: ebpf,
        })
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    pub fn set_relay(&mut self, cpu: u32, relay: &EventFd) -> Result<()> {
        Ok(self.relays.set(cpu, relay.as_fd().as_raw_fd(), 0)?)
    }

    pub fn set_courier(&mut self, cpu: u32, courier: &EventFd) -> Result<()> {
        Ok(self.couriers.set(cpu, courier.as_fd().as_raw_fd(), 0)?)
    }

    /// The word at `offset` in a CPU's [`CpuState`].
    fn state(&self, cpu: usize, offset: usize) -> &AtomicU64 {
        self.states.word(cpu * size_of::<CpuState>() + offset)
    }

    /// One CPU's part of [`Drops::lost`].
    pub fn unrelayed(&self, cpu: u32) -> u64 {
        self.state(cpu as usize, offset_of!(CpuState, lost)).load(Ordering::Relaxed)
    }

    pub fn drops(&self) -> Drops {
        let sum = |offset| {
            (0..self.cpus).map(|cpu| self.state(cpu, offset).load(Ordering::Relaxed)).sum()
        };
        Drops {
            samples: sum(offset_of!(CpuState, filtered)),
            period: sum(offset_of!(CpuState, filtered_period)),
            lost: sum(offset_of!(CpuState, lost)),
        }
    }
}

/// `sizes` gives the number of entries of some maps.
fn load_object(
    filter: &Filter,
    settings: &Settings,
    sizes: &[(&str, u32)],
) -> Result<(Ebpf, ProgramFd)> {
    let (level, log_bytes) = if log_enabled!(Level::Trace) { (u8::MAX, 1 << 20) } else { (0, 1) };
    let steps = filter.program();
    let mut loader = loader::without_kernel_btf();
    for &(map, entries) in sizes {
        loader.map_max_entries(map, entries);
    }
    let mut ebpf = loader
        .override_global("SETTINGS", settings.as_bytes(), true)
        .override_global("PROGRAM", steps.as_bytes(), true)
        .override_global(aya_log::LEVEL, &level, true)
        .map_max_entries("AYA_LOGS", log_bytes)
        .load(OBJECT)?;
    let name = if settings.is_plain() { "filter_numbers" } else { "filter_sample" };
    let program: &mut PerfEvent = program(&mut ebpf, name)?.try_into()?;
    program.load()?;
    let program = program.fd()?.try_clone()?;
    Ok((ebpf, program))
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"))
}

/// aya opens the events of such a map itself, but to the kernel it is an array of descriptors.
fn take_descriptors(ebpf: &mut Ebpf, name: &str) -> Result<Array<MapData, i32>> {
    let Map::PerfEventArray(map) = take_map(ebpf, name)? else {
        bail!("the eBPF object lacks {name}")
    };
    Ok(Map::Array(map).try_into()?)
}

fn map_array(ebpf: &Ebpf, name: &str, len: usize) -> Result<SharedMemory> {
    let Some(Map::Array(map)) = ebpf.map(name) else { bail!("the eBPF object lacks {name}") };
    Ok(SharedMemory::map(map.fd().as_fd(), len)?)
}

/// Returns whether the kernel will tell when a process's table goes stale.
fn attach_hooks(ebpf: &mut Ebpf, function: Option<u32>, is_required: bool) -> Result<bool> {
    const CAUSE: &str = "this kernel cannot tell eBPF of new mappings";
    let Err(error) = function.context("it has no BTF").and_then(|id| hook::attach(ebpf, id)) else {
        return Ok(true);
    };
    if is_required {
        bail!(
            "{CAUSE} ({}), so --aggregate could mix up programs; record without it",
            error.root_cause()
        );
    }
    info!("{CAUSE}, so `dso`, `sym` and `stack` are settled in userspace, which costs more");
    debug!("{error:#}");
    Ok(false)
}

/// Prints the program's messages, each of which starts with the number of the clause that failed.
pub struct Reasons {
    event: String,
    clauses: Vec<String>,
}

impl Log for Reasons {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let message = record.args().to_string();
        if let Some((number, sample)) = message.split_once(' ')
            && let Some(clause) =
                number.parse().ok().and_then(|number: usize| self.clauses.get(number))
        {
            trace!("dropped a sample of {} ({sample}): `{clause}` is false", self.event);
        }
    }

    fn flush(&self) {}
}
