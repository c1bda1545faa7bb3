//! What the programs that run on probes share with userspace, apart from the table of calls.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::tasks::{PidLayout, UserState};

/// Controls the programs of one set of probes. Userspace maps this.
#[repr(C)]
pub struct ProbeControl {
    pub is_on: u64,
    /// Set if even the probes of single processes fire for tasks outside the target, so that the
    /// programs must look each task up in `MEMBERS`.
    pub checks_members: u64,
    /// Which probes are in force: those that all processes share, or those of single processes. Both
    /// are attached while one kind replaces the other.
    pub is_shared: u64,
    /// For `--calls`: the index of the subject that the probes belong to.
    pub subject: u64,
    /// What the kernel takes for a hit, besides the program, for each [`Trap`].
    pub trap_ns: [u64; Trap::ALL.len()],
    /// On a kernel without cookies: the [`Cookie`] for the probes at which calls end, and the one for
    /// the others.
    pub cookie_of_ends: u64,
    pub cookie_of_others: u64,
    /// Set once a task outside the target has hit a shared probe.
    pub has_bystander: u64,
    /// Whether the probe that stops a command at its entry point is yet to fire.
    pub holds_command: u64,
}

/// How the kernel runs the instruction that a probe has replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trap {
    /// No instruction was replaced, as for a tracepoint.
    None,
    /// The kernel does what the instruction would have done.
    Emulated,
    /// A no-op that only recent kernels emulate.
    NoOp,
    /// The thread runs a copy of the instruction and traps again, which costs several times more.
    Stepped,
}

impl Trap {
    pub const ALL: [Self; 4] = [Self::None, Self::Emulated, Self::NoOp, Self::Stepped];
}

/// What a conditional jump tests on x86-64: the low four bits of its opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Condition(pub u8);

impl Condition {
    pub fn negated(self) -> Self {
        Self(self.0 ^ 1)
    }

    #[inline(always)]
    pub fn holds_for(self, flags: u64) -> bool {
        let flag = |bit: u32| flags >> bit & 1;
        let (carry, parity, zero, sign, overflow) = (flag(0), flag(2), flag(6), flag(7), flag(11));
        let less = sign ^ overflow;
        // A bit for each pair of a condition and its negation, in the order of their opcodes.
        let unsigned = overflow | carry << 1 | zero << 2 | (carry | zero) << 3;
        let tests = unsigned | sign << 4 | parity << 5 | less << 6 | (less | zero) << 7;
        (tests >> (self.0 >> 1) ^ u64::from(self.0)) & 1 == 1
    }
}

/// What a program is told about the site that was hit: its [`Trap`], how to find the stack pointer
/// that the function had at its first instruction, and on what condition the call ends there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cookie(pub u64);

impl Cookie {
    const FROM_FRAME_POINTER: u64 = 4;
    const HAS_CONDITION: u64 = 8;

    /// For a site at which the stack pointer is the one that is wanted.
    pub const fn of(trap: Trap) -> Self {
        Self(trap as u64)
    }

    /// For a site at which it is `offset` above the stack pointer or the frame pointer.
    pub fn with_frame(trap: Trap, is_from_frame_pointer: bool, offset: u32) -> Self {
        let base = if is_from_frame_pointer { Self::FROM_FRAME_POINTER } else { 0 };
        Self(u64::from(offset) << 32 | base | trap as u64)
    }

    /// For a conditional jump of which only one way leads straight to a return.
    pub fn exiting_if(self, condition: Condition) -> Self {
        Self(self.0 | Self::HAS_CONDITION | u64::from(condition.0) << 4)
    }

    /// For a site whose arguments labels are read from. See [`crate::labels::key::of_site`].
    pub fn with_tag(self, tag: u16) -> Self {
        Self(self.0 | u64::from(tag) << 8)
    }

    #[inline(always)]
    pub fn tag(self) -> u64 {
        self.0 >> 8 & 0xffff
    }

    #[inline(always)]
    pub fn exit_condition(self) -> Option<Condition> {
        (self.0 & Self::HAS_CONDITION != 0).then_some(Condition(self.0 as u8 >> 4))
    }

    /// An index into [`Trap::ALL`].
    #[inline(always)]
    pub fn trap(self) -> usize {
        self.0 as usize % Trap::ALL.len()
    }

    #[inline(always)]
    pub fn is_from_frame_pointer(self) -> bool {
        self.0 & Self::FROM_FRAME_POINTER != 0
    }

