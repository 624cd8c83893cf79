//! Giving up free memory at the caller's wish.

use std::ops::Range;

use super::context::Miss;
use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::gather::{self, Recipient};
use crate::policy::{Aim, Goal, Request};

/// Releases free pages whose work has finished, the highest first, down to `level_bytes`.
pub(crate) fn trim<D: Driver>(
    miss: &mut Miss<D>,
    level_bytes: u64,
    aim: Aim,
) -> Result<(), Failure> {
    let Miss { holdings, reclaimer, map, demand, .. } = miss;
    reclaimer.reclaim_all(holdings)?;
    if holdings.memory.budget().is_frozen() || holdings.shared.check_awake().is_err() {
        return Ok(());
    }
    gather::survey_idle(holdings, map)?;
    gather::release_down_to(holdings, map, level_bytes, aim)?;
    demand.note_trim(holdings.memory.budget().reserved_bytes());
    Ok(holdings.memory.release_due(holdings.fence_context(), usize::MAX)?)
}

/// Every run of free memory on which no stream has work. This allocates host memory.
pub(crate) fn free_runs<D: Driver>(
    Miss { holdings, map, .. }: &mut Miss<D>,
) -> Result<Vec<Range<u64>>, Error> {
    let every_byte = Request { depth: u64::MAX, ..Request::new(Goal::Run, 1) };
    gather::survey(holdings, map, &Recipient::OUTSIDER, &every_byte)?;
    Ok((0..map.span_count()).map(|position| map.span(position)).collect())
}
