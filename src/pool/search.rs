//! The loop at the heart of every miss: make a map of the free memory, plan, and carry the plan out.

use std::ops::Range;

use super::free_map::{self, Recipient};
use super::rivals::Rivals;
use super::sweep::{Sweep, take_over};
use super::terms::{has_other_lanes, note_demand, takes_turns, terms};
use super::transfer::Transfer;
use super::{Failure, Locked, trim, views};
use crate::arena::Heap;
use crate::block::OwnedBlock;
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{self, Cause, Goal, Plan, Reach, Request, Terms};

/// How many plans may fail, with no other lane to blame, before a search gives up.
const MOST_FAILURES: u32 = 6;

/// What a search has found.
pub(super) enum Found {
    /// It is safe for the recipient's stream, and is either unowned or in its heap already. For a
    /// growable block it is the new addresses.
    Range(Range<u64>),
    /// A view, or a block of the heap.
    Block(OwnedBlock),
}

/// What came of a plan.
enum Outcome {
    Found(Found),
    GoOn(Request),
    /// The map was stale, or the driver gave less than was planned.
    Failed,
    Refused,
}

/// Finds memory for a request.
pub(super) fn search<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    first: Request,
) -> Result<Found, Failure> {
    recipient.lane.inspect(|&lane| pool.state.lanes.activity_mut(lane).note_miss(first.bytes));
    let mut sweep = Sweep::default();
    let found = search_with(pool, recipient, first, &mut sweep);
    sweep.finish(pool, recipient.lane);
    found
}

fn search_with<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    first: Request,
    sweep: &mut Sweep,
) -> Result<Found, Failure> {
    let (mut request, mut rivals, mut failures) = (first, Rivals::new(pool.shared, recipient), 0);
    loop {
        let is_exhaustive = request.reach.is_exhaustive();
        if is_exhaustive {
            rivals.watch(&pool.state.lanes);
        }
        let is_refused = match step(pool, recipient, &request, sweep) {
            Ok(Outcome::Found(found)) => return Ok(found),
            Ok(Outcome::GoOn(next)) => {
                request = next;
                continue;
            }
            // The view was only to spare growth, so the pool grows.
            Err(Failure::Refused(_) | Failure::Error(Error::NoAddresses { .. }))
                if request.spares_growth && !is_exhaustive =>
            {
                request.spares_growth = false;
                continue;
            }
            outcome => matches!(outcome?, Outcome::Refused),
        };
        let Terms { budget, supply, .. } = terms(pool, &recipient, sweep);
        let cause = policy::cause(request.bytes, &pool.state.map, budget, supply);
        // A refusal is believed only if no other lane has allocated meanwhile. But unfinished memory
        // is asked about again and again, and that must not hold those lanes up.
        let was_outrun = rivals.have_allocated(&pool.state.lanes);
        let is_believed = !was_outrun || matches!(cause, Cause::Unfinished(_));
        failures += u32::from(!was_outrun);
        if (is_refused && is_believed) || failures > MOST_FAILURES {
            return Err(Failure::refused(request.bytes, cause));
        }
        if is_exhaustive {
            rivals.pause(&pool.state.lanes);
        }
        request = first.after_failure(request.reach);
    }
}

/// Makes one map and one plan, and carries the plan out.
fn step<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    request: &Request,
    sweep: &mut Sweep,
) -> Result<Outcome, Failure> {
    if matches!(request.reach, Reach::Surplus | Reach::AllSurplus) {
        sweep.run(pool, &recipient, request)?;
    }
    free_map::fill(pool, recipient, request)?;
    if request.reach == Reach::Near {
        pool.state.demand.note_look(pool.state.map.unfinished_bytes() == 0);
    }
    // What the other lanes use is known only after a sweep.
    if request.reach != Reach::Near || !has_other_lanes(pool, &recipient) {
        note_demand(pool, &recipient, request);
    }
    let (map, terms) = (&pool.state.map, terms(pool, &recipient, sweep));
    let plan = policy::plan(request, map, &terms);
    match &plan {
        Plan::Take(range) => pool.state.demand.note_take(pool.state.map.is_foreign(range)),
        Plan::TakeOver => pool.state.demand.note_take(true),
        _ => {}
    }
    let mut transfer = Transfer::new(recipient, request.reach == Reach::Busy);
    let outcome = carry_out(pool, &mut transfer, request, &plan)?;
    if let Plan::Extend { anchor: Range { end: at, .. }, bytes, .. } | Plan::Grow { at, bytes, .. } =
        plan
        && takes_turns(pool, &recipient)
        && request.goal != Goal::Hole(Class::Small)
        && !request.is_contiguous
        && !matches!(outcome, Outcome::Failed)
    {
        pool.state.demand.note_growth(at + bytes);
    }
    if let (Outcome::Found(_), Some(lane)) =
        (&outcome, recipient.lane.filter(|_| recipient.class.is_some()))
    {
        let is_swept = sweep.has_stolen()
            && !matches!(&plan, Plan::Extend { anchor, .. } if anchor.is_empty());
        if transfer.has_stolen() || is_swept {
            pool.shared.core(lane).counters().count_steal();
        }
    }
    Ok(outcome)
}

