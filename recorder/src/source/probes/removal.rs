//! Closes probes. Each close waits for tens of milliseconds in the kernel, so many run at once.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;

const MAX_THREADS: usize = 128;
const STACK_BYTES: usize = 64 << 10;

/// Returns once all of `probes` are gone.
pub fn close_all<T: Send>(probes: impl IntoIterator<Item = T>) {
    let mut probes = Vec::from_iter(probes);
    let each = probes.len().div_ceil(MAX_THREADS);
    thread::scope(|scope| {
        while probes.len() > each {
            let share = probes.split_off(probes.len() - each);
            // If no thread can be started, its share is closed here.
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            let _ = builder.spawn_scoped(scope, move || drop(share));
        }
        drop(probes);
    });
}

type Descriptor = Mutex<Option<OwnedFd>>;

/// Attached probes. They last until this is dropped, or their [`Registry`] is closed.
pub struct Probe {
    _descriptor: Arc<Descriptor>,
}

/// Knows all probes, so that any thread can remove them while their owner is busy.
pub struct Registry(Mutex<Option<Vec<Weak<Descriptor>>>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.0).is_none()
    }

    /// If the registry is closed, so is the probe.
    pub fn add(&self, probe: OwnedFd) -> Probe {
        let mut probes = lock(&self.0);
        let descriptor = Arc::new(Mutex::new(probes.is_some().then_some(probe)));
        if let Some(probes) = &mut *probes {
            if probes.len() == probes.capacity() {
                probes.retain(|it| it.strong_count() > 0);
            }
            probes.push(Arc::downgrade(&descriptor));
        }
        Probe { _descriptor: descriptor }
    }

    /// Removes all probes, for good.
    pub fn close(&self) {
        let probes = lock(&self.0).take().unwrap_or_default();
        close_all(probes.iter().filter_map(|probe| lock(&*probe.upgrade()?).take()));
    }
}
