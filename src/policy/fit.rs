//! Where in the free memory a block goes, and how much of that memory its heap gets.
//!
//! A heap takes only whole steps of 2 MiB, so the rest of a span stays unowned for other heaps. For
//! example, from a span at 100 to 200 MiB, a block of 5 MiB gets its heap 100 to 106. A block of 4 KiB
//! gets its small heap 198 to 200, where that heap does not cut the span in two.

use std::ops::Range;

use super::map::Span;
use super::{FreeMap, Goal, Request, Terms, Tuning};
use crate::backing::Supply;
use crate::block::ALIGN;
use crate::lane::Class;

/// Small blocks go to the far end of the highest span, out of the large ones' way, unless growth needs that end.
fn goes_to_far_end(request: &Request, span: &Span, terms: &Terms) -> bool {
    let can_extend = || {
        terms.supply == Supply::Pages
            && terms.budget.room_bytes() > 0
            && terms.pages.vacant_bytes(span.end) > 0
    };
    let is_small = request.goal == Goal::Hole(Class::Small) && request.scratch.is_none();
    is_small && !span.starts_own && request.align == ALIGN && !can_extend()
}

/// The best span that is large enough: one that extends the heap, or else the smallest.
///
/// A heap's own search takes constant time, and can pass over a hole that is only just large enough.
/// While the pool has room, such a hole is left alone here too. Otherwise a first pass would use the
/// hole, a second pass would use the heap's free end instead, and the pool might have to grow again.
pub(super) fn best_fit<'a>(request: &Request, map: &'a FreeMap, terms: &Terms) -> Option<&'a Span> {
    best_fit_among(request, (map, terms), |_| true)
}

/// The best of the spans that `suits`.
pub(super) fn best_fit_among<'a>(
    request: &Request,
    (map, terms): (&'a FreeMap, &Terms),
    suits: impl Fn(&Span) -> bool,
) -> Option<&'a Span> {
    // A heap that cannot be extended gets its new pages elsewhere, and must be allowed to take them.
    let only_own = request.is_contiguous
        && !request.has_grown
        && map.spans().iter().any(|span| span.starts_own);
    let is_allowed = |span: &&Span| {
        (request.reach.is_exhaustive() || !span.is_own) && (span.starts_own || !only_own)
    };
    let fits = map
        .spans()
        .iter()
        .filter(is_allowed)
        .filter(|span| request.end_from(span.start) <= span.end && suits(span));
    fits.min_by_key(|span| {
        if goes_to_far_end(request, span, terms) {
            return (true, true, u64::MAX - span.end);
        }
        (!span.starts_own, span.is_foreign, span.bytes())
    })
}

/// Where a heap's share of some free memory ends, if its block ends at `end`. A graph outside a
/// group gets no more than it asks for, since nobody else can use what it has.
fn share_end(request: &Request, end: u64, tuning: Tuning) -> u64 {
    let is_exact = request.scratch.is_some() && !request.is_contiguous;
    end.next_multiple_of(if is_exact { ALIGN } else { tuning.step_bytes })
}

/// How much of a span that fits to take.
pub(super) fn share(request: &Request, span: &Span, terms: &Terms) -> Range<u64> {
    if goes_to_far_end(request, span, terms) {
        let step = terms.tuning.step_bytes;
        return ((span.end - request.bytes) / step * step).max(span.start)..span.end;
    }
    first_share(request, span.range(), terms.tuning)
}

/// The heap's share of a span or of a new segment, when the block goes at its start.
pub(crate) fn first_share(request: &Request, range: Range<u64>, tuning: Tuning) -> Range<u64> {
    range.start..share_end(request, request.end_from(range.start), tuning).min(range.end)
}
