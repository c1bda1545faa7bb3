//! The source of waits (`offcpu-time`) and of their wakers (`offcpu-waker`).
//!
//! A program on `sched_switch` keeps a table of the target's threads, with the time at which each
//! left its CPU. A blocked thread's stack does not change, so the filter is evaluated by a second
//! hook, the resume hook, which runs in the thread when it gets a CPU again. That hook relays a
//! kept wait like any filtered sample. Userspace then makes the sample, since a wait's time and
//! period are not the relay's.
//!
//! On a kernel without a resume hook, each stack is sent as its wait begins, and [`pairing`]
//! matches beginnings with ends.
//!
//! Threads that are still waiting when a file ends are found by an eBPF task iterator, and
//! [`blocked`] reads their stacks. The time that such a thread has waited so far is written as a
//! *piece* of its wait.

mod blocked;
mod goroutines;
mod pairing;
mod plan;
mod programs;
mod recording;
mod settings;
mod wait_sample;

use anyhow::{Context, Result};
use log::{debug, info};
use recorder_common::field::Field;
use zerocopy::IntoBytes;

use programs::{NoResumeHook, WaitPrograms};
use recording::OpenWaits;
use settings::Tracking;

use super::loader::Kernel;
use super::{Attach, Loader, Source};
use crate::bpf::{self, KernelFilter, Object, objects};
use crate::format::Header;
use crate::format::ledger::Ledger;
use crate::host::cpus::CpuList;
use crate::host::scheduler::Scheduler;
use crate::perf::refusal;
use crate::plan::{Delivery, PlannedEvent};

pub struct Waits;

impl Source for Waits {
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>> {
        if plan::waits_in(loader.plan).is_none() {
            return Ok(None);
        }
        let mut tracking = Tracking::new(loader.options);
        let mut loaded = loader.load_events(self, |event, kernel| {
            load(event, &tracking, kernel).or_else(|error| {
                if !error.is::<NoResumeHook>() {
                    return Err(error);
                }
                debug!("{error:#}");
                do_without_resume_hook(event, &mut tracking);
                load(event, &tracking, kernel)
            })
        })?;
        plan::align_wakers(loader.plan);
        Ok(loaded.pop().map(|(event, programs)| -> Attach {
            Box::new(move |context| {
                Ok(Box::new(OpenWaits::attach(event, programs, &tracking, context)?))
            })
        }))
    }

    fn warnings(&self, header: &Header, ledger: &Ledger) -> Vec<String> {
        let has_untracked = (0..header.events.len()).any(|event| ledger.tally(event).untracked > 0);
        let untracked = "some threads' waits are missing and uncounted, since the target grew to \
                         more threads than there was room for; record again now that it has them";
        let warnings = [(has_untracked, untracked), (ledger.go_processes > 0, goroutines::WARNING)];
        warnings.into_iter().filter(|warning| warning.0).map(|warning| warning.1.into()).collect()
    }
}

fn do_without_resume_hook(event: &mut PlannedEvent, tracking: &mut Tracking) {
    info!(
        "this kernel has no hook where a thread resumes, so every wait's stack is taken and `wait` \
         is tested in userspace, which costs more; Linux 6.16 has one, as does any with kprobes"
    );
    tracking.has_resume_hook = false;
    event.delivery = Delivery::Relayed;
    event.fallback = Some("stacks are taken as waits begin, and times are tested in userspace");
}

fn load(
    event: &PlannedEvent,
    tracking: &Tracking,
    kernel: &Kernel,
) -> Result<(KernelFilter, WaitPrograms)> {
    let mut settings = bpf::settings::for_event(event, kernel.machine)?;
    if !tracking.has_resume_hook {
        // The filter then runs as a wait begins, but a wait's `cpu` is the CPU that it ends on.
        settings.direct.remove(Field::Cpu);
    }
    let refused = || refusal::program(&event.spec.name);
    let types = kernel.machine.types();
    let scheduler = Scheduler::of_this_kernel();
    let cpus = CpuList::possible()?.index_bound();
    let described = types
        .btf()
        .and_then(|btf| Some((btf, settings::for_event(event, tracking, &scheduler, cpus, btf)?)));
    let (btf, wait_settings) = described
        .context("its BTF does not describe the scheduler as expected")
        .with_context(refused)?;
    let hooks = scheduler.clone();
    let object = Object {
        map_sizes: vec![
            ("THREADS_BY_ADDRESS", tracking.max_threads as u32),
            ("WANTED", tracking.max_target_ids as u32),
            ("WAIT_CPUS", cpus),
        ],
        globals: vec![("WAIT_SETTINGS", wait_settings.as_bytes())],
        trim_kernel_frames: Some(Box::new(move |frames| hooks.without_hook(frames))),
        ..Object::new(objects::WAITS.best_for(types), settings)
    };
    let (filter, ebpf) = kernel.load(event, object)?;
    let programs = WaitPrograms::attach(ebpf, tracking, scheduler, cpus, btf);
    Ok((filter, programs.with_context(refused)?))
}
