//! A parent raises the share of a child that is short.

use std::ops::Range;

use super::tie::Tie;
use crate::backing::{Manner, bytes_in};
use crate::driver::Driver;
use crate::error::{Cause, Failure, Need, Shape};
use crate::miss::{self, Miss};
use crate::policy::{Aim, Cut, Goal, Request};
use crate::stream::Fence;

/// What a parent may do for a child.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    /// Lease memory that has work queued on it.
    pub(super) may_be_busy: bool,
    /// If the parent has no run for the child, give credit or scattered pages. The child must then call the driver,
    /// to make pages or to map them into a view.
    pub(super) may_cost_calls: bool,
}

/// What has come of a child's request. A parent that has too little gives its own refusal instead.
pub(super) enum Lent {
    Bytes(u64),
    /// The child's budget has no room for it, or the offer has nothing of that shape.
    Nothing,
}

/// Raises a child's share by what its refused request needs.
pub(super) fn lend<D: Driver>(tie: &mut Tie<D>, need: Need, offer: Offer) -> Result<Lent, Failure> {
    let is_ready_only = tie.parent.state.memory.is_ready_only();
    let wants_run = need.shape == Shape::Run && tie.passes_memory();
    if offer.may_cost_calls {
        // An earlier offer has let the parent grow for the run. Growing now would undo the releases that credit needs.
        tie.parent.state.memory.set_manner(Manner::Ready);
    }
    let run = if wants_run { lease_run(tie, need, offer) } else { Ok(Lent::Nothing) };
    let has_failed = matches!(run, Ok(Lent::Nothing) | Err(Failure::Refused(_)));
    if !has_failed || (wants_run && !offer.may_cost_calls) || is_ready_only {
        return run;
    }
    tie.parent.state.memory.set_manner(Manner::Usual);
    let unit_bytes = tie.child.state.memory.budget().unit_bytes();
    let bytes = need.lacking_bytes.next_multiple_of(unit_bytes);
    if bytes > tie.headroom_bytes() {
        run
    } else if !tie.is_inside() || need.shape == Shape::Budget {
        miss::find_budget(&mut Miss::of(&mut tie.parent), bytes)?;
        tie.credit(bytes);
        Ok(Lent::Bytes(bytes))
    } else if tie.child.state.memory.pages().is_paged() {
        lease_pages(tie, bytes).map_err(|failure| match (failure, run) {
            // The refusal of the run asks the family for more, since any free bytes count towards a run.
            (Failure::Refused(_), Err(refused)) => refused,
            _ => failure,
        })
    } else {
        run
    }
}

/// Leases one run. The child pays for it with its unspent credit first.
fn lease_run<D: Driver>(tie: &mut Tie<D>, need: Need, offer: Offer) -> Result<Lent, Failure> {
    let most_bytes = tie.headroom_bytes() + tie.unspent_bytes();
    let (tuning, budget) = (tie.child.shared.config.tuning, tie.child.state.memory.budget());
    let request = if tie.is_inside() {
        // Small blocks get a whole step, so that each does not need a lease of its own.
        let bytes = need.run_bytes.next_multiple_of(tuning.step_bytes).min(most_bytes);
        Request::new(Goal::Lease(Cut::Bytes), bytes.max(need.run_bytes))
    } else {
        let (align, wants_large_pages) = (budget.unit_bytes(), need.wants_large_pages);
        let bytes = need.run_bytes.next_multiple_of(align);
        Request { align, wants_large_pages, ..Request::new(Goal::Lease(Cut::Pages), bytes) }
    };
    if request.bytes > most_bytes {
        return exchange_floor_run(tie, request, most_bytes);
    }
    let range = find(tie, request, offer)?;
    let paid_bytes = tie.unspent_bytes().min(bytes_in(&range));
    if bytes_in(&range) > most_bytes || !tie.lease(&range)? {
        return Ok(Lent::Nothing);
    }
    tie.end_credit(paid_bytes);
    Ok(Lent::Bytes(bytes_in(&range)))
}

