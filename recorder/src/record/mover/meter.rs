//! Measures how often the target's threads switch and end.
//!
//! It reads /proc in passes over all threads. A pass is spread over as many calls as it takes to
//! keep its share of the time small, so a target with very many threads is measured less often.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::format::{Pid, Tid};
use crate::host::procfs;
use crate::plan::Activity;

/// The least time from the start of one pass to that of the next.
const PASS_INTERVAL: Duration = Duration::from_millis(100);
/// Reading takes at most one part in this many of the time, after a start of [`MAX_ALLOWANCE`].
const TIME_PER_READING: u32 = 500;
const MAX_ALLOWANCE: Duration = Duration::from_millis(4);

#[derive(Default)]
struct Pass {
    processes: Vec<Pid>,
    threads: Vec<Tid>,
    /// How often each thread that has been read had got a CPU.
    timeslices: HashMap<Tid, u64>,
    /// The time since the previous pass began, and the threads that ended in it. `None` for the
    /// first pass.
    interval: Option<(Duration, u64)>,
}

pub struct Meter {
    pass: Option<Pass>,
    /// When the latest pass began.
    began: Option<Instant>,
    /// The `timeslices` of the last finished pass.
    earlier: HashMap<Tid, u64>,
    /// The threads that have ended since the latest pass began.
    pub exits: u64,
    /// Reading may go on for as long as this is not in the future.
    paid_until: Instant,
}

impl Meter {
    pub fn new() -> Self {
        let paid_until = Instant::now().checked_sub(MAX_ALLOWANCE * TIME_PER_READING);
        let paid_until = paid_until.unwrap_or_else(Instant::now);
        Self { pass: None, began: None, earlier: HashMap::default(), exits: 0, paid_until }
    }

    /// Reads some threads of the target's `processes`. Returns the activity if a pass is over.
    pub fn measure(&mut self, processes: impl FnOnce() -> Vec<Pid>) -> Option<Activity> {
        let now = Instant::now();
        if self.pass.is_none() && self.began.is_none_or(|began| now >= began + PASS_INTERVAL) {
            let exits = std::mem::take(&mut self.exits);
            let interval = self.began.replace(now).map(|began| (now - began, exits));
            self.pass = Some(Pass { processes: processes(), interval, ..Pass::default() });
        }
        let allowance =
            (now.checked_duration_since(self.paid_until)? / TIME_PER_READING).min(MAX_ALLOWANCE);
        let pass = self.pass.as_mut()?;
        let is_over = pass.read_until(now + allowance);
        self.paid_until =
            (now + now.elapsed() * TIME_PER_READING).checked_sub(allowance * TIME_PER_READING)?;
        let Pass { timeslices, interval, .. } = self.pass.take_if(|_| is_over)?;
        let earlier = std::mem::replace(&mut self.earlier, timeslices);
        let (interval, exits) = interval?;
        let since_earlier =
            |(tid, count): (&Tid, &u64)| count.saturating_sub(*earlier.get(tid).unwrap_or(&0));
        // A thread that has ended got a CPU at least once.
        let switches = self.earlier.iter().map(since_earlier).sum::<u64>() + exits;
        let [switches, exits] = [switches, exits].map(|it| it as f64 / interval.as_secs_f64());
        Some(Activity { switches, exits })
    }
}

impl Pass {
    /// Returns whether all threads have been read.
    fn read_until(&mut self, deadline: Instant) -> bool {
        while Instant::now() < deadline {
            if let Some(tid) = self.threads.pop() {
                self.timeslices.extend(procfs::timeslices(tid).map(|count| (tid, count)));
            } else if let Some(pid) = self.processes.pop() {
                self.threads = procfs::threads(pid);
            } else {
                return true;
            }
        }
        false
    }
}
