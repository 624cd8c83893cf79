//! Serving allocations from private pools, and getting and returning their segments.

use std::ops::Range;
use std::sync::Arc;

use cupool::Backing;
use cupool_capi::{Error, Result};

use crate::allocation::{Allocation, Memory};
use crate::blocks::Blocks;
use crate::device::Device;
use crate::lanes::{Name, rounded, take};
use crate::ledger::{Action, Event};
use crate::private::{Borrowed, Holding, PrivateId, PrivatePool, Shelf, Source};

/// What private pools have let go of that may run a caller's code. It is dropped outside the lock.
#[derive(Default)]
pub(crate) struct Released {
    segments: Vec<Borrowed>,
    sources: Vec<Arc<dyn Source>>,
}

impl Released {
    pub(crate) fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.sources.is_empty()
    }
}

/// A request that a route has sent to a private pool.
#[derive(Clone, Copy)]
pub(crate) struct Routed {
    pub(crate) pool: PrivateId,
    pub(crate) stream: Name,
    pub(crate) requested_bytes: usize,
}

impl Routed {
    pub(crate) fn bytes(self) -> u64 {
        rounded(self.requested_bytes) as u64
    }

    fn shelf(self) -> Shelf {
        Shelf::new(self.stream, self.bytes())
    }
}

pub(crate) fn find<D: Device>(
    blocks: &mut Blocks<D>,
    id: PrivateId,
) -> Result<&mut PrivatePool<D>> {
    blocks.private.get_mut(&id).ok_or(Error::Invalid("no private pool of this device has this id"))
}

/// Adds a use to a private pool, which is made if need be.
pub(crate) fn retain<D: Device>(
    blocks: &mut Blocks<D>,
    id: PrivateId,
    source: Option<Arc<dyn Source>>,
) {
    blocks.private.entry(id).or_insert_with(|| PrivatePool::new(id, source)).uses += 1;
}

/// Allocates from the segments that the pool has, unless they are asleep.
pub(crate) fn alloc<D: Device>(blocks: &mut Blocks<D>, request: Routed) -> Option<u64> {
    let pool = blocks.private.get_mut(&request.pool).filter(|_| !blocks.pool.is_asleep())?;
    let (range, place) = pool.take(request.shelf(), request.bytes())?;
    let requested_bytes = request.requested_bytes as u64;
    let allocation =
        Allocation::new(Memory::Private(place), range, requested_bytes, request.stream);
    Some(blocks.hand_out(allocation))
}

/// Allocates from any private pool that is a last resort.
pub(crate) fn alloc_last_resort<D: Device>(
    blocks: &mut Blocks<D>,
    stream: Name,
    requested_bytes: usize,
) -> Option<u64> {
    let pools = blocks.private.iter().filter(|(_, pool)| pool.is_last_resort);
    let ids: Vec<_> = pools.map(|(&id, _)| id).collect();
    ids.into_iter().find_map(|pool| alloc(blocks, Routed { pool, stream, requested_bytes }))
}

/// Gives a private pool a hole for a request, out of the inner pool. Its last hole is lengthened if
/// the memory after it can be had, so that a capture's blocks lie as they would in one heap.
pub(crate) fn grow<D: Device>(blocks: &mut Blocks<D>, request: Routed) -> Result {
    let (shelf, may_join) = (request.shelf(), blocks.pool.backing() == Backing::Virtual);
    let pool = find(blocks, request.pool)?;
    let extension = pool.extension(shelf, request.bytes()).filter(|_| may_join);
    let whole_bytes = pool.segment_bytes(request.bytes());
    let (address, block) = blocks.calling(|blocks| {
        let lane = blocks.lanes.for_segments(shelf.is_small);
        if let Some((top, bytes)) = extension {
            let taken = take(lane, bytes as usize)?;
            if taken.0 == top || bytes == whole_bytes {
                return Ok(taken);
            }
        }
        take(lane, whole_bytes as usize)
    })?;
    let range = address..address + block.bytes();
    blocks.report_view(range.clone(), true);
    report_segment(blocks, request.pool, shelf, range.clone(), true);
    find(blocks, request.pool).map(|pool| pool.add(shelf, range, Holding::Own(block), may_join))
}

/// Tells the observer that memory of the inner pool has gone into a private pool, or has come back.
/// A recording then shows from when until when its graphs held it.
fn report_segment<D: Device>(
    blocks: &Blocks<D>,
    pool: PrivateId,
    shelf: Shelf,
    range: Range<u64>,
    is_entering: bool,
) {
    let Some(observer) = blocks.ledger.watcher().filter(|_| !blocks.pool.is_asleep()) else {
        return;
    };
    for is_gain in [false, true] {
        let event = Event::mapping(is_gain, range.clone());
        let private = Event { stream: shelf.stream.handle(), pool, ..event };
        observer.see(if is_gain == is_entering { &private } else { &event });
    }
}

/// Moves a segment of `bytes` into a private pool, from its caller's allocator.
pub(crate) fn add_borrowed<D: Device>(
    blocks: &mut Blocks<D>,
    request: Routed,
    segment: &mut Option<Borrowed>,
    bytes: u64,
) -> Result {
    let (pool, shelf) = (find(blocks, request.pool)?, request.shelf());
    let segment = segment.take().expect("the caller has one");
    let range = segment.address..segment.address + bytes;
    pool.add(shelf, range.clone(), Holding::Borrowed(segment), false);
    count_borrowed(blocks, Action::Borrow, request.pool, shelf, range);
    Ok(())
}

fn count_borrowed<D: Device>(
    blocks: &mut Blocks<D>,
    action: Action,
    pool: PrivateId,
    shelf: Shelf,
    range: Range<u64>,
) {
    let (address, bytes, stream) = (range.start, range.end - range.start, shelf.stream.handle());
    let sign = if action == Action::Borrow { 1 } else { -1 };
    blocks.ledger.count_reserved(bytes, sign);
    blocks.ledger.borrowed_bytes =
        blocks.ledger.borrowed_bytes.wrapping_add_signed(sign * bytes as i64);
    blocks.ledger.watcher().inspect(|it| it.see(&Event { action, address, bytes, stream, pool }));
}

/// Takes the free segments of the private pools that have no use, and forgets those that have no
/// other. The device has been waited for, and nothing has been freed since.
pub(crate) fn release_unused<D: Device>(blocks: &mut Blocks<D>) -> Released {
    let is_unused = |(id, pool): &(&_, &PrivatePool<D>)| pool.uses <= blocks.routes.failures(**id);
    let unused: Vec<_> = blocks.private.iter().filter(is_unused).map(|(&id, _)| id).collect();
    let mut released = Released::default();
    for id in unused {
        let mut pool = blocks.private.remove(&id).expect("it has just been listed");
        for segment in pool.take_free_segments() {
            match segment.holding {
                Holding::Own(_) => {
                    report_segment(blocks, id, segment.shelf, segment.range.clone(), false);
                    blocks.report_view(segment.range, false);
                }
                Holding::Borrowed(borrowed) => {
                    count_borrowed(blocks, Action::Return, id, segment.shelf, segment.range);
                    released.segments.push(borrowed);
                }
            }
        }
        if pool.uses > 0 || pool.segments().next().is_some() {
            blocks.private.insert(id, pool);
        } else {
            released.sources.extend(pool.source);
        }
    }
    released
}
