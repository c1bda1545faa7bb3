//! Gives every event another filter while sampling goes on.
//!
//! The kernel tests none for a moment around the change. Userspace tests each sample that it gets by
//! the filter of that sample's time, so none falls between the two.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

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
        // A sample is stamped before or after its verdict, and its CPU may stall between the two.
        let start = self.clock.now_ns().saturating_sub(STAMPING_MARGIN_NS);
        self.advance_filter_version();
        sleep(PAUSE);
        let (none, time) = (Filter::default(), self.clock.now_ns());
        for (program, placement) in self.filters.iter_mut().zip(&placements) {
            let filter = placement.as_ref().map_or(&none, |placement| &placement.filter);
            program.iter_mut().for_each(|program| program.replace(filter));
        }
        sleep(PAUSE);
        self.advance_filter_version();
        let end = self.clock.now_ns() + STAMPING_MARGIN_NS;

        let needs_kernel = |placement: &Option<Placement>| {
            placement.iter().flat_map(|it| &it.filter.clauses).any(Clause::needs_kernel)
        };
        let old_does = self.plan.events.iter().any(|event| needs_kernel(&event.filter));
        let new_does = placements.iter().any(needs_kernel);
        let untested = if old_does { start } else { time }..if new_does { end } else { time };
        let filters = placements.iter().map(|it| it.as_ref()?.in_userspace.clone()).collect();
        self.plan.events.iter_mut().zip(placements).for_each(|(event, it)| event.filter = it);
        self.tell_sources_of_plan();
        Note::FilterChange { time, text: text.as_bytes() }.put(&mut self.queue.batch);
        let version = self.filter_version;
        self.queue.send(Job::Refilter(FilterUpdate { time, untested, version, filters }));
        Ok(())
    }

    fn advance_filter_version(&mut self) {
        self.filter_version += 1;
        let programs = self.filters.iter().flatten().flat_map(|program| &program.live);
        programs.for_each(|live| live.set_version(self.filter_version));
    }
}
