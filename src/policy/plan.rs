//! The order in which a miss tries its sources of memory, cheapest first.
//!
//! While the budget has room ([`with_room`]), a miss disturbs other lanes as little as it can:
//!
//! 1. unowned memory whose work has finished, or ran on the recipient's own stream;
//! 2. the same, after a sweep;
//! 3. a view of free pages, if the pool has no budget and growth would pass its *ceiling* (`demand.rs`);
//! 4. growth. A pool of segments can have no views, so at its ceiling it frees idle segments and then grows.
//!
//! Once the pool cannot grow enough ([`under_pressure`]), a miss looks into every lane:
//!
//! 5. any free memory whose work has finished;
//! 6. a view of such pages;
//! 7. busy memory, as it lies or in a view, behind a wait on the GPU;
//! 8. new memory, after idle segments or pages have been given back to make room for it.
//!
//! A block that would cover only part of a large page has that page split first, where it can be (`large.rs`).
//! So does any block that is not meant for large pages.
//!
//! For example, let `#` be a live page, `u` an unowned one and `b` a free one on a busy stream. A
//! request for two pages, with the budget spent, then gets:
//!
//! | memory | plan |
//! |---|---|
//! | `bb#uu#` | take the two unowned pages |
//! | `bb#u#u#` | map the two unowned pages into a view |
//! | `bb#u#` | take the busy pages, and have the stream wait for them |
//! | `#u#` | refuse |

use super::aside::chunks;
use super::aside::leases::lease;
use super::fit::{best_fit, best_fit_among, share};
use super::growth::{extension, growth};
use super::large::{for_view, under_block};
use super::map::Span;
use super::pages::{whole_bytes, whole_bytes_up_to};
use super::segments::{exchange_segments, padded_bytes, segment};
use super::views::ready_view;
use super::{FreeMap, Goal, Heuristic, Plan, Reach, Request, Terms};
use crate::backing::Supply;
use crate::lane::Class;

/// With more views than this waiting to be unmapped, a pool that may grow does so.
const MOST_RETIRED_VIEWS: usize = 16;

/// The next step for a request, given a map that was made for its reach.
pub(crate) fn plan(request: &Request, map: &FreeMap, terms: &Terms) -> Plan {
    let plan = match (request.goal, request.reach) {
        (Goal::Hole(_), Reach::Outgrown) => {
            exchange_segments(request, map, terms).or(look(request, Reach::Finished))
        }
        (Goal::Hole(_), Reach::Idle) => growth_after_release(request, map, terms),
        (Goal::Hole(_), Reach::Finished | Reach::Busy) => best_fit(request, map, terms)
            .map(|span| take(request, span, map, terms))
            .or_else(|| under_pressure(request, map, terms)),
        (Goal::Hole(_), _) => with_room(request, map, terms),
        (Goal::Pages { at }, _) => pages(request, map, terms).map(|plan| match plan {
            Plan::Map { sizes } => Plan::Lengthen { at, sizes },
            other => other,
        }),
        (Goal::Lease(cut), _) => match lease(request, cut, map, terms.pages) {
            Some(range) => Some(Plan::Take(range)),
            None if terms.supply != Supply::Pages => None,
            // A growing parent gives credit in place of scattered pages. A fixed one has only leases to give.
            None if terms.budget.is_frozen() => new_run(request, map, terms),
            None => extension(request, map, terms),
        },
        (Goal::Chunk { beside }, _) => chunk(request, beside, map, terms),
        (Goal::Headroom, _) if map.has_span_of(request.bytes) => Some(Plan::Take(0..0)),
        (Goal::Headroom, _) => new_run(request, map, terms),
        (Goal::Budget, _) => release(map, terms, request.bytes)
            .or((terms.budget.unspent_bytes() >= request.bytes).then_some(Plan::Take(0..0))),
    };
    let plan = plan.or_else(|| deepen(request, map)).unwrap_or(Plan::Refuse);
    let start = match (&plan, request.goal) {
        (Plan::Take(range) | Plan::Extend { anchor: range, .. }, Goal::Hole(_)) => {
            Some(range.start)
        }
        _ => None,
    };
    let start = start.filter(|_| request.may_split && terms.supply == Supply::Pages);
    start.and_then(|start| under_block(request, (map, terms), start)).map_or(plan, Plan::Split)
}

