//! Loads the eBPF program with one event's filter, and reads what it counts.

mod calls;
mod code;
mod histograms;
mod hook;
mod interpreters;
mod live;
mod loader;
pub mod probes;
mod reasons;
pub mod relay;
mod settings;
mod stopwatch;
mod tables;
mod wait_settings;

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::{PerfEvent, Program, ProgramFd};
use aya_log::EbpfLogger;
use log::{Level, debug, info, log_enabled};
use recorder_common::aggregate::Histogram;
use recorder_common::calls::Following;
use recorder_common::kernel::{CpuState, Delivery, Settings};
use recorder_common::names;
use recorder_common::python::Interpreter;
use recorder_common::stack::SLOTS;
use zerocopy::IntoBytes;

pub use calls::{CallReader, CallTable};
use hook::Watch;
pub use interpreters::InterpreterTable;
pub use live::LiveFilter;
use probes::{MAX_MEMBERS, Switch};
use reasons::{Reasons, clause_texts};
pub use stopwatch::{Lengths, NoResumeHook, Stopwatch};
pub use tables::NameTables;

use crate::filter::Filter;
use crate::format::attr::SampleType;
use crate::format::event_kind::EventKind;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::{KernelTypes, finds_mappings};
use crate::host::limits;
use crate::host::scheduler::Scheduler;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::PlannedEvent;
use crate::plan::capabilities::Capabilities;
use crate::symbols::sites::Role;

/// Built from recorder-ebpf by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("recorder.bpf.o");
static PORTABLE_OBJECT: &[u8] = aya::include_bytes_aligned!("portable.bpf.o");
static WAITS_OBJECT: &[u8] = aya::include_bytes_aligned!("waits.bpf.o");
static PORTABLE_WAITS_OBJECT: &[u8] = aya::include_bytes_aligned!("portable-waits.bpf.o");
static PROBES_OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");
static PORTABLE_PROBES_OBJECT: &[u8] = aya::include_bytes_aligned!("portable-probes.bpf.o");

#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub samples: u64,
    pub period: u64,
    /// Kept samples that could not be relayed, or whose stacks could not be sent.
    pub lost: u64,
    pub lost_period: u64,
}

/// The program that makes samples of a probe's hits.
pub struct Sampler {
    pub program: OwnedFd,
    pub switch: Switch,
    /// Holds the hooks in place.
    pub ebpf: Ebpf,
}

pub struct KernelFilter {
    /// For a perf event: its program, and what holds the hooks in place.
    program: Option<(ProgramFd, Ebpf)>,
    /// For waits, until the session takes it.
    pub stopwatch: Option<Stopwatch>,
    /// For a probe.
    pub sampler: Option<Sampler>,
    states: SharedMemory,
    histograms: Option<SharedMemory>,
    relays: Array<MapData, i32>,
    stack_outputs: Array<MapData, i32>,
    possible_cpus: u32,
    sampled_cpus: CpuList,
    /// Whether the program learns of new mappings.
    pub sees_mappings: bool,
    /// Whether it can look code up by its file.
    pub knows_files: bool,
    /// The tables of names, if the filter has any, until the pipeline takes them.
    pub tables: Option<NameTables>,
    /// If its filter can be changed.
    pub live: Option<LiveFilter>,
    /// If it reads Python's frames.
    pub interpreters: Option<Arc<InterpreterTable>>,
    /// Readable when a sample was left to userspace.
    pub miss_wakeups: RingBuf<MapData>,
    /// The stream of reasons for drops, under `-vv`.
    pub reasons: Option<EbpfLogger<Reasons>>,
    /// What those refer to.
    clauses: Arc<Mutex<Vec<String>>>,
}

