//! The eBPF objects, which `cargo xtask build-ebpf` builds from recorder-ebpf. They are committed,
//! so that users need no eBPF toolchain.

use recorder_common::kernel::Settings;

use crate::host::kernel_types::{KernelTypes, has_find_vma};

/// The two builds of one source's programs.
pub struct Builds {
    /// For Linux 5.17 and later.
    recent: &'static [u8],
    /// With only the helpers of Linux 5.10.
    pub portable: &'static [u8],
}

pub static PERF_EVENTS: Builds = Builds {
    recent: aya::include_bytes_aligned!("recorder.bpf.o"),
    portable: aya::include_bytes_aligned!("portable.bpf.o"),
};
pub static WAITS: Builds = Builds {
    recent: aya::include_bytes_aligned!("waits.bpf.o"),
    portable: aya::include_bytes_aligned!("portable-waits.bpf.o"),
};
pub static PROBES: Builds = Builds {
    recent: aya::include_bytes_aligned!("probes.bpf.o"),
    portable: aya::include_bytes_aligned!("portable-probes.bpf.o"),
};

impl Builds {
    pub fn best_for(&self, types: &KernelTypes) -> &'static [u8] {
        if types.btf().is_some_and(has_find_vma) { self.recent } else { self.portable }
    }
}

/// Takes kernel frames, leaf first, and strips those of the eBPF program and its hook.
pub type TrimFrames = Box<dyn Fn(&[u64]) -> &[u64] + Send>;

/// An object to load for one event, with what its source adds to the shared maps and globals.
pub struct Object<'a> {
    pub code: &'static [u8],
    pub settings: Settings,
    /// The number of entries of each of the source's own maps.
    pub map_sizes: Vec<(&'static str, u32)>,
    pub globals: Vec<(&'static str, &'a [u8])>,
    /// For the stacks of `--aggregate`, if they are taken inside a hook.
    pub trim_kernel_frames: Option<TrimFrames>,
}

impl Object<'_> {
    pub fn new(code: &'static [u8], settings: Settings) -> Self {
        Self {
            code,
            settings,
            map_sizes: Vec::new(),
            globals: Vec::new(),
            trim_kernel_frames: None,
        }
    }
}
