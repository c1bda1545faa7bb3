//! Places a filter that is given during a recording. The events are already open by then, so the
//! filter can use only the fields that their samples already have.

use anyhow::{Result, bail, ensure};

use super::capabilities::Capabilities;
use super::placement::{KernelFiltering, Placement};
use super::{Plan, PlannedEvent, Role};
use crate::format::note::MAX_TEXT_BYTES;

impl PlannedEvent {
    fn place_new_filter(&self, texts: &[String], host: &dyn Capabilities) -> Result<Placement> {
        let name = &self.spec.name;
        ensure!(
            self.event_filter().is_none(),
            "the kernel's event filter of {name} cannot be changed; start with --filter-file"
        );
        ensure!(
            self.is_changeable || !self.filter.as_ref().is_some_and(Placement::uses_ebpf),
            "this kernel refused the program whose filter can be changed; start a new recording"
        );
        let kernel_filtering =
            if self.is_changeable { KernelFiltering::Changeable } else { KernelFiltering::Off };
        let placement = Placement::new(texts, self, kernel_filtering, host)?;
        let attr = self.ring_attr();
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
    /// Returns each event's placement if all events get the filter `texts`. Empty `texts` mean no
    /// filter.
    pub fn place_new_filter(
        &self,
        texts: &[String],
        host: &dyn Capabilities,
    ) -> Result<Vec<Option<Placement>>> {
        ensure!(
            texts.join(", ").len() <= MAX_TEXT_BYTES,
            "a filter is at most {} KiB long; shorten it",
            MAX_TEXT_BYTES >> 10
        );
        let place = |event: &PlannedEvent| {
            if event.role != Role::Samples || event.companion_of.is_some() {
                return Ok(None);
            }
            let placement = event.place_new_filter(texts, host)?;
            Ok(if texts.is_empty() { None } else { Some(placement) })
        };
        self.events.iter().map(place).collect()
    }
}
