//! What the plan asks of a source of samples. The sources themselves are in `crate::source`.

use anyhow::Result;

use super::capabilities::Capabilities;
use super::options::Options;
use super::{Plan, PlannedEvent};
use crate::filter::Filter;
use crate::format::event_kind::EventKind;

/// What a source needs from a recording, besides its events and their rings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// How many file descriptors to reserve.
    pub descriptors: usize,
    /// Whether each new mapping must wake the recorder at once.
    pub mmap_wakeups: bool,
    /// Whether it uses CAP_SYS_ADMIN after the recording has started.
    pub sys_admin: bool,
    /// Whether some of its samples are of processes outside the target, as wakers can be.
    pub bystanders: bool,
    /// Whether the side-band should watch whole CPUs if it can, so that the target's threads have no
    /// perf event at all.
    pub side_band_on_cpus: bool,
}

impl Needs {
    pub fn union(self, other: Self) -> Self {
        Self {
            descriptors: self.descriptors + other.descriptors,
            mmap_wakeups: self.mmap_wakeups || other.mmap_wakeups,
            sys_admin: self.sys_admin || other.sys_admin,
            bystanders: self.bystanders || other.bystanders,
            side_band_on_cpus: self.side_band_on_cpus || other.side_band_on_cpus,
        }
    }
}

/// The planning half of a source. The methods are listed in the order in which a plan calls them.
pub trait Planner: Sync {
    /// Whether events of this kind belong to this source.
    fn has_kind(&self, kind: EventKind) -> bool;

    /// Sets the rate and the sample fields of one of its events.
    fn configure(
        &self,
        event: &mut PlannedEvent,
        options: &Options,
        host: &dyn Capabilities,
    ) -> Result<()>;

    /// Fails if the filter has a term that this source's samples lack.
    fn check_filter(&self, _: &Filter) -> Result<()> {
        Ok(())
    }

    /// Fails if the options conflict with the plan's events. It is called even if none of the
    /// events belongs to this source.
    fn check_plan(&self, _: &Plan, _: &Options) -> Result<()> {
        Ok(())
    }

    fn needs(&self, _: &Plan, _: &Options) -> Needs {
        Needs::default()
    }

    /// Adds the events that accompany those that the user named, such as the wakers of waits.
    fn add_companions(&self, _: &mut Plan, _: &Options) {}

    /// Describes when one of its events takes a sample, for `--dry-run`.
    fn explain_rate(&self, event: &PlannedEvent, options: &Options) -> String;
}
