//! The modes that look for users' bugs.

use cupool::{Backing, Checking, Error, MIB};

use crate::{Bench, assert_says, mib};

#[test]
fn guards_catch_a_write_on_either_side() {
    let mut bench = Bench::new(|builder| builder.checking(Checking::Guards));
    bench.lane.set_label(bench.pool.label("logits").unwrap());
    for offset in [None, Some(1000), Some(1023 + 256), Some(-1), Some(-256), None] {
        let mut buffer = bench.lane.alloc_aligned::<u8>(1000, 4096).unwrap();
        let start = buffer.address_mut(&bench.stream).unwrap();
        assert_eq!(start % 4096, 0);
        bench.stream.write(start, 1000, 1);
        bench.stream.write(start.wrapping_add_signed(offset.unwrap_or(0)), 1, 1);
        drop(buffer);
        bench.stream.synchronize();
        let found = match bench.pool.reclaim() {
            Err(Error::Overrun { address, bytes: 1000, offset, label })
                if address == start && &*label == "logits" =>
            {
                Some(offset)
            }
            result => result.map(|()| None).unwrap(),
        };
        assert_eq!(found, offset);
    }
    bench.finish();
}

#[test]
fn an_overrun_is_reported_by_the_next_allocation_or_by_close() {
    let Bench { pool, stream, lane, .. } = Bench::new(|builder| builder.checking(Checking::Guards));
    let overrun = |lane: &cupool::Lane<cupool::sim::Sim>| {
        stream.write(lane.alloc::<u8>(8).unwrap().address_mut(&stream).unwrap(), 9, 0);
        stream.synchronize();
    };
    overrun(&lane);
    assert_says(lane.alloc::<u8>(8), &["offset 8", "8-byte buffer"]);
    overrun(&lane);
    drop(lane);
    assert_says(pool.close(), &["offset 8"]);
}

#[test]
fn hidden_use_after_free_reads_poison_once_the_declared_uses_are_over() {
    let bench = Bench::new(|builder| builder.budget(64 * MIB).checking(Checking::Guards));
    let mut buffer = bench.lane.alloc::<u8>(4096).unwrap();
    buffer.fill(&bench.stream, 7).unwrap();
    let (gate, stale) = (bench.stream.hold(), buffer.address(&bench.stream).unwrap());
    bench.stream.check(stale, 4096, 7);
    drop(buffer);
    bench.pool.reclaim().unwrap();
    assert!(bench.pool.stats().pending_bytes > 0);
    gate.open();
    bench.stream.synchronize();
    bench.pool.reclaim().unwrap();
    bench.stream.check(stale, 4096, Checking::POISON);
    bench.finish();
}

/// The pool writes guards on a stream of its own, so it cannot count on the order of the lane's.
#[test]
fn guards_are_not_written_on_memory_that_the_lanes_stream_has_yet_to_reach() {
    for backing in [Backing::Virtual, Backing::DriverPool] {
        let bench = Bench::new(|builder| builder.backing(backing).checking(Checking::Guards));
        let gate = bench.stream.hold();
        if backing == Backing::Virtual {
            let mut grown = bench.lane.alloc_growable::<u8>(mib(4), mib(8)).unwrap().into_buffer();
            grown.fill(&bench.stream, 1).unwrap();
        }
        let buffer = bench.lane.alloc::<u8>(mib(1)).unwrap();
        drop((gate, buffer));
        bench.finish();
    }
}

#[test]
fn pass_through_gives_each_buffer_its_own_allocation() {
    let bench = Bench::new(|builder| builder.checking(Checking::PassThrough));
    let mut buffers = [(); 3].map(|()| bench.lane.alloc::<u8>(1000).unwrap());
    assert_eq!(bench.sim.calls("allocate"), 3);
    bench.stream.write(buffers[0].address_mut(&bench.stream).unwrap(), 1001, 0);
    bench.stream.synchronize();
    assert_eq!(bench.sim.take_violations().len(), 1);
    drop(buffers);
    bench.pool.reclaim().unwrap();
    assert_eq!(bench.sim.used_bytes(), 0);
    bench.finish();
}
