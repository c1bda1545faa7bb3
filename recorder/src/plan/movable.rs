//! Decides whether a recording's clocks and hardware counters can move between the target's tasks
//! and whole CPUs, and which of the two costs less.
//!
//! On a task, the kernel stops and starts an event at each of the task's context switches, and each
//! new thread starts a fresh period. On a CPU neither happens, but the event interrupts whatever
//! runs there, and an idle CPU too.

use anyhow::{Result, anyhow, bail};
use log::debug;

use super::capabilities::{Capabilities, Trial};
use super::options::{EventsOn, Options, Tasks};
use super::{Plan, PlannedEvent, Reach};
use crate::format::attr::{Attr, Flags};
use crate::host::privileges::remedy;

/// This many interrupts or context switches a second, in all, cost under 1% of one CPU.
const NEGLIGIBLE_RATE: f64 = 1000.0;
/// Stopping an event and starting it again costs about half as much as one of its interrupts.
const SWITCHES_PER_INTERRUPT: f64 = 2.0;
/// The share of one CPU that may go unsampled in short-lived threads.
const MAX_UNSAMPLED_SHARE: f64 = 0.05;
/// The most interrupts a second, in all, that seeing such threads is worth.
const MAX_RATE_FOR_SHORT_THREADS: f64 = 20_000.0;

/// How often the target's threads get a CPU, and how many end, in a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub switches: f64,
    pub exits: f64,
}

/// The events that are opened both on the target's tasks and on whole CPUs. They move together.
#[derive(Clone, Debug)]
pub struct Movable {
    /// Their indexes in the plan.
    pub events: Vec<usize>,
    /// Whether the user has asked for them to be on CPUs.
    pub is_forced: bool,
    /// The samples a second of the slowest clock among them, on one CPU. A hardware counter that
    /// samples by frequency starts each thread with a short period, and so misses none.
    clock_rate: Option<f64>,
    /// The interrupts a second of all of them, on all CPUs.
    pub interrupts: f64,
}

impl Movable {
    /// Whether the events belong on CPUs whatever the target does.
    pub fn always_suits_cpus(&self) -> bool {
        self.is_forced || self.clock_rate.is_some() && self.interrupts <= NEGLIGIBLE_RATE
    }

    /// The context switches a second from which on the events cost less on CPUs.
    pub fn least_switches(&self) -> f64 {
        (SWITCHES_PER_INTERRUPT * self.interrupts).max(NEGLIGIBLE_RATE)
    }

    /// A thread that ends leaves half a period unsampled, on average.
    pub fn suits_cpus(&self, Activity { switches, exits }: Activity) -> bool {
        let misses_threads =
            self.clock_rate.is_some_and(|rate| exits / (2.0 * rate) >= MAX_UNSAMPLED_SHARE);
        self.always_suits_cpus()
            || switches >= self.least_switches()
            || misses_threads && self.interrupts <= MAX_RATE_FOR_SHORT_THREADS
    }
}

/// An event's samples a second on a busy CPU. `None` if that is not known.
fn rate_of(attr: &Attr) -> Option<f64> {
    if attr.has(Flags::FREQ) {
        Some(attr.period_or_freq as f64)
    } else {
        attr.is_clock().then(|| 1e9 / attr.period_or_freq as f64)
    }
}

impl PlannedEvent {
    /// The attr of a movable event's descriptors on CPUs.
    pub fn attr_on_cpus(&self) -> Attr {
        let mut attr = self.spec.attr;
        attr.flags -= Flags::INHERIT | Flags::ENABLE_ON_EXEC;
        if attr.is_clock() {
            // See `TargetTest::excludes_user`. On an idle CPU, the kernel would throttle the clock.
            attr.flags -= Flags::EXCLUDE_USER | Flags::EXCLUDE_KERNEL;
            attr.flags |= Flags::EXCLUDE_IDLE;
        }
        Self::unbatched(attr)
    }
}

impl Plan {
    pub fn is_movable(&self, event: usize) -> bool {
        self.movable.as_ref().is_some_and(|movable| movable.events.contains(&event))
    }

