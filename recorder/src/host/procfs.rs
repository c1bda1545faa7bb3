//! Running processes, as /proc shows them. Any of them may end at any moment.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use crate::format::record::Mode;
use crate::format::side_band::{FileIdentity, Mmap, map_bits};
use crate::format::{Pid, Tid};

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
pub struct Lineage(HashMap<Pid, Pid>);

impl Lineage {
    /// The children of `roots`, theirs and so on, in order. The families of `left_out`
    /// and that of the recorder are not among them.
    pub fn descendants(&mut self, roots: &[Pid], left_out: &[Pid]) -> Vec<Pid> {
        let with_parent = |pid: Pid| {
            let known = self.0.get(&pid).copied();
            Some((pid, known.or_else(|| Some(stat(pid.main_thread())?.parent))?))
        };
        self.0 = processes().into_iter().filter_map(with_parent).collect();
        let passed_over =
            BTreeSet::from_iter(roots.iter().chain(left_out).copied().chain([Pid::own()]));
        let others = self.0.iter().filter(|(pid, _)| !passed_over.contains(pid));
        let by_parent = BTreeSet::from_iter(others.map(|(&pid, &parent)| (parent, pid)));
        let (mut found, mut pending) = (BTreeSet::new(), roots.to_vec());
        while let Some(pid) = pending.pop() {
            let children = by_parent.range((pid, Pid(0))..=(pid, Pid(i32::MAX)));
            pending.extend(children.map(|&(_, child)| child).filter(|&child| found.insert(child)));
        }
        found.into_iter().collect()
    }
}

pub struct Stat {
    /// Whether it is on a CPU, waits for one, or is in a sleep that is not of its own choosing.
    pub is_active: bool,
    pub parent: Pid,
}

pub fn stat(tid: Tid) -> Option<Stat> {
    // The file of a process would add up all its threads.
    let text = fs::read(format!("/proc/{0}/task/{0}/stat", tid.0)).ok()?;
    let mut after_name = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?.split(' ');
    let is_active = matches!(after_name.nth(1)?, "R" | "D");
    Some(Stat { is_active, parent: Pid(after_name.next()?.parse().ok()?) })
}

/// Where a process's main stack starts. 0 if that may not be known.
pub fn stack_start(pid: Pid) -> Option<u64> {
    let of = |tid: Tid| {
        let text = fs::read(format!("/proc/{0}/task/{0}/stat", tid.0)).ok()?;
        let after_name = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?;
        after_name.split(' ').nth(26)?.parse().ok()
    };
    // A main thread that has exited has no stack.
    match of(pid.main_thread())? {
        0 => Some(threads(pid).last().and_then(|&tid| of(tid)).unwrap_or(0)),
        start => Some(start),
    }
}

/// How long a thread has been on a CPU. `Some(None)` if it has yet to get one, and `None` if it is
/// gone or the kernel does not say.
pub fn cpu_time(tid: Tid) -> Option<Option<Duration>> {
    let text = fs::read_to_string(format!("/proc/{}/schedstat", tid.0)).ok()?;
    let mut figures = text.split_whitespace().flat_map(str::parse::<u64>);
    let (time, turns) = (figures.next()?, figures.nth(1)?);
    Some((turns > 0).then_some(Duration::from_nanos(time)))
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

/// Asks the kernel itself, since /proc can be mounted to hide other users' tasks.
pub fn exists(tid: Tid) -> bool {
    let id = rustix::process::Pid::from_raw(tid.0.max(0));
    id.is_none_or(|id| rustix::process::test_kill_process(id) != Err(rustix::io::Errno::SRCH))
}

/// Of the whole machine.
pub fn thread_count() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    load.split_once('/')?.1.split(' ').next()?.parse().ok()
}

pub fn threads(pid: Pid) -> Vec<Tid> {
    numbered_entries(&format!("/proc/{}/task", pid.0)).into_iter().map(Tid).collect()
}

pub fn thread_name(tid: Tid) -> Option<Vec<u8>> {
    let mut name = fs::read(format!("/proc/{}/comm", tid.0)).ok()?;
    name.pop();
    // Kernel threads show more here than their real name, which a worker's current job is not in.
    let job =
        name.iter().position(|byte| b"-+".contains(byte)).filter(|_| name.starts_with(b"kworker/"));
    name.truncate(job.unwrap_or(name.len()));
    name.truncate(15);
    Some(name)
}

pub struct Status {
    pub process: Pid,
    pub parent: Pid,
    /// The process's id in its own pid namespace.
    pub innermost_pid: Pid,
    pub real_user: u32,
    pub effective_user: u32,
    /// A bit for each signal that has a handler, from signal 1 on.
    pub caught_signals: u64,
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
        effective_user: field("Uid:", 1)?,
        caught_signals: u64::from_str_radix(columns("SigCgt:")?.next()?, 16).ok()?,
    })
}

/// The text of a process's maps. A main thread that has ended shows none, but the others do.
/// `None` if they may not be read, or the process is gone.
pub fn maps(threads: &[Tid]) -> Option<Vec<u8>> {
    let mut found = None;
    for tid in threads {
        match fs::read(format!("/proc/{}/maps", tid.0)) {
            Ok(text) if text.is_empty() => found = Some(text),
            Ok(text) => return Some(text),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return None,
            Err(_) => {}
        }
    }
    found
}

/// The address at which a 64-bit process's main program was entered.
pub fn entry_point(pid: Pid) -> Option<u64> {
    let vector = fs::read(format!("/proc/{}/auxv", pid.0)).ok()?;
    let pairs = vector.as_chunks().0.as_chunks::<2>().0.iter().map(|it| it.map(u64::from_ne_bytes));
    pairs.into_iter().find_map(|[key, value]| (key == libc::AT_ENTRY).then_some(value))
}

/// `start-end perms offset major:minor inode   path`
pub fn parse_map(line: &[u8], pid: Pid) -> Option<Mmap<'_>> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(columns.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), permissions, offset) = (next()?.split_once('-')?, next()?, next()?);
    let ((major, minor), inode) = (next()?.split_once(':')?, next()?.parse().ok()?);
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
