//! What a member has in use, and the recall handler that may free some of it.

use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use cupool::sim::Sim;
use cupool::{Buffer, Recall, WeakPool};

use super::books::share_bytes;
use super::slabs::Cache;

/// A buffer that has been filled with its tag, on the stream of its lane.
pub struct Item {
    pub buffer: Buffer<u8, Sim>,
    pub address: u64,
    pub stream: usize,
    pub tag: u8,
}

/// What a recall handler does.
#[derive(Clone, Copy, Debug, Default)]
pub enum Answer {
    #[default]
    Refuse,
    Free,
    /// It frees something, and says that it has not.
    FreeQuietly,
    Panic,
    FreeAndPanic,
}

pub const ANSWERS: [Answer; 8] = {
    use Answer::{Free, FreeAndPanic, FreeQuietly, Panic, Refuse};
    [Free, Free, Free, Refuse, Refuse, FreeQuietly, Panic, FreeAndPanic]
};

/// The payload of a handler that panics on purpose.
pub struct HandlerPanic;

#[derive(Default)]
pub struct Holdings {
    pub items: Vec<Item>,
    pub cache: Option<Cache>,
    pub answer: Answer,
    /// How often the handler has been called.
    pub recalls: u64,
}

impl Holdings {
    /// Frees the oldest buffer, or else shrinks the slab. Says whether that has freed anything.
    fn give_up_some(&mut self) -> bool {
        match &mut self.cache {
            _ if !self.items.is_empty() => drop(self.items.remove(0)),
            Some(cache) => return cache.shrink(),
            None => return false,
        }
        true
    }
}

/// The holdings of one member, which the program shares with that member's handler.
#[derive(Clone, Default)]
pub struct Hoard(Arc<Mutex<Holdings>>);

impl Hoard {
    pub fn lock(&self) -> MutexGuard<'_, Holdings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The handler of the child with this name. It takes the locks of the child and of its parent, which
    /// shows that the asker holds neither.
    pub fn handler(&self, parent: WeakPool<Sim>, name: String) -> impl Fn(&Recall) -> bool + use<> {
        let hoard = self.clone();
        move |recall| {
            assert!(recall.bytes > 0 && recall.asker != name, "{name} is asked for {recall:?}");
            if let Some(parent) = parent.upgrade() {
                let child = parent.children().unwrap().into_iter().find(|it| it.name() == name);
                let floor_bytes = child.unwrap().dump().unwrap().stats.floor_bytes;
                assert!(
                    floor_bytes + recall.bytes <= share_bytes(&parent, &name),
                    "a recall reaches below a floor"
                );
            }
            let mut holdings = match hoard.0.try_lock() {
                Ok(holdings) => holdings,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => return false,
            };
            holdings.recalls += 1;
            let answer = holdings.answer;
            let has_freed =
                !matches!(answer, Answer::Refuse | Answer::Panic) && holdings.give_up_some();
            match answer {
                // This runs no panic hook, so it prints nothing and does not stop the fuzzer.
                Answer::Panic | Answer::FreeAndPanic => resume_unwind(Box::new(HandlerPanic)),
                Answer::FreeQuietly => false,
                Answer::Free | Answer::Refuse => has_freed,
            }
        }
    }
}
