//! Loads the eBPF program with one event's filter, and reads what it counts.

mod btf;
mod hook;
mod publish;
mod settings;

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use aya::maps::{CgroupArray, Map, MapData, RingBuf};
use aya::programs::{PerfEvent, Program, ProgramFd};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use log::{Level, Log, Metadata, Record, debug, info, log_enabled, trace};
use recorder_common::kernel::{DropCounters, Settings};
use recorder_common::names;
use zerocopy::IntoBytes;

pub use publish::Publisher;
pub use settings::{KernelTypes, knows_all_task_ids};

use super::cgroup::Hierarchy;
use super::cpus::CpuList;
use super::events::Spec;
use super::shared::SharedMemory;
use super::{limits, refusal};
use crate::filter::Filter;
use crate::filter::predicate::Predicate;

/// Built from recorder-ebpf by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("recorder.bpf.o");

#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub samples: u64,
    pub period: u64,
}

pub struct KernelFilter {
    /// Holds the hooks in place.
    _ebpf: Ebpf,
    program: ProgramFd,
    counters: SharedMemory,
    cpus: usize,
    /// The tables of names, if the filter has any, until the stage takes them.
    pub publisher: Option<Publisher>,
    /// Readable when a sample was left to userspace.
    pub nudges: RingBuf<MapData>,
    /// The stream of reasons for drops, under `-vv`.
    pub reasons: Option<EbpfLogger<Reasons>>,
}

impl KernelFilter {
    /// No other thread may be running.
    pub fn load(filter: &Filter, event: &Spec, types: &KernelTypes) -> Result<Self> {
        if !refusal::can_load_ebpf() {
            return Err(refusal::ebpf_privilege("--filter"));
        }
        let cpus = CpuList::possible()?.index_bound();
        let mut settings = settings::for_filter(filter, &event.attr, types)?;
        let subtrees = open_subtrees(filter, &mut settings)?;
        let tests_code = !(settings.code_facts | settings.stack_facts).is_empty();
        let hooked_function =
            tests_code.then(|| settings::for_hook(&mut settings, types)).flatten();
        let has_names = tests_code || !settings.comm_facts.is_empty();
        let name_words = if has_names { names::WORDS } else { 1 };
        let explains = log_enabled!(Level::Trace);
        let (level, log_bytes) = if explains { (u8::MAX, 1 << 20) } else { (0, 1) };
        let failed = || {
            format!(
                "the kernel refused the filter of `{}`; it needs CONFIG_BPF_EVENTS, and no user \
                 namespace, seccomp or lockdown policy in the way",
                event.name
            )
        };
        // aya would parse all of the kernel's BTF here, for 40 ms and 20 MB. The object has no use
        // for it, and aya does without when it cannot open the file.
        let mut ebpf = limits::without_new_descriptors(EbpfLoader::new)?
            .override_global("SETTINGS", settings.as_bytes(), true)
            .override_global("PROGRAM", filter.program().as_bytes(), true)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("DROPS", cpus)
            .map_max_entries("NAMES", name_words)
            .map_max_entries("AYA_LOGS", log_bytes)
            .load(OBJECT)
            .with_context(failed)?;
        let mut cgroups = CgroupArray::try_from(take_map(&mut ebpf, "CGROUPS")?)?;
        (0..).zip(&subtrees).try_for_each(|(index, dir)| cgroups.set(index, dir.as_fd(), 0))?;
        let program = load_program(&mut ebpf).with_context(failed)?;
        debug!("loaded the filter of {} into the kernel", event.name);

        let sees_mappings = tests_code && attach_hooks(&mut ebpf, hooked_function);
        let tables =
            has_names.then(|| map_array(&ebpf, "NAMES", name_words as usize * 8)).transpose()?;
        let reasons = explains.then(|| {
            let clauses = filter.clauses.iter().map(|clause| clause.text.clone()).collect();
            EbpfLogger::init_with_logger(&mut ebpf, Reasons { event: event.name.clone(), clauses })
        });
        Ok(Self {
            program,
            counters: map_array(&ebpf, "DROPS", cpus as usize * size_of::<DropCounters>())?,
            cpus: cpus as usize,
            publisher: tables.map(|tables| Publisher::new(tables, sees_mappings)),
            nudges: take_map(&mut ebpf, "NUDGES")?.try_into()?,
            reasons: reasons.transpose()?,
            _ebpf: ebpf,
        })
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    pub fn drops(&self) -> Drops {
        let sum = |offset: usize| {
            let of_cpu = |cpu| {
                self.counters.word(cpu * size_of::<DropCounters>() + offset).load(Ordering::Relaxed)
            };
            (0..self.cpus).map(of_cpu).sum()
        };
        Drops {
            samples: sum(offset_of!(DropCounters, samples)),
            period: sum(offset_of!(DropCounters, period)),
        }
    }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the eBPF object lacks {name}"))
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    ebpf.take_map(name).with_context(|| format!("the eBPF object lacks {name}"))
}

fn map_array(ebpf: &Ebpf, name: &str, len: usize) -> Result<SharedMemory> {
    let Some(Map::Array(map)) = ebpf.map(name) else { bail!("the eBPF object lacks {name}") };
    Ok(SharedMemory::map(map.fd().as_fd(), len)?)
}

/// The folder of each `cgroup under` test, which the kernel can answer for cgroup version 2.
fn open_subtrees(filter: &Filter, settings: &mut Settings) -> Result<Vec<File>> {
    let mut dirs = Vec::new();
    for (number, predicate) in filter.facts() {
        if let Predicate::Cgroup { path, subtree: true } = predicate
            && let hierarchy @ Hierarchy { is_legacy: false, .. } = Hierarchy::find()?
        {
            settings.cgroup_facts[dirs.len()] = number;
            settings.cgroup_facts_len += 1;
            dirs.push(hierarchy.open(path)?);
        }
    }
    Ok(dirs)
}

/// Returns whether the kernel will tell when a process's table goes stale.
fn attach_hooks(ebpf: &mut Ebpf, function: Option<u32>) -> bool {
    let attached = function.context("the kernel has no BTF").and_then(|id| hook::attach(ebpf, id));
    if let Err(error) = &attached {
        info!(
            "this kernel cannot tell eBPF of new mappings, so `dso`, `sym` and `stack` are settled in userspace, which costs more"
        );
        debug!("{error:#}");
    }
    attached.is_ok()
}

fn load_program(ebpf: &mut Ebpf) -> Result<ProgramFd> {
    let program: &mut PerfEvent = program(ebpf, "filter_sample")?.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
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
