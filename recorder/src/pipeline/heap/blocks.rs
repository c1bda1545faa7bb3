//! A table of the sampled blocks that are in use, by process and address.

use foldhash::HashMap;

use crate::format::Pid;

pub struct Blocks<T>(HashMap<Pid, HashMap<u64, T>>);

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Blocks<T> {
    /// Returns any block that had the address, and whose free must have been missed.
    pub fn insert(&mut self, pid: Pid, address: u64, block: T) -> Option<T> {
        self.0.entry(pid).or_default().insert(address, block)
    }

    pub fn remove(&mut self, pid: Pid, address: u64) -> Option<T> {
        let blocks = self.0.get_mut(&pid)?;
        let removed = blocks.remove(&address);
        if blocks.is_empty() {
            self.0.remove(&pid);
        } else if blocks.len() < blocks.capacity() / 8 {
            blocks.shrink_to(2 * blocks.len());
        }
        removed
    }

    /// Removes a process's blocks, and returns them by their addresses.
    pub fn release(&mut self, pid: Pid) -> HashMap<u64, T> {
        self.0.remove(&pid).unwrap_or_default()
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.0.contains_key(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = (Pid, &HashMap<u64, T>)> {
        self.0.iter().map(|(&pid, blocks)| (pid, blocks))
    }
}
