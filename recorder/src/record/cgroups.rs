//! Finds the path of a cgroup that a sample names and no record has.

use std::path::PathBuf;

use foldhash::HashMap;

use crate::host::cgroups::Hierarchy;
use crate::host::clock::Clock;

/// Stands for the path of a cgroup outside our cgroup namespace. No filter's path matches it.
const OUTSIDE: &[u8] = b"[outside]";
/// A task is still sampled for a moment after its cgroup is removed.
const DYING_NS: u64 = 100_000_000;
const MAX_MISSING: usize = 1 << 14;

pub struct CgroupFinder {
    hierarchy: Hierarchy,
    /// Whether the mount shows every cgroup.
    pub sees_root: bool,
    clock: Clock,
    /// What the last walk found, and when it began.
    paths: HashMap<u64, PathBuf>,
    walked_at: u64,
    /// When each was first looked for in vain.
    missing_since: HashMap<u64, u64>,
}

impl CgroupFinder {
    pub fn new(clock: Clock) -> Option<Self> {
        let hierarchy = Hierarchy::find().ok()?;
        let (paths, missing_since) = (HashMap::default(), HashMap::default());
        Some(Self {
            sees_root: hierarchy.shows_root(),
            hierarchy,
            clock,
            paths,
            walked_at: 0,
            missing_since,
        })
    }

    /// `None` if the cgroup has gone since `time`, when it was sampled.
    pub fn find(&mut self, id: u64, time: u64) -> Option<&[u8]> {
        if let Some(&since) = self.missing_since.get(&id) {
            // One that has tasks and cannot be seen was never ours to see.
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
