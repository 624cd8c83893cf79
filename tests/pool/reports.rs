//! Statistics, dumps, messages and the recorder.

use std::sync::Arc;

use cupool::{Action, BlockState, Holder, MIB, Pool, Recorder};

use crate::{Bench, assert_says, mib};

#[test]
fn statistics_follow_each_lane_and_peaks_reset() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB));
    let other = bench.sim.stream();
    let other_lane = bench.pool.lane(&other).unwrap();
    let (small, large) =
        (bench.lane.alloc::<u8>(100).unwrap(), other_lane.alloc::<u8>(mib(8)).unwrap());
    let (lane, pool) = (bench.lane.stats(), bench.pool.stats());
    assert_eq!(
        (lane.requested_bytes, lane.allocated_bytes, lane.reserved_bytes),
        (100, 256, 2 * MIB)
    );
    assert_eq!((lane.largest_free_bytes, lane.growths, lane.misses), (2 * MIB - 256, 1, 1));
    assert_eq!(
        (pool.requested_bytes, pool.reserved_bytes, pool.live_buffers()),
        (8 * MIB + 100, 10 * MIB, 2)
    );

    let gate = bench.stream.hold();
    bench.stream.read(large.address(&bench.stream).unwrap(), 8 * MIB);
    std::thread::spawn(move || drop(large)).join().unwrap();
    bench.pool.reclaim().unwrap();
    let pool = bench.pool.stats();
    assert_eq!((pool.requested_bytes, pool.pending_bytes, pool.frees), (100, 8 * MIB, 1));
    gate.open();
    bench.stream.synchronize();
    drop(other_lane);
    bench.pool.reclaim().unwrap();
    let pool = bench.pool.stats();
    assert_eq!(
        (pool.pending_bytes, pool.peak_pending_bytes, pool.largest_free_bytes),
        (0, 8 * MIB, 8 * MIB)
    );
    assert_eq!(
        (pool.peak_requested_bytes, pool.largest_allocation_bytes),
        (8 * MIB + 100, 8 * MIB)
    );
    assert_eq!(bench.pool.lane(&other).unwrap().stats().allocations, 0);

    bench.pool.trim().unwrap();
    bench.pool.reset_peaks();
    let pool = bench.pool.stats();
    assert_eq!(
        (pool.peak_requested_bytes, pool.peak_pending_bytes, pool.peak_reserved_bytes),
        (100, 0, 2 * MIB)
    );
    drop((small, other));
    bench.finish();
}

#[test]
fn reading_statistics_never_makes_another_thread_miss() {
    let pool = Pool::host().budget(64 * MIB).build().unwrap();
    let lane = pool.host_lane().unwrap();
    let (warm, is_warm) = std::sync::mpsc::channel();
    let worker = std::thread::spawn(move || {
        drop(lane.alloc::<u8>(100).unwrap());
        warm.send(()).unwrap();
        (0..200_000).for_each(|_| drop(lane.try_alloc::<u8>(100).unwrap()));
    });
    is_warm.recv().unwrap();
    while !worker.is_finished() {
        assert!(pool.stats().requested_bytes <= 100);
    }
    worker.join().unwrap();
    assert_eq!(pool.stats().allocations, 200_001);
}

#[test]
fn the_dump_and_the_error_say_who_holds_the_memory() {
    let mut bench = Bench::new(|builder| builder.name("engine").budget(32 * MIB));
    let mut plain = bench.lane.alloc::<u8>(mib(2)).unwrap();
    bench.lane.set_label(bench.pool.label("kv cache").unwrap());
    let caches = [(); 2].map(|()| bench.lane.alloc::<u8>(mib(12)).unwrap());
    let holder = |label: Option<&str>, buffers, bytes| Holder {
        label: label.map(Into::into),
        buffers,
        bytes,
    };
    let dump = bench.pool.dump().unwrap();
    assert_eq!(
        dump.live_by_label(),
        [holder(Some("kv cache"), 2, 24 * MIB), holder(None, 1, 2 * MIB)]
    );
    assert!(dump.to_string().contains("live \"kv cache\": 24.00 MiB in 2 buffers"));
    assert_eq!(format!("{dump:#}").matches("Live, stream").count(), 3);
    let parts = [
        "\"engine\"",
        "8.00 MiB requested",
        "live 26.00 MiB",
        "\"kv cache\" with 24.00 MiB",
        "`Builder::budget`",
    ];
    assert_says(bench.lane.alloc::<u8>(mib(8)), &parts);

    plain.set_label(bench.pool.label("a name of more than 23 bytés").unwrap());
    drop(caches);
    assert_says(bench.lane.alloc::<u8>(mib(31)), &["\"a name of more than 23 \" with 2.00 MiB"]);
    let dump = bench.pool.dump().unwrap();
    let free = dump.blocks.iter().filter(|block| block.state == BlockState::Free);
    assert_eq!(free.map(|block| block.bytes).sum::<u64>(), 24 * MIB);
    drop(plain);
    bench.finish();
}

#[test]
fn the_recorder_keeps_the_oldest_rows_and_counts_the_rest() {
    let recorder = Arc::new(Recorder::new(4));
    let pool = Pool::host().budget(MIB).recorder(recorder.clone()).build().unwrap();
    let lane = pool.host_lane().unwrap();
    assert!(lane.alloc::<u8>(mib(2)).is_err());
    (1..=3).for_each(|len| drop(lane.alloc::<u8>(len)));
    assert_eq!(recorder.drain(|_| Err(())), Err(()));
    let mut rows = Vec::new();
    let keep = |row: cupool::Record| {
        rows.push((row.action, row.bytes));
        Ok::<_, ()>(())
    };
    assert_eq!((recorder.drain(keep), recorder.dropped()), (Ok(4), 3));
    assert_eq!(
        rows,
        [
            (Action::Failure, 2 * MIB),
            (Action::Allocate, 1),
            (Action::Free, 1),
            (Action::Allocate, 2)
        ]
    );

    let address = lane.alloc::<u8>(9).unwrap().address(lane.stream()).unwrap();
    let mut log = Vec::new();
    assert_eq!(recorder.drain_csv(&mut log).unwrap(), 2);
    assert!(String::from_utf8(log).unwrap().ends_with(&format!(",free,{address:#x},9,0x0\n")));
}

#[test]
fn live_bytes_never_read_low_while_another_thread_frees() {
    let bench = Bench::new(|builder| builder);
    let kept = bench.lane.alloc::<u8>(mib(1)).unwrap();
    let (sender, receiver) = std::sync::mpsc::sync_channel(4);
    std::thread::scope(|scope| {
        let freer = scope.spawn(move || receiver.into_iter().for_each(drop));
        let lane = &bench.lane;
        scope.spawn(move || (0..20_000).try_for_each(|_| sender.send(lane.alloc::<u8>(4096))));
        while !freer.is_finished() {
            assert!((MIB..2 * MIB).contains(&bench.pool.stats().requested_bytes));
        }
    });
    drop(kept);
    bench.finish();
}
