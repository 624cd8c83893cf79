//! The counters behind [`Stats`]. Any thread may read them, without a lock.

use super::Stats;
use crate::sync::Word;

/// Buffers, and their bytes as requested and as allocated.
#[derive(Default)]
struct Totals {
    buffers: Word,
    requested_bytes: Word,
    allocated_bytes: Word,
}

/// One lane's counts, which run on when its entry is reused. They are written under the lane's claim
/// or the pool's lock, but for the first three fields and `failures`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LaneCounters {
    /// Remote frees are counted apart, so that the lane's own thread needs no locked instruction.
    freed_remotely: Totals,
    /// The bytes in quarantine: for streams, then for graphs.
    quarantined_bytes: [Word; 2],
    peak_quarantined_bytes: [Word; 2],
    /// Keeps what other threads write off the cache lines of the warm path.
    _padding: [u64; 8],
    /// The buffers ever allocated, and the bytes that are live or were freed remotely.
    allocated: Totals,
    frees: Word,
    /// No more than what can be allocated before there is a new peak. It may fall below zero.
    headroom_bytes: Word,
    largest_allocation_bytes: Word,
    peak_requested_bytes: Word,
    peak_allocated_bytes: Word,
    heap_bytes: Word,
    dedicated_bytes: Word,
    peak_reserved_bytes: Word,
    largest_free_bytes: Word,
    /// One if all its memory is kept for graphs.
    is_scratch: Word,
    misses: Word,
    growths: Word,
    page_moves: Word,
    steals: Word,
    failures: Word,
}

impl LaneCounters {
    #[inline(always)]
    pub(crate) fn count_allocation(&self, requested_bytes: u64, bytes: u64) {
        self.allocated.buffers.bump(1);
        self.largest_allocation_bytes.raise(requested_bytes);
        self.allocated.requested_bytes.bump(requested_bytes);
        self.allocated.allocated_bytes.bump(bytes);
        self.headroom_bytes.bump(bytes.wrapping_neg());
        if self.headroom_bytes.get().cast_signed() < 0 {
            self.raise_peaks();
        }
    }

    /// Counts a change in the size of a live buffer.
    pub(crate) fn count_growth(&self, requested_bytes: u64, bytes: u64) {
        self.allocated.requested_bytes.bump(requested_bytes);
        self.allocated.allocated_bytes.bump(bytes);
        self.raise_peaks();
    }

    /// The live bytes, as requested and as allocated.
    fn live_bytes(&self) -> [u64; 2] {
        // Two counters read a moment apart can put their difference below zero.
        let live =
            |freed: u64, all: u64| all.wrapping_sub(freed).cast_signed().max(0).cast_unsigned();
        let (freed, all) = (&self.freed_remotely, &self.allocated);
        [
            live(freed.requested_bytes.get(), all.requested_bytes.get()),
            live(freed.allocated_bytes.get(), all.allocated_bytes.get()),
        ]
    }

    #[cold]
    #[inline(never)]
    fn raise_peaks(&self) {
        let [requested_bytes, bytes] = self.live_bytes();
        let headroom = |peak: &Word, live_bytes| {
            peak.raise(live_bytes);
            peak.get() - live_bytes
        };
        let requested_headroom = headroom(&self.peak_requested_bytes, requested_bytes);
        self.headroom_bytes
            .set(headroom(&self.peak_allocated_bytes, bytes).min(requested_headroom));
    }

    #[inline(always)]
    pub(crate) fn count_free(&self, requested_bytes: u64, bytes: u64) {
        self.frees.bump(1);
        self.allocated.requested_bytes.bump(requested_bytes.wrapping_neg());
        self.allocated.allocated_bytes.bump(bytes.wrapping_neg());
        self.headroom_bytes.bump(requested_bytes);
    }

    pub(crate) fn count_remote_free(&self, requested_bytes: u64, bytes: u64) {
        self.freed_remotely.buffers.add(1);
        self.freed_remotely.requested_bytes.add(requested_bytes);
        self.freed_remotely.allocated_bytes.add(bytes);
    }

    #[inline]
    pub(crate) fn count_quarantined(&self, for_graphs: bool, bytes: u64) {
        let kind = usize::from(for_graphs);
        self.quarantined_bytes[kind].add(bytes);
        self.peak_quarantined_bytes[kind].raise_shared(self.quarantined_bytes[kind].get());
    }

    #[inline]
    pub(crate) fn count_released(&self, for_graphs: bool, bytes: u64) {
        self.quarantined_bytes[usize::from(for_graphs)].subtract(bytes);
    }

    pub(crate) fn set_heaps(&self, owned_bytes: u64, largest_free_bytes: u64) {
        self.heap_bytes.set(owned_bytes);
        self.largest_free_bytes.set(largest_free_bytes);
        self.peak_reserved_bytes.raise(owned_bytes + self.dedicated_bytes.get());
    }

    pub(crate) fn set_dedicated_bytes(&self, bytes: u64) {
        self.dedicated_bytes.set(bytes);
    }

    pub(crate) fn set_scratch(&self, is_scratch: bool) {
        if is_scratch {
            self.peak_reserved_bytes.set(0);
        } else if self.is_scratch.get() != 0 {
            self.peak_quarantined_bytes[1].raise_shared(self.peak_reserved_bytes.get());
        }
        self.is_scratch.set(is_scratch.into());
    }

    pub(crate) fn count_miss(&self) {
        self.misses.bump(1);
    }

    pub(crate) fn count_driver_work(&self, growths: u64, page_moves: u64) {
        self.growths.bump(growths);
        self.page_moves.bump(page_moves);
    }

    pub(crate) fn count_steal(&self) {
        self.steals.bump(1);
    }

