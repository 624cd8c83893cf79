//! What a pool has from the driver outside its heaps: the memory of dedicated blocks, and whatever
//! is waiting to go back.

use std::ops::Range;

use super::{Page, Traits};
use crate::block::BlockId;

#[derive(Clone, Copy)]
pub(super) struct Resource {
    /// The dedicated block that it is for. With none, it is waiting to be released.
    pub(super) block: Option<BlockId>,
    pub(super) kind: Kind,
    pub(super) address: u64,
    pub(super) bytes: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Segment(Traits),
    /// A page that is of no use.
    Page(Page),
}

impl Resource {
    pub(super) fn page(page: Page) -> Self {
        Self { block: None, kind: Kind::Page(page), address: page.start, bytes: page.bytes }
    }

    pub(super) fn segment(
        block: Option<BlockId>,
        traits: Traits,
        address: u64,
        bytes: u64,
    ) -> Self {
        Self { block, kind: Kind::Segment(traits), address, bytes }
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes
    }
}
