//! The open events: one descriptor for each event, CPU and thread.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use log::{debug, info, warn};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::event::{EventFd, Reading, Subject};
use super::refusal;
use super::rings::Rings;
use crate::format::Tid;
use crate::format::attr::{Attr, Flags, ReadFormat, SampleType, pmu, software};
use crate::plan::events::Spec;
use crate::plan::{Plan, PlannedEvent};

struct Descriptor {
    fd: EventFd,
    /// Counts every hit, where an event filter keeps some from being counted by `fd`.
    all_hits: Option<EventFd>,
    id: u64,
    cpu: u32,
    /// What those had counted that it took the place of.
    earlier: Reading,
}

/// Both lists have an entry for each event of the plan.
pub struct Counters {
    descriptors: Vec<Vec<Descriptor>>,
    enabled: Vec<bool>,
}

pub struct Wiring<'a> {
    pub rings: &'a Rings,
    /// For each event of the plan.
    pub programs: Vec<Option<BorrowedFd<'a>>>,
    /// Whether to leave out the threads that may not be traced, as `-u` must.
    pub skip_forbidden: bool,
}

impl Counters {
    fn empty(plan: &Plan) -> Self {
        let descriptors = plan.events.iter().map(|_| Vec::new()).collect();
        Self { descriptors, enabled: vec![false; plan.events.len()] }
    }

    /// Opens the events, disabled, on `threads` or on whole CPUs. Where an event works only with
    /// less than was implied, the plan is changed to match.
    pub fn open(plan: &mut Plan, threads: Option<&[Tid]>, wiring: &Wiring) -> Result<Self> {
        let mut counters = Self::empty(plan);
        let Some(threads) = threads else {
            counters
                .open_subject(plan, Subject::Everyone, wiring)
                .map_err(|failure| failure.error)?;
            return Ok(counters);
        };
        let mut forbidden = Vec::new();
        for &tid in threads {
            let lengths: Vec<_> = counters.descriptors.iter().map(Vec::len).collect();
            let Err(failure) = counters.open_subject(plan, Subject::Thread(tid), wiring) else {
                continue;
            };
            counters
                .descriptors
                .iter_mut()
                .zip(lengths)
                .for_each(|(descriptors, len)| descriptors.truncate(len));
            match failure.errno {
                Errno::SRCH => {}
                Errno::ACCESS if wiring.skip_forbidden => forbidden.push(failure.error),
                _ => return Err(failure.error),
            }
        }
        if counters.descriptors[0].is_empty() && !forbidden.is_empty() {
            return Err(forbidden.remove(0));
        }
        ensure!(
            !counters.descriptors[0].is_empty(),
            "the target ended before recording began; name a running one"
        );
        if !forbidden.is_empty() {
            warn!(
                "left out {} threads that may not be traced; run it with sudo to include them",
                forbidden.len()
            );
        }
        Ok(counters)
    }

    fn open_subject(
        &mut self,
        plan: &mut Plan,
        subject: Subject,
        wiring: &Wiring,
    ) -> Result<(), Failure> {
        (0..plan.events.len()).try_for_each(|index| self.open_event(plan, index, subject, wiring))
    }

