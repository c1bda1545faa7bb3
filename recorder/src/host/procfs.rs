//! Running processes, as /proc shows them. Any of them may end at any moment.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::time::{ClockId, clock_gettime};

use super::clock::Clock;
use super::users::Credentials;
use crate::format::record::Mode;
use crate::format::side_band::{FileIdentity, Mmap, map_bits};
use crate::format::{Pid, Tid};

/// The most that is read of a process's maps: room for 65,530 mappings, the kernel's default limit,
/// each with a path of 120 bytes.
const MAX_MAPS_BYTES: u64 = 12 << 20;

fn numbered_entries(dir: &str) -> Vec<i32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut numbers: Vec<_> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

pub fn processes() -> Vec<Pid> {
    numbered_entries("/proc").into_iter().map(Pid).collect()
}

/// The parent that each process had when it was first seen.
#[derive(Default)]
pub struct ProcessTree(HashMap<Pid, Pid>);

impl ProcessTree {
    /// The descendants of `roots`, sorted by pid. The processes in `left_out`, the recorder, and
    /// their descendants are excluded.
    pub fn descendants(&mut self, roots: &[Pid], left_out: &[Pid]) -> Vec<Pid> {
        let with_parent = |pid: Pid| {
            let known = self.0.get(&pid).copied();
            Some((pid, known.or_else(|| Some(stat(pid.main_thread())?.parent))?))
        };
        self.0 = processes().into_iter().filter_map(with_parent).collect();
        let excluded =
            BTreeSet::from_iter(roots.iter().chain(left_out).copied().chain([Pid::own()]));
        let others = self.0.iter().filter(|(pid, _)| !excluded.contains(pid));
        let by_parent = BTreeSet::from_iter(others.map(|(&pid, &parent)| (parent, pid)));
        let mut found = BTreeSet::new();
        let mut pending = roots.to_vec();
        while let Some(pid) = pending.pop() {
            let children = by_parent.range((pid, Pid(0))..=(pid, Pid(i32::MAX)));
            pending.extend(children.map(|&(_, child)| child).filter(|&child| found.insert(child)));
        }
        found.into_iter().collect()
    }
}

pub struct Stat {
    /// Whether the thread is running, runnable, or in an uninterruptible sleep.
    pub is_active: bool,
    /// Whether it was stopped by a signal or by a debugger.
    pub is_stopped: bool,
    pub parent: Pid,
    /// In clock ticks since the boot.
    start_ticks: u64,
    /// 0 if we are not allowed to see it.
    pub stack_start: u64,
    pub code_start: u64,
}

impl Stat {
    /// When the thread was forked, by the wall clock. The result is up to a clock tick early.
    pub fn started_ns(&self) -> u64 {
        let start = self.start_ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second());
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let age = (uptime.as_nanos() as u64).saturating_sub(start);
        Clock::REALTIME.now_ns().saturating_sub(age)
    }
}

pub fn stat(tid: Tid) -> Option<Stat> {
    // /proc/PID/stat would add up the figures of all the process's threads.
    let text = fs::read(format!("/proc/{0}/task/{0}/stat", tid.0)).ok()?;
    let after_name = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?;
    // Fields are numbered as in proc(5), where the name is the second.
    let field = |number: usize| after_name.split(' ').nth(number - 2);
    Some(Stat {
        is_active: matches!(field(3)?, "R" | "D"),
        is_stopped: matches!(field(3)?, "T" | "t"),
        parent: Pid(field(4)?.parse().ok()?),
        start_ticks: field(22)?.parse().ok()?,
        code_start: field(26)?.parse().ok()?,
        stack_start: field(28)?.parse().ok()?,
    })
}

/// Where a process's main stack starts. 0 if we are not allowed to see it.
pub fn stack_start(pid: Pid) -> Option<u64> {
    let of = |tid: Tid| Some(stat(tid)?.stack_start);
    // A main thread that has exited has no stack.
    match of(pid.main_thread())? {
        0 => Some(threads(pid).last().and_then(|&tid| of(tid)).unwrap_or(0)),
        start => Some(start),
    }
}

