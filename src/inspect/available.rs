//! How many more bytes a pool could serve.

use std::ops::Range;

use super::pool_stats;
use crate::backing::Supply;
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::miss::{Miss, free_bytes_outside, free_page_bytes};
use crate::pool::{Core, Rank, Shared};
use crate::sync::Counted;

/// Bytes that nothing uses, and how many of those are mapped. The rest would have to come from the driver.
#[derive(Clone, Copy, Default)]
struct Spare {
    bytes: u64,
    mapped_bytes: u64,
}

impl Spare {
    fn add(&mut self, other: Self, most_bytes: u64) {
        self.bytes += other.bytes.min(most_bytes);
        self.mapped_bytes += other.mapped_bytes.min(most_bytes);
    }
}

pub(crate) fn available_bytes<D: Driver>(pool: &Counted<Shared<D>>) -> Result<u64, Error> {
    let (Spare { bytes, mapped_bytes }, traits) =
        (reachable(pool, None)?, pool.config.memory.traits);
    if bytes == mapped_bytes || traits.migrates {
        return Ok(bytes);
    }
    let (free_bytes, _) = Scope::enter(&pool.driver)?.driver().memory(traits.backing)?;
    Ok(bytes.min(mapped_bytes + free_bytes))
}

/// What a pool has to spare, and what it could borrow. The child with the number `except` is left out.
fn reachable<D: Driver>(pool: &Counted<Shared<D>>, except: Option<u64>) -> Result<Spare, Error> {
    let mut all = spare(pool, &(0..0), except, except.is_none())?;
    if let Some(share) = pool.share()?.filter(|_| pool.is_share_open()) {
        let headroom_bytes =
            pool.with_state(|it| it.memory.budget().headroom_bytes(pool.budget_bytes()))?;
        if headroom_bytes > 0 {
            all.add(reachable(&share.parent, Some(share.number))?, headroom_bytes);
        }
    }
    Ok(all)
}

/// What a pool has to spare outside `floor_run`, with what its children could give it back. The holes in a growing pool's
/// pages count only if that pool `is_asker`, because nothing but whole pages can leave it.
fn spare<D: Driver>(
    pool: &Counted<Shared<D>>,
    floor_run: &Range<u64>,
    except: Option<u64>,
    is_asker: bool,
) -> Result<Spare, Error> {
    if pool.check_awake().is_err() {
        return Ok(Spare::default());
    }
    pool.cores().iter().for_each(Core::refresh);
    let mut all = pool.locked(|locked| {
        let (memory, stats) = (&locked.state.memory, pool_stats(pool));
        let room_bytes =
            if memory.supply() == Supply::Nothing { 0 } else { memory.budget().room_bytes() };
        let mapped_bytes = match floor_run.is_empty() {
            true if !is_asker && !memory.budget().is_frozen() => {
                free_page_bytes(&mut Miss::of(locked))?
            }
            true => memory
                .budget()
                .reserved_bytes()
                .saturating_sub(stats.allocated_bytes + stats.graph_bytes),
            false => free_bytes_outside(&mut Miss::of(locked), floor_run)?,
        };
        Ok(Spare { bytes: mapped_bytes + room_bytes, mapped_bytes })
    })?;
    let mut rank = Rank::FIRST;
    while let Some((turn, child)) = pool.debtor_from(rank)? {
        if Some(turn.number) != except && child.is_share_open() {
            let (floor_run, excess_bytes) = pool.with_state(|state| {
                let entry = state.children.get(turn.number);
                (entry.floor_run.clone(), entry.excess_bytes())
            })?;
            let Spare { bytes, mapped_bytes } = spare(&child, &floor_run, None, false)?;
            // A child may repay with its unspent budget, and keep as many of its free pages within its floor.
            let mapped_bytes = mapped_bytes.min(excess_bytes.saturating_sub(bytes - mapped_bytes));
            all.add(Spare { bytes, mapped_bytes }, excess_bytes);
        } else if child.check_awake().is_err() {
            let bytes = pool.with_state(|state| state.children.get(turn.number).lingering_bytes)?;
            all.add(Spare { bytes, mapped_bytes: bytes }, bytes);
        }
        rank = turn.next();
    }
    Ok(all)
}
