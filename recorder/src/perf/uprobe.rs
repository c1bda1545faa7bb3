//! Attaches eBPF programs to uprobes and tracepoints. Each uprobe is an event of the kernel's
//! `uprobe` PMU, held by a descriptor, so it ends with the recorder and leaves nothing in tracefs.
//!
//! Such an event must never be inherited: the kernel would look for its path in the memory of the
//! task that forks, and fail the fork.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::event::{EventFd, Subject};
use crate::format::Tid;
use crate::format::attr::{Attr, pmu};
use crate::host::cpus::CpuList;
use crate::symbols::sites::Site;

#[derive(Clone, Copy)]
pub struct Uprobes {
    /// The type number of the `uprobe` PMU.
    kind: u32,
    /// An event for all tasks must name a CPU, though its program runs on every CPU.
    any_cpu: u32,
}

fn any_cpu() -> Result<u32> {
    Ok(CpuList::online()?.iter().next().unwrap_or(0))
}

impl Uprobes {
    pub fn find() -> Result<Self> {
        let text = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type");
        let kind = text.ok().and_then(|text| text.trim().parse().ok());
        let kind =
            kind.context("this kernel has no uprobes; use one built with CONFIG_UPROBE_EVENTS")?;
        Ok(Self { kind, any_cpu: any_cpu()? })
    }

    /// Opens a uprobe on a site of `file`. Without a `holder`, its program will run in all threads of
    /// the machine. With one, it runs in the threads of that thread's process for as long as the
    /// holder lives, and no other process is patched.
    pub fn open(self, file: &File, site: Site, holder: Option<Tid>) -> Result<EventFd, Errno> {
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .map_err(|_| Errno::INVAL)?;
        let semaphore = u32::try_from(site.semaphore).map_err(|_| Errno::INVAL)?;
        let attr = Attr {
            config1: path.as_ptr() as u64,
            config2: site.offset,
            ..Attr::new(self.kind, u64::from(semaphore) << 32)
        };
        match holder {
            Some(tid) => EventFd::open(&attr, Subject::Thread(tid), None, None),
            None => EventFd::open(&attr, Subject::Everyone, self.any_cpu, None),
        }
    }
}

/// Has `program` run at a tracepoint, for all tasks.
pub fn attach_to_tracepoint(id: u64, program: BorrowedFd) -> Result<EventFd> {
    let event =
        EventFd::open(&Attr::new(pmu::TRACEPOINT, id), Subject::Everyone, any_cpu()?, None)?;
    event.attach(program)?;
    Ok(event)
}
