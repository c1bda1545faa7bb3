//! A model of the recorded machine at one moment: its tasks, their mappings, the binaries that they
//! map, and its cgroups. It must see records in time order. It follows perf's rules, so that both
//! tools symbolize a sample alike.
//!
//! A pipeline has one [`Machine`], which its filter, its unwinder and its consumer share.
//!
//! A LOST record of the side-band makes every process stale, since the lost records may have
//! changed its names or mappings. A process stays stale until it has been read from /proc again,
//! which a [`Note::Described`] reports.
//!
//! See `upkeep` for when tasks, mappings and binaries are forgotten.

mod binaries;
mod cgroups;
mod compilers;
mod excerpt;
mod interpreters;
mod kernel;
pub mod owner;
mod preamble;
mod space;
mod tasks;
#[cfg(test)]
mod tests;
mod upkeep;

use binaries::BuildIds;
pub use binaries::is_anonymous;
pub use cgroups::Cgroups;
pub use excerpt::Excerpt;
pub use interpreters::{CodeChange, MappedInterpreter, MappedJvm};
use kernel::KernelSpace;
use space::Space;
pub use space::{Mapping, Version};
use tasks::Tasks;
pub use tasks::{CommId, Process};
use upkeep::Upkeep;

use crate::format::attr::Flags;
use crate::format::features::Feature;
use crate::format::interpreted::is_interpreted;
use crate::format::note::Note;
use crate::format::record::{Kind, Mode, Record};
use crate::format::sample::Sample;
use crate::format::side_band::{Mmap, SideBand, set_edition};
use crate::format::{Header, Pid, Tid};
use crate::host::clock::Clock;
use crate::symbols::{
    Budget, DsoId, Mapper, Origin, Place, Provenance, SymbolSources, Symbols, jit,
};

pub struct Machine {
    pub symbols: Symbols,
    pub cgroups: Cgroups,
    /// The results of searching binaries for interpreters. `None` if none are looked for.
    interpreter_builds: Option<interpreters::Builds>,
    tasks: Tasks,
    kernel: KernelSpace,
    /// The mappings of interpreted functions' pseudo-addresses, which all processes share. See
    /// [`crate::format::interpreted`].
    interpreted: Space,
    build_ids: BuildIds,
    /// The recording's clock, if this models the running host.
    live_clock: Option<Clock>,
    /// Whether recorder made the recording. A LOST record then means that side-band records were
    /// lost. In perf's recordings it can mean any records, and no process is described afterwards.
    has_own_side_band: bool,
    upkeep: Upkeep,
}

/// A thread, for resolving the addresses of one sample.
#[derive(Clone, Copy)]
pub struct ThreadView<'a> {
    pub machine: &'a Machine,
    pub pid: Pid,
    pub process: &'a Process,
    pub comm: CommId,
    /// Whether the thread's name is known. If not, `comm` is the placeholder `:TID`.
    pub is_named: bool,
}

impl ThreadView<'_> {
    /// Whether side-band records were lost since the process was last described, so that its names
    /// and mappings may be out of date.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.machine.tasks.is_stale(self.pid, self.process)
    }

    #[inline]
    pub fn mapping(&self, mode: Mode, address: u64) -> Option<&Mapping> {
        match mode {
            Mode::User if is_interpreted(address) => self.machine.interpreted.find(address),
            Mode::User => self.process.space.find(address),
            Mode::Kernel => self.machine.kernel.find(address),
            _ => None,
        }
    }

    #[inline]
    pub fn locate(&self, mode: Mode, address: u64) -> Place {
        self.mapping(mode, address)
            .map_or(Place { dso: DsoId::UNKNOWN, offset: address }, |found| found.place(address))
    }

    /// The address that names a sample's instruction. That is its instruction pointer, except in a
    /// JVM's code, which has its names only in the call chain.
    #[inline]
    pub fn named_ip(&self, sample: &Sample) -> u64 {
        let is_generated = |it: &Mapping| {
            matches!(self.machine.symbols.dso(it.dso).description.origin, Origin::Jit(_))
        };
        let own = sample.own_address();
        if own != sample.ip && self.mapping(sample.mode(), sample.ip).is_some_and(is_generated) {
            own
        } else {
            sample.ip
        }
    }

    /// Turns a user-space return address into the address of the last byte of its call. The return
    /// address itself may lie in another function, especially an inlined one. An address that is
    /// not known to follow a call is returned unchanged.
    pub fn call_site(&self, address: u64) -> u64 {
        let follows_call = self.machine.symbols.follows_call(self.locate(Mode::User, address));
        if follows_call == Some(true) { address.saturating_sub(1) } else { address }
    }

    /// Notes that the binary of `mapping` can be opened through this process, which may have
    /// outlived the process that first mapped it.
    pub fn note_binary_reachable(&self, mapping: &Mapping) {
        self.machine.note_binary_reachable(self.pid, mapping);
    }

    /// The version of the mappings that addresses of `mode` are looked up in.
    #[inline]
    pub fn version(&self, mode: Mode) -> Version {
        match mode {
            Mode::User => self.process.space.version(),
            Mode::Kernel => self.machine.kernel.version(),
            _ => self.machine.tasks.unknown_process.space.version(),
        }
    }
}

