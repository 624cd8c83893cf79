//! Which whole free pages to give back, or to replace with smaller ones.

use super::map::Span;
use super::{FreeMap, Request, Terms};
use crate::MIB;
use crate::backing::{Page, PageTable};

/// The number of spans from which a map may have been cut short among the large holes.
const MANY_HOLES: usize = 64;

/// The size of the map's wholly free pages.
pub(super) fn whole_bytes(map: &FreeMap, pages: &PageTable) -> u64 {
    map.spans().iter().map(|span| pages.whole_bytes(&span.range())).sum()
}

/// The largest page for a budget. Each hole between live blocks strands about a page, and a busy
/// server has dozens.
pub(crate) fn page_bytes_for(budget_bytes: u64, unit_bytes: u64) -> u64 {
    let bytes = budget_bytes / 1536 / unit_bytes * unit_bytes;
    let bytes = if budget_bytes > 2560 * MIB { bytes.clamp(4 * MIB, 32 * MIB) } else { bytes };
    bytes.max(1).next_multiple_of(unit_bytes)
}

/// The size of the pages that growth should make now.
///
/// Large pages map faster, and each hole between live blocks strands about one. So they are as large
/// as lets the present holes strand only a small part of the budget.
pub(crate) fn new_page_bytes(map: &FreeMap, terms: &Terms) -> u64 {
    let (unit_bytes, holes) = (terms.budget.unit_bytes(), map.spans().len().max(1) as u64);
    let most_bytes = terms.budget.limit_bytes() / 128 / holes / unit_bytes * unit_bytes;
    if terms.sizes.adapts_pages {
        most_bytes.clamp(unit_bytes, terms.new_page_bytes)
    } else {
        terms.new_page_bytes
    }
}
/// The size to which larger free pages should be cut now, if any.
///
/// Each hole between live blocks strands about a page. Once that is over 1.25% of the budget, and
/// more than a request leaves to spare, the pool goes over to the smallest pages.
pub(super) fn smaller_pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<u64> {
    let pages =
        || map.spans().iter().flat_map(|span| terms.pages.inside(&span.range())).map(Page::bytes);
    let whole_bytes = whole_bytes(map, terms.pages);
    let spare_bytes = (whole_bytes + terms.budget.room_bytes()).saturating_sub(request.bytes);
    // There may be much to spare in the holes that a partial map leaves out, and much more stranded.
    let spare_bytes =
        if map.is_partial() && map.spans().len() >= MANY_HOLES { 0 } else { spare_bytes };
    let stranded_bytes = map.spans().iter().map(Span::bytes).sum::<u64>() - whole_bytes;
    let is_wasteful = stranded_bytes > spare_bytes.max(terms.budget.limit_bytes() / 80);
    let page_bytes = match terms.sizes.adapts_pages && is_wasteful {
        true => terms.budget.unit_bytes(),
        false => terms.new_page_bytes,
    };
    (page_bytes < terms.new_page_bytes || pages().any(|bytes| bytes > page_bytes))
        .then_some(page_bytes)
}

/// Which side of its level a trim ends on, since pages go whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    AtLeast,
    AtMost,
}

/// The last of these neighbouring pages that must go, to bring `reserved_bytes` down to a level.
pub(crate) fn to_release(
    pages: &[Page],
    mut reserved_bytes: u64,
    level_bytes: u64,
    aim: Aim,
) -> &[Page] {
    let goes = |page: &&Page| {
        let is_over = reserved_bytes > level_bytes;
        reserved_bytes -= page.bytes();
        is_over && (aim == Aim::AtMost || reserved_bytes >= level_bytes)
    };
    &pages[pages.len() - pages.iter().rev().take_while(goes).count()..]
}
