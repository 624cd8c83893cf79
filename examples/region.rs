//! A pool over bytes that the caller supplies. It needs no GPU and no driver.

use anyhow::{Result, ensure};
use cupool::{Bytes, KIB, Pool};

fn main() -> Result<()> {
    let region = vec![0u8; 64 * KIB as usize];
    let pool = Pool::region(region).name("region").build()?;
    let lane = pool.host_lane()?;

    let mut squares = lane.alloc_host::<u32>(1000)?;
    squares.write()?.iter_mut().zip(0..).for_each(|(square, i)| *square = i * i);
    let mut last = lane.alloc::<u32>(2)?;
    last.copy_from(lane.stream(), squares.slice(998..)?)?;
    ensure!(last.to_vec(lane.stream())? == [998 * 998, 999 * 999], "the copy is wrong");

    // The pool never goes outside its region: too large a request is an ordinary error.
    let whole_bytes = pool.stats().budget_bytes;
    let refused = lane.alloc::<u8>(whole_bytes as usize);
    ensure!(refused.is_err(), "the whole region was handed out with two buffers live");

    // Freed blocks merge, so all of it can then be had in one piece.
    drop((squares, last));
    let whole = lane.alloc::<u8>(whole_bytes as usize)?;
    println!("The region served two buffers, then one of {}.", Bytes(whole.bytes()));
    Ok(())
}
