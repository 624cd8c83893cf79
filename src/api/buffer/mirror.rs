//! A copy of a host buffer's elements, for a device whose addresses are not real.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::{Extent, Plain};
use crate::driver::{Driver, HostCopies};

pub(super) struct Mirror<T> {
    /// They are `Plain`.
    pub(super) elements: Box<[T]>,
    address: u64,
    /// Where the elements must go before the buffer's next use, if the host may have changed them.
    pending: Mutex<Option<Arc<dyn HostCopies>>>,
    /// A later copy that differs. A declared stream can write with no borrow, while this one may still be lent.
    next: OnceLock<Box<Self>>,
}

impl<T: Plain> Mirror<T> {
    pub(super) fn load<D: Driver>(
        copies: Arc<dyn HostCopies>,
        extent: Extent<T, D>,
        will_write: bool,
    ) -> Self {
        let mut bytes = copies.load(extent.address, extent.bytes());
        bytes.resize(extent.bytes() as usize, 0);
        // SAFETY: there are bytes for so many elements, and any bits are a `T`.
        let element = |index| unsafe { bytes.as_ptr().cast::<T>().add(index).read_unaligned() };
        let pending = Mutex::new(will_write.then_some(copies));
        Self {
            elements: (0..extent.len).map(element).collect(),
            address: extent.address,
            pending,
            next: OnceLock::new(),
        }
    }
}

impl<T> Mirror<T> {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the elements have no padding.
        unsafe {
            std::slice::from_raw_parts(self.elements.as_ptr().cast(), size_of_val(&*self.elements))
        }
    }

    /// The elements of the first copy from `place` on that equals this one, which is added if none does.
    pub(super) fn keep_in(self, mut place: &OnceLock<Box<Self>>) -> &[T] {
        let mut fresh = Box::new(self);
        loop {
            let unused = place.set(fresh).err();
            let kept = place.get().expect("it has been set");
            match unused {
                Some(unused) if unused.bytes() != kept.bytes() => {
                    (fresh, place) = (unused, &kept.next)
                }
                _ => return &kept.elements,
            }
        }
    }

    /// Stores what the host has written. Another thread that calls it meanwhile waits for that.
    #[cold]
    pub(super) fn flush(&self) {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(copies) = pending.take() {
            copies.store(self.address, self.bytes());
        }
    }
}
