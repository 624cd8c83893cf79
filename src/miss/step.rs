//! One step of a search: look at the free memory, ask the policy for a plan, and carry the plan out.

use std::ops::{Range, RangeInclusive};

use super::context::{Miss, Outcome, Search};
use super::terms::{has_other_lanes, needed_bytes, terms};
use crate::block::OwnedBlock;
use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::gather::{self, Recipient, Transfer};
use crate::policy::{self, Heuristic, Plan, Reach, Request};

/// What a step has found.
pub(super) enum Found {
    /// Memory that is safe for the recipient's stream, and is either unowned or in the recipient's
    /// heap already. For a growable block it is the new addresses.
    Range(Range<u64>),
    View(OwnedBlock),
}

pub(super) fn step<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    search: &mut Search<'a, D>,
) -> Result<Outcome<Found>, Failure> {
    look(miss, search)?;
    let widened = miss.holdings.memory.widen_addresses(miss.holdings.scope);
    let plan = policy::plan(&search.request, miss.map, &terms(miss, search));
    let is_ready = miss.holdings.memory.is_ready_only();
    if plan == Plan::Refuse && !search.request.is_optional && !is_ready {
        // Another thread's job may have the very pages that the request lacks.
        miss.holdings.memory.check_no_job()?;
        widened?;
    } else if plan.changes_pages() {
        miss.holdings.memory.check_no_job()?;
    }
    search.request.has_grown |= matches!(plan, Plan::Extend { .. });
    search.releases += u32::from(matches!(plan, Plan::Release { .. }));
    match carry_out(miss, search, &plan) {
        // A release may stage some pages and then find a table full. The job comes before any remedy.
        Ok(_) | Err(Failure::Full(_)) if miss.holdings.memory.has_staged() => Err(Failure::Paging),
        outcome => outcome,
    }
}

/// Fills the map with the free memory within the request's reach, and tells the demand what it shows.
fn look<D: Driver>(miss: &mut Miss<D>, search: &mut Search<D>) -> Result<(), Error> {
    let Miss { holdings, reclaimer, demand, map, .. } = miss;
    let has_looked = std::mem::replace(&mut search.has_looked, true);
    let (Search { recipient, request, sweep, .. }, config) = (search, &holdings.shared.config);
    recipient
        .lane
        .inspect(|&lane| holdings.lanes.activity_mut(lane).note_miss(request.bytes, config.tuning));
    match request.reach {
        Reach::Surplus | Reach::AllSurplus => {
            if sweep.begin(holdings, recipient) {
                let is_victim = |lanes: &_, lane| gather::is_victim(config, lanes, recipient, lane);
                reclaimer.collect_ordinary(holdings, is_victim)?;
            }
            sweep.run(holdings, demand, recipient, request)?;
        }
        Reach::Near => {}
        Reach::Outgrown => gather::age_own_segments(holdings, recipient),
        // These maps come straight after another exhaustive one, unless a job has run in between.
        Reach::Busy if has_looked => {}
        Reach::Finished | Reach::Idle if has_looked && request.depth > 1 => {}
        Reach::Idle if recipient.lane.is_none() => reclaimer.reclaim_all(holdings)?,
        Reach::Finished | Reach::Busy | Reach::Idle => {
            reclaimer.collect_ordinary(holdings, |_, _| true)?
        }
    }
    if request.begins_turn {
        // The plan for such a request reads no map, and lanes that share pay for this step at every turn.
        return Ok(());
    }
    gather::survey(holdings, map, recipient, request)?;
    if request.reach == Reach::Near {
        demand.note_look(map.unfinished_bytes() == 0);
    }
    // What the other lanes use is known only after a sweep. A request that cannot fit is no demand.
    let is_known = request.reach != Reach::Near || !has_other_lanes(holdings.lanes, recipient);
    let may_fit = request.bytes <= map.free_bytes() + holdings.memory.budget().room_bytes();
    if is_known && may_fit && !request.reach.is_exhaustive() {
        demand.note_needed(needed_bytes(holdings, recipient) + request.bytes);
    }
    Ok(())
}

