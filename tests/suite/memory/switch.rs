//! Backups that last, wakes that return early, and pools that take turns.

use cupool::{Backing, Error, Lane, Limit, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{Bytes, MIB, Rig, Stream};

scenarios!(
    a_kept_backup_is_pinned_once_and_freed_on_request,
    no_change_is_lost_between_two_sleeps,
    a_backup_follows_allocations_and_frees,
    two_children_switch_on_a_budget_for_one,
    a_switch_takes_only_what_is_needed,
    a_shortage_takes_lingering_pages,
    a_switch_that_cannot_fit_leaves_the_first_pool_awake,
    a_switch_can_discard,
    pools_with_no_parent_switch,
    a_switch_needs_two_pools_of_one_parent,
    all_kinds_of_use_wait_for_an_early_wake,
    a_wake_puts_lasting_blocks_on_large_pages,
    a_family_sleeps_and_wakes_as_it_was,
);

/// A model has three layers, and so several steps.
const LAYER: usize = 64 * MIB;
const MODEL: usize = 3 * LAYER;

fn host_lane<R: Rig>(rig: &R) -> Lane<R::Driver> {
    rig.lane(&rig.builder(4 * MODEL).backing(Backing::Pinned).build().unwrap()).0
}

struct Model<R: Rig> {
    pool: Pool<R::Driver>,
    lane: Lane<R::Driver>,
    layers: [Bytes<R>; 3],
    values: [u8; 3],
}

impl<R: Rig> Model<R> {
    fn load(rig: &R, pool: Pool<R::Driver>, values: [u8; 3]) -> Self {
        let lane = rig.lane(&pool).0;
        Self { layers: values.map(|value| rig.filled(&lane, LAYER, value)), pool, lane, values }
    }

    fn check(&self, rig: &R) {
        let stream = self.lane.stream();
        self.layers.iter().zip(self.values).for_each(|(x, it)| rig.check(stream, x.as_view(), it));
    }

    fn change(&mut self, rig: &R, layer: usize) {
        self.values[layer] += 1;
        rig.write(self.lane.stream(), self.layers[layer].as_view_mut(), self.values[layer]);
    }
}

/// Runs `body` under a growing parent and a fixed one, with a model that is awake and a sibling that is asleep.
fn with_two_models<R: Rig>(
    rig: &R,
    budget_bytes: usize,
    body: impl Fn(&Pool<R::Driver>, [Model<R>; 2], &Lane<R::Driver>),
) {
    let host = host_lane(rig);
    for builder in [rig.builder(budget_bytes), rig.builder(budget_bytes).fixed()] {
        let parent = builder.build().unwrap();
        let child = || parent.child("model", MODEL as u64).build().unwrap();
        let asleep = Model::load(rig, child(), [10, 20, 30]);
        asleep.pool.sleep(Some(&host)).unwrap();
        body(&parent, [Model::load(rig, child(), [40, 50, 60]), asleep], &host);
    }
}

fn reserved_bytes<R: Rig>(model: &Model<R>) -> usize {
    model.pool.stats().reserved_bytes as usize
}

fn a_kept_backup_is_pinned_once_and_freed_on_request<R: Rig>(rig: &R) {
    let (model, host) = (Model::load(rig, rig.pool(MODEL), [1, 2, 3]), host_lane(rig));
    let pinned = || [host.stats().requested_bytes, host.pool().stats().reserved_bytes];
    model.pool.keep_backup(&host).unwrap();
    for _ in 0..2 {
        assert_eq!(pinned(), [MODEL as u64; 2]);
        model.pool.sleep(Some(&host)).unwrap();
        assert_eq!(model.pool.drop_backup(), Err(Error::Asleep));
        model.pool.wake().unwrap();
        model.check(rig);
    }
    assert_eq!(pinned(), [MODEL as u64; 2]);
    model.pool.drop_backup().unwrap();
    assert_eq!(pinned()[0], 0);
    model.pool.sleep(Some(&host)).and_then(|_| model.pool.wake()).unwrap();
    assert_eq!(pinned()[0], 0);

    model.pool.keep_backup(&host).unwrap();
    drop((model.pool, model.lane));
    assert_eq!(pinned()[0], 0, "a buffer that outlives its pool does not keep the backup");
}

fn no_change_is_lost_between_two_sleeps<R: Rig>(rig: &R) {
    const BYTES: usize = 5 * MIB + 256;
    let (pool, host) = (rig.pool(MODEL), host_lane(rig));
    let (lane, stream) = rig.lane(&pool);
    let mut x = rig.filled(&lane, BYTES, 0);
    let (address, mut expected) = (x.address_mut(&stream).unwrap(), vec![0; BYTES]);
    pool.keep_backup(&host).unwrap();
    // Single bytes at the ends of words, leaves and the buffer. Then two bytes trade places, and two changes cancel in a sum.
    let rounds: [&[(usize, u8)]; 9] = [
        &[],
        &[(0, 1)],
        &[(15, 128)],
        &[(2 * MIB - 1, 1), (2 * MIB, 1)],
        &[(BYTES - 1, 7)],
        &[(0, 0), (16, 1)],
        &[(16, 0), (16 + 16384, 1)],
        &[(15, 0), (7, 128)],
        &[(31, 128), (47, 128)],
    ];
    for writes in rounds {
        for &(offset, value) in writes {
            rig.write_raw(&stream, address + offset as u64, 1, value);
            expected[offset] = value;
        }
        pool.sleep(Some(&host)).and_then(|_| pool.wake()).unwrap();
        assert!(x.to_vec(&stream).unwrap() == expected, "after {writes:?}");
    }
}

fn a_backup_follows_allocations_and_frees<R: Rig>(rig: &R) {
    let (pool, host) = (rig.pool(MODEL), host_lane(rig));
    let (lane, stream) = rig.lane(&pool);
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
    let mut most_bytes = 0;
    pool.keep_backup(&host).unwrap();
    for value in 0..40 {
        if live.len() == 6 {
            drop(live.swap_remove(random.usize(..6)));
        }
        live.push((rig.filled(&lane, random.usize(1..12 * MIB), value), value));
        most_bytes = most_bytes.max(pool.stats().reserved_bytes);
        pool.sleep(Some(&host).filter(|_| value != 20)).and_then(|_| pool.wake()).unwrap();
        live.iter_mut().filter(|_| value == 20).for_each(|(_, value)| *value = 0);
        live.iter().for_each(|(x, value)| rig.check(&stream, x.as_view(), *value));
    }
    assert!(host.stats().requested_bytes <= most_bytes, "the backup levels off");
}

fn two_children_switch_on_a_budget_for_one<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL, |parent, mut models, host| {
        for turn in 0..6 {
            let [from, to] = &mut models;
            (0..turn % 4).for_each(|layer| from.change(rig, layer));
            let waking = from.pool.switch_to(&to.pool, Some(host)).unwrap();
            to.check(rig);
            assert_eq!(from.layers[0].address(from.lane.stream()), Err(Error::Asleep));
            assert_eq!([reserved_bytes(from), reserved_bytes(to)], [0, MODEL]);
            assert_eq!(parent.stats().child_bytes, MODEL as u64);
            waking.finish().unwrap();
            assert_eq!(host.stats().requested_bytes, 2 * MODEL as u64, "both backups stay");
            models.swap(0, 1);
        }
    });
}

