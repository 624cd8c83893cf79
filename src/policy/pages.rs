//! Which size of page to make, and which whole free pages to give back or to replace with smaller ones.

use std::ops::RangeInclusive;

use super::map::Span;
use super::{FreeMap, Goal, Request, Terms};
use crate::MIB;
use crate::backing::{Page, PageTable};
use crate::lane::Class;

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
fn new_page_bytes(map: &FreeMap, terms: &Terms) -> u64 {
    let (unit_bytes, holes) = (terms.budget.unit_bytes(), map.spans().len().max(1) as u64);
    let most_bytes = terms.budget.limit_bytes() / 128 / holes / unit_bytes * unit_bytes;
    if terms.tuning.adapts_pages {
        most_bytes.clamp(unit_bytes, terms.new_page_bytes)
    } else {
        terms.new_page_bytes
    }
}

/// The pages that one block may be built from.
#[derive(Clone, Debug)]
pub(super) struct PageChoice {
    /// The size of the pages that growth makes for the block.
    pub(super) page_bytes: u64,
    /// Growth is a multiple of this.
    pub(super) unit_bytes: u64,
    /// The sizes of the existing pages that the block may lie on.
    pub(super) sizes: RangeInclusive<u64>,
}

impl PageChoice {
    /// The total size of the map's wholly free pages that the block may lie on.
    pub(super) fn free_bytes(&self, map: &FreeMap, pages: &PageTable) -> u64 {
        // The first page speaks for its span: in an even pool, a span ends where the size changes.
        let runs = map.spans().iter().map(|span| pages.inside(&span.range()));
        let suits = |run: &&[Page]| run.first().is_some_and(|it| self.sizes.contains(&it.bytes()));
        runs.filter(suits).map(Page::extent).map(|extent| extent.end - extent.start).sum()
    }

    /// The budget's room, as far as it can be spent on these pages.
    pub(super) fn room_bytes(&self, terms: &Terms) -> u64 {
        terms.budget.room_bytes() / self.unit_bytes * self.unit_bytes
    }
}

/// The ways to build a block for a request, the best first.
///
/// An ordinary pool has one way, since its blocks may lie on pages of any sizes. An even pool has one
/// for each size of page. It prefers its largest or its smallest size, so that free pages can be combined.
/// With 32 MiB pages, for example, a request for 50 MiB gets two new pages. If the budget has only 60 MiB
/// left, the second choice gives the request 25 pages of 2 MiB.
pub(super) fn page_choices(
    request: &Request,
    map: &FreeMap,
    terms: &Terms,
) -> impl Iterator<Item = PageChoice> + use<> {
    let (unit_bytes, page_bytes) = (terms.budget.unit_bytes(), new_page_bytes(map, terms));
    let (largest_bytes, is_even) = (terms.new_page_bytes, terms.pages.is_even());
    let any = PageChoice { page_bytes, unit_bytes, sizes: 0..=u64::MAX };
    let prefers_large =
        request.goal != Goal::Hole(Class::Small) && page_bytes > unit_bytes.max(largest_bytes / 4);
    let best_bytes = if prefers_large { largest_bytes } else { unit_bytes };
    // A pool that has gone over to smaller pages may still have some of its first size.
    let sizes = [best_bytes, largest_bytes, unit_bytes, terms.tuning.page_bytes];
    let distinct = (0..sizes.len()).filter(move |&it| is_even && !sizes[..it].contains(&sizes[it]));
    let only = |bytes| PageChoice { page_bytes: bytes, unit_bytes: bytes, sizes: bytes..=bytes };
    distinct.map(move |it| only(sizes[it])).chain((!is_even).then_some(any))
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
    let page_bytes = match terms.tuning.adapts_pages && is_wasteful {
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
