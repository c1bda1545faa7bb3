//! Makes aya's loader without the kernel's BTF.
//!
//! `EbpfLoader::new` always parses the whole BTF, which takes 40 ms and 20 MB, and skips that only
//! if it cannot open the file. Our objects have no use for it. So the loader is made on a
//! short-lived thread that a seccomp filter keeps from opening files. The filter affects no other
//! thread.

#![expect(unsafe_code, reason = "a system call")]

use aya::EbpfLoader;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

pub fn without_kernel_btf<'a>() -> EbpfLoader<'a> {
    let make = || {
        forbid_this_thread_to_open_files();
        EbpfLoader::new()
    };
    let made = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, make).ok()?.join().ok()
    });
    made.unwrap_or_default()
}

/// Where the kernel has no seccomp this does nothing, and loading is only slower.
fn forbid_this_thread_to_open_files() {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        // The number of the system call.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_openat as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    if rustix::thread::set_no_new_privs(true).is_ok() {
        // SAFETY: the call only reads the program, which has the given length.
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn other_threads_go_on_opening_files() {
        let confined = std::thread::spawn(|| {
            forbid_this_thread_to_open_files();
            File::open("/").is_ok()
        });
        assert_eq!((confined.join().unwrap(), File::open("/").is_ok()), (false, true));
    }
}