fn carry_out<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &mut Transfer,
    request: &Request,
    plan: &Plan,
) -> Result<Outcome, Failure> {
    let (context, Recipient { stream, queue, lane, .. }) =
        (pool.fence_context(), transfer.recipient());
    let (sizes, lane) = (pool.shared.config.sizes, || lane.expect("only a lane asks for this"));

    let found = match (plan, request.goal) {
        (Plan::Take(range), _) => {
            transfer.secure(pool, range, true)?.then(|| Found::Range(range.clone()))
        }
        (Plan::TakeOver, _) => {
            match take_over(pool, &transfer.recipient()).map(|()| place(pool, lane(), request))? {
                Some(block) => Some(Found::Block(block)),
                None => return Ok(Outcome::GoOn(Request { may_take_over: false, ..*request })),
            }
        }
        (&Plan::Extend { ref anchor, bytes, page_bytes }, _) => {
            let range = anchor.start..anchor.end + bytes;
            let share = if request.scratch.is_some() {
                policy::first_share(request, range, sizes)
            } else {
                range
            };
            (transfer.secure(pool, anchor, true)?
                && pool.state.memory.add_pages(pool.scope, anchor.end, bytes, page_bytes)?)
            .then_some(Found::Range(share))
        }
        (&Plan::Grow { at, bytes, page_bytes }, _)
            if pool.state.memory.add_pages(pool.scope, at, bytes, page_bytes)? =>
        {
            return Ok(Outcome::GoOn(*request));
        }
        (Plan::Map { sizes }, Goal::Pages { at }) => {
            let range = at..at + request.bytes;
            views::lengthen(pool, transfer, lane(), range.clone(), sizes)?
                .then_some(Found::Range(range))
        }
        (Plan::Map { sizes }, _) => {
            views::allocate(pool, transfer, (lane(), request), None, sizes)?.map(Found::Block)
        }
        (&Plan::Reuse(position), _) => {
            let any_size = &(0..=u64::MAX);
            views::allocate(pool, transfer, (lane(), request), Some(position), any_size)?
                .map(Found::Block)
        }
        (&Plan::Segment { bytes, least_bytes }, _) => {
            let added =
                pool.state.memory.add_segment(context, bytes, least_bytes, queue.zip(stream))?;
            added.map(|segment| Found::Range(policy::first_share(request, segment, sizes)))
        }
        (&Plan::Release { level_bytes }, _) if trim::make_room(pool, level_bytes)? => {
            return Ok(Outcome::GoOn(*request));
        }
        (&Plan::Shrink { page_bytes, then }, _) => {
            trim::shrink_pages(
                pool,
                page_bytes,
                transfer.recipient().lane.filter(|_| request.scratch.is_none()),
            )?;
            return Ok(Outcome::GoOn(then));
        }
        (&Plan::Look(then), _) => return Ok(Outcome::GoOn(then)),
        (Plan::Grow { .. } | Plan::Release { .. } | Plan::StartOver, _) => None,
        (Plan::Refuse, _) => return Ok(Outcome::Refused),
    };
    Ok(found.map_or(Outcome::Failed, Outcome::Found))
}

/// Has a lane's heap choose a place for the block.
fn place<D: Driver>(pool: &Locked<D>, lane: LaneId, request: &Request) -> Option<OwnedBlock> {
    let mut heaps = pool.shared.core(lane).heaps();
    heaps.stock(request.bytes, Heap::RANGE_SPARES, true);
    heaps.allocate(request.bytes, request.align, None).ok()
}