    #[inline(always)]
    pub fn offset(self) -> u64 {
        self.0 >> 32
    }
}

/// The counts of one set of probes on one CPU, while they are on. Userspace maps this.
#[repr(C)]
pub struct HitCounts {
    pub hits: u64,
    /// The estimated time that they took.
    pub cost_ns: u64,
    /// Counts all hits, to choose those whose program is timed.
    pub turn: u64,
    /// About the longest that the programs have taken lately.
    pub longest_ns: u64,
    padding: [u64; 4],
}

/// The table of [`ThreadCost`]s has this many entries, and is indexed by the tid.
pub const COST_SLOTS: u32 = 2048;

/// What all probes together have cost a thread. Userspace maps this. If threads share an entry, the
/// totals are of all of them, with too little CPU time.
#[repr(C)]
pub struct ThreadCost {
    /// The thread's pid in the upper half and its tid in the lower, or 0 if they are not known.
    pub ids: u64,
    /// These three only grow, and cover the same stretches of time: what the probes took, the
    /// thread's time on a CPU, and its time in the run queue.
    pub probe_ns: u64,
    pub cpu_ns: u64,
    pub queued_ns: u64,
    /// The tid in the initial namespace.
    pub owner: u32,
    /// What the probes have taken in the present stretch.
    pub pending_ns: u32,
    /// When that began: the time, the thread's time on a CPU, and its time in the run queue.
    pub began: [u64; 3],
}

/// In `MEMBERS`, the key of a process that a member has forked is its pid in the initial namespace
/// with this bit set. See also [`crate::waits::WHOLE_PROCESS`].
pub const FORKED_MEMBER: u64 = 1 << 33;

/// What the kernel can do, and the byte offsets of the members of `task_struct` that the programs
/// read.
#[derive(Clone, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProbeSettings {
    pub has_cookies: u64,
    pub cpu_time: u64,
    /// 0 if the kernel does not count the time in the run queue.
    pub queued_time: u64,
    pub pids: PidLayout,
    /// The pid in the initial namespace.
    pub global_pid: u64,
    pub state: u64,
    pub exit_state: u64,
    pub on_cpu: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
}

pub const SURVEYED_WORDS: usize = 64;

/// Controls the iterator that lists threads. Userspace maps this.
#[repr(C)]
pub struct SurveyControl {
    /// The nesting level of the recorder's pid namespace. The iterator sets it.
    pub namespace_level: u64,
    /// A bit for each pid modulo their number: whether to list the threads of that process.
    pub pids: [u64; SURVEYED_WORDS],
    pub thread: ListedThread,
}

/// A thread, as the iterator lists it.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ListedThread {
    /// The address of its `task_struct`.
    pub task: u64,
    pub pid: u32,
    pub tid: u32,
    pub is_on_cpu: u32,
    pub is_runnable: u32,
    /// How often it has left its CPU.
    pub switches: u64,
    /// If it is on a CPU, this is of when it last entered the kernel.
    pub user: UserState,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_condition_means_what_it_does_after_a_comparison() {
        let bytes = || 0..=u8::MAX;
        for (left, right) in bytes().flat_map(|left| bytes().map(move |right| (left, right))) {
            let (signed_left, signed_right) = (left as i8, right as i8);
            let (difference, overflows) = signed_left.overflowing_sub(signed_right);
            let is_even = difference.count_ones().is_multiple_of(2);
            let set = [(0, left < right), (2, is_even), (6, left == right), (7, difference < 0)];
            let flags =
                set.iter().chain(&[(11, overflows)]).map(|it| u64::from(it.1) << it.0).sum();
            let jumps = [
                (0x70, overflows),
                (0x72, left < right),
                (0x74, left == right),
                (0x76, left <= right),
                (0x78, difference < 0),
                (0x7a, is_even),
                (0x7c, signed_left < signed_right),
                (0x7e, signed_left <= signed_right),
            ];
            for (opcode, is_taken) in jumps {
                let cookie = Cookie::of(Trap::Emulated).exiting_if(Condition(opcode & 15));
                let condition = cookie.exit_condition().unwrap();
                assert_eq!(condition.holds_for(flags), is_taken, "{opcode:x}: {left}, {right}");
                assert_eq!(condition.negated().holds_for(flags), !is_taken);
            }
        }
    }
}
