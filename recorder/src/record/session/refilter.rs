//! Gives every event another filter while sampling goes on.
//!
//! The kernel tests none for a moment around the change. Userspace tests each sample that it gets by
//! the filter of that sample's time, so none falls between the two.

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

/// Lets the verdicts that are under way end before the rules are written, and after.
const PAUSE: Duration = Duration::from_micros(200);

/// A filter that every event can take.
pub struct NewFilter {
    text: String,
    placements: Vec<Option<Placement>>,
}

/// A sample gets its time before or after its verdict, and its CPU can stall between the two for
/// any time. Both happen in one RCU read-side section, so this waits for a grace period.
///
/// Returns the margin to allow in place of that, on a `nohz_full` kernel, which refuses the call.
fn wait_for_samples_in_flight() -> u64 {
    membarrier(MembarrierCommand::Global).map_or(STAMPING_MARGIN_NS, |()| 0)
}

impl Session {
    /// An error changes nothing.
    pub fn check_filter(&mut self, texts: &[String]) -> Result<NewFilter> {
        ensure!(!self.queue.is_jammed(), "the output is too far behind; try again later");
        let placements = self.plan.place_anew(texts, &HostCapabilities::default())?;
        Ok(NewFilter { text: texts.join(", "), placements })
    }

    pub fn change_filter(&mut self, NewFilter { text, placements }: NewFilter) -> Result<()> {
        // What has passed of a long wait is the old filter's.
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
        self.plan.events.iter_mut().zip(placements).for_each(|(event, it)| event.filter = it);
        self.tell_sources_of_plan();
        Note::FilterChange { time, text: text.as_bytes() }.put(&mut self.queue.batch);
        let version = self.filter_version;
        self.queue.send(Job::Refilter(FilterUpdate { time, untested, version, filters }));
        Ok(())
    }

    /// Returns the time from which the new filters hold.
    fn replace_kernel_filters(&mut self, placements: &[Option<Placement>]) -> u64 {
        self.advance_filter_version();
        sleep(PAUSE);
        let (none, time) = (Filter::default(), self.clock.now_ns());
        for (program, placement) in self.filters.iter_mut().zip(placements) {
            let filter = placement.as_ref().map_or(&none, |placement| &placement.filter);
            program.iter_mut().for_each(|program| program.replace(filter));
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
