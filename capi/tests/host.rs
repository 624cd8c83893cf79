//! The C functions, on host memory.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::{Barrier, mpsc};

use cupool_capi::ffi::Status::*;
use cupool_capi::ffi::*;
use cupool_testkit::capi::{CPool, MIB, OK, c, host_config, script};

const A: usize = 0x1000;
const B: usize = 0x2000;
const PER_THREAD: usize = 2;

fn pool(budget_bytes: usize) -> CPool {
    CPool::new(&host_config(budget_bytes)).unwrap()
}

#[test]
fn random_scripts_agree_with_the_model() {
    for seed in 0..300_u64 {
        let mut state = seed;
        let byte = |_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 40) as u8
        };
        println!("seed {seed}");
        script::run(&(0..2002).map(byte).collect::<Vec<u8>>());
    }
}

#[test]
fn the_version_is_the_crates() {
    let parts = env!("CARGO_PKG_VERSION").split('.').map(|part| part.parse::<u32>().unwrap());
    assert_eq!(cupool_version(), parts.fold(0, |version, part| 100 * version + part));
}

#[test]
fn every_status_has_its_own_string() {
    // SAFETY: the strings are constants.
    let text = |code| unsafe { CStr::from_ptr(cupool_error_string(code)) };
    let last = CupoolErrorNotReady as i32;
    let texts: std::collections::HashSet<_> = (0..=last + 1).map(text).collect();
    assert_eq!(texts.len(), last as usize + 2);
    assert_eq!([-1, i32::MAX].map(text), [text(last + 1); 2]);
}

#[test]
fn the_structures_keep_the_sizes_that_compiled_programs_expect() {
    assert_eq!((size_of::<Config>(), size_of::<Statistics>()), (56, 96));
    assert_eq!(size_of::<ChildConfig>(), 48);
}

#[test]
fn a_null_buffer_with_a_size_is_not_taken_for_a_wish_to_discard() {
    let pool = pool(8 * MIB);
    assert_eq!(pool.sleep(0, MIB), (CupoolErrorInvalidArgument, 0));
    assert!(pool.last_error().contains("`keep` is null"));
}

#[test]
fn bad_settings_are_named() {
    let good = host_config(8 * MIB);
    for (config, status, word) in [
        (Config { memory: 99, ..good }, CupoolErrorInvalidArgument, "memory"),
        (Config { flags: 8, ..good }, CupoolErrorInvalidArgument, "flags"),
        (Config { flags: CUPOOL_SHAREABLE, ..good }, CupoolErrorInvalidArgument, "SHAREABLE"),
        (Config { device: -1, memory: 0, ..good }, CupoolErrorInvalidArgument, "device"),
        (Config { budget_fraction: 0.5, ..good }, CupoolErrorInvalidArgument, "budget_fraction"),
        (
            Config { budget_fraction: f64::NAN, ..host_config(0) },
            CupoolErrorInvalidArgument,
            "fraction",
        ),
        (
            Config { max_allocations: u32::MAX, ..good },
            CupoolErrorInvalidArgument,
            "max_allocations",
        ),
        (Config { max_streams: u32::MAX, ..good }, CupoolErrorInvalidArgument, "max_streams"),
        (Config { initial_bytes: 16 * MIB, ..good }, CupoolErrorOutOfMemory, "budget"),
        (Config { device: 9999, memory: 0, ..good }, CupoolErrorCuda, "CUDA"),
    ] {
        let (found, why) = CPool::new(&config).err().unwrap();
        assert!(found == status && why.contains(word), "{found:?}: {why}");
    }
}

#[test]
fn null_arguments_are_errors() {
    let pool = pool(8 * MIB);
    let mut address = MaybeUninit::uninit();
    // SAFETY: every pointer is null or valid.
    let statuses = unsafe {
        [
            cupool_create(None, None, null_mut(), 100),
            cupool_retain(null()),
            cupool_release(null()),
            cupool_malloc(None, Some(&mut address), 1, null_mut()),
            cupool_malloc(pool.handle(), None, 1, null_mut()),
            cupool_free(None, null_mut()),
            cupool_get_stats(pool.handle(), None),
            cupool_mem_info(pool.handle(), None, None),
            cupool_dump(pool.handle(), null_mut()),
            cupool_group_create(pool.0, None),
            cupool_group_begin(None, null_mut()),
            cupool_group_release(null_mut()),
        ]
    };
    assert_eq!(statuses, [CupoolErrorInvalidArgument; 12]);
    assert_eq!(pool.stats().allocations, 0);
}

