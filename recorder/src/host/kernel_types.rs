//! What eBPF programs depend on in this kernel: its BTF, the features that the BTF reveals, and the
//! recorder's pid namespace.

use std::cell::OnceCell;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};

use super::btf::{self, Btf};

const INITIAL_PID_NAMESPACE_INODE: u64 = 0xefff_fffc;

type Parsed<'a> = Option<Btf<'a>>;

self_cell::self_cell!(
    struct LoadedBtf {
        owner: Box<dyn AsRef<[u8]>>,
        #[covariant]
        dependent: Parsed,
    }
);

/// The kernel's BTF, read when it is first asked for.
#[derive(Default)]
pub struct KernelTypes(OnceCell<Option<LoadedBtf>>);

impl KernelTypes {
    pub fn btf(&self) -> Option<&Btf<'_>> {
        let read = || {
            Some(LoadedBtf::new(btf::of_this_kernel().ok()?, |bytes| {
                Btf::parse((**bytes).as_ref())
            }))
        };
        self.0.get_or_init(read).as_ref()?.borrow_dependent().as_ref()
    }
}

/// Whether the kernel fills in a sample before it runs the eBPF program. `perf_prepare_header` was
/// split off as a function when the kernel began to do so.
pub fn prepares_samples(btf: &Btf) -> bool {
    btf.function_id("perf_prepare_header").is_some()
}

/// Whether a program can ask for the running task's registers and mappings, as from Linux 5.17 on.
pub fn has_find_vma(btf: &Btf) -> bool {
    btf.function_id("bpf_find_vma").is_some()
}

/// Whether a probe can have a cookie, which its program can read, as from Linux 5.15 on.
pub fn has_cookies(btf: &Btf) -> bool {
    btf.size("bpf_perf_link").is_some()
}

/// The device and inode of our pid namespace, with the device in the kernel's own encoding. `None`
/// in the initial namespace.
pub fn pid_namespace() -> Option<[u64; 2]> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")
        .ok()
        .filter(|found| found.ino() != INITIAL_PID_NAMESPACE_INODE)?;
    Some([(major(namespace.dev()) << 20 | minor(namespace.dev())).into(), namespace.ino()])
}
