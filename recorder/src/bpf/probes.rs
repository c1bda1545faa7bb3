//! Loads and controls the programs that run on probes. `source::probes` attaches them.

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData};
use aya::programs::{TracePoint, UProbe};
use recorder_common::calls::Following;
use recorder_common::kernel::{Architecture, ChangeLayout, Settings};
use recorder_common::probes::{
    COST_SLOTS, HitCounts, ProbeControl, ProbeSettings, ThreadCost, Trap,
};
use recorder_common::waits::WHOLE_PROCESS;
use rustix::io::Errno;
use rustix::process::Resource;
use zerocopy::IntoBytes;

use super::allocations::{FreeRing, OperandTable};
use super::labels::{LabelMaps, label_settings};
use super::settings::{change_layout, for_probes, task_layout};
use super::uprobe_links::{self, LinkPrograms, MapNumbers};
use super::{
    KernelFilter, Object, ProgramSymbols, attach_raw_tracepoint, loader, map_array, objects,
    program, settings, take_map,
};
use crate::format::{Pid, Tid};
use crate::host::cpus::CpuList;
use crate::host::kernel_types::pid_namespace;
use crate::host::{limits, sys};
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::perf::uprobe::Uprobes;
use crate::plan::PlannedEvent;
use crate::plan::capabilities::Capabilities;
use crate::symbols::sites::{HeapRole, Role, Site};

/// The most entries that [`Members`] holds. A forked process can have two.
const MAX_MEMBERS: u32 = 1 << 15;

const NEEDS_BTF: &str =
    "probes need the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF";

fn probe_settings(machine: &dyn Capabilities) -> Result<ProbeSettings> {
    machine.types().btf().and_then(for_probes).context(NEEDS_BTF)
}

/// Makes instances of the probes' eBPF object that take no samples.
#[derive(Clone)]
pub(super) struct ObjectMaker {
    pub settings: Settings,
    probe_settings: ProbeSettings,
    code: &'static [u8],
    pub labels: Option<Arc<LabelMaps>>,
}

impl ObjectMaker {
    pub fn new(following: Following, machine: &dyn Capabilities) -> Result<Self> {
        let btf = machine.types().btf();
        let task = btf.and_then(task_layout).context(NEEDS_BTF)?;
        let settings = Settings {
            architecture: Architecture::NATIVE,
            pid_namespace: pid_namespace().unwrap_or_default(),
            following,
            task,
            changes: btf.and_then(change_layout).unwrap_or(ChangeLayout::UNKNOWN),
            ..Settings::NOTHING
        };
        limits::raise_memlock_limit();
        let code = objects::PROBES.best_for(machine.types());
        Ok(Self { settings, probe_settings: probe_settings(machine)?, code, labels: None })
    }

    /// Makes the objects read the labels of calls.
    pub fn read_labels(
        &mut self,
        labels: &Arc<LabelMaps>,
        machine: &dyn Capabilities,
    ) -> Result<()> {
        self.settings.labels = label_settings(&labels.plan, true, machine.types().btf())?;
        self.labels = Some(Arc::clone(labels));
        Ok(())
    }

    /// The maps that `map_sizes` does not list get one entry.
    pub fn make(&self, map_sizes: &[(&str, u32)]) -> Result<Ebpf> {
        let mut loader = loader::without_kernel_btf();
        for &(map, entries) in map_sizes {
            loader.map_max_entries(map, entries);
        }
        let ebpf = loader
            .override_global("SETTINGS", self.settings.as_bytes(), true)
            .override_global("PROBE_SETTINGS", self.probe_settings.as_bytes(), true)
            .map_max_entries("AYA_LOGS", 1)
            .map_max_entries("HIT_COUNTS", CpuList::possible()?.index_bound())
            .load(self.code)?;
        self.labels.iter().try_for_each(|labels| labels.share_with(&ebpf))?;
        Ok(ebpf)
    }

    /// For an object that this has made.
    pub fn programs(&self, ebpf: Ebpf, members: Option<&Members>) -> Result<ProbePrograms> {
        let maps = MapNumbers::of(&ebpf);
        ProbePrograms::new(self.code, &maps, ebpf, &self.probe_settings, members)
    }
}

