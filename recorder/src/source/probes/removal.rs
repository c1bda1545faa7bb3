//! Closes probes. Each close waits for tens of milliseconds in the kernel, so many run at once.

use std::os::fd::OwnedFd;
use std::thread;

const MAX_THREADS: usize = 128;
const STACK_BYTES: usize = 64 << 10;

/// Returns once all of `probes` are gone.
pub fn close_all(probes: impl IntoIterator<Item = OwnedFd>) {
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
