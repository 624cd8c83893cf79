//! Giving up free memory at the caller's wish.

use std::ops::Range;

use super::context::Miss;
use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::gather::{self, Recipient};
use crate::policy::{Aim, Goal, Request};

/// Gives up free memory whose work has finished, the highest first, down to `level_bytes`. Returns its size.
/// Pages are only staged, and go back to the driver when the caller runs the job.
pub(crate) fn trim<D: Driver>(
    miss: &mut Miss<D>,
    level_bytes: u64,
    aim: Aim,
) -> Result<u64, Failure> {
    let Miss { holdings, reclaimer, map, demand, .. } = miss;
    holdings.memory.check_no_job()?;
    let before_bytes = holdings.memory.budget().reserved_bytes();
    reclaimer.reclaim_all(holdings)?;
    if !holdings.memory.budget().is_frozen() && holdings.shared.check_awake().is_ok() {
        gather::survey_idle(holdings, map)?;
        gather::release_down_to(holdings, map, level_bytes, aim)?;
        demand.note_trim(holdings.memory.budget().reserved_bytes());
        holdings.memory.release_due(holdings.fence_context(), usize::MAX)?;
    }
    Ok(before_bytes - holdings.memory.budget().reserved_bytes())
}

/// Every run of free memory on which no stream has work. This allocates host memory.
pub(crate) fn free_runs<D: Driver>(
    Miss { holdings, map, .. }: &mut Miss<D>,
) -> Result<Vec<Range<u64>>, Error> {
    let every_byte = Request { depth: u64::MAX, ..Request::new(Goal::Run, 1) };
    gather::survey(holdings, map, &Recipient::OUTSIDER, &every_byte)?;
    Ok((0..map.span_count()).map(|position| map.span(position)).collect())
}
