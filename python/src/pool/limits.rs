//! The budget and PyTorch's memory fraction, which the inner pool shares with lenders' segments.
//!
//! The budget covers the inner pool and the segments from `cudaMalloc`. The fraction covers those and
//! the segments from callers' allocators too. The inner pool is told what is left of each.

use std::sync::atomic::Ordering;

use cupool_capi::{Error, Result};

use super::FrameworkPool;
use crate::blocks::Blocks;
use crate::device::Device;

/// Fails unless a memory fraction is from 0 to 1.
pub(crate) fn check_fraction(fraction: f64) -> Result {
    let is_valid = (0.0..=1.0).contains(&fraction);
    is_valid.then_some(()).ok_or(Error::Invalid("the memory fraction must be from 0 to 1"))
}

impl<D: Device> FrameworkPool<D> {
    fn fraction_bytes(&self) -> u64 {
        match f64::from_bits(self.fraction.load(Ordering::Relaxed)) {
            1.0 => u64::MAX,
            fraction => (fraction * self.device_bytes as f64) as u64,
        }
    }

    /// The most that the inner pool and the segments from `cudaMalloc` may hold together.
    pub(super) fn limit_bytes(&self, blocks: &Blocks<D>) -> u64 {
        let by_fraction = self.fraction_bytes().saturating_sub(blocks.ledger.callers_bytes);
        self.budget_bytes.map_or(by_fraction, |bytes| bytes.min(by_fraction))
    }

    /// The most that the inner pool may hold.
    pub(super) fn own_limit_bytes(&self, blocks: &Blocks<D>) -> u64 {
        self.limit_bytes(blocks).saturating_sub(blocks.ledger.plain_bytes)
    }

    pub(super) fn apply_limit(&self, blocks: &Blocks<D>) -> Result {
        Ok(self.pool.set_limit(self.own_limit_bytes(blocks))?)
    }

    /// Counts a segment toward the limits before its lender is asked for it, so that no other thread
    /// takes the same room meanwhile.
    pub(super) fn set_aside(&self, bytes: u64, is_budgeted: bool) -> Result {
        let blocks = &mut *self.lock()?;
        let held_bytes = self.pool.stats().reserved_bytes + blocks.ledger.plain_bytes;
        let limit_bytes = match is_budgeted {
            true => self.limit_bytes(blocks),
            false => self.fraction_bytes().saturating_sub(blocks.ledger.callers_bytes),
        };
        let available_bytes = limit_bytes.saturating_sub(held_bytes);
        // No device has so much, and the ledger's sums could not hold it.
        if bytes > available_bytes.min(1 << 60) {
            return Err(Error::NoRoomForSegment { bytes, available_bytes });
        }
        blocks.ledger.count_borrowed(bytes, is_budgeted, 1);
        self.apply_limit(blocks)
    }

    /// Keeps the pool from growing past a share of its device. As in PyTorch, what it holds already
    /// stays, and serves requests, until `empty_cache` or a shortage.
    pub fn set_fraction(&self, fraction: f64) -> Result {
        check_fraction(fraction)?;
        let (blocks, inner) = (self.lock()?, self.pool.stats());
        let reserved_bytes = inner.reserved_bytes + inner.sleeping_bytes;
        if self.pool.is_fixed() && reserved_bytes as f64 > fraction * self.device_bytes as f64 {
            return Err(Error::Invalid(
                "a pool with grow=False holds more than this fraction allows",
            ));
        }
        self.fraction.store(fraction.to_bits(), Ordering::Relaxed);
        self.apply_limit(&blocks)
    }

    /// The share of its device that it may hold.
    pub fn fraction(&self) -> f64 {
        let by_budget = self.budget_bytes.map_or(1.0, |it| it as f64 / self.device_bytes as f64);
        f64::from_bits(self.fraction.load(Ordering::Relaxed)).min(by_budget)
    }
}
