//! The addresses at which a pool makes pages.
//!
//! A root reserves one range, for its whole budget. A child's share can grow, and a fixed pool may have to
//! replace a sleeping child's pages, so those two move on to a larger range when they need one. Their pages
//! in the earlier ranges stay where they are.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Memory;
use crate::backing::{Supply, mapper};
use crate::driver::{Driver, Scope};
use crate::error::Error;

/// A range is replaced once the pool's share is so many times what the range was reserved for.
const OUTGROWN: u64 = 4;

#[derive(Default)]
pub(super) struct Addresses {
    /// The ranges that the pool has outgrown. The share more than quadruples between two of them, so 32 are enough.
    earlier: ArrayVec<Range<u64>, 32>,
    /// The share that the present range is for, or zero if that range has no room for growth.
    share_bytes: u64,
}

impl Memory {
    /// Reserves a range for the pool's present share, and makes it the place of new pages.
    pub(super) fn reserve_addresses(
        &mut self,
        scope: &Scope<impl Driver>,
        may_grow: bool,
    ) -> Result<(), Error> {
        let (share_bytes, unit_bytes) = (self.usable_share_bytes(), self.budget.unit_bytes());
        let least_bytes =
            (share_bytes + self.setup.largest_page_bytes).next_multiple_of(unit_bytes);
        let range = mapper::reserve_for_pool(scope.driver(), least_bytes, unit_bytes, may_grow)?;
        self.addresses.earlier.extend(Some(self.pages.addresses()).filter(|it| !it.is_empty()));
        self.addresses.share_bytes = if may_grow { share_bytes } else { 0 };
        self.pages.set_addresses(range, 32 * least_bytes);
        Ok(())
    }

    fn usable_share_bytes(&self) -> u64 {
        self.budget.share_bytes().min(self.setup.usable_bytes)
    }

    /// Moves on to a larger range, if the pool may grow and has outgrown its present one.
    pub(crate) fn widen_addresses(&mut self, scope: &Scope<impl Driver>) -> Result<(), Error> {
        let is_due = self.usable_share_bytes() > OUTGROWN * self.addresses.share_bytes
            && self.supply() == Supply::Pages
            && self.budget.room_bytes() > 0;
        if is_due { self.reserve_addresses(scope, true) } else { Ok(()) }
    }

    /// Every range that the pool has reserved.
    pub(super) fn address_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let all = self.addresses.earlier.iter().cloned().chain([self.pages.addresses()]);
        all.filter(|range| !range.is_empty())
    }
}
