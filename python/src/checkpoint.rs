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
    let layout = Arc::downgrade(&find(blocks, pool)?.layout);
    let describe = |allocation: &Allocation<D>| match allocation.memory {
        Memory::Private(place) if place.pool == pool => {
            Some((place.shelf, allocation.range(), allocation.size.requested_bytes))
        }
        _ => None,
    };
    Ok(Checkpoint { pool, layout, blocks: blocks.live.values().filter_map(describe).collect() })
}

/// Frees every live block of the checkpoint's pool, makes its own blocks live, and returns the
/// addresses that it freed. After an error no block has changed.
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
    blocks.end_deferrals();
    if blocks.deferred.iter().any(|it| it.pool() == id) {
        return Err(Error::Invalid("a checkpoint cannot be restored during a capture in its pool"));
    }
    let in_pool = || blocks.live.values().filter(|it| it.pool() == id);
    let holds = || in_pool().filter_map(|it| it.holds.as_ref());
    if holds().any(|it| it.may_have_travelled) {
        blocks.pool.driver().involve_other_devices();
    }
    let freed: Vec<_> = in_pool().map(|it| it.address).collect();
    // Its blocks may be reused at once only if no other stream can still be at work on them.
    if holds().next().is_some() || blocks.quarantine.blocks().any(|it| it.pool() == id) {
        blocks.wait_for_closed()?;
    }
    for address in &freed {
        blocks.live.get_mut(address).expect("it has just been listed").holds = None;
        blocks.free(*address)?;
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
