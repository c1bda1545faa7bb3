//! Finds the memory that holds the running thread's user frames.

use core::hint::black_box;

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user};
use recorder_common::kernel::{Architecture, Settings};
use recorder_common::stack::{
    Extent, MAX_ABOVE_VM_STACK, MAX_RANGES, MAX_STACK_BYTES, PAGE_BYTES, SLOTS, StackRange, piece,
};

use crate::decide::{scratch, settings};
use crate::fetch::read_user_word;
use crate::task::{self, member};

const PAGE: u64 = PAGE_BYTES as u64;
const LIMIT: u64 = MAX_STACK_BYTES as u64;

/// The thread's registers as they were in user space.
#[derive(Clone, Copy)]
pub struct Registers {
    pub address: u64,
    architecture: Architecture,
}

impl Registers {
    #[inline(always)]
    pub fn of_this_thread(settings: &Settings) -> Self {
        Self {
            address: task::user_registers(settings, task::current()),
            architecture: settings.architecture,
        }
    }

    #[inline(always)]
    fn word(self, x86_64: u64, aarch64: u64) -> u64 {
        member::<u64>(self.address, self.architecture.choose(x86_64, aarch64))
    }

    /// How many words of `pt_regs` there are up to and including the instruction pointer.
    #[inline(always)]
    pub fn general_words(self) -> usize {
        self.architecture.choose(17, 33) as usize
    }

    #[inline(always)]
    fn are_32_bit(self) -> bool {
        match self.architecture {
            Architecture::X86_64 => self.word(136, 0) as u16 == 0x23,
            Architecture::Aarch64 => self.word(0, 264) & 0x10 != 0,
        }
    }
}

#[inline(always)]
pub fn task_word(offset: u64) -> u64 {
    member::<u64>(task::current(), offset)
}

/// Sets the scratch's extent, unless that was already done for this sample. The extent is empty if
/// the task has no user stack.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn find_extent() -> u64 {
    let settings = settings();
    if (settings.copies_stacks != 0 || settings.scans_stacks())
        && let Some(extent) = scratch().map(|scratch| &mut scratch.extent)
        && core::mem::replace(&mut extent.is_known, 1) == 0
    {
        (extent.len, extent.room, extent.flags) = (0, SLOTS as u32, piece::REACHES_TOP);
        if add_ranges(settings).is_none()
            && let Some(scratch) = scratch()
        {
            scratch.extent.flags &= !piece::REACHES_TOP;
        }
    }
    black_box(0)
}

/// Adds the stack's ranges to the extent. `None` if frames may lie elsewhere too.
#[inline(always)]
fn add_ranges(settings: &Settings) -> Option<()> {
    let registers = Registers::of_this_thread(settings);
    let mut pointer = registers.word(152, 248) & !7;
    if task_word(settings.task.address_space) == 0 || pointer == 0 {
        return Some(());
    }
    let (base, size) =
        (task_word(settings.task.signal_stack), task_word(settings.task.signal_stack_size));
    if pointer.wrapping_sub(base) < size {
        add_range(pointer, base + size);
        pointer = Some(interrupted_stack_pointer(base, size) & !7).filter(|&found| found != 0)?;
    }
    // Go gives each thread a signal stack before it runs a goroutine. In other programs the
    // register for `g` can hold any number, and reading at that address can cost a fault.
    let is_go = size != 0 && add_any_goroutine(settings, registers, pointer);
    scratch()?.extent.is_go = is_go.into();
    if !is_go {
        add_thread_stack(settings, pointer)?;
    }
    (!registers.are_32_bit()).then_some(())
}

/// Looks for Go's `g` in its register, and on x86-64 also in thread-local storage. Returns whether
/// it was found, and its stacks added.
#[inline(always)]
fn add_any_goroutine(settings: &Settings, registers: Registers, pointer: u64) -> bool {
    add_go_ranges(pointer, registers.word(8, 224)) != 0
        || settings.architecture == Architecture::X86_64
            && plausible(task_word(settings.task.thread_pointer))
                .and_then(|storage| read_user_word(storage - 8))
                .is_some_and(|in_storage| add_go_ranges(pointer, in_storage) != 0)
}

#[inline(always)]
fn add_thread_stack(settings: &Settings, pointer: u64) -> Option<()> {
    let ids = bpf_get_current_pid_tgid();
    let is_main = (ids >> 32) as u32 == ids as u32;
    let top = if is_main {
        member::<u64>(task_word(settings.task.address_space), settings.task.main_stack_top)
    } else {
        // glibc and musl put a thread's thread-local storage just above its stack.
        task_word(settings.task.thread_pointer)
    };
    if top == 0 && is_main {
        // An exec has replaced the address space, but not yet the registers.
        return Some(());
    } else if top.wrapping_sub(pointer) <= LIMIT {
        add_range(pointer, top + 8);
        return Some(());
    }
    // A coroutine, or a very deep stack. `mlock` can split a mapping, so the mapping's end may not
    // be the top of the stack.
    let mut end = pointer + LIMIT + PAGE;
    task::find_mapping_end(pointer, &mut end);
    add_range(pointer, black_box(end));
    None
}

/// Takes Ruby's VM stack out of the extent, if it lies on the native stack. It is larger than the limit,
/// and holds no native frames.
#[inline(always)]
pub fn leave_out(vm_stack: StackRange) {
    let Some(extent) = scratch().map(|scratch| &mut scratch.extent) else { return };
    let whole = extent.ranges[0];
    if extent.len != 1 || vm_stack.start <= whole.start || whole.end < vm_stack.start {
        return;
    }
    (extent.len, extent.room, extent.flags) = (0, SLOTS as u32, 0);
    add_range(whole.start, vm_stack.start);
    let top = task_word(settings().task.thread_pointer);
    if top.wrapping_sub(vm_stack.end) <= MAX_ABOVE_VM_STACK {
        add_range(vm_stack.end, top + 8);
    }
}

