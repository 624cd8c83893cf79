//! Children whose shares move between their floors and their budgets.

use std::sync::{Arc, Mutex, OnceLock};

use cupool::sim::Sim;
use cupool::{Backing, Buffer, Builder, Error, Event, GIB, Lane, Limit, MIB, Pool, WeakPool};

use crate::{Bench, assert_says, limit_of, memory_calls, mib};

/// Parents of 256 MiB of each kind.
fn parents() -> impl Iterator<Item = Bench> {
    let kinds =
        [Backing::Virtual, Backing::Plain].into_iter().flat_map(|it| [(it, false), (it, true)]);
    kinds.map(|(backing, is_fixed)| {
        println!("{backing:?}, fixed: {is_fixed}");
        Bench::new(|it| if is_fixed { it.fixed() } else { it }.backing(backing).budget(256 * MIB))
    })
}

impl Bench {
    fn child(&self, name: &str, floor_mib: u64) -> Builder<Sim> {
        self.pool.child(name, 256 * MIB).floor(floor_mib * MIB)
    }

    fn open(&self, child: Builder<Sim>) -> Lane<Sim> {
        child.build().unwrap().lane(&self.stream).unwrap()
    }
}

#[test]
fn the_floors_must_fit_and_the_budgets_need_not() {
    for bench in parents() {
        let children = [128, 96].map(|floor| bench.open(bench.child("child", floor)));
        assert_says(
            bench.child("late", 64).build(),
            &["64.00 MiB requested", "child pools hold 224.00 MiB"],
        );
        assert_says(
            bench.pool.child("odd", 8 * MIB).floor(10 * MIB).build(),
            &["floor cannot be 10.00 MiB", "8.00 MiB"],
        );
        assert_says(bench.child("odd", 8).fixed().build(), &["`fixed`"]);
        assert_eq!(bench.pool.children().unwrap().len(), 2);
        drop(children);
        bench.finish();
    }
    assert_says(Pool::host().floor(MIB).build(), &["only a child"]);
}

#[test]
fn a_child_reaches_its_budget_in_one_buffer_and_never_passes_it() {
    for bench in parents() {
        let lane = bench.open(bench.pool.child("child", 160 * MIB).floor(48 * MIB));
        drop(lane.alloc::<u8>(mib(8)).unwrap());
        let all = lane.alloc::<u8>(mib(160)).unwrap();
        assert_eq!(limit_of(lane.alloc::<u8>(1)), Limit::Budget);
        let rest = bench.lane.alloc::<u8>(mib(96)).unwrap();
        drop((all, rest));
        assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(210))), Limit::Budget, "the floor stays");
        lane.alloc::<u8>(mib(48)).unwrap();
        [&bench.pool, &lane.pool()].into_iter().for_each(Pool::audit);
        drop(lane);
        bench.finish();
    }
}

#[test]
fn mapped_memory_changes_owner_with_no_driver_call_and_the_events_say_so() {
    for is_fixed in [false, true] {
        let log = Arc::new(Mutex::new(Vec::new()));
        let reports = log.clone();
        let bench = Bench::new(|builder| {
            let builder = if is_fixed { builder.fixed() } else { builder }.budget(GIB);
            builder
                .on_report(move |it| reports.lock().unwrap().push((it.pool.to_owned(), it.event)))
        });
        let [a, b] = ["a", "b"].map(|name| bench.open(bench.pool.child(name, GIB).floor(0)));
        drop(a.alloc::<u8>(1 << 30).unwrap());
        let before = memory_calls(&bench.sim);
        log.lock().unwrap().clear();
        drop(b.alloc::<u8>(1 << 30).unwrap());
        assert_eq!(memory_calls(&bench.sim), before);
        let expected = [
            ("a".into(), Event::Repaid { bytes: GIB }),
            ("b".into(), Event::Borrowed { bytes: GIB }),
        ];
        assert_eq!(*log.lock().unwrap(), expected);
        assert_eq!(bench.pool.total_stats().unwrap().reserved_bytes, GIB);
        drop((a, b));
        bench.finish();
    }
}

type Cache = Arc<Mutex<Vec<Buffer<u8, Sim>>>>;

/// A child that fills so many blocks of 32 MiB, and frees its newest one each time that it is asked.
fn hoarder(
    bench: &Bench,
    builder: Builder<Sim>,
    blocks: usize,
    asked: &Arc<Mutex<Vec<String>>>,
) -> (Lane<Sim>, Cache) {
    let (cache, asked) = (Cache::default(), asked.clone());
    let evicted = cache.clone();
    let lane = bench.open(builder.on_recall(move |recall| {
        asked.lock().unwrap().push(recall.asker.to_owned());
        evicted.lock().unwrap().pop().is_some()
    }));
    cache.lock().unwrap().extend((0..blocks).map(|_| lane.alloc(mib(32)).unwrap()));
    (lane, cache)
}