pub(super) fn map_fd<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    match ebpf.map(name) {
        Some(
            Map::HashMap(map)
            | Map::LruHashMap(map)
            | Map::RingBuf(map)
            | Map::Array(map)
            | Map::PerCpuArray(map)
            | Map::PerfEventArray(map),
        ) => Ok(map.fd().as_fd()),
        _ => bail!("the eBPF object lacks {name}"),
    }
}

/// Makes an object use `shared` as its map `name`. None of the object's programs may be loaded yet.
///
/// aya can share a map only by pinning it in a file system. But until a program is loaded, its code
/// refers to maps by descriptor number, so `dup3` can point that number at another map.
pub(super) fn replace_map(ebpf: &Ebpf, name: &str, shared: BorrowedFd) -> Result<()> {
    Ok(sys::redirect(map_fd(ebpf, name)?, shared)?)
}

/// Whose threads a probe fires in.
#[derive(Clone, Copy, Debug)]
pub enum Reach {
    AllProcesses,
    /// The same, but only for the target. See [`ProbeControl::is_shared`].
    Shared,
    /// One process, for as long as this thread of it lives.
    Process(Pid, Tid),
}

/// The programs of one event or one subject of `--calls`. Each is loaded when it is first needed.
pub struct ProbePrograms {
    ebpf: Ebpf,
    /// `None` if the kernel has no links of uprobes.
    for_links: Option<LinkPrograms>,
    has_cookies: bool,
    pub switch: Arc<ProbeSwitch>,
}

fn program_name(role: Role, reach: Reach) -> String {
    let name = match role {
        Role::Return => "leave_by_return",
        Role::ReturnAfterJump => "leave_after_jump",
        Role::Jump => "leave_by_jump",
        Role::Catch => "catch",
        Role::End => "end_at_marker",
        Role::Start => "start_at_marker",
        Role::Entry => "enter",
        Role::EntryOrLoop => "enter_or_loop",
        Role::WholeCall => "enter_and_leave",
        Role::Sample => "sample_hit",
        Role::Hold => "hold_command",
        Role::Heap(HeapRole::SampledFree) => "sampled_free",
        Role::Heap(HeapRole::SampledAlloc) => "sampled_alloc",
        Role::Heap(HeapRole::Free) => "enter_free",
        Role::Heap(HeapRole::Return) => "leave_allocator",
        Role::Heap(HeapRole::Jump) => "clear_block",
        Role::Heap(HeapRole::Realloc) => "enter_realloc",
        Role::Heap(HeapRole::Malloc) => "enter_malloc",
        Role::Heap(HeapRole::Calloc) => "enter_calloc",
        Role::Heap(HeapRole::Memalign) => "enter_memalign",
        Role::Heap(HeapRole::PosixMemalign) => "enter_posix_memalign",
    };
    if matches!(reach, Reach::Shared) { format!("shared_{name}") } else { name.into() }
}

/// Raises the limit on open files if `open` needs that.
fn open_probe(open: impl Fn() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    open().or_else(|errno| match errno {
        Errno::MFILE if limits::raise(Resource::Nofile, "open files") => open(),
        _ => Err(errno),
    })
}

impl ProbePrograms {
    /// For a probe that is an event. `load` makes the maps of an object.
    pub fn of_event(
        event: &PlannedEvent,
        members: Option<&Members>,
        machine: &dyn Capabilities,
        load: impl FnOnce(Object) -> Result<(KernelFilter, Ebpf)>,
    ) -> Result<(KernelFilter, Self)> {
        let (code, probe_settings) =
            (objects::PROBES.best_for(machine.types()), probe_settings(machine)?);
        let (filter, ebpf) = load(Object {
            map_sizes: vec![("HIT_COUNTS", CpuList::possible()?.index_bound())],
            globals: vec![("PROBE_SETTINGS", probe_settings.as_bytes())],
            ..Object::new(code, settings::for_event(event, machine)?)
        })?;
        let programs = Self::new(code, &filter.map_numbers, ebpf, &probe_settings, members)?;
        Ok((filter, programs))
    }

    fn new(
        code: &[u8],
        maps: &MapNumbers,
        ebpf: Ebpf,
        settings: &ProbeSettings,
        members: Option<&Members>,
    ) -> Result<Self> {
        if let Some(members) = members {
            replace_map(&ebpf, "MEMBERS", members.fd.as_fd())?;
        }
        let possible_cpus = CpuList::possible()?.index_bound() as usize;
        let switch = Arc::new(ProbeSwitch {
            control: map_array(&ebpf, "PROBE_CONTROL", size_of::<ProbeControl>())?,
            counts: map_array(&ebpf, "HIT_COUNTS", possible_cpus * size_of::<HitCounts>())?,
        });
        let for_links = uprobe_links::ARE_SUPPORTED.then(|| LinkPrograms::new(code, maps));
        let has_cookies = settings.has_cookies != 0;
        Ok(Self { ebpf, for_links: for_links.transpose()?, has_cookies, switch })
    }

