//! What the models share. Run them with `cargo test` in this directory.

#[cfg(not(loom))]
compile_error!("run cargo in loom-tests/ with RUSTFLAGS unset, so that it passes --cfg loom");

mod calls;
mod device;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cupool::{Buffer, Builder, Lane, Pool};
use loom::thread::JoinHandle;

pub use device::{Device, PAGE, Stream};

pub type Bytes = Buffer<u8, Device>;

/// Runs each case of `model` under every schedule with up to `preemptions`, or with up to
/// `LOOM_MAX_PREEMPTIONS` if that is set.
pub fn explore<Case: Copy + Send + Sync + 'static>(
    preemptions: usize,
    cases: impl IntoIterator<Item = Case>,
    model: impl Fn(Case) + Copy + Send + Sync + 'static,
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    let schedules = Arc::new(AtomicU64::new(0));
    let mut case_count = 0;
    for case in cases {
        case_count += 1;
        let counter = Arc::clone(&schedules);
        builder.check(move || {
            counter.fetch_add(1, Ordering::Relaxed);
            model(case);
        });
    }
    let schedules = schedules.load(Ordering::Relaxed);
    println!("{schedules} schedules");
    assert!(schedules > case_count.max(3), "the model has no race to explore");
}

fn spawn_roomy<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

thread_local! {
    static NEW_THREAD_LEADS: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread with room on its stack for a lane's heaps.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    if !NEW_THREAD_LEADS.get() {
        return spawn_roomy(work);
    }
    let (started, has_started) = loom::sync::mpsc::channel();
    let thread = spawn_roomy(move || {
        started.send(()).unwrap();
        work()
    });
    has_started.recv().unwrap();
    thread
}

/// Explores a model with two preemptions, on a new device that it must leave with nothing.
///
/// Loom remembers only a word's last access, and so can miss a race with the first thread's loads.
/// Each model therefore runs with either thread in the lead.
pub fn explore_device(model: fn(&Device)) {
    explore_device_within(2, model);
}

/// As [`explore_device`], with another number of preemptions.
pub fn explore_device_within(preemptions: usize, model: fn(&Device)) {
    let run = move || {
        let device = Device::new();
        model(&device);
        device.assert_empty();
    };
    explore(preemptions, [false, true], move |new_thread_leads| {
        NEW_THREAD_LEADS.set(new_thread_leads);
        spawn_roomy(run).join().unwrap();
    });
}

/// A pool of this many pages, with small capacities.
pub fn builder(device: &Device, pages: usize) -> Builder<Device> {
    let builder = Pool::builder(device.clone()).budget((pages * PAGE) as u64);
    builder.page_size(PAGE as u64).blocks(32).lanes(3).graphs(1).pages(16)
}

/// A lane on a new object for the stream with this number.
pub fn lane_on(pool: &Pool<Device>, number: usize) -> Lane<Device> {
    pool.lane(&pool.driver().stream(number)).unwrap()
}

/// Queues a kernel that writes the whole buffer.
pub fn write(buffer: &mut Bytes, stream: &Stream) {
    stream.kernel(buffer.address_mut(stream).unwrap(), buffer.bytes(), true);
}

/// Queues a kernel that reads the whole buffer.
pub fn read(buffer: &Bytes, stream: &Stream) {
    stream.kernel(buffer.address(stream).unwrap(), buffer.bytes(), false);
}

/// Allocates a buffer, and writes it on the lane's stream.
#[track_caller]
pub fn written(lane: &Lane<Device>, bytes: usize) -> Bytes {
    let mut buffer = lane.alloc(bytes).unwrap();
    write(&mut buffer, lane.stream());
    buffer
}

/// Lets all work finish, and shows that a lane can have the whole budget in one piece.
#[track_caller]
pub fn assert_whole(lane: &Lane<Device>) {
    let pool = lane.pool();
    pool.driver().release();
    assert_eq!(pool.stats().live_buffers(), 0);
    written(lane, pool.stats().budget_bytes as usize);
}
