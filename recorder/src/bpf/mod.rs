//! Loads the eBPF object for one event with that event's filter, and reads what its programs count.

pub mod allocations;
mod calls;
mod code;
mod histograms;
mod hook;
mod interpreters;
mod iterator;
pub mod labels;
mod live;
mod loader;
pub mod objects;
mod on_cpus;
pub mod probes;
mod reasons;
pub mod relay;
pub mod settings;
mod tables;
mod uprobe_links;

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail};
use aya::Ebpf;
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::{Program, ProgramFd, RawTracePoint};
use aya_log::EbpfLogger;
use log::{Level, debug, info, log_enabled};
use recorder_common::aggregate::Histogram;
use recorder_common::interpreter::Interpreter;
use recorder_common::kernel::{CpuState, Delivery, Settings};
use recorder_common::names;
use recorder_common::stack::SLOTS;
use zerocopy::IntoBytes;

pub use calls::{CallEditor, CallReader, CallTable, LabelledReport, ProbedProcesses};
pub use code::ProgramSymbols;
use hook::Watch;
pub use hook::attach_to_tracepoint;
pub use interpreters::InterpreterTable;
pub use iterator::{load_task_iterator, run_task_iterator};
pub use live::LiveFilter;
pub use objects::Object;
use objects::TrimFrames;
pub use on_cpus::TargetTester;
use reasons::{DropLogger, clause_texts};
pub use tables::NameTables;
use uprobe_links::MapNumbers;

use self::labels::{KernelLabelTests, LabelMaps};
use crate::filter::Filter;
use crate::format::attr::SampleType;
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::host::kernel_types::KernelTypes;
use crate::host::limits;
use crate::perf::event::EventFd;
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::PlannedEvent;
use crate::plan::capabilities::Capabilities;

/// What an event's program has dropped or lost, summed over all CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    /// The samples that the filter dropped, and their summed period.
    pub samples: u64,
    pub period: u64,
    /// Kept samples that could not be relayed, or whose stacks could not be sent.
    pub lost: u64,
    pub lost_period: u64,
}

/// The part of an event's eBPF object that all sources share: its filter, counters and tables.
pub struct KernelFilter {
    /// The program to attach to the event's descriptors. `None` if the source's programs run
    /// elsewhere.
    pub event_program: Option<ProgramFd>,
    trim_kernel_frames: Option<TrimFrames>,
    map_numbers: MapNumbers,
    states: SharedMemory,
    histograms: Option<SharedMemory>,
    relays: Array<MapData, i32>,
    stack_outputs: Array<MapData, i32>,
    /// `None` unless the program may look at the side-band rings.
    side_band_rings: Option<Array<MapData, i32>>,
    possible_cpus: u32,
    sampled_cpus: CpuList,
    /// Whether the program learns of new mappings.
    pub sees_mappings: bool,
    /// Whether it can look code up by its file.
    pub knows_files: bool,
    /// The name tables, if the filter tests names, until the pipeline takes them.
    pub tables: Option<NameTables>,
    /// Set if the filter can be changed.
    pub live: Option<LiveFilter>,
    /// Set if the program reads labels.
    label_tests: Option<KernelLabelTests>,
    /// Set if the program reads interpreted frames.
    pub interpreters: Option<Arc<InterpreterTable>>,
    /// Readable when the program has passed a sample to userspace because its tables lack a name.
    pub miss_wakeups: RingBuf<MapData>,
    /// The stream of reasons for drops, under `-vv`.
    pub reasons: Option<EbpfLogger<DropLogger>>,
    /// The text of each clause. The messages in `reasons` refer to clauses by number.
    clauses: Arc<Mutex<Vec<String>>>,
}

