//! Loads the kernel's table of calls, reads its counts and reports, and adds the calls that were
//! found in progress. See `recorder_common::calls`.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use log::debug;
use recorder_common::calls::{
    CallControl, CallCounts, Caller, Following, MAX_CALLERS, Report, Slot,
};
use recorder_common::lengths::BUCKETS;
use recorder_common::names::{self, process_word};
use recorder_common::probes::{ListedThread, SURVEYED_WORDS, SurveyControl};
use zerocopy::FromBytes;

use super::hook::{self, Watch};
use super::labels::{CallValues, LabelMaps};
use super::probes::{Members, ObjectMaker, ProbePrograms, map_fd, replace_map};
use super::{attach_raw_tracepoint, load_task_iterator, map_array, run_task_iterator, take_map};
use crate::format::Pid;
use crate::format::calls::CallFigures;
use crate::host::cpus::CpuList;
use crate::perf::refusal;
use crate::perf::shared::SharedMemory;
use crate::plan::capabilities::Capabilities;

const SHARED_MAPS: [&str; 4] = ["CALLERS", "CALL_REPORTS", "CALL_CONTROL", "CALL_COUNTS"];
/// Room for over 70,000 reports, or on a large host for 4,000 of each CPU.
const MIN_REPORT_RING_BYTES: u32 = 4 << 20;
const REPORT_BYTES_PER_CPU: u32 = 256 << 10;
/// The part of the name tables that has the entries of processes.
const PROCESS_WORDS: u32 = names::KEYS.word(0, 0);

/// The eBPF object that holds the table of calls, and the hooks that keep it up to date.
pub struct CallTable {
    ebpf: Ebpf,
    maker: ObjectMaker,
    /// How the programs learn that a process has mapped code. `None` if they cannot, or need not.
    watch: Option<Watch>,
}

impl CallTable {
    pub fn load(
        following: Following,
        labels: Option<&Arc<LabelMaps>>,
        machine: &dyn Capabilities,
    ) -> Result<Self> {
        if !machine.may_use_ebpf() {
            return Err(refusal::ebpf_privilege("--calls"));
        }
        let mut maker = ObjectMaker::new(following, machine)?;
        labels.into_iter().try_for_each(|labels| maker.read_labels(labels, machine))?;
        Self::with(maker, machine).with_context(|| refusal::program("--calls"))
    }

    fn with(maker: ObjectMaker, machine: &dyn Capabilities) -> Result<Self> {
        let following = maker.settings.following;
        let subjects = u32::from(following.subjects);
        let for_cpus = REPORT_BYTES_PER_CPU * CpuList::online()?.len() as u32;
        let mut ebpf = maker.make(&[
            ("CALLERS", subjects * MAX_CALLERS),
            ("CALL_REPORTS", for_cpus.next_power_of_two().max(MIN_REPORT_RING_BYTES)),
            ("CALL_COUNTS", subjects),
            ("NAMES", PROCESS_WORDS),
        ])?;
        let btf = machine.types().btf().context("the kernel has no BTF")?;
        load_task_iterator(&mut ebpf, "list_threads", btf)?;
        // It lists nothing yet, but notes the recorder's pid namespace for the other programs.
        run_task_iterator(&mut ebpf, "list_threads", |_: &ListedThread| {})?;
        attach_raw_tracepoint(&mut ebpf, "exit_thread", "sched_process_exit")?;
        attach_raw_tracepoint(&mut ebpf, "exec_thread", "sched_process_exec")?;
        attach_raw_tracepoint(&mut ebpf, "fork_thread", "sched_process_fork")?;
        if following.functions != 0 {
            attach_raw_tracepoint(&mut ebpf, "switch_thread", "sched_switch")?;
        }
        let changes = &maker.settings.changes;
        let watch = (following.has_uprobes != 0 && changes.start_time != 0).then(|| {
            hook::watch(&mut ebpf, btf.function_id(hook::FUNCTION), changes.lock_sequence != 0)
                .inspect_err(|error| debug!("samples outside calls go to userspace: {error:#}"))
        });
        Ok(Self { ebpf, maker, watch: watch.and_then(Result::ok) })
    }

    /// Makes another object use this table's maps. None of that object's programs may be loaded yet.
    pub(super) fn share_with(&self, other: &Ebpf) -> Result<()> {
        for name in SHARED_MAPS {
            replace_map(other, name, map_fd(&self.ebpf, name)?)?;
        }
        // The hook on mappings writes to the name tables of its own object.
        replace_map(other, "CALL_PROCESSES", map_fd(&self.ebpf, "NAMES")?)
    }