    pub(super) fn find_movable(
        &mut self,
        options: &Options,
        host: &dyn Capabilities,
    ) -> Result<()> {
        let choice = options.target.events_on;
        match (&options.target.tasks, choice) {
            (Tasks::All, Some(EventsOn::Tasks)) => {
                bail!("this target is whole CPUs; for --events-on tasks, give -p, -u or a command")
            }
            (Tasks::All, _) | (_, Some(EventsOn::Tasks)) => return Ok(()),
            _ => {}
        }
        match self.movable_events(options, host) {
            Ok(movable) => self.movable = Some(movable),
            Err(why) if choice.is_some() => bail!("--events-on cpus is not possible: {why}"),
            Err(why) => debug!("the events stay on the target's tasks: {why}"),
        }
        Ok(())
    }

    fn movable_events(&self, options: &Options, host: &dyn Capabilities) -> Result<Movable> {
        if matches!(&options.target.tasks, Tasks::Running { threads, .. } if !threads.is_empty()) {
            bail!("-t names single threads; use -p");
        }
        let is_forced = options.target.events_on.is_some();
        let mut movable =
            Movable { events: Vec::new(), is_forced, clock_rate: None, interrupts: 0.0 };
        for (index, event) in self.events.iter().enumerate() {
            let (attr, name) = (&event.spec.attr, &event.spec.name);
            if attr.counts_in_software() || event.reach == Reach::WholeCpus {
                continue;
            }
            let is_in_group =
                event.leader.is_some() || self.events.iter().any(|it| it.leader == Some(index));
            if is_in_group || attr.flags.intersects(Flags::PINNED | Flags::EXCLUSIVE) {
                bail!("`{name}` is pinned, exclusive or in a group; record it as a plain event");
            }
            let rate = rate_of(attr).or(is_forced.then_some(0.0));
            let rate =
                rate.ok_or_else(|| anyhow!("`{name}` has a period, and so no known rate"))?;
            let (attr, cpu) = (&event.attr_on_cpus(), event.cpus.iter().next());
            let trial = Trial { attr, cpu, is_on_whole_cpu: true, leader: None };
            if !host.may_use_ebpf() || host.try_event(trial).is_err() {
                bail!("events on CPUs need privileges; {}", remedy("CAP_BPF and CAP_PERFMON"));
            }
            movable.events.push(index);
            if attr.is_clock() {
                movable.clock_rate = Some(movable.clock_rate.map_or(rate, |other| other.min(rate)));
            }
            movable.interrupts += rate * event.cpus.len() as f64;
        }
        if movable.events.is_empty() {
            bail!("only clocks and hardware counters can be on CPUs; record one of them");
        }
        Ok(movable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suits_cpus(rate: f64, cpus: f64, switches: f64, exits: f64) -> bool {
        let movable = Movable {
            events: vec![0],
            is_forced: false,
            clock_rate: Some(rate),
            interrupts: rate * cpus,
        };
        movable.suits_cpus(Activity { switches, exits })
    }

    #[test]
    fn a_target_must_switch_twice_as_often_as_the_cpus_would_be_interrupted() {
        assert!(suits_cpus(4000.0, 2.0, 40_000.0, 0.0));
        assert!(!suits_cpus(4000.0, 2.0, 10_000.0, 0.0));
        assert!(!suits_cpus(4000.0, 256.0, 40_000.0, 0.0));
        assert!(suits_cpus(4000.0, 256.0, 3_000_000.0, 0.0));
    }

    #[test]
    fn a_low_rate_goes_on_cpus_on_a_small_host_and_for_short_threads() {
        assert!(suits_cpus(19.0, 16.0, 0.0, 0.0));
        assert!(!suits_cpus(19.0, 256.0, 100.0, 0.0));
        assert!(suits_cpus(19.0, 256.0, 100.0, 50.0));
        assert!(!suits_cpus(4000.0, 256.0, 10_000.0, 5000.0));
    }
}
