//! Child pools through the C functions, on host memory.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cupool_capi::ffi::Status::*;
use cupool_capi::ffi::*;
use cupool_testkit::capi::{CPool, MIB, OK, c, host_config};

/// A growing parent and a fixed one, of 64 MiB each.
fn parents() -> [CPool; 2] {
    [0, CUPOOL_CANNOT_GROW]
        .map(|flags| CPool::new(&Config { flags, ..host_config(64 * MIB) }).unwrap())
}

fn child(parent: &CPool, config: ChildConfig) -> Result<CPool, Status> {
    let mut child = MaybeUninit::new(std::ptr::dangling_mut());
    // SAFETY: the parent is live, the tests' caches outlive their pools, and `child` is initialised.
    let (status, child) = unsafe {
        (cupool_create_child(parent.0, Some(&mut child), Some(&config)), child.assume_init())
    };
    assert_eq!(child.is_null(), status != OK);
    if status == OK { Ok(CPool(child)) } else { Err(status) }
}

fn with_floor(floor_bytes: usize) -> ChildConfig {
    ChildConfig { floor_bytes, ..ChildConfig::default() }
}

fn available(pool: &CPool) -> usize {
    let mut bytes = MaybeUninit::new(0);
    assert_eq!(c!(cupool_available_bytes(pool, Some(&mut bytes))), OK);
    // SAFETY: it was initialised above.
    unsafe { bytes.assume_init() }
}

/// Addresses that a child frees, one for each recall.
#[derive(Default)]
struct Cache(Mutex<Vec<usize>>);

impl Cache {
    fn config(&self, recall_order: i32) -> ChildConfig {
        unsafe extern "C" fn evict(user: *mut c_void, child: *mut PoolHandle, _: usize) -> c_int {
            // SAFETY: `user` is the cache, which outlives the pool, and the handle is live during the call.
            let (cache, child) = unsafe { (&*user.cast::<Cache>(), child.as_ref()) };
            let address = cache.0.try_lock().ok().and_then(|mut it| it.pop());
            // SAFETY: as above.
            address.is_some_and(|it| unsafe { cupool_free(child, it as _) } == OK).into()
        }
        let user = std::ptr::from_ref(self).cast_mut().cast();
        ChildConfig { recall_order, on_recall: Some(evict), user, ..ChildConfig::default() }
    }

    /// Tries so many allocations of 8 MiB.
    fn fill(&self, pool: &CPool, count: usize) {
        let addresses = Vec::from_iter((0..count).filter_map(|_| pool.malloc(8 * MIB, 0).ok()));
        self.0.lock().unwrap().extend(addresses);
    }

    fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

#[test]
fn a_change_that_cannot_be_honoured_has_its_status_and_changes_nothing() {
    for parent in parents() {
        let too_high = ChildConfig { budget_bytes: 8 * MIB, ..with_floor(16 * MIB) };
        assert_eq!(child(&parent, too_high).err(), Some(CupoolErrorInvalidArgument));
        assert!(parent.last_error().contains("floor cannot be"));
        let [a, b] = [32 * MIB, 0].map(|floor| child(&parent, with_floor(floor)).unwrap());
        assert_eq!(child(&parent, with_floor(40 * MIB)).err(), Some(CupoolErrorOutOfMemory));
        assert_eq!(c!(cupool_set_floor(b, 40 * MIB)), CupoolErrorOutOfMemory);
        assert_eq!(c!(cupool_set_floor(parent, 0)), CupoolErrorInvalidArgument);
        a.malloc(16 * MIB, 0).unwrap();
        for bytes in [0, 8 * MIB, 128 * MIB] {
            assert_eq!(c!(cupool_set_budget(a, bytes)), CupoolErrorInvalidArgument);
        }
        assert_eq!([&parent, &a, &b].map(available), [32 * MIB, 48 * MIB, 32 * MIB]);
        assert_eq!(b.malloc(40 * MIB, 0), Err(CupoolErrorOutOfMemory));
        assert!(b.last_error().contains("with `on_recall`"), "{}", b.last_error());
    }
}

#[test]
fn a_fixed_parent_does_not_report_a_floor_as_free() {
    let [_, parent] = parents();
    let child = child(&parent, with_floor(16 * MIB)).unwrap();
    assert_eq!(parent.mem_info(None), (48 * MIB, 64 * MIB));
    assert_eq!(child.mem_info(None), (16 * MIB, 16 * MIB));
}

#[test]
fn callbacks_are_asked_in_their_order() {
    for parent in parents() {
        let [late, early] = [(); 2].map(|()| Cache::default());
        let pools = [late.config(1), early.config(-1)].map(|it| child(&parent, it).unwrap());
        late.fill(&pools[0], 4);
        early.fill(&pools[1], 4);
        parent.malloc(8 * MIB, 0).unwrap();
        assert_eq!((late.len(), early.len()), (4, 3));
    }
}

#[test]
fn children_that_recall_from_each_other_do_not_deadlock() {
    for parent in parents() {
        let caches = [(); 2].map(|()| Cache::default());
        let pools = caches.each_ref().map(|it| child(&parent, it.config(0)).unwrap());
        caches[0].fill(&pools[0], 8);
        std::thread::scope(|scope| {
            for (cache, pool) in caches.iter().zip(&pools) {
                scope.spawn(move || (0..300).for_each(|_| cache.fill(pool, 1)));
            }
        });
        assert!(pools[0].stats().frees > 0);
        let live = pools.each_ref().map(|it| it.stats().allocated_bytes as usize / (8 * MIB));
        assert_eq!(live, caches.each_ref().map(Cache::len));
    }
}

#[test]
fn the_last_release_waits_for_a_running_callback() {
    /// Whether the callback has begun, and whether it has ended.
    type Progress = [AtomicBool; 2];
    unsafe extern "C" fn linger(user: *mut c_void, _: *mut PoolHandle, _: usize) -> c_int {
        // SAFETY: `user` is the test's `progress`.
        let [has_begun, has_ended] = unsafe { &*user.cast::<Progress>() };
        has_begun.store(true, SeqCst);
        // A release that did not wait would return meanwhile.
        (0..100).for_each(|_| std::thread::yield_now());
        has_ended.store(true, SeqCst);
        0
    }
    for parent in parents() {
        let progress = Progress::default();
        let user = std::ptr::from_ref(&progress).cast_mut().cast();
        let config = ChildConfig { on_recall: Some(linger), user, ..ChildConfig::default() };
        let child = child(&parent, config).unwrap();
        child.malloc(64 * MIB, 0).unwrap();
        std::thread::scope(|scope| {
            let asker = scope.spawn(|| parent.malloc(MIB, 0));
            while !progress[0].load(SeqCst) && !asker.is_finished() {
                std::thread::yield_now();
            }
            drop(child);
            assert!(progress[1].load(SeqCst));
        });
    }
}

#[test]
fn holes_in_a_sibling_are_not_available() {
    let [parent, _] = parents();
    let [holed, asker] = [(); 2].map(|()| child(&parent, with_floor(0)).unwrap());
    let blocks = Vec::from_iter((0..4096).map(|_| holed.malloc(8192, 0).unwrap()));
    blocks.iter().step_by(2).for_each(|&block| assert_eq!(holed.free(block), OK));
    assert!(available(&holed) == 48 * MIB && available(&parent) <= 32 * MIB);
    asker.malloc(available(&asker), 0).unwrap();
    blocks.iter().skip(1).step_by(2).for_each(|&block| assert_eq!(holed.free(block), OK));
    assert_eq!(available(&parent), 64 * MIB - asker.stats().allocated_bytes as usize);
}
