//! The blocks that are freed while a thread waits for the device.
//!
//! A wait proves that the work queued before it has finished, so it covers only the blocks that were
//! freed before it began. Other threads go on meanwhile. If their frees went back to the lanes, the
//! lanes would hold memory that the wait covers mixed with memory that it does not. So such blocks are
//! *parked* until the waiting thread has taken what it came for, and are then freed as usual.
//!
//! A stream may have its own parked block again, as it may any block that it has freed. A thread that
//! allocates and frees in a loop therefore does not use up the pool during a long wait.

use rustc_hash::FxHashMap;

use crate::allocation::{Allocation, Memory};
use crate::device::Device;
use crate::lanes::Key;
use crate::private::PrivateId;

/// A wait for the device, from its start until its thread has acted on it.
pub(crate) struct Wait<D: Device> {
    /// By the lane that may have them again, and their size. Blocks that no lane may have are under `None`.
    parked: FxHashMap<Option<(Key, u64)>, Vec<Allocation<D>>>,
    /// The private pools that had no use when it began.
    unused_pools: Vec<PrivateId>,
    /// Whether the device has answered.
    pub(crate) is_over: bool,
}

impl<D: Device> Wait<D> {
    pub(crate) fn new(unused_pools: Vec<PrivateId>) -> Self {
        Self { parked: FxHashMap::default(), unused_pools, is_over: false }
    }

    /// The private pools whose free segments are known to have no work queued on them.
    pub(crate) fn idle_pools(&self) -> &[PrivateId] {
        if self.is_over { &self.unused_pools } else { &[] }
    }

    #[cold]
    pub(crate) fn park(&mut self, allocation: Allocation<D>) {
        let place = match allocation.memory {
            // A capture's block must pass through the inner pool, which ties it to the graph.
            Memory::Lane(_, key @ Key::Stream(_)) if allocation.holds.is_none() => {
                Some((key, allocation.size.bytes))
            }
            _ => None,
        };
        self.parked.entry(place).or_default().push(allocation);
    }

    /// Takes a parked block of just this size, which the lane of `key` has freed.
    pub(crate) fn unpark(&mut self, key: Key, bytes: u64) -> Option<Allocation<D>> {
        self.parked.get_mut(&Some((key, bytes)))?.pop()
    }

    pub(crate) fn parked(&self) -> impl Iterator<Item = &Allocation<D>> {
        self.parked.values().flatten()
    }

    pub(crate) fn into_parked(self) -> impl Iterator<Item = Allocation<D>> {
        self.parked.into_values().flatten()
    }
}
