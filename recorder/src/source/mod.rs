//! The sources of samples: perf events, waits and probes. Each is a folder behind [`Source`].
//!
//! All of them share the rest of a recording: the filter in the kernel, the rings, stacks, the
//! target's processes and the ledger. A source adds only what makes its samples.
//!
//! A source goes through three phases. [`Planner`] settles its events. [`Source::load`] loads its
//! eBPF programs, and may change the plan if the kernel refuses one. Once rings and events are
//! open, its [`Attach`] makes the [`OpenSource`] that the session drives.

mod loader;
mod perf_events;
mod probes;
mod waits;

use std::path::Path;

use anyhow::Result;
use bytes::BytesMut;

pub use loader::Loader;
pub use probes::try_probe;

use crate::bpf::{CallTable, KernelFilter};
use crate::format::events::Events;
use crate::format::ledger::Ledger;
use crate::format::side_band::Encoder;
use crate::format::{Header, Pid};
use crate::perf::rings::SampleRing;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::{Options, Target};
use crate::plan::{Plan, Planner};
use crate::queue::Queue;
use crate::target::{Change, Processes};

pub const ALL: [&dyn Source; 3] = [&perf_events::PerfEvents, &waits::Waits, &probes::Probes];

pub fn plan(options: &Options, machine: &dyn Capabilities) -> Result<Plan> {
    Plan::new(options, machine, &ALL.map(|source| source as &dyn Planner))
}

pub trait Source: Planner {
    /// Loads the programs of its events. `None` if the recording has no use for the source.
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>>;

    /// Fails unless it works on this machine, where only a trial can show that. For `--dry-run`.
    fn try_out(&self, _: &Plan, _: &dyn Capabilities) -> Result<()> {
        Ok(())
    }

    /// What it could not see during a recording, by the ledger, and what to do about that.
    fn warnings(&self, _: &Header, _: &Ledger) -> Vec<String> {
        Vec::new()
    }
}

/// Attaches loaded programs to the target. They take no samples until they are enabled.
pub type Attach = Box<dyn FnOnce(&mut AttachContext) -> Result<Box<dyn OpenSource>>>;

pub struct AttachContext<'a> {
    pub plan: &'a Plan,
    pub events: &'a Events,
    pub filters: &'a [Option<KernelFilter>],
    pub target: &'a Target,
    pub processes: &'a Processes,
    /// A command that has yet to start, and its program.
    pub command: Option<(Pid, &'a Path)>,
    /// The table of `--calls`, for the source that fills it to take.
    pub calls: Option<CallTable>,
}

/// A source during a recording. Events are given by their indexes in the plan.
pub trait OpenSource {
    /// Writes the records that a reader needs ahead of any sample.
    fn describe(&self, _: &mut Encoder) {}

    /// Sampling as a whole is about to start or stop.
    fn set_sampling(&mut self, _is_on: bool) {}

    /// It is called for every event that is enabled or disabled, also for those of other sources.
    fn set_enabled(&mut self, _event: usize, _is_enabled: bool, _: &mut Queue) -> Result<()> {
        Ok(())
    }

    fn target_changed(&mut self, _: &[Change]) {}

    /// An event has another filter or another cgroup.
    fn plan_changed(&mut self, _: &Plan) {}

    /// A round of draining begins at `time`, by the monotonic clock.
    fn begin_round(&mut self, _time: u64, _: &mut Queue) {}

    /// Drains those of the rings that are its own and raw, and makes samples of their records.
    fn drain(&mut self, _: &mut [SampleRing], _: &mut Queue) {}

    /// Writes samples for what is still going on, since a file or a view is about to end.
    fn flush_unfinished(&mut self, _: &mut Queue) -> Result<()> {
        Ok(())
    }

    /// Whether it has seen something worth a snapshot since this was last asked.
    fn take_trigger(&mut self) -> bool {
        false
    }

    /// Writes what is new of the figures that only it knows. Unless `is_thorough`, those that are
    /// dear to read may wait.
    fn update_ledger(
        &mut self,
        _: &Events,
        _: &[Option<KernelFilter>],
        _is_thorough: bool,
        _: &mut BytesMut,
    ) {
    }

    /// The count of an event that it counts itself. `None` leaves that to the event's descriptors.
    fn count(&self, _event: usize) -> Option<u64> {
        None
    }

    /// All events are disabled for good. The rings have yet to be drained for the last time.
    fn stop(&mut self, _: &mut Queue) {}

    /// Detaches it, and fails if something that was asked for was never recorded.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
