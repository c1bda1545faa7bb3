//! Resolves a target to its threads and CPUs.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::options::{Target, Tasks};
use crate::format::{Pid, Tid};
use crate::host::cpus::CpuList;
use crate::host::procfs::{self, ProcessTree};

impl Target {
    pub fn sample_cpus(&self, online: &CpuList) -> Result<CpuList> {
        let cpus = self.cpus.as_ref().unwrap_or(online);
        if let Some(missing) = cpus.iter().find(|&cpu| !online.contains(cpu)) {
            bail!("CPU {missing} is offline or absent; pass -C a part of {online}");
        }
        Ok(cpus.clone())
    }

    /// Fails unless there is something to record.
    pub fn check(&self) -> Result<()> {
        match &self.tasks {
            Tasks::Running { processes, threads } => {
                if let Some(pid) = processes.iter().find(|&&pid| procfs::threads(pid).is_empty()) {
                    bail!("there is no process {}; check the id with ps", pid.0);
                }
                if let Some(tid) = threads.iter().find(|&&tid| procfs::status(tid).is_none()) {
                    bail!("there is no thread {}; check the id with ps -L", tid.0);
                }
            }
            Tasks::OfUser(user) => ensure!(
                !self.lister(None).processes().is_empty(),
                "user {user} has no running process; start one, or use -a --filter 'uid == {user}'"
            ),
            Tasks::Command | Tasks::All => {}
        }
        Ok(())
    }

    /// The target without its ended tasks and its offline CPUs. `None` if no task is left.
    pub fn remaining(&self, online: &CpuList) -> Option<Self> {
        let mut rest = self.clone();
        // If all its CPUs are offline, keep the list, so that planning fails with an error that
        // names one.
        let cpus = self.cpus.as_ref().map(|cpus| cpus.intersection(online));
        rest.cpus = cpus.filter(|cpus| !cpus.is_empty()).or(rest.cpus);
        if let Tasks::Running { processes, threads } = &mut rest.tasks {
            processes.retain(|&pid| !procfs::has_ended(pid));
            threads.retain(|&tid| procfs::exists(tid));
            if processes.is_empty() && threads.is_empty() {
                return None;
            }
        }
        Some(rest)
    }

    pub fn lister(&self, command: Option<Pid>) -> TaskLister<'_> {
        TaskLister { target: self, command, tree: ProcessTree::default() }
    }
}

/// Lists a target's tasks from /proc. It can be reused for repeated listings.
pub struct TaskLister<'a> {
    target: &'a Target,
    command: Option<Pid>,
    tree: ProcessTree,
}

impl TaskLister<'_> {
    /// The processes of which every thread is recorded.
    pub fn whole_processes(&mut self) -> Vec<Pid> {
        match &self.target.tasks {
            Tasks::Running { processes, .. } if self.target.with_descendants => {
                [processes.clone(), self.descendants()].concat()
            }
            Tasks::Running { processes, .. } => processes.clone(),
            Tasks::OfUser(user) => {
                let is_wanted = |pid: &Pid| {
                    *pid != Pid::own()
                        && procfs::status(pid.main_thread())
                            .is_some_and(|status| status.effective.user == *user)
                };
                procfs::processes().into_iter().filter(is_wanted).collect()
            }
            Tasks::Command | Tasks::All => Vec::new(),
        }
    }

    pub fn single_threads(&self) -> Vec<Tid> {
        match &self.target.tasks {
            Tasks::Command => Vec::from_iter(self.command.map(Pid::main_thread)),
            Tasks::Running { threads, .. } => threads.clone(),
            Tasks::OfUser(_) | Tasks::All => Vec::new(),
        }
    }

    /// The threads to open events on, sorted by tid.
    pub fn threads(&mut self) -> Vec<Tid> {
        let of_processes = self.whole_processes().into_iter().flat_map(procfs::threads);
        sorted(of_processes.chain(self.single_threads()))
    }

    /// The processes that [`Self::threads`] belong to, sorted by pid.
    pub fn processes(&mut self) -> Vec<Pid> {
        let named = self.whole_processes().into_iter().map(Pid::main_thread);
        sorted(
            named.chain(self.single_threads()).filter_map(|tid| Some(procfs::status(tid)?.process)),
        )
    }

    /// The descendants of the `-p` processes, sorted by pid, without those processes themselves.
    pub fn descendants(&mut self) -> Vec<Pid> {
        match &self.target.tasks {
            Tasks::Running { processes, .. } if !processes.is_empty() => {
                self.tree.descendants(processes, &[])
            }
            _ => Vec::new(),
        }
    }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    BTreeSet::from_iter(items).into_iter().collect()
}