    /// For the programs of `alloc`. It can be called only once.
    pub fn take_allocation_maps(&mut self) -> Result<(FreeRing, OperandTable)> {
        Ok((FreeRing::of(&mut self.ebpf)?, OperandTable::of(&mut self.ebpf, self.has_cookies)?))
    }

    /// Has the programs charge their hits to `costs`. `trap_ns` is what each [`Trap`] costs. No probe
    /// may be attached yet.
    pub fn charge_to(&self, costs: &ThreadCosts, trap_ns: [u64; Trap::ALL.len()]) -> Result<()> {
        for (trap, ns) in trap_ns.into_iter().enumerate() {
            self.switch.store(offset_of!(ProbeControl, trap_ns) + 8 * trap, ns);
        }
        replace_map(&self.ebpf, "THREAD_COSTS", costs.fd.as_fd())
    }

    /// Attaches probes to `sites`, in their order. They last until the result is closed. If the kernel
    /// refuses one, the error is an [`Errno`].
    pub fn attach(&mut self, file: &File, sites: &[Site], reach: Reach) -> Result<Vec<OwnedFd>> {
        let (process, thread) = match reach {
            Reach::Process(pid, tid) => (Some(pid), Some(tid)),
            _ => (None, None),
        };
        let refused = || refusal::program("a probe");
        let mut probes = Vec::new();
        for sites in sites.chunk_by(|first, second| first.role == second.role) {
            let name = program_name(sites[0].role, reach);
            // A link can belong only to a main thread.
            if let Some(programs) = &mut self.for_links
                && thread == process.map(Pid::main_thread)
            {
                let program = programs.get(&name).with_context(refused)?;
                probes.push(open_probe(|| uprobe_links::attach(program, file, sites, process))?);
                continue;
            }
            let uprobes = Uprobes::find()?;
            let program: &mut UProbe = program(&mut self.ebpf, &name)?.try_into()?;
            if program.fd().is_err() {
                program.load().with_context(refused)?;
            }
            let program = program.fd()?.as_fd();
            for &site in sites {
                let open = || {
                    let event = uprobes.open(file, site, thread)?;
                    if self.has_cookies {
                        return uprobe_links::attach_to_event(program, event.as_fd(), site.cookie);
                    }
                    self.switch.stand_in_for_cookie(site);
                    event.attach(program).map(|()| event.into())
                };
                probes.push(open_probe(open)?);
            }
        }
        Ok(probes)
    }

    /// Adds the programs that have been loaded so far.
    pub fn add_symbols(&self, symbols: &mut ProgramSymbols) {
        symbols.add_object(&self.ebpf);
        for (name, program) in self.for_links.iter().flat_map(LinkPrograms::loaded) {
            symbols.add(name, program);
        }
    }

    pub fn for_tracepoint(&mut self, role: Role) -> Result<BorrowedFd<'_>> {
        let name = if role == Role::Start { "start_at_tracepoint" } else { "end_at_tracepoint" };
        let program: &mut TracePoint = program(&mut self.ebpf, name)?.try_into()?;
        program.load()?;
        Ok(program.fd()?.as_fd())
    }
}

/// One object's [`ProbeControl`] and [`HitCounts`]. Its probes are off at first.
pub struct ProbeSwitch {
    control: SharedMemory,
    counts: SharedMemory,
}

