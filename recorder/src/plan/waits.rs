//! The events of waits and of their wakers. No perf event takes their samples: eBPF programs on the
//! scheduler's hooks do, and the descriptors only give them ids.

use anyhow::{Result, bail, ensure};
use log::{info, warn};
use recorder_common::field::Field;

use super::events::Spec;
use super::options::{Options, Tasks};
use super::sampling::always_sampled;
use super::{Delivery, Plan, PlannedEvent, Reach, Role};
use crate::filter::Filter;
use crate::format::attr::{Attr, Flags, SampleType};
use crate::format::event_kind::EventKind;
use crate::format::event_name::{WAITS, WAKERS};
use crate::host::clock::Clock;
use crate::host::procfs;

/// The table of threads has room for so many, or for four times those that there are.
const LEAST_ROOM: usize = 1 << 14;

/// The fields that a wait can have besides the usual ones.
const OPTIONAL: SampleType = SampleType::CPU.union(SampleType::CGROUP);
const USUAL: SampleType = SampleType::IDENTIFIER
    .union(SampleType::TIME)
    .union(SampleType::PERIOD)
    .union(SampleType::WEIGHT)
    .union(SampleType::CALLCHAIN);

/// Whose waits are timed, and how.
#[derive(Clone, Debug)]
pub struct Timing {
    pub follows_everyone: bool,
    pub follows_children: bool,
    pub has_wakers: bool,
    /// For how many threads the kernel's table has room, and how many ids may name the target.
    pub room: usize,
    pub most_ids: usize,
    /// If not, each wait's stack is taken as it begins.
    pub has_resume_hook: bool,
}

impl Timing {
    fn new(Options { target, waiting, .. }: &Options) -> Self {
        let follows_everyone = matches!(target.tasks, Tasks::All);
        let mut lister = target.lister(None);
        let threads = match follows_everyone {
            true => procfs::thread_count().unwrap_or(0),
            false => lister.threads().len(),
        };
        Self {
            follows_everyone,
            follows_children: target.inherit,
            has_wakers: waiting.has_wakers,
            room: LEAST_ROOM.max(4 * threads),
            most_ids: 2 * (lister.whole_processes().len() + lister.single_threads().len()) + 256,
            has_resume_hook: true,
        }
    }
}

fn configure(spec: &mut Spec, options: &Options) -> Result<()> {
    let (Options { sampling, waiting, .. }, attr) = (options, &mut spec.attr);
    ensure!(
        spec.rate.is_none(),
        "{WAITS} takes every wait, so it has no rate; use a filter such as 'wait >= 1ms'"
    );
    ensure!(
        attr.flags.is_empty() && sampling.level.is_none(),
        "a wait is in the kernel and in user space alike; drop the modifiers of {WAITS}, --all-user \
         and --all-kernel, or use --user-callchains"
    );
    ensure!(sampling.clock == Clock::MONOTONIC, "waits are timed by the monotonic clock; drop -k");
    attr.period_or_freq = 1;
    attr.config2 = waiting.threshold.map_or(0, |threshold| (threshold.as_nanos() as u64).max(1));
    attr.sample_type = always_sampled(options) | USUAL | (sampling.fields & OPTIONAL);
    attr.sample_type.set(SampleType::CALLCHAIN, spec.callchain.unwrap_or(!waiting.lacks_stacks));
    attr.user_regs = sampling.user_regs;
    attr.sample_type.set(SampleType::REGS_USER, attr.user_regs != 0);
    Ok(())
}

pub(super) fn check_terms(filter: &Filter) -> Result<()> {
    use Field::*;
    let has = |field| {
        matches!(
            field,
            Ip | Mode | Pid | Tid | Cpu | Time | Period | Cgroup | Uid | Gid | Wait | State
        )
    };
    match filter.terms().find(|term| !has(term.field)) {
        Some(term) => bail!(
            "a wait has no `{}`; give each event its own filter, as in -e EVENT --filter A --off-cpu --filter B",
            term.names[0]
        ),
        None => Ok(()),
    }
}

impl PlannedEvent {
    /// Sets up its attr, for which the target's threads need no descriptors.
    pub(super) fn time_waits(&mut self, options: &Options) -> Result<()> {
        configure(&mut self.spec, options)?;
        (self.reach, self.timing) = (Reach::WholeCpus, Some(Timing::new(options)));
        Ok(())
    }

    pub fn takes_stacks_early(&self) -> bool {
        self.timing.as_ref().is_some_and(|timing| !timing.has_resume_hook)
    }

