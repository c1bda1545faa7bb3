//! The programs that run on probes, and those that follow the target's tasks for them.
//!
//! A probe is attached either to one process, or to a binary for all processes. A program for the
//! second kind has `shared_` in front of its name. See `ProbeControl::is_shared`.

mod allocations;
mod bounds;
mod cost;
mod event;
mod members;
mod survey;
mod threads;

use core::ffi::c_void;
use core::hint::black_box;

use crate::decide::settings;
use crate::task;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::{bpf_get_attach_cookie, bpf_send_signal};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use recorder_common::labels::{Origin, key};
use recorder_common::probes::{Cookie, ProbeControl, ProbeSettings};

const SIGSTOP: u32 = 19;

// The loader replaces it.
#[unsafe(no_mangle)]
static PROBE_SETTINGS: ProbeSettings = zerocopy::transmute!([0u8; size_of::<ProbeSettings>()]);

#[map]
static PROBE_CONTROL: Array<ProbeControl> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn probe_settings() -> &'static ProbeSettings {
    black_box(&PROBE_SETTINGS)
}

/// The lookup cannot fail.
#[inline(always)]
fn probe_control() -> Option<&'static mut ProbeControl> {
    // SAFETY: the entry holds only numbers, which programs change by `add` or by a single store.
    PROBE_CONTROL.get_ptr_mut(0).map(|control| unsafe { &mut *control })
}

/// The probes' control, unless the hit must be ignored, since the running thread is outside the
/// target or the other kind of probe is in force.
#[inline(always)]
fn accept_hit(is_shared: bool) -> Option<&'static ProbeControl> {
    let control = probe_control().filter(|control| (control.is_shared != 0) == is_shared)?;
    if (is_shared || control.checks_members != 0) && !members::has_running_thread() {
        control.has_bystander = is_shared.into();
        return None;
    }
    Some(control)
}

/// The cookie of the site that was hit. On a kernel without cookies, it is `otherwise`.
#[inline(always)]
fn cookie(context: *mut c_void, otherwise: u64) -> Cookie {
    if probe_settings().has_cookies == 0 {
        return Cookie(otherwise);
    }
    // SAFETY: it is the program's context.
    Cookie(unsafe { bpf_get_attach_cookie(context) })
}

/// The key of the site that was hit, if labels are read from arguments.
#[inline(always)]
fn site_key(cookie: Cookie) -> u64 {
    let settings = settings();
    if !settings.labels.has(Origin::Argument) {
        return 0;
    } else if probe_settings().has_cookies != 0 {
        return key::of_site(cookie.tag());
    }
    let registers = task::user_registers(settings, task::current());
    key::of_site(task::member::<u64>(registers, settings.architecture.choose(128, 256)) % 4096)
}

/// Stops a command at its entry point, once, so that userspace can attach the probes that have to
/// wait for its dynamic linker.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
fn hold_command(_: *mut c_void) -> u32 {
    if let Some(control) = probe_control().filter(|control| control.holds_command != 0) {
        control.holds_command = 0;
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_send_signal(SIGSTOP) };
    }
    0
}
