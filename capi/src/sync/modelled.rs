//! Loom's atomics and cell, under the names that the table uses.

pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// A cell whose accesses loom checks. Taking the pointer counts as a write.
pub(crate) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub(crate) fn get(&self) -> *mut T {
        self.0.with_mut(|pointer| pointer)
    }
}

/// `count` default values. Loom's atomics cannot be made from zeroed memory.
///
/// # Safety
/// Any call is safe. The signature is that of the native function.
pub(crate) unsafe fn zeroed<T: Default>(count: usize) -> Option<Box<[T]>> {
    Some((0..count).map(|_| T::default()).collect())
}

/// Lets loom run the thread that holds the entry.
pub(crate) fn back_off(_: &mut u32) {
    loom::thread::yield_now();
}
