//! A reference count that, unlike `Arc`'s, can take many references in one step.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::ptr::NonNull;

use super::{AtomicUsize, Occupancy, Ordering, fence, pause};

/// What a [`Counted`] value does when its last reference goes.
pub(crate) trait Teardown: Sized {
    type Report;

    /// Gives back what the value holds, and says whether the value itself may then be dropped.
    fn tear_down(this: &Counted<Self>) -> (Self::Report, bool);
}

/// A value on the heap, with the number of references that keep it alive.
pub(crate) struct Counted<T> {
    value: T,
    references: AtomicUsize,
    /// The number of its [`Watch`]es, plus one until the value has been dropped. The last frees the memory.
    watches: AtomicUsize,
    /// The threads inside [`Watch::look`]. It is closed before the value is dropped.
    lookers: Occupancy,
    /// Its own address, with the right to free it, which a `&Self` does not carry.
    pointer: NonNull<Self>,
}

/// One reference to a [`Counted`] value.
pub(crate) struct Kept<T: Teardown>(NonNull<Counted<T>>);

/// A way to a [`Counted`] value that does not keep it alive.
pub(crate) struct Watch<T>(NonNull<Counted<T>>);

// SAFETY: as for `Arc`, any thread may use the value, and any may drop it.
unsafe impl<T: Send + Sync> Sync for Counted<T> {}
// SAFETY: as above.
unsafe impl<T: Teardown + Send + Sync> Send for Kept<T> {}
// SAFETY: as above.
unsafe impl<T: Teardown + Send + Sync> Sync for Kept<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Send for Watch<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Watch<T> {}

impl<T: Teardown> Watch<T> {
    /// A reference, unless the value's teardown has begun.
    pub(crate) fn keep(&self) -> Option<Kept<T>> {
        // SAFETY: a watch keeps the counts, and nothing else is borrowed.
        let references = unsafe { &(*self.0.as_ptr()).references };
        // Relaxed: whoever made the watch had the whole value, and passed it on under a lock.
        let kept = references.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| {
            (count > 0).then_some(count + 1)
        });
        kept.ok().map(|_| Kept(self.0))
    }
}

impl<T> Watch<T> {
    /// What `look` makes of the value, unless that is gone. The value may be in its teardown, which
    /// stays with the thread that gave up the last reference.
    pub(crate) fn look<R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        // SAFETY: a watch keeps `lookers`, and the value is not dropped while that has an occupant.
        unsafe {
            let _occupant = (*self.0.as_ptr()).lookers.enter()?;
            Some(look(&(*self.0.as_ptr()).value))
        }
    }
}

impl<T> Clone for Watch<T> {
    fn clone(&self) -> Self {
        // SAFETY: as in `keep`. Relaxed: this watch keeps the count above zero.
        unsafe { &(*self.0.as_ptr()).watches }.fetch_add(1, Ordering::Relaxed);
        Self(self.0)
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        // SAFETY: as in `keep`.
        let watches = unsafe { &(*self.0.as_ptr()).watches };
        // AcqRel: pairs with this operation on other threads, so every use of the memory precedes its freeing.
        if watches.fetch_sub(1, Ordering::AcqRel) == 1 {
            // SAFETY: `Kept::new` made it with this box, its value is dropped, and nothing refers to it now.
            drop(unsafe { Box::<MaybeUninit<Counted<T>>>::from_raw(self.0.as_ptr().cast()) });
        }
    }
}

impl<T: Teardown> Counted<T> {
    pub(crate) fn watch(&self) -> Watch<T> {
        // Relaxed: the value is alive, which keeps the count above zero.
        self.watches.fetch_add(1, Ordering::Relaxed);
        Watch(self.pointer)
    }

    pub(crate) fn pointer(&self) -> NonNull<Self> {
        self.pointer
    }

    /// Another reference.
    pub(crate) fn keep(&self) -> Kept<T> {
        self.add_references(1);
        Kept(self.pointer)
    }

    /// Adds references that no `Kept` stands for, until [`Kept::adopt`] makes one of each.
    pub(crate) fn add_references(&self, count: usize) {
        // Relaxed: the reference through which `self` is borrowed keeps the value, as in `Arc::clone`.
        let before = self.references.fetch_add(count, Ordering::Relaxed);
        assert!(before > 0, "a teardown takes no reference");
    }

    /// # Safety
    /// The caller has added these references, will not adopt them, and holds one more.
    pub(crate) unsafe fn remove_references(&self, count: usize) {
        // Relaxed: the Release that later gives up the caller's own reference covers this too.
        self.references.fetch_sub(count, Ordering::Relaxed);
    }
}

impl<T: Teardown> Kept<T> {
    pub(crate) fn new(value: T) -> Self {
        let pointer =
            NonNull::from(Box::leak(Box::new(MaybeUninit::<Counted<T>>::uninit()))).cast();
        let (references, watches) = (AtomicUsize::new(1), AtomicUsize::new(1));
        // SAFETY: the box was made for this value, and nothing else has seen it.
        unsafe {
            pointer.write(Counted {
                value,
                references,
                watches,
                lookers: Occupancy::default(),
                pointer,
            })
        };
        Self(pointer)
    }

    /// # Safety
    /// The caller gives up one reference from [`Counted::add_references`].
    pub(crate) unsafe fn adopt(pointer: NonNull<Counted<T>>) -> Self {
        Self(pointer)
    }

    /// Tears the value down if this is its only reference. Otherwise returns how many others it has.
    pub(crate) fn close(self) -> Result<T::Report, (Self, usize)> {
        // Acquire: as in `drop`. Relaxed: a failure gives only a count to report.
        match self.references.compare_exchange(1, 0, Ordering::Acquire, Ordering::Relaxed) {
            // SAFETY: that was the last reference, and it is not dropped again.
            Ok(_) => Ok(unsafe { destroy(ManuallyDrop::new(self).0) }),
            Err(count) => Err((self, count - 1)),
        }
    }
}

/// # Safety
/// No reference to the value is left.
unsafe fn destroy<T: Teardown>(pointer: NonNull<Counted<T>>) -> T::Report {
    // SAFETY: the value is still whole.
    let (report, may_drop) = T::tear_down(unsafe { pointer.as_ref() });
    if may_drop {
        // SAFETY: the memory is freed only by the watch that is dropped below, or by a later one.
        let lookers = unsafe { &(*pointer.as_ptr()).lookers };
        lookers.set_closed(true);
        (0..).take_while(|_| !lookers.is_empty()).for_each(pause);
        // SAFETY: nothing refers to the value now, and a watch reads only the counts.
        unsafe { (&raw mut (*pointer.as_ptr()).value).drop_in_place() };
        drop(Watch(pointer));
    }
    report
}

impl<T> Deref for Counted<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Teardown> Deref for Kept<T> {
    type Target = Counted<T>;

    #[inline(always)]
    fn deref(&self) -> &Counted<T> {
        // SAFETY: this reference keeps it alive.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Teardown> Clone for Kept<T> {
    fn clone(&self) -> Self {
        self.keep()
    }
}

impl<T: Teardown> Drop for Kept<T> {
    fn drop(&mut self) {
        // Release: pairs with the Acquire below, so every use of the value precedes its teardown.
        if self.references.fetch_sub(1, Ordering::Release) == 1 {
            // Acquire: see above.
            fence(Ordering::Acquire);
            // SAFETY: that was the last reference. A drop has nobody to report to.
            unsafe { destroy(self.0) };
        }
    }
}