    pub fn settle_without_resume_hook(&mut self) {
        info!(
            "this kernel has no hook where a thread resumes, so every wait's stack is taken and `wait` \
             is tested in userspace, which costs more; Linux 6.16 has one, as does any with kprobes"
        );
        self.timing.iter_mut().for_each(|timing| timing.has_resume_hook = false);
        self.delivery = Delivery::Relayed;
    }
}

impl Plan {
    /// The index of the event of waits.
    pub fn waits(&self) -> Option<usize> {
        self.events.iter().position(|event| event.timing.is_some())
    }

    pub fn wakers(&self) -> Option<usize> {
        self.events.iter().position(|event| event.spec.attr.event_kind() == EventKind::Waker)
    }

    /// Refuses the flags that no event has a use for, and warns of filters that leave one nothing.
    pub(super) fn check_waits(&self, Options { sampling, waiting, .. }: &Options) -> Result<()> {
        let (waits, others): (Vec<_>, Vec<_>) =
            self.events.iter().partition(|event| event.timing.is_some());
        for event in &others {
            if event.filter.as_ref().is_some_and(|it| it.filter.keeps_only_waits()) {
                warn!(
                    "the filter drops every sample of {}, which is no wait; add `|| state == running` \
                     to keep those, or record only -e {WAITS}",
                    event.spec.name
                );
            }
        }
        let flags =
            [(waiting.has_wakers, "--wakers"), (waiting.threshold.is_some(), "--off-cpu-thresh")];
        if let Some((_, flag)) = flags.iter().find(|(is_given, _)| *is_given && waits.is_empty()) {
            bail!("{flag} is about waits; add --off-cpu, --wall or -e {WAITS}");
        }
        ensure!(
            waits.len() <= 1,
            "waits are asked for twice; keep one of --off-cpu, --wall and -e {WAITS}"
        );
        ensure!(
            !waiting.has_wakers || sampling.aggregate.is_none(),
            "--aggregate merges waits, so they cannot keep their wakers; drop one of them"
        );
        ensure!(
            !waiting.has_wakers || self.sample_cpus == self.online,
            "a waker can run on any CPU; drop -C, or use a filter on `cpu` in its place"
        );
        let has_kernel_frames = |Spec { attr, .. }: &Spec| {
            attr.samples(SampleType::CALLCHAIN) && !attr.has(Flags::EXCLUDE_CALLCHAIN_KERNEL)
        };
        ensure!(
            !waiting.has_wakers || has_kernel_frames(&waits[0].spec),
            "--wakers tells an interrupt from a thread by its kernel frames; record those too"
        );
        if waiting.threshold.is_some() && sampling.aggregate.is_none() {
            info!(
                "each wait is a sample of its own, even below --off-cpu-thresh; to drop the short ones, \
                 use a filter such as 'wait >= 1ms'"
            );
        }
        if others.is_empty() {
            ensure!(
                sampling.rate.is_none(),
                "{WAITS} takes every wait, so -F and -c have nothing to set; use a filter such as 'wait >= 1ms'"
            );
            let mut lacking = sampling.fields - USUAL - OPTIONAL - SampleType::WEIGHT_STRUCT;
            lacking.set(SampleType::REGS_INTR, sampling.intr_regs != 0);
            if let Some((field, _)) = lacking.iter_names().next() {
                bail!("a wait has no `{}`; drop the flag that records it", field.to_lowercase());
            }
        }
        Ok(())
    }

    /// Its samples are made like those of the waits, and pass through their rings.
    pub(super) fn add_wakers(&mut self) {
        let Some(waits) = self.waits().map(|index| &self.events[index]) else { return };
        let spec = Spec::new(WAKERS, Attr::of_wakers(&waits.spec.attr));
        self.events.push(PlannedEvent::new(spec, Role::Samples, waits.cpus.clone(), &Tasks::All));
        self.align_wakers();
    }

    /// To be called again if the stacks of the waits are found in another way.
    pub fn align_wakers(&mut self) {
        let Some((waits, index)) = self.waits().zip(self.wakers()) else { return };
        let waits = &self.events[waits];
        let (attr, user_stack) = (Attr::of_wakers(&waits.spec.attr), waits.user_stack);
        let ring_fields = Attr::of_wakers(&waits.ring_attr()).sample_type;
        let wakers = &mut self.events[index];
        (wakers.spec.attr, wakers.delivery) = (attr, Delivery::Relayed);
        (wakers.user_stack, wakers.ring_fields) = (user_stack, ring_fields);
    }
}

/// Makes a clock the running half of `--wall`. An idle CPU's time is no thread's.
pub(super) fn join_wall(spec: &mut Spec) {
    if spec.attr.is_clock() {
        spec.attr.mark_part_of_wall();
        spec.attr.flags |= Flags::EXCLUDE_IDLE;
    }
}
