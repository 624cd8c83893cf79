//! A child's place in its parent: joining, a change of its floor or its budget, and leaving.

use super::lending::lease_floor;
use super::recall::{self, EVERYTHING};
use super::tie::{Member, Tie, with_both, with_child};
use crate::backing::bytes_in;
use crate::block::Flags;
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure};
use crate::miss::{self, Miss};
use crate::policy::Reach;
use crate::pool::{Child, Handle, Locked, Origin, Share, State};
use crate::reclaim::Reclaimer;
use crate::stream::Fence;

/// Makes a new pool a child, with no share yet. `order` is its turn in a shortage.
pub(crate) fn join<D: Driver>(
    parent: &Handle<D>,
    child: &Handle<D>,
    order: i32,
) -> Result<(), Error> {
    let (name, is_inside) = (child.config.name.clone(), child.config.memory.is_inside);
    let entry = Child {
        name,
        order,
        bytes: 0,
        floor_bytes: 0,
        lingering_bytes: 0,
        floor_run: 0..0,
        is_inside,
        pool: None,
    };
    let join = |state: &mut State<D>, own: &mut State<D>| {
        state.memory.reserve_for_family().and(own.memory.reserve_for_family())?;
        own.memory.budget_mut().set_frozen(is_inside);
        own.origin =
            Origin::Parent(Share { parent: parent.clone(), number: state.children.add(entry) });
        Ok(())
    };
    parent.with_state(|state| child.with_state(|own| join(state, own)))??
}

/// Lets a new pool's parent list it, and look in it in a shortage.
pub(crate) fn announce<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let Some(Share { parent, number }) = pool.share()? else { return Ok(()) };
    parent.with_state(|state| state.children.edit(number, |it| it.pool = Some(pool.watch())))
}

fn check_open<D: Driver>(tie: &Tie<D>) -> Result<(), Error> {
    tie.child.shared.check_awake()?;
    let reason = "a fixed or frozen child of a growing pool keeps the memory that it has";
    tie.is_open().then_some(()).ok_or(Error::Invalid(reason))
}

/// Opens the streams that carry queued work across, if memory may pass between the two pools from now on.
fn open_relays<D: Driver>(tie: &Tie<D>, floor_bytes: u64, budget_bytes: u64) -> Result<(), Error> {
    for pool in [tie.parent.shared, tie.child.shared] {
        if floor_bytes < budget_bytes
            && pool.config.reuses_in_stream_order()
            && !pool.driver.capabilities().synchronous
        {
            pool.streams.open_relay(tie.parent.scope)?;
        }
    }
    Ok(())
}

fn set_bounds<D: Driver>(tie: &mut Tie<D>, floor_bytes: u64, budget_bytes: u64) {
    tie.child.shared.set_bounds(floor_bytes, budget_bytes);
    tie.edit_entry(|entry| {
        entry.floor_bytes = floor_bytes;
        entry.floor_run.end = entry.floor_run.end.min(entry.floor_run.start + floor_bytes);
    });
}

/// An attempt to give a child this floor, and a share of at least `share_bytes`.
pub(crate) fn set_floor<D: Driver>(
    parent: &mut Locked<D>,
    child: &Member<D>,
    floor_bytes: u64,
    share_bytes: u64,
) -> Result<(), Failure> {
    with_child(parent, child, |tie| {
        check_open(tie).and(tie.parent.shared.check_awake())?;
        let budget_bytes = child.budget_bytes();
        if floor_bytes > budget_bytes {
            let (setting, limit) = ("floor", "its budget");
            return Err(Error::Resize {
                setting,
                bytes: floor_bytes,
                limit,
                limit_bytes: budget_bytes,
            }
            .into());
        }
        open_relays(tie, floor_bytes, budget_bytes)?;
        match floor_bytes.max(share_bytes).saturating_sub(tie.entry().bytes) {
            0 => {}
            bytes if tie.is_inside() => {
                let run = lease_floor(tie, bytes)?;
                tie.edit_entry(|entry| match &mut entry.floor_run {
                    floor_run if floor_run.start == floor_run.end => *floor_run = run,
                    floor_run if floor_run.start == run.end => floor_run.start = run.start,
                    _ => {}
                });
            }
            bytes => {
                miss::find_budget(&mut Miss::of(&mut tie.parent), bytes)?;
                tie.credit(bytes);
            }
        }
        set_bounds(tie, floor_bytes, budget_bytes);
        Ok(())
    })
}

