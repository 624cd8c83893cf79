//! Waits that cover only the uses before a mark, and calls that never block.

use cupool::{Backing, Error, Lane, Pool};

use crate::rig::{MIB, Rig, Stream, eventually};

scenarios!(
    finished_tokens_are_read_while_the_next_step_is_queued,
    a_layer_runs_while_later_ones_upload,
    a_marked_read_lets_the_next_write_go_ahead,
    a_use_after_a_mark_is_waited_for,
    a_staging_buffer_is_refilled_while_its_stream_is_held,
    readiness_comes_on_a_stream_that_is_never_idle,
    a_graph_waits_only_for_its_own_upload,
    shared_storage_is_written_in_place_on_any_stream,
    a_mark_on_shared_storage_leaves_another_owners_address_open,
    a_copy_in_another_context_does_not_block_the_host,
);

const BLOCK: usize = MIB;

pub fn pinned_lane<R: Rig>(rig: &R, stream: &std::sync::Arc<Stream<R>>) -> Lane<R::Driver> {
    pinned_pool(rig).lane(stream).unwrap()
}

/// It is fixed, since pinning more memory can wait for the device.
pub fn pinned_pool<R: Rig>(rig: &R) -> Pool<R::Driver> {
    rig.builder(64 * MIB).backing(Backing::Pinned).fixed().build().unwrap()
}

fn finished_tokens_are_read_while_the_next_step_is_queued<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(8 * BLOCK));
    let host = pinned_lane(rig, &stream);
    let mut tokens = lane.alloc::<u8>(64).unwrap();
    let mut steps = [1, 2, 3, 4, 5, 6].map(|value| {
        let (gate, mut copy) = (rig.hold(&stream), host.alloc_host::<u8>(64).unwrap());
        rig.write(&stream, tokens.as_view_mut(), value);
        copy.copy_from(&stream, &tokens).unwrap();
        (Some(gate), copy, value)
    });
    for (gate, copy, value) in &mut steps {
        assert_eq!((copy.try_read(), copy.is_ready()), (Err(Error::WouldBlock), Ok(false)));
        drop(gate.take());
        assert_eq!(copy.read().unwrap(), [*value; 64]);
        assert_eq!(copy.try_read().unwrap(), [*value; 64]);
    }
}

pub fn a_layer_runs_while_later_ones_upload<R: Rig>(rig: &R) {
    let pool = rig.pool(16 * BLOCK);
    let ((_lane, compute), (lane, transfer)) = (rig.lane(&pool), rig.lane(&pool));
    let mut staging = pinned_lane(rig, &transfer).alloc_host::<u8>(BLOCK).unwrap();
    rig.host_write(&mut staging, 9);
    let layers = [(); 8].map(|()| lane.alloc::<u8>(BLOCK).unwrap());
    let mut uploads = Vec::new();
    for (mut layer, is_copy) in layers.into_iter().zip([true, false].into_iter().cycle()) {
        let gate = rig.hold(&transfer);
        if is_copy {
            layer.copy_from(&transfer, &staging).unwrap();
        } else {
            rig.write_raw(&transfer, layer.address_mut(&transfer).unwrap(), BLOCK, 9);
            layer.mark(&transfer).unwrap();
        }
        uploads.push((layer, gate));
    }
    for (layer, gate) in uploads {
        rig.check(&compute, layer.as_view(), 9);
        rig.open(gate);
        rig.finish(&compute);
    }
}

pub fn a_marked_read_lets_the_next_write_go_ahead<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BLOCK);
    let ((lane, compute), (_lane, transfer)) = (rig.lane(&pool), rig.lane(&pool));
    let (mut slot, first) = (rig.filled(&lane, BLOCK, 1), rig.hold(&compute));
    rig.check_raw(&compute, slot.address(&compute).unwrap(), BLOCK, 1);
    slot.mark(&compute).unwrap();
    let later = rig.hold(&compute);
    rig.write(&transfer, slot.as_view_mut(), 2);
    rig.open(first);
    rig.finish(&transfer);
    drop(later);
}

pub fn a_use_after_a_mark_is_waited_for<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BLOCK);
    let ((lane, a), (_lane, b)) = (rig.lane(&pool), rig.lane(&pool));
    for by_address in [false, true] {
        let mut x = rig.filled(&lane, BLOCK, 1);
        x.mark(&a).unwrap();
        let gate = rig.hold(&a);
        match by_address {
            true => rig.check_raw(&a, x.address(&a).unwrap(), BLOCK, 1),
            false => rig.check(&a, x.as_view(), 1),
        }
        rig.write(&b, x.as_view_mut(), 2);
        rig.open(gate);
    }
}