impl KernelFilter {
    pub fn load(
        event: &PlannedEvent,
        calls: Option<&CallTable>,
        machine: &dyn Capabilities,
    ) -> Result<Self> {
        let (name, aggregates) = (&event.spec.name, event.delivery == Delivery::Aggregated);
        if !machine.may_use_ebpf() {
            return Err(refusal::ebpf_privilege(match aggregates {
                _ if event.spec.attr.event_kind().is_from_ebpf() => name,
                true => "--aggregate",
                false => "--filter",
            }));
        }
        let keep_all = Filter::default();
        let filter = event.filter.as_ref().map_or(&keep_all, |placement| &placement.filter);
        let settings = settings::for_event(filter, event, machine)?;
        let (cpus, sampled) = (CpuList::possible()?.index_bound(), event.cpus.len() as u32);
        let name_words = match (settings.has_names(), aggregates) {
            (true, _) => names::WORDS,
            (_, true) => names::KEYS.word(0, 0),
            _ => 1,
        };
        let (workspaces, interpreters) =
            if event.reads_python() { (sampled, InterpreterTable::PLACES) } else { (1, 1) };
        let sizes = vec![
            ("STATES", 2 * cpus),
            ("RELAYS", cpus),
            ("STACK_OUTPUTS", cpus),
            ("SENT_PAGES", if settings.copies_stacks != 0 { SLOTS as u32 * sampled } else { 1 }),
            ("PYTHON", workspaces),
            ("INTERPRETERS", interpreters),
            ("NAMES", name_words),
            ("HISTOGRAMS", if aggregates { 2 * sampled } else { 1 }),
        ];
        // Before Linux 5.11, maps and programs count as locked memory, even root's.
        if !machine.knows_fields(SampleType::CODE_PAGE_SIZE) {
            limits::lift_memory_lock();
        }
        let (types, refused) = (machine.types(), || refusal::program(name));
        let scheduler = event.timing.as_ref().map(|_| Scheduler::of_this_kernel());
        let mut ebpf = load_object(event, filter, &settings, sizes, scheduler.as_ref(), types)
            .with_context(refused)?;
        if let Some(calls) = calls.filter(|_| event.following != Following::Nothing) {
            calls.lend_to(&ebpf)?;
        }
        let watch = watch_mappings(&mut ebpf, filter, &settings, types)?;
        let map = |name, entries: u32, entry_bytes: usize| {
            map_array(&ebpf, name, entries as usize * entry_bytes)
        };
        let (states, tables) =
            (map("STATES", 2 * cpus, size_of::<CpuState>())?, map("NAMES", name_words, 8)?);
        for (rank, cpu) in (1..).zip(event.cpus.iter()) {
            for index in [cpu, cpus + cpu] {
                state(&states, index, offset_of!(CpuState, rank)).store(rank, Ordering::Relaxed);
            }
        }
        if watch == Some(Watch::Lock) {
            tables.word(8 * names::WATCHES_LOCKS as usize).store(1, Ordering::Relaxed);
        }
        let histograms = aggregates.then(|| map("HISTOGRAMS", 2 * sampled, size_of::<Histogram>()));
        let interpreters = (event.reads_python())
            .then(|| map("INTERPRETERS", interpreters, size_of::<Interpreter>()));
        let live_bytes = size_of::<recorder_common::live::LiveFilter>();
        let live = event.is_changeable.then(|| map("LIVE_FILTER", 1, live_bytes).map(LiveFilter));
        let live = live.transpose()?.inspect(|live| live.write(filter));
        let clauses = Arc::new(Mutex::new(clause_texts(filter)));
        let reasons = log_enabled!(Level::Trace).then(|| {
            let reasons = Reasons { event: name.clone(), clauses: Arc::clone(&clauses) };
            EbpfLogger::init_with_logger(&mut ebpf, reasons)
        });
        let mut loaded = Self {
            program: None,
            stopwatch: None,
            sampler: None,
            states,
            histograms: histograms.transpose()?,
            relays: take_descriptors(&mut ebpf, "RELAYS")?,
            stack_outputs: take_descriptors(&mut ebpf, "STACK_OUTPUTS")?,
            possible_cpus: cpus,
            sampled_cpus: event.cpus.clone(),
            sees_mappings: watch.is_some(),
            knows_files: settings.files.is_known(),
            tables: settings.has_names().then(|| {
                NameTables::new(tables, watch.is_some(), cpus, Clock(event.spec.attr.clock_id))
            }),
            live,
            clauses,
            interpreters: interpreters.transpose()?.map(|it| Arc::new(InterpreterTable(it))),
            miss_wakeups: take_map(&mut ebpf, "MISS_WAKEUPS")?.try_into()?,
            reasons: reasons.transpose()?,
        };
        if let Some((timing, scheduler)) = event.timing.as_ref().zip(scheduler) {
            let btf = types.btf().with_context(refused)?;
            let stopwatch = Stopwatch::attach(ebpf, timing, scheduler, cpus, btf);
            loaded.stopwatch = Some(stopwatch.with_context(refused)?);
        } else if event.spec.attr.event_kind() == EventKind::Probe {
            let program = probes::load_for_sites(&mut ebpf, Role::Sample).with_context(refused)?;
            loaded.sampler = Some(Sampler { program, switch: Switch::new(&ebpf)?, ebpf });
        } else {
            loaded.program =
                Some((load_program(&mut ebpf, &settings).with_context(refused)?, ebpf));
        }
        debug!("loaded the filter of {name} into the kernel");
        Ok(loaded)
    }

