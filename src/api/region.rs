//! Keeping a caller's bytes in one place.

use std::ptr::NonNull;

/// A box that is not touched again until it drops, so pointers into its value stay valid.
pub(super) struct Owner<T>(NonNull<T>);

// SAFETY: it owns a `T`, as a box does.
unsafe impl<T: Send> Send for Owner<T> {}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        // SAFETY: `pin` leaked this box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The address and length of the bytes, which are the caller's to use while the owner lives.
pub(super) fn pin<T: AsMut<[u8]>>(bytes: T) -> (u64, u64, Owner<T>) {
    let mut owner = Owner(NonNull::from(Box::leak(Box::new(bytes))));
    // SAFETY: this is the only borrow that is ever made of the value, and it lasts until the drop.
    let bytes = unsafe { owner.0.as_mut() }.as_mut();
    (bytes.as_mut_ptr().expose_provenance() as u64, bytes.len() as u64, owner)
}
