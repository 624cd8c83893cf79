//! What an engine is told of the card's memory, and what it can then have.

use cudarc::driver::result;

use crate::*;

/// What rounding to pages, and the driver's own tables, may take of a card.
const SLACK: u64 = 256 * MIB;

fn drivers_pool(context: &CudaContext) -> sys::CUmemoryPool {
    let mut pool = null_mut();
    // SAFETY: it writes only the local.
    unsafe { sys::cuDeviceGetMemPool(&mut pool, context.cu_device()) }.result().unwrap();
    pool
}

fn trim(context: &CudaContext, kept_bytes: u64) {
    // SAFETY: the pool is the device's own.
    unsafe { sys::cuMemPoolTrimTo(drivers_pool(context), kept_bytes as _) }.result().unwrap();
}

/// Loads a model that is quantised to a quarter of its size, `bytes`, and drops the originals.
fn load(stream: &Stream, bytes: u64) -> [CudaSlice<u8>; 8] {
    let originals = [(); 8].map(|()| uninitialised(stream, bytes / 2).unwrap());
    let weights = [(); 8].map(|()| uninitialised(stream, bytes / 8).unwrap());
    drop(originals);
    stream.synchronize().map(|()| weights).unwrap()
}

/// Leaves the pool with three quarters of the card idle, and returns the size of half of the card.
fn peak(stream: &Stream) -> u64 {
    let free = reported(stream.context()).0;
    uninitialised(stream, free / 4 * 3).unwrap();
    (free / 2).next_multiple_of(2 * MIB)
}

against_the_driver! { write,
    fn a_cache_can_have_all_that_loading_has_freed(context, install) {
        install(Pool::device(context));
        let (stream, (before, total)) = (context.new_stream().unwrap(), reported(context));
        let _weights = load(&stream, total / 8);
        // mistral.rs trims before it asks, and candle-vllm does not.
        for trims in [false, true] {
            trims.then(|| trim(context, 0));
            let (free, total_now) = reported(context);
            println!("{} MiB are free, of {} before loading {}", free / MIB, before / MIB, total / 8 / MIB);
            assert!(total_now == total && free.abs_diff(before - total / 8) < SLACK);
            drop([(); 8].map(|()| uninitialised(&stream, (free - SLACK) / 8).unwrap()));
            stream.synchronize().unwrap();
        }
    }

    fn a_trim_gives_memory_to_other_libraries(context, install) {
        let pool = install(Pool::device(context));
        let (stream, before) = (context.new_stream().unwrap(), free_on_the_card());
        let half = peak(&stream);
        stream.synchronize().unwrap();
        trim(context, half);
        assert!(free_on_the_card() + half + SLACK > before);
        assert!(pool.is_none_or(|pool| pool.stats().reserved_bytes + SLACK > half));
        trim(context, 0);
        assert!(free_on_the_card() + SLACK > before);
    }

    fn plain_allocations_get_the_pools_idle_memory(context, install) {
        install(Pool::device(context));
        let stream = context.new_stream().unwrap();
        let half = peak(&stream);
        stream.synchronize().unwrap();
        // SAFETY: the memory is never used.
        unsafe { result::free_sync(result::malloc_sync(half as _).unwrap()) }.unwrap();
    }

    fn graphs_get_the_pools_idle_memory(context, install) {
        install(Pool::device(context));
        let stream = context.new_stream().unwrap();
        for uploads in [false, true] {
            let (mut seen, half) = (filled(&stream, 1, 0), peak(&stream));
            stream.synchronize().unwrap();
            let (graph, ()) = capture(&stream, || {
                stream.memcpy_dtod(&filled(&stream, half, 1).slice(..1), &mut seen).unwrap();
            });
            uploads.then(|| graph.upload().unwrap());
            graph.launch().unwrap();
            assert_eq!(last_byte(&stream, &seen), 1);
            stream.synchronize().unwrap();
            drop(graph);
            // SAFETY: the device is the context's.
            unsafe { sys::cuDeviceGraphMemTrim(context.cu_device()) }.result().unwrap();
        }
    }
}

