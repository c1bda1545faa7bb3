//! The programs that time waits. See `recorder_common::waits`.

mod endings;
mod kernel;
mod survey;
mod switches;
mod threads;
mod wakers;

use core::ffi::c_void;
use core::hint::black_box;

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::field::{Field, Values};
use recorder_common::kernel::Settings;
use recorder_common::waits::{Control, Wait, WaitCpu, WaitSettings, kind};
use zerocopy::IntoBytes;

use threads::Task;

use crate::source::Source;
use crate::{fetch, task};

// The loader replaces it.
#[unsafe(no_mangle)]
static WAIT_SETTINGS: WaitSettings = zerocopy::transmute!([0u8; size_of::<WaitSettings>()]);

#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// One entry for each possible CPU.
#[map]
static WAIT_CPUS: Array<WaitCpu> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn wait_settings() -> &'static WaitSettings {
    black_box(&WAIT_SETTINGS)
}

/// This lookup cannot fail, and nor can the one in [`this_cpu`].
#[inline(always)]
fn control() -> Option<&'static mut Control> {
    // SAFETY: the entry holds only numbers, and each has one writer or is added to atomically.
    CONTROL.get_ptr_mut(0).map(|control| unsafe { &mut *control })
}

#[inline(always)]
fn this_cpu() -> Option<&'static mut WaitCpu> {
    // SAFETY: the entry belongs to this CPU, and userspace only reads it.
    WAIT_CPUS.get_ptr_mut(fetch::cpu()).map(|cpu| unsafe { &mut *cpu })
}

/// A raw tracepoint's context is its arguments.
#[inline(always)]
fn argument(context: *mut c_void, index: usize) -> u64 {
    // SAFETY: the kernel attaches no program that reads more arguments than there are.
    unsafe { context.cast::<u64>().add(index).read() }
}

/// An argument that is a task. The program must be one whose arguments have types, unless it is
/// portable.
#[inline(always)]
fn task_argument(context: *mut c_void, index: usize, cpu: &mut WaitCpu) -> Task {
    Task::new(argument(context, index), &mut cpu.scratch)
}

/// Sets the wait's `ip` to where the running thread left user space.
#[inline(always)]
fn set_ip_of_running(wait: &mut Wait, settings: &Settings) {
    let registers = task::user_registers(settings, task::current());
    let ip = task::member::<u64>(registers, settings.architecture.choose(128, 256));
    set_ip(wait, task::member::<u64>(task::current(), settings.task.address_space), ip);
}

/// Sets the wait's `ip`, which for a kernel thread is in the scheduler. A kernel thread can borrow
/// an address space, but its user registers stay zero.
#[inline(always)]
fn set_ip(wait: &mut Wait, address_space: u64, ip: u64) {
    (wait.ip, wait.in_user_space) =
        if address_space != 0 && ip != 0 { (ip, 1) } else { (wait_settings().scheduler, 0) };
}

/// A run of a hook, in the thread whose stack goes with `wait`.
#[derive(Clone, Copy)]
struct Hook {
    context: *mut c_void,
    wait: &'static Wait,
}

impl Source for Hook {
    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.context
    }

    #[inline(always)]
    fn ip(self) -> u64 {
        self.wait.ip
    }

    #[inline(always)]
    fn in_user_space(self) -> bool {
        self.wait.in_user_space != 0
    }

    #[inline(always)]
    fn period(self) -> u64 {
        self.wait.period
    }

    #[inline(always)]
    fn addr(self) -> u64 {
        0
    }

    #[inline(always)]
    fn with_raw<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        take(self.wait.as_bytes())
    }

    #[inline(always)]
    fn has_kernel_frames(self) -> bool {
        true
    }

    #[inline(always)]
    fn state(self) -> u64 {
        self.wait.state.into()
    }

    #[inline(always)]
    fn may_be_merged(self) -> bool {
        self.wait.length < wait_settings().own_sample_ns
    }

    #[inline(always)]
    fn fill_in(self, _: &Settings, values: &mut Values) {
        values.set(Field::Ip, self.ip());
        values.set(Field::Mode, 1 + u64::from(self.wait.in_user_space));
        values.set(Field::State, self.state());
        if wait_settings().tests_legacy_cgroups != 0 {
            values.set(Field::Cgroup, kernel::cgroup_of(fetch::current()));
        }
        if self.wait.kind == kind::WHOLE {
            values.set(Field::Time, self.wait.time);
            values.set(Field::Period, self.wait.period);
            values.set(Field::Wait, self.wait.length);
        }
    }
}
