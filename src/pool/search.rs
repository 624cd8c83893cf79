//! The loop at the heart of every miss: make a map of the free memory, plan, and carry the plan out.

use std::ops::Range;

use super::free_map::{self, Recipient};
use super::rivals::Rivals;
use super::transfer::Transfer;
use super::{Core, Failure, Locked, State, trim};
use crate::backing::{Page, Supply};
use crate::driver::Driver;
use crate::error::Error;
use crate::policy::{self, Cause, Plan, Reach, Request, Terms};

/// How many plans may fail, with no other lane to blame, before a search gives up.
const MOST_FAILURES: u32 = 6;

/// What came of a plan.
#[derive(PartialEq)]
enum Outcome {
    Found(Range<u64>),
    GoOn(Request),
    /// The map was stale, or the driver gave less than was planned.
    Failed,
    Refused,
}

/// Finds memory for a request. All of the range returned is safe for the recipient's stream, and is
/// either unowned or in its heap already.
pub(super) fn search<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    first: Request,
) -> Result<Range<u64>, Failure> {
    let (mut request, mut rivals, mut failures) = (first, Rivals::new(pool.shared, recipient), 0);
    loop {
        let is_exhaustive = request.reach.is_exhaustive();
        if is_exhaustive {
            rivals.watch(&pool.state.lanes);
        }
        let outcome = match step(pool, recipient, &request)? {
            Outcome::Found(range) => return Ok(range),
            Outcome::GoOn(next) => {
                request = next;
                continue;
            }
            outcome => outcome,
        };
        let Terms { budget, supply, .. } = terms(pool, &recipient, &request);
        let cause = policy::cause(request.bytes, &pool.state.map, budget, supply);
        // A refusal is believed only if no other lane has allocated meanwhile. But unfinished memory
        // is asked about again and again, and that must not hold those lanes up.
        let was_outrun = rivals.have_allocated(&pool.state.lanes);
        let is_believed = !was_outrun || matches!(cause, Cause::Unfinished(_));
        failures += u32::from(!was_outrun);
        if (outcome == Outcome::Refused && is_believed) || failures > MOST_FAILURES {
            return Err(Failure::refused(request.bytes, cause));
        }
        if is_exhaustive {
            rivals.pause(&pool.state.lanes);
        }
        request = first.after_failure(request.reach);
    }
}

/// Makes one map and one plan, carries the plan out, and notes in the lanes' history what happened.
fn step<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    request: &Request,
) -> Result<Outcome, Error> {
    let (shared, is_surplus) = (pool.shared, request.reach == Reach::Surplus);
    let allocations =
        || is_surplus.then(|| shared.cores().iter().map(Core::handed_out).sum::<u64>());
    let allocations_before = allocations();

    free_map::fill(pool, recipient, request.reach)?;
    let plan = policy::plan(request, &pool.state.map, &terms(pool, &recipient, request));
    let mut transfer = Transfer::new(recipient, request.reach == Reach::Busy);
    let outcome = carry_out(pool, &mut transfer, request, &plan)?;

    let State { lanes, memory, .. } = &mut *pool.state;
    if is_surplus && !matches!(plan, Plan::Take(_)) {
        lanes.note_needed(request.bytes);
    }
    if let (Outcome::Found(range), Some(lane)) = (&outcome, recipient.lane) {
        if is_surplus && transfer.has_stolen() && !matches!(plan, Plan::Map { moved_bytes: 0, .. })
        {
            let heap_bytes = lanes.heap_bytes(lane) + memory.unowned().bytes_within(range);
            let is_contended = allocations() != allocations_before;
            lanes.history(lane).note_steal(heap_bytes, memory.budget(), is_contended);
        }
        if transfer.has_stolen_elsewhere() {
            shared.core(lane).counters().count_steal();
        }
    }
    Ok(outcome)
}

fn terms<'a, D: Driver>(
    pool: &'a Locked<D>,
    recipient: &Recipient,
    request: &Request,
) -> Terms<'a> {
    let (config, State { memory, lanes, .. }) = (&pool.shared.config, &*pool.state);
    let is_capturing = recipient.class.is_some() && recipient.queue.is_none();
    let is_barred = is_capturing && config.memory.traits.is_stream_ordered;
    Terms {
        sizes: config.sizes,
        budget: memory.budget(),
        pages: memory.pages(),
        supply: if is_barred { Supply::Nothing } else { memory.supply() },
        new_page_bytes: memory.page_bytes(),
        can_wait: recipient.can_wait(config),
        most_needed_bytes: (!config.has_budget).then(|| lanes.most_needed_with(request.bytes)),
    }
}

fn carry_out<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &mut Transfer,
    request: &Request,
    plan: &Plan,
) -> Result<Outcome, Error> {
    let (context, Recipient { stream, queue, .. }) = (pool.fence_context(), transfer.recipient());
    let found = match *plan {
        Plan::Take(ref range) => transfer.secure(pool, range, true)?.then(|| range.clone()),
        Plan::Map { ref anchor, moved_bytes, fresh_bytes } => {
            let State { map, memory, .. } = &mut *pool.state;
            policy::choose_donors(request, map, memory.pages(), anchor, moved_bytes);
            if !secure_donors(pool, transfer)? || !transfer.secure(pool, anchor, true)? {
                return Ok(Outcome::Failed);
            }
            let State { map, memory, .. } = &mut *pool.state;
            let mapped =
                memory.map_pages(context, anchor.end, map.donors(), fresh_bytes, stream)?;
            mapped.map(|mapped| anchor.start..mapped.end)
        }
        Plan::Segment { bytes, least_bytes } => {
            let added =
                pool.state.memory.add_segment(context, bytes, least_bytes, queue.zip(stream))?;
            added.map(|segment| policy::first_share(request, segment, pool.shared.config.sizes))
        }
        Plan::Release { level_bytes } if trim::make_room(pool, level_bytes)? => {
            return Ok(Outcome::GoOn(*request));
        }
        Plan::Shrink { page_bytes, then } => {
            return trim::shrink_pages(pool, page_bytes).map(|()| Outcome::GoOn(then));
        }
        Plan::Look(then) => return Ok(Outcome::GoOn(then)),
        Plan::Release { .. } | Plan::StartOver => None,
        Plan::Refuse => return Ok(Outcome::Refused),
    };
    Ok(found.map_or(Outcome::Failed, Outcome::Found))
}

/// Secures the map's donors, a run of neighbours at a time.
fn secure_donors<D: Driver>(pool: &mut Locked<D>, transfer: &mut Transfer) -> Result<bool, Error> {
    let mut position = 0;
    let touch = |one: &Page, next: &Page| one.range().end == next.range().start;
    while let Some(run) = pool.state.map.donors()[position..].chunk_by(touch).next() {
        position += run.len();
        if !transfer.secure(pool, &Page::extent(run), false)? {
            return Ok(false);
        }
    }
    Ok(true)
}
