//! Decides whether a file without a build id is the one that a process mapped.
//!
//! The inode number is not enough: a new file may get the number of a deleted one, and a file can
//! be overwritten in place. But both change the ctime. So the file's present contents are valid for
//! the samples after its ctime, and only for those.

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
    /// The recording was made on another machine, or does not give the wall-clock time.
    #[default]
    Unknown,
    ThisHost {
        /// When the recording began, by its own clock and by the wall clock.
        start: u64,
        wall_start: u64,
        /// Whether the recording is still in progress, so that files may change while it is read.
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

    /// Converts a time of the recording to the wall clock. Times before the start give the start.
    pub fn wall_time_of(self, time: u64) -> Option<u64> {
        let Self::ThisHost { start, wall_start, .. } = self else { return None };
        Some(wall_start.saturating_add(time.saturating_sub(start)))
    }

    /// Converts a wall-clock time to the recording's clock. Times before the start give 0.
    fn time_of(self, wall: u64) -> u64 {
        match self {
            Self::ThisHost { start, wall_start, .. } if wall > wall_start => {
                start.saturating_add(wall - wall_start)
            }
            _ => 0,
        }
    }
}

/// Identifies the contents that a file had when it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    len: u64,
    /// The mtime.
    modified: Duration,
    /// The ctime, or the mtime if the file is deleted.
    changed: Duration,
    /// `changed` by the recording's clock. The change itself may have been slightly later.
    pub changed_at: u64,
    /// Samples from this time on saw this version. Earlier ones may have seen another.
    pub valid_from: u64,
    /// Whether `changed` was old enough that a further change would get a different timestamp.
    is_settled: bool,
}

impl FileVersion {
    /// `None` if the file does not have this inode.
    pub fn of(file: &File, inode: Inode, provenance: Provenance) -> Option<Self> {
        let found = file.metadata().ok()?;
        let is_same = match fstatfs(file).ok()?.f_type {
            // These report their own device numbers to `stat`, and overlayfs puts its layer in the
            // high bits of the inode number.
            libc::OVERLAYFS_SUPER_MAGIC | libc::BTRFS_SUPER_MAGIC => {
                found.ino() as u32 == inode.number as u32
            }
            // Device numbers can change at each boot.
            _ if !provenance.is_live() => found.ino() == inode.number,
            _ => {
                (major(found.dev()), minor(found.dev()), found.ino())
                    == (inode.major, inode.minor, inode.number)
            }
        };
        if !is_same {
            return None;
        }
        let modified = timestamp_of(found.mtime(), found.mtime_nsec());
        // Deleting a file changes its ctime too.
        let changed = if found.nlink() == 0 {
            modified
        } else {
            timestamp_of(found.ctime(), found.ctime_nsec())
        };
        let settled = nanoseconds(changed.saturating_add(timestamp_lag(changed)));
        let now = Clock::REALTIME.now_ns();
        Some(Self {
            len: found.len(),
            modified,
            changed,
            changed_at: provenance.time_of(nanoseconds(changed)),
            valid_from: provenance.time_of(settled.min(now)),
            is_settled: settled <= now,
        })
    }

    /// A nonzero hash of this version. See [`crate::format::side_band::FileIdentity::edition`].
    pub fn edition(&self) -> u32 {
        let fields = [self.len, nanoseconds(self.modified), nanoseconds(self.changed)];
        crc32fast::hash(fields.map(u64::to_le_bytes).as_flattened()).max(1)
    }

    /// Whether the file has certainly not changed from this version to `later`.
    pub fn is_certainly_same_as(&self, later: &Self) -> bool {
        self.is_settled && self.changed == later.changed && self.may_be_same_as(later)
    }

    /// Whether there is no sign of a write between this version and `later`. The ctime is ignored,
    /// since a chmod or a rename changes it too.
    pub fn may_be_same_as(&self, later: &Self) -> bool {
        (self.len, self.modified) == (later.len, later.modified)
    }
}

/// The latest time, by the wall clock, at which a file's last write can have happened.
pub fn latest_write_ns(file: &Metadata) -> u64 {
    let modified = timestamp_of(file.mtime(), file.mtime_nsec());
    nanoseconds(modified.saturating_add(timestamp_lag(modified)))
}

fn timestamp_of(seconds: i64, ns: i64) -> Duration {
    Duration::new(seconds.max(0) as u64, ns as u32)
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// How long after its timestamp a change can have happened. File timestamps come from a coarse
/// clock, and some file systems store only seconds.
fn timestamp_lag(timestamp: Duration) -> Duration {
    let tick = Duration::try_from(clock_getres(ClockId::RealtimeCoarse)).unwrap_or_default();
    2 * if timestamp.subsec_nanos() == 0 { Duration::from_secs(1) } else { tick }
}
