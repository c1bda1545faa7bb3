//! Loads and controls the programs that run on probes. `source::probes` attaches them.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use aya::programs::{TracePoint, UProbe};
use recorder_common::calls::ProbeControl;
use recorder_common::waits::WHOLE_PROCESS;

use super::{map_array, program, take_map};
use crate::format::{Pid, Tid};
use crate::perf::shared::SharedMemory;
use crate::symbols::sites::Role;

/// The most processes and threads that a [`TaskAllowlist`] holds.
pub const MAX_MEMBERS: u32 = 1 << 14;

/// Loads the uprobe program for sites with this role.
pub fn load_for_sites(ebpf: &mut Ebpf, role: Role) -> Result<OwnedFd> {
    let name = match role {
        Role::Return => "leave_by_return",
        Role::Jump => "leave_by_jump",
        Role::Catch => "catch",
        Role::End => "end_at_marker",
        Role::Start => "start_at_marker",
        Role::Entry => "enter",
        Role::EntryOrLoop => "enter_or_loop",
        Role::Sample => "sample_hit",
    };
    let program: &mut UProbe = program(ebpf, name)?.try_into()?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

pub fn load_for_tracepoint(ebpf: &mut Ebpf, role: Role) -> Result<OwnedFd> {
    let name = if role == Role::Start { "start_at_tracepoint" } else { "end_at_tracepoint" };
    let program: &mut TracePoint = program(ebpf, name)?.try_into()?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

/// Turns one object's probe programs on and off, and counts their hits. They are off at first.
pub struct ProbeSwitch(SharedMemory);

impl ProbeSwitch {
    pub fn new(ebpf: &Ebpf) -> Result<Self> {
        map_array(ebpf, "PROBE_CONTROL", size_of::<ProbeControl>()).map(Self)
    }

    pub fn set(&self, is_on: bool) {
        self.0.word(offset_of!(ProbeControl, is_on)).store(is_on.into(), Ordering::SeqCst);
    }

    pub fn hits(&self) -> u64 {
        self.0.word(offset_of!(ProbeControl, hits)).load(Ordering::Relaxed)
    }

    /// Makes the programs ignore all tasks except those that are added to the returned list.
    pub fn confine(&self, ebpf: &mut Ebpf) -> Result<TaskAllowlist> {
        self.0.word(offset_of!(ProbeControl, checks_members)).store(1, Ordering::SeqCst);
        Ok(TaskAllowlist(take_map(ebpf, "MEMBERS")?.try_into()?))
    }
}

pub struct TaskAllowlist(HashMap<MapData, u64, u8>);

impl TaskAllowlist {
    /// Returns whether there was room.
    pub fn add_process(&mut self, pid: Pid) -> bool {
        self.0.insert(WHOLE_PROCESS | pid.0 as u64, 0, 0).is_ok()
    }

    pub fn add_thread(&mut self, tid: Tid) -> Result<()> {
        self.0.insert(tid.0 as u64, 0, 0).context("-t names too many threads for a probe; use -p")
    }

    pub fn remove_process(&mut self, pid: Pid) {
        let _ = self.0.remove(&(WHOLE_PROCESS | pid.0 as u64));
    }
}
