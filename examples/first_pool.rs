//! A first pool: allocate, copy, free on another thread, and get the same memory again.

use anyhow::{Result, ensure};
use cupool::{Bytes, MIB, Pool};

fn main() -> Result<()> {
    let context = cupool::context(0)?;
    let stream = context.new_stream()?;
    let pool = Pool::device(&context).budget(256 * MIB).build()?;
    // A lane allocates for one stream.
    let lane = pool.lane(&stream)?;

    let values: Vec<f32> = (0..1 << 20).map(|i| i as f32).collect();
    let mut x = lane.alloc::<f32>(values.len())?;
    x.upload(&stream, &values)?;
    let mut y = lane.alloc::<f32>(values.len())?;
    y.copy_from(&stream, &x)?;
    let reserved_bytes = pool.stats().reserved_bytes;

    // Any thread can free a buffer, also while work on it is still queued.
    std::thread::spawn(move || drop(x)).join().expect("a drop does not panic");
    let z = lane.alloc_zeros::<f32>(values.len())?;

    ensure!(y.to_vec(&stream)? == values, "the copy differs from its source");
    ensure!(z.to_vec(&stream)?.iter().all(|&value| value == 0.0), "the zeros are not zero");
    ensure!(pool.stats().reserved_bytes == reserved_bytes, "the freed memory was not reused");
    println!(
        "Three buffers of {} took {} from the driver.",
        Bytes(z.bytes()),
        Bytes(reserved_bytes)
    );
    Ok(())
}