    /// The programs for the probes of one subject.
    pub fn programs_of(&self, subject: u32, members: Option<&Members>) -> Result<ProbePrograms> {
        let ebpf = self.maker.make(&[])?;
        self.share_with(&ebpf)?;
        replace_map(&ebpf, "SURVEY", map_fd(&self.ebpf, "SURVEY")?)?;
        let programs = self.maker.programs(ebpf, members)?;
        programs.switch.set_subject(subject);
        Ok(programs)
    }

    /// Call this once all objects share the table.
    pub fn split(mut self, threshold_ns: u64) -> Result<(CallReader, CallEditor, ProbedProcesses)> {
        let subjects = usize::from(self.maker.settings.following.subjects);
        let table = Arc::new(Table {
            control: map_array(&self.ebpf, "CALL_CONTROL", size_of::<CallControl>())?,
            callers: Mutex::new(take_map(&mut self.ebpf, "CALLERS")?.try_into()?),
        });
        table.word(offset_of!(CallControl, threshold_ns)).store(threshold_ns, Ordering::SeqCst);
        let reader = CallReader {
            table: Arc::clone(&table),
            reports: take_map(&mut self.ebpf, "CALL_REPORTS")?.try_into()?,
            counts: map_array(&self.ebpf, "CALL_COUNTS", subjects * size_of::<CallCounts>())?,
            max_entries: subjects * MAX_CALLERS as usize,
            labels: self.maker.labels.clone(),
        };
        let processes = ProbedProcesses {
            words: map_array(&self.ebpf, "NAMES", 8 * PROCESS_WORDS as usize)?,
            is_watched: self.watch.is_some(),
        };
        processes.store(names::WATCHES_LOCKS, (self.watch == Some(Watch::Lock)).into());
        let survey = map_array(&self.ebpf, "SURVEY", size_of::<SurveyControl>())?;
        Ok((reader, CallEditor { table, survey, ebpf: self.ebpf }, processes))
    }
}

type Callers = HashMap<MapData, u64, [u8; size_of::<Caller>()]>;

struct Table {
    control: SharedMemory,
    callers: Mutex<Callers>,
}

impl Table {
    /// A word of [`CallControl`].
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.control.word(offset)
    }

    fn callers(&self) -> MutexGuard<'_, Callers> {
        self.callers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lost_reports(&self) -> u64 {
        self.word(offset_of!(CallControl, lost_reports)).load(Ordering::SeqCst)
    }
}

pub struct CallReader {
    table: Arc<Table>,
    reports: RingBuf<MapData>,
    counts: SharedMemory,
    max_entries: usize,
    labels: Option<Arc<LabelMaps>>,
}

/// A report, with the raw list of labels of a call that may be slow.
pub type LabelledReport = (Report, Vec<u8>);

impl CallReader {
    pub fn set_counting(&self, is_on: bool) {
        self.table.word(offset_of!(CallControl, is_counting)).store(is_on.into(), Ordering::SeqCst);
    }

    /// Returns the reports that have arrived since this was last called.
    pub fn take_reports(&mut self) -> Vec<LabelledReport> {
        let mut next = || {
            let bytes = self.reports.next()?;
            let (report, rest) = Report::read_from_prefix(&bytes).ok()?;
            // The list's length comes first.
            Some((report, rest.get(8..).unwrap_or_default().to_vec()))
        };
        std::iter::from_fn(&mut next).collect()
    }

    /// Set if calls have labels.
    pub fn values(&self) -> Option<&CallValues> {
        self.labels.as_ref()?.call_values.as_ref()
    }

    pub fn lost_reports(&self) -> u64 {
        self.table.lost_reports()
    }

    /// A report for each call that began before `time` and is still going on.
    pub fn open_calls(&self, time: u64) -> Vec<LabelledReport> {
        // The kernel restarts the iteration if a thread exits meanwhile, so it needs a bound, and
        // can repeat entries.
        let callers = self.table.callers();
        let by_key = std::collections::BTreeMap::from_iter(
            callers.iter().take(2 * self.max_entries).flatten(),
        );
        let report = |(key, bytes): (u64, [u8; size_of::<Caller>()])| {
            let (caller, slot): (Caller, _) = (zerocopy::transmute!(bytes), Slot::of_key(key));
            // A call that a child has inherited matters only if it has samples.
            let matters = !slot.is_found() || caller.announced != 0;
            (matters && (1..time).contains(&caller.start)).then(|| {
                let labels = self.values().map(|values| values.of_open_call(key));
                (Report::ongoing(&caller, slot, self.lost_reports()), labels.unwrap_or_default())
            })
        };
        by_key.into_iter().filter_map(report).collect()
    }

