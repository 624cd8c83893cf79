//! A parent and one child with both their locks held, and the moves of memory and budget between the two.

use std::ops::Range;

use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure};
use crate::pool::{Child, Holdings, Locked, Shared, State};
use crate::stream::{Fence, Progress};
use crate::sync::Counted;

pub(super) type Member<D> = Counted<Shared<D>>;

pub(super) struct Tie<'a, D: Driver> {
    pub(super) parent: Locked<'a, D>,
    pub(super) child: Locked<'a, D>,
    pub(super) number: u64,
}

/// Takes the child's lock, and runs `work` on the two pools. The caller holds the parent's lock.
pub(super) fn with_child<D: Driver, R>(
    Locked { shared, scope, state, bookmark }: &mut Locked<D>,
    child: &Member<D>,
    work: impl FnOnce(&mut Tie<D>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    child.with_state(|own| {
        let number = own.share().expect("only a child has a tie").number;
        let child = Locked { shared: child, scope, state: own, bookmark: &mut None };
        work(&mut Tie { parent: Locked { shared, scope, state, bookmark }, child, number })
    })?
}

/// Takes both locks, for work that asks the driver for no memory.
pub(super) fn with_both<D: Driver, R>(
    parent: &Member<D>,
    child: &Member<D>,
    work: impl FnOnce(&mut Tie<D>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    let scope = &Scope::enter(&parent.driver)?;
    parent.with_state(|state| {
        with_child(&mut Locked { shared: parent, scope, state, bookmark: &mut None }, child, work)
    })?
}

impl<D: Driver> Tie<'_, D> {
    /// The child's entry in its parent's list.
    pub(super) fn entry(&self) -> &Child<D> {
        self.parent.state.children.get(self.number)
    }

    pub(super) fn edit_entry(&mut self, change: impl FnOnce(&mut Child<D>)) {
        self.parent.state.children.edit(self.number, change);
    }

    pub(super) fn is_inside(&self) -> bool {
        self.child.shared.config.memory.is_inside
    }

    pub(super) fn is_open(&self) -> bool {
        self.child.shared.is_share_open()
    }

    /// Whether each of the two pools can use the other's memory as it is.
    pub(super) fn passes_memory(&self) -> bool {
        let (parent, child) = (&self.parent.state.memory, &self.child.state.memory);
        self.child.shared.config.takes_leases && parent.has_same_access(child)
    }

    /// How much the child's share may still grow.
    pub(super) fn headroom_bytes(&self) -> u64 {
        self.child.state.memory.budget().headroom_bytes(self.child.shared.budget_bytes())
    }

    /// The credit that the child has not spent, and that no job of its own is spending.
    pub(super) fn unspent_bytes(&self) -> u64 {
        let (memory, budget) = (&self.child.state.memory, self.child.state.memory.budget());
        let bytes = memory.check_no_job().map_or(0, |()| budget.unspent_bytes());
        bytes - bytes % budget.unit_bytes()
    }

    pub(super) fn child_holdings(&mut self) -> Holdings<'_, D> {
        Holdings::with_graphs(&mut self.child).0
    }

    /// Raises the child's share out of the parent's unspent budget.
    pub(super) fn credit(&mut self, bytes: u64) {
        self.parent.state.memory.budget_mut().credit(self.child.state.memory.budget_mut(), bytes);
        self.edit_entry(|entry| entry.bytes += bytes);
    }

    pub(super) fn end_credit(&mut self, bytes: u64) {
        let budget = self.parent.state.memory.budget_mut();
        budget.end_credit(self.child.state.memory.budget_mut(), bytes);
        self.edit_entry(|entry| entry.bytes -= bytes);
    }

    /// Leases unowned memory of the parent's to the child. Says whether it could, as [`ready_to_pass`] does.
    pub(super) fn lease(&mut self, range: &Range<u64>) -> Result<bool, Failure> {
        self.parent.state.memory.forget_released(&mut self.child.state.memory);
        let from = &mut Holdings::with_graphs(&mut self.parent).0;
        let fence = ready_to_pass(from, (self.child.shared, self.child.state), range)?;
        Ok(fence.map(|fence| self.lease_behind(range, fence)).is_some())
    }

    pub(super) fn lease_behind(&mut self, range: &Range<u64>, fence: Fence) {
        self.parent.state.memory.lease(&mut self.child.state.memory, range, fence);
        self.edit_entry(|entry| entry.bytes += range.end - range.start);
    }

    /// Gives the parent back unowned memory that the child has borrowed. Says whether it could.
    pub(super) fn end_lease(&mut self, range: &Range<u64>) -> Result<bool, Failure> {
        let from = &mut Holdings::with_graphs(&mut self.child).0;
        let fence = ready_to_pass(from, (self.parent.shared, self.parent.state), range)?;
        Ok(fence.map(|fence| self.end_lease_behind(range, fence)).is_some())
    }

    pub(super) fn end_lease_behind(&mut self, range: &Range<u64>, fence: Fence) {
        self.parent.state.memory.end_lease(&mut self.child.state.memory, range, fence);
        self.edit_entry(|entry| entry.bytes -= range.end - range.start);
    }
}

/// Readies unowned memory to pass to another pool, and returns the fence that the memory must have there.
///
/// This is what makes a change of owner safe. A fence means nothing outside its own pool, so the other pool's
/// relay stream is made to wait for all work that is still queued on the memory. For example, child A frees a
/// buffer under a running kernel, and child B needs the memory:
///
/// ```text
/// A's stream  --kernel--event
///                         \
/// parent's relay           wait--event       the parent has the memory, behind its relay
///                                  \
/// B's relay                         wait--event      B has the memory, behind its relay
///                                           \
/// B's stream                                 wait--B's first kernel
/// ```
///
/// The result is `None` if the memory must stay for now: its work can have no event, the other pool is asleep
/// or has no relay stream, or a view maps its pages and cannot be unmapped yet.
fn ready_to_pass<D: Driver>(
    from: &mut Holdings<D>,
    (to, to_state): (&Shared<D>, &State<D>),
    range: &Range<u64>,
) -> Result<Option<Fence>, Failure> {
    let ((scope, streams), unowned) = (from.fence_context(), from.memory.unowned());
    assert!(unowned.covers(range, |_| true), "only unowned memory changes pools");
    from.memory.check_pass(&to_state.memory, range)?;
    // A wake's copies may still be writing a buffer that has been freed, and the other pool cannot see them.
    if from.memory.is_ready_only() && !streams.arrivals().has_arrived(scope, range)? {
        return Ok(None);
    }
    streams.arrivals().finish(scope, range)?;
    let is_idle = unowned.covers(range, |fence| streams.has_passed(fence));
    if from.memory.is_remapped(range) {
        if !is_idle || from.memory.is_ready_only() {
            return Ok(None);
        }
        from.memory.unmap_leaving(scope, range, |fence| streams.has_passed(fence))?;
    }
    if is_idle {
        return Ok(Some(Fence::PASSED));
    }
    // A pool that is falling asleep has waited for the device already, and is about to unmap all that it has.
    let Some(relay) = to.streams.relay().filter(|_| to.check_awake().is_ok()) else {
        return Ok(None);
    };
    for run in from.memory.unowned().within(range) {
        let carry = |event: &_| -> Result<(), Error> { to.streams.carry(scope, relay, event) };
        if streams.follow(scope, run.fence, carry)? == Progress::Unfenceable {
            return Ok(None);
        }
    }
    Ok(Some(to.streams.fence(relay)))
}
