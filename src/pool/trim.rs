//! Giving free pages and segments back to the driver.

use std::ops::Range;

use super::free_map::{self, Recipient};
use super::reclaim::reclaim_all;
use super::transfer::{Transfer, grant};
use super::{Locked, State};
use crate::backing::Page;
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{self, Aim, Goal, Request};

/// Releases free pages whose work has finished, the highest first, down to `level` bytes.
pub(crate) fn trim<D: Driver>(pool: &mut Locked<D>, level: u64, aim: Aim) -> Result<(), Error> {
    reclaim_all(pool)?;
    if pool.state.memory.budget().is_frozen() || pool.shared.check_awake().is_err() {
        return Ok(());
    }
    map_idle(pool)?;
    release_down_to(pool, level, aim)?;
    let State { memory, demand, .. } = &mut *pool.state;
    demand.note_trim(memory.budget().reserved_bytes());
    memory.release_due((pool.scope, &pool.shared.streams), usize::MAX)
}

/// Makes a map of all the free memory on which no stream has work, and that could be part of a page.
pub(super) fn map_idle<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    free_map::fill(pool, Recipient::OUTSIDER, &Request::new(Goal::Budget, u64::MAX))
}

/// As `trim`, from the map that a search has made. Says whether anything went.
pub(super) fn make_room<D: Driver>(pool: &mut Locked<D>, level_bytes: u64) -> Result<bool, Error> {
    let before_bytes = pool.state.memory.budget().reserved_bytes();
    release_down_to(pool, level_bytes, Aim::AtMost)?;
    let budget = pool.state.memory.budget_mut();
    if budget.reserved_bytes() < before_bytes {
        // What the driver refused before says nothing of what it has now.
        budget.set_obtainable(u64::MAX);
    }
    Ok(budget.reserved_bytes() < before_bytes)
}

fn release_down_to<D: Driver>(pool: &mut Locked<D>, level: u64, aim: Aim) -> Result<(), Error> {
    for position in (0..pool.state.map.span_count()).rev() {
        let (memory, span) = (&pool.state.memory, pool.state.map.span(position));
        let (pages, reserved_bytes) =
            (memory.pages().inside(&span), memory.budget().reserved_bytes());
        release(pool, Page::extent(policy::to_release(pages, reserved_bytes, level, aim)))?;
    }
    Ok(())
}

/// Makes new pages this size, and replaces the free ones that are larger, at the same addresses.
/// They go to the large heap of `heir`, where most of them were.
pub(super) fn shrink_pages<D: Driver>(
    pool: &mut Locked<D>,
    page_bytes: u64,
    heir: Option<LaneId>,
) -> Result<(), Error> {
    pool.state.memory.set_page_bytes(page_bytes);
    map_idle(pool)?;
    for position in 0..pool.state.map.span_count() {
        let mut rest = pool.state.map.span(position);
        loop {
            let is_large = |page: &Page| page.bytes() > page_bytes;
            let mut runs =
                pool.state.memory.pages().inside(&rest).chunk_by(|a, b| is_large(a) == is_large(b));
            let Some(range) = runs.rfind(|run| is_large(&run[0])).map(Page::extent) else { break };
            rest.end = range.start;
            if release(pool, range.clone())?
                && pool.state.memory.add_pages(
                    pool.scope,
                    range.start,
                    range.end - range.start,
                    page_bytes,
                )?
                && let Some(lane) = heir
            {
                let State { lanes, memory, .. } = &mut *pool.state;
                grant(pool.shared.core(lane), lanes, memory, &range, Class::Large)?;
            }
        }
    }
    Ok(())
}

/// Releases the pages in a range of the map, and says whether it was still free.
fn release<D: Driver>(pool: &mut Locked<D>, range: Range<u64>) -> Result<bool, Error> {
    let context = pool.fence_context();
    let is_free = !range.is_empty()
        && Transfer::new(Recipient::OUTSIDER, false).secure(pool, &range, false)?;
    if is_free {
        pool.state.memory.release(context, range)?;
    }
    Ok(is_free)
}
