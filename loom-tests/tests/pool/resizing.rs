//! A slab that grows and shrinks while another thread uses it. Each block is one chunk. The device fails a model
//! on a kernel in a chunk that has no memory, and on an unmap under a kernel.

use std::sync::Arc;

use cupool::Slab;
use cupool::slab::ResizableSlab;
use cupool_loom_tests::*;

type Cache = Arc<ResizableSlab<u8, Device>>;

/// A slab of at most two blocks, with so many free. Its own stream is number 1.
fn cache(device: &Device, free_blocks: u32) -> (Cache, cupool::Lane<Device>) {
    let lane = lane_on(&builder(device, 2).build().unwrap(), 1);
    let slab = Slab::resizable(&lane, 2, PAGE).unwrap();
    slab.reserve(free_blocks).unwrap();
    (Arc::new(slab), lane)
}

fn write_block(slab: &Cache, stream: &Stream, index: u32) {
    let address = slab.address_mut(stream).unwrap() + u64::from(index) * PAGE as u64;
    stream.kernel(address, PAGE as u64, true);
}

/// Shows that no block and no chunk has been lost, or is there twice.
#[track_caller]
fn assert_sound(slab: &Cache, stream: &Stream) {
    assert_eq!(slab.free_blocks(), slab.blocks());
    slab.reserve(2).unwrap();
    let batch = slab.take_batch(2).unwrap();
    batch.indices().for_each(|index| write_block(slab, stream, index));
    assert_eq!((batch.indices().sum::<u32>(), slab.free_blocks()), (1, 0));
    drop(batch);
    slab.trim(0).unwrap();
    assert_eq!((slab.blocks(), slab.allocated_bytes()), (0, 0));
}

/// A block is taken or withdrawn, and never both.
#[test]
fn slab_trim_against_take() {
    explore_device_within(3, |device| {
        let (slab, lane) = cache(device, 2);
        let shared = Arc::clone(&slab);
        let other = spawn(move || shared.take());
        slab.trim(0).unwrap();
        let block = other.join().unwrap();
        assert_eq!(slab.blocks(), u32::from(block.is_some()));
        block.into_iter().for_each(|block| write_block(&slab, lane.stream(), block.index()));
        assert_sound(&slab, lane.stream());
    });
}

/// The trim's fence must be behind the kernel, on a stream that the slab has not met before.
#[test]
fn slab_trim_against_a_use_and_a_return() {
    explore_device_within(3, |device| {
        let (slab, lane) = cache(device, 1);
        let (shared, user) = (Arc::clone(&slab), lane_on(&lane.pool(), 2));
        let block = slab.take().unwrap();
        let other = spawn(move || {
            write_block(&shared, user.stream(), block.index());
            drop(block);
            user
        });
        slab.trim(0).unwrap();
        let _user = other.join().unwrap();
        assert_sound(&slab, lane.stream());
    });
}

/// A take or a count that finds the list empty must see that the trim has it in hand, and look again.
#[test]
fn take_against_a_slab_trim_that_spares_a_block() {
    explore_device_within(3, |device| {
        let (slab, lane) = cache(device, 2);
        let shared = Arc::clone(&slab);
        let other = spawn(move || shared.trim(1).unwrap());
        let (free_blocks, block) = (slab.free_blocks(), slab.take());
        other.join().unwrap();
        assert!(free_blocks > 0 && block.is_some());
        drop(block);
        assert_sound(&slab, lane.stream());
    });
}

/// The chunk is draining. It goes back into service with its pages, or loses them and gets new ones.
#[test]
fn reserve_against_the_unmapping_of_a_chunk() {
    explore_device_within(3, |device| {
        let (slab, lane) = cache(device, 1);
        write_block(&slab, lane.stream(), slab.take().unwrap().index());
        device.hold();
        assert_eq!(slab.trim(0), Ok(0));
        device.release();
        let shared = Arc::clone(&slab);
        let other = spawn(move || shared.trim(0).unwrap());
        slab.reserve(1).unwrap();
        slab.take().into_iter().for_each(|block| write_block(&slab, lane.stream(), block.index()));
        other.join().unwrap();
        assert_sound(&slab, lane.stream());
    });
}

/// Nobody holds the block that is copied from. The copy is refused, or is ahead of the trim's fence.
#[test]
fn slab_trim_against_a_copy_from_a_free_block() {
    explore_device_within(3, |device| {
        let (slab, lane) = cache(device, 2);
        let (shared, stream) = (Arc::clone(&slab), lane.stream().clone());
        let mut to = slab.take_batch(1).unwrap();
        let from = [1 - to.indices().sum::<u32>()];
        let other = spawn(move || (shared.copy_blocks(&stream, &mut to, &shared, from), to));
        slab.trim(0).unwrap();
        let (copied, _) = other.join().unwrap();
        assert!(matches!(copied, Ok(()) | Err(cupool::Error::Invalid(_))));
        assert_sound(&slab, lane.stream());
    });
}
