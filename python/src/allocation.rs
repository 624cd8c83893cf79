//! What is known of a block that a framework has, or has had.

use std::ops::Range;

use cupool::driver::RawStream;

use crate::device::Device;
use crate::lanes::{Block, Key, Name};
use crate::ledger::{Action, Event, Size};
use crate::private::{Place, PrivateId};

/// Where a block goes back to.
pub(crate) enum Memory<D: Device> {
    Lane(Block<D>, Key),
    Private(Place),
}

/// What a block's reuse must wait for.
#[derive(Clone, Copy)]
pub(crate) struct User {
    /// A stream's id, or `None` for the whole device.
    pub(crate) id: Option<u64>,
    /// The stream's handle and its device's ordinal, if the stream is never destroyed.
    pub(crate) lasting: Option<(RawStream, usize)>,
}

impl User {
    pub(crate) const DEVICE: Self = Self { id: None, lasting: None };
}

/// What keeps a freed block from being reused at once.
#[derive(Default)]
pub(crate) struct Holds {
    pub(crate) users: Vec<User>,
    /// Whether one of them may be a stream of another device.
    pub(crate) may_have_travelled: bool,
    /// Streams that were recorded while capturing, and whether each lasts. A free outside a capture
    /// waits for them, and a free during one does not.
    pub(crate) captured: Vec<(RawStream, bool)>,
}

impl Holds {
    pub(crate) fn add_user(&mut self, user: User) {
        if self.users.iter().all(|known| known.id != user.id) {
            self.users.push(user);
        }
    }
}

pub(crate) struct Allocation<D: Device> {
    pub(crate) memory: Memory<D>,
    pub(crate) address: u64,
    pub(crate) size: Size,
    /// The stream that allocated it.
    pub(crate) home: Name,
    /// Most blocks have none.
    pub(crate) holds: Option<Box<Holds>>,
}

impl<D: Device> Allocation<D> {
    #[inline]
    pub(crate) fn new(
        memory: Memory<D>,
        range: Range<u64>,
        requested_bytes: u64,
        home: Name,
    ) -> Self {
        Self {
            memory,
            address: range.start,
            size: Size { bytes: range.end - range.start, requested_bytes },
            home,
            holds: None,
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + self.size.bytes
    }

    /// Where it lies, if that is in a private pool.
    pub(crate) fn place(&self) -> Option<Place> {
        if let Memory::Private(place) = self.memory { Some(place) } else { None }
    }

    pub(crate) fn pool(&self) -> PrivateId {
        self.place().map_or(PrivateId::NONE, |place| place.pool)
    }

    /// Whether a stream of another device may have used it.
    pub(crate) fn may_have_travelled(&self) -> bool {
        self.holds.as_ref().is_some_and(|holds| holds.may_have_travelled)
    }

    pub(crate) fn hold(&mut self) -> &mut Holds {
        self.holds.get_or_insert_default()
    }

    pub(crate) fn event(&self, action: Action) -> Event {
        let (address, bytes) = (self.address, self.size.requested_bytes);
        Event { action, address, bytes, stream: self.home.handle(), pool: self.pool() }
    }
}