#[test]
fn handlers_are_asked_in_order_and_only_down_to_their_floors() {
    for bench in parents() {
        let asked = Arc::default();
        let dear = hoarder(&bench, bench.child("dear", 64).recall_order(1), 4, &asked);
        let cheap = hoarder(&bench, bench.child("cheap", 64), 4, &asked);
        let lane = bench.open(bench.child("asker", 0));
        let lens = || [&dear, &cheap].map(|it| it.1.lock().unwrap().len());
        assert_eq!(
            (limit_of(lane.alloc::<u8>(mib(130))), lens()),
            (Limit::Family, [4, 4]),
            "it cannot fit"
        );
        assert!(lane.alloc_ready::<u8>(mib(32)).is_err() && asked.lock().unwrap().is_empty());
        let mut held = Vec::new();
        for expected in [[4, 3], [4, 2], [3, 2], [2, 2]] {
            held.push(lane.alloc::<u8>(mib(32)).unwrap());
            assert_eq!(lens(), expected);
        }
        assert_eq!((limit_of(lane.alloc::<u8>(mib(32))), lens()), (Limit::Family, [2, 2]));
        assert_eq!(*asked.lock().unwrap(), ["asker"; 4]);
        drop((held, lane, dear, cheap));
        bench.finish();
    }
}

#[test]
fn a_handler_is_not_asked_below_its_floor_nor_for_ever_nor_by_its_own_pool() {
    for bench in parents() {
        let asked = Arc::default();
        let (lane, cache) = hoarder(&bench, bench.child("hoarder", 128), 4, &asked);
        let pinned = lane.alloc::<u8>(mib(64)).unwrap();
        _ = bench.lane.alloc::<u8>(mib(128));
        assert_eq!(cache.lock().unwrap().len(), 2);
        drop((pinned, lane, cache));

        let middle = bench.child("middle", 0).build().unwrap();
        let liar = bench.open(middle.child("liar", 256 * MIB).floor(0).on_recall(|it| {
            assert_ne!(it.asker, "liar");
            true
        }));
        let _other = bench.open(bench.child("other", 64));
        let _held = liar.alloc::<u8>(mib(192)).unwrap();
        assert_eq!(limit_of(liar.alloc::<u8>(mib(32))), Limit::Family);
        assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(32))), Limit::Pending);
    }
}

#[test]
fn floors_and_budgets_change_or_are_refused_whole() {
    for bench in parents() {
        let lanes = [32, 32].map(|floor| bench.open(bench.child("child", floor)));
        let [one, other] = lanes.each_ref().map(Lane::pool);
        let bounds =
            |pool: &Pool<Sim>| [pool.stats().floor_bytes / MIB, pool.stats().budget_bytes / MIB];
        let load = lanes[1].alloc::<u8>(mib(128)).unwrap();
        assert_says(one.set_floor(160 * MIB), &["128.00 MiB requested"]);
        assert_says(other.set_budget(64 * MIB), &["budget cannot be 64.00 MiB", "128.00 MiB"]);
        assert_says(other.set_budget(258 * MIB), &["root is 256.00 MiB"]);
        assert_says(bench.pool.set_floor(0), &["only a child"]);
        assert_eq!([bounds(&one), bounds(&other)], [[32, 256]; 2]);

        drop(load);
        one.set_floor(160 * MIB).unwrap();
        assert_eq!(limit_of(lanes[1].alloc::<u8>(mib(128))), Limit::Family);
        one.set_budget(64 * MIB).unwrap();
        assert_eq!(
            (bounds(&one), limit_of(lanes[0].alloc::<u8>(mib(66)))),
            ([64, 64], Limit::Budget)
        );
        assert!(matches!(one.set_floor(66 * MIB), Err(Error::Resize { .. })));
        other.set_floor(0).unwrap();
        one.set_budget(256 * MIB).and_then(|()| one.set_floor(0)).unwrap();
        lanes[0].alloc::<u8>(mib(256)).unwrap();
        [&bench.pool, &one, &other].into_iter().for_each(Pool::audit);
        drop((lanes, one, other));
        bench.finish();
    }
}

#[test]
fn a_floor_that_was_raised_in_a_fixed_pool_holds_one_buffer() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB).fixed());
    let [lane, _between] = [(); 2].map(|()| bench.open(bench.pool.child("child", 64 * MIB)));
    lane.pool().set_budget(128 * MIB).and_then(|()| lane.pool().set_floor(128 * MIB)).unwrap();
    lane.alloc_zeros::<u8>(mib(128)).unwrap();
}

#[test]
fn children_with_floors_have_their_parents_page_size() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB).page_size(32 * MIB));
    let lanes = [0, 0].map(|floor| bench.open(bench.child("child", floor)));
    lanes.iter().for_each(|lane| drop(lane.alloc::<u8>(mib(256)).unwrap()));
    assert_eq!(bench.sim.calls("create_page"), 8);
}

