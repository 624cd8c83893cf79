//! Eight threads, each with a stream, pass buffers to one another under a tight budget.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use cupool::{Error, Pool};

use crate::rig::{Bytes, MIB, Rig, gpu, simulated};

const THREADS: usize = 8;
/// The threads can hold 32 buffers of up to 8 MiB between them.
const BUDGET: usize = 32 * MIB;

/// A buffer, and the byte that fills it.
type Parcel<R> = (Bytes<R>, u8);

#[test]
fn threads_hand_buffers_over() {
    simulated::run(|rig| soak(rig, 300, Duration::ZERO));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_threads_hand_buffers_over() {
    gpu::run(|rig| soak(rig, 300, Duration::from_secs(2)));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_soak_threads_hand_buffers_over_for_a_minute() {
    gpu::run(|rig| soak(rig, 300, Duration::from_secs(60)));
}

/// Runs for at least this many rounds on each thread, and for at least this long.
fn soak<R: Rig>(rig: &R, rounds: u64, duration: Duration) {
    let (pool, start) = (rig.pool(BUDGET), Instant::now());
    let (outboxes, inboxes): (Vec<_>, Vec<_>) = (0..THREADS).map(|_| sync_channel(2)).unzip();
    let goes_on = |round| round < rounds || start.elapsed() < duration;
    let received: u64 = thread::scope(|scope| {
        let (pool, outboxes) = (&pool, &outboxes);
        let spawn =
            |(seed, inbox)| scope.spawn(move || work(rig, pool, seed, &inbox, outboxes, goes_on));
        let workers: Vec<_> = (1..).zip(inboxes).map(spawn).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    let stats = pool.stats();
    println!("{received} buffers handed over: {stats:?}");
    assert!(received > 0 && stats.takes > 0, "the threads never met");
    assert_eq!(stats.live_buffers(), 0);
    rig.filled(&rig.lane(&pool).0, BUDGET, 0);
}

/// Returns the number of buffers that it received.
fn work<R: Rig>(
    rig: &R,
    pool: &Pool<R::Driver>,
    mut seed: u64,
    inbox: &Receiver<Parcel<R>>,
    outboxes: &[SyncSender<Parcel<R>>],
    goes_on: impl Fn(u64) -> bool,
) -> u64 {
    let mut draw = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as usize % bound
    };
    let (mut lane, stream) = rig.lane(pool);
    let mut received = 0;
    for _ in (0..).take_while(|&round| goes_on(round)) {
        let mut buffer = None;
        if let Ok((parcel, value)) = inbox.try_recv() {
            received += 1;
            rig.check(&stream, parcel.as_view(), value);
            buffer = (draw(4) == 0).then_some(parcel);
        }
        let most_bytes = (8 * MIB) >> draw(8);
        let mut buffer = match buffer.map_or_else(|| lane.alloc(1 + draw(most_bytes)), Ok) {
            Ok(buffer) => buffer,
            Err(Error::OutOfMemory(_)) => continue,
            Err(error) => panic!("{error}"),
        };
        let value = draw(256) as u8;
        rig.write(&stream, buffer.as_view_mut(), value);
        rig.check(&stream, buffer.as_view(), value);
        // A full inbox drops the buffer here, with its work still queued.
        _ = outboxes[draw(THREADS)].try_send((buffer, value));
        match draw(200) {
            0 => _ = pool.trim().unwrap(),
            1 => lane = pool.lane(&stream).unwrap(),
            _ => thread::yield_now(),
        }
    }
    received
}
