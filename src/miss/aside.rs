//! Finding memory that is for none of the pool's lanes: for a child, or to keep ready.

use std::ops::Range;

use super::context::{Miss, Outcome, Search};
use super::remedies::Remedies;
use super::search::search;
use super::step::{Found, step};
use crate::backing::{PageTable, bytes_in, overlap};
use crate::block::ALIGN;
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure, Refusal};
use crate::gather::{self, Recipient};
use crate::policy::{self, Goal, Reach, Request};

/// An attempt to release free memory, until the budget has room for the request's bytes.
pub(super) fn free_budget<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    search: &mut Search<'a, D>,
) -> Result<Outcome<()>, Failure> {
    miss.holdings.memory.check_no_job()?;
    if miss.holdings.memory.budget().room_bytes() >= search.request.bytes {
        return Ok(Outcome::Done(()));
    }
    step(miss, search)?.and_then(|_| Ok(Outcome::Done(())))
}

/// Lets the fences of the lanes' free memory age, if a search has been refused because of queued work.
pub(super) fn age_after<R>(
    miss: &mut Miss<impl Driver>,
    result: Result<R, Failure>,
) -> Result<R, Failure> {
    if let Err(Failure::Refused(Refusal { cause: Cause::Unfinished(_), .. })) = result {
        miss.holdings.disown_surplus();
    }
    result
}

/// Makes sure that `bytes` of the budget are unspent, for a child that asks the driver for its own memory.
pub(crate) fn find_budget<D: Driver>(miss: &mut Miss<D>, bytes: u64) -> Result<(), Failure> {
    let request = Request::new(Goal::Budget, bytes);
    let found = search(miss, (Recipient::OUTSIDER, request), Remedies::ALL, free_budget);
    age_after(miss, found)
}

/// Finds the memory for a lease, which is then unowned and has no work on it.
pub(crate) fn find_lease<D: Driver>(
    miss: &mut Miss<D>,
    request: Request,
) -> Result<Range<u64>, Failure> {
    let found = search(miss, (Recipient::OUTSIDER, request), Remedies::ALL, step);
    match age_after(miss, found)? {
        Found::Range(range) => Ok(range),
        Found::View(_) => unreachable!("only a lane gets a view"),
    }
}

/// Finds unowned memory for a lease that `find_lease` has refused, whatever work is queued on that memory.
pub(crate) fn find_busy_lease<D: Driver>(
    Miss { holdings, map, .. }: &mut Miss<D>,
    request: &Request,
) -> Result<Option<Range<u64>>, Error> {
    let Goal::Lease(cut) = request.goal else { return Ok(None) };
    gather::survey_unowned(holdings, map, Reach::Busy)?;
    Ok(policy::lease(request, cut, map, holdings.memory.pages()))
}

/// Makes sure that the pool has a free run of `bytes`. A run that is there already stays with its lane.
pub(crate) fn keep_ready<D: Driver>(miss: &mut Miss<D>, bytes: u64) -> Result<(), Failure> {
    if bytes == 0 {
        return Ok(());
    } else if bytes > miss.holdings.shared.budget_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let request = Request::new(Goal::Headroom, bytes.next_multiple_of(ALIGN));
    let config = &miss.holdings.shared.config;
    // An allocation can take busy memory behind a wait on the GPU, so that counts as ready too.
    let reach = if config.lanes_can_wait() { Reach::Busy } else { Reach::Idle };
    survey_all(miss, Request { reach, ..request })?;
    if miss.map.has_span_of(bytes) {
        return Ok(());
    }
    let found = search(miss, (Recipient::OUTSIDER, request), Remedies::NO_WAIT, step);
    age_after(miss, found).map(drop).map_err(|mut failure| {
        if let Failure::Refused(Refusal { need: Some(need), .. }) = &mut failure {
            need.can_wait = reach == Reach::Busy;
        }
        failure
    })
}

/// The size of the free memory outside `range`, busy or not.
pub(crate) fn free_bytes_outside<D: Driver>(
    miss: &mut Miss<D>,
    range: &Range<u64>,
) -> Result<u64, Error> {
    Ok(free_spans(miss)?.0.map(|span| bytes_in(&span) - bytes_in(&overlap(&span, range))).sum())
}

/// The size of the pages or segments that are wholly free, busy or not. A growing pool can give up nothing else.
pub(crate) fn free_page_bytes<D: Driver>(miss: &mut Miss<D>) -> Result<u64, Error> {
    free_spans(miss).map(|(spans, pages)| spans.map(|span| pages.whole_bytes(&span)).sum())
}

/// Whether any page is wholly free, or may turn out to be once queued work has finished.
pub(crate) fn may_have_free_pages<D: Driver>(miss: &mut Miss<D>) -> Result<bool, Error> {
    Ok(free_page_bytes(miss)? + miss.map.unfinished_bytes() > 0)
}

/// The pool's runs of free memory, busy or not, and its pages.
fn free_spans<'m, D: Driver>(
    miss: &'m mut Miss<D>,
) -> Result<(impl Iterator<Item = Range<u64>> + use<'m, D>, &'m PageTable), Error> {
    let everything = Request::new(Goal::Headroom, u64::MAX);
    survey_all(miss, Request { reach: Reach::Busy, depth: u64::MAX, ..everything })?;
    let map = &*miss.map;
    Ok(((0..map.span_count()).map(|position| map.span(position)), miss.holdings.memory.pages()))
}

fn survey_all<D: Driver>(miss: &mut Miss<D>, request: Request) -> Result<(), Error> {
    let Miss { holdings, reclaimer, map, .. } = miss;
    reclaimer.reclaim_all(holdings)?;
    gather::survey(holdings, map, &Recipient::OUTSIDER, &request)
}
