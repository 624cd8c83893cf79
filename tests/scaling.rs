//! What a call costs does not grow with what else the pool holds, and a call holds up no other.
//!
//! These tests count driver calls, touched pages and instructions. The timings are in `benches/cpu.rs`.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use cupool::sim::{CaptureMode, Sim, SimStream};
use cupool::{BlockState, Buffer, Error, GIB, Graph, Host, Lane, MIB, Pool, Recorder, Slab};

/// How long a test waits before it takes another thread for deadlocked.
const PATIENCE: Duration = Duration::from_secs(20);
const INPUT_BYTES: u64 = 256;

/// Runs `work` on another thread, so that a deadlock fails the test.
fn without_deadlock<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(PATIENCE).expect("the work hangs or has panicked")
}

fn calls_of(sim: &Sim, name: &str, work: impl FnOnce()) -> u64 {
    let before = sim.calls(name);
    work();
    sim.calls(name) - before
}

/// A full pool of host memory, whose buffers all have the label "cache".
fn full_pool(buffers: u64) -> (Lane<Host>, Vec<Buffer<u8, Host>>) {
    let pool = Pool::host().budget(buffers * 256).build().unwrap();
    let mut lane = pool.host_lane().unwrap();
    lane.set_label(pool.label("cache").unwrap());
    let buffers = (0..buffers).map(|_| lane.alloc(256).unwrap()).collect();
    (lane, buffers)
}

/// Graphs that are captured on the first of the streams, and that all read one buffer.
struct Readers {
    sim: Sim,
    streams: Vec<Arc<SimStream>>,
    input: Buffer<u8, Sim>,
    graphs: Vec<Graph<Sim>>,
    _lanes: Vec<Lane<Sim>>,
}

impl Readers {
    fn new(graphs: usize, streams: usize) -> Self {
        let sim = Sim::new(GIB);
        let pool = Pool::builder(sim.clone()).build().unwrap();
        let streams = Vec::from_iter((0..streams).map(|_| sim.stream()));
        let mut lanes = Vec::from_iter(streams.iter().map(|stream| pool.lane(stream).unwrap()));
        let (input, home) = (lanes[0].alloc_zeros(INPUT_BYTES as usize).unwrap(), &streams[0]);
        let read = |_: &mut _| input.address(home).map(|address| home.read(address, INPUT_BYTES));
        let graphs = (0..graphs).map(|_| lanes[0].capture(read).unwrap().0).collect();
        Self { sim, streams, input, graphs, _lanes: lanes }
    }

    /// Writes the input by its raw address, so the pool does not see where the write ends.
    fn write(&mut self, stream: usize) {
        let stream = &self.streams[stream];
        stream.write(self.input.address_mut(stream).unwrap(), INPUT_BYTES, 1);
    }

    fn launch(&self, graph: usize, stream: usize) {
        self.graphs[graph].launch(&self.streams[stream]).unwrap();
    }
}

#[test]
fn dropped_loans_cost_one_query_for_each_stream() {
    const LOANS: u32 = 1000;
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.clone()).build().unwrap();
    let streams = [sim.stream(), sim.stream(), sim.stream()];
    let lanes = streams.each_ref().map(|stream| pool.lane(stream).unwrap());
    let slab = Slab::<u8, _>::new(&lanes[0], LOANS, 256).unwrap();
    let (first, second) = (streams[1].hold(), streams[2].hold());
    for stream in streams[1..].iter().cycle().take(LOANS as usize) {
        drop(slab.lend(&mut slab.take_batch(1).unwrap(), stream).unwrap());
    }
    assert_eq!(calls_of(&sim, "query_event", || assert_eq!(slab.free_blocks(), 0)), 2);
    assert_eq!(calls_of(&sim, "query_event", || assert!(slab.take().is_none())), 2);
    assert_eq!(calls_of(&sim, "record_event", || assert_eq!(slab.reclaim(), Ok(0))), 0);

    // One stream that lags keeps only its own blocks.
    first.open();
    streams[1].synchronize();
    assert_eq!(slab.free_blocks(), LOANS / 2);
    second.open();
    streams[2].synchronize();
    assert_eq!(slab.free_blocks(), LOANS);
    sim.assert_clean();
}

#[test]
fn a_write_waits_only_for_the_last_launch_on_each_stream() {
    let mut readers = Readers::new(100, 3);
    let gates = [1, 2].map(|stream| readers.streams[stream].hold());
    readers.sim.run_unheld();
    (0..100).for_each(|graph| readers.launch(graph, 1 + graph % 2));
    let sim = readers.sim.clone();
    let waits = calls_of(&sim, "wait_event", || readers.write(0));
    assert_eq!(waits, 2);
    drop(gates);
    sim.assert_clean();
}