fn find<D: Driver>(
    tie: &mut Tie<D>,
    request: Request,
    offer: Offer,
) -> Result<Range<u64>, Failure> {
    let miss = &mut Miss::of(&mut tie.parent);
    match miss::find_lease(miss, request) {
        Err(refused @ Failure::Refused(_)) if offer.may_be_busy => {
            miss::find_busy_lease(miss, &request)?.ok_or(refused)
        }
        found => found,
    }
}

/// Gives a child with an empty floor run a longer run in its place. The child's budget may have no room for both:
/// with a floor of 1 GiB and a budget of 4, this is how a child gets a buffer of 4 GiB.
fn exchange_floor_run<D: Driver>(
    tie: &mut Tie<D>,
    request: Request,
    most_bytes: u64,
) -> Result<Lent, Failure> {
    let floor_run = tie.entry().floor_run.clone();
    if !(bytes_in(&floor_run)..=most_bytes + bytes_in(&floor_run)).contains(&request.bytes) {
        return Ok(Lent::Nothing);
    }
    let holdings = &mut tie.child_holdings();
    let (scope, streams) = holdings.fence_context();
    holdings.disown_surplus();
    holdings.memory.poll(scope, streams, None)?;
    if !holdings.memory.unowned().covers(&floor_run, |it| it == Fence::PASSED)
        || !tie.end_lease(&floor_run)?
    {
        return Ok(Lent::Nothing);
    }
    // The search must leave the pages of the floor run as they are, in case the child has to get the floor run back.
    tie.parent.state.memory.set_manner(Manner::Ready);
    let paid_bytes = tie.unspent_bytes().min(request.bytes - bytes_in(&floor_run));
    let found = miss::find_lease(&mut Miss::of(&mut tie.parent), request);
    match found.and_then(|range| Ok(tie.lease(&range)?.then_some(range))) {
        Ok(Some(range)) => {
            tie.edit_entry(|entry| {
                entry.floor_run = range.start..range.start + bytes_in(&floor_run)
            });
            tie.end_credit(paid_bytes);
            Ok(Lent::Bytes(request.bytes))
        }
        failed => {
            tie.lease_behind(&floor_run, Fence::PASSED);
            failed.map(|_| Lent::Nothing)
        }
    }
}

/// Leases whole pages of `bytes` in all, wherever they lie, for the child to map into a view.
fn lease_pages<D: Driver>(tie: &mut Tie<D>, bytes: u64) -> Result<Lent, Failure> {
    let mut lent_bytes = 0;
    while lent_bytes < bytes {
        let request = Request::new(Goal::Lease(Cut::Scattered), bytes - lent_bytes);
        let range = miss::find_lease(&mut Miss::of(&mut tie.parent), request)?;
        if bytes_in(&range) > tie.headroom_bytes() || !tie.lease(&range)? {
            break;
        }
        lent_bytes += bytes_in(&range);
    }
    Ok(if lent_bytes == 0 { Lent::Nothing } else { Lent::Bytes(lent_bytes) })
}

/// Gives the driver free pages of a parent whose child has the budget for a request, and finds the device full.
pub(super) fn make_room_on_device<D: Driver>(
    parent: &mut Miss<D>,
    reserved_bytes: u64,
    need: Need,
) -> Result<(), Failure> {
    match miss::trim(parent, reserved_bytes.saturating_sub(need.lacking_bytes), Aim::AtMost)? {
        0 => Err(Failure::device_is_full(need.lacking_bytes, 0)),
        _ => Ok(()),
    }
}

/// Leases a run of exactly `bytes`, for a floor.
pub(super) fn lease_floor<D: Driver>(tie: &mut Tie<D>, bytes: u64) -> Result<Range<u64>, Failure> {
    let request = Request::new(Goal::Lease(Cut::Bytes), bytes);
    let range = miss::find_lease(&mut Miss::of(&mut tie.parent), request)?;
    tie.lease(&range)?.then_some(range).ok_or(Failure::refused(bytes, Cause::NoRoom))
}
