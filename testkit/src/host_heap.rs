//! Counting a thread's host allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// This thread's host allocations, while they are being counted.
    static COUNT: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The system's allocator, with a count. A test program names it as its `#[global_allocator]`.
pub struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.set(COUNT.get().map(|count| count + 1));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How many host allocations `work` makes on this thread.
///
/// # Panics
/// Unless [`Counting`] is the global allocator, since the answer would otherwise always be zero.
pub fn host_allocations(work: impl FnOnce()) -> u64 {
    COUNT.set(Some(0));
    drop(std::hint::black_box(Box::new(0_u8)));
    assert_eq!(COUNT.replace(Some(0)), Some(1), "`Counting` is not the global allocator");
    work();
    COUNT.take().unwrap()
}

/// Runs `work`, and leaves its host allocations out of a count that is under way.
pub fn uncounted<R>(work: impl FnOnce() -> R) -> R {
    let (count, result) = (COUNT.take(), work());
    COUNT.set(count);
    result
}
