//! PyTorch's private pools: those of graphs, and `MemPool`.
//!
//! A private pool cuts blocks from segments, and keeps every segment for as long as it has a use. So
//! a graph's addresses stay valid whatever is freed, and a checkpoint can make them live again.
//!
//! The segments come from `cudaMalloc`, as under PyTorch's own allocator, because libraries depend on
//! that: vLLM's all-reduce takes IPC handles of graph memory, and torch_memory_saver replaces the symbol.
//! A `MemPool` may bring an allocator of its own instead. Only a fixed or managed pool supplies the
//! segments itself.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cupool::MIB;
use rustc_hash::FxHashMap;

use crate::device::Device;
use crate::holes::Holes;
use crate::lanes::{Block, Name};
use crate::ledger::{Gauges, is_small};

/// Segments are multiples of this.
const SEGMENT_BYTES: u64 = 2 * MIB;

/// PyTorch's `MempoolId_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct PrivateId(pub u64, pub u64);

impl PrivateId {
    /// Stands for the memory that PyTorch counts in no private pool. The private pool with this id
    /// serves ordinary tensors while expandable segments are turned off.
    pub const NONE: Self = Self(0, 0);
}

/// `cudaMalloc` or a caller's allocator, which gives a private pool its segments. No lock is held when
/// it is called.
pub trait Source: Send + Sync {
    /// A segment's address, or `None` if there is no memory.
    fn allocate(&self, bytes: u64) -> Option<u64>;

    /// Takes back a segment. Work may still be queued on it, which `cudaFree` waits for.
    fn free(&self, address: u64);
}

/// Where a private pool gets its segments, if not from the inner pool.
#[derive(Clone)]
pub(crate) struct Lender {
    pub(crate) source: Arc<dyn Source>,
    /// Whether its segments count toward the budget, as those of `cudaMalloc` do.
    pub(crate) is_budgeted: bool,
}

/// A segment from a lender, to which a drop returns it.
pub(crate) struct Borrowed {
    pub(crate) lender: Lender,
    pub(crate) address: u64,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.lender.source.free(self.address);
    }
}

/// What keeps a segment's memory.
pub(crate) enum Holding<D: Device> {
    Own(#[expect(dead_code, reason = "it is held for its drop")] Block<D>),
    Borrowed(Borrowed),
}

/// The part of a private pool that serves one stream's blocks of one class of size. As in PyTorch,
/// the stream is known by its handle, which is all that CUDA tells during a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shelf {
    pub(crate) stream: Name,
    pub(crate) is_small: bool,
}

impl Shelf {
    pub(crate) fn new(stream: Name, bytes: u64) -> Self {
        Self { stream, is_small: is_small(bytes) }
    }
}

pub(crate) struct Segment<D: Device> {
    pub(crate) range: Range<u64>,
    pub(crate) shelf: Shelf,
    /// Segments are numbered in the order of their making.
    pub(crate) number: u32,
    pub(crate) holding: Holding<D>,
}

/// Where a private pool's block lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) pool: PrivateId,
    pub(crate) shelf: Shelf,
    /// Its segment's number.
    pub(crate) segment: u32,
}

pub(crate) struct PrivatePool<D: Device> {
    id: PrivateId,
    /// Its `MemPool`, graphs and routes.
    pub(crate) uses: u32,
    pub(crate) lender: Option<Lender>,
    /// Whether other allocations may have its holes when memory has run out.
    pub(crate) is_last_resort: bool,
    /// Whether a block has a segment to itself.
    pub(crate) never_splits: bool,
    /// Is replaced when it loses a segment, which ends its checkpoints.
    pub(crate) layout: Arc<()>,
    pub(crate) reserved_bytes: Gauges,
    holes: FxHashMap<Shelf, Holes>,
    /// By their ends.
    segments: BTreeMap<u64, Segment<D>>,
    made: u32,
}

impl<D: Device> PrivatePool<D> {
    pub(crate) fn new(id: PrivateId, lender: Option<Lender>) -> Self {
        Self {
            id,
            uses: 0,
            lender,
            is_last_resort: false,
            never_splits: false,
            layout: Arc::default(),
            reserved_bytes: Gauges::default(),
            holes: FxHashMap::default(),
            segments: BTreeMap::new(),
            made: 0,
        }
    }

    pub(crate) fn is_borrowing(&self) -> bool {
        self.lender.is_some()
    }

    /// In address order.
    pub(crate) fn segments(&self) -> impl Iterator<Item = &Segment<D>> {
        self.segments.values()
    }

    /// The segment that has `address`.
    pub(crate) fn segment_at(&self, address: u64) -> Option<&Segment<D>> {
        let (_, segment) = self.segments.range(address + 1..).next()?;
        segment.range.contains(&address).then_some(segment)
    }

    /// Takes a block of at least `bytes` from the memory that it has.
    pub(crate) fn take(&mut self, shelf: Shelf, bytes: u64) -> Option<(Range<u64>, Place)> {
        let hole = self.holes.get(&shelf)?.best_fit(bytes)?;
        let range = if self.never_splits { hole } else { hole.start..hole.start + bytes };
        self.take_at(shelf, &range).map(|place| (range, place))
    }

    /// Takes just these addresses, if they are free.
    pub(crate) fn take_at(&mut self, shelf: Shelf, range: &Range<u64>) -> Option<Place> {
        let segment = self.holes.get_mut(&shelf)?.take(range)?;
        Some(Place { pool: self.id, shelf, segment })
    }

    pub(crate) fn give(&mut self, Place { shelf, segment, .. }: Place, range: Range<u64>) {
        self.holes.entry(shelf).or_default().give(range, segment);
    }

    /// The size of a new segment for a block of `bytes`. A lender is asked for the sizes that PyTorch
    /// would ask for.
    pub(crate) fn segment_bytes(&self, bytes: u64) -> u64 {
        if self.is_borrowing() && !is_small(bytes) && bytes < 10 * MIB {
            return 20 * MIB;
        }
        bytes.checked_next_multiple_of(SEGMENT_BYTES).unwrap_or(bytes)
    }

    pub(crate) fn add(&mut self, shelf: Shelf, range: Range<u64>, holding: Holding<D>) {
        let number = self.made;
        self.made += 1;
        self.reserved_bytes.add(shelf.is_small, (range.end - range.start) as i64);
        self.holes.entry(shelf).or_default().give(range.clone(), number);
        self.segments.insert(range.end, Segment { range, shelf, number, holding });
    }

    /// Gives up the segments that are wholly free.
    pub(crate) fn take_free_segments(&mut self) -> Vec<Segment<D>> {
        let mut taken = Vec::new();
        for (end, segment) in std::mem::take(&mut self.segments) {
            let Segment { ref range, shelf, .. } = segment;
            if self.take_at(shelf, range).is_some() {
                self.reserved_bytes.add(shelf.is_small, -((range.end - range.start) as i64));
                self.layout = Arc::default();
                taken.push(segment);
            } else {
                self.segments.insert(end, segment);
            }
        }
        taken
    }
}
