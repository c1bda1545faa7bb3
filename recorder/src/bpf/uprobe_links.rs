//! Attaches programs through `uprobe_multi` links, which Linux has from 6.6.
//!
//! Removing a uprobe takes several RCU grace periods. For a uprobe that is a perf event, the kernel
//! spends them under a global lock, so hundreds of probes take many seconds. A link holds any number
//! of probes, and links can be closed in parallel.
//!
//! aya cannot load a program for such a link. So the object is relocated a second time here, against
//! the maps that aya has made.

#![expect(unsafe_code, reason = "a system call")]

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya_obj::Object;
use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_prog_type};
use foldhash::HashMap;
use recorder_common::probes::{Cookie, Trap};
use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

use super::probes::map_fd;
use crate::format::Pid;
use crate::symbols::sites::{Role, Site};

const ATTACH_TYPE: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;

/// The start of `bpf_attr` for `BPF_PROG_LOAD`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct ProgramAttr {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_and_flags: [u32; 6],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
    btf: RawFd,
    function_bytes: u32,
    functions: u64,
    function_count: u64,
}

/// `bpf_attr` for `BPF_LINK_CREATE`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct LinkAttr {
    program: RawFd,
    target: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    semaphores: u64,
    cookies: u64,
    count: u32,
    probe_flags: u32,
    pid: i32,
    padding: u32,
}

/// Runs a command that returns a descriptor, and only reads the memory that `attr` points to.
fn bpf(command: bpf_cmd, attr: &[u8]) -> Result<OwnedFd, Errno> {
    // SAFETY: the kernel checks every address, and writes to none, since no log is asked for.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, attr.as_ptr(), attr.len()) } {
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}

fn load_program(attr: ProgramAttr) -> Result<OwnedFd, Errno> {
    let program_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    let attr = ProgramAttr { program_type, attach_type: ATTACH_TYPE, ..attr };
    bpf(bpf_cmd::BPF_PROG_LOAD, attr.as_bytes())
}

fn link(program: BorrowedFd, path: &CStr, sites: &[Site], pid: i32) -> Result<OwnedFd, Errno> {
    let offsets = Vec::from_iter(sites.iter().map(|site| site.offset));
    let semaphores = Vec::from_iter(sites.iter().map(|site| site.semaphore));
    let cookies = Vec::from_iter(sites.iter().map(|site| site.cookie.0));
    let attr = LinkAttr {
        program: program.as_raw_fd(),
        attach_type: ATTACH_TYPE,
        path: path.as_ptr() as u64,
        offsets: offsets.as_ptr() as u64,
        semaphores: semaphores.as_ptr() as u64,
        cookies: cookies.as_ptr() as u64,
        count: sites.len() as u32,
        pid,
        ..LinkAttr::default()
    };
    bpf(bpf_cmd::BPF_LINK_CREATE, attr.as_bytes())
}

/// Has `program` run at `sites` of `file`, in all threads of one process or of all.
pub fn attach(
    program: BorrowedFd,
    file: &File,
    sites: &[Site],
    process: Option<Pid>,
) -> Result<OwnedFd, Errno> {
    let path =
        CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).map_err(|_| Errno::INVAL)?;
    link(program, &path, sites, process.map_or(0, |pid| pid.0))
}

/// Has `program` run at the uprobe that is the perf event `event`, with a cookie. The link keeps the
/// event open.
pub fn attach_to_event(
    program: BorrowedFd,
    event: BorrowedFd,
    cookie: Cookie,
) -> Result<OwnedFd, Errno> {
    let ids = [program.as_raw_fd(), event.as_raw_fd(), bpf_attach_type::BPF_PERF_EVENT as i32, 0];
    bpf(bpf_cmd::BPF_LINK_CREATE, &[ids.as_bytes(), cookie.0.as_bytes()].concat())
}

/// Whether the kernel has links that fire in every thread of a process. At first they fired only in
/// its main thread. The fix also made the kernel refuse a negative pid before it looks at the path.
pub static ARE_SUPPORTED: LazyLock<bool> = LazyLock::new(|| {
    static RETURN_ZERO: [u64; 2] = [0xb7, 0x95];
    let attr = ProgramAttr {
        instruction_count: RETURN_ZERO.len() as u32,
        instructions: RETURN_ZERO.as_ptr() as u64,
        license: c"".as_ptr() as u64,
        ..ProgramAttr::default()
    };
    load_program(attr).is_ok_and(|program| {
        let site = Site::at(0, Role::Sample, Trap::None);
        let errors = [0, -1].map(|pid| link(program.as_fd(), c"/", &[site], pid).err());
        errors == [Some(Errno::BADF), Some(Errno::INVAL)]
    })
});

/// The descriptor of each of an object's maps. They must stay open until its programs are loaded.
#[derive(Clone)]
pub struct MapNumbers(HashMap<String, RawFd>);

impl MapNumbers {
    /// No map may have been taken out of the object yet.
    pub fn of(ebpf: &Ebpf) -> Self {
        let number = |name: &str| Some((name.into(), map_fd(ebpf, name).ok()?.as_raw_fd()));
        Self(ebpf.maps().filter_map(|(name, _)| number(name)).collect())
    }
}

/// An object's programs for links. Each is loaded when it is first needed.
pub struct LinkPrograms {
    object: Object,
    btf: OwnedFd,
    loaded: HashMap<String, OwnedFd>,
}

impl LinkPrograms {
    pub fn new(code: &[u8], numbers: &MapNumbers) -> Result<Self> {
        let mut object = Object::parse(code)?;
        let features = aya::features().btf().context("the kernel takes no BTF")?;
        let types = object.fixup_and_sanitize_btf(features)?.context("the object has no BTF")?;
        let types = types.to_bytes();
        let attr = [types.as_ptr() as u64, 0, types.len() as u64];
        let btf = bpf(bpf_cmd::BPF_BTF_LOAD, attr.as_bytes())?;
        let maps = std::mem::take(&mut object.maps);
        let maps =
            maps.iter().filter_map(|(name, map)| Some((&**name, *numbers.0.get(name)?, map)));
        let sections = HashSet::from_iter(object.functions.keys().map(|&(section, _)| section));
        object.relocate_maps(maps, &sections)?;
        object.relocate_calls(&sections)?;
        Ok(Self { object, btf, loaded: HashMap::default() })
    }

    pub fn loaded(&self) -> impl Iterator<Item = (&str, BorrowedFd<'_>)> {
        self.loaded.iter().map(|(name, program)| (&**name, program.as_fd()))
    }

    pub fn get(&mut self, name: &str) -> Result<BorrowedFd<'_>> {
        if !self.loaded.contains_key(name) {
            let program = self.object.programs.get(name).context("the object lacks a program")?;
            let code = &self.object.functions[&program.function_key()];
            let functions = code.func_info.func_info_bytes();
            let mut attr = ProgramAttr {
                instruction_count: code.instructions.len() as u32,
                instructions: code.instructions.as_ptr() as u64,
                license: program.license.as_ptr() as u64,
                btf: self.btf.as_raw_fd(),
                function_bytes: code.func_info_rec_size as u32,
                functions: functions.as_ptr() as u64,
                function_count: code.func_info.len() as u64,
                ..ProgramAttr::default()
            };
            attr.name[..15].iter_mut().zip(name.bytes()).for_each(|(room, byte)| *room = byte);
            let program = load_program(attr).with_context(|| format!("cannot load `{name}`"))?;
            self.loaded.insert(name.into(), program);
        }
        Ok(self.loaded[name].as_fd())
    }
}
