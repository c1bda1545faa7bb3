//! The services that a window has samples of.
//!
//! A sample belongs to its service once that was announced to a client, and to "the others" until
//! then. So a collector that scrapes the announced services and the others gets each sample once,
//! also of a service that it has yet to discover.

use std::collections::BTreeMap;

use foldhash::HashSet;

use crate::machine::owner::Service;

/// Any further ones stay among the others.
pub const MAX_SERVICES: usize = 250;

#[derive(Default)]
pub struct Services(BTreeMap<String, Entry>);

struct Entry {
    service: Service,
    /// When the latest segment that has samples of it got the first of them.
    arrival: u64,
    is_announced: bool,
}

/// Which of a window's samples a profile is to have.
pub enum Selection {
    /// Those of the service with this key. It `is_listed` if the window is known to have any.
    Service { key: String, is_listed: bool },
    /// Those of no service with one of these keys.
    Others(HashSet<String>),
}

impl Selection {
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

    /// `start` is when the oldest segment that is left began.
    pub(super) fn forget_before(&mut self, start: u64) {
        self.0.retain(|_, entry| entry.arrival >= start);
    }

    pub fn announce_all(&mut self) -> Vec<Service> {
        self.0.values_mut().for_each(|entry| entry.is_announced = true);
        self.0.values().map(|entry| entry.service.clone()).collect()
    }

    /// A client that asks for a service knows of it, perhaps from before the agent's last start.
    pub fn select(&mut self, key: &str) -> Selection {
        let listed = self.0.get_mut(key).map(|entry| entry.is_announced = true);
        Selection::Service { key: key.into(), is_listed: listed.is_some() }
    }

    pub fn select_others(&self) -> Selection {
        let announced = self.0.iter().filter(|(_, entry)| entry.is_announced);
        Selection::Others(announced.map(|(key, _)| key.clone()).collect())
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
        // The first is noted and not announced, and there is no room for the second.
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
