//! Finding a bare block by its address. A block is *bare* while its buffer is given up for a raw address.
//!
//! The index has no table of its own. Each record in use lends it two cells, so it grows with the block
//! table, and is never more than half full. The records that an address may use are a few that its hash
//! picks: one with a number in 1..2, one in 2..4, one in 4..8, and so on up to the table's length. A
//! longer table only adds to these, so an entry never has to move, and no step needs a lock.

use super::{BlockId, Blocks};
use crate::sync::{AtomicU32, Ordering};

/// A record's part of the index. Each cell names a bare block, or [`BlockId::EMPTY`].
#[derive(Default)]
pub(super) struct Cells([AtomicU32; 2]);

/// Scrambles an address, differently in each round.
fn hash(address: u64, round: u64) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
    let product = (address ^ round.rotate_right(16)).wrapping_mul(GOLDEN_RATIO);
    ((product ^ product >> 32).wrapping_mul(GOLDEN_RATIO) >> 32) as u32
}

impl Blocks {
    /// The cells that an address may use in one round, from the end of the table, where most are vacant.
    fn cells(&self, address: u64, round: u64) -> impl Iterator<Item = &AtomicU32> {
        let (uses, hash) = (self.all_uses(), hash(address, round));
        let numbers =
            (0..=uses.len().ilog2()).rev().map(move |bits| (1 << bits) + hash % (1 << bits));
        numbers.filter_map(|number: u32| uses.get(number as usize)).flat_map(|it| &it.cells().0)
    }

    /// Lists a block of `lane` under its buffer's address. If all the cells of a round are taken, another
    /// hash picks others.
    pub(crate) fn list_bare(&self, block: BlockId, address: u64, lane: u32) {
        self.uses(block).set_address(address);
        self.uses(block).set_lane_number(lane);
        // Release: pairs with the Acquire in `take_bare`. A search for another address may meet this
        // block, and must not see an address that the block's record had before.
        let take = |cell: &AtomicU32| {
            cell.compare_exchange(BlockId::EMPTY.0, block.0, Ordering::Release, Ordering::Relaxed)
                .is_ok()
        };
        let mut round = 0;
        while !self.cells(address, round).any(take) {
            round += 1;
        }
        self.last_bare_round().raise_shared(round);
    }

    /// Takes the block that is listed under an address off the index. The call that listed it must happen
    /// before this one. It takes time in proportion to the logarithm of the number of records.
    pub(crate) fn take_bare(&self, address: u64) -> Option<BlockId> {
        let rounds = 0..=self.last_bare_round().get();
        rounds.flat_map(|round| self.cells(address, round)).find_map(|cell| {
            // Acquire: pairs with the Release in `list_bare`.
            let block = BlockId(cell.load(Ordering::Acquire));
            let is_found = block != BlockId::EMPTY && self.uses(block).address() == address;
            // Relaxed: a vacant cell guards no data. Of two calls for one address, only one succeeds.
            let (vacant, relaxed) = (BlockId::EMPTY.0, Ordering::Relaxed);
            (is_found && cell.compare_exchange(block.0, vacant, relaxed, relaxed).is_ok())
                .then_some(block)
        })
    }
}
