//! Blocks of a slab that are copied, or lent to another stream.

use cupool::driver::RawStream;
use cupool::slab::{Batch, Block, SharedBlock};
use cupool::{Driver, Error, Slab};

use crate::ordering::marks::pinned_lane;
use crate::rig::{MIB, Rig, Stream, eventually};

scenarios!(
    lent_blocks_return_only_after_their_work,
    recalled_blocks_keep_their_contents_for_any_stream,
    the_slabs_memory_waits_for_a_loan_that_is_dropped_before_or_after_it,
    blocks_are_copied_on_any_kind_of_stream_but_a_capturing_one,
    blocks_are_swapped_out_and_in_beside_decoding,
    a_prefix_in_use_is_offloaded_beside_decoding,
);

/// Each pool here holds one slab of one such block.
const BLOCK: usize = 4 * MIB;

fn lent_blocks_return_only_after_their_work<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let ((lane, home), (_lane, side)) = (rig.lane(&pool), rig.lane(&pool));
    let slab = Slab::<u8, _>::new(&lane, 1, BLOCK).unwrap();
    let (mut batch, gate) = (slab.take_batch(1).unwrap(), rig.hold(&home));
    rig.write_raw(&home, slab.address_mut(&home).unwrap(), BLOCK, 1);
    let loan = slab.lend(&mut batch, &side).unwrap();
    rig.check_raw(&side, loan.address().unwrap(), BLOCK, 1);
    drop(loan);
    assert!(slab.take().is_none() && slab.has_pending());
    rig.open(gate);
    rig.finish(&side);
    assert!(slab.take().is_some());
    rig.write_raw(&home, slab.address_mut(&home).unwrap(), BLOCK, 2);
}

fn recalled_blocks_keep_their_contents_for_any_stream<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let [(lane, _), (_second, side), (_third, third)] = [(); 3].map(|()| rig.lane(&pool));
    let mut slab = Slab::<u8, _>::new(&lane, 1, BLOCK).unwrap();
    rig.write(&third, slab.as_view_mut(), 0);
    let gate = rig.hold(&side);
    let mut loan = slab.lend(&mut slab.take_batch(1).unwrap(), &side).unwrap();
    rig.write_raw(&side, loan.address().unwrap(), BLOCK, 7);
    let batch = loan.recall().unwrap();
    assert_eq!(batch.len(), 1);
    rig.check(&third, slab.as_view(), 7);
    rig.open(gate);
}

fn the_slabs_memory_waits_for_a_loan_that_is_dropped_before_or_after_it<R: Rig>(rig: &R) {
    for loan_goes_first in [false, true] {
        let pool = rig.pool(BLOCK);
        let ((lane, _), (_lane, side)) = (rig.lane(&pool), rig.lane(&pool));
        let slab = Slab::from_buffer(rig.filled(&lane, BLOCK, 1), BLOCK).unwrap();
        let gate = rig.hold(&side);
        let loan = slab.lend(&mut slab.take_batch(1).unwrap(), &side).unwrap();
        rig.check_raw(&side, loan.address().unwrap(), BLOCK, 1);
        if loan_goes_first {
            drop((loan, slab))
        } else {
            drop((slab, loan))
        }
        let _next = rig.filled(&lane, BLOCK, 2);
        rig.open(gate);
    }
}

const SMALL: usize = 4096;

/// Gives each block its own value, counting from `first`.
fn number<R: Rig>(
    rig: &R,
    slab: &Slab<u8, R::Driver>,
    stream: &Stream<R>,
    blocks: &Batch,
    first: u8,
) {
    let base = slab.address_mut(stream).unwrap();
    for (place, index) in blocks.indices().enumerate() {
        rig.write_raw(
            stream,
            base + u64::from(index) * SMALL as u64,
            SMALL,
            first.wrapping_add(place as u8),
        );
    }
}

fn check_numbers<R: Rig>(
    rig: &R,
    slab: &Slab<u8, R::Driver>,
    stream: &Stream<R>,
    blocks: impl Iterator<Item = u32>,
    first: u8,
) {
    for (place, start) in blocks.map(|index| index as usize * SMALL).enumerate() {
        rig.check(
            stream,
            slab.as_view().slice(start..start + SMALL).unwrap(),
            first.wrapping_add(place as u8),
        );
    }
}

/// Blocks in an order that has both runs and jumps.
fn scattered<D: Driver>(slab: &Slab<u8, D>, count: u32) -> Batch {
    let (mut front, mut back) = (slab.take_batch(count / 8).unwrap(), Batch::new());
    for turn in 0..count - count / 8 {
        if turn % 2 == 0 { &mut front } else { &mut back }.append(slab.take().unwrap()).unwrap();
    }
    back.append(front).map(|()| back).unwrap()
}

