//! Two GPUs, in simulation only.

use cupool::{Backing, Error};

use crate::rig::{MIB, Rig, simulated};

const BLOCK: usize = 4 * MIB;

#[test]
fn a_stream_of_another_device_is_an_error() {
    simulated::run(|rig| {
        let (pool, far) = (rig.pool(BLOCK), rig.other_device().stream());
        let mut x = rig.filled(&rig.lane(&pool).0, BLOCK, 1);
        let errors = [pool.lane(&far).err(), x.address(&far).err(), x.fill(&far, 2).err()];
        assert_eq!(errors, [Some(Error::ForeignStream { device: Some(1) }); 3]);
    });
}

#[test]
fn each_pool_uses_its_own_device_from_any_thread() {
    simulated::run(|first| {
        let second = first.other_device();
        let pools = [first.pool(4 * BLOCK), second.pool(4 * BLOCK)];
        for current in [first, &second] {
            current.on_new_thread(true, || {
                let _x = first.filled(&first.lane(&pools[0]).0, BLOCK, 1);
                let _y = second.filled(&second.lane(&pools[1]).0, 3 * BLOCK, 2);
                let used_bytes = [first.sim.used_bytes(), second.sim.used_bytes()];
                assert_eq!(used_bytes, [BLOCK as u64, 3 * BLOCK as u64]);
            });
            first.sim.synchronize();
        }
    });
}

#[test]
fn peer_access_covers_later_growth_and_moved_pages() {
    simulated::run(|rig| {
        let peer = rig.other_device();
        let (far_lane, far) = peer.lane(&peer.pool(4 * BLOCK));
        for backing in [Backing::Virtual, Backing::Plain, Backing::DriverPool] {
            let pool = rig.builder(4 * BLOCK).backing(backing).build().unwrap();
            let (lane, near) = rig.lane(&pool);
            let early = rig.filled(&lane, BLOCK, 1);
            pool.enable_peer(&peer.sim).unwrap();
            let [hole, late, end] = [2, 3, 4].map(|value| rig.filled(&lane, BLOCK, value));
            drop((hole, end));
            rig.finish(&near);
            let joined = rig.filled(&lane, 2 * BLOCK, 5);
            for (x, value) in [(early, 1), (late, 3), (joined, 5)] {
                let mut copy = far_lane.alloc::<u8>(x.len()).unwrap();
                copy.copy_from(&far, &x).unwrap();
                peer.check(&far, copy.as_view(), value);
            }
        }
    });
}

#[test]
fn a_bare_address_on_a_peers_stream_is_refused_with_advice_that_works() {
    simulated::run(|rig| {
        let (pool, peer) = (rig.pool(BLOCK), rig.other_device());
        let (mut x, far) = (rig.filled(&rig.lane(&pool).0, BLOCK, 1), peer.stream());
        pool.enable_peer(&peer.sim).unwrap();
        let advice = x.address(&far).unwrap_err().to_string();
        assert!(advice.contains("`Launch`") && !advice.contains("`Pool::lane`"), "{advice}");
        x.fill(&far, 2).unwrap();
    });
}

#[test]
fn a_refused_peer_stays_refused_and_the_pool_goes_on() {
    simulated::run(|rig| {
        let (pool, stranger) = (rig.pool(4 * BLOCK), rig.other_device().sim.without_peers());
        let (lane, _) = rig.lane(&pool);
        let mut x = rig.filled(&lane, BLOCK, 1);
        assert!(pool.enable_peer(&stranger).unwrap_err().to_string().contains("PEER_ACCESS"));
        assert_eq!(x.fill(&stranger.stream(), 2), Err(Error::ForeignStream { device: Some(1) }));
        rig.filled(&lane, 3 * BLOCK, 3);
    });
}

#[test]
fn copies_with_a_peer_are_ordered_on_the_devices_and_block_nothing_else() {
    simulated::run(|rig| {
        let peer = rig.other_device();
        let (pool, far_pool) = (rig.pool(2 * BLOCK), peer.pool(2 * BLOCK));
        pool.enable_peer(&peer.sim).and(far_pool.enable_peer(&rig.sim)).unwrap();
        let ((lane, near), (far_lane, far)) = (rig.lane(&pool), peer.lane(&far_pool));
        let (mut x, mut y) = (rig.filled(&lane, BLOCK, 1), peer.filled(&far_lane, BLOCK, 2));
        for (value, stream) in [(3, &near), (5, &far)] {
            let gate = rig.hold(stream);
            rig.write(&near, x.as_view_mut(), value);
            y.copy_from(stream, &x).unwrap();
            peer.check(&far, y.as_view(), value);
            peer.write(&far, y.as_view_mut(), value + 1);
            x.copy_from(stream, &y).unwrap();
            rig.check(&near, x.as_view(), value + 1);
            rig.open(gate);
        }
        assert_eq!(rig.sim.calls("synchronize_stream") + rig.sim.calls("synchronize_device"), 0);
    });
}
