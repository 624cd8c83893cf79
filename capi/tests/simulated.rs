//! Stream order and graphs by plain address, with the simulated device as the judge.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cupool::sim::{CaptureMode, Rule, Sim, SimGraph, SimStream};
use cupool::{Backing, Builder, Driver, MIB, Pool};
use cupool_capi::ffi::*;
use cupool_capi::{Allocator, Capacities, Error, Result, Settings};

const BUDGET: u64 = 16 * MIB;
const SEEDS: Range<u64> = 0..8;

/// An allocator and two streams, which outlive it.
struct Rig {
    allocator: Allocator<Sim>,
    a: Arc<SimStream>,
    b: Arc<SimStream>,
    sim: Sim,
}

impl Rig {
    fn new(seed: u64) -> Self {
        Self::with(seed, Capacities::default(), |builder| builder)
    }

    fn with(seed: u64, sizes: Capacities, set: impl FnOnce(Builder<Sim>) -> Builder<Sim>) -> Self {
        let sim = Sim::new(1 << 30).with_seed(seed);
        let builder = set(Pool::builder(sim.clone()).budget(BUDGET));
        let allocator = Allocator::new(builder, sizes).unwrap();
        Self { allocator, a: sim.stream(), b: sim.stream(), sim }
    }

    fn alloc(&self, bytes: u64, stream: &SimStream) -> Result<u64> {
        // SAFETY: each test keeps its streams until it has forgotten them.
        unsafe { self.allocator.alloc(bytes as usize, stream.raw().0) }
    }

    fn filled(&self, bytes: u64, stream: &SimStream, value: u8) -> u64 {
        let address = self.alloc(bytes, stream).unwrap();
        stream.write(address, bytes, value);
        address
    }

    fn free(&self, address: u64) {
        self.allocator.free(address).unwrap();
    }

    fn record(&self, address: u64, stream: &SimStream) {
        // SAFETY: as in `alloc`.
        unsafe { self.allocator.record_stream(address, stream.raw().0) }.unwrap();
    }

    fn forget(&self, stream: &SimStream) -> Result {
        // SAFETY: each test is done with the stream.
        unsafe { self.allocator.forget_stream(stream.raw().0) }
    }

    fn sleep(&self, keep: Option<Range<u64>>) -> Result<u64> {
        // SAFETY: each test keeps its pinned memory until the wake.
        unsafe { self.allocator.sleep(keep) }
    }

    /// A graph that uses `bytes` of scratch memory twenty times over.
    fn capture_scratch(&self, bytes: u64) -> SimGraph {
        self.a.begin_capture(CaptureMode::Global);
        for value in 0..20 {
            let scratch = self.filled(bytes, &self.a, value);
            self.a.check(scratch, bytes, value);
            self.free(scratch);
        }
        self.a.end_capture().unwrap()
    }

    /// Checks that no rule was broken, that no byte was lost, and that all goes back.
    fn finish(self) {
        self.sim.synchronize();
        self.filled(BUDGET, &self.a, 0);
        self.allocator.close().unwrap();
        assert_eq!(self.sim.used_bytes(), 0);
        self.sim.assert_clean();
    }
}

/// B is held while it reads a block that A frees, allocates again and overwrites.
fn side_stream_read(seed: u64, free: impl Fn(&Rig, u64)) -> Rig {
    let rig = Rig::new(seed);
    let block = rig.filled(BUDGET, &rig.a, 1);
    rig.b.wait_for(&rig.a);
    let gate = rig.b.hold();
    rig.b.check(block, BUDGET, 1);
    free(&rig, block);
    rig.free(rig.filled(BUDGET, &rig.a, 2));
    gate.open();
    rig.sim.synchronize();
    rig
}

#[test]
fn a_block_freed_on_another_stream_waits_for_it() {
    for seed in SEEDS {
        // SAFETY: the rig keeps the stream.
        let free_on_b =
            |rig: &Rig, block| unsafe { rig.allocator.free_on(block, rig.b.raw().0) }.unwrap();
        side_stream_read(seed, free_on_b).finish();
    }
}