    /// See [`LiveFilter::write`].
    pub fn replace(&mut self, filter: &Filter) {
        self.reasons.iter_mut().for_each(|log| log.flush());
        *self.clauses.lock().unwrap_or_else(PoisonError::into_inner) = clause_texts(filter);
        self.live.iter().for_each(|live| live.write(filter));
    }

    /// The one to attach to the event.
    pub fn program(&self) -> Option<BorrowedFd<'_>> {
        self.program.as_ref().map(|(program, _)| program.as_fd())
    }

    pub fn set_relay(&mut self, cpu: u32, relay: &EventFd) -> Result<()> {
        Ok(self.relays.set(cpu, relay.as_fd().as_raw_fd(), 0)?)
    }

    pub fn set_stack_output(&mut self, cpu: u32, stack_output: &EventFd) -> Result<()> {
        Ok(self.stack_outputs.set(cpu, stack_output.as_fd().as_raw_fd(), 0)?)
    }

    /// The kernel nudges again only after this.
    pub fn consume_miss_wakeups(&mut self) {
        while self.miss_wakeups.next().is_some() {}
        for cpu in self.sampled_cpus.iter() {
            state(&self.states, cpu, offset_of!(CpuState, has_signalled_miss))
                .store(0, Ordering::Relaxed);
        }
    }

    /// One CPU's part of [`Drops::lost`].
    pub fn unrelayed(&self, cpu: u32) -> u64 {
        state(&self.states, cpu, offset_of!(CpuState, lost)).load(Ordering::Relaxed)
    }

    pub fn drops(&self) -> Drops {
        let sum = |offset| {
            (0..self.possible_cpus)
                .map(|cpu| state(&self.states, cpu, offset).load(Ordering::Relaxed))
                .sum()
        };
        Drops {
            samples: sum(offset_of!(CpuState, filtered)),
            period: sum(offset_of!(CpuState, filtered_period)),
            lost: sum(offset_of!(CpuState, lost)),
            lost_period: sum(offset_of!(CpuState, lost_period)),
        }
    }

    pub fn lost_wakers(&self) -> u64 {
        (self.possible_cpus..2 * self.possible_cpus).map(|index| self.unrelayed(index)).sum()
    }
}

/// The word at `offset` in a CPU's [`CpuState`].
fn state(states: &SharedMemory, cpu: u32, offset: usize) -> &AtomicU64 {
    states.word(cpu as usize * size_of::<CpuState>() + offset)
}

