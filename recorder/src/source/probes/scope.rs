//! Which of the target's processes and threads get probes, and the kernel's list of them.

use foldhash::HashSet;

use crate::bpf::probes::Members;
use crate::format::{Pid, Tid};
use crate::host::cgroups::Hierarchy;

#[derive(Default)]
pub struct Scope {
    /// If the target is the whole host, the cgroup that the events are confined to.
    pub cgroup: Option<String>,
    /// The threads that `-t` names, and the processes of which only they are recorded.
    pub single_threads: Vec<Tid>,
    pub partly_recorded: HashSet<Pid>,
    /// `None` if no program ever runs for a task outside the target.
    pub members: Option<Members>,
    /// The processes that have been added, and have not left.
    pub processes: HashSet<Pid>,
}

impl Scope {
    /// Returns those of the target's `processes` that get probes.
    pub fn select(&self, mut processes: Vec<Pid>) -> Vec<Pid> {
        if let Some(name) = &self.cgroup
            && !processes.is_empty()
        {
            let members = Hierarchy::find().into_iter().flat_map(|found| found.processes(name));
            let members = HashSet::from_iter(members);
            processes.retain(|pid| members.contains(pid) || self.processes.contains(pid));
        }
        processes
    }

    pub fn has_thread(&self, pid: Pid, tid: Tid) -> bool {
        !self.partly_recorded.contains(&pid) || self.single_threads.contains(&tid)
    }

    /// Returns false if the kernel's list has no room.
    pub fn add(&mut self, pid: Pid) -> bool {
        let is_new = self.processes.insert(pid) && !self.partly_recorded.contains(&pid);
        !is_new || self.members.as_mut().is_none_or(|members| members.add_process(pid))
    }

    pub fn remove(&mut self, pid: Pid) {
        self.partly_recorded.remove(&pid);
        if self.processes.remove(&pid)
            && let Some(members) = &mut self.members
        {
            members.remove_process(pid);
        }
    }
}