#[test]
fn another_pools_address_is_refused() {
    let (ours, theirs) = (pool(8 * MIB), pool(8 * MIB));
    assert_eq!(ours.last_error(), "");
    let address = theirs.malloc(100, A).unwrap();
    assert_eq!(ours.free(address), CupoolErrorUnknownAddress);
    assert!(ours.last_error().contains(&format!("{address:#x}")));
    assert_eq!(theirs.last_error(), "");
    assert_eq!(theirs.free(address), OK);
}

#[test]
fn a_message_is_cut_between_characters() {
    let pool = CPool::new(&Config { name: c"ééé".as_ptr(), ..host_config(8 * MIB) }).unwrap();
    assert_eq!(pool.malloc(9 * MIB, A), Err(CupoolErrorOutOfMemory));
    let whole = pool.last_error();
    assert!(whole.contains("ééé") && whole.contains("`budget_bytes`"), "{whole}");
    for capacity in 1..40 {
        let mut text = [1; 40];
        assert_eq!(c!(cupool_last_error(pool, text.as_mut_ptr().cast(), capacity)), whole.len());
        let cut = CStr::from_bytes_until_nul(&text[..capacity]).unwrap().to_str().unwrap();
        assert!(whole.starts_with(cut) && cut.len() + 2 >= capacity);
    }
}

#[test]
fn a_pool_grows_from_its_initial_size_unless_forbidden() {
    let config = Config { initial_bytes: 8 * MIB, ..host_config(0) };
    let growing = CPool::new(&config).unwrap();
    assert_eq!(growing.mem_info(None), (8 * MIB, 8 * MIB));
    assert_eq!(growing.free(growing.malloc(64 * MIB, A).unwrap()), OK);
    assert_eq!(c!(cupool_trim(growing, 0)), OK);
    assert_eq!(growing.mem_info(None), (0, 0));
    assert!(growing.stats().peak_reserved_bytes >= 64 * MIB as u64);
    assert_eq!(c!(cupool_reset_peaks(growing)), OK);
    assert_eq!(growing.stats().peak_reserved_bytes, 0);

    let fixed = CPool::new(&Config { flags: CUPOOL_CANNOT_GROW, ..config }).unwrap();
    assert_eq!(fixed.malloc(8 * MIB + 1, A), Err(CupoolErrorOutOfMemory));
    assert!(fixed.malloc(8 * MIB, A).is_ok());
}

#[test]
fn a_stream_takes_anothers_free_memory_unless_forbidden() {
    for (flags, takes) in [(0, true), (CUPOOL_CANNOT_STEAL, false)] {
        let pool = CPool::new(&Config { flags, ..host_config(8 * MIB) }).unwrap();
        assert_eq!(pool.free(pool.malloc(8 * MIB, A).unwrap()), OK);
        assert_eq!(pool.malloc(8 * MIB, B).is_ok(), takes);
    }
}

#[test]
fn a_reservation_can_be_changed_and_a_refused_change_keeps_it() {
    let pool = pool(16 * MIB);
    assert_eq!(pool.mem_info(Some(A)), (0, 0));
    assert_eq!(c!(cupool_register_stream(pool, A as _, 8 * MIB)), OK);
    assert_eq!(c!(cupool_register_stream(pool, A as _, 32 * MIB)), CupoolErrorOutOfMemory);
    assert_eq!(pool.mem_info(Some(A)), (8 * MIB, 8 * MIB));
    assert_eq!(pool.malloc(12 * MIB, B), Err(CupoolErrorOutOfMemory));
    assert_eq!(c!(cupool_register_stream(pool, A as _, 0)), OK);
    assert!(pool.malloc(16 * MIB, B).is_ok());
}

