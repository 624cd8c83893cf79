//! The order in which a miss tries its sources, cheapest first: unowned memory, other lanes' finished
//! surplus, growth, every finished byte, busy memory behind a wait on the GPU, and moving free pages.

use std::ops::Range;

use super::map::Span;
use super::pages::{movable_bytes, smaller_pages};
use super::{FreeMap, Goal, Reach, Request, Sizes, Source, Terms};
use crate::backing::{Budget, Supply};
use crate::block::ALIGN;
use crate::lane::Class;

/// The next step of a search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// Take this range of free memory. It is empty if only budget was wanted.
    Take(Range<u64>),
    /// Take `anchor`, which is a span or is empty. After it, map at least `moved_bytes` of free
    /// pages and then `fresh_bytes` of new ones.
    Map {
        anchor: Range<u64>,
        moved_bytes: u64,
        fresh_bytes: u64,
    },
    /// Allocate a segment of `bytes`, or of `least_bytes` if the driver has no more.
    Segment {
        bytes: u64,
        least_bytes: u64,
    },
    /// Give back free memory until at most `level_bytes` are reserved, and look again.
    Release {
        level_bytes: u64,
    },
    /// Make new pages this size, give back the free ones that are larger, and go on with `then`.
    Shrink {
        page_bytes: u64,
        then: Request,
    },
    /// Make another map, and go on with this request.
    Look(Request),
    /// Work has finished since an earlier map, so the search should begin again.
    StartOver,
    Refuse,
}

pub(crate) fn plan(request: &Request, map: &FreeMap, terms: &Terms) -> Plan {
    let plan = match (request.goal, request.reach) {
        (Goal::Hole(_), Reach::Idle) => segment_after_release(request, map, terms),
        (Goal::Hole(_), Reach::Near | Reach::Surplus) => {
            best_fit(request, map, terms).or_else(|| steal_or_grow(request, map, terms))
        }
        (Goal::Hole(_), _) => {
            best_fit(request, map, terms).or_else(|| under_pressure(request, map, terms))
        }
        (Goal::Pages { at }, _) => pages_at(request, map, terms, at),
        (Goal::Run, _) => {
            let fits = map.spans().iter().filter(|span| span.bytes() >= request.bytes);
            fits.min_by_key(|span| span.bytes())
                .map(|span| Plan::Take(span.end - request.bytes..span.end))
        }
        (Goal::Budget, _) => release(map, terms, request.bytes)
            .or((terms.budget.unspent_bytes() >= request.bytes).then_some(Plan::Take(0..0))),
    };
    plan.unwrap_or(Plan::Refuse)
}

fn look(request: &Request, reach: Reach) -> Option<Plan> {
    Some(Plan::Look(Request { reach, ..*request }))
}

/// Uses the best span that is large enough: one that extends the heap, or else the smallest.
///
/// While there is room, a hole that the heap's own search passed over is left alone. Using it would
/// make the layout depend on the size of the heap's free end, and a second pass might then grow.
fn best_fit(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let Goal::Hole(class) = request.goal else { return None };
    // A steal of surplus often means that work is moving to this lane. So it takes from the largest
    // span, and takes three times the request, since more requests are likely to follow.
    let follows_load = request.reach == Reach::Surplus && !request.is_scratch;
    let only_own = request.is_contiguous && map.spans().iter().any(|span| span.starts_own);
    let is_allowed = |span: &&Span| {
        (request.reach.is_exhaustive() || !span.is_own) && (span.starts_own || !only_own)
    };
    let fits = map
        .spans()
        .iter()
        .filter(is_allowed)
        .filter(|span| request.end_from(span.start) <= span.end);
    let span = fits.min_by_key(|span| {
        (!span.starts_own, if follows_load { u64::MAX - span.bytes() } else { span.bytes() })
    })?;
    let step = terms.sizes.step_bytes;
    // Small blocks go to a span's far end, out of the large ones' way, unless growth needs that end.
    let can_extend = terms.supply == Supply::Pages && terms.pages.vacant_bytes(span.end) > 0;
    if class == Class::Small && !span.starts_own && !can_extend && request.align == ALIGN {
        return Some(Plan::Take(
            ((span.end - request.bytes) / step * step).max(span.start)..span.end,
        ));
    }
    let end = request.end_from(span.start) + if follows_load { 2 * request.bytes } else { 0 };
    Some(Plan::Take(span.start..end.next_multiple_of(step).min(span.end)))
}