/// Changes a child's budget, and lowers its floor to that. It is refused as unfinished if only queued work is in the way.
pub(crate) fn set_budget<D: Driver>(
    Share { parent, number }: &Share<D>,
    child: &Member<D>,
    budget_bytes: u64,
) -> Result<(), Failure> {
    let share_bytes = parent.with_state(|state| state.children.get(*number).bytes)?;
    let mut busy_bytes = 0;
    if let over_bytes @ 1.. = share_bytes.saturating_sub(budget_bytes) {
        // This is counted before the release. Work that finishes during the release is then a reason to try again.
        busy_bytes = recall::gather(child, EVERYTHING)?
            + with_both(parent, child, |tie| Ok(recall::pinned_bytes(tie)))?;
        let unspent_bytes = child.with_state(|state| state.memory.budget().unspent_bytes())?;
        recall::release(child, over_bytes.saturating_sub(unspent_bytes))?;
    }
    with_both(parent, child, |tie| {
        check_open(tie)?;
        let floor_bytes = child.floor_bytes().min(budget_bytes);
        open_relays(tie, floor_bytes, budget_bytes)?;
        let refusal = |limit_bytes| {
            let (setting, limit) = ("budget", "the memory that it cannot give back");
            Err(Error::Resize { setting, bytes: budget_bytes, limit, limit_bytes }.into())
        };
        if let over_bytes @ 1.. = tie.entry().bytes.saturating_sub(budget_bytes) {
            if tie.child.state.memory.check_no_job().is_err() {
                // Another thread is growing or trimming the child, so its unspent credit is not known yet.
                return Err(Failure::refused(over_bytes, Cause::Unfinished(over_bytes)));
            }
            let kept_bytes = tie.entry().bytes - recall::idle_bytes(tie)?;
            let pending_bytes = busy_bytes.max(recall::pinned_bytes(tie));
            if kept_bytes > budget_bytes + pending_bytes {
                return refusal(kept_bytes - recall::pinned_bytes(tie));
            } else if kept_bytes > budget_bytes {
                return Err(Failure::refused(
                    kept_bytes - budget_bytes,
                    Cause::Unfinished(pending_bytes),
                ));
            }
            // The floor run goes last. Only a failure of the driver, or a full table, can stop this part-way.
            let given = [tie.entry().floor_run.clone(), 0..0].iter().try_for_each(|floor_run| {
                recall::give_back(tie, tie.entry().bytes - budget_bytes, floor_run, Reach::Idle)
                    .map(drop)
            });
            if tie.entry().bytes > budget_bytes {
                set_bounds(tie, child.floor_bytes().min(tie.entry().bytes), child.budget_bytes());
                return given.and(refusal(tie.entry().bytes));
            }
        }
        set_bounds(tie, floor_bytes, budget_bytes);
        Ok(())
    })
}

/// Gives up the free memory and the floor of a pool that nobody can allocate from any more. Memory that
/// still has work queued on it stays. So does all memory while a growable buffer or a resizable slab may need it.
pub(crate) fn abandon<D: Driver>(pool: &Member<D>) -> Result<(), Failure> {
    let may_grow = pool.locked(|pool| {
        let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
        reclaimer.reclaim_all(&mut holdings)?;
        let is_freed = |block| holdings.shared.blocks.uses(block).has(Flags::QUARANTINED);
        Ok(!holdings.memory.views().growable_blocks().all(is_freed))
    })?;
    if may_grow {
        return Ok(());
    }
    let is_inside = pool.config.memory.is_inside;
    pool.with_state(|state| state.memory.budget_mut().set_frozen(is_inside))?;
    recall::gather(pool, EVERYTHING)?;
    recall::release(pool, u64::MAX)?;
    if let Some(Share { parent, .. }) = pool.share()? {
        with_both(&parent, pool, |tie| {
            set_bounds(tie, 0, pool.budget_bytes());
            Ok(())
        })?;
        recall::recall(&parent, pool, EVERYTHING)?;
    }
    Ok(())
}

/// Ends the share of a child that has been torn down, and whose work has finished. Unless it `is_empty`,
/// the memory that its graphs use stays in the share for good.
pub(crate) fn leave<D: Driver>(
    Share { parent, number }: Share<D>,
    child: &Member<D>,
    is_empty: bool,
) {
    let leave = |state: &mut State<D>, own: &mut State<D>| {
        let (memory, mut bytes) = (&mut own.memory, state.children.get(number).bytes);
        let unowned = memory.unowned().runs().iter().map(|run| run.start..run.end);
        let free: Vec<_> = if is_empty { memory.own_runs().collect() } else { unowned.collect() };
        let leases = free.into_iter().flat_map(|run| memory.borrowed_parts(run));
        let may_pass = |it: &_| memory.pages().is_present(it) && !memory.is_remapped(it);
        for lease in
            Vec::from_iter(leases.filter(|it| child.config.memory.is_inside && may_pass(it)))
        {
            state.memory.end_lease(memory, &lease, Fence::PASSED);
            bytes -= bytes_in(&lease);
        }
        state.memory.forget_released(memory);
        let kept_bytes = bytes.min(memory.held_bytes());
        state.memory.budget_mut().take_back(bytes - kept_bytes);
        state.children.remove(number, kept_bytes);
    };
    // This fails only in a forked child, where the parent pool is of no more use.
    _ = parent.with_state(|state| child.with_state(|own| leave(state, own)));
}

/// Lets a peer use a pool's memory. A fixed pool and its children share pages, so for those it covers them all.
pub(crate) fn enable_peer<D: Driver>(pool: &Handle<D>, peer: &D) -> Result<(), Error> {
    match pool.share()?.filter(|_| pool.config.memory.is_inside) {
        Some(share) => enable_peer(&share.parent, peer),
        None => enable_peer_within(pool, peer),
    }
}

fn enable_peer_within<D: Driver>(pool: &Handle<D>, peer: &D) -> Result<(), Error> {
    pool.locked_between_jobs(|pool| pool.state.memory.enable_peer(pool.scope, peer))?;
    let children = pool.with_state(|state| state.children.watches())?;
    let inside = children.iter().filter_map(|it| it.keep()).filter(|it| it.config.memory.is_inside);
    { inside }.try_for_each(|child| enable_peer_within(&child, peer))
}