#[test]
fn capacities_are_named_and_recover() {
    let config = Config { max_allocations: 100, max_streams: 1, ..host_config(64 * MIB) };
    let pool = CPool::new(&config).unwrap();
    let live: Vec<usize> = (0..).map_while(|_| pool.malloc(256, A).ok()).collect();
    assert!(live.len() >= 100);
    assert_eq!(pool.malloc(256, A), Err(CupoolErrorCapacity));
    assert!(pool.last_error().contains("max_allocations"), "{}", pool.last_error());
    live.into_iter().for_each(|address| assert_eq!(pool.free(address), OK));

    assert_eq!(pool.malloc(256, B), Err(CupoolErrorCapacity));
    assert!(pool.last_error().contains("max_streams"), "{}", pool.last_error());
    assert_eq!(c!(cupool_forget_stream(pool, A as _)), OK);
    assert!(pool.malloc(256, B).is_ok());
}

#[test]
fn threads_that_come_and_go_do_not_use_up_the_streams() {
    let pool = CPool::new(&Config { max_streams: 4, ..host_config(64 * MIB) }).unwrap();
    for _ in 0..50 {
        let work = || pool.free(pool.malloc(1000, PER_THREAD).unwrap());
        assert_eq!(std::thread::scope(|scope| scope.spawn(work).join().unwrap()), OK);
    }
}

#[test]
fn one_of_two_racing_frees_succeeds() {
    let (pool, start) = (pool(8 * MIB), Barrier::new(2));
    let addresses: Vec<usize> = (0..10_000).map(|_| pool.malloc(1, A).unwrap()).collect();
    let free_all = || {
        start.wait();
        addresses.iter().filter(|&&address| pool.free(address) == OK).count()
    };
    let freed = std::thread::scope(|scope| {
        let other = scope.spawn(free_all);
        free_all() + other.join().unwrap()
    });
    assert_eq!((freed, pool.stats().frees), (10_000, 10_000));
}

#[test]
fn threads_share_streams_pass_blocks_on_and_forget_streams_meanwhile() {
    let pool = &CPool::new(&Config { max_streams: 1024, ..host_config(512 * MIB) }).unwrap();
    let (sender, receiver) = mpsc::sync_channel::<(usize, u64)>(64);
    std::thread::scope(|scope| {
        for thread in 0..4_u64 {
            let sender = sender.clone();
            scope.spawn(move || {
                for round in 0..5000 {
                    let stream = [A, B, 0, PER_THREAD][round % 4];
                    let address = pool.malloc(8 + round * 7, stream).unwrap();
                    let tag = (thread << 32) | round as u64;
                    // SAFETY: the block is this thread's, and has room.
                    unsafe { (address as *mut u64).write(tag) };
                    assert_eq!(c!(cupool_record_stream(pool, address as _, A as _)), OK);
                    sender.send((address, tag)).unwrap();
                    if round % 500 == 0 {
                        assert_eq!(c!(cupool_forget_stream(pool, B as _)), OK);
                    }
                }
            });
        }
        drop(sender);
        for (address, tag) in receiver {
            // SAFETY: the block is live, and its thread is done with it.
            assert_eq!(unsafe { (address as *const u64).read() }, tag);
            assert_eq!(c!(cupool_free_on_stream(pool, address as _, B as _)), OK);
        }
    });
    assert_eq!(pool.stats().frees, 20_000);
    assert!(pool.malloc(512 * MIB, A).is_ok(), "{}", pool.last_error());
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_an_error_whatever_another_thread_was_doing() {
    use std::sync::atomic::{AtomicBool, Ordering};

    use cupool_testkit::fork::in_child;

    let (pool, is_done) = (pool(16 * MIB), AtomicBool::new(false));
    let kept = pool.malloc(1, A).unwrap();
    let is_refused = || {
        let names_the_fork = || pool.last_error().contains("fork");
        pool.malloc(1, A) == Err(CupoolErrorCuda) && names_the_fork() && pool.free(kept) == OK
    };
    let statuses = std::thread::scope(|scope| {
        scope.spawn(|| {
            // Relaxed, here and below: the flag publishes nothing.
            while !is_done.load(Ordering::Relaxed) {
                _ = pool.free(pool.malloc(MIB, A).unwrap());
                _ = pool.free(1);
            }
        });
        let statuses = [(); 10].map(|()| in_child(|| assert!(is_refused())));
        is_done.store(true, Ordering::Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 10]);
}