fn a_switch_takes_only_what_is_needed<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL + 2 * LAYER, |parent, mut models, host| {
        for turn in 0..6 {
            let [from, to] = &mut models;
            from.change(rig, turn % 3);
            from.pool.switch_to(&to.pool, Some(host)).unwrap();
            assert_eq!([reserved_bytes(from), reserved_bytes(to)], [2 * LAYER, MODEL]);
            assert_eq!(from.layers[0].address(from.lane.stream()), Err(Error::Asleep));
            to.check(rig);
            models.swap(0, 1);
        }
        assert_eq!(models[1].pool.sleep(None), Ok(2 * LAYER as u64));
        assert_eq!(models[1].pool.sleep(None), Err(Error::Asleep));
        assert_eq!(parent.stats().child_bytes, MODEL as u64);
        models[0].pool.switch_to(&models[1].pool, Some(host)).unwrap();
        models[1].check(rig);
    });
}

fn a_shortage_takes_lingering_pages<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL + 2 * LAYER, |parent, [from, to], host| {
        from.pool.switch_to(&to.pool, Some(host)).unwrap();
        let third = parent.child("third", MODEL as u64).floor(0).build().unwrap();
        assert_eq!(third.available_bytes(), Ok(2 * LAYER as u64));
        let (lane, stream) = rig.lane(&third);
        let x = rig.filled(&lane, LAYER, 1);
        assert_eq!(reserved_bytes(&from), LAYER);
        let y = rig.filled(&rig.lane(parent).0, LAYER, 2);
        assert_eq!(reserved_bytes(&from), 0);
        to.pool.switch_to(&from.pool, Some(host)).unwrap();
        from.check(rig);
        rig.check(&stream, x.as_view(), 1);
        rig.check(y.stream(), y.as_view(), 2);
    });
}

