//! The paths of cgroups by id. The kernel never reuses a cgroup id.

use std::collections::BTreeMap;

/// Beyond this many, the oldest are forgotten.
const MAX_CGROUPS: usize = 1 << 18;

#[derive(Default)]
pub struct Cgroups(BTreeMap<u64, Box<[u8]>>);

impl Cgroups {
    pub fn path(&self, id: u64) -> Option<&[u8]> {
        self.0.get(&id).map(|path| &**path)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u64, &[u8])> {
        self.0.iter().map(|(&id, path)| (id, &**path))
    }

    pub(super) fn insert(&mut self, id: u64, path: &[u8]) {
        if self.0.len() == MAX_CGROUPS {
            self.0.pop_first();
        }
        self.0.insert(id, path.into());
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }
}
