//! Watches what the probes cost the target's threads, and removes them all once that is over the
//! budget. It has a thread of its own, so that neither a busy prober nor a slow start delays it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::removal::Registry;
use crate::bpf::probes::ThreadCosts;
use crate::format::Tid;
use crate::host::clock::Clock;
use crate::host::procfs;
use crate::plan::options::{Options, Tasks};
use crate::source::GaveUp;
use crate::text::printable;

/// The share of a thread's time that probes may take, unless recorder has started the target.
const DEFAULT_BUDGET: f64 = 0.5;
const WINDOW: Duration = Duration::from_millis(100);
/// How long an overrun waits for sampling to stop, so that no call seems to outlast its probes.
const STOP_DELAY: Duration = Duration::from_millis(30);
/// A thread that lost less in a window is not considered.
const MIN_PROBE_NS: u64 = 500_000;

/// What the probes took of one thread in a window, beside its time on a CPU and in the run queue.
#[derive(Clone, Copy)]
struct Load {
    tid: Tid,
    probe_ns: u64,
    cpu_ns: u64,
    queued_ns: u64,
}

/// The share of their time that probes take of the threads that they slow most, and one such thread.
///
/// Time in the run queue is not a thread's own, but time asleep is. Threads that take turns, as under
/// one lock, each sleep for most of the time. So their shares are added up, though to no more than
/// the probes' share of their time on a CPU.
fn worst_share(loads: &mut [Load], window_ns: u64) -> Option<(f64, Tid)> {
    let share_of = |load: &Load, ns: u64| load.probe_ns as f64 / ns.max(load.probe_ns) as f64;
    loads.sort_by(|first, second| {
        share_of(second, second.cpu_ns).total_cmp(&share_of(first, first.cpu_ns))
    });
    let mut total = 0.0;
    let shares = loads.iter().map(|load| {
        total += share_of(load, window_ns.saturating_sub(load.queued_ns));
        (share_of(load, load.cpu_ns).min(total), load.tid)
    });
    shares.max_by(|first, second| first.0.total_cmp(&second.0))
}

struct Overrun {
    /// By the monotonic clock.
    time: u64,
    message: String,
}

#[derive(Default)]
struct Findings {
    /// See `Counter::PROBE_PEAK`.
    peak: AtomicU64,
    overrun: OnceLock<Overrun>,
}

pub struct Watchdog {
    findings: Arc<Findings>,
    /// Dropping the sender ends the thread.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

fn overrun_message(share: f64, tid: Tid, (budget, remedy): (f64, &str)) -> String {
    let thread = match procfs::thread_name(tid) {
        Some(name) => format!("thread {} ({})", tid.0, printable(&name)),
        None => "a thread".into(),
    };
    format!(
        "the probes took about {:.0}% of the last {WINDOW:?} of {thread}, so they were removed \
         and recorder stopped; {remedy}, or raise --probe-budget \
         from {:.0}",
        100.0 * share,
        100.0 * budget
    )
}

fn watch(
    costs: &ThreadCosts,
    (budget, remedy): (f64, &str),
    registry: &Registry,
    findings: &Findings,
    stop: &Receiver<()>,
) {
    let mut earlier = Vec::from_iter(costs.read());
    let mut began = Instant::now();
    while stop.recv_timeout(WINDOW) == Err(RecvTimeoutError::Timeout) {
        let window = std::mem::replace(&mut began, Instant::now()).elapsed();
        let loads = costs.read().zip(&mut earlier).map(|(now, earlier)| {
            let [probe_ns, cpu_ns, queued_ns] =
                [1, 2, 3].map(|it| now[it].saturating_sub(earlier[it]));
            *earlier = now;
            Load { tid: Tid(now[0] as i32), probe_ns, cpu_ns, queued_ns }
        });
        let mut loads = Vec::from_iter(loads.filter(|load| load.probe_ns >= MIN_PROBE_NS));
        let Some((share, tid)) = worst_share(&mut loads, window.as_nanos() as u64) else {
            continue;
        };
        findings.peak.fetch_max((1000.0 * share) as u64, Ordering::Relaxed);
        if share > budget {
            let time = Clock::MONOTONIC.now_ns() + STOP_DELAY.as_nanos() as u64;
            let message = overrun_message(share, tid, (budget, remedy));
            findings.overrun.get_or_init(|| Overrun { time, message });
            let _ = stop.recv_timeout(STOP_DELAY);
            return registry.close();
        }
    }
}

impl Watchdog {
    pub fn start(costs: ThreadCosts, options: &Options, registry: Arc<Registry>) -> Result<Self> {
        let is_own = matches!(options.target.tasks, Tasks::Command);
        let budget = options.probe_budget.unwrap_or(if is_own { 1.0 } else { DEFAULT_BUDGET });
        let (findings, (sender, stop)) = (Arc::<Findings>::default(), channel());
        let found = Arc::clone(&findings);
        let remedy = super::remedy_for_cost(options.records_allocations());
        let thread = (std::thread::Builder::new().name("recorder-budget".into()))
            .spawn(move || watch(&costs, (budget, remedy), &registry, &found, &stop))
            .context("cannot start a thread; check `ulimit -u`")?;
        Ok(Self { findings, thread: Some((sender, thread)) })
    }

    /// The highest share since the last call. See `Counter::PROBE_PEAK`.
    pub fn take_peak(&self) -> u64 {
        self.findings.peak.swap(0, Ordering::Relaxed)
    }

    pub fn has_overrun(&self) -> bool {
        self.findings.overrun.get().is_some()
    }

    /// Fails if the probes have gone over the budget.
    pub fn check(&self) -> Result<()> {
        self.findings.overrun.get().map_or(Ok(()), |overrun| bail!(GaveUp(overrun.message.clone())))
    }

    /// A time up to which the probes are in place, by the monotonic clock.
    pub fn probed_until(&self) -> u64 {
        self.findings.overrun.get().map_or(u64::MAX, |overrun| overrun.time)
    }

    /// Stops watching. After an overrun, returns once the probes are gone.
    pub fn stop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each thread has its milliseconds in probes, on a CPU and in the run queue, out of 100.
    fn percent(threads: &[[u64; 3]]) -> u64 {
        let load = |&[probe_ns, cpu_ns, queued_ns]: &[u64; 3]| Load {
            tid: Tid(1),
            probe_ns,
            cpu_ns,
            queued_ns,
        };
        (100.0 * worst_share(&mut Vec::from_iter(threads.iter().map(load)), 100).unwrap().0).round()
            as u64
    }

    #[test]
    fn one_stalled_thread_counts_among_any_number_of_others() {
        assert_eq!(percent(&[[1, 100, 0], [98, 100, 0], [1, 100, 0]]), 98);
        assert_eq!(percent(&[[10, 100, 0]; 64]), 10);
    }

    #[test]
    fn time_asleep_is_a_threads_own_but_time_in_the_run_queue_is_not() {
        assert_eq!(percent(&[[9, 10, 0]]), 9);
        assert_eq!(percent(&[[9, 10, 90]]), 90);
    }

    #[test]
    fn threads_that_take_turns_add_up() {
        assert_eq!(percent(&[[9, 10, 0]; 10]), 90);
    }
}
