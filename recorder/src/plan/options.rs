//! What to record, as types.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::Purpose;
use crate::format::attr::SampleType;
use crate::format::{Pid, Tid};
use crate::host::clock::Clock;
use crate::host::cpus::CpuList;
use crate::pipeline::Undecided;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub purpose: Purpose,
    pub events: Vec<EventChoice>,
    /// Where the events' filters came from, to be read again on SIGHUP.
    pub filter_file: Option<PathBuf>,
    pub undecided: Undecided,
    pub sampling: Sampling,
    pub waiting: Waiting,
    pub calls: Option<CallChoice>,
    /// Whether runtimes are made to describe their code.
    pub runtimes: bool,
    pub target: Target,
    pub command: Vec<OsString>,
    pub rings: RingPages,
    pub schedule: Schedule,
    pub output: PathBuf,
    /// Whether only to explain all this.
    pub is_dry_run: bool,
    pub retention: Retention,
    pub control: Option<ControlChannel>,
    /// A zstd level.
    pub compression: Option<i32>,
}

impl Options {
    /// Whether files are finished, or a window's marks set, while the recording goes on.
    pub fn rotates(&self) -> bool {
        self.retention.has_several_files() || self.purpose == Purpose::Window
    }

    pub fn filters_may_change(&self) -> bool {
        (self.filter_file.is_some() || self.control.is_some()) && self.sampling.aggregate.is_none()
    }

    /// Whether the command gets the options that have Node and Java describe their code.
    pub fn launches_runtimes(&self) -> bool {
        self.runtimes && matches!(self.target.tasks, Tasks::Command)
    }

    /// Gives every event these filters in place of its own.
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
    /// Whether it is the clock and the waits of `--wall`.
    pub is_wall: bool,
}

/// What bears on the event of waits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    pub has_wakers: bool,
    /// Waits have stacks without being asked.
    pub lacks_stacks: bool,
    /// From this length on, each wait is to be a sample of its own.
    pub threshold: Option<Duration>,
}

/// The calls to follow.
#[derive(Clone, Debug)]
pub struct CallChoice {
    /// A function, or `START..END`.
    pub subject: String,
    /// From this length on a call is slow.
    pub threshold: Option<Duration>,
    /// If slow calls lead to snapshots: the least time between two.
    pub snapshot_gap: Option<Duration>,
}

impl CallChoice {
    /// Whether the samples outside them are dropped. A snapshot is to show what else went on.
    pub fn is_filter(&self) -> bool {
        self.snapshot_gap.is_none()
    }

    /// If the samples of shorter calls are to be dropped.
    pub fn gate_threshold_ns(&self) -> Option<u64> {
        (self.is_filter() && self.threshold.is_some()).then(|| self.threshold_ns())
    }

    /// 0 if there is none.
    pub fn threshold_ns(&self) -> u64 {
        self.threshold.map_or(0, |threshold| threshold.as_nanos() as u64)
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
    /// By unwinding a copy of all that is in use.
    Whole,
    /// By unwinding the kernel's dump of this many bytes.
    Dump(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    User,
    Kernel,
}

impl Level {
    /// By two flags that exclude each other.
    pub fn chosen(user: bool, kernel: bool) -> Option<Self> {
        user.then_some(Self::User).or(kernel.then_some(Self::Kernel))
    }
}

/// What each sample and the side-band hold.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    pub rate: Option<Rate>,
    /// The only level that events sample, and the only one whose frames stacks have.
    pub level: Option<Level>,
    pub stack_level: Option<Level>,
    pub fields: SampleType,
    pub user_regs: u64,
    pub intr_regs: u64,
    pub clock: Clock,
    pub switch_events: bool,
    pub build_ids: bool,
    /// Whether binaries are taken hold of as they are mapped, and a file gets the names in them.
    pub names: bool,
    /// `None` leaves it to each event's filter: whole stacks for a `stack` term, or else frame pointers.
    pub call_graph: Option<CallGraph>,
    /// Whether whole stacks get interpreted frames.
    pub interpreters: bool,
    /// Whether the dumps are written as they are.
    pub keep_stacks: bool,
    /// How often the kernel's histograms are emptied, if samples are to be counted there.
    pub aggregate: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct Target {
    pub tasks: Tasks,
    pub cpus: Option<CpuList>,
    /// For each event in turn, the cgroup that it is confined to. One alone applies to all.
    pub cgroups: Vec<String>,
    /// Whether to follow the threads and children that the tasks start.
    pub inherit: bool,
    /// Whether running processes come with the children that they already have.
    pub with_descendants: bool,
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
    /// When sampling goes on and off in turn, from the start. Empty for on throughout.
    pub toggles: Vec<Duration>,
    /// Whether sampling stays off until a control command turns it on.
    pub waits_for_command: bool,
    /// How long to go on once sampling has begun.
    pub duration: Option<Duration>,
}

impl Schedule {
    pub fn starts_at_once(&self) -> bool {
        self.toggles.is_empty() && !self.waits_for_command
    }
}

/// How much of a long recording is kept, and in how many files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub switch: Option<Switch>,
    pub max_files: Option<usize>,
    pub max_bytes: Option<u64>,
    pub overwrite: Option<Overwrite>,
}

impl Retention {
    pub fn has_several_files(&self) -> bool {
        self.switch.is_some() || self.overwrite.is_some()
    }
}

/// When a new file is started, besides on SIGUSR2.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switch {
    pub bytes: Option<u64>,
    pub interval: Option<Duration>,
}

/// The size of the flight recorder's queue.
#[derive(Clone, Copy, Debug)]
pub enum Overwrite {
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
    /// One that the recorder inherited.
    Descriptor(i32),
}
