//! Which pages a chunk of a resizable slab gets.
//!
//! A chunk must be unmapped without touching its neighbours, so its pages fill it exactly. It has either one page of
//! its own size, or ordinary pages. Mapping 1 GiB takes 32 calls in the first way, and 512 in the second.

use crate::backing::{Growth, Page, Supply};
use crate::policy::{FreeMap, Plan, Request, Terms, Tuning};

/// A slab gets chunks of a large page if it may come to have so many of them.
const LEAST_LARGE_CHUNKS: u64 = 32;

/// The size of the chunks of a slab of up to `max_bytes`. A frozen pool makes no pages, so it uses those that it has.
pub(crate) fn chunk_bytes(max_bytes: u64, is_frozen: bool, tuning: Tuning) -> u64 {
    let is_large = !is_frozen && max_bytes >= LEAST_LARGE_CHUNKS * tuning.largest_page_bytes();
    if is_large { tuning.largest_page_bytes() } else { tuning.page_bytes }
}

/// How much of a chunk the free pages of one size would fill.
fn filled_bytes(request: &Request, map: &FreeMap, terms: &Terms, page_bytes: u64) -> u64 {
    let free = map.spans().iter().flat_map(|span| terms.pages.inside(&span.range()));
    let alike = free.filter(|page| page.bytes() == page_bytes);
    alike.take((request.bytes / page_bytes) as usize).map(Page::bytes).sum()
}

/// The size of the free pages that a chunk should get. A pool with a budget makes a large page while it has room,
/// and leaves the ordinary ones to its lanes.
pub(crate) fn chunk_page_bytes(request: &Request, map: &FreeMap, terms: &Terms) -> Option<u64> {
    let would_grow = terms.supply == Supply::Pages
        && !request.spares_growth
        && terms.budget.room_bytes() >= request.bytes;
    let ordinary = Some(terms.tuning.page_bytes).filter(|&it| it < request.bytes && !would_grow);
    let mut sizes = std::iter::once(request.bytes).chain(ordinary);
    sizes.find(|&size| filled_bytes(request, map, terms, size) == request.bytes)
}

/// Growth for a chunk that the free pages cannot fill. It goes at the end of the run that has the slab's last
/// page, at `beside`, so that a slab does not scatter its pages over the pool's addresses.
pub(in crate::policy) fn growth(
    request: &Request,
    beside: Option<u64>,
    map: &FreeMap,
    terms: &Terms,
) -> Option<Plan> {
    let (room_bytes, page_bytes) = (terms.budget.room_bytes(), terms.tuning.page_bytes);
    let (bytes, large_bytes) = match room_bytes >= request.bytes {
        true => (request.bytes, request.bytes),
        false => (request.bytes - filled_bytes(request, map, terms, page_bytes), 0),
    };
    if bytes > room_bytes {
        return None;
    }
    let end = beside.map(|address| terms.pages.end_of_run(address));
    let at = (end.filter(|&end| terms.pages.vacant_bytes(end) >= bytes))
        .or_else(|| terms.pages.new_site(bytes, terms.budget.unit_bytes()))?;
    Some(Plan::Grow(Growth { at, bytes, large_bytes, large_page_bytes: request.bytes }))
}
