//! Giving up free memory at the caller's wish.

use super::context::Miss;
use crate::backing::Supply;
use crate::driver::Driver;
use crate::error::Failure;
use crate::gather;
use crate::policy::Aim;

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
    let may_release =
        holdings.memory.supply() != Supply::Nothing && !holdings.memory.budget().is_frozen();
    if may_release && holdings.shared.check_awake().is_ok() {
        gather::survey_idle(holdings, map)?;
        gather::release_down_to(holdings, map, level_bytes, aim)?;
        demand.note_trim(holdings.memory.budget().reserved_bytes());
        holdings.memory.release_due(holdings.fence_context(), usize::MAX)?;
    }
    Ok(before_bytes - holdings.memory.budget().reserved_bytes())
}
