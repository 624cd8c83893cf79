//! The standard library's atomics and cell, and the host's zeroed memory.

use std::alloc::{Layout, alloc_zeroed};
pub(crate) use std::cell::UnsafeCell;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

/// `count` default values, whose pages cost nothing until they are touched. `None` if the host has
/// no room.
///
/// # Safety
/// `count` and the size of `T` are not zero, and all zeros is `T`'s default value.
pub(crate) unsafe fn zeroed<T: Default>(count: usize) -> Option<Box<[T]>> {
    // SAFETY: the layout is not empty.
    let first = unsafe { alloc_zeroed(Layout::array::<T>(count).ok()?) }.cast::<T>();
    let values = std::ptr::slice_from_raw_parts_mut(first, count);
    // SAFETY: the memory has a boxed slice's layout, and zeros are valid values.
    (!first.is_null()).then(|| unsafe { Box::from_raw(values) })
}

/// Most holds last nanoseconds, but a stream's lasts through the growth of the pool.
pub(crate) fn back_off(waits: &mut u32) {
    match *waits {
        0..64 => std::hint::spin_loop(),
        64..256 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
    *waits = waits.saturating_add(1);
}
