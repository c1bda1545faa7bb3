//! Which processes get probes.

use foldhash::HashSet;

use crate::format::Pid;
use crate::host::cgroups::Hierarchy;
use crate::host::procfs;
use crate::plan::options::{Target, Tasks};

pub enum Scope {
    /// A binary is probed once, for all.
    Machine,
    Cgroup(String),
    Family {
        members: HashSet<Pid>,
        takes_children: bool,
    },
}

impl Scope {
    pub fn of(target: &Target, command: Option<Pid>) -> Self {
        match (&target.tasks, target.cgroups.first().filter(|name| !name.is_empty())) {
            (Tasks::All, Some(name)) => Self::Cgroup(name.clone()),
            (Tasks::All, None) => Self::Machine,
            _ => Self::Family {
                members: target.lister(command).processes().into_iter().collect(),
                takes_children: target.inherit,
            },
        }
    }

    /// Those of `candidates` that it has, or without them all.
    pub fn processes(&self, candidates: Option<Vec<Pid>>) -> Vec<Pid> {
        let among = |members: &HashSet<Pid>, candidates: Option<Vec<Pid>>| match candidates {
            Some(candidates) => {
                candidates.into_iter().filter(|pid| members.contains(pid)).collect()
            }
            None => members.iter().copied().collect(),
        };
        match self {
            _ if candidates.as_ref().is_some_and(Vec::is_empty) => Vec::new(),
            Self::Machine => candidates.unwrap_or_else(procfs::processes),
            Self::Family { members, .. } => among(members, candidates),
            Self::Cgroup(name) => {
                let members = Hierarchy::find().into_iter().flat_map(|found| found.processes(name));
                among(&members.collect(), candidates)
            }
        }
    }

    pub fn note_fork(&mut self, parent: Pid, child: Pid) {
        match self {
            Self::Family { members, takes_children: true } if members.contains(&parent) => {
                members.insert(child);
            }
            _ => self.forget(child),
        }
    }

    pub fn forget(&mut self, pid: Pid) {
        if let Self::Family { members, .. } = self {
            members.remove(&pid);
        }
    }
}
