//! The few calls into libc that have no safe wrapper.

#![expect(unsafe_code, reason = "system calls")]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::procfs;
use crate::format::Pid;
use crate::format::side_band::{FileIdentity, Mmap, map_bits};

/// Turns a negative result into the error that `errno` holds.
pub fn check(result: i32) -> Result<i32, Errno> {
    match result {
        ..0 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(result),
    }
}

/// Whether this process was started with `signal` ignored, as `nohup` does.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn restore_default_action(signal: Signal) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_DFL) };
}

/// Returns free heap memory to the kernel. glibc otherwise keeps all that lies below the highest
/// allocation.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions, and touches only what is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Drops the recorder's own code and constants from its resident set. They are most of it, since
/// each page fault maps fifteen neighbouring pages too. What is still needed comes back from the
/// page cache.
pub fn release_own_code() {
    let own = Pid::own();
    let address = release_own_code as *const () as u64;
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let lines = maps.split(|&byte| byte == b'\n');
    let mappings = Vec::from_iter(lines.filter_map(|line| procfs::parse_map(line, own)));
    let is_code = |it: &&Mmap| (it.start..it.start + it.len).contains(&address);
    let Some(code) = mappings.iter().find(is_code) else { return };
    if !matches!(code.identity, FileIdentity::Inode { inode: 1.., .. }) {
        return;
    }
    // The data that the dynamic loader relocates lies after the code. It must stay, even if it is
    // read-only by now.
    let is_as_on_disk = |it: &&Mmap| {
        it.identity == code.identity
            && it.start <= code.start
            && it.protection & map_bits::WRITE == 0
    };
    for mapping in mappings.iter().filter(is_as_on_disk) {
        let start = mapping.start as *mut _;
        let len = mapping.len as usize;
        // SAFETY: the pages are those of a file and are never written, so no byte changes.
        unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) };
    }
}

/// Makes `descriptor` refer to the same file as `target`.
pub fn redirect(descriptor: BorrowedFd, target: BorrowedFd) -> Result<(), Errno> {
    // SAFETY: the descriptor stays open throughout, so its owner still has one to close.
    check(unsafe { libc::dup3(target.as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC) })
        .map(drop)
}

/// Registers a copy of `fd` with the tokio runtime.
pub fn watch_readable(fd: BorrowedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd.try_clone_to_owned()?, Interest::READABLE) }?)
}

pub fn ignore(signal: Signal) {
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(signal.as_raw(), libc::SIG_IGN) };
}

/// Duplicates an inherited descriptor. The copy is close-on-exec, and so is the original from now
/// on, unless it is stdin, stdout or stderr.
pub fn adopt(number: i32) -> io::Result<std::fs::File> {
    // SAFETY: both calls fail cleanly on a number that is not open, and the copy is ours alone.
    unsafe {
        let copy = OwnedFd::from_raw_fd(check(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 64))?);
        if number > libc::STDERR_FILENO {
            libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        }
        Ok(copy.into())
    }
}

/// Takes a read lease on a file. Whoever then opens it for writing waits until the lease is given
/// up, and [`is_lease_wanted`] shows that. Returns whether the kernel granted it.
pub fn take_lease(file: BorrowedFd) -> bool {
    const F_SETSIG: i32 = 10;
    // SAFETY: both commands take a plain number. The kernel's notice of a writer is SIGURG, which is
    // ignored, in place of SIGIO, which would end the recorder.
    unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    }
}

pub fn is_lease_wanted(file: BorrowedFd) -> bool {
    // SAFETY: the command takes no argument.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) != libc::F_RDLCK }
}

pub fn give_up_lease(file: BorrowedFd) {
    // SAFETY: the command takes a plain number.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
}