#[test]
fn without_a_recorded_stream_the_judge_sees_the_race() {
    let violations = side_stream_read(0, Rig::free).sim.take_violations();
    assert!(violations.iter().any(|violation| violation.rule == Rule::Race));
}

#[test]
fn a_recorded_stream_is_fenced_after_the_free_and_not_at_the_record() {
    for seed in SEEDS {
        let rig = Rig::new(seed);
        let block = rig.filled(BUDGET, &rig.a, 1);
        rig.record(block, &rig.b);
        rig.allocator.pool().reclaim().unwrap();
        rig.b.wait_for(&rig.a);
        let gate = rig.b.hold();
        rig.b.check(block, BUDGET, 1);
        rig.free(block);
        rig.free(rig.filled(BUDGET, &rig.a, 2));
        gate.open();
        rig.finish();
    }
}

#[test]
fn the_warm_path_asks_the_driver_only_about_capture() {
    let rig = Rig::new(0);
    rig.free(rig.alloc(MIB, &rig.a).unwrap());
    let sim = rig.sim.clone().counting_is_eager();
    let before = (sim.total_calls(), sim.calls("is_eager"));
    (0..100).for_each(|_| rig.free(rig.alloc(MIB, &rig.a).unwrap()));
    assert_eq!((sim.total_calls(), sim.calls("is_eager")), (before.0 + 100, before.1 + 100));
}

#[test]
fn a_forgotten_streams_handle_can_be_recycled() {
    for (seed, frees_first) in SEEDS.zip([true, false].into_iter().cycle()) {
        let rig = Rig::new(seed);
        let old = rig.sim.stream();
        let (handle, gate) = (old.raw(), old.hold());
        let block = rig.filled(BUDGET, &old, 1);
        let early = frees_first.then(|| rig.free(block));
        rig.forget(&old).unwrap();
        drop(old);
        early.unwrap_or_else(|| rig.free(block));

        let new = rig.sim.stream();
        assert_eq!(new.raw(), handle);
        let block = rig.filled(BUDGET, &new, 2);
        gate.open();
        new.check(block, BUDGET, 2);
        rig.free(block);
        rig.forget(&new).unwrap();
        drop(new);
        rig.finish();
    }
}

#[test]
fn a_capturing_stream_cannot_be_forgotten_and_stays_usable() {
    let rig = Rig::new(0);
    rig.free(rig.filled(MIB, &rig.a, 1));
    rig.a.begin_capture(CaptureMode::Global);
    assert_eq!(rig.forget(&rig.a).unwrap_err().status(), Status::CupoolErrorCapture);
    rig.free(rig.filled(MIB, &rig.a, 2));
    drop(rig.a.end_capture().unwrap());
    rig.finish();
}

#[test]
fn each_threads_default_stream_is_its_own_after_it_has_exited() {
    for seed in SEEDS {
        let rig = Rig::new(seed);
        let stream = rig.sim.per_thread_stream();
        let held_write = |value| {
            let gate = stream.hold();
            let block = rig.filled(BUDGET, &stream, value);
            stream.check(block, BUDGET, value);
            rig.free(block);
            gate
        };
        let on_a_thread = |value| std::thread::scope(|s| s.spawn(move || held_write(value)).join());
        drop([1, 2, 3].map(|value| on_a_thread(value).unwrap()));
        rig.finish();
    }
}

#[test]
fn threads_that_have_exited_give_up_their_lanes() {
    let rig = Rig::with(0, Capacities { streams: 2, ..Capacities::default() }, |builder| builder);
    for value in 0..20 {
        let work = || {
            let stream = rig.sim.per_thread_stream();
            rig.free(rig.filled(MIB, &stream, value));
            stream.synchronize();
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap());
    }
    rig.finish();
}