    pub(crate) fn count_failure(&self) {
        self.failures.add(1);
    }

    /// The lane's own figures, with the pool-wide ones left at zero.
    pub(crate) fn stats(&self) -> Stats {
        // A reader that is held up between two counters reads too much, and seldom twice in a row.
        let [requested_bytes, allocated_bytes] = self.live_bytes().min(self.live_bytes());
        let reserved_bytes = self.heap_bytes.get() + self.dedicated_bytes.get();
        // All that a scratch lane has stays with its graphs, whatever work finishes.
        let ([pending_bytes, graph_bytes], peak_graph_bytes) = match self.is_scratch.get() {
            0 => (
                self.quarantined_bytes.each_ref().map(Word::get),
                self.peak_quarantined_bytes[1].get(),
            ),
            _ => (
                [0, reserved_bytes],
                self.peak_reserved_bytes.get().max(self.peak_quarantined_bytes[1].get()),
            ),
        };
        Stats {
            requested_bytes,
            allocated_bytes,
            reserved_bytes,
            pending_bytes,
            graph_bytes,
            peak_requested_bytes: self.peak_requested_bytes.get(),
            peak_allocated_bytes: self.peak_allocated_bytes.get(),
            peak_reserved_bytes: self.peak_reserved_bytes.get(),
            peak_pending_bytes: self.peak_quarantined_bytes[0].get(),
            peak_graph_bytes,
            largest_allocation_bytes: self.largest_allocation_bytes.get(),
            largest_free_bytes: self.largest_free_bytes.get(),
            frees: self.frees.get() + self.freed_remotely.buffers.get(),
            allocations: self.allocated.buffers.get(),
            misses: self.misses.get(),
            growths: self.growths.get(),
            page_moves: self.page_moves.get(),
            takes: self.steals.get(),
            failures: self.failures.get(),
            ..Stats::default()
        }
    }

    /// Restarts the peaks from the present figures. The caller holds the lane's claim.
    pub(crate) fn reset_peaks(&self) {
        let [requested_bytes, bytes] = self.live_bytes();
        self.peak_requested_bytes.set(requested_bytes);
        self.peak_allocated_bytes.set(bytes);
        self.headroom_bytes.set(0);
        self.largest_allocation_bytes.set(0);
        self.peak_reserved_bytes.set(self.heap_bytes.get() + self.dedicated_bytes.get());
        for (peak, bytes) in self.peak_quarantined_bytes.iter().zip(&self.quarantined_bytes) {
            peak.set(bytes.get());
        }
    }
}

#[derive(Default)]
pub(crate) struct PoolCounters {
    reserved_bytes: Word,
    peak_reserved_bytes: Word,
    sleeping_bytes: Word,
    growths: Word,
    child_bytes: Word,
    largest_unowned_bytes: Word,
    address_bytes: Word,
    pages_used: Word,
    /// The pool's peaks as they stood when a lane's were last cleared for its entry's reuse.
    earlier_peaks: [Word; 5],
}

impl PoolCounters {
    /// These two publish what one hold of the pool's lock has left behind.
    pub(crate) fn set_reserved(
        &self,
        (bytes, sleeping_bytes): (u64, u64),
        peak_bytes: u64,
        growths: u64,
        child_bytes: u64,
    ) {
        self.reserved_bytes.set(bytes);
        self.sleeping_bytes.set(sleeping_bytes);
        self.peak_reserved_bytes.raise(peak_bytes.max(bytes));
        self.growths.bump(growths);
        self.child_bytes.set(child_bytes);
    }

    pub(crate) fn set_layout(
        &self,
        largest_unowned_bytes: u64,
        address_bytes: u64,
        pages_used: u64,
    ) {
        self.largest_unowned_bytes.set(largest_unowned_bytes);
        self.address_bytes.set(address_bytes);
        self.pages_used.set(pages_used);
    }

    /// Adds the pool-wide figures that a lane's statistics repeat.
    pub(crate) fn complete(&self, stats: Stats) -> Stats {
        let (child_bytes, pages_used) = (self.child_bytes.get(), self.pages_used.get());
        Stats { child_bytes, pages_used, address_bytes: self.address_bytes.get(), ..stats }
    }

    pub(crate) fn stats<'a>(&self, lanes: impl Iterator<Item = &'a LaneCounters>) -> Stats {
        let largest_free_bytes = self.largest_unowned_bytes.get();
        let mut stats = Stats { largest_free_bytes, ..Stats::default() };
        lanes.for_each(|lane| stats.include(lane.stats()));
        let peak_reserved_bytes = self.peak_reserved_bytes.get();
        for (peak, earlier) in stats.peaks().into_iter().zip(&self.earlier_peaks) {
            *peak = earlier.get().max(*peak).min(peak_reserved_bytes);
        }
        let (reserved_bytes, growths) = (self.reserved_bytes.get(), self.growths.get());
        let sleeping_bytes = self.sleeping_bytes.get();
        self.complete(Stats {
            reserved_bytes,
            sleeping_bytes,
            peak_reserved_bytes,
            growths,
            ..stats
        })
    }

    /// Remembers the pool's peaks, before a lane's part of them is cleared.
    pub(crate) fn keep_peaks<'a>(&self, lanes: impl Iterator<Item = &'a LaneCounters>) {
        for (peak, earlier) in self.stats(lanes).peaks().into_iter().zip(&self.earlier_peaks) {
            earlier.set(*peak);
        }
    }

    pub(crate) fn reset_peaks(&self) {
        self.earlier_peaks.iter().for_each(|peak| peak.set(0));
        self.peak_reserved_bytes.set(self.reserved_bytes.get());
    }
}