    fn open_event(
        &mut self,
        plan: &mut Plan,
        index: usize,
        subject: Subject,
        wiring: &Wiring,
    ) -> Result<(), Failure> {
        let PlannedEvent { spec, leader, cgroup, filter, role, .. } = &mut plan.events[index];
        let event_filter = filter.as_ref().and_then(|filter| filter.event_filter.as_deref());
        let subject = cgroup.as_ref().map_or(subject, |cgroup| Subject::Cgroup(cgroup.dir.as_fd()));
        for ring in wiring.rings.of_event(index, *role) {
            // A group's members have the same CPUs, so their descriptors line up.
            let position = self.descriptors[index].len();
            let leader = leader.map(|leader| &self.descriptors[leader][position].fd);
            let opened = match position {
                0 => open_adapting(spec, subject, ring.cpu, leader),
                _ => EventFd::open(&spec.attr, subject, ring.cpu, leader),
            };
            let fd = opened.map_err(|errno| {
                Failure::of_open(&spec.name, &spec.attr, subject, ring.cpu, errno)
            })?;
            let failed = |step: &'static str| {
                let name = &spec.name;
                move |errno| Failure {
                    errno,
                    error: anyhow::anyhow!("cannot {step} the event `{name}`: {errno}"),
                }
            };
            fd.write_to(&ring.owner).map_err(failed("give a ring to"))?;
            if let Some(program) = wiring.programs[index] {
                fd.attach(program).map_err(failed("attach the filter to"))?;
            }
            let all_hits = event_filter.map(|text| {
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
                EventFd::open(&counting, subject, ring.cpu, leader.or(Some(&fd)))
                    .map_err(failed("count"))
            });
            let all_hits = all_hits.transpose()?;
            let id = fd.id().map_err(failed("identify"))?;
            self.descriptors[index].push(Descriptor {
                fd,
                all_hits,
                id,
                cpu: ring.cpu,
                earlier: Reading::default(),
            });
        }
        Ok(())
    }

    /// Opens the events of a group again, on the cgroup that the plan now has for them. Their
    /// counts go on from where they were. A failure changes nothing.
    pub fn reopen(&mut self, plan: &mut Plan, group: Range<usize>, wiring: &Wiring) -> Result<()> {
        let mut new = Self::empty(plan);
        for index in group.clone() {
            new.open_event(plan, index, Subject::Everyone, wiring)
                .map_err(|failure| failure.error)?;
            for descriptor in &mut new.descriptors[index] {
                descriptor.earlier = self.read(index, descriptor.cpu)?;
            }
        }
        if self.enabled[group.start] {
            new.set_enabled(plan, true, |_| true)?;
        }
        self.descriptors[group.clone()].swap_with_slice(&mut new.descriptors[group]);
        Ok(())
    }

    pub fn ids(&self, event: usize) -> Vec<u64> {
        self.descriptors[event].iter().map(|descriptor| descriptor.id).collect()
    }

    /// Switches the events that `is_chosen` picks. The members of a group follow their leader.
    pub fn set_enabled(
        &mut self,
        plan: &Plan,
        enabled: bool,
        is_chosen: impl Fn(&PlannedEvent) -> bool,
    ) -> Result<()> {
        for (index, (event, descriptors)) in plan.events.iter().zip(&self.descriptors).enumerate() {
            if event.leader.is_none() && is_chosen(event) {
                (descriptors.iter().try_for_each(|descriptor| descriptor.fd.set_enabled(enabled)))
                    .with_context(|| format!("cannot switch the event `{}`", event.spec.name))?;
                self.enabled[index] = enabled;
            }
        }
        Ok(())
    }

    /// The sum over an event's threads on one CPU.
    pub fn read(&self, event: usize, cpu: u32) -> Result<Reading> {
        let mut total = Reading::default();
        for descriptor in self.descriptors[event].iter().filter(|descriptor| descriptor.cpu == cpu)
        {
            // All hits are read first, so that a hit in between is never taken for a filtered one.
            let all = descriptor.all_hits.as_ref().map(EventFd::read).transpose();
            let (all, passed) = all
                .and_then(|all| Ok((all, descriptor.fd.read()?)))
                .context("cannot read an event's count")?;
            let filtered = all.map_or(0, |all| all.count.saturating_sub(passed.count));
            total.count += descriptor.earlier.count + passed.count + filtered;
            total.filtered += descriptor.earlier.filtered + filtered;
            total.lost += descriptor.earlier.lost + passed.lost;
        }
        Ok(total)
    }

    /// Whether every watched thread has ended, with all that inherited from it. Asking can take
    /// a ring's wakeup, so a drain must follow.
    pub fn all_ended(&self) -> bool {
        let side_band = self.descriptors.last().map_or(&[][..], Vec::as_slice);
        side_band.iter().filter(|descriptor| descriptor.cpu == side_band[0].cpu).all(|descriptor| {
            let mut request = [PollFd::new(&descriptor.fd, PollFlags::empty())];
            poll(&mut request, Some(&Timespec::default())).is_ok()
                && request[0].revents().contains(PollFlags::HUP)
        })
    }
}

struct Failure {
    errno: Errno,
    error: anyhow::Error,
}

impl Failure {
    fn of_open(name: &str, attr: &Attr, subject: Subject, cpu: u32, errno: Errno) -> Self {
        let probe = Attr {
            flags: Flags::DISABLED | Flags::EXCLUDE_KERNEL,
            read_format: ReadFormat::LOST,
            ..Attr::new(pmu::SOFTWARE, software::DUMMY)
        };
        let is_old_kernel =
            errno == Errno::INVAL && EventFd::open(&probe, Subject::ThisThread, cpu, None).is_err();
        let error = if is_old_kernel {
            refusal::old_kernel()
        } else {
            refusal::event(name, attr, subject, errno)
        };
        Self { errno, error }
    }
}

/// Opens an event's first descriptor, giving up what the user did not insist on until it works.
/// If nothing does, leaves the last attr that was tried, so that the refusal can name its cause.
fn open_adapting(
    spec: &mut Spec,
    subject: Subject,
    cpu: u32,
    leader: Option<&EventFd>,
) -> Result<EventFd, Errno> {
    let open = |attr: &Attr| EventFd::open(attr, subject, cpu, leader);
    let mut attr = spec.attr;
    let lowest_precision = if spec.best_precision { 0 } else { attr.precision() };
    let mut refused = (attr, Errno::INVAL);
    for precision in (lowest_precision..=attr.precision()).rev() {
        attr.set_precision(precision);
        // Some PMUs cannot tell guests from the host, and others cannot sample guests.
        let chose_guests = attr.flags.intersects(Flags::EXCLUDE_GUEST | Flags::EXCLUDE_HOST);
        let host_only = Attr { flags: attr.flags | Flags::EXCLUDE_GUEST, ..attr };
        for mut attr in [attr, host_only].into_iter().take(if chose_guests { 1 } else { 2 }) {
            let mut opened = open(&attr);
            let user_only = !spec.levels_chosen
                && !attr.has(Flags::EXCLUDE_KERNEL)
                && opened.as_ref().is_err_and(|&e| e == Errno::ACCESS);
            if user_only {
                attr.flags |= Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV;
                opened = open(&attr);
            }
            match opened {
                Ok(fd) => {
                    if user_only {
                        let level = refusal::paranoid_level();
                        info!(
                            "kernel.perf_event_paranoid is {level}, so {} samples user space only",
                            spec.name
                        );
                        spec.add_to_name("u");
                    }
                    debug!(
                        "opened {}: type {}, config {:#x}, sample_type {:#x}, flags {:#x}",
                        spec.name, attr.kind, attr.config, attr.sample_type, attr.flags
                    );
                    spec.attr = attr;
                    return Ok(fd);
                }
                Err(errno) => refused = (attr, errno),
            }
        }
    }
    spec.attr = refused.0;
    Err(refused.1)
}
