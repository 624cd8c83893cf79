//! Which chunks of a resizable slab have memory, and so which of its blocks are in service.
//!
//! A block is *in service*, free or taken, exactly while every chunk that it lies on is live. For example, with blocks
//! of 12 MiB and chunks of 32:
//!
//! ```text
//! MiB     0           32          64          96
//! chunks  |   live    |   live    |  absent   |
//! blocks  | 0 | 1 | 2  | 3 | 4 | 5  | 6 | 7 |       0 to 4 are in service
//! ```
//!
//! A chunk goes from live to absent by way of *draining*. Its blocks are then out of service, but work that was queued
//! before they were returned may still touch them. So the chunk keeps its pages until a fence has passed.

use std::ops::Range;

use crate::stream::Fence;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Chunk {
    Absent,
    Live,
    /// The fence is missing until the slab's streams can all be fenced, which a capture may prevent.
    Draining(Option<Fence>),
}

pub(super) struct Chunks {
    pub(super) states: Box<[Chunk]>,
    /// The calls of `reserve` that are under way. Meanwhile a trim spares the live chunks that have no block in service.
    /// Otherwise a block that spans several chunks could lose its first one each time before it has got its last.
    pub(super) growers: u32,
    /// One bit for each free block that a trim has taken off the list. All are clear between trims.
    in_hand: Box<[u64]>,
    chunk_bytes: u64,
    block_bytes: u64,
    max_blocks: u32,
}

impl Chunks {
    pub(super) fn new(max_blocks: u32, block_bytes: u64, chunk_bytes: u64) -> Self {
        let count = (u64::from(max_blocks) * block_bytes).div_ceil(chunk_bytes);
        let states = vec![Chunk::Absent; count as usize].into();
        let in_hand = vec![0; max_blocks.div_ceil(64) as usize].into();
        Self { states, growers: 0, in_hand, chunk_bytes, block_bytes, max_blocks }
    }

    /// A chunk's addresses, in a slab that starts at `base`.
    pub(super) fn range(&self, base: u64, chunk: usize) -> Range<u64> {
        let start = base + chunk as u64 * self.chunk_bytes;
        start..start + self.chunk_bytes
    }

    pub(super) fn is_in_service(&self, block: u32) -> bool {
        let start = u64::from(block) * self.block_bytes;
        let chunks =
            start / self.chunk_bytes..(start + self.block_bytes).div_ceil(self.chunk_bytes);
        // Chunks become live from the lowest up, so the last is the likeliest not to be.
        block < self.max_blocks && chunks.rev().all(|it| self.states[it as usize] == Chunk::Live)
    }

    /// The blocks in service that lie on a chunk, wholly or in part.
    pub(super) fn blocks_on(&self, chunk: usize) -> impl Iterator<Item = u32> {
        let Range { start, end } = self.range(0, chunk);
        let blocks = (start / self.block_bytes) as u32..end.div_ceil(self.block_bytes) as u32;
        blocks.filter(|&block| self.is_in_service(block))
    }

    /// The chunk to make live next: one that still has its pages, or else the lowest.
    pub(super) fn next_to_add(&self) -> Option<usize> {
        let draining = self.states.iter().position(|it| matches!(it, Chunk::Draining(_)));
        draining.or_else(|| self.states.iter().position(|&it| it == Chunk::Absent))
    }

    pub(super) fn put_in_hand(&mut self, block: u32) {
        self.in_hand[block as usize / 64] |= 1 << (block % 64);
    }

    fn is_in_hand(&self, block: u32) -> bool {
        self.in_hand[block as usize / 64] & 1 << (block % 64) != 0
    }

    /// Sets chunks draining whose blocks are all in hand, the highest first, until at most `most_blocks` have
    /// left service. Returns how many have.
    pub(super) fn drain(&mut self, most_blocks: u32) -> u32 {
        let (mut left, count) = (most_blocks, self.states.len());
        // A block on chunks 3 and 4 leaves service when chunk 3 drains. The second round then finds chunk 4 empty.
        for chunk in (0..count).rev().chain(0..count) {
            if self.states[chunk] == Chunk::Live
                && (self.growers == 0 || self.blocks_on(chunk).next().is_some())
                && self.blocks_on(chunk).all(|block| self.is_in_hand(block))
                && let Some(rest) = left.checked_sub(self.blocks_on(chunk).count() as u32)
            {
                (self.states[chunk], left) = (Chunk::Draining(None), rest);
            }
        }
        most_blocks - left
    }

    /// The blocks in hand that are still in service, the lowest first.
    pub(super) fn in_hand(&self) -> impl Iterator<Item = u32> {
        let bits = |(place, &word): (u32, &u64)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| 64 * place + rest.trailing_zeros())
        };
        (0..).zip(&self.in_hand).flat_map(bits).filter(|&block| self.is_in_service(block))
    }

    pub(super) fn empty_hand(&mut self) {
        self.in_hand.fill(0);
    }
}
