//! Replaces the filter of every event while sampling continues.
//!
//! The filter's version is odd while the new one is written to the kernel, and the eBPF program
//! then keeps every sample. Userspace tests each sample that it receives against the filter of that
//! sample's time, which covers the gap. If a clause can be tested only in the kernel, the samples
//! in the gap are undecided.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::thread::{MembarrierCommand, membarrier};

use super::Session;
use crate::filter::{Clause, Filter};
use crate::format::note::Note;
use crate::perf::HostCapabilities;
use crate::plan::Placement;
use crate::queue::{FilterUpdate, Job};
use crate::record::processor::STAMPING_MARGIN_NS;

/// Lets the running eBPF evaluations finish, before the new filter is written and again after it.
const PAUSE: Duration = Duration::from_micros(200);

/// A new filter that has been checked against every event.
pub struct NewFilter {
    text: String,
    placements: Vec<Option<Placement>>,
}

/// Waits until every sample that is being taken has both its timestamp and its verdict. A CPU can
/// stall for any length of time between the two. Both happen in one RCU read-side section, so this
/// waits for a grace period.
///
/// Returns 0 on success. A `nohz_full` kernel refuses the call, and the result is then a time
/// margin to allow instead.
fn wait_for_samples_in_flight() -> u64 {
    membarrier(MembarrierCommand::Global).map_or(STAMPING_MARGIN_NS, |()| 0)
}

impl Session {
    /// Checks a new filter, without changing anything.
    pub fn check_filter(&mut self, texts: &[String]) -> Result<NewFilter> {
        ensure!(
            !self.queue.is_severely_congested(),
            "the output is too far behind; try again later"
        );
        let placements = self.plan.place_new_filter(texts, &HostCapabilities::default())?;
        Ok(NewFilter { text: texts.join(", "), placements })
    }

    pub fn change_filter(&mut self, NewFilter { text, placements }: NewFilter) -> Result<()> {
        // The part of an unfinished wait that has already elapsed belongs to the old filter.
        self.flush_unfinished()?;
        self.drain()?;
        let needs_kernel = |placement: &Option<Placement>| {
            placement.iter().flat_map(|it| &it.filter.clauses).any(Clause::needs_kernel)
        };
        let old_needs_kernel = self.plan.events.iter().any(|event| needs_kernel(&event.filter));
        let untested_from = old_needs_kernel.then(|| {
            let now = self.clock.now_ns();
            now.saturating_sub(wait_for_samples_in_flight())
        });
        let time = self.replace_kernel_filters(&placements);
        let untested_until = placements.iter().any(needs_kernel).then(|| {
            let margin = wait_for_samples_in_flight();
            self.clock.now_ns() + margin
        });
        let untested = untested_from.unwrap_or(time)..untested_until.unwrap_or(time);
        let filters = placements.iter().map(|it| it.as_ref()?.in_userspace.clone()).collect();
        for (event, placement) in self.plan.events.iter_mut().zip(placements) {
            event.filter = placement;
        }
        self.notify_sources_of_plan();
        Note::FilterChange { time, text: text.as_bytes() }.put(&mut self.queue.batch);
        let version = self.filter_version;
        self.queue.send(Job::Refilter(FilterUpdate { time, untested, version, filters }));
        Ok(())
    }

    /// Returns the time at which the new filters take effect.
    fn replace_kernel_filters(&mut self, placements: &[Option<Placement>]) -> u64 {
        self.advance_filter_version();
        sleep(PAUSE);
        let none = Filter::default();
        let time = self.clock.now_ns();
        for (program, placement) in self.filters.iter_mut().zip(placements) {
            let filter = placement.as_ref().map_or(&none, |placement| &placement.filter);
            if let Some(program) = program {
                program.replace(filter);
            }
        }
        sleep(PAUSE);
        self.advance_filter_version();
        time
    }

    fn advance_filter_version(&mut self) {
        self.filter_version += 1;
        let programs = self.filters.iter().flatten().flat_map(|program| &program.live);
        programs.for_each(|live| live.set_version(self.filter_version));
    }
}
