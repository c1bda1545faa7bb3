//! The clocks that the kernel stamps records with.

use std::sync::LazyLock;
use std::time::Duration;

/// A `clockid_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock(pub i32);

impl Default for Clock {
    /// The clock that eBPF programs read.
    fn default() -> Self {
        Self::MONOTONIC
    }
}

impl Clock {
    pub const MONOTONIC: Self = Self(libc::CLOCK_MONOTONIC);
    pub const REALTIME: Self = Self(libc::CLOCK_REALTIME);

    /// The time that a record would get now. Records ignore time namespaces, so the offset of ours
    /// is subtracted.
    #[expect(unsafe_code, reason = "a system call")]
    pub fn now_ns(self) -> u64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes one `timespec`.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        let ours = Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_nanos() as u64;
        ours.wrapping_sub(self.namespace_offset_ns() as u64)
    }

    fn namespace_offset_ns(self) -> i64 {
        static OFFSETS: LazyLock<[i64; 2]> = LazyLock::new(|| {
            let text = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
            ["monotonic", "boottime"].map(|clock| parse_offset(&text, clock).unwrap_or(0))
        });
        match self.0 {
            libc::CLOCK_MONOTONIC | libc::CLOCK_MONOTONIC_RAW => OFFSETS[0],
            libc::CLOCK_BOOTTIME => OFFSETS[1],
            _ => 0,
        }
    }
}

/// Lines are `CLOCK SECONDS NANOSECONDS`.
fn parse_offset(offsets: &str, clock: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix(clock))?;
    let mut numbers = line.split_whitespace().map(|number| number.parse::<i64>().ok());
    numbers.next()??.checked_mul(1_000_000_000)?.checked_add(numbers.next()??)
}
