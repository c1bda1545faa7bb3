//! Detects what the host supports, and skips the tests that need more.

use std::io::{self, Write};
use std::{env, fs, thread};

use rustix::thread::{CapabilitySet, CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// Reports that a test is skipped for lack of something that can be set up. In CI, panics instead.
pub fn skip(reason: &str) {
    assert!(env::var("CI").as_deref() != Ok("true"), "CI cannot skip a test that {reason}");
    not_applicable(reason);
}

/// Reports that a test is skipped because it needs another kernel or other hardware.
pub fn not_applicable(reason: &str) {
    let test = thread::current();
    // Written directly, because the harness hides what passing tests print.
    let _ = writeln!(io::stderr(), "SKIPPED {}: {reason}", test.name().unwrap_or_default());
}

/// Returns a random number generator with a fixed seed, which `RECORDER_SEED` overrides.
pub fn seeded() -> fastrand::Rng {
    let seed = env::var("RECORDER_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("RECORDER_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let release = kernel_setting("osrelease");
    let mut parts = release.split(['.', '-']).map(|part| part.parse().ok());
    (parts.next().flatten(), parts.next().flatten()) >= (Some(major), Some(minor))
}

pub fn paranoid_level() -> i32 {
    kernel_setting("perf_event_paranoid").parse().unwrap()
}

/// Whether `perf_event_paranoid` is at the upstream default of 2, which lets ordinary users record,
/// or may be set to 2 because this is a disposable VM.
pub fn can_have_default_paranoia() -> bool {
    paranoid_level() == 2 || is_emulated()
}

/// A changed kernel setting. The old value is restored when this is dropped.
pub struct SysctlGuard {
    path: &'static str,
    before: String,
}

impl SysctlGuard {
    pub const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";

    pub fn new(path: &'static str, value: i32) -> Self {
        assert!(is_emulated(), "only a guest's settings may be changed");
        let before = fs::read_to_string(path).unwrap();
        fs::write(path, value.to_string()).unwrap();
        Self { path, before }
    }
}

impl Drop for SysctlGuard {
    fn drop(&mut self) {
        fs::write(self.path, &self.before).unwrap();
    }
}

/// Whether a capability set, in hexadecimal as /proc prints it, includes CAP_SYS_ADMIN.
pub fn has_sys_admin(set: &str) -> bool {
    let set = CapabilitySet::from_bits_retain(u64::from_str_radix(set, 16).unwrap());
    set.contains(CapabilitySet::SYS_ADMIN)
}

pub fn kernel_setting(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap().trim().to_owned()
}

/// Reads a clock in nanoseconds, the unit of sample timestamps.
pub fn now(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000_000 + time.tv_nsec) as u64
}

/// The CPUs that the tests may run on.
pub fn cpus() -> Vec<u64> {
    let allowed = sched_getaffinity(None).unwrap();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u64).collect()
}

pub fn has_hardware_counters() -> bool {
    let pmus = fs::read_dir("/sys/bus/event_source/devices").unwrap();
    pmus.flatten().any(|pmu| {
        ["cpu-cycles", "cpu_cycles"]
            .iter()
            .any(|name| pmu.path().join("events").join(name).exists())
    })
}

pub fn is_emulated() -> bool {
    env::var_os("RECORDER_DISPOSABLE_VM").is_some()
}

/// In an emulated guest, keeps this test and all that it starts on one CPU. The guest's CPUs take
/// turns of up to 100 ms while its clock runs on, so a busy CPU stalls the other one unseen by the
/// kernel. That distorts every time that a workload or recorder measures there.
pub fn avoid_stalls() {
    if is_emulated() {
        let mut first = CpuSet::new();
        first.set(0);
        sched_setaffinity(None, &first).unwrap();
    }
}
