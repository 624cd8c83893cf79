//! The blocks that are freed while a thread waits for the device.
//!
//! A wait proves that the work queued before it has finished, so it covers only the blocks that were
//! freed before it began. Other threads go on meanwhile. If their frees went back to the lanes, the
//! lanes would hold memory that the wait covers mixed with memory that it does not. So such blocks are
//! *parked* until the waiting thread has taken what it came for, and are then freed as usual.
//!
//! A stream may have its own parked block again for a request of about that size, as it may any block
//! that it has freed. So a thread that allocates and frees the same sizes in a loop does not grow the
//! pool during a long wait. Parked blocks are not split or merged, so ever larger sizes do.

use std::collections::BTreeMap;

use crate::allocation::{Allocation, Memory};
use crate::device::Device;
use crate::lanes::Key;
use crate::private::PrivateId;

/// A wait for the device, from its start until its thread has acted on it.
pub(crate) struct Wait<D: Device> {
    /// The blocks that their own stream may reuse during the wait, by its id, their size and their address.
    reusable: BTreeMap<(u64, u64, u64), Allocation<D>>,
    others: Vec<Allocation<D>>,
    /// The private pools that had no use when it began.
    unused_pools: Vec<PrivateId>,
    /// Whether the device has answered.
    pub(crate) is_over: bool,
}

impl<D: Device> Wait<D> {
    pub(crate) fn new(unused_pools: Vec<PrivateId>) -> Self {
        Self { reusable: BTreeMap::new(), others: Vec::new(), unused_pools, is_over: false }
    }

    /// The private pools whose free segments are known to have no work queued on them.
    pub(crate) fn idle_pools(&self) -> &[PrivateId] {
        if self.is_over { &self.unused_pools } else { &[] }
    }

    #[cold]
    pub(crate) fn park(&mut self, allocation: Allocation<D>) {
        match allocation.memory {
            // A capture's block must pass through the inner pool, which ties it to the graph.
            Memory::Lane(_, Key::Stream(id)) if allocation.holds.is_none() => {
                self.reusable.insert((id, allocation.size.bytes, allocation.address), allocation);
            }
            _ => self.others.push(allocation),
        }
    }

    /// Takes the smallest parked block of the lane of `key` that holds `bytes`, and is under twice as large.
    pub(crate) fn unpark(&mut self, key: Key, bytes: u64) -> Option<Allocation<D>> {
        let Key::Stream(id) = key else { return None };
        let (&best, _) =
            self.reusable.range((id, bytes, 0)..(id, bytes.saturating_mul(2), 0)).next()?;
        self.reusable.remove(&best)
    }

    pub(crate) fn parked(&self) -> impl Iterator<Item = &Allocation<D>> {
        self.reusable.values().chain(&self.others)
    }

    pub(crate) fn into_parked(self) -> impl Iterator<Item = Allocation<D>> {
        self.reusable.into_values().chain(self.others)
    }
}
