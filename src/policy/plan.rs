//! The order in which a miss tries its sources, cheapest first: unowned memory, other lanes' surplus,
//! growth, every finished byte, a view of free pages, and busy memory behind a wait on the GPU.

use std::ops::{Range, RangeInclusive};

use super::growth::{extension, growth, padded_bytes, segment};
use super::map::Span;
use super::pages::{PageChoice, page_choices, smaller_pages, whole_bytes};
use super::views::ready_view;
use super::{FreeMap, Goal, Reach, Request, Sizes, Terms};
use crate::backing::Supply;
use crate::block::ALIGN;
use crate::lane::Class;

/// With more views than this waiting to be unmapped, a pool that may grow does so.
const MOST_RETIRED_VIEWS: usize = 16;

/// The next step of a search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// Take this range of free memory. It is empty if only budget was wanted.
    Take(Range<u64>),
    /// Take all the unowned memory that lanes have left, and let the heap place the block.
    TakeOver,
    /// Take `anchor`, which is a span or is empty, and map `bytes` of new pages after it.
    Extend {
        anchor: Range<u64>,
        bytes: u64,
        page_bytes: u64,
    },
    /// Map `bytes` of new pages at this address, for a view to use, and look again.
    Grow {
        at: u64,
        bytes: u64,
        page_bytes: u64,
    },
    /// Use the idle view at this position, as it is.
    Reuse(usize),
    /// Map free pages of these sizes into a view.
    Map {
        sizes: RangeInclusive<u64>,
    },
    /// Map free pages of these sizes at the end of a growable block, which is this address.
    Lengthen {
        at: u64,
        sizes: RangeInclusive<u64>,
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
    /// Make new pages this size, replace the free ones that are larger, and go on with `then`.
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
        (Goal::Hole(_), Reach::Idle) => growth_after_release(request, map, terms),
        (Goal::Hole(_), Reach::Finished | Reach::Busy) => best_fit(request, map, terms)
            .map(|span| take(request, span, terms))
            .or_else(|| under_pressure(request, map, terms)),
        (Goal::Hole(_), _) => with_room(request, map, terms),
        (Goal::Pages { at }, _) => pages(request, map, terms).map(|plan| match plan {
            Plan::Map { sizes } => Plan::Lengthen { at, sizes },
            other => other,
        }),
        (Goal::Run, _) => {
            let fits = map.spans().iter().filter(|span| span.bytes() >= request.bytes);
            fits.min_by_key(|span| span.bytes())
                .map(|span| Plan::Take(span.end - request.bytes..span.end))
        }
        (Goal::Budget, _) => release(map, terms, request.bytes)
            .or((terms.budget.unspent_bytes() >= request.bytes).then_some(Plan::Take(0..0))),
    };
    plan.or_else(|| deepen(request, map)).unwrap_or(Plan::Refuse)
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
    // A small heap has addresses of its own while they cost little, since it cuts a large hole in two.
    let step_bytes = terms.sizes.step_bytes;
    let may_grow = terms.budget.room_bytes() >= step_bytes
        && terms.budget.reserved_bytes() + step_bytes <= terms.ceiling_bytes;
    match request.reach {
        _ if request.goal == Goal::Hole(Class::Small) && may_grow => None,
        Reach::Near if request.steals_first && terms.has_other_lanes => {
            look(request, Reach::Surplus)
        }
        Reach::Surplus if terms.has_more_surplus => look(request, Reach::AllSurplus),
        _ => None,
    }
}

/// Whether the request is likely to be the first of a load that another lane has left.
fn should_take_over(request: &Request, map: &FreeMap, terms: &Terms) -> bool {
    let is_offered =
        request.may_take_over && request.steals_first && request.goal == Goal::Hole(Class::Large);
    let is_of_use = || !terms.views.is_empty() || best_fit(request, map, terms).is_some();
    is_offered
        && terms.may_take_over
        && map.spans().iter().any(|span| span.is_foreign)
        && is_of_use()
}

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
/// While there is room, a hole that the heap's own search passed over is left alone. Using it would
/// make the layout depend on the size of the heap's free end, and a second pass might then grow.
fn best_fit<'a>(request: &Request, map: &'a FreeMap, terms: &Terms) -> Option<&'a Span> {
    let only_own = request.is_contiguous && map.spans().iter().any(|span| span.starts_own);
    let is_allowed = |span: &&Span| {
        (request.reach.is_exhaustive() || !span.is_own) && (span.starts_own || !only_own)
    };
    let fits = map
        .spans()
        .iter()
        .filter(is_allowed)
        .filter(|span| request.end_from(span.start) <= span.end);
    fits.min_by_key(|span| {
        if goes_to_far_end(request, span, terms) {
            return (true, true, u64::MAX - span.end);
        }
        (!span.starts_own, span.is_foreign, span.bytes())
    })
}

/// Where a heap's share of some free memory ends, if its block ends at `end`. A graph outside a
/// group gets no more than it asks for, since nobody else can use what it has.
fn share_end(request: &Request, end: u64, sizes: Sizes) -> u64 {
    let is_exact = request.scratch.is_some() && !request.is_contiguous;
    end.next_multiple_of(if is_exact { ALIGN } else { sizes.step_bytes })
}

/// How much of a span that fits to take.
fn take(request: &Request, span: &Span, terms: &Terms) -> Plan {
    if goes_to_far_end(request, span, terms) {
        let step = terms.sizes.step_bytes;
        return Plan::Take(((span.end - request.bytes) / step * step).max(span.start)..span.end);
    }

    let end = share_end(request, request.end_from(span.start), terms.sizes);
    Plan::Take(span.start..end.min(span.end))
}

