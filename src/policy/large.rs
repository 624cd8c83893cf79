//! Large pages: which blocks get them, and when they are split.
//!
//! The driver's calls cost by the page, so 32 MiB pages map 13 times as fast as 2 MiB ones. But a page can go
//! neither into a view nor back to the driver while any block lies on it. If blocks shared large pages,
//! each hole between them would strand up to two such pages. So a large page is made wholly under one
//! block, and the memory that blocks share is in ordinary pages, of 2 MiB.
//!
//! For example, a heap ends at 11 MiB, its last page at 12, and it is asked for a block of 80 MiB:
//!
//! ```text
//! MiB    10   12            44            76       90   92
//! pages  | 2  |     32      |     32      |   14   | 2  |
//! block    [11 ------------------------------------- 91]
//! ```
//!
//! The pool makes 4 pages in place of 40. When the block is freed, it goes on its lane's *shelf* and not into
//! the heap. A request for exactly 80 MiB can have it back from there. Otherwise the next miss makes 12 to 90
//! unowned, and frees the two ends into the heap. A request for 5 MiB that then lands at 11 has the first large
//! page *split*: released, and replaced with 16 ordinary pages at the same addresses. The other two large pages
//! wait until they are needed too.
//!
//! Memory that is reused thus ends up in ordinary pages, and weights and caches stay on large ones.
//!
//! Blocks do come to share a large page where it cannot be split:
//!
//! - A split needs the page's work to have finished, and the host does not wait for that. While the work is
//!   queued, the pool grows instead, as far as its ceiling. Past the ceiling, or in a pool whose fences pass
//!   only at a wait for the device, the block goes on the large page.
//! - `try_alloc`, a lane with a reservation and a frozen pool all use a shelved block where it is.
//!
//! A page that has come to be shared can be split again only once all of it is unowned.

use std::ops::Range;

use super::tuning::LARGE_PAGE;
use super::{FreeMap, Heuristic, Request, Terms, Tuning};
use crate::backing::{Growth, Page, Supply};

/// The smallest block that gets a large page, in ordinary pages.
const LEAST_BLOCK: u64 = 4;

/// Whether a block of `bytes`, or a growable block's step of so many, is worth a large page.
pub(crate) fn suits_large_pages(bytes: u64, tuning: Tuning) -> bool {
    tuning.has_large_pages && bytes >= LEAST_BLOCK * tuning.page_bytes
}

/// The blocks for which a lane has missed since it last freed any block.
///
/// Large pages pay only under a block that stays, since a split later costs all that they saved. Weights and
/// caches stay, and they show themselves by coming one after another with no free in between. So a block gets
/// large pages if it is *huge*, which is 4 GiB or more, or if the load before it is. For example, of a KV
/// cache's 32 tensors of 1.5 GiB, the first three lie on ordinary pages and the other 29 on large ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    bytes: u64,
    /// The lane's count of all its frees, when the load began.
    frees: u64,
}

impl Load {
    /// The load with a block of `bytes` more, for a lane that has freed so many blocks in its life.
    pub(crate) fn with(self, bytes: u64, frees: u64, tuning: Tuning) -> Self {
        let goes_on = frees == self.frees && tuning.heuristics.has(Heuristic::Loading);
        Self { bytes: bytes + if goes_on { self.bytes } else { 0 }, frees }
    }

    /// Whether the load's last block, of `bytes`, should lie on large pages.
    pub(crate) fn wants_large_pages(self, bytes: u64, tuning: Tuning) -> bool {
        suits_large_pages(bytes, tuning) && bytes.max(self.bytes - bytes) >= tuning.huge_bytes
    }
}

/// Growth of `bytes` at an address, for a block that ends at `end`. If the block wants large pages, it
/// gets them for the whole ordinary pages that it would cover.
pub(super) fn growth_under(
    request: &Request,
    terms: &Terms,
    (at, bytes): (u64, u64),
    end: u64,
) -> Growth {
    let page_bytes = terms.tuning.page_bytes;
    let covered_bytes = (end - at).min(bytes) / page_bytes * page_bytes;
    let large_bytes = if request.wants_large_pages { covered_bytes } else { 0 };
    Growth { at, bytes, large_bytes, large_page_bytes: LARGE_PAGE * page_bytes }
}

/// The size of the pages for a block in an even pool, where all of them must be alike: the largest size
/// that wastes at most a 64th of the block. For example, 100 MiB lie on five pages of 20 MiB.
pub(super) fn even_page_bytes(request: &Request, terms: &Terms) -> u64 {
    let (bytes, page_bytes) = (request.bytes, terms.tuning.page_bytes);
    let most = if request.wants_large_pages { LARGE_PAGE } else { 1 };
    let mut sizes = (2..=most).rev().map(|count| count * page_bytes);
    sizes.find(|&size| bytes.next_multiple_of(size) - bytes <= bytes / 64).unwrap_or(page_bytes)
}

/// The first run of neighbouring pages that are large, unowned and `is_in_the_way`. The run ends early, with
/// the page that brings its size to `most_bytes`.
fn first_run(
    pages: &[Page],
    (map, terms): (&FreeMap, &Terms),
    most_bytes: u64,
    is_in_the_way: impl Fn(&Page) -> bool,
) -> Option<Range<u64>> {
    if !terms.pages.has_large(pages) {
        return None;
    }
    let must_go = |page: &&Page| {
        page.bytes() > terms.tuning.page_bytes
            && is_in_the_way(page)
            && map.is_unowned(&page.range())
    };
    let mut rest = pages.iter().skip_while(|page| !must_go(page)).take_while(must_go);
    let start = rest.next()?.range();
    let last = rest.take_while(|page| page.range().start - start.start < most_bytes).last();
    Some(start.start..last.map_or(start.end, |page| page.range().end))
}

/// Large pages that must be split before a request's block goes into the free memory at `start`. A block
/// that wants large pages keeps those that it covers.
pub(super) fn under_block(
    request: &Request,
    (map, terms): (&FreeMap, &Terms),
    start: u64,
) -> Option<Range<u64>> {
    if !terms.pages.has_had_large() {
        return None;
    }
    let block = request.end_from(start) - request.bytes..request.end_from(start);
    let keeps = request.wants_large_pages;
    let is_covered = |page: &Page| {
        terms.pages.is_even()
            || (block.start <= page.range().start && page.range().end <= block.end)
    };
    let pages = terms.pages.overlapping(&block);
    first_run(pages, (map, terms), u64::MAX, |page| !(keeps && is_covered(page)))
}

/// Pages of over `most_bytes` to split, so that a view can have up to `bytes` more in ordinary pages.
pub(super) fn for_view(
    request: &Request,
    (map, terms): (&FreeMap, &Terms),
    (most_bytes, bytes): (u64, u64),
) -> Option<Range<u64>> {
    let spans = map.spans().iter().filter(|_| request.may_split && terms.supply == Supply::Pages);
    let mut runs = spans.map(|span| terms.pages.inside(&span.range()));
    runs.find_map(|pages| first_run(pages, (map, terms), bytes, |page| page.bytes() > most_bytes))
}
