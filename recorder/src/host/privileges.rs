//! The recorder's capabilities. Those of a user other than root are lent, by setcap or by a
//! service manager, and are given up once they are not needed.
//!
//! Each thread has its own, and starts with those of the thread that made it. So a capability must
//! be given up before any thread is started that outlasts the need for it.

use std::io;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

fn effective() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// Whether the thread has a capability, or `CAP_SYS_ADMIN`, which stands in for those used here.
pub fn is_capable(capability: CapabilitySet) -> bool {
    effective().intersects(capability | CapabilitySet::SYS_ADMIN)
}

/// The remedy for a lack of these capabilities. Root can lack them too, and sudo would not help it.
pub fn remedy(capabilities: &str) -> String {
    if geteuid().is_root() {
        format!(
            "grant {capabilities}, which root can lack in a container or under a security policy"
        )
    } else {
        format!("run it with sudo, or with {capabilities}")
    }
}

/// What goes before a command that needs root, in advice to this user.
pub fn sudo() -> &'static str {
    if geteuid().is_root() { "" } else { "sudo " }
}

/// Keeps the programs that the recorder runs from inheriting what was lent to it.
pub fn withhold_from_children() {
    // It fails only on kernels that have no ambient capabilities.
    let _ = rustix::thread::clear_ambient_capability_set();
}

pub fn give_up_all_lent() -> io::Result<()> {
    give_up_lent(CapabilitySet::all())
}

/// Gives up a lent `CAP_SYS_ADMIN`, unless it stands in for `CAP_BPF` or `CAP_PERFMON`.
pub fn give_up_lent_admin() -> io::Result<()> {
    if !effective().contains(CapabilitySet::BPF | CapabilitySet::PERFMON) {
        return Ok(());
    }
    give_up_lent(CapabilitySet::SYS_ADMIN)
}

fn give_up_lent(unneeded: CapabilitySet) -> io::Result<()> {
    let mut sets = capabilities(None)?;
    if geteuid().is_root() || !sets.permitted.intersects(unneeded) {
        return Ok(());
    }
    sets.effective -= unneeded;
    sets.permitted -= unneeded;
    sets.inheritable -= unneeded;
    Ok(set_capabilities(None, sets)?)
}
