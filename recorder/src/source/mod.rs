//! The sources of samples: perf events, waits, probes and allocations. Each is a module that
//! implements [`Source`]. So do labels, which add to the samples of the others.
//!
//! All of them share the rest of a recording: the filter in the kernel, the rings, stacks, the
//! target's processes and the ledger. A source adds only what makes its samples.
//!
//! A source goes through three phases. Its [`Planner`] configures its events. [`Source::load`]
//! loads its eBPF programs, and may change the plan if the kernel refuses one. Once rings and
//! events are open, its [`Attach`] makes the [`OpenSource`] that the session drives.

mod allocations;
mod files;
mod inbox;
mod labels;
mod loader;
mod perf_events;
mod probes;
mod stopped_thread;
mod waits;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bytes::BytesMut;

pub use allocations::{SAMPLER, has_sampler};
pub use loader::Loader;
pub use perf_events::unsampled_warnings;
pub use probes::try_probe;

use crate::bpf::labels::LabelMaps;
use crate::bpf::{CallTable, KernelFilter};
use crate::format::events::Events;
use crate::format::ledger::Ledger;
use crate::format::side_band::Encoder;
use crate::format::{Header, Pid};
use crate::perf::rings::SampleRing;
use crate::plan::capabilities::Capabilities;
use crate::plan::options::Options;
use crate::plan::{Plan, Planner};
use crate::queue::Queue;
use crate::target::{Change, Processes};

pub const ALL: [&dyn Source; 5] = [
    &perf_events::PerfEvents,
    &waits::Waits,
    &labels::Labels,
    &probes::Probes,
    &allocations::Allocations,
];

pub fn plan(options: &Options, machine: &dyn Capabilities) -> Result<Plan> {
    Plan::new(options, machine, &ALL.map(|source| source as &dyn Planner))
}

pub trait Source: Planner {
    /// Loads the eBPF programs of the source's events. Returns `None` if the recording does not use
    /// this source.
    fn load(&self, loader: &mut Loader) -> Result<Option<Attach>>;

    /// For `--dry-run`: checks that the source works on this machine, where only a trial can show
    /// that.
    fn check_support(&self, _: &Plan, _: &dyn Capabilities) -> Result<()> {
        Ok(())
    }

    /// Warnings about what the source missed during a recording, according to the ledger, each with
    /// advice.
    fn warnings(&self, _: &Header, _: &Ledger) -> Vec<String> {
        Vec::new()
    }
}

/// The error of [`OpenSource::check`]. What was recorded until then is whole.
#[derive(Debug)]
pub struct GaveUp(String);

impl fmt::Display for GaveUp {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Attaches loaded programs to the target. They take no samples until they are enabled.
pub type Attach = Box<dyn FnOnce(&mut AttachContext) -> Result<Box<dyn OpenSource>>>;

/// What a source needs in order to attach its programs.
pub struct AttachContext<'a> {
    pub plan: &'a Plan,
    pub events: &'a Events,
    /// For each event of the plan, its filter in the kernel.
    pub filters: &'a [Option<KernelFilter>],
    pub options: &'a Options,
    pub processes: &'a Processes,
    /// The pid and the executable of a command that has yet to start.
    pub command: Option<(Pid, &'a Path)>,
    /// The sampler that the command will preload.
    pub sampler: Option<&'a Path>,
    /// The kernel's table of calls, for `--calls`. The source that fills the table takes it.
    pub calls: Option<CallTable>,
    pub labels: Option<Arc<LabelMaps>>,
}

/// A source during a recording. Events are given by their indexes in the plan.
pub trait OpenSource: Send {
    /// Writes the records that a reader needs ahead of any sample.
    fn describe(&self, _: &mut Encoder) {}

    /// Called when sampling as a whole starts or stops.
    fn set_sampling(&mut self, _is_on: bool) {}

    /// Called for every event that is enabled or disabled, including the events of other sources.
    fn set_enabled(&mut self, _event: usize, _is_enabled: bool, _: &mut Queue) -> Result<()> {
        Ok(())
    }

    /// Called whenever the side-band has been drained. Every change before the time `complete` has
    /// then been passed on. It is `None` while lost records are being made up for.
    fn target_changed(&mut self, _: &[Change], _complete: Option<u64>) {}

    /// Called when an event's filter or cgroup has changed.
    fn plan_changed(&mut self, _: &Plan) {}

    /// Called when a round of draining begins. `time` is by the monotonic clock.
    fn begin_round(&mut self, _time: u64, _: &mut Queue) {}

    /// Drains the source's own raw rings, if it has any, and turns their records into samples.
    fn drain(&mut self, _: &mut [SampleRing], _: &mut Queue) {}

    /// Writes samples for what is still in progress, such as long waits, since a file or a view is
    /// about to end.
    fn flush_unfinished(&mut self, _: &mut Queue) -> Result<()> {
        Ok(())
    }

    /// Like [`Self::flush_unfinished`], but writes previews up to `time`, which leave the later
    /// samples as they would have been. See [`crate::format::sample::Sample::is_preview`].
    fn preview_unfinished(&mut self, _time: u64, _: &mut Queue) -> Result<()> {
        Ok(())
    }

    /// Fails if the source has had to give up. The recording must then end, and [`Self::close`] fails
    /// too.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the source has seen a reason to take a snapshot since the last call.
    fn take_trigger(&mut self) -> bool {
        false
    }

    /// Writes the changes in the ledger's figures that only this source knows. Unless
    /// `is_thorough`, figures that are expensive to read may be left for a later call.
    fn update_ledger(
        &mut self,
        _: &Events,
        _: &[Option<KernelFilter>],
        _is_thorough: bool,
        _: &mut BytesMut,
    ) {
    }

    /// The count of an event that the source counts itself. With `None`, the count is read from the
    /// event's descriptors.
    fn count(&self, _event: usize) -> Option<u64> {
        None
    }

    /// Called once all events are disabled for good, before the rings are drained for the last
    /// time.
    fn stop(&mut self, _: &mut Queue) {}

    /// Called after that last drain, to finish whatever depends on it.
    fn settle(&mut self, _: &mut Queue) {}

    /// Detaches the source. Fails if something that the user asked for was never recorded.
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
