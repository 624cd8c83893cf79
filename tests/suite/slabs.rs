//! Blocks of a slab that are lent to another stream.

use cupool::Slab;

use crate::rig::{MIB, Rig};

scenarios!(
    lent_blocks_return_only_after_their_work,
    recalled_blocks_keep_their_contents_for_any_stream,
    the_slabs_memory_waits_for_a_loan_that_is_dropped_before_or_after_it,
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