impl KernelFilter {
    /// Makes an object's maps, with the event's filter in place. The object's programs are left
    /// for its source to load.
    pub fn load(
        event: &PlannedEvent,
        mut object: Object,
        (calls, labels): (Option<&CallTable>, Option<&LabelMaps>),
        machine: &dyn Capabilities,
    ) -> Result<(Self, Ebpf)> {
        let name = &event.spec.name;
        let aggregates = event.delivery == Delivery::Aggregated;
        let keep_all = Filter::default();
        let filter = event.filter.as_ref().map_or(&keep_all, |placement| &placement.filter);
        let cpus = CpuList::possible()?.index_bound();
        let sampled = event.cpus.len() as u32;
        let name_words = if object.settings.has_names() {
            names::WORDS
        } else if aggregates {
            // Histogram keys need only the entries of processes, which come before the keys.
            names::KEYS.word(0, 0)
        } else {
            1
        };
        let (workspaces, interpreters) =
            if event.reads_interpreters() { (sampled, InterpreterTable::ENTRIES) } else { (1, 1) };
        object.map_sizes.extend([
            ("STATES", 2 * cpus),
            ("RELAYS", cpus),
            ("SIDE_BAND_RINGS", cpus),
            ("STACK_OUTPUTS", cpus),
            (
                "SENT_PAGES",
                if object.settings.copies_stacks != 0 { SLOTS as u32 * sampled } else { 1 },
            ),
            ("WALKS", workspaces),
            ("INTERPRETERS", interpreters),
            ("NAMES", name_words),
            ("HISTOGRAMS", if aggregates { 2 * sampled } else { 1 }),
        ]);
        // Before Linux 5.11, maps and programs count as locked memory, even root's.
        if !machine.supports_fields(SampleType::CODE_PAGE_SIZE) {
            limits::raise_memlock_limit();
        }
        let mut ebpf = load_object(&object, filter).with_context(|| refusal::program(name))?;
        let map_numbers = MapNumbers::of(&ebpf);
        if let Some(calls) = calls
            && event.following.is_on()
        {
            calls.share_with(&ebpf)?;
        }
        let label_tests =
            labels.map(|it| it.share_with(&ebpf).and(KernelLabelTests::new(&ebpf, filter)));
        let settings = &object.settings;
        let watch = watch_mappings(&mut ebpf, filter, settings, machine.types())?;
        let map = |name, entries: u32, entry_bytes: usize| {
            map_array(&ebpf, name, entries as usize * entry_bytes)
        };
        let states = map("STATES", 2 * cpus, size_of::<CpuState>())?;
        let tables = map("NAMES", name_words, 8)?;
        for (rank, cpu) in (1..).zip(event.cpus.iter()) {
            for index in [cpu, cpus + cpu] {
                state(&states, index, offset_of!(CpuState, rank)).store(rank, Ordering::Relaxed);
            }
        }
        if watch == Some(Watch::Lock) {
            tables.word(8 * names::WATCHES_LOCKS as usize).store(1, Ordering::Relaxed);
        }
        let histograms = aggregates.then(|| map("HISTOGRAMS", 2 * sampled, size_of::<Histogram>()));
        let interpreters = (event.reads_interpreters())
            .then(|| map("INTERPRETERS", interpreters, size_of::<Interpreter>()));
        let live_bytes = size_of::<recorder_common::live::LiveFilter>();
        let live = event.is_changeable.then(|| map("LIVE_FILTER", 1, live_bytes).map(LiveFilter));
        let live = live.transpose()?.inspect(|live| live.write(filter));
        let clauses = Arc::new(Mutex::new(clause_texts(filter)));
        let reasons = log_enabled!(Level::Trace).then(|| {
            let reasons = DropLogger { event: name.clone(), clauses: Arc::clone(&clauses) };
            EbpfLogger::init_with_logger(&mut ebpf, reasons)
        });
        let loaded = Self {
            event_program: None,
            trim_kernel_frames: object.trim_kernel_frames,
            map_numbers,
            states,
            histograms: histograms.transpose()?,
            relays: take_descriptors(&mut ebpf, "RELAYS")?,
            stack_outputs: take_descriptors(&mut ebpf, "STACK_OUTPUTS")?,
            side_band_rings: (settings.changes.lock_sequence != 0)
                .then(|| take_descriptors(&mut ebpf, "SIDE_BAND_RINGS"))
                .transpose()?,
            possible_cpus: cpus,
            sampled_cpus: event.cpus.clone(),
            sees_mappings: watch.is_some(),
            knows_files: settings.files.is_known(),
            tables: settings.has_names().then(|| {
                NameTables::new(tables, watch.is_some(), cpus, Clock(event.spec.attr.clock_id))
            }),
            live,
            label_tests: label_tests.transpose()?,
            clauses,
            interpreters: interpreters.transpose()?.map(|it| Arc::new(InterpreterTable(it))),
            miss_wakeups: take_map(&mut ebpf, "MISS_WAKEUPS")?.try_into()?,
            reasons: reasons.transpose()?,
        };
        Ok((loaded, ebpf))
    }

