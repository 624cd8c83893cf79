//! Where a pool of pages grows, and by how much.
//!
//! Free memory with vacant addresses after it is an *anchor*: new pages there lengthen the hole. For
//! example, a heap ends with 30 MiB free, and is asked for 50 MiB. The pool maps 20 MiB after the
//! anchor, and the block lies on both. With no anchor, the pool starts a new run of addresses.

use std::ops::Range;

use super::map::Span;
use super::pages::{PageChoice, page_choices};
use super::{FreeMap, Goal, Plan, Request, Terms};
use crate::backing::Page;
use crate::block::ALIGN;
use crate::lane::Class;

/// The span that needs the fewest new pages at its end to hold the block, or else a new site.
fn anchor(
    request: &Request,
    map: &FreeMap,
    terms: &Terms,
    choice: &PageChoice,
) -> Option<Range<u64>> {
    let (unit_bytes, page_bytes) = (terms.budget.unit_bytes(), terms.tuning.page_bytes);
    let suits = |page: Page| choice.sizes.contains(&page.bytes());
    let short_of = |span: &Span| request.end_from(span.start).saturating_sub(span.end);
    let can_anchor = |span: &&Span| {
        (1..=request.bytes).contains(&short_of(span))
            && (span.starts_own || !request.is_contiguous)
            && terms.pages.vacant_bytes(span.end)
                >= short_of(span).saturating_add(page_bytes + unit_bytes)
            && terms.pages.ending_at(span.end).is_none_or(suits)
    };
    let best =
        map.spans().iter().filter(can_anchor).min_by_key(|span| (short_of(span), !span.starts_own));
    best.map(Span::range).or_else(|| {
        let site = terms.pages.new_site(request.bytes + page_bytes, request.align.max(unit_bytes));
        site.map(|site| site..site)
    })
}

/// Growth that makes a hole for the block, if the budget has room for it.
pub(super) fn extension(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let coarse_bytes = terms.tuning.page_bytes;
    // A large pool grows by whole large pages, which map faster by the byte.
    let is_coarse = request.goal == Goal::Hole(Class::Large)
        && terms.budget.reserved_bytes() / 128 >= coarse_bytes
        && !terms.pages.is_even();
    page_choices(request, map, terms).find_map(|choice| {
        let (room_bytes, page_bytes) = (choice.room_bytes(terms), choice.page_bytes);
        let anchor = (room_bytes > 0).then(|| anchor(request, map, terms, &choice))??;
        let short_bytes =
            (request.end_from(anchor.start) - anchor.end).next_multiple_of(choice.unit_bytes);
        let wish_bytes =
            if is_coarse { short_bytes.next_multiple_of(coarse_bytes) } else { short_bytes };
        let bytes = wish_bytes.min(room_bytes);
        (short_bytes <= room_bytes).then_some(Plan::Extend { anchor, bytes, page_bytes })
    })
}

/// Growth by `bytes` that a view lacks.
pub(super) fn growth(
    request: &Request,
    map: &FreeMap,
    terms: &Terms,
    choice: &PageChoice,
    bytes: u64,
) -> Option<Plan> {
    let anchor = anchor(&Request { align: ALIGN, ..*request }, map, terms, choice)?;
    Some(Plan::Grow {
        at: anchor.end,
        bytes: bytes.min(terms.pages.vacant_bytes(anchor.end).max(terms.budget.unit_bytes())),
        page_bytes: choice.page_bytes,
    })
}
