//! What a thread that stops while it resizes a slab can keep the slab's other users from doing.

use cupool::sim::Sim;
use cupool::slab::ResizableSlab;
use cupool::{GIB, MIB, Pool, Slab};
use cupool_progress_tests::{Here, Outcome, race};

const BLOCKS: u32 = 8;

/// Pauses `resize` at each of its steps in turn, while another thread takes, counts and returns blocks.
fn assert_takes_pass(resize: fn(&ResizableSlab<u8, Sim>)) {
    for step in 0.. {
        let sim = Sim::new(GIB);
        let pool = Pool::builder(sim.clone()).blocks(64).lanes(2).graphs(0).pages(64);
        let lane = pool.build().unwrap().lane(&sim.stream()).unwrap();
        let slab = Slab::resizable(&lane, BLOCKS, MIB as usize).unwrap();
        slab.reserve(6).unwrap();
        let (held, mut taken) = (slab.take_batch(2), None);
        let use_slab = || {
            taken = slab.take();
            assert!(slab.take_batch(BLOCKS).is_none() && slab.free_blocks() < BLOCKS);
            drop(held);
        };
        let outcome = race(step, Here::Paused, || resize(&slab), use_slab);
        assert_ne!(outcome, Outcome::OtherHeldUp, "at step {step}");
        assert_eq!(slab.free_blocks() + u32::from(taken.is_some()), slab.blocks());
        if let Some(block) = taken {
            let base = slab.address_mut(lane.stream()).unwrap();
            lane.stream().write(base + u64::from(block.index()) * MIB, MIB, 1);
        }
        sim.synchronize();
        sim.assert_clean();
        if outcome == Outcome::NeverPaused {
            assert!(step > 0);
            break;
        }
    }
}

#[test]
fn a_take_passes_a_slabs_trim() {
    assert_takes_pass(|slab| _ = slab.trim(2).unwrap());
}

#[test]
fn a_take_passes_a_slabs_growth() {
    assert_takes_pass(|slab| slab.reserve(5).unwrap());
}
