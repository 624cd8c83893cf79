//! A pool's memory as PyTorch's snapshots divide it: into segments of one stream, filled by blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use cupool_capi::Result;
use rustc_hash::FxHashSet;

use crate::allocation::Allocation;
use crate::blocks::Blocks;
use crate::device::Device;
use crate::private::{Holding, PrivateId};

/// What the blocks of one segment have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Owner {
    /// The stream that may reuse its free memory. Memory that any stream may have counts as stream 0's.
    pub stream: u64,
    /// Its private pool, if it has one.
    pub pool: PrivateId,
    /// Its place in the order in which that pool got its segments.
    pub number: u32,
    /// Whether it serves only small blocks.
    pub is_small: bool,
    /// Whether it is from `cudaMalloc` or a caller's allocator.
    pub is_borrowed: bool,
}

impl Owner {
    fn stream(stream: u64) -> Self {
        Self { stream, pool: PrivateId::NONE, number: 0, is_small: false, is_borrowed: false }
    }
}

/// A block, or the free memory between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Piece {
    pub address: u64,
    pub bytes: u64,
    pub requested_bytes: u64,
    pub owner: Owner,
    pub starts_segment: bool,
    pub is_live: bool,
    pub is_active: bool,
}

/// Every reserved byte once, in address order. What a view's block shows is at the view's address.
/// A sleeping pool has only the segments of `cudaMalloc` and of callers' allocators.
pub(crate) fn pieces<D: Device>(blocks: &Blocks<D>) -> Result<Vec<Piece>> {
    let active: BTreeMap<_, _> = blocks.active().map(|it| (it.address, it)).collect();
    let mut pieces = Vec::new();
    for (segment, owner) in segments(blocks, &active)? {
        let mut push = |range: Range<u64>, allocation: Option<&Allocation<D>>| {
            pieces.extend((!range.is_empty()).then(|| Piece {
                address: range.start,
                bytes: range.end - range.start,
                requested_bytes: allocation.map_or(0, |it| it.size.requested_bytes),
                owner,
                starts_segment: range.start == segment.start,
                is_live: blocks.live.contains_key(&range.start),
                is_active: allocation.is_some(),
            }));
        };
        let mut end = segment.start;
        for (_, allocation) in active.range(segment.clone()) {
            push(end..allocation.address, None);
            push(allocation.range(), Some(allocation));
            end = allocation.range().end;
        }
        push(end..segment.end, None);
    }
    Ok(pieces)
}

fn segments<D: Device>(
    blocks: &Blocks<D>,
    active: &BTreeMap<u64, &Allocation<D>>,
) -> Result<Vec<(Range<u64>, Owner)>> {
    let mut areas = Vec::new();
    for (&pool, private) in &blocks.private {
        areas.extend(private.segments().map(|segment| {
            let (stream, is_small) = (segment.shelf.stream.handle(), segment.shelf.is_small);
            let is_borrowed = matches!(segment.holding, Holding::Borrowed(_));
            (
                segment.range.clone(),
                Owner { stream, pool, number: segment.number, is_small, is_borrowed },
            )
        }));
    }
    let private: FxHashSet<_> = areas.iter().map(|(range, _)| range.start).collect();
    let (dump, handles) = (blocks.pool.dump()?, blocks.lanes.handles());
    let mappings = blocks.pool.driver().mappings();
    for block in dump.blocks.iter().filter(|block| !private.contains(&block.address)) {
        let range = block.address..block.address + block.bytes;
        if let Some(allocation) = active.get(&block.address) {
            areas.push((range, Owner::stream(allocation.home.handle())));
            continue;
        }
        let stream = block.stream.and_then(|proxy| handles.get(&proxy)).copied().unwrap_or(0);
        let mut parts = mappings.parts(range.clone());
        parts.extend(parts.is_empty().then_some(range));
        areas.extend(parts.into_iter().map(|part| (part, Owner::stream(stream))));
    }
    if blocks.pool.is_asleep() {
        areas.retain(|(_, owner)| owner.is_borrowed);
    }
    areas.sort_unstable_by_key(|(range, _)| range.start);
    areas.dedup_by(|(next, next_owner), (run, owner)| {
        (run.end == next.start && owner == next_owner).then(|| run.end = next.end).is_some()
    });
    Ok(areas)
}
