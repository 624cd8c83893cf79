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
    /// A root's budget, or the share of its parent's budget that a child has now.
    share_bytes: u64,
    /// A lower limit that an adapter has set.
    cap_bytes: u64,
    /// What the backing gives is a multiple of this.
    unit_bytes: u64,
    reserved_bytes: u64,
    /// The sum of the children's shares.
    lent_bytes: u64,
    /// What a frozen pool had not spent when it was frozen.
    withheld_bytes: u64,
    /// What the driver was found able to give. This is forgotten when the pool's lock is released.
    obtainable_bytes: u64,
    is_frozen: bool,
    changes: Changes,
}

impl Budget {
    pub(crate) fn new(share_bytes: u64, unit_bytes: u64) -> Self {
        Self {
            share_bytes,
            cap_bytes: u64::MAX,
            unit_bytes,
            reserved_bytes: 0,
            lent_bytes: 0,
            withheld_bytes: 0,
            obtainable_bytes: u64::MAX,
            is_frozen: false,
            changes: Changes::default(),
        }
    }

    pub(crate) fn share_bytes(&self) -> u64 {
        self.share_bytes
    }

    /// The most that the pool and its children may have now.
    pub(crate) fn limit_bytes(&self) -> u64 {
        (self.share_bytes - self.withheld_bytes).min(self.cap_bytes)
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

    /// How much more the budget allows. A frozen pool has only what its children have given to the driver.
    pub(crate) fn unspent_bytes(&self) -> u64 {
        self.limit_bytes().saturating_sub(self.lent_bytes + self.reserved_bytes)
    }

    /// How much the share may still grow, within a budget of `budget_bytes`.
    pub(crate) fn headroom_bytes(&self, budget_bytes: u64) -> u64 {
        budget_bytes.min(self.cap_bytes).saturating_sub(self.share_bytes)
    }

    /// How much more the pool can expect to get.
    pub(crate) fn room_bytes(&self) -> u64 {
        self.unspent_bytes().min(self.obtainable_bytes) / self.unit_bytes * self.unit_bytes
    }

    pub(crate) fn set_cap(&mut self, bytes: u64) {
        self.cap_bytes = bytes.max(self.lent_bytes) / self.unit_bytes * self.unit_bytes;
    }

    pub(crate) fn set_frozen(&mut self, is_frozen: bool) {
        if is_frozen != self.is_frozen {
            let unspent_bytes =
                self.share_bytes.saturating_sub(self.lent_bytes + self.reserved_bytes);
            self.withheld_bytes = if is_frozen { unspent_bytes } else { 0 };
        }
        self.is_frozen = is_frozen;
    }

    /// Lets a frozen pool spend `bytes` again, out of what the freeze has withheld. A child that was asleep during the
    /// freeze had returned its share, so the freeze took that share for unspent budget. The child needs it to wake.
    pub(crate) fn thaw(&mut self, bytes: u64) {
        let lacking_bytes = bytes.saturating_sub(self.unspent_bytes());
        self.withheld_bytes =
            self.withheld_bytes.checked_sub(lacking_bytes).unwrap_or(self.withheld_bytes);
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

    /// Raises a child's share out of this pool's unspent budget.
    pub(crate) fn credit(&mut self, child: &mut Self, bytes: u64) {
        self.lend(bytes);
        child.share_bytes += bytes;
    }

    /// Takes back a part of its share that a child has not spent.
    pub(crate) fn end_credit(&mut self, child: &mut Self, bytes: u64) {
        self.take_back(bytes);
        child.share_bytes -= bytes;
    }

    /// Raises a child's share by `bytes` of this pool's memory.
    pub(super) fn lease(&mut self, child: &mut Self, bytes: u64) {
        self.credit(child, bytes);
        self.reserved_bytes -= bytes;
        child.reserved_bytes += bytes;
    }

    pub(super) fn end_lease(&mut self, child: &mut Self, bytes: u64) {
        self.end_credit(child, bytes);
        self.reserved_bytes += bytes;
        child.reserved_bytes -= bytes;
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
