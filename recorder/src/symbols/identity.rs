//! Tells whether a file without a build id is the one that a process mapped.
//!
//! Its inode is not enough: a new file may get the number of a deleted one, and a file can be
//! overwritten in place. But either changes its ctime, so what it holds now is what any process
//! has seen in it since then.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{fstatfs, major, minor};
use rustix::time::{ClockId, clock_getres};

use super::description::Inode;
use crate::host::clock::Clock;

/// Where and when a recording was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provenance {
    /// On another machine, or without a word on the time of day.
    #[default]
    Unknown,
    ThisHost {
        /// When it began, by its own clock and by the wall clock.
        start: u64,
        wall_start: u64,
        /// Whether it still goes on, so that files may change while it is read.
        is_live: bool,
    },
}

impl Provenance {
    pub fn is_this_host(self) -> bool {
        self != Self::Unknown
    }

    pub fn is_live(self) -> bool {
        matches!(self, Self::ThisHost { is_live: true, .. })
    }

    /// A moment of the recording by the wall clock. Any before its start counts as that.
    pub fn wall_time_of(self, time: u64) -> Option<u64> {
        let Self::ThisHost { start, wall_start, .. } = self else { return None };
        Some(wall_start.saturating_add(time.saturating_sub(start)))
    }

    /// A moment by the recording's clock. Any before its start is 0.
    fn time_of(self, wall: u64) -> u64 {
        match self {
            Self::ThisHost { start, wall_start, .. } if wall > wall_start => {
                start.saturating_add(wall - wall_start)
            }
            _ => 0,
        }
    }
}

/// What a file held when it was read. Times are by the recording's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    len: u64,
    modified: Duration,
    /// By the wall clock.
    changed: Duration,
    /// When it changed, at the earliest.
    pub changed_at: u64,
    /// Samples from then on saw this version. Earlier ones may have seen another.
    pub valid_from: u64,
    /// Whether a further change would show in `changed`.
    is_settled: bool,
}

impl FileVersion {
    /// `None` if the file has another inode.
    pub fn of(file: &File, inode: Inode, provenance: Provenance) -> Option<Self> {
        let found = file.metadata().ok()?;
        let is_same = match fstatfs(file).ok()?.f_type {
            // These give `stat` device numbers of their own, and overlayfs its layer in the high bits.
            libc::OVERLAYFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC => {
                found.ino() as u32 == inode.number as u32
            }
            // Devices are numbered anew at each boot.
            _ if !provenance.is_live() => found.ino() == inode.number,
            _ => {
                (major(found.dev()), minor(found.dev()), found.ino())
                    == (inode.major, inode.minor, inode.number)
            }
        };
        if !is_same {
            return None;
        }
        let modified = moment(found.mtime(), found.mtime_nsec());
        // Deleting a file changes its ctime too.
        let changed =
            if found.nlink() == 0 { modified } else { moment(found.ctime(), found.ctime_nsec()) };
        let (settled, now) =
            (nanoseconds(changed.saturating_add(timestamp_lag(changed))), Clock::REALTIME.now_ns());
        Some(Self {
            len: found.len(),
            modified,
            changed,
            changed_at: provenance.time_of(nanoseconds(changed)),
            valid_from: provenance.time_of(settled.min(now)),
            is_settled: settled <= now,
        })
    }

    /// See [`crate::format::side_band::FileIdentity::edition`].
    pub fn edition(&self) -> u32 {
        let facts = [self.len, nanoseconds(self.modified), nanoseconds(self.changed)];
        crc32fast::hash(facts.map(u64::to_le_bytes).as_flattened()).max(1)
    }

    /// Whether the file has certainly not changed from this version to `later`.
    pub fn is_certainly(&self, later: &Self) -> bool {
        self.is_settled && self.changed == later.changed && self.may_be(later)
    }

    /// Whether nothing shows that it was written to. A chmod or a rename is no such sign.
    pub fn may_be(&self, later: &Self) -> bool {
        (self.len, self.modified) == (later.len, later.modified)
    }
}

/// The latest time, by the wall clock, at which a file's last write can have happened.
pub fn latest_write_ns(file: &Metadata) -> u64 {
    let modified = moment(file.mtime(), file.mtime_nsec());
    nanoseconds(modified.saturating_add(timestamp_lag(modified)))
}

fn moment(seconds: i64, ns: i64) -> Duration {
    Duration::new(seconds.max(0) as u64, ns as u32)
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// How long after its timestamp a change can have happened: files are stamped by a clock that moves
/// in ticks, and some file systems keep only seconds.
fn timestamp_lag(timestamp: Duration) -> Duration {
    let tick = Duration::try_from(clock_getres(ClockId::RealtimeCoarse)).unwrap_or_default();
    2 * if timestamp.subsec_nanos() == 0 { Duration::from_secs(1) } else { tick }
}
