//! Giving free pages and segments back to the driver, and splitting large pages.

use std::ops::Range;

use super::{Recipient, Transfer};
use crate::backing::Page;
use crate::driver::Driver;
use crate::error::{Failure, Table};
use crate::policy::{self, Aim, FreeMap};
use crate::pool::Holdings;

/// Releases the whole pages on a map of idle memory, the highest first, until `level_bytes` are reserved.
/// For pages, that only stages a job.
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
        if is_secured(holdings, map, &range)? {
            holdings.memory.release(holdings.fence_context(), range)?;
        }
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

/// Stages the split of the large pages in `range`, which is unowned. Says whether it has: it cannot while
/// any stream has work on them, or if the table has no entries for the new pages.
pub(crate) fn split<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    range: Range<u64>,
) -> Result<bool, Failure> {
    if !is_secured(holdings, map, &range)? {
        return Ok(false);
    }
    match holdings.memory.stage_split(holdings.fence_context(), range) {
        Err(Failure::Full(Table::Pages)) => Ok(false),
        staged => staged.map(|()| true),
    }
}

/// Makes a range of the map unowned, and says whether it was still free and its work has finished.
fn is_secured<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    range: &Range<u64>,
) -> Result<bool, Failure> {
    Ok(!range.is_empty()
        && Transfer::new(holdings, map, Recipient::OUTSIDER, false).secure(range, false)?)
}
