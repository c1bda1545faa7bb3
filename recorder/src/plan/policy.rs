//! The policy of a recording: what is done with its records, and how soon. It follows from the
//! recording's purpose, options and events, and is decided only here.

use std::time::Duration;

use super::Plan;
use super::options::{Options, Tasks};
use crate::output::is_stdout;

/// The longest time that a record stays in its ring, or that filtered samples go unreported.
const DRAIN_INTERVAL: Duration = Duration::from_millis(250);
/// Used for unwinding, since a container's binaries can be opened only while its process lives.
/// Also used for `--calls`, since the reports of calls have a small ring that sends no wakeups.
const URGENT_DRAIN_INTERVAL: Duration = Duration::from_millis(25);

/// The values of [`Policy::binary_budget`]. A user who names a program wants it read, even if it is
/// large. A system-wide or never-ending recording meets binaries that nobody chose.
const BYTES_FOR_CHOSEN_BINARIES: usize = 2 << 30;
const BYTES_FOR_ANY_BINARIES: usize = 192 << 20;

/// Which command a recording is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// `record`: a file, several files or a pipe.
    #[default]
    File,
    /// `serve`: a window in memory. It runs indefinitely, at a rate so low that upkeep is much of
    /// its cost.
    Window,
    /// `top`: a view on the caller's thread.
    View,
    /// `doctor`: also a view, but further recordings follow in the same process.
    Trial,
}

impl Purpose {
    /// In Hz. A window's rate is a prime, to avoid sampling in lockstep with timers that have round
    /// rates.
    pub fn default_frequency(self) -> u64 {
        if self == Self::Window { 19 } else { 4000 }
    }

    /// How many short waits each CPU keeps in a second, if they are sampled.
    pub fn short_wait_rate(self) -> u64 {
        if self == Self::Window { 100 } else { 1000 }
    }

    /// How many it keeps at once. A view drains at intervals, and is not woken by a full ring, so its
    /// rings must hold the whole burst.
    pub fn short_wait_burst(self) -> u64 {
        if self == Self::View { 100 } else { 2000 }
    }

    /// Whether each new mapping wakes the recorder, so that its binary is pinned before it can be
    /// deleted.
    pub(super) fn pins_binaries_at_once(self) -> bool {
        self != Self::Window
    }
}

/// What the pipeline has to do with the records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processing {
    /// Nothing: the rings' bytes go straight to the output.
    None,
    /// The bytes still go straight to the output, but each batch is preceded by the symbols for its
    /// new addresses.
    NamesOnly,
    /// Every record goes through the whole pipeline, in order.
    Full,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub processing: Processing,
    /// Whether stacks are unwound while recording.
    pub unwinds: bool,
    pub drain_interval: Duration,
    /// Whether the drain may gather samples for a while before sending them, since nothing is
    /// urgent.
    pub may_gather: bool,
    /// Whether a round may end only once the kernel's histograms have been flushed.
    pub rounds_wait_for_histograms: bool,
    /// Set if binaries are pinned as they are mapped: how long they stay pinned after they are
    /// unmapped. Aggregated samples arrive up to that much later.
    pub pinning: Option<Duration>,
    /// The memory limit, in bytes, for data that is built from other users' binaries.
    pub binary_budget: usize,
    /// Whether the machine is swept for unused entries less often, which saves CPU time.
    pub sweeps_rarely: bool,
    /// Whether samples in JIT code without a symbol are filtered again once the file is finished.
    pub has_second_pass: bool,
    /// Whether a rotation only previews what is unfinished, instead of cutting it into pieces.
    /// Any client of `serve` can cause a rotation, which must not change the profiles of others.
    pub previews_unfinished: bool,
    /// Whether CAP_SYS_ADMIN may be given up once the events are open.
    pub may_give_up_privileges: bool,
}

impl Policy {
    /// The plan must be final, with its programs loaded.
    pub fn new(options: &Options, plan: &Plan) -> Self {
        let Options { purpose, sampling, calls, retention, output, .. } = options;
        let is_always_on = *purpose == Purpose::Window;
        let is_view = matches!(purpose, Purpose::View | Purpose::Trial);
        let unwinds = plan.unwinds(sampling);
        let processing = processing(options, plan);
        let is_urgent = unwinds && !is_always_on || calls.is_some();
        let has_chosen_binaries =
            matches!(options.target.tasks, Tasks::Command | Tasks::Running { .. }) && !is_always_on;
        let can_be_rewritten = *purpose == Purpose::File
            && !options.rotates()
            && !is_stdout(output)
            && (output.is_file() || !output.exists());
        Self {
            processing,
            unwinds,
            drain_interval: if is_urgent { URGENT_DRAIN_INTERVAL } else { DRAIN_INTERVAL },
            may_gather: processing == Processing::NamesOnly && retention.max_bytes.is_none(),
            // A view, or a file that is written without the pipeline, must get merged samples in
            // order.
            rounds_wait_for_histograms: is_view
                || sampling.aggregate.is_some() && processing == Processing::None,
            pinning: (sampling.names || options.launches_runtimes())
                .then(|| sampling.aggregate.unwrap_or_default()),
            binary_budget: if has_chosen_binaries {
                BYTES_FOR_CHOSEN_BINARIES
            } else {
                BYTES_FOR_ANY_BINARIES
            },
            sweeps_rarely: is_always_on,
            has_second_pass: options.runtimes && can_be_rewritten && !options.filters_may_change(),
            previews_unfinished: is_always_on,
            may_give_up_privileges: *purpose != Purpose::Trial && !plan.needs.sys_admin,
        }
    }
}

fn processing(options: &Options, plan: &Plan) -> Processing {
    let sampling = &options.sampling;
    // A part that starts midway needs the records in order, to know the machine's state at that
    // point.
    let needs_order = options.rotates()
        || options.filters_may_change()
        || plan.userspace_filters().iter().any(Option::is_some)
        || plan.unwinds(sampling)
        || plan.call_filter().is_some()
        || plan.labels.is_some()
        || plan.events.iter().any(|event| event.companion_of.is_some());
    match (needs_order, sampling.names, sampling.aggregate) {
        (false, false, _) => Processing::None,
        (false, true, None) => Processing::NamesOnly,
        _ => Processing::Full,
    }
}