#[test]
fn a_graph_keeps_what_it_allocated_and_what_was_recorded_in_it() {
    for seed in SEEDS {
        let rig = Rig::new(seed);
        let before = rig.filled(2 * MIB, &rig.a, 1);
        rig.free(rig.filled(2 * MIB, &rig.a, 1));
        rig.a.begin_capture(CaptureMode::Global);
        let during = rig.filled(2 * MIB, &rig.a, 2);
        rig.record(before, &rig.a);
        rig.a.write(before, 2 * MIB, 2);
        let graph = rig.a.end_capture().unwrap();
        [before, during].into_iter().for_each(|block| rig.free(block));

        let rest: Vec<u64> = (0..).map_while(|_| rig.alloc(2 * MIB, &rig.a).ok()).collect();
        assert_eq!(rest.len(), 6);
        rest.iter().for_each(|&block| rig.a.write(block, 2 * MIB, 3));
        graph.launch(&rig.a);
        for block in rest {
            rig.a.check(block, 2 * MIB, 3);
            rig.free(block);
        }
        drop(graph);
        rig.finish();
    }
}

#[test]
fn a_capture_reuses_its_scratch_and_a_group_shares_it() {
    let rig = Rig::new(0);
    let (allocator, a) = (&rig.allocator, rig.a.raw().0);
    let [group, other] = [(); 2].map(|()| allocator.pool().graph_group().unwrap());
    // SAFETY: the rig keeps the stream, and the graphs run on it in turn.
    let begin = |group| unsafe { allocator.begin_group(group, a) };
    begin(group).unwrap();
    assert!(begin(other).is_err() && allocator.end_group(other, a).is_err());
    let mut graphs: Vec<_> = (0..10).map(|_| rig.capture_scratch(4 * MIB)).collect();
    let shared_bytes = allocator.pool().stats().graph_bytes;
    assert_eq!(shared_bytes, 4 * MIB);

    allocator.release_group(group);
    graphs.push(rig.capture_scratch(4 * MIB));
    assert_eq!(allocator.pool().stats().graph_bytes, 2 * shared_bytes);
    graphs.into_iter().for_each(|graph| graph.launch(&rig.a));
    rig.finish();
}

#[test]
fn the_host_gets_pinned_and_managed_memory_only_when_the_gpu_is_done() {
    for backing in [Backing::Pinned, Backing::Managed] {
        let rig = Rig::with(0, Capacities::default(), |builder| builder.backing(backing));
        let staging = rig.alloc(BUDGET, &rig.a).unwrap();
        rig.sim.host_write(staging, &[1; 64]);
        let gate = rig.a.hold();
        rig.a.check(staging, 64, 1);
        rig.free(staging);

        let error = rig.alloc(BUDGET, &rig.a).unwrap_err();
        assert_eq!(error.status(), Status::CupoolErrorPending);
        assert!(error.to_string().contains("`cupool_malloc_wait`"), "{error}");
        gate.open();
        // SAFETY: the rig keeps the stream.
        let again = unsafe { rig.allocator.alloc_wait(64, rig.a.raw().0, Duration::from_secs(60)) };
        rig.sim.host_write(again.unwrap(), &[2; 64]);
        rig.free(again.unwrap());
        rig.finish();
    }
}

/// An allocator as `cupool_create` would make it.
fn configured(sim: &Sim, config: Config) -> Allocator<Sim> {
    // SAFETY: the config has no name.
    let settings = unsafe { Settings::read(&config) }.unwrap();
    Allocator::new(settings.builder(sim.clone()), settings.capacities).unwrap()
}

#[test]
fn a_fixed_pool_of_any_size_holds_what_was_asked() {
    let sim = Sim::new(1 << 30);
    for memory in [CUPOOL_MEMORY_DEVICE, CUPOOL_MEMORY_MANAGED, CUPOOL_MEMORY_PINNED] {
        for bytes in [1, 256, 1000, 3 << 10, 2 << 20, (3 << 20) + 1] {
            let (initial_bytes, flags) = (bytes, CUPOOL_CANNOT_GROW);
            let config = Config { memory, initial_bytes, flags, ..Config::default() };
            let allocator = configured(&sim, config);
            // SAFETY: the null stream is always alive.
            let alloc = |bytes| unsafe { allocator.alloc(bytes, 0) };
            alloc(bytes).unwrap();
            assert_eq!(alloc(1).unwrap_err().status(), Status::CupoolErrorOutOfMemory);
        }
    }
    sim.assert_clean();
}

