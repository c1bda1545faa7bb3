//! The recorder's capabilities. A user other than root is granted them by setcap or by a service
//! manager, and the recorder drops them once they are not needed.
//!
//! Each thread has its own capabilities, and starts with those of the thread that made it. So a
//! capability must be dropped before any thread is started that outlasts the need for it. That is
//! why `CAP_SYS_ADMIN` is dropped after the events are opened, and before any lasting thread
//! starts.

use std::io;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

fn effective() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// Whether the thread has a capability, or has `CAP_SYS_ADMIN`, which implies those asked about
/// here.
pub fn is_capable(capability: CapabilitySet) -> bool {
    effective().intersects(capability | CapabilitySet::SYS_ADMIN)
}

pub fn has_capability(capability: CapabilitySet) -> bool {
    effective().contains(capability)
}

/// Advice for a user who lacks these capabilities. Root can lack them too, and then sudo would not
/// help.
pub fn remedy(capabilities: &str) -> String {
    if geteuid().is_root() {
        format!(
            "grant {capabilities}, which root can lack in a container or under a security policy"
        )
    } else {
        format!("run it with sudo, or with {capabilities}")
    }
}

/// The prefix for a command that needs root, in advice to this user.
pub fn sudo() -> &'static str {
    if geteuid().is_root() { "" } else { "sudo " }
}

/// Keeps the programs that the recorder runs from inheriting its ambient capabilities.
pub fn withhold_from_children() {
    // It fails only on kernels that have no ambient capabilities.
    let _ = rustix::thread::clear_ambient_capability_set();
}

/// Drops all of this thread's capabilities, unless it runs as root.
pub fn drop_all_granted() -> io::Result<()> {
    drop_granted(CapabilitySet::all())
}

/// Drops `CAP_SYS_ADMIN`, unless the thread runs as root or needs it in place of `CAP_BPF` or
/// `CAP_PERFMON`.
pub fn drop_granted_admin() -> io::Result<()> {
    if !effective().contains(CapabilitySet::BPF | CapabilitySet::PERFMON) {
        return Ok(());
    }
    drop_granted(CapabilitySet::SYS_ADMIN)
}

fn drop_granted(unneeded: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    if geteuid().is_root() || !sets.permitted.intersects(unneeded) {
        return Ok(());
    }
    sets.effective -= unneeded;
    sets.permitted -= unneeded;
    sets.inheritable -= unneeded;
    Ok(set_capabilities(None, sets)?)
}
