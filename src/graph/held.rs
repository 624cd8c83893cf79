//! The memory that an owned graph keeps alive, by address.
//!
//! cudarc's copies are safe, and take any slice. In a capture such a copy only becomes a node, which each
//! launch runs long after the slice's borrow has ended. The pool is not told of that slice, so at the
//! capture's end it compares the graph's nodes with the buffers that the capture has used.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::block::Access;
use crate::driver::Touch;
use crate::error::Error;

/// Each used block's start and end, and whether the graph may write it. Scratch blocks may overlap.
#[derive(Default)]
pub(crate) struct HeldRanges(BTreeSet<(u64, u64, bool)>);

impl HeldRanges {
    /// A declared use has no `access`, and counts as a write.
    pub(crate) fn add(&mut self, range: Range<u64>, access: Option<Access>) {
        self.0.insert((range.start, range.end, access != Some(Access::Read)));
    }

    pub(crate) fn take_from(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }

    /// Fails unless one block covers the touch, and allows it.
    pub(crate) fn check(&self, &Touch { ref range, is_written }: &Touch) -> Result<(), Error> {
        let mut earlier = self.0.range(..=(range.start, u64::MAX, true)).rev();
        let covers = |&(_, end, may_write): &_| range.end <= end && (may_write || !is_written);
        if range.is_empty() || earlier.any(covers) {
            return Ok(());
        }
        Err(Error::UnheldMemory {
            address: range.start,
            bytes: range.end - range.start,
            is_written,
        })
    }
}
