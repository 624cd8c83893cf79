//! Serving allocations from private pools, and getting and returning their segments.

use std::ops::Range;

use cupool_capi::{Error, Result};

use crate::allocation::{Allocation, Memory};
use crate::blocks::Blocks;
use crate::device::Device;
use crate::lanes::{Name, rounded, take};
use crate::ledger::{Action, Event};
use crate::private::{Borrowed, Holding, Lender, PrivateId, PrivatePool, Segment, Shelf};

/// What private pools have let go of that may wait or run a caller's code. It goes to
/// `FrameworkPool::return_segments`, outside the lock.
#[derive(Default)]
pub(crate) struct Released {
    /// The segments from `cudaMalloc`. While there are any, it counts as one of `Blocks::returning`.
    pub(crate) plain: Vec<Borrowed>,
    callers: Vec<Borrowed>,
    lenders: Vec<Lender>,
}

impl Released {
    pub(crate) fn has_segments(&self) -> bool {
        !(self.plain.is_empty() && self.callers.is_empty())
    }
}

/// A request for a private pool.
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
pub(crate) fn retain<D: Device>(blocks: &mut Blocks<D>, id: PrivateId, lender: Option<&Lender>) {
    blocks.private.entry(id).or_insert_with(|| PrivatePool::new(id, lender.cloned())).uses += 1;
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

/// Gives a private pool a segment of `bytes`, out of the inner pool.
pub(crate) fn grow<D: Device>(blocks: &mut Blocks<D>, request: Routed, bytes: u64) -> Result {
    let (address, block) = blocks.calling(|it| take(&it.lanes.for_segments, bytes as usize))?;
    let (range, shelf) = (address..address + block.bytes(), request.shelf());
    blocks.report_view(range.clone(), true);
    report_segment(blocks, request.pool, shelf, range.clone(), true);
    find(blocks, request.pool).map(|pool| pool.add(shelf, range, Holding::Own(block)))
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

/// Moves a lender's segment of `bytes` into a private pool. After an error the caller still has it.
pub(crate) fn add_borrowed<D: Device>(
    blocks: &mut Blocks<D>,
    request: Routed,
    segment: &mut Option<Borrowed>,
    bytes: u64,
) -> Result {
    let (pool, shelf) = (find(blocks, request.pool)?, request.shelf());
    let segment = segment.take().expect("the caller has one");
    let (range, is_budgeted) =
        (segment.address..segment.address + bytes, segment.lender.is_budgeted);
    pool.add(shelf, range.clone(), Holding::Borrowed(segment));
    count_borrowed(blocks, Action::Borrow, (request.pool, shelf), range, is_budgeted);
    Ok(())
}

fn count_borrowed<D: Device>(
    blocks: &mut Blocks<D>,
    action: Action,
    (pool, shelf): (PrivateId, Shelf),
    range: Range<u64>,
    is_budgeted: bool,
) {
    let (address, bytes, stream) = (range.start, range.end - range.start, shelf.stream.handle());
    let sign = if action == Action::Borrow { 1 } else { -1 };
    blocks.ledger.count_reserved(bytes, is_budgeted, sign);
    blocks.ledger.count_borrowed(bytes, is_budgeted, sign);
    blocks.ledger.watcher().inspect(|it| it.see(&Event { action, address, bytes, stream, pool }));
}

/// The private pools that have no use, so that no graph depends on their free segments.
pub(crate) fn unused<D: Device>(blocks: &Blocks<D>) -> impl Iterator<Item = PrivateId> {
    let is_unused = |(id, pool): &(&_, &PrivatePool<D>)| pool.uses <= blocks.routes.failures(**id);
    blocks.private.iter().filter(is_unused).map(|(&id, _)| id)
}

/// Takes the free segments of the unused private pools that `is_chosen`, and forgets the pools that
/// have no other segment.
///
/// A lender's segments go back at any time, as under PyTorch. The inner pool's go back only if their
/// private pool was already unused when the wait that has just finished began.
pub(crate) fn release_unused<D: Device>(
    blocks: &mut Blocks<D>,
    is_chosen: impl Fn(PrivateId) -> bool,
) -> Released {
    let idle = blocks.wait.as_ref().map(|wait| wait.idle_pools()).unwrap_or_default();
    let may_go =
        |id: &_| is_chosen(*id) && (blocks.private[id].is_borrowing() || idle.contains(id));
    let mut released = Released::default();
    for id in unused(blocks).filter(may_go).collect::<Vec<_>>() {
        let mut pool = blocks.private.remove(&id).expect("it has just been listed");
        for Segment { range, shelf, holding, .. } in pool.take_free_segments() {
            match holding {
                Holding::Own(_) => {
                    report_segment(blocks, id, shelf, range.clone(), false);
                    blocks.report_view(range, false);
                }
                Holding::Borrowed(borrowed) => {
                    let is_budgeted = borrowed.lender.is_budgeted;
                    count_borrowed(blocks, Action::Return, (id, shelf), range, is_budgeted);
                    if is_budgeted { &mut released.plain } else { &mut released.callers }
                        .push(borrowed);
                }
            }
        }
        if pool.uses > 0 || pool.segments().next().is_some() || id == PrivateId::NONE {
            blocks.private.insert(id, pool);
        } else {
            released.lenders.extend(pool.lender);
        }
    }
    blocks.returning += usize::from(!released.plain.is_empty());
    released
}