/// Nothing on the map fits. Looks at other lanes' surplus, and then grows if there is room.
fn steal_or_grow(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if request.reach == Reach::Near && request.steals_first && !request.is_contiguous {
        return look(request, Reach::Surplus);
    }
    let grown = match terms.supply {
        Supply::Pages => {
            (should_gather(request, map, terms).then(|| mapping(request, map, terms, 0)).flatten())
                .or_else(|| {
                    let growth = mapping(request, map, terms, terms.budget.room_bytes());
                    growth.filter(|plan| matches!(plan, Plan::Map { moved_bytes: 0, .. }))
                })
        }
        Supply::Segments => segment(request, terms),
        Supply::Nothing => None,
    };
    grown.or(look(request, Reach::Finished).filter(|_| !request.is_optional))
}

/// Whether to move the scattered surplus of other lanes together, instead of growing past 1.5 times
/// the most that has been needed. A budget says how much a pool may have, so within one it grows.
fn should_gather(request: &Request, map: &FreeMap, terms: &Terms) -> bool {
    let others = map
        .pieces()
        .iter()
        .filter(|it| matches!(it.source, Source::Heap { is_same_lane: false, .. }));
    request.reach == Reach::Surplus
        && terms
            .most_needed_bytes
            .is_some_and(|most| terms.budget.reserved_bytes() + request.bytes > most / 2 * 3)
        && others.map(|piece| piece.range.end - piece.range.start).sum::<u64>() >= request.bytes / 2
}

/// No finished memory fits, and there is too little room to grow.
fn under_pressure(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if request.reach == Reach::Finished && map.unfinished_bytes() > 0 && terms.can_wait {
        return look(request, Reach::Busy);
    }
    match terms.supply {
        Supply::Pages => {
            if request.may_shrink
                && let Some(page_bytes) = smaller_pages(request, map, terms)
            {
                return Some(Plan::Shrink {
                    page_bytes,
                    then: Request { may_shrink: false, ..*request },
                });
            }
            let anywhere = Request { is_contiguous: false, ..*request };
            mapping(request, map, terms, terms.budget.room_bytes()).or(look(
                &anywhere,
                Reach::Finished,
            )
            .filter(|_| request.is_contiguous))
        }
        Supply::Segments => segment(request, terms).or(look(request, Reach::Idle)),
        Supply::Nothing => None,
    }
}

/// Maps pages at the end of the span that needs fewest, or else at a new site. They are new as far
/// as `room_bytes` allows, and moved for the rest.
fn mapping(request: &Request, map: &FreeMap, terms: &Terms, room_bytes: u64) -> Option<Plan> {
    let (unit_bytes, page_bytes) = (terms.budget.unit_bytes(), terms.sizes.page_bytes);
    let short_of = |span: &Span| request.end_from(span.start).saturating_sub(span.end);
    let can_anchor = |span: &&Span| {
        (1..=request.bytes).contains(&short_of(span))
            // An anchor's pages do not move, so none may be lost to a large alignment.
            && span.start.next_multiple_of(request.align) - span.start < unit_bytes
            && (span.starts_own || !request.is_contiguous)
            && terms.pages.vacant_bytes(span.end) >= short_of(span).saturating_add(page_bytes)
    };
    let best =
        map.spans().iter().filter(can_anchor).min_by_key(|span| (short_of(span), !span.starts_own));
    let anchor = best.map(Span::range).or_else(|| {
        terms
            .pages
            .new_site(request.bytes + page_bytes, request.align.max(unit_bytes))
            .map(|site| site..site)
    })?;
    let short_bytes = (request.end_from(anchor.start) - anchor.end).next_multiple_of(unit_bytes);
    // A large pool grows by whole large pages, which map faster by the byte.
    let is_coarse = request.goal == Goal::Hole(Class::Large)
        && terms.budget.reserved_bytes() / 128 >= page_bytes;
    let wish_bytes = if is_coarse { short_bytes.next_multiple_of(page_bytes) } else { short_bytes };
    map_after(request, map, terms, anchor, short_bytes, wish_bytes.min(room_bytes))
}

