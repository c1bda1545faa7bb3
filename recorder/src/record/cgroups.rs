//! Finds the path for a sample's cgroup id when no CGROUP record has given it.

use std::path::PathBuf;

use foldhash::HashMap;

use crate::host::cgroups::Hierarchy;
use crate::host::clock::Clock;

/// The placeholder path for a cgroup outside our cgroup namespace. No path in a filter matches it.
const OUTSIDE: &[u8] = b"[outside]";
/// A task can still be sampled for about this long after its cgroup is removed.
const DYING_NS: u64 = 100_000_000;
const MAX_MISSING: usize = 1 << 14;

pub struct CgroupFinder {
    hierarchy: Hierarchy,
    /// Whether our cgroup mount shows the real root, and so every cgroup.
    pub sees_root: bool,
    clock: Clock,
    /// The paths that the last walk of the hierarchy found, by cgroup id.
    paths: HashMap<u64, PathBuf>,
    /// When that walk began.
    walked_at: u64,
    /// For each cgroup id that could not be found, the time of the first failed search.
    missing_since: HashMap<u64, u64>,
}

impl CgroupFinder {
    pub fn new(clock: Clock) -> Option<Self> {
        let hierarchy = Hierarchy::find().ok()?;
        Some(Self {
            sees_root: hierarchy.shows_root(),
            hierarchy,
            clock,
            paths: HashMap::default(),
            walked_at: 0,
            missing_since: HashMap::default(),
        })
    }

    /// Returns the path of a cgroup that was sampled at `time`, or `None` if it has been removed
    /// since.
    pub fn find(&mut self, id: u64, time: u64) -> Option<&[u8]> {
        if let Some(&since) = self.missing_since.get(&id) {
            // A cgroup that still has tasks this long after we missed it was not removed. It is
            // outside our namespace.
            return (time > since + DYING_NS && !self.sees_root).then_some(OUTSIDE);
        }
        if !self.paths.contains_key(&id) && self.walked_at <= time {
            self.walked_at = self.clock.now_ns();
            self.paths = self.hierarchy.walk().into_iter().collect();
        }
        if !self.paths.contains_key(&id) {
            if self.missing_since.len() == MAX_MISSING {
                self.missing_since.clear();
            }
            self.missing_since.insert(id, self.clock.now_ns());
        }
        self.paths.get(&id).map(|path| path.as_os_str().as_encoded_bytes())
    }
}
