//! Which threads and CPUs a target comes to.

use anyhow::{Context, Result, bail, ensure};

use super::options::{Target, Tasks};
use crate::format::{Pid, Tid};
use crate::host::cpus::CpuList;
use crate::host::procfs;

impl Target {
    pub fn sample_cpus(&self, online: &CpuList) -> Result<CpuList> {
        let cpus = self.cpus.as_ref().unwrap_or(online);
        if let Some(missing) = cpus.iter().find(|&cpu| !online.contains(cpu)) {
            bail!("CPU {missing} is offline or absent; pass -C a part of {online}");
        }
        Ok(cpus.clone())
    }
}

impl Tasks {
    /// The threads to open events on, in order. `None` if the events watch whole CPUs.
    pub fn threads(&self, command: Option<Pid>) -> Result<Option<Vec<Tid>>> {
        let mut found = Vec::new();
        match self {
            Self::All => return Ok(None),
            Self::Command => found.extend(command.map(Pid::main_thread)),
            Self::Running { processes, threads } => {
                for &pid in processes {
                    let threads = procfs::threads(pid);
                    ensure!(
                        !threads.is_empty(),
                        "there is no process {}; check the id with ps",
                        pid.0
                    );
                    found.extend(threads);
                }
                for &tid in threads {
                    procfs::status(tid).with_context(|| {
                        format!("there is no thread {}; check the id with ps -L", tid.0)
                    })?;
                    found.push(tid);
                }
            }
            Self::OfUser(user) => {
                let is_wanted = |pid: &Pid| {
                    pid.0 as u32 != std::process::id()
                        && procfs::status(pid.main_thread())
                            .is_some_and(|status| status.effective_user == *user)
                };
                found.extend(
                    procfs::processes().into_iter().filter(is_wanted).flat_map(procfs::threads),
                );
                ensure!(
                    !found.is_empty(),
                    "user {user} has no running process; start one, or use -a --filter 'uid == {user}'"
                );
            }
        }
        found.sort_unstable();
        found.dedup();
        Ok(Some(found))
    }
}

/// The processes that `threads` belong to.
pub fn processes_of(threads: &[Tid]) -> Vec<Pid> {
    let mut processes: Vec<_> =
        threads.iter().filter_map(|&tid| Some(procfs::status(tid)?.process)).collect();
    processes.sort_unstable();
    processes.dedup();
    processes
}
