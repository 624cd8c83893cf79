//! The workloads whose instructions scaling.sh counts.

use std::hint::black_box;
use std::sync::Arc;

use cupool::{Buffer, Host, HostStream, Lane, Pool};
use fastrand::Rng;

use crate::Result;
use crate::contestants::Lanes;
use crate::player::Player;
use crate::workload::Workload;

const MOST_BYTES: usize = 2048;

/// Replaces `count` live blocks, picked at random, with blocks of random sizes.
fn churn(lane: &Lane<Host>, live: &mut [Buffer<u8, Host>], rng: &mut Rng, count: usize) -> Result {
    for _ in 0..count {
        let mut buffer = lane.alloc(rng.usize(1..=MOST_BYTES))?;
        black_box(buffer.address_mut(&HostStream)?);
        live[rng.usize(..live.len())] = buffer;
    }
    Ok(())
}

/// The one function in which callgrind counts.
#[inline(never)]
fn counted(work: impl FnOnce() -> Result) -> Result {
    black_box(work())
}

/// Keeps `live_blocks` alive in a pool of host memory, replaces as many to scatter the free space,
/// then does `operations` counted allocations and frees, and prints their number.
pub fn run(live_blocks: usize, operations: usize) -> Result {
    if !(1..=1 << 22).contains(&live_blocks) {
        return Err("LIVE_BLOCKS must be from 1 to 4194304".into());
    }
    let pool = Pool::host().budget(16 << 30).blocks(4 * live_blocks as u32 + 64).build()?;
    let lane = pool.host_lane()?;
    let mut rng = Rng::with_seed(1);
    let live = (0..live_blocks).map(|_| Ok(lane.alloc(rng.usize(1..=MOST_BYTES))?));
    let mut live = live.collect::<Result<Vec<_>>>()?;
    churn(&lane, &mut live, &mut rng, live_blocks)?;
    counted(|| churn(&lane, &mut live, &mut rng, operations / 2))?;
    println!("{operations}");
    Ok(())
}

/// Replays a trace on a pool of host memory until it is warm, counts one more pass, and prints that
/// pass's operations.
pub fn run_trace(workload: &Workload) -> Result {
    let pool = Pool::host().budget(4 * workload.peak_live_bytes).build()?;
    let streams = Vec::from_iter((0..workload.streams).map(|_| Arc::new(HostStream)));
    let mut player = Player::new(Lanes::new(&pool, &streams)?, workload);
    (0..3).try_for_each(|_| player.pass().map(drop))?;
    counted(|| player.pass().map(drop))?;
    println!("{}", workload.events.len());
    Ok(())
}