/// Serves a request from unowned memory or other lanes' surplus, or else by growth.
fn with_room(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if request.is_returning {
        let afresh = Request { is_returning: false, reach: Reach::Near, ..*request };
        return Some(if terms.may_take_over { Plan::TakeOver } else { Plan::Look(afresh) });
    }
    if should_take_over(request, map, terms) {
        return sweep(request, terms)
            .filter(|_| request.reach == Reach::Near)
            .or(Some(Plan::TakeOver));
    }
    if let Some(span) = best_fit(request, map, terms) {
        // A lane that uses up what others have left must see to it that more is on its way.
        let must_sweep = request.reach == Reach::Near && (span.is_foreign || terms.is_sharing);
        return sweep(request, terms).filter(|_| must_sweep).or(Some(take(request, span, terms)));
    }
    let reuse =
        || ready_view(request, map, terms.views).filter(|_| !request.is_optional).map(Plan::Reuse);
    let served = sweep(request, terms).or_else(|| match terms.supply {
        Supply::Pages => match extension(request, map, terms) {
            Some(plan @ Plan::Extend { bytes, .. })
                if terms.budget.reserved_bytes() + bytes > terms.ceiling_bytes
                    && request.spares_growth =>
            {
                reuse().or_else(|| instead_of_growth(request, map, terms, bytes)).or(Some(plan))
            }
            plan => plan.or_else(reuse),
        },
        Supply::Segments => segment(request, terms),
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
    if terms.views.retired_count() > MOST_RETIRED_VIEWS {
        return None;
    }
    let choice = page_choices(request, map, terms).next()?;
    match lacking_bytes(request, choice.free_bytes(map, terms.pages), &choice) {
        0 => Some(Plan::Map { sizes: choice.sizes }),
        bytes if bytes + terms.sizes.step_bytes < growth_bytes => {
            growth(request, map, terms, &choice, bytes)
        }
        _ => None,
    }
}

fn lacking_bytes(request: &Request, free_bytes: u64, choice: &PageChoice) -> u64 {
    request.bytes.saturating_sub(free_bytes).next_multiple_of(choice.unit_bytes)
}

/// No memory on the map fits, and there is too little room to grow.
fn under_pressure(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let reuse = || ready_view(request, map, terms.views).map(Plan::Reuse);
    let anywhere = Request { is_contiguous: false, ..*request };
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
            (extension(request, map, terms))
                .or(look(&anywhere, request.reach).filter(|_| request.is_contiguous))
                .or_else(reuse)
                .or_else(|| view_with_all_room(request, map, terms))
                .or_else(|| wait(request, map, terms))
                .or_else(|| exchange_pages(request, map, terms))
        }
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
    page_choices(request, map, terms).find_map(|choice| {
        let room_bytes = choice.room_bytes(terms);
        let lacking_bytes = lacking_bytes(request, choice.free_bytes(map, terms.pages), &choice);
        let bytes = if let Goal::Hole(_) = request.goal {
            room_bytes.min(request.bytes.next_multiple_of(choice.unit_bytes))
        } else {
            lacking_bytes
        };
        let grown = (bytes > 0 && lacking_bytes <= room_bytes)
            .then(|| growth(request, map, terms, &choice, bytes));
        grown.flatten().or((lacking_bytes == 0).then_some(Plan::Map { sizes: choice.sizes }))
    })
}

/// An even pool may have enough free pages for a request only if all their sizes are counted. It
/// then looks for idle pages to give back, and grows again by pages of one size.
fn exchange_pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let may_suffice = whole_bytes(map, terms.pages) + terms.budget.room_bytes() >= request.bytes;
    look(request, Reach::Idle).filter(|_| terms.pages.is_even() && may_suffice)
}

/// Pages for a growable block. It keeps all of each, so while there is room it gets none that is
/// larger than it asks for.
fn pages(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    if request.reach.is_exhaustive() {
        return view_with_all_room(request, map, terms).or_else(|| wait(request, map, terms));
    }
    let free = map.spans().iter().flat_map(|span| terms.pages.inside(&span.range()));
    let mut small_bytes = 0;
    _ = free.filter(|page| page.bytes() <= request.bytes).any(|page| {
        small_bytes += page.bytes();
        small_bytes >= request.bytes
    });
    let choice = page_choices(request, map, terms).next()?;
    match lacking_bytes(request, small_bytes, &choice) {
        0 => Some(Plan::Map { sizes: 0..=request.bytes }),
        bytes => sweep(request, terms)
            .or_else(|| {
                growth(request, map, terms, &choice, bytes)
                    .filter(|_| bytes <= terms.budget.room_bytes())
            })
            .or(look(request, Reach::Finished)),
    }
}

/// The part of some new memory, with the free memory in front of it, that goes to the heap which asked.
pub(crate) fn first_share(request: &Request, range: Range<u64>, sizes: Sizes) -> Range<u64> {
    range.start..share_end(request, request.end_from(range.start), sizes).min(range.end)
}

fn growth_after_release(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let fits = map.spans().iter().any(|span| request.end_from(span.start) <= span.end);
    let grown = match terms.supply {
        Supply::Pages => extension(request, map, terms),
        _ => segment(request, terms),
    };
    grown.or_else(|| release(map, terms, padded_bytes(request))).or(fits.then_some(Plan::StartOver))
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
