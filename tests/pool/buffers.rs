//! Sizes, alignments, views and raw addresses.

use cupool::{Buffer, Error, Host, Lane, MIB, Pool};

use crate::{Bench, assert_says, mib};

fn host_lane() -> Lane<Host> {
    Pool::host().budget(64 * MIB).build().unwrap().host_lane().unwrap()
}

/// CI runs this in a release build too, where arithmetic wraps.
#[test]
fn size_wraps() {
    let bench = Bench::new(|builder| builder);
    drop(bench.lane.alloc::<u8>(mib(4)).unwrap());
    let before = bench.pool.stats();
    for count in usize::MAX - 511..=usize::MAX {
        let refusal = Err(Error::TooLarge { count, element_bytes: 1 });
        assert_eq!(bench.lane.alloc::<u8>(count).map(drop), refusal);
        assert_eq!(bench.lane.alloc_aligned::<u8>(count, 4096).map(drop), refusal);
        assert_eq!(bench.lane.alloc_growable::<u8>(1, count).map(drop), refusal);
    }
    for count in [1 << 61, (1 << 61) + 1] {
        assert!(matches!(bench.lane.alloc_zeros::<u64>(count), Err(Error::TooLarge { .. })));
    }
    assert_eq!(bench.pool.stats(), before);
    bench.finish();
}

#[test]
fn every_alignment_is_met() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB));
    let mut held = Vec::new();
    for (shift, bytes) in (0..=32).flat_map(|shift| [(shift, 1), (shift, mib(2) + 1)]) {
        let buffer = bench.lane.alloc_aligned::<u8>(bytes, 1 << shift).unwrap();
        let address = buffer.address(&bench.stream).unwrap();
        assert_eq!((address % (1 << shift), address % 256), (0, 0));
        assert_eq!(buffer.allocated_bytes(), (bytes as u64).next_multiple_of(256));
        held.push(buffer);
    }
    for align in [0, 3, 1 << 63] {
        assert_says(bench.lane.alloc_aligned::<u8>(1, align), &["power of two"]);
    }
    drop(held);
    bench.finish();
}

#[test]
fn a_freed_block_is_reused_at_once_with_no_driver_call() {
    let bench = Bench::new(|builder| builder);
    assert_eq!(bench.lane.try_alloc::<u8>(mib(2)).map(drop), Err(Error::WouldBlock));
    let address = bench.lane.alloc::<u8>(mib(2)).unwrap().address(&bench.stream).unwrap();
    let calls = bench.sim.total_calls();
    for on_another_thread in [true, false, true] {
        let buffer = bench.lane.try_alloc::<u8>(mib(2)).unwrap();
        assert_eq!(buffer.address(&bench.stream), Ok(address));
        if on_another_thread {
            std::thread::spawn(move || drop(buffer)).join().unwrap();
        }
    }
    assert_eq!(bench.sim.total_calls(), calls);
    bench.finish();
}

#[test]
fn a_warm_allocation_merges_only_a_few_of_the_frees_that_piled_up() {
    let lane = host_lane();
    let mut blocks: Vec<_> = (0..4096).map(|_| lane.alloc::<u8>(256).unwrap()).collect();
    let last = blocks.pop().unwrap();
    std::thread::spawn(move || drop(blocks)).join().unwrap();
    // Half of what was freed would hold it, and only a miss may merge that many.
    assert_eq!(lane.try_alloc::<u8>(200 << 10).map(drop), Err(Error::WouldBlock));
    let reserved_bytes = lane.pool().stats().reserved_bytes;
    drop((lane.alloc::<u8>(200 << 10).unwrap(), last));
    assert_eq!(lane.pool().stats().reserved_bytes, reserved_bytes);
}

#[test]
fn no_copy_or_view_reaches_past_a_buffer() {
    let lane = host_lane();
    let stream = lane.stream().clone();
    let (mut x, y) = (lane.alloc_zeros::<u32>(4).unwrap(), lane.alloc::<u32>(5).unwrap());
    let mismatch = |source, destination| Err(Error::LengthMismatch { source, destination });
    assert_eq!(x.download(&stream, &mut [0; 5]), mismatch(4, 5));
    assert_eq!(x.upload(&stream, &[1; 5]), mismatch(5, 4));
    assert_eq!(x.copy_from(&stream, &y), mismatch(5, 4));
    let (high, low) = (3, 2);
    for view in [x.slice(..5), x.slice(5..), x.slice(high..low), x.slice(..=usize::MAX)] {
        assert_says(view, &["does not lie within"]);
    }
    assert!(x.split_at_mut(5).is_err() && x.slice(1..3).unwrap().slice(..3).is_err());
    x.slice_mut(1..3).unwrap().fill(&stream, 1).unwrap();
    assert_eq!(x.to_vec(&stream).unwrap(), [0, 0x0101_0101, 0x0101_0101, 0]);
}

#[test]
fn zeroed_buffers_are_zero_on_reused_memory() {
    let lane = host_lane();
    let stream = lane.stream().clone();
    lane.alloc::<u8>(1000).unwrap().fill(&stream, 0xEE).unwrap();
    assert_eq!(lane.alloc::<u8>(1000).unwrap().to_vec(&stream).unwrap(), [0xEE; 1000]);
    assert_eq!(lane.alloc_zeros::<bool>(1000).unwrap().to_vec(&stream).unwrap(), [false; 1000]);
}

#[test]
fn a_buffer_goes_to_a_raw_address_and_back() {
    let lane = host_lane();
    let (pool, stream) = (lane.pool(), lane.stream().clone());
    let mut buffer = lane.alloc::<u16>(3).unwrap();
    buffer.upload(&stream, &[4, 5, 6]).unwrap();
    let raw = buffer.into_raw();
    drop(lane);
    // SAFETY: the token and the address are each taken back once, with their own type.
    let buffer = unsafe {
        assert!(pool.from_address::<u16>(raw.address()).is_err());
        assert_eq!(Buffer::<u16, Host>::from_raw(raw).into_address(), raw.address());
        assert_eq!(pool.stats().live_buffers(), 1);
        let buffer = pool.from_address::<u16>(raw.address()).unwrap();
        assert_says(pool.from_address::<u16>(raw.address()), &["no buffer"]);
        buffer
    };
    assert_eq!(buffer.to_vec(&stream).unwrap(), [4, 5, 6]);
    drop(buffer);
    pool.close().unwrap();
}
