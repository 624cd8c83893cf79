//! cudarc's safe copies inside `Lane::capture`, which a graph repeats long after their borrows end.

use std::thread;

use anyhow::Result;
use cupool::{Backing, Error, Lane, MIB};

use crate::{Device, assert_says};

scenarios! {
    fake: ;
    both: copies_of_memory_that_the_graph_does_not_hold_are_refused,
        a_slice_of_a_pinned_buffer_is_not_held,
        a_copy_past_the_end_of_a_held_buffer_is_refused,
        copies_of_buffers_and_of_the_graphs_own_allocations_are_kept,
        an_unchecked_capture_copies_any_memory;
}

#[track_caller]
fn assert_refused(lane: &mut Lane, verb: &str, mut body: impl FnMut() -> Result<()>) {
    let result = lane.capture(|_| body()).map_err(|error| error.downcast::<Error>().unwrap());
    assert_says(result, &[verb, "cannot keep alive", "capture_unchecked"]);
    // The graph is gone, and the stream captures no more.
    assert_eq!(lane.pool().live_graphs(), Ok(0));
    lane.stream().synchronize().unwrap();
}

fn pinned_lane(beside: &Lane) -> Lane {
    beside.pool().companion(Backing::Pinned).build().unwrap().lane(beside.stream()).unwrap()
}

fn copies_of_memory_that_the_graph_does_not_hold_are_refused(device: &Device) {
    let (mut lane, stream) = (device.lane(), &device.stream);
    let mut x = lane.alloc_zeros::<u8>(100).unwrap();
    let mut slice = stream.alloc_zeros::<u8>(100).unwrap();
    // SAFETY: nothing reads it.
    let mut pinned = unsafe { device.context.alloc_pinned::<u8>(100) }.unwrap();
    let lane = &mut lane;
    assert_refused(lane, "writes 100 B", || Ok(stream.clone_dtoh(&x).map(drop)?));
    assert_refused(lane, "reads 60 B", || Ok(stream.memcpy_htod(&vec![1; 60], &mut x)?));
    assert_refused(lane, "writes", || Ok(stream.memcpy_dtod(&x, &mut slice)?));
    assert_refused(lane, "reads", || Ok(stream.memcpy_dtod(&slice, &mut x)?));
    assert_refused(lane, "writes", || Ok(stream.memset_zeros(&mut slice)?));
    let pinned = pinned.as_mut_slice().unwrap();
    assert_refused(lane, "writes", || Ok(stream.memcpy_dtoh(&x, pinned)?));
    // The graph allocates this one, but its drop could free it under a launch.
    let escape = || Ok(stream.clone_dtod(&x).map(|slice| _ = slice.leak())?);
    assert_refused(lane, "writes", escape);
}

fn a_slice_of_a_pinned_buffer_is_not_held(device: &Device) {
    let (mut lane, stream) = (device.lane(), &device.stream);
    let mut x = lane.alloc_zeros::<u8>(100).unwrap();
    let mut staging = pinned_lane(&lane).alloc_host::<u8>(100).unwrap();
    assert_refused(&mut lane, "reads", || Ok(stream.memcpy_htod(staging.read()?, &mut x)?));
    // Held only for reading, the buffer could be lent to the host while a launch writes it.
    assert_refused(&mut lane, "writes", || {
        stream.memcpy_dtoh(&x, staging.write()?)?;
        Ok(x.copy_from(stream, &staging)?)
    });
}

fn a_copy_past_the_end_of_a_held_buffer_is_refused(device: &Device) {
    let (mut lane, stream) = (device.lane(), &device.stream);
    let [x, _neighbour] = [256, 1024].map(|len| lane.alloc_zeros::<u8>(len).unwrap());
    let mut staging = pinned_lane(&lane).alloc_host::<u8>(512).unwrap();
    assert_refused(&mut lane, "reads 512 B", || Ok(stream.memcpy_dtoh(&x, &mut staging)?));
}

fn copies_of_buffers_and_of_the_graphs_own_allocations_are_kept(device: &Device) {
    // It lies on several pages.
    const LEN: usize = 5 * MIB as usize;
    let (mut lane, stream) = (device.lane(), &device.stream);
    let pinned = pinned_lane(&lane);
    let [mut input, mut output] = [LEN; 2].map(|len| pinned.alloc_host::<u8>(len).unwrap());
    let mut grown = lane.alloc_growable::<u8>(1, LEN).unwrap();
    grown.grow_to(LEN).unwrap();
    let body = |lane: &mut Lane| {
        let mut x = lane.alloc::<u8>(LEN)?;
        stream.memcpy_htod(&input, &mut x)?;
        stream.memset_zeros(&mut x.slice_mut(LEN - 1..)?)?;
        let mut temporary = stream.alloc_zeros::<u8>(LEN + 1)?;
        stream.memcpy_dtod(&x, &mut temporary.slice_mut(1..))?;
        stream.memcpy_dtod(&temporary.slice(1..), &mut grown)?;
        anyhow::Ok(output.copy_from(stream, &grown)?)
    };
    let (graph, ()) = lane.capture(body).unwrap();
    for value in [1, 2] {
        input.write_with(|bytes| bytes.fill(value)).unwrap();
        graph.launch(stream).unwrap();
        assert_eq!(output.read_with(|it| [it[0], it[LEN - 2], it[LEN - 1]]), Ok([value, value, 0]));
    }
}

fn an_unchecked_capture_copies_any_memory(device: &Device) {
    let (mut lane, stream) = (device.lane(), &device.stream);
    let (mut x, mut slice) = (lane.alloc::<u8>(3).unwrap(), stream.alloc_zeros::<u8>(3).unwrap());
    let body = |_: &mut Lane| anyhow::Ok(stream.memcpy_dtod(&x, &mut slice)?);
    // SAFETY: the slice outlives the launch, and is used on the same stream.
    let (graph, ()) = unsafe { lane.capture_unchecked(None, body) }.unwrap();
    x.upload(stream, &[1, 2, 3]).and_then(|()| graph.launch(stream)).unwrap();
    assert_eq!(stream.clone_dtoh(&slice).unwrap(), [1, 2, 3]);
}

/// Loom's models have the schedule that crashes the driver when the two pools are unrelated.
#[test]
#[ignore = "needs a GPU"]
fn gpu_captures_survive_a_companion_that_records_on_their_stream() {
    let device = Device::open();
    let mut lane = device.lane();
    let mut staging = pinned_lane(&lane).alloc::<u8>(256).unwrap();
    thread::scope(|scope| {
        let capturer = scope.spawn(|| {
            (0..20_000).for_each(|_| drop(lane.capture(|_| Ok::<_, Error>(())).unwrap()));
        });
        while !capturer.is_finished() {
            staging.mark(&device.stream).unwrap();
        }
    });
}