/// Takes a block's share of the best span, or of another one that needs no split. If a split has found its
/// pages busy, the pool grows up to its ceiling instead. That gives their work the time to finish.
fn take(request: &Request, span: &Span, map: &FreeMap, terms: &Terms) -> Plan {
    let take = |span| Plan::Take(share(request, span, terms));
    let is_clear = |span: &Span| {
        under_block(request, (map, terms), share(request, span, terms).start).is_none()
    };
    if request.wants_large_pages || is_clear(span) {
        return take(span);
    }
    let may_grow = !request.may_split
        && terms.supply == Supply::Pages
        && terms.tuning.heuristics.has(Heuristic::Ceiling);
    let growth = || extension(request, map, terms).filter(|plan| !passes_ceiling(plan, terms));
    (best_fit_among(request, (map, terms), is_clear).map(take))
        .or_else(|| may_grow.then(growth)?)
        .unwrap_or(take(span))
}

fn passes_ceiling(plan: &Plan, terms: &Terms) -> bool {
    let ceiling_bytes = terms.demand.ceiling_bytes(terms.tuning);
    matches!(plan, Plan::Extend { growth, .. } if terms.budget.reserved_bytes() + growth.bytes > ceiling_bytes)
}

fn look(request: &Request, reach: Reach) -> Option<Plan> {
    Some(Plan::Look(Request { reach, ..*request }))
}

/// Looks further down the lists that an exhaustive map has cut short.
fn deepen(request: &Request, map: &FreeMap) -> Option<Plan> {
    let may_help = request.goal == Goal::Budget || map.free_bytes() > 0;
    (map.is_partial() && request.reach.is_exhaustive() && may_help)
        .then(|| Plan::Look(Request { depth: request.depth.saturating_mul(8), ..*request }))
}

/// Looks at memory that the stream must wait for, once all that is finished has been seen.
fn wait(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let may_wait = request.reach == Reach::Finished && map.unfinished_bytes() > 0 && terms.can_wait;
    let may_suffice = map.free_bytes() + terms.budget.room_bytes() >= request.bytes;
    (deepen(request, map).filter(|_| may_suffice)).or(look(
        &Request { depth: 1, ..*request },
        Reach::Busy,
    )
    .filter(|_| may_wait))
}

/// The next sweep, if one is left that could find anything.
fn sweep(request: &Request, terms: &Terms) -> Option<Plan> {
    // A small heap would cut another lane's large hole in two, so it grows instead while that costs little.
    let step_bytes = terms.tuning.step_bytes;
    let may_grow = terms.budget.room_bytes() >= step_bytes
        && terms.budget.reserved_bytes() + step_bytes <= terms.demand.ceiling_bytes(terms.tuning);
    match request.reach {
        _ if request.goal == Goal::Hole(Class::Small) && may_grow => None,
        Reach::Near if request.steals_first && terms.has_other_lanes => {
            look(request, Reach::Surplus)
        }
        Reach::Surplus if terms.has_more_surplus => look(request, Reach::AllSurplus),
        _ => None,
    }
}

/// Whether a lane that takes over should do so now. It does when its turn begins. It also does at any later
/// miss, if other lanes have left memory that either holds the request or can go into a view.
fn should_take_over(request: &Request, map: &FreeMap, terms: &Terms) -> bool {
    let is_offered =
        request.may_take_over && request.steals_first && request.goal == Goal::Hole(Class::Large);
    let is_of_use = || !terms.views.is_empty() || best_fit(request, map, terms).is_some();
    let has_any = || map.spans().iter().any(|span| span.is_foreign) && is_of_use();
    is_offered && terms.may_take_over && (request.begins_turn || has_any())
}

