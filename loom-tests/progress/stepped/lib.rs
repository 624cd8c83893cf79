//! What these tests put in loom's place: the standard atomics and locks, on real threads, with a
//! call to the test before each use.

pub use std::thread;

unsafe extern "Rust" {
    pub safe fn cupool_step();
}

pub mod alloc {
    /// Loom reports one of these that is never dropped. Here it is only a wrapper.
    pub struct Track<T>(pub T);

    impl<T> Track<T> {
        pub fn new(value: T) -> Self {
            Self(value)
        }
    }
}

pub mod cell {
    pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

pub mod sync {
    use std::sync::{LockResult, TryLockError, TryLockResult};
    pub use std::sync::{MutexGuard, RwLock};

    #[derive(Default)]
    pub struct Mutex<T>(std::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(value.into())
        }

        pub fn try_lock(&self) -> TryLockResult<MutexGuard<'_, T>> {
            crate::cupool_step();
            self.0.try_lock()
        }

        /// Spins, so that waiting for a lock shows as steps without end.
        pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
            loop {
                crate::cupool_step();
                match self.0.try_lock() {
                    Ok(guard) => return Ok(guard),
                    Err(TryLockError::Poisoned(poisoned)) => return Err(poisoned),
                    Err(TryLockError::WouldBlock) => {}
                }
            }
        }
    }

    pub mod atomic {
        use std::sync::atomic;
        pub use std::sync::atomic::{Ordering, fence};

        macro_rules! stepped {
            ($($name:ident($value:ty)),*) => {$(
                #[derive(Debug, Default)]
                pub struct $name(atomic::$name);

                impl $name {
                    pub fn new(value: $value) -> Self {
                        Self(value.into())
                    }

                    pub fn with_mut<R>(&mut self, access: impl FnOnce(&mut $value) -> R) -> R {
                        access(self.0.get_mut())
                    }
                }

                impl std::ops::Deref for $name {
                    type Target = atomic::$name;

                    fn deref(&self) -> &Self::Target {
                        crate::cupool_step();
                        &self.0
                    }
                }
            )*};
        }

        stepped!(AtomicBool(bool), AtomicU8(u8), AtomicU32(u32), AtomicU64(u64), AtomicUsize(usize));
    }
}
