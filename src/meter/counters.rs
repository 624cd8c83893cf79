//! The counters behind [`Stats`]. Any thread may read them, without a lock.

use super::Stats;
use crate::sync::Word;

/// A total of live bytes and its peak. Bytes that other threads free are counted apart, so that the
/// lane's own thread needs no locked instruction.
#[derive(Default)]
struct Gauge {
    /// How much may be added before there can be a new peak, whatever other threads have freed since.
    headroom: Word,
    /// The total and the headroom together.
    ceiling: Word,
}

impl Gauge {
    #[inline(always)]
    fn add(&self, bytes: u64) {
        self.headroom.bump(bytes.wrapping_neg());
    }

    fn total(&self) -> u64 {
        self.ceiling.get().wrapping_sub(self.headroom.get())
    }

    fn live(&self, freed_remotely: &Word) -> u64 {
        // Two counters read a moment apart can put the difference below zero.
        let freed = freed_remotely.get();
        self.total().wrapping_sub(freed).cast_signed().max(0).cast_unsigned()
    }

    fn raise(&self, peak: &Word, freed_remotely: &Word) {
        let (total, freed) = (self.total(), freed_remotely.get());
        let live = total.wrapping_sub(freed);
        peak.raise(live);
        self.headroom.set(peak.get() - live);
        self.ceiling.set(total.wrapping_add(peak.get() - live));
    }
}

/// What a lane counts under its claim or the pool's lock. The counts run on when its entry is reused.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LaneCounters {
    requested: Gauge,
    allocated: Gauge,
    allocations: Word,
    frees: Word,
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

/// What any thread counts of a lane.
#[derive(Default)]
#[repr(C)]
pub(crate) struct RemoteCounters {
    frees: Word,
    requested_bytes: Word,
    allocated_bytes: Word,
    /// The bytes in quarantine: for streams, then for graphs.
    quarantined_bytes: [Word; 2],
    peak_quarantined_bytes: [Word; 2],
}

impl RemoteCounters {
    pub(crate) fn count_free(&self, requested_bytes: u64, allocated_bytes: u64) {
        self.frees.add(1);
        self.requested_bytes.add(requested_bytes);
        self.allocated_bytes.add(allocated_bytes);
    }

    #[inline]
    pub(crate) fn count_quarantined(&self, for_graphs: bool, bytes: u64) {
        let kind = usize::from(for_graphs);
        self.quarantined_bytes[kind].add(bytes);
        self.peak_quarantined_bytes[kind].raise(self.quarantined_bytes[kind].get());
    }

    #[inline]
    pub(crate) fn count_released(&self, for_graphs: bool, bytes: u64) {
        self.quarantined_bytes[usize::from(for_graphs)].subtract(bytes);
    }
}

impl LaneCounters {
    #[inline(always)]
    pub(crate) fn count_allocation(
        &self,
        remote: &RemoteCounters,
        requested_bytes: u64,
        bytes: u64,
    ) {
        self.allocations.bump(1);
        self.largest_allocation_bytes.raise(requested_bytes);
        self.count_bytes(remote, requested_bytes, bytes);
    }

    #[inline(always)]
    pub(crate) fn count_bytes(&self, remote: &RemoteCounters, requested_bytes: u64, bytes: u64) {
        self.requested.add(requested_bytes);
        self.allocated.add(bytes);
        if (self.requested.headroom.get() | self.allocated.headroom.get()).cast_signed() < 0 {
            self.raise_peaks(remote);
        }
    }

    #[cold]
    #[inline(never)]
    fn raise_peaks(&self, remote: &RemoteCounters) {
        self.requested.raise(&self.peak_requested_bytes, &remote.requested_bytes);
        self.allocated.raise(&self.peak_allocated_bytes, &remote.allocated_bytes);
    }