/// `sizes` gives the number of entries of some maps. Waits come with a `scheduler`.
fn load_object(
    event: &PlannedEvent,
    filter: &Filter,
    settings: &Settings,
    mut sizes: Vec<(&str, u32)>,
    scheduler: Option<&Scheduler>,
    types: &KernelTypes,
) -> Result<Ebpf> {
    let is_recent = || types.btf().is_some_and(finds_mappings);
    let (level, log_bytes) = if log_enabled!(Level::Trace) { (u8::MAX, 1 << 20) } else { (0, 1) };
    let steps = filter.program();
    let of_waits;
    let mut loader = loader::without_kernel_btf();
    let object = if let Some((timing, scheduler)) = event.timing.as_ref().zip(scheduler) {
        let cpus = CpuList::possible()?.index_bound();
        let found = types
            .btf()
            .and_then(|btf| wait_settings::for_event(event, timing, &steps, scheduler, cpus, btf));
        of_waits = found.context("its BTF does not describe the scheduler as expected")?;
        loader.override_global("WAIT_SETTINGS", of_waits.as_bytes(), true);
        sizes.extend([
            ("THREADS", timing.room as u32),
            ("WANTED", timing.most_ids as u32),
            ("WAIT_CPUS", cpus),
        ]);
        if is_recent() { WAITS_OBJECT } else { PORTABLE_WAITS_OBJECT }
    } else if event.spec.attr.event_kind() == EventKind::Probe {
        sizes.push(("MEMBERS", MAX_MEMBERS));
        if is_recent() { PROBES_OBJECT } else { PORTABLE_PROBES_OBJECT }
    } else if settings.is_plain() || !is_recent() {
        // The program for numbers is the same in both, and then the kernel's BTF need not be read.
        PORTABLE_OBJECT
    } else {
        OBJECT
    };
    for (map, entries) in sizes {
        loader.map_max_entries(map, entries);
    }
    Ok(loader
        .override_global("SETTINGS", settings.as_bytes(), true)
        .override_global("PROGRAM", steps.as_bytes(), true)
        .override_global(aya_log::LEVEL, &level, true)
        .map_max_entries("AYA_LOGS", log_bytes)
        .load(object)?)
}

fn load_program(ebpf: &mut Ebpf, settings: &Settings) -> Result<ProgramFd> {
    let name = if settings.is_plain() { "filter_numbers" } else { "filter_sample" };
    let program: &mut PerfEvent = program(ebpf, name)?.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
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

/// `None` if that is not needed, or the kernel has no way.
fn watch_mappings(
    ebpf: &mut Ebpf,
    filter: &Filter,
    settings: &Settings,
    types: &KernelTypes,
) -> Result<Option<Watch>> {
    const CAUSE: &str = "this kernel cannot tell eBPF of new mappings";
    let is_required = settings.delivery == Delivery::Aggregated;
    if !is_required && !settings.tested.needs_mappings() {
        return Ok(None);
    }
    let btf = types.btf().filter(|_| settings.changes.start_time != 0).context("it has no BTF");
    let has_lock_count = settings.changes.lock_sequence != 0;
    match btf.and_then(|btf| hook::watch(ebpf, btf.function_id(hook::FUNCTION), has_lock_count)) {
        Ok(watch) => Ok(Some(watch)),
        Err(error) if is_required => bail!(
            "{CAUSE} ({}), so --aggregate could mix up programs; record without it",
            error.root_cause()
        ),
        Err(error) => {
            let terms = if settings.files.is_known() {
                "`stack` is"
            } else {
                "`dso`, `sym` and `stack` are"
            };
            if settings::tested_by(filter).needs_mappings() {
                info!("{CAUSE}, so {terms} settled in userspace, which costs more");
            }
            debug!("{error:#}");
            Ok(None)
        }
    }
}
