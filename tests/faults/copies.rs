//! Driver calls that fail in copies of blocks, and in copies between devices.

use cupool::{Checking, MIB};

use super::{builder, device};

#[test]
fn a_peer_reaches_a_buffer_that_has_a_segment_of_its_own() {
    let sim = device();
    let (pool, peer) = (builder(&sim).checking(Checking::PassThrough), sim.new_device(MIB));
    let pool = pool.build().unwrap();
    pool.enable_peer(&peer).unwrap();
    pool.lane(&sim.stream()).unwrap().alloc::<u8>(1).unwrap().fill(&peer.stream(), 1).unwrap();
    sim.assert_clean();
}
