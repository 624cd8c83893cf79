//! Giving free pages and segments back to the driver.

use std::ops::Range;

use super::{Recipient, Transfer, survey_idle};
use crate::backing::Page;
use crate::driver::Driver;
use crate::error::Failure;
use crate::lane::{Class, LaneId};
use crate::policy::{self, Aim, FreeMap};
use crate::pool::Holdings;

/// Releases the whole pages on a map of idle memory, the highest first, until `level_bytes` are reserved.
pub(crate) fn release_down_to<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    level_bytes: u64,
    aim: Aim,
) -> Result<(), Failure> {
    for position in (0..map.span_count()).rev() {
        let pages = holdings.memory.pages().inside(&map.span(position));
        let reserved_bytes = holdings.memory.budget().reserved_bytes();
        let range = Page::extent(policy::to_release(pages, reserved_bytes, level_bytes, aim));
        release(holdings, map, range)?;
    }
    Ok(())
}

/// As `release_down_to`, so that the pool can grow again. Says whether anything went.
pub(crate) fn make_room<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    level_bytes: u64,
) -> Result<bool, Failure> {
    let before_bytes = holdings.memory.budget().reserved_bytes();
    release_down_to(holdings, map, level_bytes, Aim::AtMost)?;
    let budget = holdings.memory.budget_mut();
    if budget.reserved_bytes() < before_bytes {
        // What the driver refused before says nothing of what it has now.
        budget.set_obtainable(u64::MAX);
    }
    Ok(budget.reserved_bytes() < before_bytes)
}

/// Makes new pages this size, and replaces the free ones that are larger, at the same addresses.
/// The new pages go to the large heap of `heir`, where most of the old ones were.
pub(crate) fn shrink_pages<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    page_bytes: u64,
    heir: Option<LaneId>,
) -> Result<(), Failure> {
    holdings.memory.set_page_bytes(page_bytes);
    survey_idle(holdings, map)?;
    for position in 0..map.span_count() {
        let mut rest = map.span(position);
        loop {
            let is_large = |page: &Page| page.bytes() > page_bytes;
            let pages = holdings.memory.pages().inside(&rest);
            let mut runs = pages.chunk_by(|one, next| is_large(one) == is_large(next));
            let Some(range) = runs.rfind(|run| is_large(&run[0])).map(Page::extent) else { break };
            let bytes = range.end - range.start;
            rest.end = range.start;
            if release(holdings, map, range.clone())?
                && holdings.memory.add_pages(holdings.scope, range.start, bytes, page_bytes)?
                && let Some(lane) = heir
            {
                holdings.grant((lane, Class::Large), &range)?;
            }
        }
    }
    Ok(())
}

/// Releases the pages in a range of the map, and says whether the range was still free.
fn release<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    range: Range<u64>,
) -> Result<bool, Failure> {
    let is_free = !range.is_empty()
        && Transfer::new(holdings, map, Recipient::OUTSIDER, false).secure(&range, false)?;
    if is_free {
        holdings.memory.release(holdings.fence_context(), range)?;
    }
    Ok(is_free)
}
