//! Keeps the probes in step with the target's processes and their binaries, and notes where they came
//! late.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use foldhash::{HashMap, HashSet};
use log::{debug, warn};

use super::attached::{Attached, Outcome};
use super::binaries::{Binaries, Binary};
use super::coverage::Coverage;
use super::hold::Hold;
use super::scope::Scope;
use super::survey::{Surveyed, Surveyor};
use crate::bpf::ProgramSymbols;
use crate::format::Pid;
use crate::format::heap::HeapFigure;
use crate::source::files::{self, FileVersion, MappedFile, ProcessCode};
use crate::source::inbox::{Changes, Inbox, Mapped};

/// How long a bystander may hit shared probes, or a writer wait for a binary, before that is noticed.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(20);
/// How often a process is looked at while it waits for its dynamic linker, and for how long.
const LINKER_INTERVAL: Duration = Duration::from_millis(1);
const LINKER_TIMEOUT: Duration = Duration::from_secs(2);
/// A process that has lost its probes gets new ones only after this long. By then it is gone if it
/// was exiting, and a binary that was being written is whole.
const REATTACH_DELAY: Duration = Duration::from_millis(100);
/// Beyond this many binaries with sites, those that no process has probes in are forgotten. Shared
/// probes would keep theirs for good, so they are given up.
const MAX_IDLE_BINARIES: usize = 64;
/// Removing probes takes the kernel many milliseconds, in which no new ones are attached. So unused
/// probes are removed only after `REMOVAL_DELAY` without a change in the target, or once this many
/// are waiting.
const MAX_UNUSED_PROBES: usize = 256;
const REMOVAL_DELAY: Duration = Duration::from_millis(5);

/// How often a process was probed late, or not at all. See `Counter::PROBED_LATE`.
#[derive(Default)]
pub struct Gaps {
    pub late: AtomicU64,
    pub unprobed: AtomicU64,
}

/// What `--calls` needs besides probes.
pub struct CallTracking {
    pub surveyor: Surveyor,
    pub coverage: Coverage,
}

/// What became of a process's probes, after it has changed.
#[derive(Default)]
struct Finding {
    /// It has run code that lacked its probes.
    is_late: bool,
    /// That was counted when the probes were attached, before the mapping's record arrived.
    is_counted: bool,
    /// It may have, since some of that code could not be searched.
    may_be_late: bool,
    /// It still lacks probes, or may.
    is_unprobed: bool,
}

pub struct Prober {
    // Probes are closed before the leases on their binaries are given up.
    hold: Option<Hold>,
    attached: Attached,
    pub binaries: Binaries,
    scope: Scope,
    calls: Option<CallTracking>,
    /// The processes to look at again, each with the time from which on.
    revisits: HashMap<Pid, Instant>,
    /// The processes that wait for their dynamic linker, each with the time since when.
    linking: HashMap<Pid, Instant>,
    /// The processes that lack probes, or got them lately, each with the time until which. A child
    /// that was forked before then is late too.
    late_until: HashMap<Pid, u64>,
    /// The processes that have lost their probes, and may live on.
    interrupted: HashSet<Pid>,
    /// The processes that have had a sampler.
    with_sampler: HashSet<Pid>,
    /// When each process was last counted as late, for as long as older records may arrive.
    counted_at: HashMap<Pid, u64>,
    pub gaps: Arc<Gaps>,
}

impl Prober {
    pub fn new(
        attached: Attached,
        binaries: Binaries,
        scope: Scope,
        calls: Option<CallTracking>,
    ) -> Self {
        Self {
            hold: None,
            attached,
            binaries,
            scope,
            calls,
            revisits: HashMap::default(),
            linking: HashMap::default(),
            late_until: HashMap::default(),
            counted_at: HashMap::default(),
            interrupted: HashSet::default(),
            with_sampler: HashSet::default(),
            gaps: Arc::default(),
        }
    }