    #[inline(always)]
    pub(crate) fn count_free(&self, requested_bytes: u64, bytes: u64) {
        self.frees.bump(1);
        self.requested.add(requested_bytes.wrapping_neg());
        self.allocated.add(bytes.wrapping_neg());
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
    pub(crate) fn stats(&self, remote: &RemoteCounters) -> Stats {
        let reserved_bytes = self.heap_bytes.get() + self.dedicated_bytes.get();
        let (graph_bytes, peak_graph_bytes) = match self.is_scratch.get() {
            0 => (remote.quarantined_bytes[1].get(), remote.peak_quarantined_bytes[1].get()),
            _ => (reserved_bytes, self.peak_reserved_bytes.get()),
        };
        Stats {
            requested_bytes: self.requested.live(&remote.requested_bytes),
            allocated_bytes: self.allocated.live(&remote.allocated_bytes),
            reserved_bytes,
            pending_bytes: remote.quarantined_bytes[0].get(),
            graph_bytes,
            peak_requested_bytes: self.peak_requested_bytes.get(),
            peak_allocated_bytes: self.peak_allocated_bytes.get(),
            peak_reserved_bytes: self.peak_reserved_bytes.get(),
            peak_pending_bytes: remote.peak_quarantined_bytes[0].get(),
            peak_graph_bytes,
            largest_allocation_bytes: self.largest_allocation_bytes.get(),
            largest_free_bytes: self.largest_free_bytes.get(),
            frees: self.frees.get() + remote.frees.get(),
            allocations: self.allocations.get(),
            misses: self.misses.get(),
            growths: self.growths.get(),
            page_moves: self.page_moves.get(),
            takes: self.steals.get(),
            failures: self.failures.get(),
            ..Stats::default()
        }
    }

    /// Restarts the peaks from the present figures. The caller holds the lane's claim.
    pub(crate) fn reset_peaks(&self, remote: &RemoteCounters) {
        for peak in
            [&self.peak_requested_bytes, &self.peak_allocated_bytes, &self.largest_allocation_bytes]
        {
            peak.set(0);
        }
        self.raise_peaks(remote);
        self.peak_reserved_bytes.set(self.heap_bytes.get() + self.dedicated_bytes.get());
        for (peak, bytes) in remote.peak_quarantined_bytes.iter().zip(&remote.quarantined_bytes) {
            peak.set(bytes.get());
        }
    }
}

/// What the pool publishes each time that its lock is released.
pub(crate) struct PoolFigures {
    pub(crate) reserved_bytes: u64,
    /// These two are for the time that the lock was held.
    pub(crate) peak_reserved_bytes: u64,
    pub(crate) growths: u64,
    pub(crate) child_bytes: u64,
    pub(crate) largest_unowned_bytes: u64,
    pub(crate) address_bytes: u64,
    pub(crate) pages_used: u64,
}

#[derive(Default)]
pub(crate) struct PoolCounters {
    reserved_bytes: Word,
    peak_reserved_bytes: Word,
    growths: Word,
    child_bytes: Word,
    largest_unowned_bytes: Word,
    address_bytes: Word,
    pages_used: Word,
    /// The pool's peaks as they stood when a lane's were last cleared for its entry's reuse.
    earlier_peaks: [Word; 5],
}

/// The counters of one lane.
type Lane<'a> = (&'a LaneCounters, &'a RemoteCounters);

impl PoolCounters {
    pub(crate) fn publish(&self, figures: &PoolFigures) {
        self.reserved_bytes.set(figures.reserved_bytes);
        self.peak_reserved_bytes.raise(figures.peak_reserved_bytes.max(figures.reserved_bytes));
        self.growths.bump(figures.growths);
        self.child_bytes.set(figures.child_bytes);
        self.largest_unowned_bytes.set(figures.largest_unowned_bytes);
        self.address_bytes.set(figures.address_bytes);
        self.pages_used.set(figures.pages_used);
    }

    /// Adds the pool-wide figures that a lane's statistics repeat.
    pub(crate) fn complete(&self, stats: Stats) -> Stats {
        let (child_bytes, pages_used) = (self.child_bytes.get(), self.pages_used.get());
        Stats { child_bytes, pages_used, address_bytes: self.address_bytes.get(), ..stats }
    }

    pub(crate) fn stats<'a>(&self, lanes: impl Iterator<Item = Lane<'a>>) -> Stats {
        let mut stats =
            Stats { largest_free_bytes: self.largest_unowned_bytes.get(), ..Stats::default() };
        lanes.for_each(|(own, remote)| stats.include(own.stats(remote)));
        let peak_reserved_bytes = self.peak_reserved_bytes.get();
        for (peak, earlier) in stats.peaks().into_iter().zip(&self.earlier_peaks) {
            *peak = earlier.get().max(*peak).min(peak_reserved_bytes);
        }
        let (reserved_bytes, growths) = (self.reserved_bytes.get(), self.growths.get());
        self.complete(Stats { reserved_bytes, peak_reserved_bytes, growths, ..stats })
    }

    /// Remembers the pool's peaks, before a lane's part of them is cleared.
    pub(crate) fn keep_peaks<'a>(&self, lanes: impl Iterator<Item = Lane<'a>>) {
        for (peak, earlier) in self.stats(lanes).peaks().into_iter().zip(&self.earlier_peaks) {
            earlier.set(*peak);
        }
    }

    pub(crate) fn reset_peaks(&self) {
        self.earlier_peaks.iter().for_each(|peak| peak.set(0));
        self.peak_reserved_bytes.set(self.reserved_bytes.get());
    }
}
