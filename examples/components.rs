//! A pool for each component: one that runs out cannot take another's memory.

use anyhow::{Result, bail, ensure};
use cupool::{Bytes, Error, MIB, Pool, Slab};

fn main() -> Result<()> {
    let context = cupool::context(0)?;
    let stream = context.new_stream()?;
    let card = Pool::device(&context).budget(256 * MIB).build()?;
    // A fixed pool reserves its budget at once. The others grow up to theirs.
    let weights = card.child("weights", 128 * MIB).fixed().build()?;
    let kv_cache = card.child("KV cache", 64 * MIB).build()?;
    let activations = card.child("activations", 64 * MIB).build()?;

    let mut matrix = weights.lane(&stream)?.alloc::<u8>(128 << 20)?;
    matrix.fill(&stream, 7)?;

    // Activations leak until their pool refuses, with an error that names it.
    let (lane, mut leaked) = (activations.lane(&stream)?, Vec::new());
    let shortage = loop {
        match lane.alloc_zeros::<u8>(16 << 20) {
            Ok(buffer) => leaked.push(buffer),
            Err(Error::OutOfMemory(shortage)) => break shortage,
            Err(other) => bail!(other),
        }
    };
    println!("As expected, {shortage}.\n");
    ensure!(leaked.len() == 4, "64 MiB held {} buffers of 16 MiB", leaked.len());

    // The KV cache still gets all of its share, here as 256 blocks that are known by index.
    let slab = Slab::<u8>::new(&kv_cache.lane(&stream)?, 256, 256 << 10)?;
    let request = slab.take_batch(256);
    ensure!(request.is_some() && slab.take().is_none(), "the slab does not have 256 blocks");
    ensure!(matrix.to_vec(&stream)?.iter().all(|&byte| byte == 7), "the weights changed");

    for pool in [&weights, &kv_cache, &activations] {
        let stats = pool.stats();
        println!(
            "{}: {} of {}",
            pool.name(),
            Bytes(stats.requested_bytes),
            Bytes(stats.budget_bytes)
        );
    }

    // A component's budget returns to the parent when the last of its handles and buffers drops.
    drop((leaked, lane, activations));
    ensure!(card.stats().child_bytes == 192 * MIB, "the activations' budget did not return");
    Ok(())
}