/// The pool follows a stream's last launch in place of the earlier ones. That graph may then be
/// launched elsewhere, or dropped.
#[test]
fn a_write_waits_for_a_launch_that_another_graph_stood_for() {
    for is_dropped in [false, true] {
        let mut readers = Readers::new(2, 3);
        let gate = readers.streams[1].hold();
        readers.launch(0, 1);
        readers.launch(1, 1);
        readers.write(1);
        if is_dropped {
            readers.graphs.pop();
        } else {
            readers.launch(1, 2);
        }
        readers.write(0);
        readers.sim.run_unheld();
        gate.open();
        readers.sim.assert_clean();
    }
}

/// A block has room to note the uses of only a few streams.
#[test]
fn a_launch_waits_for_every_stream_that_has_written_a_part_of_its_input() {
    const WRITERS: usize = 20;
    for late in 1..=WRITERS {
        let mut readers = Readers::new(2, 1 + WRITERS);
        let gate = readers.streams[late].hold();
        for (index, stream) in readers.streams.iter().enumerate().skip(1) {
            let mut part = readers.input.slice_mut(index..index + 1).unwrap();
            stream.write(part.address_mut(stream).unwrap(), 1, 1);
        }
        for graph in 0..2 {
            let waits = calls_of(&readers.sim, "wait_event", || readers.launch(graph, 0));
            assert!(waits >= WRITERS as u64, "{waits}");
        }
        gate.open();
        readers.sim.assert_clean();
    }
}

/// Another thread may queue its work long after it has taken the address, so each later launch must follow
/// its stream. A later use of that stream by the launching thread does not end that.
#[test]
fn launches_go_on_following_a_stream_that_another_thread_has_used() {
    for has_other_thread in [false, true] {
        let mut readers = Readers::new(1, 2);
        let gate = readers.streams[1].hold();
        if has_other_thread {
            std::thread::scope(|scope| drop(scope.spawn(|| readers.write(1))));
        }
        readers.write(1);
        let waits = [(); 2].map(|()| calls_of(&readers.sim, "wait_event", || readers.launch(0, 0)));
        assert_eq!(waits, [1, has_other_thread.into()]);
        gate.open();
        readers.sim.assert_clean();
    }
}

#[test]
fn foreign_graphs_fill_their_capacity_and_give_it_back() {
    const GRAPHS: u32 = 200;
    let sim = Sim::new(GIB);
    let (pool, stream) = (Pool::builder(sim.clone()).graphs(GRAPHS).build().unwrap(), sim.stream());
    let buffer = pool.lane(&stream).unwrap().alloc_zeros::<u8>(256).unwrap();
    let capture = || {
        stream.begin_capture(CaptureMode::Global);
        let (address, graph) = (buffer.address(&stream), stream.end_capture().unwrap());
        address.map(|_| graph)
    };
    for _ in 0..2 {
        let graphs = Vec::from_iter((0..GRAPHS).map(|_| capture().unwrap()));
        assert_eq!(capture().err(), Some(Error::Capacity { setting: "graphs", capacity: GRAPHS }));
        drop(graphs);
        sim.synchronize();
        assert_eq!(pool.live_graphs(), Ok(0));
    }
}

#[test]
fn the_iterator_of_a_copy_may_use_the_pool() {
    // The blocks to copy are in reverse order, so they take more than one batch of copies.
    const COUNT: u32 = 600;
    let contents = without_deadlock(|| {
        let lane = Pool::host().budget(MIB).build().unwrap().host_lane().unwrap();
        let mut slab = Slab::<u32, _>::new(&lane, 2 * COUNT, 1).unwrap();
        slab.as_view_mut().upload(lane.stream(), &Vec::from_iter(0..2 * COUNT)).unwrap();
        let (_sources, mut own) = (slab.take_batch(COUNT), slab.take_batch(COUNT).unwrap());
        let rows = (0..COUNT as usize).rev();
        let from = rows.map(|row| slab.as_view().to_vec(lane.stream()).unwrap()[row]);
        slab.copy_blocks(lane.stream(), &mut own, &slab, from).unwrap();
        slab.as_view().to_vec(lane.stream()).unwrap()
    });
    assert_eq!(contents, Vec::from_iter((0..COUNT).chain((0..COUNT).rev())));
}

#[test]
fn the_sink_of_a_drain_may_drain_too() {
    let counts = without_deadlock(|| {
        let recorder = Arc::new(Recorder::new(8));
        let pool = Pool::host().budget(MIB).recorder(recorder.clone()).build().unwrap();
        drop(pool.host_lane().unwrap().alloc::<u8>(1));
        let mut inner = 0;
        let outer = recorder.drain(|_| recorder.drain_csv(Vec::new()).map(|rows| inner += rows));
        drop(pool.host_lane().unwrap().alloc::<u8>(1));
        (outer.unwrap(), inner, recorder.drain_csv(Vec::new()).unwrap())
    });
    assert_eq!(counts, (2, 0, 2));
}

