//! The options of a recording, as parsed from the command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::Purpose;
use crate::format::attr::SampleType;
use crate::format::calls::CallRules;
use crate::format::event_name::{ALLOC, HEAP};
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::label::Label;
use crate::pipeline::Undecided;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub purpose: Purpose,
    pub events: Vec<EventChoice>,
    /// The file that the events' filters came from. It is read again on SIGHUP.
    pub filter_file: Option<PathBuf>,
    pub undecided: Undecided,
    pub sampling: Sampling,
    pub waiting: WaitOptions,
    pub calls: Option<CallChoice>,
    pub labels: Vec<Label>,
    /// `--alloc-interval`.
    pub alloc_interval: Option<u64>,
    /// `--probe-budget`, as a share of a thread's time.
    pub probe_budget: Option<f64>,
    /// `--runtimes`: whether runtimes' frames are named, for which Node is made to write a perf map.
    pub runtimes: bool,
    pub target: Target,
    pub command: Vec<OsString>,
    pub rings: RingPages,
    pub schedule: Schedule,
    pub output: PathBuf,
    /// Whether to only explain the plan, and record nothing.
    pub is_dry_run: bool,
    pub retention: Retention,
    pub control: Option<ControlChannel>,
    /// A zstd level.
    pub compression: Option<i32>,
}

impl Options {
    /// Whether parts or snapshots are finished, or a window's marks are set, during the recording.
    pub fn rotates(&self) -> bool {
        self.retention.has_several_files() || self.purpose == Purpose::Window
    }

    pub fn filters_may_change(&self) -> bool {
        (self.filter_file.is_some() || self.control.is_some()) && self.sampling.aggregate.is_none()
    }

    /// Whether the command is started with the options that make Node write a perf map.
    pub fn launches_runtimes(&self) -> bool {
        self.runtimes && matches!(self.target.tasks, Tasks::Command)
    }

    /// Whether one of the events is `alloc` or `heap`.
    pub fn records_allocations(&self) -> bool {
        self.are_events_allocations().any(|is_it| is_it)
    }

    fn are_events_allocations(&self) -> impl Iterator<Item = bool> {
        let names = self.events.iter().flat_map(|it| it.text.as_deref().unwrap_or("").split(','));
        names.map(|name| [ALLOC, HEAP].contains(&name.trim_matches(['{', '}', ' '])))
    }

    /// An interpreter allocates in the same few functions whatever it runs. So its frames are read
    /// unasked, if all events have the whole stacks for that.
    pub fn read_interpreters_for_allocations(&mut self) {
        let has_whole_stacks = match self.sampling.call_graph {
            None => self.are_events_allocations().all(|is_it| is_it),
            Some(call_graph) => call_graph == CallGraph::Whole,
        };
        self.sampling.interpreters |=
            has_whole_stacks && self.sampling.names && self.records_allocations();
    }

    /// Replaces the filters of every event with `texts`.
    pub fn set_filters(&mut self, texts: &[String]) {
        self.events.iter_mut().for_each(|choice| choice.filters = texts.to_vec());
    }
}

/// One `-e` and the filters that follow it.
#[derive(Clone, Debug, Default)]
pub struct EventChoice {
    /// `None` for the default event.
    pub text: Option<String>,
    pub filters: Vec<String>,
    /// Whether these are the events of `--wall`: a clock and the waits.
    pub is_wall: bool,
}

/// The options for recording waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitOptions {
    pub has_wakers: bool,
    /// Whether short waits may be sampled when they come fast.
    pub may_sample: bool,
    /// Turns off the stacks of waits, which are recorded by default.
    pub no_stacks: bool,
    /// `--off-cpu-thresh`: a wait of at least this length must be a sample of its own.
    pub threshold: Option<Duration>,
}

/// `--calls`: the calls to follow.
#[derive(Clone, Debug, Default)]
pub struct CallChoice {
    /// Each is a function, or `START..END`.
    pub subjects: Vec<String>,
    pub is_innermost: bool,
    /// A call of at least this length is slow.
    pub threshold: Option<Duration>,
    /// Set if slow calls trigger snapshots: the minimum time between two snapshots.
    pub snapshot_gap: Option<Duration>,
}

