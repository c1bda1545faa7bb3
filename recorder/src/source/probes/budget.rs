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
    /// While the thread was hitting probes. 0 if the kernel does not tell.
    cpu_ns: u64,
    queued_ns: u64,
}

impl Load {
    fn share_of(&self, ns: u64) -> f64 {
        self.probe_ns as f64 / ns.max(self.probe_ns) as f64
    }
}

/// The share of their time that probes took of the threads that they slow most, and one such thread.
struct Peak {
    /// As precise as the file has it, so that a recording's peak shows why it did or did not end.
    thousandths: u64,
    load: Load,
}

impl Peak {
    /// Time in the run queue is not a thread's own, but time asleep is. Threads that take turns, as
    /// under one lock, each sleep for most of the time. So their shares are added up, though to no
    /// more than the probes' share of their time on a CPU.
    fn of(loads: &mut [Load], window_ns: u64) -> Option<Self> {
        loads.sort_by(|first, second| {
            second.share_of(second.cpu_ns).total_cmp(&first.share_of(first.cpu_ns))
        });
        let mut total = 0.0;
        let peaks = loads.iter().map(|&load| {
            total += load.share_of(window_ns.saturating_sub(load.queued_ns));
            let share = load.share_of(load.cpu_ns).min(total);
            Self { thousandths: (1000.0 * share).round() as u64, load }
        });
        peaks.max_by_key(|peak| peak.thousandths)
    }

    fn exceeds(&self, budget: f64) -> bool {
        self.thousandths as f64 / 1000.0 > budget
    }

    /// Completes "the probes took". The hits may have begun late in the window, and then only their
    /// share of the CPU time tells how much they would go on to take.
    fn describe(&self, thread: &str) -> String {
        // Rounded up, since a share that is over the budget must not read as equal to it.
        let percent = self.thousandths.div_ceil(10);
        let mut text = format!("about {percent}% of the last {WINDOW:?} of {thread}");
        let of_cpu = (100.0 * self.load.share_of(self.load.cpu_ns)).round() as u64;
        if self.load.cpu_ns > 0 && of_cpu > percent {
            text += &format!(", and {of_cpu}% of its CPU time while it was hitting them");
        }
        text
    }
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

fn overrun_message(peak: &Peak, (budget, remedy): (f64, &str)) -> String {
    let tid = peak.load.tid;
    let thread = match procfs::thread_name(tid) {
        Some(name) => format!("thread {} ({})", tid.0, printable(&name)),
        None => "a thread".into(),
    };
    format!(
        "the probes took {}, so they were removed and recorder stopped; {remedy}, or raise \
         --probe-budget from {:.0}",
        peak.describe(&thread),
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
        let Some(peak) = Peak::of(&mut loads, window.as_nanos() as u64) else { continue };
        findings.peak.fetch_max(peak.thousandths, Ordering::Relaxed);
        if peak.exceeds(budget) {
            let time = Clock::MONOTONIC.now_ns() + STOP_DELAY.as_nanos() as u64;
            let message = overrun_message(&peak, (budget, remedy));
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

    /// Each thread has its time in probes, on a CPU and in the run queue.
    fn peak(threads: &[[u64; 3]], window_ns: u64) -> Peak {
        let load = |&[probe_ns, cpu_ns, queued_ns]: &[u64; 3]| Load {
            tid: Tid(1),
            probe_ns,
            cpu_ns,
            queued_ns,
        };
        Peak::of(&mut Vec::from_iter(threads.iter().map(load)), window_ns).unwrap()
    }

    fn percent(threads: &[[u64; 3]]) -> u64 {
        peak(threads, 100).thousandths / 10
    }

    #[test]
    fn the_file_and_the_message_show_a_share_over_the_budget_as_over_it() {
        for percent in 1..100 {
            let budget = percent as f64 / 100.0;
            for probe_ns in 100 * percent - 20..100 * percent + 20 {
                let peak = peak(&[[probe_ns, 10_000, 0]], 10_000);
                assert_eq!(peak.exceeds(budget), peak.thousandths > 10 * percent, "{probe_ns}");
                let says_more = peak.describe("it").starts_with(&format!("about {}%", percent + 1));
                assert_eq!(peak.exceeds(budget), says_more, "{probe_ns}");
            }
        }
    }

    #[test]
    fn hits_that_began_late_in_the_window_are_told_with_their_share_of_the_cpu_time() {
        let told = |thread| peak(&[thread], 1000).describe("it");
        assert_eq!(
            told([540, 550, 0]),
            "about 54% of the last 100ms of it, and 98% of its CPU time while it was hitting them"
        );
        assert_eq!(told([980, 1000, 0]), "about 98% of the last 100ms of it");
        assert_eq!(told([540, 0, 0]), "about 54% of the last 100ms of it");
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
