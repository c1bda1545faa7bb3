//! Attaches the eBPF programs that time waits to the scheduler, and controls them. See
//! `recorder_common::waits`.
//!
//! The programs count only the time between two limits that userspace sets in shared memory, so
//! counting starts or stops for all threads with one store.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::HashMap;
use aya::programs::KProbe;
use foldhash::HashSet;
use log::debug;
use recorder_common::lengths::BUCKETS;
use recorder_common::wait_sampling::Sampler;
use recorder_common::waits::{Control, OpenWait, WHOLE_PROCESS, Wait, WaitCpu, pass};
use zerocopy::{FromBytes, IntoBytes};

use super::settings::Tracking;
use crate::bpf::{
    ProgramSymbols, attach_raw_tracepoint, attach_to_tracepoint, load_task_iterator, map_array,
    program, run_task_iterator,
};
use crate::format::{Pid, Tid};
use crate::host::btf::Btf;
use crate::host::scheduler::Scheduler;
use crate::perf::shared::SharedMemory;
use recorder_common::labels::List;

/// The error for a kernel that cannot run a program in a thread that has just got a CPU.
#[derive(Debug)]
pub struct NoResumeHook;

impl std::fmt::Display for NoResumeHook {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the kernel has no hook where a thread resumes")
    }
}

/// A histogram of the lengths of waits: for each bucket, the number of pieces and their total
/// nanoseconds.
pub type Lengths = [[u64; 2]; BUCKETS];

/// What the iterator reports of a waiting thread, if waits have labels.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct LabelledWait {
    wait: OpenWait,
    labels: List,
}

pub struct WaitPrograms {
    /// Keeps the hooks attached.
    ebpf: Ebpf,
    control: SharedMemory,
    cpus: SharedMemory,
    possible_cpus: u32,
    pub scheduler: Scheduler,
}

fn attach_to_resume(ebpf: &mut Ebpf, scheduler: &Scheduler) -> Result<()> {
    if scheduler.has_exit_tracepoint {
        return attach_raw_tracepoint(ebpf, "resume", "sched_exit_tp");
    }
    let function = scheduler.switch_function.as_ref().context(NoResumeHook)?;
    let program: &mut KProbe = program(ebpf, "resume_probed")?.try_into()?;
    program.load()?;
    program.attach(function, 0).map(drop).context(NoResumeHook)
}

impl WaitPrograms {
    /// Attaches the programs. They count nothing until [`Self::count_from`] is called.
    pub(super) fn attach(
        mut ebpf: Ebpf,
        tracking: &Tracking,
        scheduler: Scheduler,
        possible_cpus: u32,
        btf: &Btf,
    ) -> Result<Self> {
        if tracking.has_resume_hook {
            attach_to_resume(&mut ebpf, &scheduler)?;
        }
        let attach =
            |ebpf: &mut Ebpf, name, tracepoint| attach_to_tracepoint(ebpf, name, tracepoint, btf);
        if let Err(error) = attach(&mut ebpf, "switch", "sched_switch") {
            debug!("sched_switch lacks the state: {}", error.root_cause());
            attach(&mut ebpf, "switch_without_state", "sched_switch")?;
        }
        // A tracepoint's programs run in the order in which they were attached, and this program
        // must run after the one above.
        if !tracking.has_resume_hook {
            attach(&mut ebpf, "without_resume", "sched_switch")?;
        }
        attach(&mut ebpf, "fork", "sched_process_fork")?;
        if tracking.has_wakers {
            attach(&mut ebpf, "wake", "sched_waking")?;
        }
        load_task_iterator(&mut ebpf, "survey", btf)?;
        let control = map_array(&ebpf, "CONTROL", size_of::<Control>())?;
        let cpus = map_array(&ebpf, "WAIT_CPUS", possible_cpus as usize * size_of::<WaitCpu>())?;
        Ok(Self { ebpf, control, cpus, possible_cpus, scheduler })
    }

    pub fn symbols(&self) -> ProgramSymbols {
        let mut symbols = ProgramSymbols::default();
        symbols.add_object(&self.ebpf);
        symbols
    }

    fn set(&self, offset: usize, value: u64) {
        self.control.word(offset).store(value, Ordering::SeqCst);
    }

    /// Sets the id of the cgroup that the target is confined to.
    pub fn confine_to_cgroup(&self, id: u64) {
        self.set(offset_of!(Control, cgroup), id);
    }

    /// Without a resume hook: sets whether a stack is sent as each wait begins.
    pub fn send_beginnings(&self, are_sent: bool) {
        self.set(offset_of!(Control, sends_beginnings), are_sent.into());
    }

