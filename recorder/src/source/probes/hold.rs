//! Stops a command at its entry point, for the probes that can be attached only once its dynamic
//! linker has run. See [`crate::symbols::sites::SiteFinder::aliased_semaphore`].

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::process::{Signal, kill_process};

use super::attached::Attached;
use crate::bpf::probes::{ProbeSwitch, Reach};
use crate::format::Pid;
use crate::host::procfs;
use crate::source::files::MappedFile;

/// Dropping it lets the command go on.
pub struct Hold {
    pub pid: Pid,
    switch: Arc<ProbeSwitch>,
    _probe: Vec<OwnedFd>,
}

impl Hold {
    /// The command must not have started yet. `None` if its entry point cannot be probed.
    pub fn arm(pid: Pid, program: &Path, attached: &mut Attached) -> Option<Self> {
        let file = MappedFile::at(program)?;
        let site = file.search()?.program_start()?;
        let probe = attached.sets[0]
            .programs
            .attach(&file.file, &[site], Reach::Process(pid, pid.main_thread()))
            .ok()?;
        let switch = Arc::clone(&attached.sets[0].programs.switch);
        switch.set_holds_command(true);
        Some(Self { pid, switch, _probe: probe })
    }

    pub fn has_stopped(&self) -> bool {
        procfs::stat(self.pid.main_thread()).is_some_and(|stat| stat.is_stopped)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.switch.set_holds_command(false);
        if let Some(pid) = rustix::process::Pid::from_raw(self.pid.0) {
            let _ = kill_process(pid, Signal::CONT);
        }
    }
}
