//! A pool's figures and events, in the terms of PyTorch's statistics and traces.

use std::ops::Range;
use std::sync::Arc;

use cupool::MIB;

use crate::private::PrivateId;

/// Whether PyTorch counts a block of this size as small.
pub(crate) fn is_small(bytes: u64) -> bool {
    bytes <= MIB
}

/// One quantity over time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Gauge {
    /// Its value.
    pub current: i64,
    /// Its highest value.
    pub peak: i64,
    /// The sum of its rises.
    pub rises: i64,
    /// The sum of its falls.
    pub falls: i64,
}

impl Gauge {
    #[inline(always)]
    fn add(&mut self, change: i64) {
        self.current += change;
        if change > 0 {
            self.peak = self.peak.max(self.current);
            self.rises += change;
        } else {
            self.falls -= change;
        }
    }
}

/// One quantity, by the size of block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Gauges {
    pub all: Gauge,
    pub small: Gauge,
    pub large: Gauge,
}

impl Gauges {
    #[inline(always)]
    pub(crate) fn add(&mut self, is_small: bool, change: i64) {
        self.all.add(change);
        if is_small { &mut self.small } else { &mut self.large }.add(change);
    }

    /// The same, once all of the quantity has gone.
    pub(crate) fn emptied(mut self) -> Self {
        self.add(true, -self.small.current);
        self.add(false, -self.large.current);
        self
    }

    pub(crate) fn reset(&mut self, what: Reset) {
        for gauge in [&mut self.all, &mut self.small, &mut self.large] {
            match what {
                Reset::Peaks => gauge.peak = gauge.current,
                Reset::Sums => (gauge.rises, gauge.falls) = (0, 0),
            }
        }
    }
}

/// What to start again from now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Reset {
    Peaks,
    Sums,
}

/// What PyTorch's `DeviceStats` is made from. A block is *active* until it can be reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    /// Live blocks.
    pub allocated: Gauges,
    /// Their size.
    pub allocated_bytes: Gauges,
    /// Active blocks.
    pub active: Gauges,
    /// Their size.
    pub active_bytes: Gauges,
    /// Their size as it was asked for.
    pub requested_bytes: Gauges,
    /// The pages and segments that the pool has from the driver, or from a caller's allocator.
    pub segments: Gauges,
    /// Their size. A page serves blocks of any size, so only what small blocks fill counts as small.
    pub reserved_bytes: Gauges,
    /// Allocations that met a shortage at their first try.
    pub retries: i64,
    /// Allocations that failed for want of memory.
    pub exhaustions: i64,
    /// Waits for the device.
    pub waits: i64,
}

impl Usage {
    /// Keeps the small blocks' share within the reserved bytes, which a sleeping pool's blocks exceed.
    pub(crate) fn within_reserved(mut self) -> Self {
        let Gauges { small, large, .. } = &mut self.reserved_bytes;
        let excess_bytes = (-large.current).max(0);
        small.add(-excess_bytes);
        large.add(excess_bytes);
        self
    }
}

/// What has happened to a range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Action {
    /// It has become a live block.
    Allocate,
    /// The block has been freed.
    Free,
    /// The block has stopped being active.
    Complete,
    /// `cudaMalloc` or a caller's allocator has given it, as a segment.
    Borrow,
    /// That segment is about to go back.
    Return,
    /// The pool's memory has come to be there: by growth, by a wake, or into or out of a view or a
    /// private pool.
    Map,
    /// The pool's memory is no longer there.
    Unmap,
}

/// One step of a pool's history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Event {
    pub action: Action,
    pub address: u64,
    /// For a block, the size that was asked for.
    pub bytes: u64,
    pub stream: u64,
    pub pool: PrivateId,
}

impl Event {
    pub(crate) fn mapping(is_gain: bool, Range { start, end }: Range<u64>) -> Self {
        let action = if is_gain { Action::Map } else { Action::Unmap };
        Self { action, address: start, bytes: end - start, stream: 0, pool: PrivateId::NONE }
    }
}

/// Is told of a pool's events, in order. It is called under the pool's lock.
pub trait Observer: Send + Sync {
    /// Whether it wants them just now.
    fn is_watching(&self) -> bool;

    /// Takes one.
    fn see(&self, event: &Event);
}

/// How large a block is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub(crate) bytes: u64,
    pub(crate) requested_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) usage: Usage,
    /// These are what `Statistics` has beyond that, and no reset clears them.
    pub(crate) allocations: u64,
    pub(crate) live_requested_bytes: u64,
    pub(crate) failures: u64,
    /// The size of the segments from `cudaMalloc`, and of those that are being asked for.
    pub(crate) plain_bytes: u64,
    /// The same for callers' allocators.
    pub(crate) callers_bytes: u64,
    /// The reserved bytes that count toward the budget, which are all but those of callers' allocators.
    pub(crate) budgeted_bytes: Gauge,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

impl Ledger {
    /// The observer, if it is watching.
    #[inline]
    pub(crate) fn watcher(&self) -> Option<&dyn Observer> {
        self.observer.as_deref().filter(|observer| observer.is_watching())
    }

    /// Counts a block as live, or with a `sign` of -1 as no longer so.
    #[inline(always)]
    pub(crate) fn count_live(&mut self, Size { bytes, requested_bytes }: Size, sign: i64) {
        self.usage.allocated.add(is_small(bytes), sign);
        self.usage.allocated_bytes.add(is_small(bytes), sign * bytes as i64);
        self.allocations += u64::from(sign > 0);
        self.live_requested_bytes =
            self.live_requested_bytes.wrapping_add_signed(sign * requested_bytes as i64);
    }

    /// The same for an active block.
    #[inline(always)]
    pub(crate) fn count_active(&mut self, Size { bytes, requested_bytes }: Size, sign: i64) {
        let (usage, is_small, bytes) = (&mut self.usage, is_small(bytes), sign * bytes as i64);
        usage.active.add(is_small, sign);
        usage.active_bytes.add(is_small, bytes);
        usage.requested_bytes.add(is_small, sign * requested_bytes as i64);
        if is_small {
            usage.reserved_bytes.small.add(bytes);
            usage.reserved_bytes.large.add(-bytes);
        }
    }

    /// The same for a page or a segment.
    pub(crate) fn count_reserved(&mut self, bytes: u64, is_budgeted: bool, sign: i64) {
        self.budgeted_bytes.add(i64::from(is_budgeted) * sign * bytes as i64);
        self.usage.segments.add(false, sign);
        self.usage.reserved_bytes.add(false, sign * bytes as i64);
    }

    /// Counts a segment from outside the inner pool toward the limits, or with -1 takes it off.
    pub(crate) fn count_borrowed(&mut self, bytes: u64, is_budgeted: bool, sign: i64) {
        let total = if is_budgeted { &mut self.plain_bytes } else { &mut self.callers_bytes };
        *total = total.wrapping_add_signed(sign * bytes as i64);
    }

    pub(crate) fn reset(&mut self, what: Reset) {
        let usage = &mut self.usage;
        for gauges in [
            &mut usage.allocated,
            &mut usage.allocated_bytes,
            &mut usage.active,
            &mut usage.active_bytes,
            &mut usage.requested_bytes,
            &mut usage.segments,
            &mut usage.reserved_bytes,
        ] {
            gauges.reset(what);
        }
        match what {
            Reset::Peaks => self.budgeted_bytes.peak = self.budgeted_bytes.current,
            Reset::Sums => (usage.retries, usage.exhaustions, usage.waits) = (0, 0, 0),
        }
    }
}