    pub fn count_from(&self, time: u64) {
        self.set(offset_of!(Control, floor), time);
        self.set(offset_of!(Control, ceiling), u64::MAX);
    }

    pub fn count_up_to(&self, time: u64) {
        self.set(offset_of!(Control, ceiling), time);
    }

    /// Stops all counting, even of time before the limit of [`Self::count_up_to`] that has not been
    /// reported yet.
    pub fn count_nothing(&self) {
        self.set(offset_of!(Control, floor), u64::MAX);
    }

    /// Enters the target's threads into the kernel's table, so that their waits are timed. With
    /// `from_next_exec`, each thread is timed only from its next exec on.
    pub fn add_target(
        &mut self,
        processes: &[Pid],
        threads: &[Tid],
        from_next_exec: bool,
    ) -> Result<()> {
        let map = self.ebpf.map_mut("WANTED").context("the eBPF object lacks WANTED")?;
        let mut wanted: HashMap<_, u64, u64> = map.try_into()?;
        let of_processes = processes.iter().map(|pid| WHOLE_PROCESS | pid.0 as u64);
        for key in of_processes.chain(threads.iter().map(|tid| tid.0 as u64)) {
            wanted.insert(key, u64::from(from_next_exec), 0)?;
        }
        // The iterator runs twice, since a thread that starts during the first run can get an id
        // that the iterator has already passed.
        (0..2).try_for_each(|_| self.run_iterator(pass::ENROL, |_: &u8| {}))
    }

    /// Calls `take` for each waiting thread whose wait is at least `least_length` long at `time`.
    pub fn list_unfinished(
        &mut self,
        time: u64,
        least_length: u64,
        has_labels: bool,
        mut take: impl FnMut(&OpenWait, &[u8]),
    ) -> Result<()> {
        self.set(offset_of!(Control, time), time);
        self.set(offset_of!(Control, least_length), least_length);
        if has_labels {
            self.run_iterator(pass::LOOK, |it: &LabelledWait| take(&it.wait, it.labels.entries()))
        } else {
            self.run_iterator(pass::LOOK, |wait| take(wait, &[]))
        }
    }

    /// Returns a piece of each wait that is still going on, for the time and the least length of the
    /// last [`Self::list_unfinished`].
    pub fn confirm(&mut self) -> Result<Vec<Wait>> {
        self.pieces(pass::CONFIRM)
    }

    /// Like [`Self::confirm`], but the kernel will not report the time of these pieces again.
    pub fn claim(&mut self) -> Result<Vec<Wait>> {
        let mut claimed = self.pieces(pass::CLAIM)?;
        let missed = HashSet::from_iter(self.pieces(pass::VERIFY)?.iter().map(|it| it.task));
        claimed.retain(|piece| !missed.contains(&piece.task));
        Ok(claimed)
    }

    fn pieces(&mut self, pass: u64) -> Result<Vec<Wait>> {
        let mut pieces = Vec::new();
        self.run_iterator(pass, |piece: &Wait| pieces.push(*piece))?;
        Ok(pieces)
    }

    /// Runs the task iterator in the mode `pass`, and calls `take` with each of its reports.
    fn run_iterator<T: FromBytes + IntoBytes>(
        &mut self,
        pass: u64,
        take: impl FnMut(&T),
    ) -> Result<()> {
        self.set(offset_of!(Control, pass), pass);
        run_task_iterator(&mut self.ebpf, "survey", take)
    }

    /// How often the kernel's table of threads had no room for a thread.
    pub fn untracked(&self) -> u64 {
        self.control.word(offset_of!(Control, untracked)).load(Ordering::Relaxed)
    }

    /// The waits that were sampled out, their time, and the weight that was added to kept waits.
    pub fn sampled_out(&self) -> [u64; 3] {
        let figures = [
            offset_of!(Sampler, sampled_out),
            offset_of!(Sampler, sampled_out_ns),
            offset_of!(Sampler, added_ns),
        ];
        figures.map(|figure| self.cpus.sum_over::<WaitCpu>(offset_of!(WaitCpu, sampler) + figure))
    }

    /// The histogram of the waits that have ended, summed over all CPUs.
    pub fn lengths(&self) -> Lengths {
        let mut lengths = [[0; 2]; BUCKETS];
        for cpu in 0..self.possible_cpus as usize {
            let start = cpu * size_of::<WaitCpu>() + offset_of!(WaitCpu, lengths);
            for (index, total) in lengths.as_flattened_mut().iter_mut().enumerate() {
                *total += self.cpus.word(start + 8 * index).load(Ordering::Relaxed);
            }
        }
        lengths
    }
}