#[test]
fn a_small_child_can_be_given_the_whole_budget() {
    let bench = Bench::new(|builder| builder.budget(4 * GIB));
    let lane = bench.open(bench.pool.child("child", 2 * MIB));
    let small = lane.alloc::<u8>(1).unwrap();
    lane.pool().set_budget(4 * GIB).and_then(|()| lane.pool().set_floor(4 * GIB)).unwrap();
    lane.alloc_growable::<u8>(mib(4094), mib(4094)).unwrap();
    drop((small, lane));
    bench.finish();
}

#[test]
fn a_pool_whose_handles_are_gone_keeps_only_what_its_buffers_lie_on() {
    for is_fixed in [false, true] {
        let bench = Bench::new(|it| if is_fixed { it.fixed() } else { it }.budget(256 * MIB));
        let lane = bench.open(bench.pool.child("model", 256 * MIB));
        let (weights, straggler) =
            (lane.alloc::<u8>(mib(200)).unwrap(), lane.alloc::<u8>(4096).unwrap());
        drop((weights, lane));
        assert!(bench.pool.stats().child_bytes <= 2 * MIB);
        drop(bench.lane.alloc::<u8>(mib(200)).unwrap());
        let before = memory_calls(&bench.sim);
        drop(straggler);
        assert!(memory_calls(&bench.sim) <= before + 2);
        bench.finish();
    }
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.clone()).budget(GIB).fixed().build().unwrap();
    let _straggler = pool.lane(&sim.stream()).unwrap().alloc::<u8>(1).unwrap();
    drop(pool);
    assert_eq!(sim.used_bytes(), 32 * MIB);
}

#[test]
fn a_pool_says_how_much_more_it_could_serve() {
    for bench in parents() {
        let [one, other] = [64, 32].map(|floor| bench.open(bench.child("child", floor)));
        let available = || {
            let ask = || {
                [&bench.pool, &one.pool(), &other.pool()]
                    .map(|it| it.available_bytes().unwrap() / MIB)
            };
            std::thread::scope(|scope| scope.spawn(ask).join().unwrap())
        };
        assert_eq!(available(), [160, 224, 192]);
        let (weights, load) =
            (one.alloc::<u8>(mib(64)).unwrap(), one.alloc::<u8>(mib(96)).unwrap());
        assert_eq!(available(), [64, 64, 96]);
        drop(load);
        assert_eq!(available(), [160, 160, 192]);
        drop((weights, one, other));
        bench.finish();
    }
    let bench = Bench::new(|builder| builder);
    let _rival = Pool::builder(bench.sim.clone()).budget(3 * GIB).fixed().build().unwrap();
    assert_eq!(bench.pool.available_bytes(), Ok(GIB), "the device has no more");
}

#[test]
fn pools_whose_handlers_trim_each_other_still_end() {
    let sim = Sim::new(64 * MIB);
    let names = Arc::new(OnceLock::<[WeakPool<Sim>; 2]>::new());
    let pools = [1, 0].map(|other: usize| {
        let names = names.clone();
        let trim = move |_: &_| {
            names.get().unwrap()[other].upgrade().is_some_and(|it| it.trim().unwrap() > 0)
        };
        Pool::builder(sim.clone()).on_out_of_memory(trim).build().unwrap()
    });
    names.set(pools.each_ref().map(Pool::downgrade)).unwrap();
    pools
        .iter()
        .for_each(|pool| drop(pool.lane(&sim.stream()).unwrap().alloc::<u8>(mib(64)).unwrap()));
    drop(pools);
    assert_eq!(sim.used_bytes(), 0);
    assert!(names.get().unwrap()[0].upgrade().is_none());
}

#[test]
fn an_error_advises_freeing_buffers_only_if_there_are_any() {
    let bench = Bench::new(|builder| builder.budget(8 * MIB));
    let _child = bench.pool.child("child", 6 * MIB).build().unwrap();
    for bytes in [mib(4), mib(16)] {
        assert!(!bench.lane.alloc::<u8>(bytes).unwrap_err().to_string().contains("free buffers"));
    }
    let _live = bench.lane.alloc::<u8>(1).unwrap();
    assert_says(bench.lane.alloc::<u8>(mib(4)), &["free buffers"]);
}

#[test]
fn children_at_their_floors_add_no_driver_call_to_a_shortage() {
    let calls = [10, 300].map(|count| {
        let bench = Bench::new(|builder| builder.budget(2 * GIB).fixed().blocks(4096).graphs(1));
        let idle = Vec::from_iter((0..count).map(|_| bench.open(bench.child("idle", 2))));
        idle.iter().for_each(|lane| drop(lane.alloc_zeros::<u8>(1).unwrap()));
        let _rest = bench.lane.alloc::<u8>(mib(2048 - 2 * count - 256)).unwrap();
        let [a, b] = ["a", "b"].map(|name| bench.open(bench.child(name, 0)));
        drop(a.alloc::<u8>(mib(256)).unwrap());
        let before = bench.sim.total_calls();
        let _moved = b.alloc::<u8>(mib(256)).unwrap();
        bench.sim.total_calls() - before
    });
    assert!(calls[1] <= calls[0] + 8, "{calls:?}");
}