impl CallChoice {
    pub fn rules(&self) -> CallRules {
        CallRules {
            threshold_ns: self.threshold.map_or(0, |threshold| threshold.as_nanos() as u64),
            // A snapshot should show what else was happening.
            is_filter: self.snapshot_gap.is_none(),
            is_innermost: self.is_innermost,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// Samples per second.
    Frequency(u64),
    MaxFrequency,
    /// Occurrences per sample.
    Period(u64),
}

/// How user stacks are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    FramePointers,
    /// By unwinding a copy of the whole used part of the stack, which eBPF makes.
    Whole,
    /// By unwinding the kernel's dump of this many bytes.
    Dump(u32),
}

/// A privilege level: user space or the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrivilegeLevel {
    User,
    Kernel,
}

impl PrivilegeLevel {
    /// From a pair of mutually exclusive flags.
    pub fn chosen(user: bool, kernel: bool) -> Option<Self> {
        if user {
            Some(Self::User)
        } else if kernel {
            Some(Self::Kernel)
        } else {
            None
        }
    }
}

/// How samples are taken, and what they and the side-band contain.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    pub rate: Option<Rate>,
    /// If set, the only privilege level that events sample.
    pub level: Option<PrivilegeLevel>,
    /// If set, the only privilege level whose frames are in stacks.
    pub stack_level: Option<PrivilegeLevel>,
    pub fields: SampleType,
    pub user_regs: u64,
    pub intr_regs: u64,
    pub clock: Clock,
    pub switch_events: bool,
    pub build_ids: bool,
    /// Whether binaries are pinned as they are mapped, and their symbols are embedded in the file.
    pub names: bool,
    /// `None` chooses for each event: whole stacks for waits, `--wall` and a `stack` term, or else
    /// frame pointers.
    pub call_graph: Option<CallGraph>,
    /// Whether whole stacks get interpreted frames.
    pub interpreters: bool,
    /// Whether stack dumps are written as they are, without being unwound.
    pub keep_stacks: bool,
    /// Set if samples are aggregated: how often the histograms are flushed.
    pub aggregate: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Target {
    pub tasks: Tasks,
    pub cpus: Option<CpuList>,
    /// For each event in turn, the cgroup that it is confined to. A single entry applies to all
    /// events.
    pub cgroups: Vec<String>,
    /// Whether to follow the threads and children that the tasks start.
    pub inherit: bool,
    /// Whether to also record the children that the running processes already have.
    pub with_descendants: bool,
    /// `None` leaves it to the recorder.
    pub events_on: Option<EventsOn>,
}

/// Where clocks and hardware counters sample a target that is not the whole host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventsOn {
    Tasks,
    Cpus,
}

#[derive(Clone, Debug, Default)]
pub enum Tasks {
    #[default]
    Command,
    Running {
        processes: Vec<Pid>,
        threads: Vec<Tid>,
    },
    OfUser(u32),
    All,
}

/// The size of each CPU's rings. `None` leaves it to the recorder, which may then shrink it.
#[derive(Clone, Copy, Debug, Default)]
pub struct RingPages {
    pub samples: Option<usize>,
    pub side_band: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    /// `-D`: the times after the start at which sampling is turned on and off in turn. Empty if
    /// there is no such schedule.
    pub toggles: Vec<Duration>,
    /// Whether sampling stays off until a control command turns it on.
    pub waits_for_control: bool,
    /// How long to record once sampling has begun.
    pub duration: Option<Duration>,
}

impl Schedule {
    pub fn starts_at_once(&self) -> bool {
        self.toggles.is_empty() && !self.waits_for_control
    }
}

/// How much of a long recording is kept, and in how many files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub switch: Option<SwitchOutput>,
    pub max_files: Option<usize>,
    pub max_bytes: Option<u64>,
    pub overwrite: Option<Overwrite>,
}

impl Retention {
    pub fn has_several_files(&self) -> bool {
        self.switch.is_some() || self.overwrite.is_some()
    }
}

/// `--switch-output`: when a new part is started, in addition to on SIGUSR2.
#[derive(Clone, Copy, Debug, Default)]
pub struct SwitchOutput {
    pub bytes: Option<u64>,
    pub interval: Option<Duration>,
}

/// The size of the flight recorder's queue.
#[derive(Clone, Copy, Debug)]
pub enum Overwrite {
    /// As large as all sample rings together.
    LikeRings,
    Bytes(usize),
}

#[derive(Clone, Debug)]
pub struct ControlChannel {
    pub commands: Endpoint,
    pub acks: Option<Endpoint>,
}

#[derive(Clone, Debug)]
pub enum Endpoint {
    Fifo(PathBuf),
    /// A descriptor that the recorder inherited.
    Descriptor(i32),
}
