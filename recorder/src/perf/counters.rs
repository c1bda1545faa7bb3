//! The open events: a descriptor for each event, and for each CPU, thread or both.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::event::{EventFd, Reading, Subject};
use super::refusal;
use super::rings::Rings;
use crate::format::Tid;
use crate::format::attr::{Attr, Flags, SampleType};
use crate::plan::options::EventsOn;
use crate::plan::{Plan, PlannedEvent, Reach};

/// A thread that starts while its parent's event is being enabled or disabled can inherit the old
/// state, and would pass that on for good. So each switch is repeated at once, and again after each
/// of these pauses, in milliseconds.
const REPEAT_PAUSES: [u64; 6] = [1, 2, 8, 32, 128, 512];

struct Descriptor {
    fd: EventFd,
    /// If `fd` has a tracepoint event filter, a second event that counts the hits without that
    /// filter.
    all_hits: Option<EventFd>,
    id: u64,
    /// For a descriptor that is bound to no CPU, this is the first of its event's CPUs.
    cpu: u32,
    thread: Option<Tid>,
    /// Whether it is one of a movable event's descriptors on CPUs.
    is_for_moves: bool,
    /// What the descriptors that this one replaced had counted. See [`Counters::reopen`].
    earlier: Reading,
}

/// Both lists have an entry for each event of the plan.
pub struct Counters {
    descriptors: Vec<Vec<Descriptor>>,
    /// `None` until the event is first enabled or disabled here. An exec may have enabled it
    /// anyway.
    enabled: Vec<Option<bool>>,
    /// Where the plan's movable events are.
    pub events_on: EventsOn,
    /// When the latest switch was last repeated, and the rest of [`REPEAT_PAUSES`].
    repeats: Option<(Instant, &'static [u64])>,
}

/// What newly opened events are connected to.
pub struct Wiring<'a> {
    pub rings: &'a Rings,
    /// For each event of the plan, the eBPF program to attach to it.
    pub programs: Vec<Option<BorrowedFd<'a>>>,
}

/// Why an event could not be opened, as the kernel's error number and as a message for the user.
pub struct Failure {
    pub errno: Errno,
    pub error: anyhow::Error,
}

impl Counters {
    fn empty(plan: &Plan) -> Self {
        let descriptors = plan.events.iter().map(|_| Vec::new()).collect();
        let enabled = vec![None; plan.events.len()];
        Self { descriptors, enabled, events_on: EventsOn::Tasks, repeats: None }
    }

    /// Opens the events that watch whole CPUs, or may move there. Like all events, they are disabled
    /// at first.
    pub fn open_on_cpus(plan: &Plan, wiring: &Wiring) -> Result<Self> {
        let mut counters = Self::empty(plan);
        let is_on_cpus =
            |&it: &usize| plan.events[it].reach == Reach::WholeCpus || plan.is_movable(it);
        for index in (0..plan.events.len()).filter(is_on_cpus) {
            counters.open_event(plan, index, None, wiring).map_err(|failure| failure.error)?;
        }
        Ok(counters)
    }

    /// Opens the per-thread events on `tid`. A failure changes nothing.
    pub fn open_on_thread(
        &mut self,
        plan: &Plan,
        tid: Tid,
        wiring: &Wiring,
    ) -> Result<(), Failure> {
        let mut events =
            (0..plan.events.len()).filter(|&it| plan.events[it].reach != Reach::WholeCpus);
        events.try_for_each(|index| self.open_event(plan, index, Some(tid), wiring)).inspect_err(
            |_| {
                for descriptors in &mut self.descriptors {
                    while descriptors.pop_if(|last| last.thread == Some(tid)).is_some() {}
                }
            },
        )
    }

    /// Closes the events of the chosen threads, and with them the copies that other threads
    /// inherited.
    pub fn close_on_threads(&mut self, is_chosen: impl Fn(Tid) -> bool) {
        for descriptors in &mut self.descriptors {
            descriptors.retain(|descriptor| !descriptor.thread.is_some_and(&is_chosen));
        }
    }

