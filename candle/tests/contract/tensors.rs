//! Allocating and freeing, on any stream and thread.

use std::sync::{Barrier, Mutex};

use cupool::Recorder;
use cupool_candle::{Error, last_error};

use crate::*;

alone! {
    fn slices_come_from_the_pool_and_earlier_ones_go_back_to_the_driver(context) {
        let stream = context.new_stream().unwrap();
        let earlier = filled(&stream, MIB, 1);
        let pool = install(tight(context)).unwrap();
        for stream in [&stream, &context.default_stream(), &context.per_thread_stream()] {
            let later = filled(stream, 1000, 2);
            assert_eq!((pool.stats().requested_bytes, last_byte(stream, &later)), (1000, 2));
        }
        assert_eq!(last_byte(&stream, &earlier), 1);
        drop((earlier, stream.null::<u8>().unwrap()));
        assert_eq!((pool.stats().allocations, pool.stats().frees), (3, 3));
        assert_eq!(install(tight(context)).unwrap_err(), Error::AlreadyInstalled);
    }

    fn cudarcs_own_event_tracking_works(context) {
        install(tight(context)).unwrap();
        let tracked = cupool::context(0).unwrap();
        let (main, side) = (tracked.new_stream().unwrap(), tracked.new_stream().unwrap());
        let (block, mut seen) = (main.alloc_zeros::<u8>(LARGE as _).unwrap(), filled(&side, 1, 9));
        side.memcpy_dtod(&block.slice(block.len() - 1..), &mut seen).unwrap();
        drop(block);
        filled(&main, LARGE, 2);
        assert_eq!(last_byte(&side, &seen), 0);
    }

    fn a_free_on_another_stream_waits_for_that_stream(context) {
        install(tight(context)).unwrap();
        let (main, side) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let (block, mut seen) = (filled(&main, LARGE, 1), filled(&side, 1, 0));
        side.join(&main).unwrap();
        read_late(&side, &block, &mut seen);
        free_on(side.cu_stream(), block).result().unwrap();
        filled(&main, LARGE, 2);
        assert_eq!(last_byte(&side, &seen), 1);
    }

    fn a_free_on_another_thread_waits_for_its_default_stream(context) {
        install(tight(context)).unwrap();
        let stream = context.per_thread_stream();
        let (block, mut seen) = (filled(&stream, LARGE, 1), filled(&stream, 1, 0));
        stream.synchronize().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                context.bind_to_thread().unwrap();
                read_late(&stream, &block, &mut seen);
                drop(block);
            });
        });
        filled(&stream, LARGE, 2);
        context.synchronize().unwrap();
        assert_eq!(last_byte(&stream, &seen), 1);
    }

    fn a_thread_with_no_context_and_the_synchronous_call_can_free(context) {
        let pool = install(tight(context)).unwrap();
        for stream in [context.per_thread_stream(), context.new_stream().unwrap()] {
            let (first, second) = (filled(&stream, MIB, 1), filled(&stream, MIB, 2));
            stream.synchronize().unwrap();
            std::thread::spawn(move || drop(first)).join().unwrap();
            // SAFETY: the address has been given up, and its work has finished.
            unsafe { sys::cuMemFree_v2(second.leak()) }.result().unwrap();
        }
        assert_eq!(pool.stats().live_buffers(), 0);
    }

    fn results_outlive_more_threads_than_a_pool_has_lanes_by_default(context) {
        let pool = install(tight(context)).unwrap();
        let stream = context.per_thread_stream();
        let work = |value: usize| {
            let scratch = filled(&stream, 3 * MIB, value as u8);
            let mut result = filled(&stream, 1, 0);
            stream.memcpy_dtod(&scratch.slice(..1), &mut result).map(|()| result).unwrap()
        };
        let mut results = Vec::new();
        for round in 0..50 {
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..6).map(|it| scope.spawn(move || work(6 * round + it))).collect();
                results.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
            });
        }
        context.synchronize().unwrap();
        assert!(results.iter().enumerate().all(|(value, it)| last_byte(&stream, it) == value as u8));
        drop(results);
        assert!(pool.stats().live_buffers() == 0 && !is_full(&stream));
    }

    fn threads_share_a_created_stream(context) {
        install(tight(context)).unwrap();
        let (stream, start) = (&context.new_stream().unwrap(), &Barrier::new(4));
        std::thread::scope(|scope| {
            for value in 0..4 {
                scope.spawn(move || {
                    start.wait();
                    assert!((1..100).all(|it| last_byte(stream, &filled(stream, 9999 * it, value)) == value));
                });
            }
        });
    }

    fn streams_are_destroyed_under_their_work(context) {
        install(tight(context)).unwrap();
        let (main, mut handles) = (context.new_stream().unwrap(), std::collections::HashSet::new());
        for value in 1..=60 {
            let stream = context.new_stream().unwrap();
            handles.insert(stream.cu_stream());
            let (block, mut seen) = (filled(&stream, LARGE, value), filled(&stream, 1, 0));
            read_late(&stream, &block, &mut seen);
            main.join(&stream).unwrap();
            let seen = seen.leak();
            drop((block, stream));
            filled(&context.new_stream().unwrap(), LARGE, 0);
            // SAFETY: the address was given up, and this stream is behind its last use.
            assert_eq!(last_byte(&main, &unsafe { main.upgrade_device_ptr(seen, 1) }), value);
        }
        // The driver gives a handle again once it has had it back.
        assert!(handles.len() < 30, "{} streams were kept", handles.len());
    }

    fn a_pool_drops_streams_that_it_was_given_directly(context) {
        let pool = install(tight(context)).unwrap();
        let streams = [(); 200].map(|()| {
            let stream = context.new_stream().unwrap();
            let _lane = pool.lane(&stream).unwrap();
            filled(&stream, MIB, 1);
            Arc::downgrade(&stream)
        });
        context.synchronize().unwrap();
        pool.trim().unwrap();
        assert_eq!(pool.stats().reserved_bytes, 0);
        assert!(streams.iter().filter(|it| it.strong_count() > 0).count() <= 64);
    }

    fn two_pools_let_go_of_a_destroyed_stream(context) {
        let pool = install(tight(context)).unwrap();
        let scope = Scope::pool(&pool.child("child", LARGE).build().unwrap()).unwrap();
        let (main, mut handles) = (context.new_stream().unwrap(), std::collections::HashSet::new());
        for _ in 0..60 {
            let stream = context.new_stream().unwrap();
            handles.insert(stream.cu_stream());
            let slices = [filled(&main, 100, 1), scope.run(|| filled(&main, 100, 1))];
            stream.join(&main).unwrap();
            slices.into_iter().for_each(|it| free_on(stream.cu_stream(), it).result().unwrap());
            context.synchronize().unwrap();
        }
        assert!(handles.len() < 30, "{} streams were kept", handles.len());
    }

    fn another_librarys_calls_and_streams_stay_with_the_driver(context) {
        let pool = install(tight(context)).unwrap();
        let create: unsafe extern "C" fn(*mut sys::CUstream, u32) -> u32 = from_the_process(c"cuStreamCreate");
        let destroy: unsafe extern "C" fn(sys::CUstream) -> u32 = from_the_process(c"cuStreamDestroy_v2");
        let allocate: unsafe extern "C" fn(*mut u64, usize, usize) -> u32 = from_the_process(c"cuMemAllocAsync");
        let (main, mut handle, mut theirs) = (context.new_stream().unwrap(), null_mut(), 0);
        // SAFETY: the pointers are to locals, and the stream is destroyed after its last use.
        unsafe {
            assert_eq!((create(&mut handle, 1), allocate(&mut theirs, 1000, 0)), (0, 0));
            let foreign = context.wrap_borrowed_stream(handle);
            let mut seen = filled(&foreign, 1, 0);
            assert_eq!(pool.stats().allocations, 0);

            let block = filled(&main, LARGE, 1);
            foreign.join(&main).unwrap();
            read_late(&foreign, &block, &mut seen);
            free_on(handle, block).result().unwrap();
            let seen = main.upgrade_device_ptr(seen.leak(), 1);
            assert_eq!(destroy(handle), 0);
            filled(&main, LARGE, 2);
            assert_eq!(last_byte(&main, &seen), 1);
        }
    }

    fn a_search_for_any_other_symbol_is_left_alone(context) {
        install(tight(context)).unwrap();
        // SAFETY: the names are strings, and nothing that is found is called.
        unsafe {
            let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
            let is_the_drivers = |name: &std::ffi::CStr| libc::dlsym(driver, name.as_ptr()) == from_the_process(name);
            assert!(is_the_drivers(c"cuInit") && !is_the_drivers(c"cuMemAllocAsync"));
            let other = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
            assert!(libc::dlsym(other, c"cuMemAllocAsync".as_ptr()).is_null() && !libc::dlerror().is_null());
            assert_eq!(libc::dlsym(libc::RTLD_NEXT, c"getpid".as_ptr()), libc::dlsym(other, c"getpid".as_ptr()));
        }
    }

    fn each_of_two_devices_has_its_own_pool_or_none(context) {
        let (first, other) = (install(tight(context)).unwrap(), untracked(1));
        let [near, far] = [context, &other].map(|it| it.per_thread_stream());
        let drivers = filled(&far, MIB, 1);
        let second = install(tight(&other)).unwrap();
        let (ours, theirs) = (filled(&near, 1000, 2), filled(&far, 2000, 3));
        assert_eq!([&first, &second].map(|it| it.stats().requested_bytes), [1000, 2000]);
        // cudarc frees in whichever context is current, which is the other device's.
        drop((ours, theirs, drivers));
        assert_eq!([&first, &second].map(|it| it.stats().live_buffers()), [0, 0]);
        other.synchronize().unwrap();
        assert!(!is_full(&near) && !is_full(&far));
    }

    fn running_out_is_cudarcs_error_and_can_be_explained(context) {
        let (_pool, stream) = (install(tight(context)).unwrap(), context.per_thread_stream());
        let held = filled(&stream, LARGE, 1);
        assert_eq!(last_error(), None);
        for bytes in [LARGE as usize, usize::MAX / 2] {
            assert_eq!(stream.alloc_zeros::<u8>(bytes).unwrap_err().0, CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            assert!(bytes > LARGE as usize || last_error().unwrap().to_string().contains("\"tight\""));
        }
        assert_eq!(last_byte(&stream, &held), 1);
        drop(held);
        assert!(!is_full(&stream));
    }

    fn a_handler_may_drop_slices_of_any_stream(context) {
        let cache = Arc::new(Mutex::new(Vec::new()));
        let evicting = cache.clone();
        install(tight(context).on_out_of_memory(move |_| evicting.lock().unwrap().pop().is_some())).unwrap();
        let (main, side) = (context.new_stream().unwrap(), context.new_stream().unwrap());
        let slices = [&main, &side, &main].map(|stream| filled(stream, 20 * MIB, 1));
        cache.lock().unwrap().extend(slices);
        assert!(!is_full(&main));
        assert_eq!(cache.lock().unwrap().len(), 1);
    }

    fn scopes_give_budgets_and_labels_on_their_own_thread(context) {
        let unrelated = tight(context).build().unwrap();
        assert_eq!(Scope::pool(&unrelated).unwrap_err(), Error::NotInstalled);
        let (pool, stream) = (install(tight(context)).unwrap(), context.per_thread_stream());
        let child = pool.child("weights", LARGE).build().unwrap();
        let (weights, cache) = (Scope::pool(&child).unwrap(), Scope::label(&pool, "cache").unwrap());
        let inside = weights.run(|| {
            let elsewhere = || filled(&stream, 10, 1);
            let elsewhere = std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
            let (plain, labelled) = (filled(&stream, 100, 2), cache.run(|| filled(&stream, 1000, 3)));
            assert!(is_full(&stream) && last_error().unwrap().to_string().contains("\"weights\""));
            (elsewhere, plain, labelled)
        });
        let outside = filled(&stream, 10_000, 4);
        let holders = |pool: &Pool| {
            let holders = pool.dump().unwrap().live_by_label().into_iter();
            holders.map(|it| (it.label, it.bytes)).collect::<Vec<_>>()
        };
        assert_eq!(holders(&child), [(Some("cache".into()), 1000), (None, 100)]);
        assert_eq!(holders(&pool), [(None, 10_010)]);

        drop((weights, child));
        assert!(last_byte(&stream, &inside.2) == 3 && is_full(&stream));
        context.synchronize().unwrap();
        drop((inside, outside));
        assert!(!is_full(&stream));
    }

    fn the_recorder_sees_slices(context) {
        let (recorder, mut log) = (Arc::new(Recorder::new(16)), Vec::new());
        install(tight(context).recorder(recorder.clone())).unwrap();
        filled(&context.per_thread_stream(), 12_345, 1);
        assert_eq!(recorder.drain_csv(&mut log).unwrap(), 2);
        assert_eq!(String::from_utf8(log).unwrap().matches(",12345,").count(), 2);
    }

    fn slices_may_be_dropped_as_a_thread_or_the_process_ends(context) {
        static LAST: Mutex<Option<CudaSlice<u8>>> = Mutex::new(None);
        thread_local!(static KEPT: Mutex<Option<CudaSlice<u8>>> = const { Mutex::new(None) });
        extern "C" fn at_exit() {
            LAST.lock().unwrap().take();
        }
        let (pool, stream) = (install(tight(context)).unwrap(), context.per_thread_stream());
        let on_thread = stream.clone();
        // This variable is used first, and so is destroyed after the crate's own.
        let keep = move || KEPT.with(|kept| *kept.lock().unwrap() = Some(filled(&on_thread, LARGE, 1)));
        std::thread::spawn(keep).join().unwrap();
        assert_eq!(pool.stats().live_buffers(), 0);
        *LAST.lock().unwrap() = Some(filled(&stream, LARGE, 2));
        // SAFETY: the function does not unwind.
        assert_eq!(unsafe { libc::atexit(at_exit) }, 0);
    }
}