pub fn blocks_are_copied_on_any_kind_of_stream_but_a_capturing_one<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let (mut lane, home) = rig.lane(&pool);
    let slab = Slab::<u8, _>::new(&lane, 700, SMALL).unwrap();
    let (from, mut to) = (scattered(&slab, 350), slab.take_batch(350).unwrap());
    let (_lane, side) = rig.lane(&pool);
    for (first, stream) in
        (1..).zip([side, rig.borrow(RawStream::LEGACY), rig.borrow(RawStream::PER_THREAD)])
    {
        number(rig, &slab, &home, &from, first);
        slab.copy_blocks(&stream, &mut to, &slab, from.indices()).unwrap();
        check_numbers(rig, &slab, &home, to.indices(), first);
    }
    let captured = lane.capture(|_| slab.copy_blocks(&home, &mut to, &slab, from.indices()));
    assert_eq!(captured.err(), Some(Error::Capturing));
}

pub fn blocks_are_swapped_out_and_in_beside_decoding<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((lane, compute), (_lane, transfer)) = (rig.lane(&pool), rig.lane(&pool));
    let cache = Slab::<u8, _>::new(&lane, 41, SMALL).unwrap();
    let swap = Slab::<u8, _>::new(&pinned_lane(rig, &transfer), 40, SMALL).unwrap();
    let (mut victim, running) = (scattered(&cache, 40), cache.take_batch(1).unwrap());
    number(rig, &cache, &compute, &victim, 1);
    let gate = rig.hold(&transfer);
    let mut saved = swap.lend(&mut swap.take_batch(40).unwrap(), &transfer).unwrap();
    saved.copy_from(&mut cache.lend(&mut victim, &transfer).unwrap()).unwrap();
    let later = rig.hold(&transfer);
    number(rig, &cache, &compute, &running, 99);
    rig.finish(&compute);
    assert_eq!((cache.free_blocks(), saved.is_ready()), (0, Ok(false)));
    rig.open(gate);
    let mut saved = std::thread::scope(|scope| {
        let poll = || {
            eventually("the swap is over", || saved.is_ready().unwrap());
            saved
        };
        scope.spawn(poll).join().unwrap()
    });
    eventually("the blocks are free", || cache.free_blocks() == 40);

    let mut back = cache.take_batch(40).unwrap();
    number(rig, &cache, &compute, &back, 200);
    let mut back = cache.lend(&mut back, &transfer).unwrap();
    back.copy_from(&mut saved).unwrap();
    let last = rig.hold(&transfer);
    check_numbers(rig, &cache, &compute, back.recall().unwrap().indices(), 1);
    rig.open(later);
    rig.finish(&compute);
    drop(last);
}

fn a_prefix_in_use_is_offloaded_beside_decoding<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((lane, compute), (_lane, transfer)) = (rig.lane(&pool), rig.lane(&pool));
    let cache = Slab::<u8, _>::new(&lane, 4, SMALL).unwrap();
    let swap = Slab::<u8, _>::new(&pinned_lane(rig, &transfer), 6, SMALL).unwrap();
    let (mut prefix, tail) = (cache.take_batch(3).unwrap(), cache.take_batch(1).unwrap());
    number(rig, &cache, &compute, &prefix, 1);
    let mut prefix: Vec<_> = std::iter::from_fn(|| prefix.pop_front()).map(Block::share).collect();
    let offloads = [(); 2].map(|()| {
        let (gate, mut saved) =
            (rig.hold(&transfer), swap.lend(&mut swap.take_batch(3).unwrap(), &transfer).unwrap());
        saved.copy_from(&mut cache.lend_shared(prefix.clone(), &transfer).unwrap()).unwrap();
        (gate, saved)
    });
    check_numbers(rig, &cache, &compute, prefix.iter().map(SharedBlock::index), 1);
    number(rig, &cache, &compute, &tail, 9);
    rig.finish(&compute);
    assert!(prefix.pop().unwrap().into_unique().is_err());
    drop(prefix);
    for (gate, mut saved) in offloads {
        assert_eq!(cache.free_blocks(), 0);
        drop(gate);
        eventually("the copy is over", || saved.is_ready().unwrap());
        check_numbers(rig, &swap, &transfer, saved.recall().unwrap().indices(), 1);
    }
    eventually("the prefix is free", || cache.free_blocks() == 3);
}
