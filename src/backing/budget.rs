//! How much a pool has from its backing, and how much more it may have.

/// What has happened since the pool's lock was taken, for statistics and the caller's handler.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes {
    pub(crate) growths: u64,
    pub(crate) grown_bytes: u64,
    pub(crate) moved_pages: u64,
    pub(crate) moved_bytes: u64,
    pub(crate) trimmed_bytes: u64,
    pub(crate) peak_reserved_bytes: u64,
}

impl Changes {
    /// Adds the figures that the caller's handler is told, from a later hold of the lock.
    pub(crate) fn add(&mut self, later: Self) {
        self.grown_bytes += later.grown_bytes;
        self.moved_pages += later.moved_pages;
        self.moved_bytes += later.moved_bytes;
        self.trimmed_bytes += later.trimmed_bytes;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    limit_bytes: u64,
    /// What the backing gives is a multiple of this.
    unit_bytes: u64,
    reserved_bytes: u64,
    /// The part of the limit that children spend from the driver themselves.
    lent_bytes: u64,
    /// What the driver was found able to give. This is forgotten when the pool's lock is released.
    obtainable_bytes: u64,
    is_frozen: bool,
    changes: Changes,
}

impl Budget {
    pub(crate) fn new(limit_bytes: u64, unit_bytes: u64) -> Self {
        let (reserved_bytes, lent_bytes, is_frozen, changes) = Default::default();
        let obtainable_bytes = u64::MAX;
        Self {
            limit_bytes,
            unit_bytes,
            reserved_bytes,
            lent_bytes,
            obtainable_bytes,
            is_frozen,
            changes,
        }
    }

    pub(crate) fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub(crate) fn unit_bytes(&self) -> u64 {
        self.unit_bytes
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    pub(crate) fn lent_bytes(&self) -> u64 {
        self.lent_bytes
    }

    pub(crate) fn obtainable_bytes(&self) -> u64 {
        self.obtainable_bytes
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// How much more the budget allows.
    pub(crate) fn unspent_bytes(&self) -> u64 {
        if self.is_frozen { 0 } else { self.unspent_bytes_if_thawed() }
    }

    pub(crate) fn unspent_bytes_if_thawed(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.lent_bytes + self.reserved_bytes)
    }

    /// How much more the pool can expect to get.
    pub(crate) fn room_bytes(&self) -> u64 {
        self.unspent_bytes().min(self.obtainable_bytes) / self.unit_bytes * self.unit_bytes
    }

    pub(crate) fn set_limit(&mut self, bytes: u64) {
        self.limit_bytes = bytes.max(self.lent_bytes) / self.unit_bytes * self.unit_bytes;
    }

    pub(crate) fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }

    pub(crate) fn set_obtainable(&mut self, bytes: u64) {
        self.obtainable_bytes = bytes;
    }

    pub(crate) fn lend(&mut self, bytes: u64) {
        self.lent_bytes += bytes;
    }

    pub(crate) fn take_back(&mut self, bytes: u64) {
        self.lent_bytes -= bytes;
    }

    pub(crate) fn grow(&mut self, bytes: u64) {
        self.reserved_bytes += bytes;
        self.obtainable_bytes = self.obtainable_bytes.saturating_sub(bytes);
        self.changes.growths += 1;
        self.changes.grown_bytes += bytes;
        self.changes.peak_reserved_bytes =
            self.changes.peak_reserved_bytes.max(self.reserved_bytes);
    }

    /// Counts memory that the pool has failed to give back.
    pub(super) fn keep(&mut self, bytes: u64) {
        self.reserved_bytes += bytes;
    }

    /// Stops counting memory that is going back to the driver.
    pub(super) fn shrink(&mut self, bytes: u64) {
        self.reserved_bytes -= bytes;
        self.obtainable_bytes = self.obtainable_bytes.saturating_add(bytes);
    }

    /// Notes that the driver has taken back so much.
    pub(super) fn count_trim(&mut self, bytes: u64) {
        self.changes.trimmed_bytes += bytes;
    }

    pub(super) fn count_moves(&mut self, pages: u64, bytes: u64) {
        self.changes.moved_pages += pages;
        self.changes.moved_bytes += bytes;
    }

    pub(crate) fn changes(&self) -> Changes {
        self.changes
    }

    /// Ends one hold of the pool's lock.
    pub(crate) fn take_changes(&mut self) -> Changes {
        self.obtainable_bytes = u64::MAX;
        std::mem::take(&mut self.changes)
    }
}