on_the_whole_card! {
    fn every_other_allocator_in_the_binary_gets_the_pools_idle_memory(context) {
        install(Pool::device(context)).unwrap();
        let (stream, mut address) = (context.new_stream().unwrap(), 0);
        let create: unsafe extern "C" fn(*mut sys::CUstream, u32) -> u32 = from_the_process(c"cuStreamCreate");
        // SAFETY: the pointers are to locals, zeros are valid properties, and the memory is never used.
        unsafe {
            let rows = peak(&stream) / MIB;
            sys::cuMemAllocPitch_v2(&mut address, &mut 0, MIB as _, rows as _, 4).result().unwrap();
            result::free_sync(address).unwrap();

            let mut properties = std::mem::MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
            (*properties.as_mut_ptr()).type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            (*properties.as_mut_ptr()).location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            sys::cuMemCreate(&mut address, peak(&stream) as _, properties.as_ptr(), 0).result().unwrap();
            sys::cuMemRelease(address).result().unwrap();

            let (bytes, pool) = (peak(&stream) as _, drivers_pool(context));
            sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, stream.cu_stream()).result().unwrap();
            result::free_async(address, stream.cu_stream()).unwrap();
            stream.synchronize().unwrap();

            let mut foreign = null_mut();
            assert_eq!(create(&mut foreign, 1), 0);
            uninitialised(&context.wrap_borrowed_stream(foreign), peak(&stream)).unwrap();
        }
    }

    fn a_plain_allocation_gets_memory_whose_work_is_still_running(context) {
        let pool = install(Pool::device(context)).unwrap();
        let (stream, free) = (context.new_stream().unwrap(), reported(context).0);
        let scope = Scope::pool(&pool.child("child", free / 8 * 7).build().unwrap()).unwrap();
        let (block, mut seen) = (scope.run(|| filled(&stream, free / 4 * 3, 1)), filled(&stream, 1, 0));
        (0..4).for_each(|_| fill(&stream, address(&block), free / 4 * 3, 1));
        stream.memcpy_dtod(&block.slice(..1), &mut seen).unwrap();
        drop(block);
        // SAFETY: the memory is never used.
        unsafe { result::free_sync(result::malloc_sync(free as usize / 2).unwrap()) }.unwrap();
        assert_eq!(last_byte(&stream, &seen), 1);
    }

    fn a_plain_allocation_takes_only_what_it_lacks(context) {
        let (pool, stream) = (install(Pool::device(context)).unwrap(), context.new_stream().unwrap());
        let half = peak(&stream);
        stream.synchronize().unwrap();
        let reserved = pool.stats().reserved_bytes;
        // SAFETY: the memory is never used.
        unsafe {
            assert_eq!(result::malloc_sync(3 * half as usize).unwrap_err().0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            assert_eq!(pool.stats().reserved_bytes, reserved);
            result::malloc_sync(half as _).unwrap();
        }
        assert!(pool.stats().reserved_bytes + SLACK > half);
    }

    fn tensors_get_the_idle_memory_of_graphs(context) {
        install(Pool::device(context)).unwrap();
        let (stream, free) = (context.new_stream().unwrap(), reported(context).0);
        let (graph, ()) = capture(&stream, || drop(filled(&stream, free / 2, 1)));
        graph.launch().unwrap();
        stream.synchronize().unwrap();
        uninitialised(&stream, free / 4 * 3).unwrap();
        graph.launch().unwrap();
    }

    fn a_budget_is_the_card_for_an_engine(context) {
        let (pool, stream) = (install(Pool::device(context).budget(1024 * MIB)).unwrap(), context.new_stream().unwrap());
        let _weights = load(&stream, 128 * MIB);
        trim(context, 0);
        assert_eq!(reported(context), (896 * MIB, 1024 * MIB));
        uninitialised(&stream, 896 * MIB).unwrap();

        let child = Scope::pool(&pool.child("child", 256 * MIB).build().unwrap()).unwrap();
        let _held = child.run(|| filled(&stream, 64 * MIB, 1));
        assert_eq!(child.run(|| reported(context)), (192 * MIB, 256 * MIB));
        assert_eq!(reported(context), (640 * MIB, 1024 * MIB));
        uninitialised(&stream, 640 * MIB).unwrap();

        // Another library leaves less on the card than the budget has.
        stream.synchronize().map(|()| trim(context, 0)).unwrap();
        // SAFETY: the memory is never used.
        unsafe { result::malloc_sync((free_on_the_card() - 400 * MIB) as _) }.unwrap();
        assert!(reported(context).0 <= 400 * MIB);
    }

    fn a_fixed_pool_is_the_card_for_an_engine(context) {
        let pool = install(Pool::device(context).budget_fraction(0.9).fixed()).unwrap();
        let (stream, budget) = (context.new_stream().unwrap(), pool.stats().budget_bytes);
        let (_weights, _child) = (load(&stream, 512 * MIB), pool.child("child", BUDGET).build().unwrap());
        trim(context, 0);
        assert_eq!(reported(context), (budget - 512 * MIB - BUDGET, budget));
        drop([(); 16].map(|()| uninitialised(&stream, budget / 10 * 7 / 16).unwrap()));
    }
}

alone! {
    fn holes_that_no_cache_could_use_are_not_free(context) {
        install(Pool::device(context).budget(512 * MIB)).unwrap();
        let stream = context.new_stream().unwrap();
        let mut slices: Vec<_> = (0..320).map(|_| Some(filled(&stream, MIB, 1))).collect();
        slices.iter_mut().step_by(2).for_each(|slice| *slice = None);
        for kept in [320, 160, 0] {
            slices.truncate(kept);
            // The second answer comes from the first one's count.
            let [free, again] = [(); 2].map(|()| reported(context).0);
            assert!(free == again && free.abs_diff((512 - kept as u64) * MIB) <= 32 * MIB, "{free}");
            stream.synchronize().unwrap();
            uninitialised(&stream, free).unwrap();
        }
    }

    fn each_of_two_devices_reports_and_trims_its_own_pool(context) {
        let other = untracked(1);
        let (pool, drivers) = (install(tight(context)).unwrap(), reported(&other));
        filled(&context.per_thread_stream(), LARGE, 1);
        context.synchronize().unwrap();
        trim(&other, 0);
        assert!(pool.stats().reserved_bytes >= LARGE && drivers.1 > BUDGET);
        assert_eq!([reported(context), reported(&other)], [(BUDGET, BUDGET), drivers]);
        trim(context, 0);
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
}
