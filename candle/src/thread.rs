//! What this crate keeps for each thread.

use std::cell::{Cell, RefCell};

use crate::registry::{self, Queue};
use crate::scope::Scope;

#[derive(Default)]
pub(crate) struct Thread {
    /// Its per-thread stream in whichever context, once it has named that.
    queue: Cell<Option<Queue>>,
    /// The innermost comes last.
    pub(crate) scopes: RefCell<Vec<Scope>>,
    pub(crate) last_error: Cell<Option<cupool::Error>>,
    /// Set by an empty allocation, which is how `install` learns that calls come here.
    pub(crate) has_been_asked: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = Thread::default();
}

/// Gives `None` while the thread is ending.
#[inline]
pub(crate) fn with<T>(action: impl FnOnce(&Thread) -> T) -> Option<T> {
    THREAD.try_with(action).ok()
}

impl Thread {
    /// The same, which is `new` the first time.
    #[inline]
    pub(crate) fn queue(&self, new: impl FnOnce() -> Queue) -> Queue {
        let queue = self.queue.get().unwrap_or_else(new);
        self.queue.set(Some(queue));
        queue
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if let Some(queue) = self.queue.get() {
            registry::lock().end_queue(queue);
            registry::close_retired();
        }
    }
}