fn a_switch_that_cannot_fit_leaves_the_first_pool_awake<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL, |parent, [gone, to], host| {
        drop(gone);
        let [from, rival] =
            [LAYER, LAYER].map(|bytes| parent.child("small", bytes as u64).build().unwrap());
        let (lane, stream) = rig.lane(&from);
        let x = rig.filled(&lane, LAYER, 1);
        assert_eq!(out_of_memory(from.switch_to(&to.pool, Some(host))).limit, Limit::Budget);
        assert_eq!(parent.stats().child_bytes, 2 * LAYER as u64);
        rig.check(&stream, x.as_view(), 1);
        drop(rival);
        from.switch_to(&to.pool, Some(host)).unwrap();
        to.check(rig);
    });
}

fn a_switch_can_discard<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL + LAYER, |_, [mut from, to], host| {
        from.pool.switch_to(&to.pool, None).unwrap();
        to.check(rig);
        let _waking = to.pool.switch_to(&from.pool, Some(host)).unwrap();
        from.values = [0; 3];
        from.check(rig);
    });
}

fn pools_with_no_parent_switch<R: Rig>(rig: &R) {
    let host = host_lane(rig);
    let fixed = rig.builder(MODEL).fixed().build().unwrap();
    let mut models =
        [Model::load(rig, rig.pool(MODEL), [1, 2, 3]), Model::load(rig, fixed, [7, 8, 9])];
    for _ in 0..4 {
        let [from, to] = &mut models;
        from.change(rig, 1);
        let _waking = from.pool.switch_to(&to.pool, Some(&host)).unwrap();
        assert_eq!([reserved_bytes(from), reserved_bytes(to)], [0, MODEL]);
        to.check(rig);
        models.swap(0, 1);
    }
}

fn a_switch_needs_two_pools_of_one_parent<R: Rig>(rig: &R) {
    let (parent, stranger) = (rig.pool(MODEL), rig.pool(MODEL));
    let child = parent.child("child", LAYER as u64).build().unwrap();
    let error = |from: &Pool<_>, to| from.switch_to(to, None).unwrap_err().to_string();
    assert!(error(&child, &child).contains("itself"));
    assert!(error(&child, &parent).contains("one parent"));
    assert!(error(&stranger, &child).contains("one parent"));
    assert!(!child.is_asleep() && !stranger.is_asleep());
}

fn all_kinds_of_use_wait_for_an_early_wake<R: Rig>(rig: &R) {
    let (model, host) = (Model::load(rig, rig.pool(2 * MODEL), [1, 2, 3]), host_lane(rig));
    let ((mut lane, stream), side) = (rig.lane(&model.pool), rig.stream());
    let _known = model.pool.lane(&side).unwrap();
    let mut last = Some(rig.filled(&lane, LAYER, 4));
    let address = model.layers[2].address(&stream).unwrap();
    let check = |stream: &Stream<R>| rig.check(stream, model.layers[2].as_view(), 3);
    let (graph, ()) = lane
        .capture(|_| {
            check(&stream);
            Ok::<_, Error>(())
        })
        .unwrap();
    for kind in ["lane", "new lane", "other stream", "graph", "raw address", "reuse", "capture"] {
        model.pool.sleep(Some(&host)).unwrap();
        let waking = model.pool.begin_wake().unwrap();
        match kind {
            "lane" => rig.check(&stream, last.as_ref().unwrap().as_view(), 4),
            "new lane" => check(&rig.lane(&model.pool).1),
            "other stream" => check(&side),
            "graph" => graph.launch(&side).unwrap(),
            "raw address" => {
                waking.order(address..address + LAYER as u64, &side).unwrap();
                rig.check_raw(&side, address, LAYER, 3);
            }
            "reuse" => {
                drop(last.take());
                let x = rig.filled(&lane, LAYER, 5);
                waking.finish().unwrap();
                rig.check(&stream, x.as_view(), 5);
            }
            _ => rig.launch(&rig.capture(&stream, || check(&stream)), &stream),
        }
    }
    assert_eq!(host.stats().requested_bytes, 0, "the end of the wake frees the backup");
}

fn a_wake_puts_lasting_blocks_on_large_pages<R: Rig>(rig: &R) {
    let (model, host) = (Model::load(rig, rig.pool(MODEL), [1, 2, 3]), host_lane(rig));
    assert_eq!(model.pool.stats().pages_used, 96);
    model.pool.sleep(Some(&host)).and_then(|_| model.pool.wake()).unwrap();
    assert_eq!(model.pool.stats().pages_used, 6);
    model.check(rig);

    // Once the blocks are freed, a small survivor in their place holds only a small page.
    let Model { pool, lane, layers, .. } = model;
    drop(layers);
    rig.synchronize(lane.stream());
    let _survivor = rig.filled(&lane, 2 * MIB, 4);
    rig.synchronize(lane.stream());
    pool.trim().unwrap();
    assert_eq!(pool.stats().reserved_bytes, 2 * MIB as u64);
}

