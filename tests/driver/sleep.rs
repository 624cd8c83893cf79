//! A sleep beside work that cudarc queues, whose end the pool cannot see.

use std::sync::Barrier;
use std::thread;

use cupool::cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use crate::{Device, assert_says};

scenarios! {
    fake: ;
    both: a_sleep_under_another_threads_cudarc_copy_is_refused,
        a_sleep_is_refused_while_cudarc_can_launch_a_graph,
        a_sleep_allows_its_own_threads_cudarc_calls_and_any_threads_pool_calls;
}

/// A destination that pauses `memcpy_dtoh` after the source has given its address, from one meeting at
/// the barrier to the next.
struct Paused<'a>([u8; 3], &'a Barrier);

impl HostSlice<u8> for Paused<'_> {
    fn len(&self) -> usize {
        self.0.len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, _: &'a CudaStream) -> (&'a [u8], SyncOnDrop<'a>) {
        unreachable!("it is only written")
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [u8], SyncOnDrop<'a>) {
        (0..2).for_each(|_| _ = self.1.wait());
        (&mut self.0, SyncOnDrop::Sync(Some(stream)))
    }
}

fn a_sleep_under_another_threads_cudarc_copy_is_refused(device: &Device) {
    for is_first_caller in [false, true] {
        let (lane, stream, barrier) = (device.lane(), &device.stream, Barrier::new(2));
        let (mut x, mut paused) = (lane.alloc::<u8>(3).unwrap(), Paused([0; 3], &barrier));
        match is_first_caller {
            true => stream.memcpy_htod(&[1, 2, 3], &mut x).unwrap(),
            false => x.upload(stream, &[1, 2, 3]).unwrap(),
        }
        let slept = thread::scope(|scope| {
            scope.spawn(|| stream.memcpy_dtoh(&x, &mut paused).unwrap());
            barrier.wait();
            let slept = lane.pool().sleep(None);
            barrier.wait();
            slept
        });
        assert_says(slept, &["another thread", "cudarc", "sleep_unchecked"]);
        assert_eq!((paused.0, lane.pool().is_asleep()), ([1, 2, 3], false));
        // SAFETY: the other thread has ended.
        unsafe { lane.pool().sleep_unchecked(None) }.and_then(|_| lane.pool().wake()).unwrap();
        assert_eq!(stream.clone_dtoh(&x).unwrap(), [0; 3]);
    }
}

fn a_sleep_is_refused_while_cudarc_can_launch_a_graph(device: &Device) {
    let (lane, stream) = (device.lane(), &device.stream);
    let mut x = lane.alloc_zeros::<u8>(3).unwrap();
    let graph = device.capture(|| x.fill(stream, 7).unwrap()).unwrap();
    let slept = lane.pool().sleep(None);
    graph.launch().unwrap();
    assert_says(slept, &["graph", "sleep_unchecked"]);
    assert_eq!(x.to_vec(stream).unwrap(), [7; 3]);

    // SAFETY: the graph is launched only after the wake.
    unsafe { lane.pool().sleep_unchecked(None) }.and_then(|_| lane.pool().wake()).unwrap();
    graph.launch().unwrap();
    assert_eq!(x.to_vec(stream).unwrap(), [7; 3]);

    drop(graph);
    // The driver reports the graph's end from a thread of its own.
    while lane.pool().live_graphs() != Ok(0) {
        thread::yield_now();
    }
    lane.pool().sleep(None).unwrap();
}

fn a_sleep_allows_its_own_threads_cudarc_calls_and_any_threads_pool_calls(device: &Device) {
    let (lane, stream) = (device.lane(), &device.stream);
    let mut x = lane.alloc::<u8>(3).unwrap();
    for _ in 0..2 {
        stream.memcpy_htod(&[1, 2, 3], &mut x).unwrap();
        thread::scope(|scope| _ = scope.spawn(|| x.fill(stream, 7).unwrap()));
        lane.pool().sleep(None).and_then(|_| lane.pool().wake()).unwrap();
        assert_eq!(stream.clone_dtoh(&x).unwrap(), [0; 3]);
    }
}
