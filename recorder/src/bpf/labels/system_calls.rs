//! The table of system calls: each one's name, and which of its arguments it waits on.

use recorder_common::kernel::Architecture;
use recorder_common::labels::object::{SYSTEM_CALLS, SystemCall, argument};
use syscalls::Sysno;

/// For each kind of object and each position among the arguments, the calls that have it there.
const OBJECTS: [(u8, usize, &str); 6] = [
    (
        argument::DESCRIPTOR,
        0,
        "read write pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 fsync fdatasync \
         sync_file_range syncfs fallocate ftruncate flock fcntl ioctl lseek readahead fadvise64 \
         getdents getdents64 fstat fstatfs fchmod fchown sendfile splice tee vmsplice \
         copy_file_range connect accept accept4 sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg \
         shutdown epoll_wait epoll_pwait epoll_pwait2 io_uring_enter mq_timedsend mq_timedreceive",
    ),
    (argument::FUTEX, 0, "futex futex_wait"),
    (
        argument::PATH,
        0,
        "open creat stat lstat statfs access unlink rename mkdir rmdir truncate readlink link chdir",
    ),
    (
        argument::PATH,
        1,
        "openat openat2 newfstatat fstatat statx faccessat faccessat2 unlinkat renameat renameat2 \
         mkdirat readlinkat linkat",
    ),
    (argument::POLLED, 0, "poll ppoll"),
    // The first no longer shows which call it goes on with, and the second has let its file go.
    (argument::UNKNOWN, 0, "restart_syscall close"),
];

fn entry(name: &str) -> SystemCall {
    let found = OBJECTS.iter().find(|(.., names)| names.split(' ').any(|it| it == name));
    let (object, position) = found.map_or((argument::NOTHING, 0), |it| (it.0, it.1));
    // aarch64 saves the first argument apart, since the result replaces it.
    let register = match Architecture::NATIVE {
        Architecture::X86_64 => [14, 13][position],
        Architecture::Aarch64 => [34, 1][position],
    };
    let mut call = SystemCall { object, register, ..SystemCall::default() };
    let len = name.len().min(call.name.len());
    call.name[..len].copy_from_slice(&name.as_bytes()[..len]);
    SystemCall { name_len: len as u16, ..call }
}

pub fn table() -> Vec<SystemCall> {
    let numbered = |number| Sysno::new(number).map_or(SystemCall::default(), |it| entry(it.name()));
    (0..SYSTEM_CALLS).map(numbered).collect()
}