/// Serves a request from unowned memory or other lanes' surplus, or else by growth.
fn with_room(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if should_take_over(request, map, terms) {
        return sweep(request, terms)
            .filter(|_| request.reach == Reach::Near)
            .or(Some(Plan::TakeOver));
    }
    if request.begins_turn {
        // The sweep has found a stream busy, so the lane uses its own holes after all.
        return Some(Plan::Look(request.within_a_turn()));
    }
    if let Some(span) = best_fit(request, map, terms) {
        // A lane that uses up what others have left sweeps now, so that more will have aged when it needs it.
        let must_sweep = request.reach == Reach::Near && span.is_foreign;
        return sweep(request, terms)
            .filter(|_| must_sweep)
            .or_else(|| Some(take(request, span, map, terms)));
    }
    let reuse =
        || ready_view(request, map, terms.views).filter(|_| !request.is_optional).map(Plan::Reuse);
    let served = sweep(request, terms).or_else(|| match terms.supply {
        Supply::Pages => match extension(request, map, terms) {
            Some(plan @ Plan::Extend { growth, .. })
                if request.spares_growth && passes_ceiling(&plan, terms) =>
            {
                reuse()
                    .or_else(|| instead_of_growth(request, map, terms, growth.bytes))
                    .or(Some(plan))
            }
            plan => plan.or_else(reuse),
        },
        Supply::Segments => exchange_segments(request, map, terms),
        Supply::Nothing => reuse(),
    });
    served.or(look(request, Reach::Finished).filter(|_| !request.is_optional))
}

/// A view, with growth by what the free pages lack, if that is less than `growth_bytes`.
fn instead_of_growth(
    request: &Request,
    map: &FreeMap,
    terms: &Terms,
    growth_bytes: u64,
) -> Option<Plan> {
    // Views that cannot be unmapped yet are piling up.
    if terms.busy_retired_views > MOST_RETIRED_VIEWS {
        return None;
    }
    match lacking_bytes(request, map, terms) {
        0 => Some(view(request, map, terms)),
        // A view grows in ordinary pages. Mapping half of a block that way takes longer than mapping the whole
        // block in large pages. So the block gets large pages, and the pool passes its ceiling by under half the block.
        bytes if request.wants_large_pages && bytes > request.bytes / 2 => None,
        bytes if bytes + terms.tuning.step_bytes < growth_bytes => {
            growth(request, map, terms, bytes)
        }
        _ => None,
    }
}

/// What the free pages lack for a view. In an even pool, only a growable block may have other than ordinary pages.
fn lacking_bytes(request: &Request, map: &FreeMap, terms: &Terms) -> u64 {
    let free_bytes = match terms.pages.is_even() && matches!(request.goal, Goal::Hole(_)) {
        true => whole_bytes_up_to(map, terms.pages, terms.tuning.page_bytes),
        false => whole_bytes(map, terms.pages),
    };
    request.bytes.saturating_sub(free_bytes).next_multiple_of(terms.budget.unit_bytes())
}

/// The largest page that a request's view should have. A growable block owns the whole of each page, so a page
/// larger than the request would waste memory. Any other view's pages become holes in a heap when the view is
/// freed, so they should be ordinary pages.
fn fitting_page_bytes(request: &Request, terms: &Terms) -> u64 {
    let is_growable = matches!(request.goal, Goal::Pages { .. });
    terms.tuning.page_bytes.max(if is_growable { request.bytes } else { 0 })
}

/// A view of free pages, which suffice. It has pages of a fitting size, unless too few can be split.
fn view(request: &Request, map: &FreeMap, terms: &Terms) -> Plan {
    let most_bytes = fitting_page_bytes(request, terms);
    match request.bytes.saturating_sub(whole_bytes_up_to(map, terms.pages, most_bytes)) {
        0 => Plan::Map { sizes: 0..=most_bytes },
        bytes => for_view(request, (map, terms), (most_bytes, bytes))
            .map_or(Plan::Map { sizes: 0..=u64::MAX }, Plan::Split),
    }
}

/// No memory on the map fits, and there is too little room to grow.
fn under_pressure(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let reuse = || ready_view(request, map, terms.views).map(Plan::Reuse);
    let anywhere = Request { is_contiguous: false, ..*request };
    match terms.supply {
        Supply::Pages => (extension(request, map, terms))
            .or(look(&anywhere, request.reach).filter(|_| request.is_contiguous))
            .or_else(reuse)
            .or_else(|| view_with_all_room(request, map, terms))
            .or_else(|| wait(request, map, terms))
            .or_else(|| exchange_pages(request, map, terms)),
        Supply::Segments => (wait(request, map, terms))
            .or_else(|| segment(request, terms))
            .or(look(request, Reach::Idle)),
        Supply::Nothing => (reuse()
            .or_else(|| terms.may_map.then(|| view_with_all_room(request, map, terms))?))
        .or_else(|| wait(request, map, terms)),
    }
}

