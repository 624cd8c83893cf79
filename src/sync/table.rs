//! An array of fixed capacity that fills on demand.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

use super::{AtomicU32, Mutex, Ordering, lock};

/// Entries never move, and any thread may read them. Storage past the last entry is never touched,
/// so a roomy capacity costs addresses and no memory.
pub(crate) struct Table<T> {
    first: NonNull<T>,
    layout: Layout,
    capacity: u32,
    len: AtomicU32,
    appending: Mutex<()>,
}

// SAFETY: it owns its entries, like a `Box<[T]>`.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: it lends only `&T`, and takes in values through `&self`.
unsafe impl<T: Send + Sync> Sync for Table<T> {}

impl<T> Table<T> {
    /// Returns `None` if the host has no memory for it.
    pub(crate) fn new(capacity: u32) -> Option<Self> {
        let layout = Layout::array::<T>(capacity as usize).ok().filter(|it| it.size() > 0)?;
        // SAFETY: the layout has a size above zero.
        let first = NonNull::new(unsafe { alloc::alloc(layout) })?.cast();
        Some(Self { first, layout, capacity, len: AtomicU32::new(0), appending: Mutex::new(()) })
    }

    /// The address of entry zero.
    pub(crate) fn first(&self) -> NonNull<T> {
        self.first
    }

    #[inline]
    pub(crate) fn entries(&self) -> &[T] {
        // Acquire: pairs with the Release in `append`, which follows the entries' writes.
        let len = self.len.load(Ordering::Acquire);
        // SAFETY: that many entries are written, and stay until the table drops.
        unsafe { std::slice::from_raw_parts(self.first.as_ptr(), len as usize) }
    }

    /// Appends `make(index)` up to `count` times, as far as there is room. Returns the new indices.
    pub(crate) fn append(&self, count: u32, mut make: impl FnMut(u32) -> T) -> Range<u32> {
        let _appending = lock(&self.appending);
        let start = self.entries().len() as u32;
        let end = start.saturating_add(count).min(self.capacity);
        for index in start..end {
            // SAFETY: the index is in bounds, nobody else appends, and no entry there has been lent.
            unsafe { self.first.add(index as usize).write(make(index)) };
        }
        // Release: pairs with the Acquire in `entries`.
        self.len.store(end, Ordering::Release);
        start..end
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        let entries = NonNull::slice_from_raw_parts(self.first, self.entries().len());
        // SAFETY: the entries are ours and written, and `new` allocated with this layout.
        unsafe {
            entries.drop_in_place();
            alloc::dealloc(self.first.as_ptr().cast(), self.layout);
        }
    }
}