/// Adds a range to the extent, or as much of it as the limit on pages allows.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_range(start: u64, end: u64) -> u64 {
    let Some(extent) = scratch().map(|scratch| &mut scratch.extent) else { return 0 };
    let (first_page, wanted) = (start / PAGE, end.next_multiple_of(8));
    let end = wanted.min((first_page + u64::from(extent.room)) * PAGE);
    if end < wanted {
        extent.flags = piece::REACHES_LIMIT;
    }
    if start < end && extent.len < MAX_RANGES as u64 {
        extent.room -= (end.div_ceil(PAGE) - first_page) as u32;
        *range_at(extent, extent.len) = StackRange { start, end };
        extent.len += 1;
    }
    black_box(0)
}

#[inline(always)]
pub fn range_at(extent: &mut Extent, index: u64) -> &mut StackRange {
    &mut extent.ranges[black_box(index) as usize % (MAX_RANGES + 1)]
}

/// Returns the stack pointer of the code that a signal interrupted, or 0 if it is not found.
///
/// The kernel saves it in a `ucontext` at the top of the signal stack, below the vector registers,
/// whose size varies. The context is recognized by its `uc_stack`, which holds `base` and `size`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn interrupted_stack_pointer(base: u64, size: u64) -> u64 {
    let settings = settings();
    if settings.task.address_space == 0 {
        return 0;
    }
    let choose = |x86_64, aarch64| settings.architecture.choose(x86_64, aarch64);
    let (alignment, least_below_top, stack_pointer) =
        (choose(64, 16), choose(960, 4560), choose(160, 432));
    let highest = (base + size - least_below_top) & !(alignment - 1);
    for step in 0..256 {
        let context = highest - step * alignment;
        if read_user_word(context + 16) == Some(base) && read_user_word(context + 32) == Some(size)
        {
            return read_user_word(context + stack_pointer).unwrap_or(0);
        }
    }
    0
}

/// Returns `pointer` if it could be a user address. Reading at a bad address costs a fault, so
/// other numbers are not tried.
#[inline(always)]
fn plausible(pointer: u64) -> Option<u64> {
    (pointer.is_multiple_of(8) && (1 << 16..1 << 48).contains(&pointer)).then_some(pointer)
}

/// The address of Go's `g` struct. The offsets that are read here are known to Go's assembly code
/// and to cgo, and do not change.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Goroutine(u64);

impl Goroutine {
    #[inline(always)]
    fn stack(self) -> Option<StackRange> {
        Some(StackRange { start: read_user_word(self.0)?, end: read_user_word(self.0 + 8)? })
    }

    /// A first test for a real `g`, which follows no pointer. A `g`'s stack guard lies near the
    /// bottom of its stack, or is a small negative number that asks it to yield.
    #[inline(always)]
    fn has_stack_guard(self) -> bool {
        // SAFETY: the helper returns an error for an address that cannot be read.
        let read = |address| unsafe { bpf_probe_read_user(address as *const [u64; 3]) }.ok();
        plausible(self.0).and_then(read).is_some_and(|[bottom, top, guard]| {
            (bottom + 1..top).contains(&guard) || bottom < top && guard.wrapping_neg() - 1 < PAGE
        })
    }

    /// The `m`, Go's struct for a thread, that runs this goroutine.
    #[inline(always)]
    fn thread(self) -> Option<u64> {
        plausible(read_user_word(plausible(self.0)? + 48)?)
    }
}

/// Adds the stack ranges of a Go thread. Goroutine stacks lie in Go's heap, and the runtime works
/// for a goroutine on a second stack, that of the thread's `g0`. Returns 1 if `candidate` is a
/// goroutine of this thread.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_go_ranges(pointer: u64, candidate: u64) -> u64 {
    (settings().task.address_space != 0 && add_goroutine(pointer, Goroutine(candidate)).is_some())
        .into()
}

#[inline(always)]
fn add_goroutine(pointer: u64, candidate: Goroutine) -> Option<()> {
    let holds_pointer = |stack: &StackRange| (stack.start..stack.end).contains(&pointer);
    // Go may save the frame pointer just below the stack pointer.
    let start = pointer - 8;
    if !candidate.has_stack_guard() {
        return None;
    }
    let thread = candidate.thread()?;
    let g0 = Goroutine(read_user_word(thread)?);
    if g0.thread()? != thread {
        return None;
    }
    if let Some(stack) = candidate.stack().filter(holds_pointer).filter(|_| candidate != g0) {
        add_range(start, stack.end);
        return Some(());
    }
    let (own, curg) = (g0.stack().filter(holds_pointer), Goroutine(current_goroutine(thread)));
    let curg = plausible(curg.0).and_then(|_| curg.stack());
    match (own, curg) {
        (None, curg) => add_range(start, curg.filter(holds_pointer)?.end),
        (Some(own), None) => add_range(start, own.end),
        // Where the goroutine's stack pointer was saved depends on how it switched to `g0`, so its
        // whole stack is taken.
        (Some(own), Some(StackRange { start: bottom, end })) => {
            add_range(start, own.end);
            add_range(bottom.max(end.saturating_sub(LIMIT)), end)
        }
    };
    Some(())
}

/// Returns `m.curg`, or 0. Its offset varies with Go's version, but no other word near it points to
/// a goroutine.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn current_goroutine(thread: u64) -> u64 {
    if settings().task.address_space == 0 {
        return 0;
    }
    for word in 20..30 {
        if let Some(found) = read_user_word(thread + 8 * word)
            && Goroutine(found).thread() == Some(thread)
        {
            return found;
        }
    }
    0
}
