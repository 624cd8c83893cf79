//! Uploads go through pinned memory on one stream, and are used on another. The program records no
//! event: the pools order the streams, and reuse no buffer that either still needs.

use std::time::Duration;

use anyhow::{Result, ensure};
use cupool::{Backing, Bytes, MIB, Pool};

const CHUNKS: usize = 64;
const CHUNK_LEN: usize = 1 << 18;

fn main() -> Result<()> {
    let context = cupool::context(0)?;
    let (copy, compute) = (context.new_stream()?, context.new_stream()?);
    let device = Pool::device(&context).budget(128 * MIB).build()?;
    // Far less than passes through it, so its memory is recycled while copies are in flight.
    let pinned = device.companion(Backing::Pinned).budget(4 * MIB).build()?;
    let staging_lane = pinned.lane(&copy)?;
    let (copy_lane, compute_lane) = (device.lane(&copy)?, device.lane(&compute)?);

    let mut result = compute_lane.alloc::<u32>(CHUNKS * CHUNK_LEN)?;
    for start in (0..result.len()).step_by(CHUNK_LEN) {
        // The host gets pinned memory only once the GPU is done with it, so this may have to wait.
        let staging = staging_lane.alloc_wait::<u32>(CHUNK_LEN, Duration::from_secs(10))?;
        let mut staging = staging.into_host().map_err(|(_, error)| error)?;
        staging.write()?.iter_mut().zip(start as u32..).for_each(|(to, value)| *to = value);

        let mut chunk = copy_lane.alloc::<u32>(CHUNK_LEN)?;
        chunk.copy_from(&copy, &staging)?;
        // Naming `compute` puts it behind the upload. A kernel launch would do the same.
        result.slice_mut(start..start + CHUNK_LEN)?.copy_from(&compute, &chunk)?;
        // `staging` and `chunk` drop here, with both copies perhaps still queued.
    }

    let in_order = result.to_vec(&compute)?.into_iter().eq(0..result.len() as u32);
    ensure!(in_order, "a chunk arrived with the wrong contents");
    let staged_bytes = pinned.stats().peak_reserved_bytes;
    println!("{} arrived through {} of pinned memory.", Bytes(result.bytes()), Bytes(staged_bytes));
    Ok(())
}
