//! What kind of samples an event takes. Readers ask for a sample's role and an event's unit, so
//! that they need not know the kinds.
//!
//! The events that recorder adds to perf's are `bpf-output` events, each with a tag in `config1`, a
//! field that software events do not use. This is the only code that reads or writes the tags.

use super::attr::{Attr, SampleType, pmu, software};

const WAIT_TAG: u64 = u64::from_le_bytes(*b"offcpu\0\0");
const WAKER_TAG: u64 = u64::from_le_bytes(*b"wakers\0\0");
const PROBE_TAG: u64 = u64::from_le_bytes(*b"probe\0\0\0");
const ALLOC_TAG: u64 = u64::from_le_bytes(*b"alloc\0\0\0");
const HEAP_TAG: u64 = u64::from_le_bytes(*b"heap\0\0\0\0");
const PART_OF_WALL_TAG: u64 = u64::from_le_bytes(*b"wall\0\0\0\0");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Any event that perf has too: a counter, a clock, a software event, a tracepoint or a
    /// breakpoint.
    Perf,
    /// `offcpu-time`. A sample's time is the end of a wait, or of a piece of it. Its period is the
    /// length of the piece, and its weight is the length of the wait up to then.
    Wait,
    /// `offcpu-waker`. A sample comes just before the wait that it ended, with the same time and
    /// period. Its address is the tid of the woken thread.
    Waker,
    /// A probe in a program. Each hit is a sample.
    Probe,
    /// `alloc`. A sample's address is its block's, its weight is the block's size, and its period is
    /// the bytes that it stands for. Its ip is in the allocator's caller.
    Alloc,
    /// `heap`: the samples of `alloc` whose blocks are still in use. See [`super::heap`].
    Heap,
}

/// How a sample counts in a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SampleRole {
    /// The sample shows where its thread was running at one moment.
    OnCpu,
    /// The sample shows where its thread was waiting, for the whole period before the sample's
    /// time.
    OffCpu,
    /// The sample shows the cause of the next sample, as a waker does. It is kept only if the next
    /// sample is kept.
    Cause,
    /// The sample shows where a block of memory was allocated.
    Memory,
}

/// What an event's periods count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Occurrences,
    Nanoseconds,
    Bytes,
}

impl EventKind {
    #[inline]
    pub fn role(self) -> SampleRole {
        match self {
            Self::Perf | Self::Probe => SampleRole::OnCpu,
            Self::Wait => SampleRole::OffCpu,
            Self::Waker => SampleRole::Cause,
            Self::Alloc | Self::Heap => SampleRole::Memory,
        }
    }

    /// Whether the samples come from an eBPF program on a hook or a probe. The event's own
    /// descriptors then serve only to give it ids.
    pub fn is_from_ebpf(self) -> bool {
        matches!(self, Self::Wait | Self::Probe | Self::Alloc)
    }

    /// Whether the samples are taken by a uprobe, perhaps where a function has no frame.
    pub fn is_from_uprobe(self) -> bool {
        matches!(self, Self::Probe | Self::Alloc)
    }

    /// Whether the ledger of a file that is being written sums the periods of the kept samples.
    #[inline]
    pub fn sums_periods(self) -> bool {
        matches!(self, Self::Wait | Self::Alloc | Self::Heap)
    }

    /// Whether the ledger sums the periods of all samples, lost ones included, so that they add up
    /// to the event's count. For other kinds, the ledger accounts for the number of samples.
    #[inline]
    pub fn accounts_for_periods(self) -> bool {
        self == Self::Wait
    }
}

impl Attr {
    pub fn of_waits() -> Self {
        Self::tagged(WAIT_TAG)
    }

    /// The attr of the waker event, which has the same settings as the wait event.
    pub fn of_wakers(waits: &Self) -> Self {
        let sample_type =
            (waits.sample_type - SampleType::WEIGHT - SampleType::AUX) | SampleType::ADDR;
        Self { config1: WAKER_TAG, config2: 0, sample_type, ..*waits }
    }

    pub fn of_probe() -> Self {
        Self::tagged(PROBE_TAG)
    }

    pub fn of_allocations() -> Self {
        Self::tagged(ALLOC_TAG)
    }

    /// The attr of `heap`, which has the same settings as `alloc`.
    pub fn of_heap(allocations: &Self) -> Self {
        Self { config1: HEAP_TAG, ..*allocations }
    }

    fn tagged(tag: u64) -> Self {
        Self { config1: tag, ..Self::new(pmu::SOFTWARE, software::BPF_OUTPUT) }
    }

    #[inline]
    pub fn event_kind(&self) -> EventKind {
        if self.config1 == 0 || self.kind != pmu::SOFTWARE {
            return EventKind::Perf;
        }
        match self.config1 {
            WAIT_TAG => EventKind::Wait,
            WAKER_TAG if self.has_layout_of_wakers() => EventKind::Waker,
            PROBE_TAG => EventKind::Probe,
            ALLOC_TAG => EventKind::Alloc,
            HEAP_TAG => EventKind::Heap,
            _ => EventKind::Perf,
        }
    }

    /// The pipeline rewrites a waker's time and period in place, so they must be where it expects.
    fn has_layout_of_wakers(&self) -> bool {
        use SampleType as T;
        let needed = T::IDENTIFIER | T::IP | T::TID | T::TIME | T::ADDR | T::PERIOD;
        self.sample_type & (needed | T::ID | T::STREAM_ID) == needed
    }

    #[inline]
    pub fn role(&self) -> SampleRole {
        self.event_kind().role()
    }

    pub fn unit(&self) -> Unit {
        match self.event_kind() {
            EventKind::Perf if self.is_clock() => Unit::Nanoseconds,
            EventKind::Wait | EventKind::Waker => Unit::Nanoseconds,
            EventKind::Perf | EventKind::Probe => Unit::Occurrences,
            EventKind::Alloc | EventKind::Heap => Unit::Bytes,
        }
    }

    /// `--aggregate` does not merge samples whose period is at least this. `--off-cpu-thresh` sets
    /// it.
    pub fn least_unmerged_period(&self) -> u64 {
        let has_threshold = self.event_kind() == EventKind::Wait && self.config2 != 0;
        if has_threshold { self.config2 } else { u64::MAX }
    }

    /// Marks a clock as the on-CPU half of `--wall`, so that views add the waits to it.
    pub fn mark_part_of_wall(&mut self) {
        self.config1 = PART_OF_WALL_TAG;
    }

    pub fn is_part_of_wall(&self) -> bool {
        self.is_clock() && self.config1 == PART_OF_WALL_TAG
    }

    /// A thread nearly always waits inside libc, which distributions build without frame pointers, and
    /// it often allocates through such a library. The clock of `--wall` must have the same stacks as the
    /// waits it is added to.
    pub fn needs_whole_stacks(&self) -> bool {
        matches!(self.role(), SampleRole::OffCpu | SampleRole::Memory) || self.is_part_of_wall()
    }
}