/// A view, if the free pages and the budget's room suffice. The room is spent first, which makes
/// the layout final, and the next request more likely to fit.
fn view_with_all_room(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let (room_bytes, lacking_bytes) =
        (terms.budget.room_bytes(), lacking_bytes(request, map, terms));
    let bytes = if let Goal::Hole(_) = request.goal {
        room_bytes.min(request.bytes.next_multiple_of(terms.budget.unit_bytes()))
    } else {
        lacking_bytes
    };
    let grown =
        (bytes > 0 && lacking_bytes <= room_bytes).then(|| growth(request, map, terms, bytes));
    grown.flatten().or_else(|| (lacking_bytes == 0).then(|| view(request, map, terms)))
}

/// An even pool may have enough free pages for a request only if the large ones are counted. It
/// then looks for idle pages to give back, and grows again by pages of one size.
fn exchange_pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    look(request, Reach::Idle).filter(|_| terms.pages.is_even() && may_suffice(request, map, terms))
}

/// Pages for a growable block. It keeps all of each, so while there is room it gets none that is
/// larger than it asks for.
fn pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if request.reach.is_exhaustive() {
        return view_with_all_room(request, map, terms).or_else(|| wait(request, map, terms));
    }
    let most_bytes = fitting_page_bytes(request, terms);
    let mut free = map.spans().iter().flat_map(|span| terms.pages.inside(&span.range()));
    let mut found_bytes = 0;
    let is_enough = free.any(|page| {
        found_bytes += if page.bytes() <= request.bytes { page.bytes() } else { 0 };
        found_bytes >= request.bytes
    });
    if is_enough {
        return Some(Plan::Map { sizes: 0..=request.bytes });
    }
    let bytes = (request.bytes - found_bytes).next_multiple_of(terms.budget.unit_bytes());
    (for_view(request, (map, terms), (most_bytes, bytes)).map(Plan::Split))
        .or_else(|| sweep(request, terms))
        .or_else(|| {
            growth(request, map, terms, bytes).filter(|_| bytes <= terms.budget.room_bytes())
        })
        .or(look(request, Reach::Finished))
}

/// Serves a request by growth, after giving idle memory back to the driver to make room.
fn growth_after_release(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let fits = map.spans().iter().any(|span| request.end_from(span.start) <= span.end);
    let grown = match terms.supply {
        Supply::Pages => extension(request, map, terms),
        _ => segment(request, terms),
    };
    grown.or_else(|| release(map, terms, padded_bytes(request))).or(fits.then_some(Plan::StartOver))
}

/// Pages for a chunk. If the free pages are of the wrong sizes, the pool gives them back and makes others.
fn chunk(request: &Request, beside: Option<u64>, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let exchange =
        || may_suffice(request, map, terms).then(|| release(map, terms, request.bytes))?;
    match chunks::chunk_page_bytes(request, map, terms) {
        Some(_) => Some(Plan::Take(0..0)),
        None if terms.supply == Supply::Pages => {
            chunks::growth(request, beside, map, terms).or_else(exchange)
        }
        None => None,
    }
}

/// Whether the free pages and the budget's room add up to the request.
fn may_suffice(request: &Request, map: &FreeMap, terms: &Terms) -> bool {
    whole_bytes(map, terms.pages) + terms.budget.room_bytes() >= request.bytes
}

/// Growth that makes a free run for the request. If the budget is spent on free memory in pieces, the pool gives
/// those pieces back first.
fn new_run(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    match terms.supply {
        Supply::Nothing => None,
        _ if may_suffice(request, map, terms) => growth_after_release(request, map, terms),
        Supply::Pages => extension(request, map, terms),
        Supply::Segments => None,
    }
}

/// Makes room for `bytes`, if there is none. After a refusal by the driver, all that is free goes.
fn release(map: &FreeMap, terms: &Terms, bytes: u64) -> Option<Plan> {
    let budget = terms.budget;
    let level_bytes = match budget.obtainable_bytes() < bytes {
        true => 0,
        false => (budget.limit_bytes() - budget.lent_bytes()).checked_sub(bytes)?,
    };
    let has_whole_pages = whole_bytes(map, terms.pages) > 0;
    // A fixed pool of pages gives some back for a child that is waking.
    let may_release = terms.supply != Supply::Nothing || terms.pages.is_paged();
    (may_release && budget.reserved_bytes() > level_bytes && has_whole_pages)
        .then_some(Plan::Release { level_bytes })
}
