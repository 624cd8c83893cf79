//! Ordering the host's use of a block after the device's.

use super::ends::is_ready;
use crate::block::{Access, BlockId, Flags};
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::graph::Launches;
use crate::pool::{Holdings, Lane, Locked, Shared};
use crate::reclaim::forget_graphs;
use crate::stream::User;
use crate::sync::{Counted, pause};

/// Blocks until the host may make this access to the block.
pub(crate) fn wait_for_host<D: Driver>(
    shared: &Shared<D>,
    block: BlockId,
    access: Access,
) -> Result<(), Error> {
    if block == BlockId::EMPTY {
        return Ok(());
    }
    // A GPU's pinned memory is not mapped in a forked child. A host pool's memory is.
    if shared.driver.forked() {
        return Err(Error::Forked);
    }
    shared.blocks.record(block).note_eager_use();
    let uses = shared.blocks.uses(block);
    let conflicts = uses.conflicts(Some(access), User::Unknown);
    if !conflicts.is_empty() || uses.conflicts_with_owned(access) {
        let scope = Scope::enter(&shared.driver)?;
        for stream in shared.streams.members(conflicts) {
            shared
                .streams
                .finish(&scope, shared.streams.fence_at(stream, uses.end_of(stream, access)))?;
        }
        let mut round = 0;
        while uses.conflicts_with_owned(access)
            && shared.launches().is_running(&scope, block, access)?
        {
            pause(round);
            round += 1;
        }
    }
    uses.note_host(access, conflicts);
    Ok(())
}

/// As `wait_for_host`, for an access whose end the pool will not see.
pub(crate) fn give_to_host<D: Driver>(
    shared: &Counted<Shared<D>>,
    block: BlockId,
    access: Access,
) -> Result<(), Error> {
    refuse_foreign_writer(shared, block)?;
    if shared.blocks.uses(block).conflicts_with_owned(access) {
        shared.check_not_forked()?;
        refuse_graph(&shared.launches(), block, access)?;
    }
    wait_for_host(shared, block, access)
}

/// As `give_to_host`, and fails where that would wait.
pub(crate) fn try_give_to_host<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    access: Access,
) -> Result<(), Error> {
    let (shared, uses) = (lane.pool(), lane.pool().blocks.uses(block));
    // It takes the pool's lock to learn whether that graph is gone, which a call that may block then does.
    if uses.has(Flags::FOREIGN_WRITE) {
        return Err(Error::WouldBlock);
    }
    if uses.conflicts_with_owned(access) {
        refuse_graph(&*shared.try_launches().ok_or(Error::WouldBlock)?, block, access)?;
    }
    if !is_ready(lane, block, access, true)? {
        return Err(Error::WouldBlock);
    }
    if block != BlockId::EMPTY {
        shared.blocks.record(block).note_eager_use();
        uses.note_host(access, uses.streams());
    }
    Ok(())
}

fn refuse_graph<D: Driver>(
    launches: &Launches<D>,
    block: BlockId,
    access: Access,
) -> Result<(), Error> {
    let reason = "a graph uses this buffer, and could be launched while a slice of it is borrowed: use `read_with` or `write_with`";
    if launches.can_conflict(block, access) { Err(Error::Invalid(reason)) } else { Ok(()) }
}

/// While this lives, no graph that conflicts with the host's access can be launched.
struct HostBorrow<'a, D: Driver>(&'a Shared<D>, BlockId, Access);

impl<D: Driver> Drop for HostBorrow<'_, D> {
    fn drop(&mut self) {
        if self.0.check_not_forked().is_ok() {
            self.0.launches().end_borrow(self.1, self.2);
        }
    }
}

/// As `wait_for_host`, for an access that lasts as long as `work`.
pub(crate) fn lend_to_host<D: Driver, R>(
    shared: &Counted<Shared<D>>,
    block: BlockId,
    access: Access,
    work: impl FnOnce() -> R,
) -> Result<R, Error> {
    refuse_foreign_writer(shared, block)?;
    shared.check_not_forked()?;
    // A capture may declare the block during a shared borrow, so every borrow is listed.
    shared.launches().begin_borrow(block, access);
    let _borrow = HostBorrow(shared, block, access);
    wait_for_host(shared, block, access).map(|()| work())
}

fn refuse_foreign_writer<D: Driver>(
    shared: &Counted<Shared<D>>,
    block: BlockId,
) -> Result<(), Error> {
    let uses = shared.blocks.uses(block);
    let is_held = |pool: &mut Locked<D>| {
        let (holdings, graphs) = &mut Holdings::with_graphs(pool);
        forget_graphs(holdings, graphs)?;
        let is_held = graphs.holds(uses);
        if !is_held {
            uses.remove(Flags::FOREIGN_WRITE);
        }
        Ok(is_held)
    };
    if uses.has(Flags::FOREIGN_WRITE) && shared.locked(is_held)? {
        return Err(Error::Invalid(
            "a graph whose launches the pool cannot see writes this buffer, so a slice of it could change: capture with `Lane::capture`, or copy with `download` and `upload`",
        ));
    }
    Ok(())
}