/// How many pages of code a thread's process has mapped: the kernel's `exec_vm`.
pub fn code_pages(tid: Tid) -> Option<u64> {
    let text = fs::read(format!("/proc/{}/status", tid.0)).ok()?;
    let text = String::from_utf8_lossy(&text);
    let kib = |name| {
        text.lines()
            .find_map(|it| it.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    Some((kib("VmExe:")? + kib("VmLib:")?) * 1024 / rustix::param::page_size() as u64)
}

/// Whether the kernel lets the recorder read a thread's memory.
pub fn may_read_memory(tid: Tid) -> bool {
    fs::File::open(format!("/proc/{}/mem", tid.0)).is_ok()
}

/// How long a thread has been on a CPU. `Some(None)` if it has yet to get one, and `None` if it is
/// gone or the kernel does not say.
pub fn cpu_time(tid: Tid) -> Option<Option<Duration>> {
    let (time, timeslices) = scheduling(tid)?;
    Some((timeslices > 0).then_some(time))
}

/// How often a thread has got a CPU. `None` if it is gone or the kernel does not say.
pub fn timeslices(tid: Tid) -> Option<u64> {
    Some(scheduling(tid)?.1)
}

fn scheduling(tid: Tid) -> Option<(Duration, u64)> {
    let text = fs::read_to_string(format!("/proc/{}/schedstat", tid.0)).ok()?;
    let mut figures = text.split_whitespace().flat_map(str::parse::<u64>);
    Some((Duration::from_nanos(figures.next()?), figures.nth(1)?))
}

/// Whether all of a process's threads have ended, though it may not have been waited for.
pub fn has_ended(pid: Pid) -> bool {
    let id = rustix::process::Pid::from_raw(pid.0.max(0));
    match id.map(|id| pidfd_open(id, PidfdFlags::empty())) {
        Some(Ok(exit)) => {
            poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        }
        _ => !exists(pid.main_thread()),
    }
}

/// Whether a thread exists. This asks the kernel with a null signal, since /proc can be mounted to
/// hide other users' tasks.
pub fn exists(tid: Tid) -> bool {
    let id = rustix::process::Pid::from_raw(tid.0.max(0));
    id.is_none_or(|id| rustix::process::test_kill_process(id) != Err(rustix::io::Errno::SRCH))
}

/// The number of threads on the whole machine.
pub fn thread_count() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split_once('/')?.1.split(' ').next()?.parse().ok()
}

pub fn threads(pid: Pid) -> Vec<Tid> {
    numbered_entries(&format!("/proc/{}/task", pid.0)).into_iter().map(Tid).collect()
}

/// The processes that one thread has forked. Empty on a kernel without CONFIG_PROC_CHILDREN.
pub fn children(tid: Tid) -> Vec<Pid> {
    let text = fs::read_to_string(format!("/proc/{0}/task/{0}/children", tid.0));
    text.unwrap_or_default().split_whitespace().flat_map(str::parse).map(Pid).collect()
}

pub fn thread_name(tid: Tid) -> Option<Vec<u8>> {
    let mut name = fs::read(format!("/proc/{}/comm", tid.0)).ok()?;
    name.pop();
    name.truncate(real_name(&name).len());
    Some(name)
}

/// /proc shows more than a kernel thread's real name: the name is not cut to 15 bytes, and a worker
/// has its current job appended. A rescuer, `kworker/R-QUEUE`, has a dash in its real name.
fn real_name(shown: &[u8]) -> &[u8] {
    let is_worker = shown.starts_with(b"kworker/") && !shown.starts_with(b"kworker/R-");
    let job = shown.iter().position(|byte| is_worker && b"-+".contains(byte));
    &shown[..job.unwrap_or(shown.len()).min(15)]
}

/// The first 64 KiB of a process's arguments. `None` during an exec, and once the process has
/// ended.
pub fn arguments(pid: Pid) -> Option<Vec<String>> {
    let file = fs::File::open(format!("/proc/{}/cmdline", pid.0)).ok()?;
    let mut text = Vec::new();
    file.take(64 << 10).read_to_end(&mut text).ok().filter(|&len| len > 0)?;
    Some(String::from_utf8_lossy(&text).split_terminator('\0').map(String::from).collect())
}

pub struct Status {
    pub process: Pid,
    pub parent: Pid,
    /// The process's id in its own pid namespace.
    pub innermost_pid: Pid,
    pub real_user: u32,
    pub real_group: u32,
    pub effective: Credentials,
}

pub fn status(tid: Tid) -> Option<Status> {
    let text = fs::read(format!("/proc/{}/status", tid.0)).ok()?;
    let text = String::from_utf8_lossy(&text);
    let columns =
        |name| Some(text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace());
    let field = |name, column| columns(name)?.nth(column)?.parse::<u32>().ok();
    let process = Pid(field("Tgid:", 0)? as i32);
    let innermost = columns("NStgid:").and_then(|ids| ids.last()?.parse().ok());
    Some(Status {
        process,
        parent: Pid(field("PPid:", 0)? as i32),
        innermost_pid: innermost.map_or(process, Pid),
        real_user: field("Uid:", 0)?,
        real_group: field("Gid:", 0)?,
        effective: Credentials {
            user: field("Uid:", 1)?,
            group: field("Gid:", 1)?,
            supplementary_groups: columns("Groups:")?.flat_map(str::parse).collect(),
        },
    })
}

/// A path to the file that one of the recorder's own descriptors refers to.
pub fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

/// Whether one of a process's descriptors is the socket with this inode.
pub fn has_socket(pid: Pid, inode: u64) -> bool {
    let wanted = format!("socket:[{inode}]");
    let mut links = fs::read_dir(format!("/proc/{}/fd", pid.0)).into_iter().flatten().flatten();
    links.any(|link| link.path().read_link().is_ok_and(|target| target.as_os_str() == &*wanted))
}

pub fn environment(pid: Pid) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{}/environ", pid.0)).ok()
}

