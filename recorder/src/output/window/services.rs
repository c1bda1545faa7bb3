//! The services (systemd units and containers) that have samples in the window.
//!
//! A service is "announced" once `/targets` has listed it or a client has asked for it. Until then,
//! its samples are in the profile of "the others". So a collector that scrapes the announced
//! services and the others gets each sample once, even from a service that it has yet to discover.

use std::collections::BTreeMap;

use foldhash::HashSet;

use crate::machine::owner::Service;

/// The most services that are tracked. The samples of any further service count as the others'.
pub const MAX_SERVICES: usize = 250;

#[derive(Default)]
pub struct Services(BTreeMap<String, Entry>);

struct Entry {
    service: Service,
    /// When the service's first sample arrived in the latest segment that has any.
    arrival: u64,
    is_announced: bool,
}

/// Which of the window's samples a profile includes.
pub enum ServiceSelection {
    /// The samples of the service with this key. `is_listed` says whether [`Services`] tracks it.
    Service { key: String, is_listed: bool },
    /// The samples that belong to none of the services with these keys.
    Others(HashSet<String>),
}

impl ServiceSelection {
    /// `cgroup` is the path of a sample's cgroup, if that is known.
    pub fn includes(&self, cgroup: Option<&[u8]>) -> bool {
        match (self, cgroup.and_then(Service::of_cgroup)) {
            (Self::Service { key, .. }, service) => service.is_some_and(|it| it.key() == key),
            (Self::Others(keys), service) => service.is_none_or(|it| !keys.contains(it.key())),
        }
    }
}

impl Services {
    pub(super) fn note_sampled(&mut self, service: Service, arrival: u64) {
        if let Some(known) = self.0.get_mut(service.key()) {
            known.arrival = arrival;
        } else if self.0.len() < MAX_SERVICES {
            self.0.insert(service.key().into(), Entry { service, arrival, is_announced: false });
        }
    }

    /// Forgets the services whose samples were all evicted. `start` is when the oldest remaining
    /// segment began.
    pub(super) fn forget_before(&mut self, start: u64) {
        self.0.retain(|_, entry| entry.arrival >= start);
    }

    pub fn announce_all(&mut self) -> Vec<Service> {
        for entry in self.0.values_mut() {
            entry.is_announced = true;
        }
        self.0.values().map(|entry| entry.service.clone()).collect()
    }

    /// Selects one service, and marks it as announced: a client that asks for a service knows of
    /// it, perhaps from before recorder was restarted.
    pub fn select(&mut self, key: &str) -> ServiceSelection {
        let entry = self.0.get_mut(key);
        let is_listed = entry.is_some();
        if let Some(entry) = entry {
            entry.is_announced = true;
        }
        ServiceSelection::Service { key: key.into(), is_listed }
    }

    pub fn select_others(&self) -> ServiceSelection {
        let announced = self.0.iter().filter(|(_, entry)| entry.is_announced);
        ServiceSelection::Others(announced.map(|(key, _)| key.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroup(number: usize) -> Vec<u8> {
        format!("/system.slice/{number}.service/workers").into()
    }

    fn service(number: usize) -> Service {
        Service::of_cgroup(&cgroup(number)).unwrap()
    }

    #[test]
    fn each_cgroup_is_in_one_announced_service_or_among_the_others() {
        let mut services = Services::default();
        (0..MAX_SERVICES - 1).for_each(|number| services.note_sampled(service(number), 1));
        let announced = services.announce_all();
        // The first of these two is tracked but not announced. There is no room for the second.
        (MAX_SERVICES - 1..=MAX_SERVICES).for_each(|it| services.note_sampled(service(it), 2));
        let mut selections = Vec::from_iter(announced.iter().map(|it| services.select(it.key())));
        selections.push(services.select_others());
        let paths = (0..=MAX_SERVICES).map(|it| Some(cgroup(it)));
        for path in paths.chain([Some(b"/".into()), None]) {
            let count = selections.iter().filter(|it| it.includes(path.as_deref())).count();
            assert_eq!(count, 1, "{path:?}");
        }
        assert_eq!(services.announce_all().len(), MAX_SERVICES);
        services.forget_before(2);
        assert_eq!(services.announce_all().len(), 1);
    }
}