    /// Probes the running `processes`, and the binaries that a command will start with.
    pub fn begin(&mut self, processes: &[Pid], command: Option<(Pid, &Path)>) -> Result<()> {
        self.binaries.search_named_files()?;
        let command = command.filter(|(pid, _)| processes.contains(pid));
        processes.iter().for_each(|&pid| self.add(pid));
        self.calls.iter().for_each(|calls| calls.surveyor.begin_survey());
        let mut running = Vec::new();
        // Until its exec, the command has the recorder's own binaries.
        for &pid in processes.iter().filter(|&&pid| command.is_none_or(|(it, _)| it != pid)) {
            let (code, finding) = self.examine(pid, &Mapped::default(), true);
            self.note_unprobed(pid, finding.is_unprobed);
            running.extend(self.to_survey(pid, code, true));
        }
        if let Some((pid, program)) = command {
            self.prepare_command(pid, program);
        }
        for request in &self.binaries.requests {
            match &request.refusal {
                // Among all the host's binaries, it is normal for some to refuse a probe.
                Some(_) if self.attached.is_system_wide && self.attached.has_any() => {}
                Some(refusal) => bail!("{refusal}"),
                None if request.is_found || command.is_some() => {}
                None => warn!("so far, {}", self.binaries.not_found(request)),
            }
        }
        self.survey(&running)?;
        self.finish_batch(Some(self.attached.clock.now_ns()));
        Ok(())
    }

    pub fn program_symbols(&self) -> ProgramSymbols {
        let mut symbols = ProgramSymbols::default();
        self.attached.sets.iter().for_each(|set| set.programs.add_symbols(&mut symbols));
        symbols
    }

    fn prepare_command(&mut self, pid: Pid, program: &Path) {
        let mut files = files::of_program(program);
        let named = self.binaries.requests.iter().filter_map(|it| it.named_file.as_ref());
        files.extend(named.filter_map(|path| MappedFile::at(path)));
        let code = ProcessCode { thread: Some(pid.main_thread()), ..ProcessCode::default() };
        if self.attach(pid, &code, files, true).awaits_linker {
            self.hold = Hold::arm(pid, program, &mut self.attached);
        }
    }