/// 0 once the process's main thread has ended.
pub fn resident_bytes(pid: Pid) -> Option<u64> {
    let sizes = fs::read_to_string(format!("/proc/{}/statm", pid.0)).ok()?;
    Some(sizes.split(' ').nth(1)?.parse::<u64>().ok()? * rustix::param::page_size() as u64)
}

/// The recorder's own resident memory, and the part of it that no file backs.
pub fn own_resident_bytes() -> Option<(usize, usize)> {
    let sizes = fs::read_to_string("/proc/self/statm").ok()?;
    let mut pages = sizes.split(' ').skip(1).flat_map(str::parse::<usize>);
    let (resident, of_files) = (pages.next()?, pages.next()?);
    let page = rustix::param::page_size();
    Some((resident * page, resident.saturating_sub(of_files) * page))
}

/// The text of a process's maps, from the first of its `threads` that shows any: a main thread that
/// has ended shows none. `None` if they may not be read, or the process is gone.
pub fn maps(threads: &[Tid]) -> Option<Vec<u8>> {
    let mut found = None;
    for tid in threads {
        match read_maps(*tid) {
            Ok(text) if text.is_empty() => found = Some(text),
            Ok(text) => return Some(text),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return None,
            Err(_) => {}
        }
    }
    found
}

/// Lines past [`MAX_MAPS_BYTES`] are left out, so the code in those mappings stays unknown.
fn read_maps(tid: Tid) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    fs::File::open(format!("/proc/{}/maps", tid.0))?.take(MAX_MAPS_BYTES).read_to_end(&mut text)?;
    text.truncate(memchr::memrchr(b'\n', &text).map_or(0, |last| last + 1));
    Ok(text)
}

/// The address at which a 64-bit process's main program was entered.
pub fn entry_point(pid: Pid) -> Option<u64> {
    let vector = fs::read(format!("/proc/{}/auxv", pid.0)).ok()?;
    let pairs = vector.as_chunks().0.as_chunks::<2>().0.iter().map(|it| it.map(u64::from_ne_bytes));
    pairs.into_iter().find_map(|[key, value]| (key == libc::AT_ENTRY).then_some(value))
}

/// Parses a line of /proc/PID/maps: `start-end perms offset major:minor inode   path`.
pub fn parse_map(line: &[u8], pid: Pid) -> Option<Mmap<'_>> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(columns.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = next()?.split_once('-')?;
    let permissions = next()?;
    let offset = next()?;
    let (major, minor) = next()?.split_once(':')?;
    let inode = next()?.parse().ok()?;
    let path = columns.next().unwrap_or_default().trim_ascii_start();
    let bit = |letter, bit| if permissions.contains(letter) { bit } else { 0 };
    Some(Mmap {
        mode: Mode::User,
        pid,
        tid: pid.main_thread(),
        start: hex(start)?,
        len: hex(end)?.checked_sub(hex(start)?)?,
        file_offset: hex(offset)?,
        identity: FileIdentity::Inode {
            major: hex(major)? as u32,
            minor: hex(minor)? as u32,
            inode,
            generation: 0,
        },
        protection: bit('r', map_bits::READ)
            | bit('w', map_bits::WRITE)
            | bit('x', map_bits::EXECUTE),
        flags: bit('s', map_bits::SHARED) | bit('p', map_bits::PRIVATE),
        path: if path.is_empty() { b"//anon" } else { path },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_worker_has_the_name_that_its_samples_have() {
        assert_eq!(real_name(b"kworker/u8:7-flush-254:0"), b"kworker/u8:7");
        assert_eq!(real_name(b"kworker/1:1+events"), b"kworker/1:1");
        assert_eq!(real_name(b"kworker/R-mm_percpu_wq"), b"kworker/R-mm_pe");
        assert_eq!(real_name(b"redis-server"), b"redis-server");
    }

    #[test]
    fn paths_keep_their_spaces_and_anonymous_maps_get_a_name() {
        let map = parse_map(b"7f00-7f80 r-xp 00002000 fe:01 77      /opt/my app (deleted)", Pid(5))
            .unwrap();
        assert_eq!(
            (map.start, map.len, map.file_offset, map.protection),
            (0x7f00, 0x80, 0x2000, 5)
        );
        assert_eq!(map.path, b"/opt/my app (deleted)");
        assert_eq!(parse_map(b"1000-2000 rwxp 00000000 00:00 0 ", Pid(5)).unwrap().path, b"//anon");
    }
}
