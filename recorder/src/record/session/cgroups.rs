//! Keeps the events of `-G` attached to their cgroup's path, when that cgroup is removed and
//! created again.

use std::ops::Range;

use super::Session;
use crate::format::note::{Counter, put_increment};
use crate::record::attach::wiring;

impl Session {
    /// Reopens each group of events whose cgroup was removed and created again.
    pub(super) fn follow_cgroups(&mut self) {
        for leader in 0..self.plan.events.len() {
            if self.plan.events[leader].leader.is_none()
                && self.plan.events[leader].cgroup.is_some()
            {
                let size = self.header.events[leader].group_size.max(1) as usize;
                self.follow_cgroup(leader..leader + size);
            }
        }
    }

    fn follow_cgroup(&mut self, group: Range<usize>) {
        let events = &mut self.plan.events[group.clone()];
        let mut others: Vec<_> =
            events.iter().map(|event| event.cgroup.as_ref()?.successor()).collect();
        if others[0].is_none() {
            return;
        }
        let mut swap_cgroups = |session: &mut Self| {
            for (event, other) in session.plan.events[group.clone()].iter_mut().zip(&mut others) {
                std::mem::swap(&mut event.cgroup, other);
            }
        };
        swap_cgroups(self);
        let wiring = wiring(&self.rings, &self.filters);
        if self.counters.reopen(&self.plan, group.clone(), &wiring).is_err() {
            // The new cgroup may already be gone too. Restore the old one, and retry on the next
            // call.
            return swap_cgroups(self);
        }
        self.notify_sources_of_plan();
        for index in group {
            self.rings.alias_ids(index, &self.header.events[index], &self.counters.ids(index));
        }
        put_increment(&mut self.queue.batch, 0, Counter::CGROUP_CHANGES, 1);
    }
}
