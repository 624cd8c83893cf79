//! Which whole free pages to move, and which to give back.

use std::ops::Range;

use super::map::Span;
use super::{FreeMap, Request, Terms};
use crate::backing::{Page, PageTable};

/// Whether a span's pages may move to the end of `anchor`.
fn may_move(span: &Span, request: &Request, anchor: &Range<u64>) -> bool {
    span.start != anchor.start && !(span.has_own && request.is_scratch)
}

pub(super) fn movable_bytes(
    request: &Request,
    map: &FreeMap,
    pages: &PageTable,
    anchor: &Range<u64>,
) -> u64 {
    let spans = map.spans().iter().filter(|span| may_move(span, request, anchor));
    spans.flat_map(|span| pages.inside(&span.range())).map(Page::bytes).sum()
}

/// Chooses pages of at least `bytes` to move, as the map's donors. They come from the smallest
/// spans, which are the least likely to be of use where they are.
pub(crate) fn choose_donors(
    request: &Request,
    map: &mut FreeMap,
    pages: &PageTable,
    anchor: &Range<u64>,
    bytes: u64,
) {
    let mut found_bytes = 0;
    map.pick_donors(|span, donors| {
        if found_bytes < bytes && may_move(span, request, anchor) {
            for page in pages.inside(&span.range()).iter().rev() {
                if found_bytes < bytes {
                    found_bytes += page.bytes();
                    donors.push(*page);
                }
            }
        }
    });
}

/// The size above which free pages should be given back now, if any.
///
/// Each hole between live blocks strands about a page. Once that is over 1.25% of the budget, and
/// more than a request leaves to spare, the pool goes over to the smallest pages.
pub(super) fn smaller_pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<u64> {
    let pages =
        || map.spans().iter().flat_map(|span| terms.pages.inside(&span.range())).map(Page::bytes);
    let whole_bytes = pages().sum::<u64>();
    let spare_bytes = (whole_bytes + terms.budget.room_bytes()).saturating_sub(request.bytes);
    let is_wasteful =
        map.free_bytes() - whole_bytes > spare_bytes.max(terms.budget.limit_bytes() / 80);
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
