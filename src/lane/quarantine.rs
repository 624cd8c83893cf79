//! Freed blocks that other streams, the host or graphs must be done with before they are reused.

use std::ops::Range;

use super::LaneId;
use crate::block::{BlockId, Blocks, OwnedBlock};
use crate::error::{Error, reserved_vec};
use crate::stream::{StreamId, Tick};

/// A block in quarantine.
#[derive(Clone, Copy)]
pub(crate) struct Quarantined {
    pub(crate) block: BlockId,
    pub(crate) lane: LaneId,
    /// Its lane's stream.
    pub(crate) home: StreamId,
    /// Later than all its uses.
    pub(crate) tick: Tick,
}

/// One array for all lanes, under the pool's lock. Each block's record has its position in it.
pub(crate) struct Quarantine {
    entries: Vec<(Quarantined, OwnedBlock)>,
    /// The entries before this position are set aside: they need no look until a graph is gone.
    set_aside: usize,
    /// How many graphs had gone when they were last looked at.
    graphs_gone: u64,
}

impl Quarantine {
    pub(crate) fn new(capacity: u32) -> Result<Self, Error> {
        Ok(Self { entries: reserved_vec(capacity as usize)?, set_aside: 0, graphs_gone: 0 })
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = Quarantined> {
        self.entries.iter().map(|(entry, _)| *entry)
    }

    /// The positions of the blocks that are not set aside.
    pub(crate) fn positions(&self) -> Range<usize> {
        self.set_aside..self.entries.len()
    }

    #[inline]
    pub(crate) fn at(&self, position: usize) -> Quarantined {
        self.entries[position].0
    }

    pub(crate) fn block_at(&self, position: usize) -> &OwnedBlock {
        &self.entries[position].1
    }

    pub(crate) fn find(&self, blocks: &Blocks, block: BlockId) -> Option<usize> {
        let position = blocks.uses(block).position();
        self.entries
            .get(position)
            .is_some_and(|(entry, _)| entry.block == block)
            .then_some(position)
    }

    #[inline]
    pub(crate) fn push(
        &mut self,
        blocks: &Blocks,
        block: OwnedBlock,
        lane: LaneId,
        home: StreamId,
        tick: Tick,
    ) {
        blocks.uses(block.id()).set_position(self.entries.len());
        self.entries.push((Quarantined { block: block.id(), lane, home, tick }, block));
    }

    /// Takes a block out. The last entry takes its place.
    #[inline]
    pub(crate) fn remove(&mut self, blocks: &Blocks, position: usize) -> (Quarantined, OwnedBlock) {
        debug_assert!(position >= self.set_aside);
        let removed = self.entries.swap_remove(position);
        self.entries
            .get(position)
            .inspect(|(moved, _)| blocks.uses(moved.block).set_position(position));
        removed
    }

    /// Sets aside a block that a graph holds. The first that was not set aside takes its place.
    pub(crate) fn set_aside(&mut self, blocks: &Blocks, position: usize) {
        self.entries.swap(position, self.set_aside);
        for position in [position, self.set_aside] {
            blocks.uses(self.at(position).block).set_position(position);
        }
        self.set_aside += 1;
    }

    /// Brings back what was set aside, if the number of graphs that have gone has risen.
    pub(crate) fn review(&mut self, graphs_gone: u64) {
        if std::mem::replace(&mut self.graphs_gone, graphs_gone) != graphs_gone {
            self.set_aside = 0;
        }
    }
}
