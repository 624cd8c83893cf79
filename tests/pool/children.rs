//! Dividing a budget among components.

use cupool::{Backing, Error, Limit, MIB};

use crate::{Bench, assert_says, limit_of, mib};

#[test]
fn a_child_cannot_starve_a_sibling_and_its_budget_returns_with_its_last_buffer() {
    for fixed in [false, true] {
        let bench =
            Bench::new(|builder| if fixed { builder.fixed() } else { builder }.budget(64 * MIB));
        drop(bench.lane.alloc::<u8>(mib(64)).unwrap());
        let pages_made = bench.sim.calls("create_page");
        let weights = bench.pool.child("weights", 40 * MIB).build().unwrap();
        let cache = bench.pool.child("cache", 16 * MIB).build().unwrap();
        assert_says(
            bench.pool.child("more", 10 * MIB).build(),
            &["child pools hold 56.00 MiB", "\"weights\""],
        );

        let [weights_lane, cache_lane] =
            [&weights, &cache].map(|pool| pool.lane(&bench.stream).unwrap());
        let mut all_weights = weights_lane.alloc::<u8>(mib(40)).unwrap();
        assert_says(weights_lane.alloc::<u8>(1), &["pool \"weights\"", "budget 40.00 MiB"]);
        let mut own = bench.lane.alloc::<u8>(mib(8)).unwrap();
        assert_eq!(limit_of(bench.lane.alloc::<u8>(1)), Limit::Budget);
        let mut all_cache = cache_lane.alloc::<u8>(mib(16)).unwrap();
        for buffer in [&mut all_weights, &mut own, &mut all_cache] {
            buffer.fill(&bench.stream, 1).unwrap();
        }
        assert_eq!(bench.sim.used_bytes(), 64 * MIB);
        assert_eq!(
            [cache.stats().requested_bytes, bench.pool.stats().requested_bytes],
            [16 * MIB, 8 * MIB]
        );
        assert_eq!(fixed, bench.sim.calls("create_page") == pages_made);
        assert_eq!(fixed, cache.backing() == Backing::Region);

        drop((weights, weights_lane, cache, cache_lane, all_cache, own));
        assert_eq!(bench.pool.stats().child_bytes, 40 * MIB);
        drop(all_weights);
        bench.lane.alloc::<u8>(mib(64)).unwrap().fill(&bench.stream, 2).unwrap();
        bench.finish();
    }
}

#[test]
fn a_grandchild_keeps_its_ancestors_alive() {
    let Bench { sim, pool, stream, lane } = Bench::new(|builder| builder.budget(64 * MIB).fixed());
    let child = pool.child("child", 32 * MIB).build().unwrap();
    let grandchild = child.child("grandchild", 8 * MIB).build().unwrap();
    let mut buffer = grandchild.lane(&stream).unwrap().alloc::<u8>(mib(8)).unwrap();
    drop((lane, child, grandchild));
    assert_eq!(pool.close(), Err(Error::InUse { buffers: 0, bytes: 0, handles: 1 }));
    buffer.fill(&stream, 3).unwrap();
    drop(buffer);
    assert_eq!(sim.used_bytes(), 0);
    sim.assert_clean();
}

#[test]
fn a_parent_lists_its_children_and_counts_each_byte_once() {
    for is_fixed in [false, true] {
        let bench =
            Bench::new(|builder| if is_fixed { builder.fixed() } else { builder }.budget(64 * MIB));
        let [weights, cache] =
            ["weights", "cache"].map(|name| bench.pool.child(name, 16 * MIB).build().unwrap());
        let inner = cache.child("inner", 8 * MIB).build().unwrap();
        let buffers = [&bench.pool, &weights, &inner]
            .map(|pool| pool.lane(&bench.stream).unwrap().alloc::<u8>(mib(4)).unwrap());
        let names =
            || Vec::from_iter(bench.pool.children().unwrap().iter().map(|it| it.name().to_owned()));
        drop((weights, cache, inner));
        assert_eq!(names(), ["weights", "cache"], "their buffers keep them alive");
        let total = bench.pool.total_stats().unwrap();
        assert_eq!((total.requested_bytes, total.live_buffers()), (12 * MIB, 3));
        assert_eq!((total.reserved_bytes, total.budget_bytes), (bench.sim.used_bytes(), 64 * MIB));
        let [own, first, second] = buffers;
        drop(first);
        assert_eq!(names(), ["cache"]);
        drop((own, second));
        assert!(names().is_empty());
        bench.finish();
    }
}