#[test]
fn a_kernel_on_a_peer_can_use_any_block() {
    let sim = Sim::new(1 << 30);
    let far = sim.new_device(1 << 30).stream();
    let allocator = configured(&sim, Config::default());
    for bytes in [256, 64 * MIB] {
        // SAFETY: the null stream is always alive.
        far.write(unsafe { allocator.alloc(bytes as usize, 0) }.unwrap(), bytes, 1);
    }
    sim.synchronize();
    sim.assert_clean();
}

#[test]
fn a_stream_that_the_pool_could_not_fence_is_refused() {
    let rig = Rig::new(0);
    let (peer, green) = (rig.sim.new_device(1 << 30), rig.sim.new_green_context());
    let block = rig.filled(MIB, &rig.a, 1);
    // SAFETY: each stream is alive during its call, and is refused, forgotten or the rig's.
    let record = |handle| unsafe { rig.allocator.record_stream(block, handle) };
    for stream in [peer.stream(), rig.sim.new_context().stream()] {
        let error = record(stream.raw().0).unwrap_err();
        assert!(error.to_string().contains("another device or context"), "{error}");
        // It is the driver's refusal that tells the pool.
        assert_eq!(rig.sim.take_violations().len(), 1);
    }
    let green_stream = green.stream();
    record(green_stream.raw().0).unwrap();
    rig.forget(&green_stream).unwrap();

    for (context, is_refused) in [(&rig.sim, false), (&peer, false), (&green, true)] {
        let token = context.enter().unwrap();
        assert_eq!([0, 1, 2].map(|handle| record(handle).is_err()), [is_refused; 3]);
        record(rig.b.raw().0).unwrap();
        context.leave(token);
    }
    rig.free(block);
    rig.finish();
}

/// Holds `bytes` of one kind of memory, outside the rig's pool.
fn outside(sim: &Sim, memory: u32, bytes: u64) -> (Allocator<Sim>, Range<u64>) {
    let (initial_bytes, flags) = (bytes as usize, CUPOOL_CANNOT_GROW);
    let holder = configured(sim, Config { memory, initial_bytes, flags, ..Config::default() });
    // SAFETY: the null stream is always alive.
    let start = unsafe { holder.alloc(initial_bytes, 0) }.unwrap();
    (holder, start..start + bytes)
}

fn is_asleep<T>(result: Result<T>) -> bool {
    result.is_err_and(|error| error.status() == Status::CupoolErrorAsleep)
}

#[test]
fn addresses_and_graphs_outlast_a_sleep_that_keeps_or_discards() {
    for (seed, keeps) in SEEDS.zip([true, false].into_iter().cycle()) {
        let rig =
            Rig::with(seed, Capacities::default(), |it| if seed < 4 { it } else { it.fixed() });
        let (_pinned, keep) = outside(&rig.sim, CUPOOL_MEMORY_PINNED, BUDGET);
        let (input, output) = (rig.filled(3 * MIB, &rig.a, 1), rig.filled(3 * MIB, &rig.a, 2));
        rig.a.begin_capture(CaptureMode::Global);
        let scratch = rig.alloc(3 * MIB, &rig.a).unwrap();
        rig.a.copy(scratch, input, 3 * MIB);
        rig.a.copy(output, scratch, 3 * MIB);
        rig.free(scratch);
        let graph = rig.a.end_capture().unwrap();

        let reserved_bytes = rig.allocator.pool().stats().reserved_bytes;
        assert_eq!(rig.sleep(keeps.then_some(keep)), Ok(reserved_bytes));
        assert_eq!(rig.sim.used_bytes(), 0);
        rig.allocator.wake().unwrap();
        rig.b.check(output, 3 * MIB, if keeps { 2 } else { 0 });
        graph.launch(&rig.b);
        rig.b.check(output, 3 * MIB, keeps.into());
        rig.sim.synchronize();
        drop(graph);
        [input, output].into_iter().for_each(|block| rig.free(block));
        rig.finish();
    }
}