fn a_family_sleeps_and_wakes_as_it_was<R: Rig>(rig: &R) {
    with_two_models(rig, MODEL + 2 * LAYER, |parent, [from, to], host| {
        let middle = parent.child("middle", LAYER as u64 / 2).build().unwrap();
        let grandchild = middle.child("grandchild", LAYER as u64 / 2).build().unwrap();
        let buffers = [parent, &grandchild].map(|it| rig.filled(&rig.lane(it).0, LAYER / 2, 1));
        from.pool.switch_to(&to.pool, Some(host)).unwrap();
        let held_bytes = parent.total_stats().unwrap().reserved_bytes;
        assert_eq!(parent.sleep_family(Some(host)), Ok(held_bytes));
        assert_eq!(parent.total_stats().unwrap().reserved_bytes, 0);
        parent.wake_family().unwrap();
        assert!(from.pool.is_asleep());
        to.check(rig);
        buffers.iter().for_each(|x| rig.check(x.stream(), x.as_view(), 1));
    });
}

/// What only the simulated device can count.
mod calls {
    use super::*;
    use crate::rig::simulated::{Simulated, run};

    fn count<const N: usize>(rig: &Simulated, names: [&str; N], work: impl FnOnce()) -> [u64; N] {
        let before = names.map(|name| rig.sim.calls(name));
        work();
        std::array::from_fn(|index| rig.sim.calls(names[index]) - before[index])
    }

    #[test]
    fn a_switch_passes_pages_and_copies_out_only_what_has_changed() {
        run(|rig| {
            with_two_models(rig, MODEL, |_, [mut a, b], host| {
                let switch = |from: &Model<_>, to: &Model<_>| {
                    let names = ["copy", "create_page", "release_page"];
                    count(rig, names, || drop(from.pool.switch_to(&to.pool, Some(host)).unwrap()))
                };
                _ = (switch(&a, &b), switch(&b, &a));
                a.pool.sleep(Some(host)).unwrap();
                let [copies_in] = count(rig, ["copy"], || b.pool.wake().unwrap());
                switch(&b, &a);
                assert_eq!(switch(&a, &b), [copies_in, 0, 0]);
                switch(&b, &a);
                a.change(rig, 1);
                let copies_out = switch(&a, &b)[0] - copies_in;
                assert!(
                    (1..=copies_in / 2).contains(&copies_out),
                    "one layer of three has changed"
                );
            });
        });
    }

    /// On a GPU, mapping a page waits behind the copies to the host that are queued.
    #[test]
    fn the_first_page_goes_before_the_last_steps_copies_are_queued() {
        run(|rig| {
            let (model, host) = (Model::load(rig, rig.pool(MODEL), [1, 2, 3]), host_lane(rig));
            let (sim, (sender, copies_so_far)) = (rig.sim.clone(), std::sync::mpsc::channel());
            rig.sim.before_page_call(move || sender.send(sim.calls("copy")).unwrap());
            model.pool.sleep(Some(&host)).unwrap();
            assert!(2 * copies_so_far.recv().unwrap() <= rig.sim.calls("copy"));
        });
    }

    #[test]
    fn a_sleeping_pools_addresses_reach_no_memory_that_has_passed_on() {
        run(|rig| {
            with_two_models(rig, MODEL, |_, [from, to], host| {
                let addresses =
                    from.layers.each_ref().map(|it| it.address(from.lane.stream()).unwrap());
                from.pool.switch_to(&to.pool, Some(host)).unwrap();
                for address in addresses.iter().flat_map(|&it| (it..it + LAYER as u64).step_by(MIB))
                {
                    assert_eq!(rig.sim.physical(address, 1), []);
                }
            });
        });
    }

    #[test]
    fn work_on_a_buffer_waits_for_that_buffer_alone() {
        run(|rig| {
            let (model, host) = (Model::load(rig, rig.pool(2 * MODEL), [1, 2, 3]), host_lane(rig));
            let stream = model.lane.stream();
            let (last, norm) =
                (model.layers[2].address(stream).unwrap(), rig.filled(&model.lane, 256, 4));
            model.pool.sleep(Some(&host)).unwrap();
            let _waking = model.pool.begin_wake().unwrap();
            rig.check(stream, norm.as_view(), 4);
            rig.check(stream, model.layers[0].as_view(), 1);
            assert_eq!(rig.sim.violations(), []);
            // The device judges by order alone, so this read races only if the stream is not behind the last copy.
            stream.read(last, 1);
            assert_eq!(rig.sim.take_violations()[0].rule, cupool::sim::Rule::Race);
        });
    }
}
