//! Setting memory aside for a child pool.

use std::ops::Range;

use super::context::{Miss, Outcome, Search};
use super::remedies::Remedies;
use super::search::search;
use super::step::{Found, step};
use crate::driver::Driver;
use crate::error::Failure;
use crate::gather::Recipient;
use crate::policy::{Goal, Request};

/// An attempt to have the request's bytes of the budget unspent, by releasing free memory.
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

/// Lends `bytes` of the budget, for a child that asks the driver for its own memory.
pub(crate) fn set_budget_aside<D: Driver>(miss: &mut Miss<D>, bytes: u64) -> Result<(), Failure> {
    let request = Request::new(Goal::Budget, bytes);
    search(miss, (Recipient::OUTSIDER, request), Remedies::ALL, free_budget)?;
    miss.holdings.memory.budget_mut().lend(bytes);
    Ok(())
}

/// Takes a run of `bytes` out of a fixed pool's memory, for a child to live in.
pub(crate) fn set_run_aside<D: Driver>(
    miss: &mut Miss<D>,
    bytes: u64,
) -> Result<Range<u64>, Failure> {
    let request = Request::new(Goal::Run, bytes);
    match search(miss, (Recipient::OUTSIDER, request), Remedies::ALL, step)? {
        Found::Range(range) => {
            miss.holdings.memory.remove_unowned(&range);
            Ok(range)
        }
        Found::View(_) => unreachable!("only a lane gets a view"),
    }
}
