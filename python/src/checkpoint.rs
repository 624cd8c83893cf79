//! Checkpoints of a private pool, with which `torch.compile` branches its trees of graphs.
//!
//! A replay makes tensors with no call to the allocator. Before PyTorch captures a graph that is to
//! follow a replay, it restores the checkpoint that it took after that graph's own capture.

use std::ops::Range;
use std::sync::{Arc, Weak};

use cupool_capi::{Error, Result};

use crate::allocation::{Allocation, Memory};
use crate::blocks::Blocks;
use crate::device::Device;
use crate::private::{PrivateId, Shelf};
use crate::segments::find;

/// The blocks that were live in a private pool at one moment.
pub struct Checkpoint {
    pool: PrivateId,
    layout: Weak<()>,
    /// Each one's place, and the size that was asked for.
    blocks: Vec<(Shelf, Range<u64>, u64)>,
}

impl Checkpoint {
    /// The addresses that a restore makes live.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().map(|(_, range, _)| range.start)
    }
}

pub(crate) fn take<D: Device>(blocks: &mut Blocks<D>, pool: PrivateId) -> Result<Checkpoint> {
    if pool == PrivateId::NONE {
        return Err(Error::Invalid("only a private pool has checkpoints"));
    }
    let layout = Arc::downgrade(&find(blocks, pool)?.layout);
    let describe = |allocation: &Allocation<D>| match allocation.memory {
        Memory::Private(place) if place.pool == pool => {
            Some((place.shelf, allocation.range(), allocation.size.requested_bytes))
        }
        _ => None,
    };
    Ok(Checkpoint { pool, layout, blocks: blocks.live.values().filter_map(describe).collect() })
}

/// Whether another stream may still be at work on a block of the checkpoint's pool. A restore reuses
/// those blocks at once, so it needs a wait for the devices first.
pub(crate) fn must_wait<D: Device>(blocks: &Blocks<D>, checkpoint: &Checkpoint) -> bool {
    blocks.active().any(|it| it.pool() == checkpoint.pool && it.holds.is_some())
}

/// Whether that wait must cover the other devices.
pub(crate) fn has_travelled<D: Device>(blocks: &Blocks<D>, checkpoint: &Checkpoint) -> bool {
    blocks.active().any(|it| it.pool() == checkpoint.pool && it.may_have_travelled())
}

/// Frees every live block of the checkpoint's pool, makes its own blocks live, and returns the
/// addresses that it freed. The caller has made the wait, if there [must](must_wait) be one. After an
/// error no block has changed.
pub(crate) fn restore<D: Device>(
    blocks: &mut Blocks<D>,
    checkpoint: &Checkpoint,
) -> Result<Vec<u64>> {
    blocks.check_awake()?;
    let id = checkpoint.pool;
    if Arc::as_ptr(&find(blocks, id)?.layout) != checkpoint.layout.as_ptr() {
        return Err(Error::Invalid(
            "the checkpoint's pool has given back memory since it was taken",
        ));
    }
    let mut freed_earlier = blocks.active().filter(|it| !blocks.live.contains_key(&it.address));
    if freed_earlier.any(|it| it.pool() == id) {
        return Err(Error::Invalid(
            "a checkpoint cannot be restored while a capture or another thread uses its pool",
        ));
    }
    drop(freed_earlier);
    let freed: Vec<_> =
        blocks.live.values().filter(|it| it.pool() == id).map(|it| it.address).collect();
    for address in &freed {
        let allocation = blocks.end_life(*address)?;
        blocks.complete(allocation);
    }
    for (shelf, range, requested_bytes) in checkpoint.blocks.iter().cloned() {
        let place = find(blocks, id)?.take_at(shelf, &range).expect("the whole pool is free");
        blocks.hand_out(Allocation::new(
            Memory::Private(place),
            range,
            requested_bytes,
            shelf.stream,
        ));
    }
    Ok(freed)
}