#[test]
fn a_sleeping_pool_refuses_all_but_frees() {
    let rig = Rig::new(0);
    let (allocator, b) = (&rig.allocator, rig.b.raw().0);
    let blocks = [1, 2, 3].map(|value| rig.filled(MIB, &rig.a, value));
    rig.free(blocks[0]);
    rig.sleep(None).unwrap();
    assert!(is_asleep(rig.sleep(None)));
    for stream in [&rig.a, &rig.b] {
        assert!(is_asleep(rig.alloc(MIB, stream)));
        // SAFETY: the rig keeps the stream.
        assert!(is_asleep(unsafe { allocator.record_stream(blocks[1], stream.raw().0) }));
    }
    // SAFETY: the rig keeps the stream.
    assert!(is_asleep(unsafe { allocator.register_stream(b, MIB) }));

    // SAFETY: the rig keeps the stream.
    let free_on_b = |block| unsafe { allocator.free_on(block, b) };
    rig.b.begin_capture(CaptureMode::Global);
    assert!(is_asleep(free_on_b(blocks[1])));
    drop(rig.b.end_capture().unwrap());
    free_on_b(blocks[1]).unwrap();
    assert_eq!(free_on_b(blocks[1]), Err(Error::UnknownAddress(blocks[1])));
    rig.free(blocks[2]);
    rig.forget(&rig.b).unwrap();
    assert_eq!((allocator.pool().trim_to(0), rig.sim.used_bytes()), (Ok(0), 0));
    allocator.wake().and(allocator.wake()).unwrap();
    rig.finish();
}

#[test]
fn too_small_a_buffer_says_what_would_do() {
    let rig = Rig::new(0);
    let (_pinned, keep) = outside(&rig.sim, CUPOOL_MEMORY_PINNED, 5 * MIB);
    let block = rig.filled(5 * MIB, &rig.a, 7);
    let error = rig.sleep(Some(keep.start..keep.end - 1)).unwrap_err();
    assert_eq!(error, Error::KeepTooSmall { needed_bytes: 5 * MIB, given_bytes: 5 * MIB - 1 });
    assert!(error.to_string().contains("5242880 bytes"), "{error}");
    rig.free(rig.filled(MIB, &rig.a, 1));
    rig.sleep(Some(keep)).and(rig.allocator.wake()).unwrap();
    rig.a.check(block, 5 * MIB, 7);
    rig.free(block);
    rig.finish();
}

#[test]
fn a_wake_on_a_full_device_loses_nothing() {
    let rig = Rig::new(0);
    let (_pinned, keep) = outside(&rig.sim, CUPOOL_MEMORY_PINNED, BUDGET);
    let block = rig.filled(BUDGET, &rig.a, 7);
    rig.sleep(Some(keep)).unwrap();
    let rival = outside(&rig.sim, CUPOOL_MEMORY_DEVICE, (1 << 30) - BUDGET / 2);
    let used_bytes = rig.sim.used_bytes();
    assert_eq!(rig.allocator.wake().unwrap_err().status(), Status::CupoolErrorOutOfMemory);
    assert!(is_asleep(rig.alloc(1, &rig.a)) && rig.sim.used_bytes() == used_bytes);
    drop(rival);
    rig.allocator.wake().unwrap();
    rig.a.check(block, BUDGET, 7);
    rig.free(block);
    rig.finish();
}

#[test]
fn a_sleeping_pool_can_be_closed() {
    let rig = Rig::new(0);
    rig.filled(MIB, &rig.a, 1);
    rig.sleep(None).unwrap();
    rig.allocator.close().unwrap();
    assert_eq!(rig.sim.used_bytes(), 0);
    rig.sim.assert_clean();
}

#[test]
fn an_allocator_on_a_child_sleeps_beside_its_parent() {
    let rig = Rig::new(0);
    let child = rig.allocator.pool().child("child", BUDGET / 2);
    let child = Allocator::new(child, Capacities::default()).unwrap();
    // SAFETY: the null stream is always alive, and no memory is lent.
    let block = unsafe { child.alloc(1000, 0).and_then(|it| child.sleep(None).map(|_| it)) };
    let whole = rig.filled(BUDGET, &rig.a, 1);
    assert_eq!(child.wake().unwrap_err().status(), Status::CupoolErrorOutOfMemory);
    rig.free(whole);
    rig.sim.synchronize();
    child.wake().unwrap();
    rig.sim.legacy_stream().check(block.unwrap(), 1000, 0);
    child.close().unwrap();
    rig.finish();
}