    /// The figures that the kernel counts for a subject. The others are left at their defaults.
    pub fn figures(&self, subject: usize) -> CallFigures {
        let start = subject * size_of::<CallCounts>();
        let count = |offset| self.counts.word(start + offset).load(Ordering::Relaxed);
        let length = |word| count(offset_of!(CallCounts, lengths) + 8 * word);
        CallFigures {
            untracked: count(offset_of!(CallCounts, untracked)),
            nested: count(offset_of!(CallCounts, nested)),
            resumed: count(offset_of!(CallCounts, resumed)),
            endings: std::array::from_fn(|it| count(offset_of!(CallCounts, endings) + 8 * it)),
            lengths: (0..BUCKETS).map(|bucket| [2 * bucket, 2 * bucket + 1].map(length)).collect(),
            ..CallFigures::default()
        }
    }
}

/// Adds the calls that were found in progress. It also keeps the table's hooks attached.
pub struct CallEditor {
    table: Arc<Table>,
    survey: SharedMemory,
    ebpf: Ebpf,
}

impl CallEditor {
    /// Makes the probes note their hits anew. See [`Caller::highest_hit`].
    pub fn begin_survey(&self) {
        self.table.word(offset_of!(CallControl, survey)).fetch_add(1, Ordering::SeqCst);
    }

    /// The threads of some processes. Those of a few others may be among them.
    pub fn threads_of(&mut self, pids: impl Iterator<Item = Pid>) -> Result<Vec<ListedThread>> {
        let mut bits = [0u64; SURVEYED_WORDS];
        for pid in pids {
            bits[pid.0 as usize / 64 % SURVEYED_WORDS] |= 1 << (pid.0 % 64);
        }
        for (index, word) in bits.into_iter().enumerate() {
            let offset = offset_of!(SurveyControl, pids) + 8 * index;
            self.survey.word(offset).store(word, Ordering::SeqCst);
        }
        let mut threads = Vec::new();
        let take = |thread: &ListedThread| threads.push(thread.clone());
        run_task_iterator(&mut self.ebpf, "list_threads", take).map(|()| threads)
    }

    pub fn get(&self, task: u64, slot: Slot) -> Option<Caller> {
        self.table.callers().get(&(task + slot.0), 0).ok().map(|bytes| zerocopy::transmute!(bytes))
    }

    /// Whether the probes have seen the start or the end of a task's call that has its frame at
    /// `stack_pointer`, or of one further out.
    pub fn has_seen(&self, task: u64, subject: u32, stack_pointer: u64) -> bool {
        let survey = self.table.word(offset_of!(CallControl, survey)).load(Ordering::SeqCst);
        self.get(task, Slot::seen(subject)).is_some_and(|seen| {
            seen.start != 0 && seen.stack_pointer >= stack_pointer
                || seen.survey == survey as u32 && seen.highest_hit >= stack_pointer
        })
    }

    /// Adds a call that was found in progress. Returns the report that it is going on, or `None` if
    /// there is no room.
    pub fn add_found(&self, task: u64, subject: u32, caller: Caller) -> Option<Report> {
        self.table.word(offset_of!(CallControl, has_found_calls)).store(1, Ordering::SeqCst);
        let slot = Slot::found(subject);
        let report = Report::ongoing(&caller, slot, self.table.lost_reports());
        let caller = Caller { announced: report.losses + 1, ..caller };
        let bytes: [u8; size_of::<Caller>()] = zerocopy::transmute!(caller);
        self.table.callers().insert(task + slot.0, bytes, 0).ok().map(|()| report)
    }

    /// Returns false if the kernel has ended that call already.
    pub fn remove_found(&self, task: u64, subject: u32) -> bool {
        self.table.callers().remove(&(task + Slot::found(subject).0)).is_ok()
    }
}

/// Tells the programs in which processes a thread that is in no call of the table is in none at all.
pub struct ProbedProcesses {
    words: SharedMemory,
    is_watched: bool,
}

impl ProbedProcesses {
    fn store(&self, index: u32, value: u64) {
        self.words.word(8 * index as usize).store(value, Ordering::SeqCst);
    }

    /// That is so for the processes that last mapped code, and the threads that began, before `time`.
    pub fn trust_through(&self, time: u64) {
        if self.is_watched {
            self.store(names::VALID_THROUGH, time);
        }
    }

    /// Treats a process as if it had mapped code at `time`. Processes whose pids differ by a multiple
    /// of [`Self::ENTRIES`] share this.
    pub fn distrust_until(&self, pid: Pid, time: u64) {
        self.store(process_word(pid.0 as u32, 0), time);
    }

    pub const ENTRIES: i32 = names::PROCESSES.entries as i32;
}
