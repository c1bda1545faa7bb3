//! Places the filter that a recording gets while it goes on. Its events are open by then, so it has
//! to do with what their samples hold.

use anyhow::{Result, bail, ensure};

use super::capabilities::Capabilities;
use super::placement::{Means, Placement};
use super::{Plan, PlannedEvent, Role};
use crate::format::note::MAX_TEXT_BYTES;

impl PlannedEvent {
    fn place_anew(&self, texts: &[String], machine: &dyn Capabilities) -> Result<Placement> {
        let name = &self.spec.name;
        ensure!(
            self.event_filter().is_none(),
            "the kernel's event filter of {name} cannot be changed; start with --filter-file"
        );
        ensure!(
            self.is_changeable || !self.filter.as_ref().is_some_and(Placement::uses_ebpf),
            "this kernel refused the program whose filter can be changed; start a new recording"
        );
        let means = if self.is_changeable { Means::Changeable } else { Means::Nothing };
        let (placement, attr) = (Placement::new(texts, self, means, machine)?, self.ring_attr());
        ensure!(
            !placement.filter.tests_stacks()
                || self.user_stack.is_raw() && !self.lacks_kernel_frames(),
            "the samples of {name} lack what a `stack` term needs; start with --call-graph dwarf"
        );
        let mut needs = placement.filter.needs();
        if let Some(need) =
            needs.find(|it| it.bits.is_some_and(|bits| !bits.is_empty() && !attr.samples(bits)))
        {
            bail!("the samples of {name} have no `{}`; start with {}", need.term, need.record_flag);
        }
        drop(needs);
        Ok(placement)
    }
}

impl Plan {
    /// What becomes of each event's filter if all get these. No texts mean no filter.
    pub fn place_anew(
        &self,
        texts: &[String],
        machine: &dyn Capabilities,
    ) -> Result<Vec<Option<Placement>>> {
        ensure!(
            texts.join(", ").len() <= MAX_TEXT_BYTES,
            "a filter is at most {} KiB long; shorten it",
            MAX_TEXT_BYTES >> 10
        );
        let place = |event: &PlannedEvent| {
            let takes_filters = event.role == Role::Samples && event.companion_of.is_none();
            let placement = takes_filters.then(|| event.place_anew(texts, machine)).transpose()?;
            Ok(placement.filter(|_| !texts.is_empty()))
        };
        self.events.iter().map(place).collect()
    }
}
