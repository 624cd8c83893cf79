//! Locks, and the other primitives that need `std`.

#[cfg(loom)]
pub(crate) use loom::{
    sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence},
    sync::{Mutex, MutexGuard, RwLock},
    thread::yield_now,
};
#[cfg(not(loom))]
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence},
    sync::{Mutex, MutexGuard, RwLock},
    thread::yield_now,
};

/// Takes a lock. It ignores poison. The only caller's code that runs under a lock is a recorder's
/// sink, and a panic there leaves the recorder whole.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Lets other threads and the GPU run, in round `round` of a wait. It yields at first, so that a
/// short wait stays short, and sleeps later.
pub(crate) fn pause(round: u64) {
    if cfg!(loom) || round < 200 {
        yield_now();
    } else {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
}