    fn add(&mut self, pid: Pid) {
        if !self.scope.add(pid) {
            self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Searches `files`, and gives a process the probes that it lacks in them. `is_in_time` means that
    /// none of their code has run yet, or that this was before the recording.
    fn attach(
        &mut self,
        pid: Pid,
        code: &ProcessCode,
        files: Vec<MappedFile>,
        is_in_time: bool,
    ) -> Outcome {
        let versions = Vec::from_iter(files.iter().map(|file| file.version));
        let known = self.binaries.count();
        files.into_iter().for_each(|file| self.binaries.search(file));
        if self.binaries.count() > known {
            // A new binary may be the new contents of one that still has probes.
            self.drop_changing_binaries();
        }
        let found = versions.iter().filter_map(|&version| self.binaries.get(version));
        for set in Vec::from_iter(found.flat_map(|binary| self.attached.sets_to_unshare(binary))) {
            self.unshare(set, is_in_time);
        }
        self.attached.attach(pid, code, &versions, &mut self.binaries, is_in_time)
    }

    /// Replaces a set's shared probes with probes for each process.
    fn unshare(&mut self, set: usize, is_in_time: bool) {
        if !std::mem::take(&mut self.attached.sets[set].is_shared) {
            return;
        }
        debug!("from now on, each process gets probes of its own");
        let shared = self.attached.shared_binaries(set);
        for &pid in self.scope.processes.iter().filter(|_| !shared.is_empty()) {
            let (code, _) = files::of_process(pid);
            let versions = code.mappings.iter().map(|mapping| mapping.version);
            let versions = Vec::from_iter(versions.filter(|version| shared.contains(version)));
            self.attached.attach(pid, &code, &versions, &mut self.binaries, is_in_time);
        }
        self.attached.finish_unsharing(set);
    }

    /// Attaches the probes that a process lacks now, and finds out whether it had them for what it
    /// has `mapped`.
    fn examine(&mut self, pid: Pid, mapped: &Mapped, is_in_time: bool) -> (ProcessCode, Finding) {
        let is_in_time = is_in_time || self.hold.as_ref().is_some_and(|hold| hold.pid == pid);
        let (code, files) = files::of_process(pid);
        // A link outlives its thread, and no site may get a second probe.
        if code.thread.is_some_and(|thread| thread != pid.main_thread()) {
            self.attached.close_unused();
        }
        // The owner's EXIT record may have been lost.
        let owner =
            self.attached.owner_of(pid).filter(|&it| code.thread.is_some_and(|own| own != it));
        if owner.is_some_and(|owner| files::maps_of(owner).is_none()) {
            self.attached.close_in_process(pid, None);
        }
        let mut finding = Finding {
            may_be_late: mapped.has_others && code.thread.is_none() && !code.is_incomplete,
            ..Finding::default()
        };
        let mut loaded = Vec::new();
        for (file, &time) in mapped.files.iter().filter(|(file, _)| files::is_ordinary(&file.path))
        {
            let path = files::without_deleted(&file.path);
            if let Some(mapping) = code.mappings.iter().find(|mapping| mapping.path == path) {
                self.forget_misplaced_semaphores(pid, mapping.version, time);
                loaded.push((mapping.version, time));
            } else if let Some(file) = MappedFile::once_mapped_by(pid, file) {
                loaded.push((file.version, time));
                // If its probes can be shared, they will be in time for the next process.
                self.attach(pid, &ProcessCode::default(), vec![file], false);
            } else {
                finding.may_be_late = true;
            }
        }
        let outcome = self.attach(pid, &code, files, is_in_time);
        self.await_linker(pid, &code, outcome.awaits_linker && !is_in_time);
        self.binaries.allocator_search().inspect(|search| search.look_at_process(pid, &code));
        let has_sampler = self.has_had_sampler(pid, &code, &loaded);
        let since = |version| {
            self.binaries.get(version).map_or(0, |it| self.attached.since(pid, it, has_sampler))
        };
        let lacks_probes = code.mappings.iter().any(|mapping| since(mapping.version) == u64::MAX);
        finding.is_unprobed =
            code.is_incomplete || lacks_probes && !(is_in_time && outcome.awaits_linker);
        let late_loads = loaded.iter().filter(|&&(version, time)| since(version) > time);
        let probed_at = late_loads.map(|&(version, _)| since(version)).max();
        finding.is_late = (outcome.has_added || probed_at.is_some()) && !is_in_time;
        finding.is_counted = !outcome.has_added
            && probed_at.zip(self.counted_at.get(&pid)).is_some_and(|(it, &at)| it <= at);
        if code.is_incomplete && self.late_until.get(&pid) != Some(&u64::MAX) {
            self.gaps.unprobed.fetch_add(1, Ordering::Relaxed);
        }
        (code, finding)
    }

    /// Whether a process has had a sampler, by what it maps and has `loaded`.
    fn has_had_sampler(
        &mut self,
        pid: Pid,
        code: &ProcessCode,
        loaded: &[(FileVersion, u64)],
    ) -> bool {
        let present = self.binaries.samplers_among(code.mappings.iter().map(|it| it.version));
        if present > 1 {
            self.binaries.note_about_heap(HeapFigure::TwoSamplers);
        }
        if present + self.binaries.samplers_among(loaded.iter().map(|it| it.0)) > 0 {
            self.with_sampler.insert(pid);
        }
        self.with_sampler.contains(&pid)
    }

    /// If a process has loaded a binary again after its probes were attached, the kernel has
    /// incremented any aliased semaphore in the wrong place. So they must be attached again.
    fn forget_misplaced_semaphores(&mut self, pid: Pid, version: FileVersion, loaded_at: u64) {
        let binary = self.binaries.get(version).filter(|binary| binary.has_aliased_semaphore());
        if binary.is_some_and(|binary| self.attached.attached_at(pid, binary) < loaded_at) {
            self.attached.close_in_process(pid, Some(version));
        }
    }

    fn await_linker(&mut self, pid: Pid, code: &ProcessCode, must_wait: bool) {
        if !must_wait {
            self.linking.remove(&pid);
        } else if self.linking.entry(pid).or_insert_with(Instant::now).elapsed() < LINKER_TIMEOUT {
            self.revisits.insert(pid, Instant::now() + LINKER_INTERVAL);
        } else {
            let why = anyhow!(
                "its semaphore is in a page that two writable segments map, so the kernel cannot set \
                 it; link it with -z separate-loadable-segments"
            );
            for version in code.mappings.iter().map(|mapping| mapping.version) {
                let sites = self.binaries.get(version).into_iter().flat_map(|binary| &binary.sites);
                if let Some(site) = sites.copied().find(|site| site.aliased_semaphore.is_some()) {
                    self.binaries.refuse(site.request, version, &why);
                }
            }
        }
    }

    /// Begins or ends the time in which a process lacks probes.
    fn note_unprobed(&mut self, pid: Pid, is_unprobed: bool) {
        if is_unprobed {
            self.late_until.insert(pid, u64::MAX);
            self.calls.iter_mut().for_each(|calls| calls.coverage.begin_blind_spot(pid));
        } else if let Some(until) = self.late_until.get_mut(&pid).filter(|it| **it == u64::MAX) {
            *until = self.attached.clock.now_ns();
            self.calls.iter_mut().for_each(|calls| calls.coverage.end_blind_spot(pid));
        }
    }

    /// `None` if no call can be found on the process's stacks. `is_first` means that the recording is
    /// about to begin, so that spans between tracepoints must be looked for too.
    fn to_survey(&self, pid: Pid, code: ProcessCode, is_first: bool) -> Option<Surveyed> {
        let calls_in = |binary: &Binary| {
            let subject = |(set, calls): &(usize, _)| {
                Some((self.attached.sets[*set].subject?, Arc::clone(calls)))
            };
            Vec::from_iter(binary.calls.iter().filter_map(subject))
        };
        let calls_in = |version| self.binaries.get(version).map(calls_in).unwrap_or_default();
        self.calls.as_ref()?.surveyor.prepare(pid, code, calls_in, is_first)
    }

    fn survey(&mut self, processes: &[Surveyed]) -> Result<()> {
        let Some(calls) = self.calls.as_mut().filter(|_| !processes.is_empty()) else {
            return Ok(());
        };
        let reports =
            calls.surveyor.survey(processes, |pid, tid| self.scope.has_thread(pid, tid))?;
        calls.coverage.findings.lock().reports.extend(reports);
        Ok(())
    }

    /// Attaches and detaches probes as the target's changes require.
    fn apply(&mut self, mut changes: Changes) {
        if changes.has_lost_records {
            self.calls.iter_mut().for_each(|calls| calls.coverage.begin_blind_spot(Pid::NONE));
        }
        for &pid in changes.joined.keys() {
            // Probes under this pid are closed at once, so that no process ever has two probes on
            // one site.
            self.attached.close_in_process(pid, None);
            self.forget(pid);
        }
        let now = Instant::now();
        let mut changed =
            Vec::from_iter(self.revisits.extract_if(|_, due| *due <= now).map(|it| it.0));
        changed.extend(changes.joined.keys().chain(changes.mapped.keys()));
        // A parent comes before its children.
        changed.sort_unstable_by_key(|&pid| (changes.joined.get(&pid).map(|it| it.1), pid));
        changed.dedup();
        self.calls.iter().for_each(|calls| calls.surveyor.begin_survey());
        let (mut late, mut surveyed) = (Vec::new(), Vec::new());
        for pid in self.scope.select(changed) {
            self.add(pid);
            let joined = changes.joined.get(&pid).copied();
            let mapped = changes.mapped.remove(&pid).unwrap_or_default();
            let (code, mut finding) = self.examine(pid, &mapped, false);
            if self.interrupted.remove(&pid) && code.thread.is_some() {
                self.binaries.note_about_heap(HeapFigure::Interruptions);
            }
            if let Some((Some(parent), time)) = joined {
                // A child starts without its parent's own probes, so it has run without them even
                // if it has ended.
                finding.is_late |= self.attached.has_own(parent);
                finding.may_be_late |=
                    self.late_until.get(&parent).is_some_and(|&until| time < until);
            }
            if finding.is_late && !finding.is_unprobed && !finding.is_counted {
                self.gaps.late.fetch_add(1, Ordering::Relaxed);
                self.counted_at.insert(pid, self.attached.clock.now_ns());
            }
            let was_unprobed = self.late_until.get(&pid) == Some(&u64::MAX);
            let is_blind =
                finding.is_late || finding.may_be_late || finding.is_unprobed || was_unprobed;
            if is_blind {
                self.note_unprobed(pid, true);
                late.extend((!finding.is_unprobed).then_some(pid));
            }
            if is_blind || joined.is_some_and(|(parent, _)| parent.is_none()) {
                surveyed.extend(self.to_survey(pid, code, false));
            }
        }
        match self.survey(&surveyed) {
            Ok(()) => late.into_iter().for_each(|pid| self.note_unprobed(pid, false)),
            Err(error) => debug!("{error:#}"),
        }
        for (tid, pid) in changes.exited_threads {
            if self.attached.owner_of(pid) == Some(tid) {
                self.attached.detach(pid);
                self.revisits.insert(pid, now + REATTACH_DELAY);
                self.interrupted.insert(pid);
            }
        }
        for pid in changes.left {
            self.attached.detach(pid);
            self.forget(pid);
        }
        self.finish_batch(changes.complete);
    }

    fn forget(&mut self, pid: Pid) {
        self.note_unprobed(pid, false);
        self.scope.remove(pid);
        self.revisits.remove(&pid);
        self.counted_at.remove(&pid);
        self.interrupted.remove(&pid);
        self.with_sampler.remove(&pid);
        self.linking.remove(&pid);
        self.calls.iter_mut().for_each(|calls| calls.surveyor.forget(pid));
    }

    /// Called when every change before the time `complete` has been dealt with.
    fn finish_batch(&mut self, complete: Option<u64>) {
        self.gaps
            .unprobed
            .fetch_add(std::mem::take(&mut self.binaries.refusals), Ordering::Relaxed);
        let Some(complete) = complete else { return };
        self.late_until.retain(|_, until| *until >= complete);
        self.counted_at.retain(|_, at| *at >= complete);
        if let Some(CallTracking { coverage, .. }) = &mut self.calls {
            coverage.end_blind_spot(Pid::NONE);
            coverage.advance_to(complete);
        }
    }

    /// Closes the probes in the files that are being overwritten. The processes that still map one
    /// get new probes a little later.
    fn drop_changing_binaries(&mut self) {
        let changing = self.binaries.take_changing();
        if changing.is_empty() {
            return;
        }
        let inodes = HashSet::from_iter(changing.iter().map(|binary| binary.file.version.inode));
        for pid in self.scope.processes.clone() {
            if files::inodes_of_code([pid].into_iter()).is_some_and(|it| !it.is_disjoint(&inodes)) {
                self.note_unprobed(pid, true);
                self.revisits.insert(pid, Instant::now() + REATTACH_DELAY);
                self.interrupted.insert(pid);
            }
        }
        changing.iter().for_each(|binary| self.attached.close_in_binary(binary.file.version));
    }

    fn do_upkeep(&mut self) {
        self.drop_changing_binaries();
        let has_too_many = self.binaries.count() > MAX_IDLE_BINARIES;
        for set in 0..self.attached.sets.len() {
            if has_too_many || self.attached.sets[set].programs.switch.has_bystander() {
                self.unshare(set, false);
            }
        }
        if has_too_many {
            let in_use = self.attached.binaries_in_use();
            self.binaries.retain(|version| in_use.contains(&version));
        }
        if let Some(pid) = self.hold.as_ref().filter(|hold| hold.has_stopped()).map(|hold| hold.pid)
        {
            self.examine(pid, &Mapped::default(), true);
            self.hold = None;
            // This counts any probe that still could not be attached.
            self.revisits.insert(pid, Instant::now());
        }
        let unknown = self.calls.as_mut().map(|it| it.surveyor.take_due()).unwrap_or_default();
        let again = unknown
            .into_iter()
            .filter_map(|pid| self.to_survey(pid, files::of_process(pid).0, false));
        let again = Vec::from_iter(again);
        self.calls.iter().for_each(|calls| calls.surveyor.begin_survey());
        if let Err(error) = self.survey(&again) {
            debug!("{error:#}");
        }
    }

    /// Follows the target until the inbox is closed.
    pub fn follow(&mut self, inbox: &Inbox) {
        loop {
            let timeout = if self.hold.is_some() || !self.linking.is_empty() {
                LINKER_INTERVAL
            } else if self.attached.unused.is_empty() {
                UPKEEP_INTERVAL
            } else {
                REMOVAL_DELAY
            };
            let changes = inbox.take(timeout);
            let (is_idle, is_closed) = (changes.is_empty(), changes.is_closed);
            self.apply(changes);
            if is_closed {
                self.hold = None;
                return;
            }
            self.do_upkeep();
            if is_idle || self.attached.unused.len() > MAX_UNUSED_PROBES {
                self.attached.close_unused();
            }
        }
    }
}
