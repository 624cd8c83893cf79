//! Machines with several devices.

use std::sync::Arc;

use cupool::sim::{Sim, SimStream};
use cupool_capi::ffi::Config;
use cupool_python::Recorded;
use cupool_testkit::frameworks::rig::{LARGE, MIB, Rig, tight};

const PEER: u64 = 1 << 1;

#[test]
fn a_peer_may_read_on_any_of_its_streams() {
    let streams: [fn(&Sim) -> Arc<SimStream>; 2] = [Sim::stream, Sim::legacy_stream];
    for stream_of in streams {
        let sim = Sim::new(1 << 30);
        let reader = stream_of(&sim.new_device(1 << 30));
        let rig = Rig::for_cupy(&sim, tight());
        let block = rig.filled(&rig.main, LARGE, 1);
        rig.main.synchronize();
        reader.check(block, LARGE, 1);
        rig.record(block, &reader);
        rig.free(block);
        assert!(!rig.is_full(&rig.main));
        rig.sim.assert_clean();
    }
}

#[test]
fn a_block_that_a_peer_has_read_comes_back_by_an_event_of_that_peer() {
    let streams: [fn(&Sim) -> Arc<SimStream>; 2] = [Sim::stream, Sim::legacy_stream];
    for (stream_of, is_finished) in streams.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let sim = Sim::new(16 << 30);
        let reader = stream_of(&sim.new_device(1 << 30));
        let rig = Rig::new(&sim, Config::default());
        rig.pool.open_to(PEER).unwrap();
        let recorded = Recorded { stream: reader.raw().0, device: Some(1), is_lasting: true };
        for value in 0..200 {
            let block = rig.filled(&rig.main, LARGE, value);
            reader.wait_for(&rig.main);
            reader.check(block, LARGE, value);
            // SAFETY: the stream outlives the pool's blocks, and is of device 1.
            unsafe { rig.pool.record_stream(block, recorded) }.unwrap();
            rig.free(block);
            if is_finished {
                reader.synchronize();
            }
        }
        assert_eq!(rig.waits(), 0);
        if is_finished {
            assert_eq!(rig.pool.stats().unwrap().reserved_bytes, LARGE);
            // Nothing is left that the peer could be reading, so only this device is waited for.
            rig.pool.trim(0).unwrap();
            assert_eq!(rig.waits(), 1);
        }
        drop(rig);
        sim.assert_clean();
    }
}

#[test]
fn pytorchs_pages_are_open_only_to_the_peers_that_it_names() {
    let sim = Sim::new(1 << 30);
    let reader = sim.new_device(1 << 30).stream();
    let rig = Rig::new(&sim, tight());
    let earlier = rig.filled(&rig.main, 4 * MIB, 1);
    assert_eq!(sim.calls("set_access"), 1);

    rig.pool.open_to(PEER).unwrap();
    let later = rig.filled(&rig.main, 4 * MIB, 1);
    reader.wait_for(&rig.main);
    [earlier, later].into_iter().for_each(|block| reader.check(block, 4 * MIB, 1));
    sim.synchronize();
    sim.assert_clean();
}

#[test]
fn a_device_that_is_no_peer_makes_only_cupys_memory_plain() {
    let first = Sim::new(1 << 30);
    let second = first.new_device(1 << 30).without_peers();
    for device in [&first, &second] {
        for (rig, is_plain) in
            [(Rig::for_cupy(device, tight()), true), (Rig::new(device, tight()), false)]
        {
            let block = rig.filled(&rig.main, 1000, 1);
            assert_eq!(rig.pool.segment(block).unwrap().is_some(), is_plain);
        }
    }
    first.assert_clean();
}