#[test]
fn every_address_is_taken_back_when_the_table_of_blocks_is_full() {
    for blocks in [8, 100, 5000] {
        let pool = Pool::host().budget(64 * MIB).blocks(blocks).build().unwrap();
        let lane = pool.host_lane().unwrap();
        for _ in 0..2 {
            let give_up = |len| Some((lane.alloc::<u8>(len).ok()?.into_address(), len));
            let addresses = Vec::from_iter((1..=blocks as usize).map_while(give_up));
            assert!(addresses.len() >= blocks as usize / 4);
            for (address, len) in addresses {
                // SAFETY: any bytes are valid, and this thread gave the address up.
                let take_back = || unsafe { pool.from_address::<u8>(address) };
                assert_eq!(take_back().unwrap().len(), len);
                assert!(take_back().is_err());
            }
        }
    }
}

#[test]
fn threads_give_up_and_take_back_addresses_at_once() {
    let pool = Pool::host().budget(64 * MIB).build().unwrap();
    let churn = |len| {
        let lane = pool.host_lane().unwrap();
        for _ in 0..200 {
            for address in [(); 100].map(|()| lane.alloc::<u8>(len).unwrap().into_address()) {
                // SAFETY: any bytes are valid, and this thread gave the address up.
                assert_eq!(unsafe { pool.from_address::<u8>(address) }.unwrap().len(), len);
            }
        }
    };
    std::thread::scope(|scope| (1..=4).for_each(|len| drop(scope.spawn(move || churn(len)))));
}

#[test]
fn a_refusal_counts_what_a_dump_counts() {
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.clone()).budget(64 * MIB).build().unwrap();
    let mut lane = pool.lane(&sim.stream()).unwrap();
    lane.set_label(pool.label("cache").unwrap());
    let allocate = || {
        let (exportable, growable) =
            (lane.alloc_exportable::<u8>(1), lane.alloc_growable(1, 1 << 24));
        [lane.alloc(1000), exportable, growable.map(|it| it.into_buffer())].map(Result::unwrap)
    };
    let (_live, dropped) = (allocate(), allocate());
    std::thread::spawn(move || drop(dropped)).join().unwrap();
    let Err(Error::OutOfMemory(figures)) = lane.alloc::<u8>(63 << 20) else { panic!("it fits") };
    let live = pool.dump().unwrap().blocks.into_iter().filter(|it| it.state == BlockState::Live);
    let bytes = live.map(|block| block.bytes).sum();
    assert_eq!((&*figures.holder, figures.holder_bytes), ("cache", bytes));
}

/// The other threads merge the heap's records, and hand them from lane to lane, during each count.
#[test]
fn a_refusal_names_the_holder_while_lanes_open_and_close() {
    let pool = Pool::host().budget(4 * MIB).build().unwrap();
    let mut lane = pool.host_lane().unwrap();
    lane.set_label(pool.label("cache").unwrap());
    let _cache = lane.alloc::<u8>(1 << 20).unwrap();
    let churn = || {
        for _ in 0..200 {
            let lane = pool.host_lane().unwrap();
            drop([(); 300].map(|()| lane.alloc::<u8>(256).unwrap()));
        }
    };
    std::thread::scope(|scope| {
        let threads = [scope.spawn(churn), scope.spawn(churn)];
        while !threads.iter().all(|thread| thread.is_finished()) {
            let Err(Error::OutOfMemory(it)) = lane.alloc::<u8>(8 << 20) else { panic!("it fits") };
            assert_eq!((&*it.holder, it.holder_bytes), ("cache", MIB));
        }
    });
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod touched_pages {
    use super::*;

    /// The memory that the calling thread has touched for the first time, by its page faults.
    fn touched_bytes() -> u64 {
        // SAFETY: zeros are a valid `rusage`, and the call only writes it.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage
        };
        usage.ru_minflt as u64 * 4096
    }

    /// The mean of many pools that live at once, so that none has the memory of another.
    fn bytes_of_each<P>(build: impl Fn() -> P) -> u64 {
        let (_first, before) = (build(), touched_bytes());
        let pools = Vec::from_iter((0..16).map(|_| build()));
        (touched_bytes() - before) / pools.len() as u64
    }

    #[test]
    fn an_empty_pool_touches_little_memory() {
        let bytes = bytes_of_each(|| Pool::host().build().unwrap());
        assert!(bytes < 64 << 10, "{bytes}");
    }

    #[test]
    fn unused_lanes_and_graphs_touch_no_memory() {
        let sim = Sim::new(GIB);
        let stream = sim.stream();
        let builder = || Pool::builder(sim.clone()).lanes(1 << 12).graphs(1 << 14);
        // The system's allocator writes a header in front of each table, which costs a page.
        let bytes = bytes_of_each(|| builder().build().unwrap().lane(&stream).unwrap());
        assert!(bytes < 192 << 10, "{bytes}");
    }
}