fn a_staging_buffer_is_refilled_while_its_stream_is_held<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(8 * BLOCK));
    let mut staging = pinned_lane(rig, &stream).alloc_host::<u8>(BLOCK).unwrap();
    let (mut x, first) = (lane.alloc::<u8>(BLOCK).unwrap(), rig.hold(&stream));
    staging.try_write().unwrap().fill(1);
    x.copy_from(&stream, &staging).unwrap();
    let later = rig.hold(&stream);
    assert_eq!(staging.try_write().err(), Some(Error::WouldBlock));
    assert_eq!(staging.try_read().unwrap()[BLOCK - 1], 1);
    drop(first);
    staging.write().unwrap().fill(2);
    rig.check(&stream, x.as_view(), 1);
    x.copy_from(&stream, &staging).unwrap();
    rig.check(&stream, x.as_view(), 2);
    drop(later);
}

fn readiness_comes_on_a_stream_that_is_never_idle<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(8 * BLOCK));
    let (mut x, first) = (lane.alloc::<u8>(BLOCK).unwrap(), rig.hold(&stream));
    rig.write_raw(&stream, x.address_mut(&stream).unwrap(), BLOCK, 1);
    assert_eq!(x.is_ready(), Ok(false));
    let later = rig.hold(&stream);
    drop(first);
    eventually("the write is seen to be over", || x.is_ready().unwrap());
    rig.write(&stream, x.as_view_mut(), 2);
    assert_eq!(x.is_ready(), Ok(false));
    drop(later);
}

pub fn a_graph_waits_only_for_its_own_upload<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BLOCK);
    let ((mut lane, compute), (_lane, transfer)) = (rig.lane(&pool), rig.lane(&pool));
    let mut staging = pinned_lane(rig, &transfer).alloc_host::<u8>(BLOCK).unwrap();
    let mut input = lane.alloc::<u8>(BLOCK).unwrap();
    let read = |_: &mut _| {
        rig.check(&compute, input.as_view(), 3);
        Ok::<_, Error>(())
    };
    let (graph, ()) = lane.capture(read).unwrap();
    rig.host_write(&mut staging, 3);
    let first = rig.hold(&transfer);
    input.copy_from(&transfer, &staging).unwrap();
    let later = rig.hold(&transfer);
    graph.launch(&compute).unwrap();
    rig.open(first);
    rig.finish(&compute);
    drop(later);
}

pub fn shared_storage_is_written_in_place_on_any_stream<R: Rig>(rig: &R) {
    let pool = rig.pool(2 * BLOCK);
    let ((lane, a), (_lane, b)) = (rig.lane(&pool), rig.lane(&pool));
    let storage = rig.filled(&lane, 2 * BLOCK, 1).share();
    let mut upper = storage.narrow(BLOCK..).unwrap();
    let gate = rig.hold(&b);
    rig.check(&b, storage.as_view(), 1);
    rig.write(&a, upper.as_view_mut(), 2);
    rig.check(&b, storage.slice(BLOCK..).unwrap(), 2);
    rig.check(&b, storage.slice(..BLOCK).unwrap(), 1);
    drop(storage);
    assert!(lane.try_alloc::<u8>(BLOCK).is_err(), "a range keeps all of the storage");
    drop(upper);
    rig.filled(&lane, 2 * BLOCK, 3);
    rig.open(gate);
}

pub fn a_mark_on_shared_storage_leaves_another_owners_address_open<R: Rig>(rig: &R) {
    let pool = rig.pool(2 * BLOCK);
    let ((lane, a), (_lane, b)) = (rig.lane(&pool), rig.lane(&pool));
    let mut one = rig.filled(&lane, BLOCK, 1).share();
    let mut other = one.clone();
    let address = one.address_mut(&a).unwrap();
    other.mark(&a).unwrap();
    let gate = rig.hold(&a);
    rig.write_raw(&a, address, BLOCK, 2);
    rig.check(&b, other.as_view(), 2);
    rig.open(gate);
}

/// A peer's stream takes the same path, and `devices.rs` tries that in simulation.
pub fn a_copy_in_another_context_does_not_block_the_host<R: Rig>(rig: &R) {
    let (other, pool) = (rig.other_context(), rig.pool(2 * BLOCK));
    let ((lane, near), (far_lane, far)) = (rig.lane(&pool), other.lane(&other.pool(8 * BLOCK)));
    let (mut x, mut y) = (rig.filled(&lane, BLOCK, 1), far_lane.alloc::<u8>(BLOCK).unwrap());
    let mut unrelated = lane.alloc::<u8>(BLOCK).unwrap();
    // The first such copy makes a stream, which a real driver may do only once the device is idle.
    y.copy_from(&far, &x).unwrap();
    let gate = other.hold(&far);
    y.copy_from(&far, &x).unwrap();
    other.check(&far, y.as_view(), 1);
    rig.write(&near, unrelated.as_view_mut(), 5);
    rig.finish(&near);
    rig.write(&near, x.as_view_mut(), 2);
    other.write(&far, y.as_view_mut(), 3);
    x.copy_from(&far, &y).unwrap();
    drop(x);
    let next = rig.filled(&lane, BLOCK, 4);
    rig.open(gate);
    other.synchronize(&far);
    rig.check(&near, next.as_view(), 4);
}