fn carry_out<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    search: &mut Search<'a, D>,
    plan: &Plan,
) -> Result<Outcome<Found>, Failure> {
    let (Miss { holdings, map, layout, .. }, Search { recipient, request, .. }) = (miss, &*search);
    let (context @ (scope, _), tuning) = (holdings.fence_context(), holdings.shared.config.tuning);
    let (Recipient { stream, queue, .. }, again) = (*recipient, Outcome::Next(*request));
    let lane = || recipient.lane.expect("only a lane asks for this");
    let transfer = &mut Transfer::new(holdings, map, *recipient, request.reach == Reach::Busy);
    let found = |found: Option<Found>| found.map_or(Outcome::Failed, Outcome::Done);

    let outcome = match *plan {
        Plan::Take(ref range) => {
            found(transfer.secure(range, true)?.then(|| Found::Range(range.clone())))
        }
        Plan::TakeOver => {
            gather::take_over(transfer.holdings, recipient)?;
            Outcome::Next(Request { may_take_over: false, begins_turn: false, ..*request })
        }
        Plan::Extend { ref anchor, .. } if !transfer.secure(anchor, true)? => Outcome::Failed,
        Plan::Extend { growth, .. } | Plan::Grow(growth) => {
            transfer.holdings.memory.stage_growth(scope, growth).map(|()| again)?
        }
        Plan::Split(ref range) => {
            let may_split = gather::split(transfer.holdings, transfer.map, range.clone())?;
            Outcome::Next(Request { may_split, ..*request })
        }
        Plan::Lengthen { at, ref sizes } => {
            let range = at..at + request.bytes;
            unmap_for(transfer, request)?;
            let is_mapped = gather::lengthen_view(transfer, layout, lane(), range.clone(), sizes)?;
            found(is_mapped.then_some(Found::Range(range)))
        }
        Plan::Map { ref sizes } => {
            unmap_for(transfer, request)?;
            let position = view_to_change(transfer, request, sizes)?;
            found(
                gather::make_view(transfer, layout, (lane(), request), position, sizes)?
                    .map(Found::View),
            )
        }
        Plan::Reuse(position) => {
            let (position, any_size) = (Some(position), &(0..=u64::MAX));
            found(
                gather::make_view(transfer, layout, (lane(), request), position, any_size)?
                    .map(Found::View),
            )
        }
        Plan::Segment { bytes, least_bytes } => {
            let added = transfer.holdings.memory.add_segment(
                context,
                bytes,
                least_bytes,
                queue.zip(stream),
            )?;
            found(added.map(|segment| Found::Range(policy::first_share(request, segment, tuning))))
        }
        Plan::Release { level_bytes } => {
            if gather::make_room(transfer.holdings, transfer.map, level_bytes)? {
                again
            } else {
                Outcome::Failed
            }
        }
        Plan::Look(then) => Outcome::Next(then),
        Plan::StartOver => Outcome::Failed,
        Plan::Refuse => Outcome::Refused,
    };
    let is_all_new = matches!(plan, Plan::Extend { anchor, .. } if anchor.is_empty());
    search.has_stolen = transfer.has_stolen() || (search.sweep.has_stolen() && !is_all_new);
    Ok(outcome)
}

/// Unmaps as many pages of retired views as a request is about to map.
fn unmap_for(transfer: &mut Transfer<impl Driver>, request: &Request) -> Result<(), Error> {
    let holdings = &mut *transfer.holdings;
    let pages = request.bytes / holdings.shared.config.tuning.page_bytes;
    holdings.memory.release_due(holdings.fence_context(), pages as usize)
}

/// The idle view that is best changed for a request, if any is better than a new one.
fn view_to_change<D: Driver>(
    Transfer { holdings, map, .. }: &Transfer<D>,
    request: &Request,
    sizes: &RangeInclusive<u64>,
) -> Result<Option<usize>, Error> {
    let ((scope, streams), config) = (holdings.fence_context(), &holdings.shared.config);
    let (views, has_passed) = (holdings.memory.views(), |fence| streams.has_passed(fence));
    streams.poll(scope, views.awaited(has_passed))?;
    let position = policy::view_to_change(
        request,
        map,
        views,
        (config.tuning.largest_page_bytes(), sizes),
        has_passed,
    );
    Ok(position.filter(|_| config.tuning.heuristics.has(Heuristic::Mending)))
}
