//! The C functions on a real device.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use cupool::cudarc::driver::{CudaContext, CudaStream, result, sys};
use cupool_capi::ffi::*;
use cupool_testkit::capi::{CPool, MIB, OK, c};

const BYTES: usize = 2 * MIB;

/// A pool that `BYTES` fills, so that every allocation of that size reuses the last.
fn tight_pool(memory: u32) -> CPool {
    let config =
        Config { memory, initial_bytes: BYTES, flags: CUPOOL_CANNOT_GROW, ..Config::default() };
    CPool::new(&config).unwrap()
}

fn handle(stream: &CudaStream) -> usize {
    stream.cu_stream() as usize
}

fn two_streams() -> (Arc<CudaContext>, [Arc<CudaStream>; 2]) {
    let context = cupool::context(0).unwrap();
    let streams = [(); 2].map(|()| context.new_stream().unwrap());
    (context, streams)
}

/// Delays a stream's later work, so that a missing wait lets another stream overtake it.
fn delay(stream: &CudaStream) {
    unsafe extern "C" fn sleep(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(200));
    }
    // SAFETY: the stream is live, and the function calls no driver.
    unsafe {
        result::stream::launch_host_function(stream.cu_stream(), sleep, std::ptr::null_mut())
    }
    .unwrap();
}

fn fill(stream: &CudaStream, address: usize, value: u8) {
    // SAFETY: the tests pass blocks of `BYTES`.
    unsafe { result::memset_d8_async(address as u64, value, BYTES, stream.cu_stream()) }.unwrap();
}

