//! Lending part of a pool's budget, or of its memory, to a child.

use std::cell::Cell;

use crate::driver::Driver;
use crate::error::{Cause, Error, Failure};
use crate::miss::{Miss, set_budget_aside, set_run_aside};
use crate::pool::{Handle, Locked, Origin, Share, lender, with_share};

/// Sets `bytes` aside for a child: a run of the pool's memory with `as_region`, or else budget.
pub(crate) fn lend<D: Driver>(
    pool: &mut Locked<D>,
    name: &str,
    bytes: u64,
    as_region: bool,
) -> Result<Origin<D>, Failure> {
    let miss = &mut Miss::begin(pool)?;
    let region = match as_region {
        true => Some(set_run_aside(miss, bytes)?),
        false => set_budget_aside(miss, bytes).map(|()| None)?,
    };
    let number = pool.state.children.add(name, bytes, region.clone());
    Ok(Origin::Parent(Share::new(pool.shared.keep(), number, bytes, region)))
}

/// Lets a new pool's parent list it.
pub(crate) fn announce<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let found = with_share(pool, |share, _| Some((share.parent.clone(), share.number)))?;
    let Some((parent, number)) = found else { return Ok(()) };
    parent.with_state(|state| state.children.set_pool(number, pool.watch()))
}

/// Gives a sleeping child's parent all the budget that the child is not using, now that `evicted_bytes`
/// of its own pages are away. Those of a child that lives in it stay counted, since that one may wake first.
pub(super) fn return_spare_share<D: Driver>(
    pool: &Handle<D>,
    evicted_bytes: u64,
) -> Result<(), Error> {
    let spare = with_share(pool, |share, memory| {
        let budget = memory.budget();
        let used_bytes = budget.reserved_bytes() - evicted_bytes + budget.lent_bytes();
        let bytes = share.bytes.checked_sub(used_bytes).filter(|_| share.region.is_none())?;
        share.bytes = used_bytes;
        Some((share.parent.clone(), share.number, bytes))
    })?;
    let Some((parent, number, bytes)) = spare else { return Ok(()) };
    parent.with_state(|state| {
        *state.children.bytes_of(number) -= bytes;
        state.memory.budget_mut().take_back(bytes);
    })
}

/// Makes a waking child's share whole. `in_parent` runs an attempt under the parent's lock, and may
/// repeat it while the parent's memory is pending.
pub(crate) fn regain_share<D: Driver>(
    pool: &Handle<D>,
    in_parent: impl FnOnce(&Handle<D>, &Attempt<D>) -> Result<(), Error>,
) -> Result<(), Error> {
    let lacking = with_share(pool, |share, _| {
        let bytes = pool.config.budget_bytes - share.bytes;
        (bytes > 0).then(|| (share.parent.clone(), bytes, share.number))
    })?;
    let Some((parent, bytes, number)) = lacking else { return Ok(()) };
    // The parent's handler runs after the loan is made, and may panic. The share must learn of the loan even so.
    struct Loan<'a, D: Driver>(&'a Handle<D>, Cell<u64>);
    impl<D: Driver> Drop for Loan<'_, D> {
        fn drop(&mut self) {
            _ = with_share(self.0, |share, _| {
                share.bytes += self.1.get();
                Some(())
            });
        }
    }
    let loan = Loan(pool, Cell::new(0));
    in_parent(&parent, &|parent| lend_again(parent, number, bytes).map(|()| loan.1.set(bytes)))
}

type Attempt<'a, D> = dyn Fn(&mut Locked<D>) -> Result<(), Failure> + 'a;

/// Sets `bytes` of the budget aside for the child with this number, which had them before it slept.
fn lend_again<D: Driver>(pool: &mut Locked<D>, number: u64, bytes: u64) -> Result<(), Failure> {
    pool.shared.check_awake()?;
    match pool.state.memory.budget_mut() {
        // A parent that has been frozen since gives no pages back, and may have the budget still.
        budget if budget.is_frozen() && budget.unspent_bytes_if_thawed() >= bytes => {
            budget.lend(bytes)
        }
        budget if budget.is_frozen() => return Err(Failure::refused(bytes, Cause::NoRoom)),
        _ => set_budget_aside(&mut Miss::begin(pool)?, bytes)?,
    }
    *pool.state.children.bytes_of(number) += bytes;
    Ok(())
}

/// Lets a peer use a pool's memory, and first that of each ancestor whose memory the pool lives in.
pub(crate) fn enable_peer<D: Driver>(pool: &Handle<D>, peer: &D) -> Result<(), Error> {
    lender(pool)?.map_or(Ok(()), |parent| enable_peer(&parent, peer))?;
    pool.locked_between_jobs(|pool| pool.state.memory.enable_peer(pool.scope, peer))
}