    fn open_event(
        &mut self,
        plan: &Plan,
        index: usize,
        thread: Option<Tid>,
        wiring: &Wiring,
    ) -> Result<(), Failure> {
        let event @ PlannedEvent { spec, leader, cgroup, .. } = &plan.events[index];
        let everyone =
            cgroup.as_ref().map_or(Subject::Everyone, |it| Subject::Cgroup(it.dir.as_fd()));
        let subject = thread.map_or(everyone, Subject::Thread);
        // A thread's event whose samples are relayed needs no ring, and so no copy for each CPU.
        let has_ring = event.reach != Reach::Threads || thread.is_none();
        // The descriptors that an event moves to get their program when it first does.
        let is_for_moves = thread.is_none() && plan.is_movable(index);
        let (attr, program) = if is_for_moves {
            (event.attr_on_cpus(), None)
        } else {
            (spec.attr, wiring.programs[index])
        };
        let rings = wiring.rings.of_event(index, event.role);
        for ring in rings.take(if has_ring { usize::MAX } else { 1 }) {
            // A group's members have the same CPUs, so their descriptors line up.
            let position = self.descriptors[index].len();
            let leader = leader.map(|leader| &self.descriptors[leader][position].fd);
            let cpu = has_ring.then_some(ring.cpu);
            let fd = EventFd::open(&attr, subject, cpu, leader).map_err(|errno| Failure {
                errno,
                error: refusal::event(&spec.name, &spec.attr, subject, errno),
            })?;
            let failed = |step: &'static str| {
                let name = &spec.name;
                move |errno| Failure {
                    errno,
                    error: anyhow::anyhow!("cannot {step} the event `{name}`: {errno}"),
                }
            };
            if has_ring {
                fd.write_to(&ring.owner).map_err(failed("give a ring to"))?;
            }
            if let Some(program) = program {
                fd.attach(program).map_err(failed("attach the filter to"))?;
            }
            let all_hits = event.event_filter().map(|text| {
                fd.set_filter(text).map_err(failed("set the filter of"))?;
                // In the same group, so that the two start and stop together.
                let flags = spec.attr.flags
                    - (Flags::DISABLED | Flags::ENABLE_ON_EXEC | Flags::PINNED | Flags::EXCLUSIVE);
                let counting = Attr {
                    flags,
                    period_or_freq: 0,
                    sample_type: SampleType::empty(),
                    user_regs: 0,
                    intr_regs: 0,
                    ..spec.attr
                };
                EventFd::open(&counting, subject, cpu, leader.or(Some(&fd)))
                    .map_err(failed("count"))
            });
            let all_hits = all_hits.transpose()?;
            let id = fd.id().map_err(failed("identify"))?;
            self.descriptors[index].push(Descriptor {
                fd,
                all_hits,
                id,
                cpu: ring.cpu,
                thread,
                is_for_moves,
                earlier: Reading::default(),
            });
        }
        Ok(())
    }

    /// Opens the events of a group again, on the cgroup that the plan now has for them. Their
    /// counts go on from where they were. A failure changes nothing.
    pub fn reopen(&mut self, plan: &Plan, group: Range<usize>, wiring: &Wiring) -> Result<()> {
        let mut new = Self::empty(plan);
        for index in group.clone() {
            new.open_event(plan, index, None, wiring).map_err(|failure| failure.error)?;
            for descriptor in &mut new.descriptors[index] {
                descriptor.earlier = self.read(index, descriptor.cpu)?;
            }
        }
        if self.enabled[group.start] == Some(true) {
            new.set_enabled(plan, true, |_| true)?;
        }
        self.descriptors[group.clone()].swap_with_slice(&mut new.descriptors[group]);
        Ok(())
    }

    pub fn ids(&self, event: usize) -> Vec<u64> {
        self.descriptors[event].iter().map(|descriptor| descriptor.id).collect()
    }

    /// Enables or disables the events that `is_chosen` picks. The members of a group follow their
    /// leader.
    pub fn set_enabled(
        &mut self,
        plan: &Plan,
        enabled: bool,
        is_chosen: impl Fn(&PlannedEvent) -> bool,
    ) -> Result<()> {
        for (index, event) in plan.events.iter().enumerate() {
            if event.leader.is_none() && is_chosen(event) {
                self.switch(plan, index, enabled)?;
            }
        }
        self.repeat_switches_with(plan, &REPEAT_PAUSES);
        Ok(())
    }

    /// Each of an event's descriptors, and whether it is in use. Those of a movable event are only
    /// in one of its two places.
    fn in_use(&self, plan: &Plan, event: usize) -> impl Iterator<Item = (&Descriptor, bool)> {
        let (is_movable, is_on_cpus) = (plan.is_movable(event), self.events_on == EventsOn::Cpus);
        let descriptors = self.descriptors[event].iter();
        descriptors.map(move |it| (it, !is_movable || it.is_for_moves == is_on_cpus))
    }

    /// Descriptors are enabled before others are disabled, so that a move leaves no gap.
    fn switch(&mut self, plan: &Plan, event: usize, enabled: bool) -> Result<()> {
        for state in [true, false] {
            let mut chosen = self.in_use(plan, event).filter(|it| (enabled && it.1) == state);
            chosen.try_for_each(|(descriptor, _)| descriptor.fd.set_enabled(state)).with_context(
                || format!("cannot switch the event `{}`", plan.events[event].spec.name),
            )?;
        }
        self.enabled[event] = Some(enabled);
        Ok(())
    }

    /// Attaches the program for a movable event's descriptors on CPUs.
    pub fn attach_on_cpus(&self, event: usize, program: BorrowedFd) -> Result<(), Errno> {
        let mut on_cpus = self.descriptors[event].iter().filter(|it| it.is_for_moves);
        on_cpus.try_for_each(|descriptor| descriptor.fd.attach(program))
    }

    /// Moves the movable events. A command must have started.
    pub fn move_to(&mut self, plan: &Plan, place: EventsOn) -> Result<()> {
        self.events_on = place;
        for index in (0..plan.events.len()).filter(|&index| plan.is_movable(index)) {
            let enabled = self.enabled[index].unwrap_or(plan.events[index].waits_for_exec());
            self.switch(plan, index, enabled)?;
        }
        self.repeat_switches_with(plan, &REPEAT_PAUSES);
        Ok(())
    }

    /// When [`Self::repeat_switches`] is due.
    pub fn next_repeat(&self) -> Option<Instant> {
        let (last, pauses) = self.repeats?;
        Some(last + Duration::from_millis(*pauses.first()?))
    }

    pub fn repeat_switches(&mut self, plan: &Plan) {
        if let Some((_, [_, pauses @ ..])) = self.repeats {
            self.repeat_switches_with(plan, pauses);
        }
    }

    fn repeat_switches_with(&mut self, plan: &Plan, pauses: &'static [u64]) {
        self.repeats = None;
        for (index, event) in plan.events.iter().enumerate() {
            if let Some(enabled) = self.enabled[index]
                && event.reach != Reach::WholeCpus
                && event.spec.attr.has(Flags::INHERIT)
            {
                for (descriptor, is_in_use) in self.in_use(plan, index) {
                    // The same call has succeeded before.
                    let _ = descriptor.fd.set_enabled(enabled && is_in_use);
                }
                self.repeats = Some((Instant::now(), pauses));
            }
        }
    }

    /// What a movable event has counted on one CPU while it was on CPUs, for all tasks.
    pub fn read_moved(&self, event: usize, cpu: u32) -> Result<Reading> {
        self.read_where(event, |it| it.cpu == cpu && it.is_for_moves)
    }

    /// The sum over an event's threads on one CPU, without [`Self::read_moved`].
    pub fn read(&self, event: usize, cpu: u32) -> Result<Reading> {
        self.read_where(event, |it| it.cpu == cpu && !it.is_for_moves)
    }

    fn read_where(&self, event: usize, is_chosen: impl Fn(&Descriptor) -> bool) -> Result<Reading> {
        let mut total = Reading::default();
        for descriptor in self.descriptors[event].iter().filter(|it| is_chosen(it)) {
            // All hits are read first, so that a hit in between is never taken for a filtered one.
            let all = descriptor.all_hits.as_ref().map(EventFd::read).transpose();
            let (all, passed) = all
                .and_then(|all| Ok((all, descriptor.fd.read()?)))
                .context("cannot read an event's count")?;
            let filtered = all.map_or(0, |all| all.count.saturating_sub(passed.count));
            total += descriptor.earlier;
            total += Reading { count: passed.count + filtered, filtered, ..passed };
        }
        Ok(total)
    }

    /// Whether every watched thread has ended, along with all that inherited its events. The poll
    /// can consume a ring's wakeup, so a drain must follow.
    pub fn all_ended(&self) -> bool {
        let side_band = self.descriptors.last().map_or(&[][..], Vec::as_slice);
        side_band.iter().filter(|descriptor| descriptor.cpu == side_band[0].cpu).all(|descriptor| {
            let mut request = [PollFd::new(&descriptor.fd, PollFlags::empty())];
            poll(&mut request, Some(&Timespec::default())).is_ok()
                && request[0].revents().contains(PollFlags::HUP)
        })
    }
}
