//! Moves a recording's clocks and hardware counters between the target's tasks and whole CPUs, to
//! wherever they cost less. See [`Movable`] for the choice.
//!
//! The eBPF program that events on CPUs need is loaded at the first move, so a recording that never
//! moves does not pay for it.

mod meter;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{debug, warn};
use recorder_common::on_cpus::MAX_TASK_EVENTS;

use meter::Meter;

use crate::bpf::{KernelFilter, TargetTester};
use crate::host::kernel_types::KernelTypes;
use crate::perf::counters::Counters;
use crate::plan::options::EventsOn;
use crate::plan::{Activity, Movable, Plan};
use crate::target::{Change, Processes};

/// Events go back to the tasks only if this many times the target's activity would not bring them
/// to the CPUs, for all of [`QUIET_TIME`].
const HYSTERESIS: f64 = 2.0;
const QUIET_TIME: Duration = Duration::from_secs(3);

/// What a move acts on.
pub struct MoveContext<'a> {
    pub plan: &'a Plan,
    pub counters: &'a mut Counters,
    pub filters: &'a [Option<KernelFilter>],
    pub processes: &'a Processes,
}

pub struct Mover {
    /// `None` if the events stay on the tasks.
    movable: Option<Movable>,
    /// The program of each movable event, with that event's index, once it is loaded.
    testers: Vec<(usize, TargetTester)>,
    meter: Meter,
    /// When the target was last active enough to keep the events on CPUs.
    last_active: Instant,
}

impl Mover {
    /// Loads the programs at once if it is certain that they are needed.
    pub fn new(context: &MoveContext, types: &KernelTypes) -> Result<Self> {
        let movable = context.plan.movable.clone();
        let mut mover =
            Self { movable, testers: Vec::new(), meter: Meter::new(), last_active: Instant::now() };
        match &context.plan.movable {
            Some(Movable { is_forced: true, .. }) => {
                mover.load(context, types).context("--events-on cpus is not possible")?;
            }
            Some(movable) if movable.always_suits_cpus() => mover.try_to_load(context, types),
            Some(Movable { interrupts, .. }) => debug!(
                "the events start on the target's tasks, since on CPUs they would take \
                 {interrupts:.0} interrupts a second"
            ),
            None => {}
        }
        Ok(mover)
    }

    fn load(&mut self, context: &MoveContext, types: &KernelTypes) -> Result<()> {
        for &event in self.movable.iter().flat_map(|movable| &movable.events) {
            let program = context.filters[event].as_ref().and_then(|it| it.event_program.as_ref());
            let attr = &context.plan.events[event].spec.attr;
            let tester = TargetTester::load(attr, program, types.btf())?;
            context.counters.attach_on_cpus(event, tester.program())?;
            self.testers.push((event, tester));
        }
        Ok(())
    }

    fn try_to_load(&mut self, context: &MoveContext, types: &KernelTypes) {
        if let Err(error) = self.load(context, types) {
            debug!("the events stay on the target's tasks: {error:#}");
            self.movable = None;
        }
    }

    /// `None` unless the event has been on CPUs.
    pub fn tester_of(&self, event: usize) -> Option<&TargetTester> {
        self.testers.iter().find(|(index, _)| *index == event).map(|(_, tester)| tester)
    }

    pub fn target_changed(&mut self, changes: &[Change]) {
        let exits = changes.iter().filter(|it| matches!(it, Change::ThreadExited { .. }));
        self.meter.exits += exits.count() as u64;
    }

    /// Moves the events to the tasks for good.
    pub fn stay_on_tasks(&mut self, context: &mut MoveContext, why: &str) -> Result<()> {
        if self.movable.take().is_some() && context.counters.events_on == EventsOn::Cpus {
            debug!("the events move to the target's tasks: {why}");
            context.counters.move_to(context.plan, EventsOn::Tasks)?;
        }
        Ok(())
    }

    /// Measures the target, and moves the events if that is due. It must be called periodically,
    /// and a command must have started.
    pub fn update(&mut self, context: &mut MoveContext) -> Result<()> {
        let Some(movable) = self.movable.clone() else { return Ok(()) };
        let is_on_cpus = context.counters.events_on == EventsOn::Cpus;
        let unsure: u64 = self.testers.iter().map(|(_, tester)| tester.unsure_samples()).sum();
        if unsure > 0 {
            warn!(
                "up to {unsure} of the target's samples are missing, since another tool has over \
                 {MAX_TASK_EVENTS} events on a task; --events-on tasks misses none"
            );
            return self.stay_on_tasks(context, "the target cannot be told from other tasks");
        }
        if movable.always_suits_cpus() {
            let why = match movable.is_forced {
                true => "--events-on asks for that".into(),
                false => format!("they take only {:.0} interrupts a second", movable.interrupts),
            };
            return if is_on_cpus { Ok(()) } else { self.move_to_cpus(context, &why) };
        }
        let Some(activity) = self.meter.measure(|| context.processes.list()) else { return Ok(()) };
        let Activity { switches, exits } = activity;
        let why = format!(
            "each second the target switches {switches:.0} times and {exits:.0} of its threads end, \
             against {:.0} interrupts on CPUs",
            movable.interrupts
        );
        if movable
            .suits_cpus(Activity { switches: HYSTERESIS * switches, exits: HYSTERESIS * exits })
        {
            self.last_active = Instant::now();
        }
        if !is_on_cpus && movable.suits_cpus(activity) {
            self.move_to_cpus(context, &why)?;
        } else if is_on_cpus && self.last_active.elapsed() >= QUIET_TIME {
            debug!("the events move to the target's tasks: {why}");
            context.counters.move_to(context.plan, EventsOn::Tasks)?;
        }
        Ok(())
    }

    fn move_to_cpus(&mut self, context: &mut MoveContext, why: &str) -> Result<()> {
        if self.testers.is_empty() {
            self.try_to_load(context, &KernelTypes::default());
        }
        if self.movable.is_some() {
            debug!("the events move to whole CPUs: {why}");
            context.counters.move_to(context.plan, EventsOn::Cpus)?;
        }
        Ok(())
    }
}
