//! Call stacks that share their common prefixes.
//!
//! A stack is split into links of sixteen frames, starting at its root, and equal links under the
//! same parent are stored once. A node for each frame would share a little more. But it would take
//! several times the memory where stacks differ, and a lookup for each frame of each sample.

use super::frames::FrameId;
use super::intern::SliceInterner;

const LINK_FRAMES: usize = 16;
/// Besides its parent, a link points to its nearest ancestor whose level is a multiple of this, so
/// that a search can skip levels.
const STRIDE: usize = 16;
/// The size of a link's header: the id of its parent (4 bytes), the id of that ancestor (4), and
/// the number of bytes that each frame id takes (1).
const HEAD_BYTES: usize = 9;

/// A stack in a [`StackTable`]. Within one table, equal stacks have equal values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    last_link: u32,
    len: u32,
}

impl Stack {
    pub fn len(self) -> usize {
        self.len as usize
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }
}

/// An encoded link: its header, then its frame ids, outermost first.
#[derive(Clone, Copy)]
struct Link<'a>(&'a [u8]);

impl Link<'_> {
    fn parent(self) -> u32 {
        u32::from_le_bytes(self.0.as_chunks().0[0])
    }

    fn stride_above(self) -> u32 {
        u32::from_le_bytes(self.0.as_chunks().0[1])
    }

    #[inline]
    fn frame(self, index: usize) -> FrameId {
        let frames = &self.0[HEAD_BYTES..];
        match self.0[HEAD_BYTES - 1] {
            1 => frames[index].into(),
            2 => u16::from_le_bytes(frames.as_chunks().0[index]).into(),
            _ => u32::from_le_bytes(frames.as_chunks().0[index]),
        }
    }
}

#[derive(Default)]
pub struct StackTable {
    links: SliceInterner<u8>,
}

impl StackTable {
    /// `frames` is leaf first.
    #[inline]
    pub fn intern(&mut self, frames: &[FrameId]) -> Stack {
        let mut parent = 0u32;
        let mut stride_above = 0u32;
        let mut link = [0; HEAD_BYTES + 4 * LINK_FRAMES];
        for (level, part) in frames.rchunks(LINK_FRAMES).enumerate() {
            let width = match part.iter().fold(0, |bits, frame| bits | frame) {
                ..=0xff => 1,
                0x100..=0xffff => 2,
                _ => 4,
            };
            link[..4].copy_from_slice(&parent.to_le_bytes());
            link[4..8].copy_from_slice(&stride_above.to_le_bytes());
            link[8] = width as u8;
            // Each id is written as four bytes. The next id overwrites those beyond `width`.
            for (index, frame) in part.iter().rev().enumerate() {
                link[HEAD_BYTES + index * width..][..4].copy_from_slice(&frame.to_le_bytes());
            }
            parent = self.links.intern(&link[..HEAD_BYTES + part.len() * width]);
            if level % STRIDE == 0 {
                stride_above = parent;
            }
        }
        Stack { last_link: parent, len: frames.len() as u32 }
    }

    /// The frame that is `depth` calls from the root.
    #[inline]
    pub fn frame(&self, stack: Stack, depth: usize) -> Option<FrameId> {
        let mut level = stack.len().checked_sub(1).filter(|&last| depth <= last)? / LINK_FRAMES;
        let mut link = Link(self.links.get(stack.last_link));
        while level > depth / LINK_FRAMES {
            let stride_above = (level - 1) / STRIDE * STRIDE;
            let next;
            if stride_above >= depth / LINK_FRAMES {
                next = link.stride_above();
                level = stride_above;
            } else {
                next = link.parent();
                level -= 1;
            }
            link = Link(self.links.get(next));
        }
        Some(link.frame(depth % LINK_FRAMES))
    }

    /// The frames of a stack, leaf first.
    pub fn frames(&self, stack: Stack) -> impl Iterator<Item = FrameId> {
        let mut next = stack.last_link;
        let mut link = Link(&[]);
        (0..stack.len()).rev().map(move |depth| {
            if link.0.is_empty() || depth % LINK_FRAMES == LINK_FRAMES - 1 {
                link = Link(self.links.get(next));
                next = link.parent();
            }
            link.frame(depth % LINK_FRAMES)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_of_any_depth_and_width_come_back_as_they_went_in() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut table = StackTable::default();
        let mut frames: Vec<FrameId> = Vec::new();
        let mut all = Vec::new();
        for _ in 0..300 {
            frames.drain(..rng.usize(..=frames.len().min(90)));
            let bits = rng.u32(1..=32);
            frames.splice(..0, (0..rng.usize(..100)).map(|_| rng.u32(..) >> (32 - bits)));
            all.push((table.intern(&frames), frames.clone()));
        }
        assert!(all.iter().any(|(stack, _)| stack.len() > 2 * STRIDE * LINK_FRAMES));
        for (stack, frames) in all {
            assert_eq!(table.intern(&frames), stack);
            assert!(table.frames(stack).eq(frames.iter().copied()));
            let from_root = (0..).map_while(|depth| table.frame(stack, depth));
            assert!(from_root.eq(frames.into_iter().rev()));
        }
    }

    #[test]
    fn a_common_prefix_is_stored_once() {
        let mut table = StackTable::default();
        let mut frames = Vec::from_iter(0..1000);
        for leaf in 0..1000 {
            frames[0] = leaf;
            table.intern(&frames);
        }
        assert_eq!(table.intern(&[1]).last_link as usize, 1000 / LINK_FRAMES + 1000);
    }
}