/// These tests count instructions with the processor's trap flag, which raises a signal after each.
/// A step takes microseconds, so each test counts one short call.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod steps {
    use std::arch::asm;
    use std::cell::Cell;

    use super::*;

    thread_local! {
        static STEPS: Cell<u64> = const { Cell::new(0) };
    }

    extern "C" fn on_step(_: libc::c_int) {
        STEPS.set(STEPS.get() + 1);
    }

    fn steps_of(work: impl FnOnce()) -> u64 {
        STEPS.set(0);
        // SAFETY: the handler is in place before the flag is set. The assembly leaves the stack as it was.
        unsafe {
            libc::signal(libc::SIGTRAP, on_step as *const () as libc::sighandler_t);
            asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
            work();
            asm!("pushfq", "and qword ptr [rsp], -0x101", "popfq");
        }
        STEPS.get()
    }

    /// Compares the steps at two sizes, of which the second is 16 times the first.
    #[track_caller]
    fn assert_level(size: usize, steps_at: impl Fn(usize) -> u64) {
        let (few, many) = (steps_at(size), steps_at(16 * size));
        assert!(few > 0 && many < 2 * few, "{few} steps have become {many}");
    }

    #[test]
    fn taking_back_an_address_does_not_search_the_blocks() {
        assert_level(256, |count| {
            let (lane, buffers) = full_pool(count as u64);
            let pool = lane.pool();
            let addresses = Vec::from_iter(buffers.into_iter().map(Buffer::into_address));
            // SAFETY: any bytes are valid, and this thread gave the addresses up.
            let take_back = |address| unsafe { pool.from_address::<u8>(address) }.is_ok();
            let (last, stranger) = (addresses[count - 1], addresses[0] + 1);
            steps_of(|| assert!(take_back(last) && !take_back(stranger)))
        });
    }

    #[test]
    fn writing_an_input_again_does_not_visit_its_graphs() {
        assert_level(16, |count| {
            let mut readers = Readers::new(count, 2);
            (0..count).for_each(|graph| readers.launch(graph, 0));
            readers.write(0);
            // In between come a launch, and a write on another stream whose end the pool sees.
            readers.launch(0, 0);
            readers.input.fill(&readers.streams[1], 2).unwrap();
            readers.write(0);
            readers.launch(1, 0);
            let steps = steps_of(|| _ = readers.input.address_mut(&readers.streams[0]).unwrap());
            readers.sim.assert_clean();
            steps
        });
    }
}

#[cfg(target_os = "linux")]
mod stopped_thread {
    use std::os::unix::thread::JoinHandleExt;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::thread;

    use super::*;

    // SeqCst throughout: these flags guard no data.
    static IS_STOPPED: AtomicBool = AtomicBool::new(false);
    static IS_OVER: AtomicBool = AtomicBool::new(false);

    extern "C" fn stop(_: libc::c_int) {
        IS_STOPPED.store(true, SeqCst);
        while IS_STOPPED.load(SeqCst) {
            thread::yield_now();
        }
    }

    /// A thread that is refused again and again spends nearly all its steps on counting the buffers. A
    /// signal stops it at nine places, and the test counts those at which the pool's lock is free.
    #[test]
    fn a_refusal_looks_for_the_largest_holder_without_the_pools_lock() {
        let (lane, _buffers) = full_pool(1 << 15);
        let pool = lane.pool().clone();
        let refused = thread::spawn(move || {
            while !IS_OVER.load(SeqCst) {
                assert!(matches!(lane.alloc::<u8>(256), Err(Error::OutOfMemory(_))));
            }
        });
        let finds_lock_free = |_: &u32| {
            thread::sleep(Duration::from_millis(20));
            // SAFETY: the handler uses only atomics, and the thread has not been joined.
            unsafe {
                libc::signal(libc::SIGUSR1, stop as *const () as libc::sighandler_t);
                libc::pthread_kill(refused.as_pthread_t() as _, libc::SIGUSR1);
            }
            while !IS_STOPPED.load(SeqCst) {
                assert!(!refused.is_finished());
                thread::yield_now();
            }
            let (pool, (sender, receiver)) = (pool.clone(), mpsc::channel());
            thread::spawn(move || sender.send(pool.graph_group().is_ok()));
            let is_free = receiver.recv_timeout(Duration::from_secs(2)).is_ok();
            IS_STOPPED.store(false, SeqCst);
            is_free
        };
        let free_places = (0..9).filter(finds_lock_free).count();
        IS_OVER.store(true, SeqCst);
        refused.join().unwrap();
        assert!(free_places >= 5, "{free_places}");
    }
}