impl Machine {
    /// A machine for reading a recording that was made earlier, perhaps on another host.
    pub fn recorded(sources: SymbolSources) -> Self {
        Self {
            symbols: Symbols::new(sources),
            cgroups: Cgroups::default(),
            interpreter_builds: None,
            tasks: Tasks::new(),
            kernel: KernelSpace::default(),
            interpreted: Space::default(),
            build_ids: BuildIds::default(),
            live_clock: None,
            has_own_side_band: false,
            upkeep: Upkeep::default(),
        }
    }

    /// A model of the running host, where /proc can supply what the records leave out.
    pub fn live(clock: Clock) -> Self {
        Self::live_with_budget(clock, Budget::default())
    }

    /// Like [`Self::live`]. `budget` limits the memory for data read from other users' binaries.
    pub fn live_with_budget(clock: Clock, budget: Budget) -> Self {
        let mut machine = Self::recorded(SymbolSources { budget, ..SymbolSources::default() });
        machine.symbols.jit_budgets = jit::Budgets::while_recording();
        Self { live_clock: Some(clock), has_own_side_band: true, ..machine }
    }

    pub fn is_live(&self) -> bool {
        self.live_clock.is_some()
    }

    #[inline]
    pub fn view(&mut self, pid: Pid, tid: Tid) -> ThreadView<'_> {
        let (pid, comm, is_named) = self.tasks.identify(pid, tid);
        ThreadView { pid, comm, is_named, process: self.tasks.process(pid), machine: self }
    }

    #[inline]
    pub fn comm(&self, id: CommId) -> &[u8] {
        self.tasks.comm(id)
    }

    /// All thread names that are still remembered.
    pub fn comms(&self) -> impl Iterator<Item = &[u8]> {
        self.tasks.comms()
    }

    pub fn has_comm(&self, id: CommId) -> bool {
        self.tasks.has_comm(id)
    }

    /// Whether the thread is running, or has exited too recently to be forgotten.
    pub fn knows_thread(&self, tid: Tid) -> bool {
        self.tasks.has_thread(tid)
    }

    /// Whether all threads of a process have exited.
    pub fn has_ended(&self, pid: Pid) -> bool {
        self.tasks.running(pid).is_none() && !self.tasks.has_running_thread(pid)
    }

    /// Whether a thread's id now belongs to another process.
    pub fn is_reused(&self, pid: Pid, tid: Tid) -> bool {
        self.tasks.process_id_of(tid).is_some_and(|owner| owner != pid)
    }

    pub fn process(&self, pid: Pid) -> &Process {
        self.tasks.process(pid)
    }

    pub fn pids(&self) -> impl ExactSizeIterator<Item = Pid> {
        self.tasks.processes.keys().copied()
    }

    /// The name of the process's main thread.
    pub fn process_name(&self, pid: Pid) -> Option<CommId> {
        self.tasks.name_of(pid, pid.main_thread())
    }

    /// See [`ThreadView::note_binary_reachable`].
    pub fn note_binary_reachable(&self, pid: Pid, mapping: &Mapping) {
        self.symbols
            .dso(mapping.dso)
            .add_mapper(Mapper { pid, addresses: mapping.start..mapping.end });
    }

    /// A process's executable mappings. `None` if the process is stale or was never described, and
    /// once its main thread has exited, since the pid may then be reused.
    pub fn current_code_mappings(&self, pid: Pid) -> Option<impl Iterator<Item = &Mapping>> {
        let process = self.tasks.running(pid)?;
        (process.was_described() && !self.tasks.is_stale(pid, process))
            .then(|| process.space.mappings().iter().filter(|mapping| mapping.is_executable()))
    }

    /// The latest executable mapping at an address of a process, even if the process has ended.
    /// `None` if the process is stale.
    pub fn current_code_mapping_at(&self, pid: Pid, address: u64) -> Option<&Mapping> {
        let process = self.tasks.process(pid);
        let found = process.space.find(address).filter(|mapping| mapping.is_executable())?;
        if self.tasks.is_stale(pid, process) { None } else { Some(found) }
    }

    /// The mappings of the kernel's text and modules, sorted by address.
    pub fn kernel_mappings(&self) -> Vec<Mapping> {
        self.kernel.text_and_modules(&self.symbols)
    }

    /// Whether the recording says where the kernel is.
    pub fn knows_kernel(&self) -> bool {
        self.kernel.text.is_some()
    }

    /// Updates the model with any record other than a sample.
    pub fn observe(&mut self, header: &Header, record: Record) {
        let Some(side_band) = SideBand::parse(record) else { return self.observe_note(record) };
        self.upkeep.count_change();
        let time = || header.events.time_of(record).unwrap_or(0);
        match side_band {
            SideBand::Mmap(map) if map.mode == Mode::GuestKernel => {}
            SideBand::Mmap(map) => {
                self.read_header(header);
                match map.mode {
                    Mode::Kernel => self.kernel.map(&map, &self.build_ids, &mut self.symbols),
                    _ => self.map(&map, time()),
                }
            }
            SideBand::Comm(comm) => self.tasks.rename(&comm, time()),
            SideBand::Fork(task) => self.tasks.fork(&task, time()),
            SideBand::Exit(task) => self.tasks.exit(task.tid),
            SideBand::KernelSymbol(symbol) => self.kernel.apply_ksymbol(&symbol, &mut self.symbols),
            SideBand::Cgroup { id, path } => self.cgroups.insert(id, path),
        }
    }

    /// Adds a mapping of a running process, as /proc shows it.
    pub fn add_running(&mut self, map: &Mmap) {
        self.map(map, 0);
    }

    /// Adds a binary that a command is about to map. It is not forgotten for being unmapped.
    pub fn expect(&mut self, description: crate::symbols::Description) -> DsoId {
        let dso = self.symbols.register(description, None, 0);
        self.upkeep.expected.push(dso);
        dso
    }

    /// Pins the binaries that a batch of records maps, without waiting for the batch to be sorted.
    /// For a binary without a build id, it also writes the file's edition into the MMAP2 record.
    pub fn prescan(&mut self, header: &Header, mut records: &mut [u8]) {
        while let Some(record) = Record::first(records) {
            let mut len = record.bytes().len();
            match record.kind() {
                Kind::SAMPLE => len *= 1 + record.repeats_in(&records[len..]),
                Kind::MMAP2 if let Some(edition) = self.pin(header, record) => {
                    set_edition(records, edition);
                }
                _ => {}
            }
            records = &mut records[len..];
        }
    }

    /// Pins the binary that an MMAP2 record maps. Returns its edition if it has no build id.
    fn pin(&mut self, header: &Header, record: Record) -> Option<u32> {
        let Some(SideBand::Mmap(map)) = SideBand::parse(record) else { return None };
        if map.mode != Mode::User || !map.is_executable() {
            return None;
        }
        self.read_header(header);
        let user = Mapper { pid: map.pid, addresses: map.start..map.start.saturating_add(map.len) };
        let time = header.events.time_of(record).unwrap_or(0);
        self.symbols.pin(binaries::describe(&map, map.pid, None).0, user, time)
    }

    /// Handles a record that is not side-band: a note, LOST or FINISHED_INIT.
    fn observe_note(&mut self, record: Record) {
        match Note::parse(record) {
            Some(Note::Begin { .. }) => self.has_own_side_band = true,
            Some(Note::Names { body, .. }) if let Some(dso) = self.symbols.learn_names(body) => {
                self.map_volume(dso);
            }
            Some(Note::NamesMayBeLate) => self.symbols.expects_late_names = true,
            Some(Note::Described { pid, since, .. }) => self.tasks.mark_described(pid, since),
            None if record.kind() == Kind::LOST && self.has_own_side_band => {
                self.tasks.mark_all_stale();
            }
            None if record.kind() == Kind::FINISHED_INIT && self.symbols.is_recording_only() => {
                self.start_excerpt();
            }
            _ => {}
        }
    }

    /// Takes the build ids, the clock and the kernel's identity from the header. It is called for
    /// each mapping, because the header of a pipe arrives in pieces.
    fn read_header(&mut self, Header { features, events, .. }: &Header) {
        self.build_ids.learn(&features.binaries);
        let is_monotonic = events.iter().next().is_some_and(|event| {
            event.attr.flags.contains(Flags::USE_CLOCKID)
                && Clock(event.attr.clock_id) == Clock::MONOTONIC
        });
        self.symbols.jit_options.monotonic_start =
            is_monotonic.then(|| features.clock_reference().map_or(0, |(start, _)| start));
        let is_live = self.is_live();
        let kernel = &mut self.symbols.kernel;
        if !kernel.release.is_empty() {
            return;
        }
        kernel.release = features.text(Feature::OS_RELEASE).unwrap_or_default().into();
        kernel.build_id = kernel.build_id.or(self.build_ids.of(kernel::NAME));
        let has_files =
            |host: &str| host.as_bytes() == rustix::system::uname().nodename().to_bytes();
        if let Some((start, wall_start)) = features.clock_reference()
            && (is_live || features.text(Feature::HOSTNAME).is_some_and(has_files))
        {
            self.symbols.provenance = Provenance::ThisHost { start, wall_start, is_live };
        }
    }

    fn map(&mut self, map: &Mmap, time: u64) {
        let (interpreter, jvm) = self.runtimes_in(map);
        let (pid, mut process) = self.tasks.process_of(map.pid, map.tid);
        // recorder puts the build id in each mapping's record. A record without one is thus of a
        // different file than the header lists under that path.
        let listed = (!self.has_own_side_band).then_some(&self.build_ids);
        let (description, bias) = binaries::describe(map, pid, listed);
        let origin = description.origin;
        let addresses = map.start..map.start.saturating_add(map.len);
        // If there is no memory for another DSO, leave the range unmapped, as if the mapping's
        // record had been lost.
        if self.live_clock.is_some()
            && let Some(bytes) = self.symbols.bytes_if_new(&description)
            && let Some(process) = process.as_deref_mut()
            && !binaries::has_room(bytes, map, process)
        {
            return process.space.remove(addresses.start, addresses.end);
        }
        let user = (pid != Pid::NONE).then_some(Mapper { pid, addresses });
        let dso = self.symbols.register(description, user, time);
        let Some(process) = process else { return };
        // In a container, the parent of a short-lived process still sees its files.
        if let Some(parent) = process.parent {
            self.symbols.dso(dso).add_mapper(Mapper { pid: parent, addresses: 0..0 });
        }
        let mapping = Mapping::new(map, dso, bias, time);
        process.space.insert(mapping);
        // The first interpreter wins: the main program is mapped first, and its symbols take
        // precedence over a library's.
        process.interpreter = process.interpreter.take().or(interpreter);
        process.jvm = process.jvm.take().or(jvm);
        match (origin, process.text) {
            (Origin::File { .. }, None) if map.is_executable() => process.text = Some(mapping),
            // To get huge pages, a program may copy its code to anonymous memory at the same
            // address. Such a range still belongs to the program's binary.
            (Origin::Jit(_), Some(text)) => {
                let (start, end) = (mapping.start.max(text.start), mapping.end.min(text.end));
                let offsets = text.place(start).offset..text.place(end).offset;
                if start < end && self.symbols.may_contain_code(text.dso, offsets) {
                    process.space.insert(Mapping {
                        start,
                        end,
                        dso: text.dso,
                        bias: text.bias,
                        ..mapping
                    });
                }
            }
            _ => {}
        }
        if map.is_executable() {
            self.update_compiler(pid, &mapping, map.path);
        }
    }
}