fn assert_filled(stream: &CudaStream, address: usize, value: u8) {
    let mut bytes = vec![0_u8; BYTES];
    // SAFETY: as in `fill`, and the stream is synchronised before the vector is read.
    unsafe { result::memcpy_dtoh_async(&mut bytes, address as u64, stream.cu_stream()) }.unwrap();
    stream.synchronize().unwrap();
    assert!(bytes.iter().all(|&byte| byte == value), "found {}, not {value}", bytes[0]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_passes_between_streams_in_order() {
    let (_context, [a, b]) = two_streams();
    for memory in [CUPOOL_MEMORY_DEVICE, CUPOOL_MEMORY_DEVICE_PLAIN] {
        let pool = tight_pool(memory);
        // B's late write is to a recorded block the first time, and to its own the second.
        for owner in [&a, &b] {
            let block = pool.malloc(BYTES, handle(owner)).unwrap();
            assert_eq!(c!(cupool_record_stream(pool, block as _, b.cu_stream())), OK);
            delay(&b);
            fill(&b, block, 1);
            assert_eq!(pool.free(block), OK);

            let block = pool.malloc(BYTES, handle(&a)).unwrap();
            fill(&a, block, 2);
            b.synchronize().unwrap();
            assert_filled(&a, block, 2);
            assert_eq!(pool.free(block), OK);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_forgotten_stream_can_be_destroyed_with_work_queued() {
    let (context, [old, _]) = two_streams();
    let pool = tight_pool(CUPOOL_MEMORY_DEVICE);
    let block = pool.malloc(BYTES, handle(&old)).unwrap();
    delay(&old);
    fill(&old, block, 1);
    let finished = old.record_event(None).unwrap();
    assert_eq!(c!(cupool_forget_stream(pool, old.cu_stream())), OK);
    drop(old);
    assert_eq!(pool.free(block), OK);

    let new = context.new_stream().unwrap();
    let block = pool.malloc(BYTES, handle(&new)).unwrap();
    fill(&new, block, 2);
    finished.synchronize().unwrap();
    assert_filled(&new, block, 2);
    assert_eq!(c!(cupool_forget_stream(pool, new.cu_stream())), OK);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_threads_default_stream_is_its_own() {
    let context = cupool::context(0).unwrap();
    let (pool, stream) = (tight_pool(CUPOOL_MEMORY_DEVICE), context.per_thread_stream());
    let late_write = || {
        context.bind_to_thread().unwrap();
        let block = pool.malloc(BYTES, handle(&stream)).unwrap();
        delay(&stream);
        fill(&stream, block, 1);
        assert_eq!(pool.free(block), OK);
        stream.record_event(None).unwrap()
    };
    let finished = std::thread::scope(|scope| scope.spawn(late_write).join().unwrap());
    let block = pool.malloc(BYTES, handle(&stream)).unwrap();
    fill(&stream, block, 2);
    finished.synchronize().unwrap();
    assert_filled(&stream, block, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_managed_and_pinned_memory_reach_the_host_when_the_gpu_is_done() {
    let (_context, [a, _]) = two_streams();
    for memory in [CUPOOL_MEMORY_MANAGED, CUPOOL_MEMORY_PINNED] {
        let pool = tight_pool(memory);
        let block = pool.malloc(BYTES, handle(&a)).unwrap();
        delay(&a);
        fill(&a, block, 1);
        assert_eq!(pool.free(block), OK);

        let block = pool.malloc_wait(BYTES, handle(&a), 10_000).unwrap();
        // SAFETY: the host can reach the block, and no work uses it.
        unsafe { (block as *mut u8).write_bytes(2, BYTES) };
        assert_filled(&a, block, 2);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_group_of_graphs_keeps_one_block_of_scratch() {
    let (_context, [a, _]) = two_streams();
    let pool = CPool::new(&Config { budget_bytes: 4 * BYTES, ..Config::default() }).unwrap();
    let capture = |_| {
        a.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        for _ in 0..10 {
            let scratch = pool.malloc(BYTES, handle(&a)).unwrap();
            fill(&a, scratch, 1);
            assert_eq!(pool.free(scratch), OK);
        }
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        a.end_capture(flags).unwrap().unwrap()
    };
    let mut group = MaybeUninit::uninit();
    // SAFETY: the group is made before its use and released once. Its graphs run on one stream.
    let graphs: Vec<_> = unsafe {
        assert_eq!(cupool_group_create(pool.0, Some(&mut group)), OK);
        assert_eq!(cupool_group_begin(group.assume_init().as_ref(), a.cu_stream()), OK);
        let graphs = (0..8).map(capture).collect();
        assert_eq!(cupool_group_release(group.assume_init()), OK);
        graphs
    };

    let rest: Vec<usize> = (0..).map_while(|_| pool.malloc(BYTES, handle(&a)).ok()).collect();
    assert_eq!(rest.len(), 3);
    rest.iter().for_each(|&block| fill(&a, block, 2));
    graphs.iter().for_each(|graph| graph.launch().unwrap());
    rest.iter().for_each(|&block| assert_filled(&a, block, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_thread_with_no_context_is_left_with_none() {
    let whole_life = || {
        let pool = CPool::new(&Config::default()).unwrap();
        assert_eq!(pool.free(pool.malloc(BYTES, 0).unwrap()), OK);
        assert_eq!(result::ctx::get_current().unwrap(), None);
        drop(pool);
        assert_eq!(result::ctx::get_current().unwrap(), None);
    };
    std::thread::spawn(whole_life).join().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_small_fixed_pool_holds_what_was_asked() {
    for memory in [CUPOOL_MEMORY_DEVICE, CUPOOL_MEMORY_MANAGED, CUPOOL_MEMORY_PINNED] {
        for initial_bytes in [1, 1024, 3000, BYTES + 1] {
            let flags = CUPOOL_CANNOT_GROW;
            let pool = CPool::new(&Config { memory, initial_bytes, flags, ..Config::default() });
            let pool = pool.unwrap();
            pool.malloc(initial_bytes, 0).unwrap();
            assert_eq!(pool.malloc(1, 0), Err(Status::CupoolErrorOutOfMemory));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_stream_can_be_first_named_during_its_capture() {
    let (_context, [a, _]) = two_streams();
    let pool = CPool::new(&Config::default()).unwrap();
    a.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let block = pool.malloc(BYTES, handle(&a)).unwrap();
    fill(&a, block, 1);
    let graph = a.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
    graph.launch().unwrap();
    assert_filled(&a, block, 1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_streams_of_another_context_are_refused() {
    let pool = tight_pool(CUPOOL_MEMORY_DEVICE);
    let under_another_context = || {
        let other = CudaContext::new_non_primary(0, 0).unwrap();
        other.bind_to_thread().unwrap();
        assert_eq!(pool.malloc(BYTES, 0), Err(Status::CupoolErrorInvalidArgument));
        assert!(pool.last_error().contains("another context"));
        let created = other.new_stream().unwrap();
        assert_eq!(pool.malloc(BYTES, handle(&created)), Err(Status::CupoolErrorInvalidArgument));
    };
    std::thread::scope(|scope| scope.spawn(under_another_context).join().unwrap());
    pool.malloc(BYTES, 0).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_graph_works_after_a_sleep_that_keeps_or_discards() {
    let (_context, [a, b]) = two_streams();
    let (pool, pinned) =
        (CPool::new(&Config::default()).unwrap(), tight_pool(CUPOOL_MEMORY_PINNED));
    let keep = pinned.malloc(BYTES, 0).unwrap();
    let input = pool.malloc(BYTES, handle(&a)).unwrap();
    delay(&a);
    fill(&a, input, 7);
    assert_eq!(pool.sleep(keep, BYTES - 1), (Status::CupoolErrorInvalidArgument, BYTES));
    assert_eq!(pool.sleep(keep, BYTES), (OK, 0));
    assert_eq!(pool.malloc(1, handle(&a)), Err(Status::CupoolErrorAsleep));
    assert_eq!([None, Some(handle(&a))].map(|stream| pool.mem_info(stream)), [(0, 0); 2]);
    assert_eq!(c!(cupool_wake(pool)), OK);
    assert_filled(&b, input, 7);

    a.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let output = pool.malloc(BYTES, handle(&a)).unwrap();
    // SAFETY: both blocks are of `BYTES`.
    unsafe { result::memcpy_dtod_async(output as _, input as _, BYTES, a.cu_stream()) }.unwrap();
    let graph = a.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
    graph.launch().unwrap();
    assert_eq!((pool.sleep(0, 0), c!(cupool_wake(pool))), ((OK, 0), OK));
    [input, output].into_iter().for_each(|block| assert_filled(&b, block, 0));
    fill(&a, input, 9);
    graph.launch().unwrap();
    assert_filled(&a, output, 9);
}

fn child(parent: &CPool, config: &ChildConfig) -> CPool {
    let mut child = MaybeUninit::uninit();
    // SAFETY: the parent is live, the tests' `user` data outlives the child, and the call always writes the handle.
    unsafe {
        assert_eq!(cupool_create_child(parent.0, Some(&mut child), Some(config)), OK);
        CPool(child.assume_init())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_backup_keeps_one_changed_byte() {
    let (_context, [a, _b]) = two_streams();
    let pool = CPool::new(&Config::default()).unwrap();
    let block = pool.malloc(2 * BYTES, handle(&a)).unwrap();
    let (last, mut byte) = ((block + 2 * BYTES - 1) as u64, [0_u8]);
    fill(&a, block, 7);
    assert_eq!(c!(cupool_keep_backup(pool)), OK);
    for value in 1..4 {
        // SAFETY: the byte is in the block.
        unsafe { result::memset_d8_async(last, value, 1, a.cu_stream()) }.unwrap();
        assert_eq!(c!(cupool_sleep_to_backup(pool)), OK);
        assert_eq!(c!(cupool_drop_backup(pool)), Status::CupoolErrorAsleep);
        assert_eq!(c!(cupool_wake(pool)), OK);
        // SAFETY: as above, and `assert_filled` synchronises the stream.
        unsafe { result::memcpy_dtoh_async(&mut byte, last, a.cu_stream()) }.unwrap();
        assert_filled(&a, block, 7);
        assert_eq!(byte, [value]);
    }
    assert_eq!(c!(cupool_drop_backup(pool)), OK);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_switch_and_their_graphs_still_work() {
    // So much lies before a model's last block that its copy is still queued when a switch returns.
    const MODEL_BYTES: usize = 512 * MIB;
    let (_context, [a, _b]) = two_streams();
    let config = Config { budget_bytes: MODEL_BYTES + 64 * MIB, ..Config::default() };
    for are_siblings in [false, true] {
        let parent = CPool::new(&config).unwrap();
        let mut models = [10, 20].map(|value| {
            let pool = match are_siblings {
                true => child(&parent, &ChildConfig::default()),
                false => CPool::new(&config).unwrap(),
            };
            let [_, input, output] =
                [MODEL_BYTES, BYTES, BYTES].map(|bytes| pool.malloc(bytes, handle(&a)).unwrap());
            fill(&a, input, value);
            a.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
            // SAFETY: both blocks are of `BYTES`.
            unsafe { result::memcpy_dtod_async(output as _, input as _, BYTES, a.cu_stream()) }
                .unwrap();
            let graph = a.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap();
            assert_eq!(c!(cupool_sleep_to_backup(pool)), OK);
            (graph, pool, [input, output], value)
        });
        for turn in 0..8 {
            let [(_, from, ..), (graph, to, blocks, value)] = &mut models;
            if turn < 4 {
                assert_eq!(c!(cupool_switch(from, to.handle(), 0)), OK);
            } else {
                assert_eq!(c!(cupool_begin_switch(from, to.handle(), 0)), OK);
                for block in *blocks {
                    assert_eq!(c!(cupool_wait_for_contents(to, block as _, a.cu_stream())), OK);
                }
            }
            graph.launch().unwrap();
            assert_filled(&a, blocks[1], *value);
            assert_eq!(from.malloc(1, handle(&a)), Err(Status::CupoolErrorAsleep));
            *value += 1;
            fill(&a, blocks[0], *value);
            models.reverse();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_no_late_copy_lands_on_new_memory() {
    let (_context, [a, _b]) = two_streams();
    let config = Config { budget_bytes: 512 * MIB + BYTES, ..Config::default() };
    let pool = CPool::new(&config).unwrap();
    let [_, old] = [512 * MIB, BYTES].map(|bytes| pool.malloc(bytes, handle(&a)).unwrap());
    fill(&a, old, 1);
    assert_eq!([c!(cupool_sleep_to_backup(pool)), pool.free(old)], [OK; 2]);
    assert_eq!(c!(cupool_begin_wake(pool)), OK);
    let new = pool.malloc(BYTES, handle(&a)).unwrap();
    fill(&a, new, 2);
    assert_eq!(c!(cupool_wake(pool)), OK);
    assert_filled(&a, new, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_family_sleeps_and_wakes() {
    let (_context, [a, _b]) = two_streams();
    let parent = CPool::new(&Config::default()).unwrap();
    let child = child(&parent, &ChildConfig::default());
    let blocks = [&parent, &child].map(|pool| pool.malloc(BYTES, handle(&a)).unwrap());
    blocks.into_iter().for_each(|block| fill(&a, block, 7));
    for (flags, value) in [(0, 7), (CUPOOL_DISCARD, 0)] {
        assert_eq!(c!(cupool_sleep_family(parent, flags)), OK);
        assert!(blocks.into_iter().all(|block| page_properties(block).is_none()));
        assert_eq!(c!(cupool_wake_family(parent)), OK);
        blocks.into_iter().for_each(|block| assert_filled(&a, block, value));
    }
}

/// Asks the driver about the page at an address, or returns `None` if it has none there.
fn page_properties(address: usize) -> Option<sys::CUmemAllocationProp> {
    let (mut page, mut properties) = (0, MaybeUninit::zeroed());
    // SAFETY: the calls write only the locals, and the reference to the page is given up again.
    unsafe {
        sys::cuMemRetainAllocationHandle(&mut page, address as _).result().ok()?;
        sys::cuMemGetAllocationPropertiesFromHandle(properties.as_mut_ptr(), page)
            .result()
            .unwrap();
        sys::cuMemRelease(page).result().unwrap();
        Some(properties.assume_init())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pages_are_shareable_on_request_and_stay_so_after_a_sleep() {
    let (_context, _streams) = two_streams();
    let as_file = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    let is_shareable = |block| page_properties(block).map(|it| it.requestedHandleTypes == as_file);
    for flags in [0, CUPOOL_SHAREABLE, CUPOOL_SHAREABLE | CUPOOL_CANNOT_GROW] {
        let pool = CPool::new(&Config { flags, initial_bytes: 1000, ..Config::default() }).unwrap();
        let block = pool.malloc(1000, 0).unwrap();
        assert_eq!(is_shareable(block), Some(flags != 0));
        assert_eq!((pool.sleep(0, 0), is_shareable(block)), ((OK, 0), None));
        assert_eq!((c!(cupool_wake(pool)), is_shareable(block)), (OK, Some(flags != 0)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_that_a_recall_frees_passes_to_a_sibling_in_order() {
    unsafe extern "C" fn evict(user: *mut c_void, child: *mut PoolHandle, _: usize) -> c_int {
        // SAFETY: `user` is the test's `cached`, and the handle is live during the call.
        unsafe {
            let block = (*user.cast::<Cell<usize>>()).take();
            (block != 0 && cupool_free(child.as_ref(), block as _) == OK).into()
        }
    }
    let (_context, [a, b]) = two_streams();
    for flags in [0, CUPOOL_CANNOT_GROW] {
        let parent =
            CPool::new(&Config { budget_bytes: BYTES, flags, ..Config::default() }).unwrap();
        let cached = Cell::new(0_usize);
        let [cache, model] = [Some(evict as _), None].map(|on_recall| {
            let config =
                ChildConfig { on_recall, user: cached.as_ptr().cast(), ..ChildConfig::default() };
            child(&parent, &config)
        });
        cached.set(cache.malloc(BYTES, handle(&a)).unwrap());
        delay(&a);
        fill(&a, cached.get(), 1);

        let block = model.malloc_wait(BYTES, handle(&b), 10_000).unwrap();
        assert_eq!(cached.get(), 0, "the callback has freed it");
        fill(&b, block, 2);
        a.synchronize().unwrap();
        assert_filled(&b, block, 2);
    }
}
