//! PyTorch's private pools: those of graphs, and `MemPool`.
//!
//! A private pool cuts blocks from segments, and keeps every segment for as long as it has a use. So
//! a graph's addresses stay valid whatever is freed, and a checkpoint can make them live again.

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
    /// Stands for the memory that is in no private pool.
    pub const NONE: Self = Self(0, 0);
}

/// A caller's allocator, which gives a private pool its segments. No lock is held when it is called.
pub trait Source: Send + Sync {
    /// A segment's address, or `None` if there is no memory.
    fn allocate(&self, bytes: u64) -> Option<u64>;

    /// Takes back a segment, on which no work is queued.
    fn free(&self, address: u64);
}

/// A segment from a caller's allocator, to which a drop returns it.
pub(crate) struct Borrowed {
    pub(crate) source: Arc<dyn Source>,
    pub(crate) address: u64,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.source.free(self.address);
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
    /// Segments are numbered in the order of their making. This is its run's first.
    pub(crate) run: u32,
    pub(crate) holding: Holding<D>,
}

/// Where a private pool's block lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) pool: PrivateId,
    pub(crate) shelf: Shelf,
    pub(crate) run: u32,
}

#[derive(Default)]
struct Stock {
    holes: Holes,
    /// Where the newest segment ends.
    top: u64,
}

pub(crate) struct PrivatePool<D: Device> {
    id: PrivateId,
    /// Its `MemPool`, graphs and routes.
    pub(crate) uses: u32,
    pub(crate) source: Option<Arc<dyn Source>>,
    /// Whether other allocations may have its holes when memory has run out.
    pub(crate) is_last_resort: bool,
    /// Whether a block has a segment to itself.
    pub(crate) never_splits: bool,
    /// Is replaced when it loses a segment, which ends its checkpoints.
    pub(crate) layout: Arc<()>,
    pub(crate) reserved_bytes: Gauges,
    stocks: FxHashMap<Shelf, Stock>,
    /// By their ends.
    segments: BTreeMap<u64, Segment<D>>,
    made: u32,
}

impl<D: Device> PrivatePool<D> {
    pub(crate) fn new(id: PrivateId, source: Option<Arc<dyn Source>>) -> Self {
        Self {
            id,
            uses: 0,
            source,
            is_last_resort: false,
            never_splits: false,
            layout: Arc::default(),
            reserved_bytes: Gauges::default(),
            stocks: FxHashMap::default(),
            segments: BTreeMap::new(),
            made: 0,
        }
    }

    pub(crate) fn is_borrowing(&self) -> bool {
        self.source.is_some()
    }

    /// In address order.
    pub(crate) fn segments(&self) -> impl Iterator<Item = &Segment<D>> {
        self.segments.values()
    }

    /// Takes a block of at least `bytes` from the memory that it has.
    pub(crate) fn take(&mut self, shelf: Shelf, bytes: u64) -> Option<(Range<u64>, Place)> {
        let hole = self.stocks.get(&shelf)?.holes.best_fit(bytes)?;
        let range = if self.never_splits { hole } else { hole.start..hole.start + bytes };
        self.take_at(shelf, &range).map(|place| (range, place))
    }

    /// Takes just these addresses, if they are free.
    pub(crate) fn take_at(&mut self, shelf: Shelf, range: &Range<u64>) -> Option<Place> {
        let run = self.stocks.get_mut(&shelf)?.holes.take(range)?;
        Some(Place { pool: self.id, shelf, run })
    }

    pub(crate) fn give(&mut self, Place { shelf, run, .. }: Place, range: Range<u64>) {
        self.stocks.entry(shelf).or_default().holes.give(range, run);
    }

    /// The size of a new segment for a block of `bytes`. A caller's allocator is asked for the
    /// sizes that PyTorch would ask for.
    pub(crate) fn segment_bytes(&self, bytes: u64) -> u64 {
        if self.is_borrowing() && !is_small(bytes) && bytes < 10 * MIB {
            return 20 * MIB;
        }
        bytes.checked_next_multiple_of(SEGMENT_BYTES).unwrap_or(bytes)
    }

    /// The address and size of a segment that would lengthen the shelf's last hole to `bytes`.
    pub(crate) fn extension(&self, shelf: Shelf, bytes: u64) -> Option<(u64, u64)> {
        let Stock { holes, top } = self.stocks.get(&shelf).filter(|_| !self.never_splits)?;
        let (hole, _) = holes.around(top - 1).filter(|(hole, _)| hole.end == *top)?;
        Some((*top, self.segment_bytes(bytes - (top - hole.start))))
    }

    /// Adds a segment. If it `may_join`, and begins where one of its shelf ends, they form one run.
    pub(crate) fn add(
        &mut self,
        shelf: Shelf,
        range: Range<u64>,
        holding: Holding<D>,
        may_join: bool,
    ) {
        let before = self.segments.get(&range.start).filter(|it| it.shelf == shelf);
        let run = before.filter(|_| may_join && !self.never_splits).map_or(self.made, |it| it.run);
        self.made += 1;
        self.reserved_bytes.add(shelf.is_small, (range.end - range.start) as i64);
        let stock = self.stocks.entry(shelf).or_default();
        stock.holes.give(range.clone(), run);
        stock.top = range.end;
        self.segments.insert(range.end, Segment { range, shelf, run, holding });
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