    /// Replaces a changeable filter. See [`LiveFilter::write`] for when that is allowed.
    pub fn replace(&mut self, filter: &Filter) {
        if let Some(log) = &mut self.reasons {
            log.flush();
        }
        *self.clauses.lock().unwrap_or_else(PoisonError::into_inner) = clause_texts(filter);
        if let Some(live) = &self.live {
            live.write(filter);
            self.label_tests.iter().for_each(|tests| tests.write(filter));
        }
    }

    pub fn set_relay(&mut self, cpu: u32, relay: &EventFd) -> Result<()> {
        Ok(self.relays.set(cpu, relay.as_fd().as_raw_fd(), 0)?)
    }

    pub fn set_stack_output(&mut self, cpu: u32, stack_output: &EventFd) -> Result<()> {
        Ok(self.stack_outputs.set(cpu, stack_output.as_fd().as_raw_fd(), 0)?)
    }

    /// Must be called for every side-band ring before sampling starts.
    pub fn set_side_band_ring(&mut self, cpu: u32, owner: &EventFd) -> Result<()> {
        let Some(rings) = &mut self.side_band_rings else { return Ok(()) };
        Ok(rings.set(cpu, owner.as_fd().as_raw_fd(), 0)?)
    }

    /// Empties the ring of miss wakeups. A CPU that has sent one sends no other until this is
    /// called.
    pub fn consume_miss_wakeups(&mut self) {
        while self.miss_wakeups.next().is_some() {}
        for cpu in self.sampled_cpus.iter() {
            state(&self.states, cpu, offset_of!(CpuState, has_signalled_miss))
                .store(0, Ordering::Relaxed);
        }
    }

    /// One CPU's part of [`Drops::lost`].
    pub fn lost_on_cpu(&self, cpu: u32) -> u64 {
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
        (self.possible_cpus..2 * self.possible_cpus).map(|index| self.lost_on_cpu(index)).sum()
    }
}

/// The word at `offset` in a CPU's [`CpuState`].
fn state(states: &SharedMemory, cpu: u32, offset: usize) -> &AtomicU64 {
    states.word(cpu as usize * size_of::<CpuState>() + offset)
}

fn load_object(object: &Object, filter: &Filter) -> Result<Ebpf> {
    let (level, log_bytes) = if log_enabled!(Level::Trace) { (u8::MAX, 1 << 20) } else { (0, 1) };
    let steps = filter.program();
    let mut loader = loader::without_kernel_btf();
    for &(map, entries) in &object.map_sizes {
        loader.map_max_entries(map, entries);
    }
    for &(name, value) in &object.globals {
        loader.override_global(name, value, true);
    }
    Ok(loader
        .override_global("SETTINGS", object.settings.as_bytes(), true)
        .override_global("PROGRAM", steps.as_bytes(), true)
        .override_global(aya_log::LEVEL, &level, true)
        .map_max_entries("AYA_LOGS", log_bytes)
        // aya creates task storage, but has no type for it.
        .allow_unsupported_maps()
        .load(object.code)?)
}

pub fn attach_raw_tracepoint(ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> Result<()> {
    let program: &mut RawTracePoint = program(ebpf, name)?.try_into()?;
    program.load()?;
    program.attach(tracepoint).map(drop).with_context(|| format!("cannot hook {tracepoint}"))
}

pub fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"))
}

/// Takes a perf event array, to be filled with our own descriptors. aya's type for such a map opens
/// the events itself, but to the kernel the map is just an array of descriptors.
fn take_descriptors(ebpf: &mut Ebpf, name: &str) -> Result<Array<MapData, i32>> {
    let Map::PerfEventArray(map) = take_map(ebpf, name)? else {
        bail!("the eBPF object lacks {name}")
    };
    Ok(Map::Array(map).try_into()?)
}

/// Maps the first `len` bytes of an array map into this process.
pub fn map_array(ebpf: &Ebpf, name: &str, len: usize) -> Result<SharedMemory> {
    let Some(Map::Array(map)) = ebpf.map(name) else { bail!("the eBPF object lacks {name}") };
    Ok(SharedMemory::map(map.fd().as_fd(), len)?)
}

/// Has the program learn of new mappings. `None` if it has no need to, or the kernel offers no way.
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
    let btf = match types.btf() {
        Some(btf) if settings.changes.start_time != 0 => Ok(btf),
        _ => Err(anyhow!("it has no BTF")),
    };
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
                info!("{CAUSE}, so {terms} tested in userspace, which costs more");
            }
            debug!("{error:#}");
            Ok(None)
        }
    }
}