#[test]
fn frees_on_a_stream_never_fail_while_another_thread_sleeps_and_wakes() {
    let rig = Rig::new(0);
    let blocks: Vec<_> = (0..2000).map(|_| rig.filled(512, &rig.a, 1)).collect();
    std::thread::scope(|scope| {
        // SAFETY: the rig keeps the stream.
        let free = |block| unsafe { rig.allocator.free_on(block, rig.b.raw().0) }.unwrap();
        let freer = scope.spawn(move || blocks.into_iter().for_each(free));
        while !freer.is_finished() {
            rig.sleep(None).and(rig.allocator.wake()).unwrap();
            std::thread::yield_now();
        }
    });
    rig.finish();
}

#[test]
fn a_fixed_pool_sleeps_if_it_is_of_pages_as_a_shareable_one_always_is() {
    let sim = Sim::new(1 << 30);
    for (initial_bytes, flag, slept_bytes) in
        [(2 << 20, 0, Some(2 * MIB)), (1000, 0, None), (1000, CUPOOL_SHAREABLE, Some(2 * MIB))]
    {
        let config =
            Config { initial_bytes, flags: CUPOOL_CANNOT_GROW | flag, ..Config::default() };
        // SAFETY: no memory is lent.
        let slept = unsafe { configured(&sim, config).sleep(None) };
        assert_eq!(slept.ok(), slept_bytes);
        assert!(slept.err().is_none_or(|error| error.to_string().contains("multiple of 2 MiB")));
    }
    sim.assert_clean();
}

#[test]
fn memory_that_a_recall_frees_passes_to_a_sibling_behind_its_work() {
    for (seed, is_fixed) in SEEDS.flat_map(|seed| [(seed, false), (seed, true)]) {
        let rig =
            Rig::with(seed, Capacities::default(), |it| if is_fixed { it.fixed() } else { it });
        let cached = Arc::new(Mutex::new(None::<(Arc<Allocator<Sim>>, u64)>));
        let evicted = cached.clone();
        let evict = move |_: &cupool::Recall| {
            evicted.lock().unwrap().take().is_some_and(|(pool, block)| pool.free(block).is_ok())
        };
        let cache = rig.allocator.child("cache", BUDGET, |it| it.floor(0).on_recall(evict));
        let cache = Arc::new(cache.unwrap());
        let model = rig.allocator.child("model", BUDGET, |it| it.floor(0)).unwrap();
        // SAFETY: the streams outlive the children.
        let alloc = |pool: &Allocator<Sim>, stream: &SimStream| unsafe {
            pool.alloc(BUDGET as usize, stream.raw().0).unwrap()
        };

        let (old, gate) = (alloc(&cache, &rig.a), rig.a.hold());
        rig.a.write(old, BUDGET, 1);
        rig.a.check(old, BUDGET, 1);
        *cached.lock().unwrap() = Some((cache.clone(), old));
        let new = alloc(&model, &rig.b);
        assert!(!cache.contains(old));
        rig.b.write(new, BUDGET, 2);
        gate.open();
        rig.b.check(new, BUDGET, 2);
        drop((cache, model));
        rig.finish();
    }
}

#[test]
fn a_ready_allocation_in_a_child_takes_no_memory_from_the_driver() {
    let rig = Rig::new(0);
    let child = rig.allocator.child("child", BUDGET, |it| it.floor(0)).unwrap();
    // SAFETY: the stream outlives the child.
    let alloc = || unsafe { child.alloc_ready(4 * MIB as usize, rig.a.raw().0) };
    let error = alloc().unwrap_err();
    assert_eq!((error.status(), rig.sim.used_bytes()), (Status::CupoolErrorNotReady, 0));
    assert!(error.to_string().contains("`cupool_keep_ready` beforehand, or `cupool_malloc`"));
    rig.allocator.pool().keep_ready(4 * MIB).unwrap();
    let ready_bytes = rig.sim.used_bytes();
    rig.a.write(alloc().unwrap(), 4 * MIB, 1);
    assert_eq!(rig.sim.used_bytes(), ready_bytes);
    child.close().unwrap();
    rig.finish();
}