impl ProbeSwitch {
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.control.word(offset)
    }

    fn store(&self, offset: usize, value: impl Into<u64>) {
        self.word(offset).store(value.into(), Ordering::SeqCst);
    }

    pub fn set(&self, is_on: bool) {
        self.store(offset_of!(ProbeControl, is_on), is_on);
    }

    pub fn hits(&self) -> u64 {
        self.counts.sum_over::<HitCounts>(offset_of!(HitCounts, hits))
    }

    pub fn cost_ns(&self) -> u64 {
        self.counts.sum_over::<HitCounts>(offset_of!(HitCounts, cost_ns))
    }

    /// Without cookies, all the sites of one class are taken to cost as much as the dearest.
    fn stand_in_for_cookie(&self, site: Site) {
        let offset = match site.role {
            Role::Return
            | Role::ReturnAfterJump
            | Role::Jump
            | Role::End
            | Role::Heap(HeapRole::Return | HeapRole::Jump) => {
                offset_of!(ProbeControl, cookie_of_ends)
            }
            _ => offset_of!(ProbeControl, cookie_of_others),
        };
        self.word(offset).fetch_max(site.cookie.0, Ordering::SeqCst);
    }

    /// Makes the programs ignore all tasks but the [`Members`].
    pub fn confine_to_members(&self) {
        self.store(offset_of!(ProbeControl, checks_members), true);
    }

    pub fn set_shared(&self, is_shared: bool) {
        self.store(offset_of!(ProbeControl, is_shared), is_shared);
    }

    pub fn has_bystander(&self) -> bool {
        self.word(offset_of!(ProbeControl, has_bystander)).load(Ordering::Relaxed) != 0
    }

    pub(super) fn set_subject(&self, subject: u32) {
        self.store(offset_of!(ProbeControl, subject), subject);
    }

    pub fn set_holds_command(&self, holds: bool) {
        self.store(offset_of!(ProbeControl, holds_command), holds);
    }
}

/// The target's tasks, for the programs that also run in others.
pub struct Members {
    map: HashMap<MapData, u64, u8>,
    fd: OwnedFd,
    _hooks: Ebpf,
}

impl Members {
    /// With `inherits`, the kernel adds each child that a member forks.
    pub fn load(inherits: bool, machine: &dyn Capabilities) -> Result<Self> {
        let maker = ObjectMaker::new(Following::NOTHING, machine)?;
        let mut ebpf = maker.make(&[("MEMBERS", MAX_MEMBERS)])?;
        if inherits {
            attach_raw_tracepoint(&mut ebpf, "remove_forked_member", "sched_process_exit")?;
            attach_raw_tracepoint(&mut ebpf, "add_forked_member", "sched_process_fork")?;
        }
        let fd = map_fd(&ebpf, "MEMBERS")?.try_clone_to_owned()?;
        Ok(Self { map: take_map(&mut ebpf, "MEMBERS")?.try_into()?, fd, _hooks: ebpf })
    }

    /// Returns whether there was room.
    pub fn add_process(&mut self, pid: Pid) -> bool {
        self.map.insert(WHOLE_PROCESS | pid.0 as u64, 0, 0).is_ok()
    }

    pub fn add_thread(&mut self, tid: Tid) -> Result<()> {
        self.map.insert(tid.0 as u64, 0, 0).context("-t names too many threads for a probe; use -p")
    }

    pub fn remove_process(&mut self, pid: Pid) {
        let _ = self.map.remove(&(WHOLE_PROCESS | pid.0 as u64));
    }
}

/// The kernel's table of what probes have cost each thread.
pub struct ThreadCosts {
    table: SharedMemory,
    fd: OwnedFd,
}

impl ThreadCosts {
    /// Also returns programs that belong to no event or subject, for measuring traps.
    pub fn load(machine: &dyn Capabilities) -> Result<(Self, ProbePrograms)> {
        let maker = ObjectMaker::new(Following::NOTHING, machine)?;
        let ebpf = maker.make(&[("THREAD_COSTS", COST_SLOTS)])?;
        let table =
            map_array(&ebpf, "THREAD_COSTS", COST_SLOTS as usize * size_of::<ThreadCost>())?;
        let fd = map_fd(&ebpf, "THREAD_COSTS")?.try_clone_to_owned()?;
        Ok((Self { table, fd }, maker.programs(ebpf, None)?))
    }

    /// For each entry: its `ids`, `probe_ns`, `cpu_ns` and `queued_ns`.
    pub fn read(&self) -> impl Iterator<Item = [u64; 4]> {
        let members = [
            offset_of!(ThreadCost, ids),
            offset_of!(ThreadCost, probe_ns),
            offset_of!(ThreadCost, cpu_ns),
            offset_of!(ThreadCost, queued_ns),
        ];
        (0..COST_SLOTS as usize).map(move |slot| {
            let start = slot * size_of::<ThreadCost>();
            members.map(|member| self.table.word(start + member).load(Ordering::Relaxed))
        })
    }
}
