//! Times how long sampling is on. The samples cannot tell: a filter may keep few, and an idle target has none.

use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Stopwatch {
    running_since: Option<Instant>,
    untaken: Duration,
}

impl Stopwatch {
    pub fn set_running(&mut self, is_running: bool) {
        let now = Instant::now();
        self.untaken += self.running_since.map_or(Duration::ZERO, |since| now - since);
        self.running_since = is_running.then_some(now);
    }

    /// The nanoseconds that it has run since the last call.
    pub fn take_ns(&mut self) -> u64 {
        self.set_running(self.running_since.is_some());
        std::mem::take(&mut self.untaken).as_nanos() as u64
    }
}
