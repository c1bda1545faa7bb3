//! The heap stage: makes the samples of `heap` from those of `alloc`. See [`crate::format::heap`].
//!
//! While recording, a [`Follower`] keeps the samples of the blocks that are in use, and lists them when
//! a file ends. A file is read twice: its [`Index`] has the end of each block, so the [`Replay`] can
//! give a block that stays in use its sample of `heap` at once, while the machine still has the
//! mappings of that moment.

mod blocks;
mod follower;
mod index;
mod listing;
mod replay;
mod teardown;
#[cfg(test)]
mod tests;

pub use follower::Follower;
pub use index::Index;
pub use replay::{Lifetime, Replay};

#[derive(Default)]
pub enum HeapStage {
    /// The samples of `heap` are those of the listing, as for a pipe, or for a file that is copied.
    #[default]
    AsListed,
    Follow(Box<Follower>),
    Replay(Box<Replay>),
}