fn map_after(
    request: &Request,
    map: &FreeMap,
    terms: &Terms,
    anchor: Range<u64>,
    short_bytes: u64,
    fresh_bytes: u64,
) -> Option<Plan> {
    let moved_bytes = short_bytes.saturating_sub(fresh_bytes);
    let has_donors =
        moved_bytes == 0 || movable_bytes(request, map, terms.pages, &anchor) >= moved_bytes;
    has_donors.then_some(Plan::Map { anchor, moved_bytes, fresh_bytes })
}

fn pages_at(request: &Request, map: &FreeMap, terms: &Terms, at: u64) -> Option<Plan> {
    let fresh_bytes = request.bytes.min(terms.budget.room_bytes());
    match request.reach {
        Reach::Near if fresh_bytes < request.bytes => look(request, Reach::Finished),
        reach => map_after(request, map, terms, at..at, request.bytes, fresh_bytes).or(look(
            request,
            Reach::Busy,
        )
        .filter(|_| reach == Reach::Finished && terms.can_wait)),
    }
}

/// The least segment that holds the block wherever it lands.
fn padded_bytes(request: &Request) -> u64 {
    request.bytes + (request.align - ALIGN)
}

/// Segments cannot merge, so they grow with the pool.
fn segment(request: &Request, terms: &Terms) -> Option<Plan> {
    let (least_bytes, room_bytes, step) =
        (padded_bytes(request), terms.budget.room_bytes(), terms.sizes.step_bytes);
    let usual_bytes =
        (terms.budget.reserved_bytes() / 8).clamp(step, 16 * terms.sizes.page_bytes.max(step));
    let bytes = least_bytes.max(usual_bytes).next_multiple_of(step).min(room_bytes);
    (room_bytes >= least_bytes).then_some(Plan::Segment { bytes, least_bytes })
}

/// The part of a new segment that goes to the heap which asked for it.
pub(crate) fn first_share(request: &Request, segment: Range<u64>, sizes: Sizes) -> Range<u64> {
    segment.start
        ..request.end_from(segment.start).next_multiple_of(sizes.step_bytes).min(segment.end)
}

fn segment_after_release(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let fits = map.spans().iter().any(|span| request.end_from(span.start) <= span.end);
    (segment(request, terms))
        .or_else(|| release(map, terms, padded_bytes(request)))
        .or(fits.then_some(Plan::StartOver))
}

/// Makes room for `bytes`, if there is none. After a refusal by the driver, all that is free goes.
fn release(map: &FreeMap, terms: &Terms, bytes: u64) -> Option<Plan> {
    let budget = terms.budget;
    let level_bytes = match budget.obtainable_bytes() < bytes {
        true => 0,
        false => (budget.limit_bytes() - budget.lent_bytes()).checked_sub(bytes)?,
    };
    let has_whole_pages =
        map.spans().iter().any(|span| !terms.pages.inside(&span.range()).is_empty());
    (terms.supply != Supply::Nothing && budget.reserved_bytes() > level_bytes && has_whole_pages)
        .then_some(Plan::Release { level_bytes })
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// There would be enough, if the work on so many bytes had finished.
    Unfinished(u64),
    /// There would be enough, if the driver gave what the budget allows.
    Device,
    /// There would be enough, if a capture did not keep the pool from the driver.
    Capture,
    /// The request is larger than the whole budget.
    Oversized,
    /// There are too few free bytes, or they are in pieces.
    NoRoom,
}

/// Why `bytes` could not be had from this supply, going by the last map.
pub(crate) fn cause(bytes: u64, map: &FreeMap, budget: &Budget, supply: Supply) -> Cause {
    let (free_bytes, unfinished_bytes) = (map.free_bytes(), map.unfinished_bytes());
    if supply == Supply::Nothing && budget.unspent_bytes() >= bytes {
        Cause::Capture
    } else if unfinished_bytes > 0 && free_bytes + unfinished_bytes + budget.room_bytes() >= bytes {
        Cause::Unfinished(unfinished_bytes)
    } else if budget.obtainable_bytes() < budget.unspent_bytes()
        && free_bytes + budget.unspent_bytes() >= bytes
    {
        Cause::Device
    } else {
        Cause::NoRoom
    }
}
