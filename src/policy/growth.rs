//! Where a pool of pages grows, and by how much.
//!
//! Free memory with vacant addresses after it is an *anchor*: new pages there lengthen the hole. For
//! example, a heap ends with 30 MiB free, and is asked for 50 MiB. The pool maps 20 MiB after the
//! anchor, and the block lies on both. With no anchor, the pool starts a new run of addresses.

use std::ops::Range;

use super::large::{even_page_bytes, growth_under};
use super::map::Span;
use super::tuning::LARGE_PAGE;
use super::{FreeMap, Goal, Plan, Request, Terms};
use crate::backing::Growth;
use crate::block::ALIGN;

/// Of the spans that `suits`, the one that needs the fewest new pages at its end to hold the block.
fn anchor(
    request: &Request,
    (map, terms): (&FreeMap, &Terms),
    suits: impl Fn(&Span) -> bool,
) -> Option<Range<u64>> {
    let margin_bytes = terms.tuning.largest_page_bytes() + terms.budget.unit_bytes();
    let short_of = |span: &Span| request.end_from(span.start).saturating_sub(span.end);
    let can_anchor = |span: &&Span| {
        (1..=request.bytes).contains(&short_of(span))
            && (span.starts_own || !request.is_contiguous)
            && terms.pages.vacant_bytes(span.end) >= short_of(span).saturating_add(margin_bytes)
            && suits(span)
    };
    let best =
        map.spans().iter().filter(can_anchor).min_by_key(|span| (short_of(span), !span.starts_own));
    best.map(Span::range)
}

/// An empty anchor, at the start of a new run of addresses.
fn new_site(request: &Request, terms: &Terms) -> Option<Range<u64>> {
    let bytes = request.bytes + terms.tuning.largest_page_bytes();
    let site = terms.pages.new_site(bytes, request.align.max(terms.budget.unit_bytes()));
    site.map(|site| site..site)
}

/// Growth that makes a hole for the block, if the budget has room for it.
pub(super) fn extension(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let room_bytes = terms.budget.room_bytes();
    if room_bytes == 0 {
        return None;
    } else if terms.pages.is_even() {
        return even_extension(request, map, terms);
    }
    let anchor = anchor(request, (map, terms), |_| true).or_else(|| new_site(request, terms))?;
    let end = request.end_from(anchor.start);
    let short_bytes = (end - anchor.end).next_multiple_of(terms.budget.unit_bytes());
    let growth = growth_under(request, terms, (anchor.end, short_bytes), end);
    (short_bytes <= room_bytes).then_some(Plan::Extend { anchor, growth })
}

/// Growth in an even pool, where a block can use an anchor only if its new pages are of the anchor's size.
/// The choices are these, the best first:
///
/// 1. an anchor that is too large to leave unused, and more pages of its size. Those may be large only if
///    the block wants large pages, since they would otherwise be split at once;
/// 2. an anchor whose pages have the size that the block wants;
/// 3. pages of that size straight after another anchor, which then stays a hole;
/// 4. pages of that size at a new site. A huge block skips the third choice, so that it can grow later.
///
/// If the budget has no room for large pages, the block gets ordinary ones.
fn even_extension(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let ordinary_bytes = terms.tuning.page_bytes;
    let size_before = |end| terms.pages.ending_at(end).map_or(0, |page| page.bytes());
    let extend = |anchor: Range<u64>, page_bytes: u64| {
        let bytes = (request.end_from(anchor.start) - anchor.end).next_multiple_of(page_bytes);
        let growth =
            Growth { at: anchor.end, bytes, large_bytes: bytes, large_page_bytes: page_bytes };
        let fits = bytes <= terms.budget.room_bytes()
            && (anchor.is_empty() || bytes <= terms.pages.vacant_bytes(anchor.end));
        fits.then_some(Plan::Extend { anchor, growth })
    };
    let is_worth_using = |span: &Span| match size_before(span.end) {
        size if size == ordinary_bytes => span.bytes() > size.max(request.bytes / LARGE_PAGE),
        size => size > 0 && request.wants_large_pages && span.bytes() >= request.bytes / 4,
    };
    let with_pages_of = |size| {
        let has_room_after = |span: &Span| {
            request.bytes < terms.tuning.huge_bytes
                && terms.pages.vacant_bytes(span.end) >= request.bytes + request.align + size
        };
        let after = || anchor(request, (map, terms), has_room_after).map(|it| it.end..it.end);
        let alike = anchor(request, (map, terms), |span| size_before(span.end) == size);
        extend(alike.or_else(after).or_else(|| new_site(request, terms))?, size)
    };
    anchor(request, (map, terms), is_worth_using)
        .and_then(|anchor| extend(anchor.clone(), size_before(anchor.end)))
        .or_else(|| with_pages_of(even_page_bytes(request, terms)))
        .or_else(|| with_pages_of(ordinary_bytes))
}

/// Growth by `bytes` that a view lacks. Only a growable block's pages may be large.
pub(super) fn growth(request: &Request, map: &FreeMap, terms: &Terms, bytes: u64) -> Option<Plan> {
    let request = &Request { align: ALIGN, ..*request };
    let at = anchor(request, (map, terms), |_| true).or_else(|| new_site(request, terms))?.end;
    let bytes = bytes.min(terms.pages.vacant_bytes(at).max(terms.budget.unit_bytes()));
    Some(Plan::Grow(match request.goal {
        Goal::Pages { .. } => growth_under(request, terms, (at, bytes), at + bytes),
        _ => Growth::ordinary(at, bytes),
    }))
}
