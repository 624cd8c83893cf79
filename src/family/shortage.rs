//! What a pool's family does for a request that the pool has refused.
//!
//! A pool looks first in its children that are above their floors, and then asks its parent. The parent serves
//! that request as it would any other, so it looks in its own children and then asks its own parent. The search
//! goes through the family up to four times, and each [`Pass`] costs the other pools more than the last.
//!
//! For example, a fixed parent of 24 GiB has two children with floors of 8 GiB. The first has 15 GiB, of which 3 are
//! free. The second has spent its floor, and is asked for 2 GiB:
//!
//! 1. The parent has only 1 GiB free, so it refuses.
//! 2. The first child gives back its 3 GiB.
//! 3. The parent leases 2 GiB to the second child, whose miss is then repeated.
//!
//! No lock is held between the steps, so another pool may take the memory first. The search then goes on.

use super::lending::{self, Lent, Offer};
use super::recall::{self, Demand};
use super::tie::{Member, with_child};
use crate::backing::Manner;
use crate::driver::Driver;
use crate::error::{Cause, Failure, Limit, Need, Refusal, Shape};
use crate::miss::Miss;
use crate::pool::{Event, Rank, Recall};

/// How often one request may be lent memory. Once is enough, unless other pools take that memory first.
const MOST_LOANS: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    /// Free memory whose work has finished, and unspent budget.
    Idle,
    /// Also free memory that the asker's stream must wait for.
    Busy,
    /// Also what takes driver calls: pages that are released and made again, or mapped into a view.
    Calls,
    /// Also memory in use, which the handlers of the children above their floors are asked to free.
    Handlers,
}

/// One request's search through a family.
pub(crate) struct Shortage<'a, D: Driver> {
    asker: &'a Member<D>,
    /// The child that the memory is for, if the asker is its parent. That child is not asked for any.
    beneficiary: Option<&'a Member<D>>,
    manner: Manner,
    /// `None` once the search is over.
    pass: Option<Pass>,
    /// The next of the asker's children to look in.
    rank: Rank,
    loans: u32,
    /// Whether the asker has given its own free memory back, so that the pieces can join in its parent.
    has_repaid: bool,
    can_wait: bool,
    /// What stood in the way in the last pass, if that was not the asker's own budget.
    limit: Option<Limit>,
}

impl<'a, D: Driver> Shortage<'a, D> {
    pub(crate) fn new(
        asker: &'a Member<D>,
        beneficiary: Option<&'a Member<D>>,
        manner: Manner,
    ) -> Self {
        let (pass, rank) = (Some(Pass::Idle), Rank::FIRST);
        let (loans, has_repaid, can_wait, limit) = Default::default();
        Self { asker, beneficiary, manner, pass, rank, loans, has_repaid, can_wait, limit }
    }

    /// The manner of the asker's next attempt.
    pub(crate) fn manner(&self) -> Manner {
        self.manner
    }

    pub(crate) fn limit(&self) -> Option<Limit> {
        self.limit
    }

    /// Looks for memory for a refused request. Says whether the request should be tried again.
    pub(crate) fn relieve(&mut self, refusal: Refusal) -> Result<bool, Failure> {
        self.can_wait = refusal.need.is_some_and(|it| it.can_wait && it.shape == Shape::Run);
        while let Some(pass) = self.pass {
            self.limit = None;
            let mut rank = self.rank;
            let has_helped = self.help(self.asker, refusal, pass, &mut rank)?;
            self.rank = if has_helped { rank } else { Rank::FIRST };
            if has_helped {
                return Ok(true);
            }
            self.pass = self.pass_after(pass);
            let (memory, floor_bytes) = (&self.asker.config.memory, self.asker.floor_bytes());
            if self.pass == Some(Pass::Calls)
                && memory.is_inside
                && floor_bytes < self.asker.budget_bytes()
            {
                self.manner = Manner::LastResort;
                return Ok(true);
            } else if self.pass.is_none() {
                // Another thread's shortage may have brought memory from a child to the asker meanwhile.
                return Ok(rank != Rank::FIRST);
            }
        }
        Ok(false)
    }

    fn pass_after(&self, pass: Pass) -> Option<Pass> {
        match pass {
            Pass::Idle if self.can_wait => Some(Pass::Busy),
            _ if self.manner == Manner::Ready => None,
            Pass::Idle | Pass::Busy => Some(Pass::Calls),
            Pass::Calls => Some(Pass::Handlers),
            Pass::Handlers => None,
        }
    }

    fn demand(&self, pass: Pass, need: Need) -> Demand {
        Demand {
            manner: if self.manner == Manner::Ready { Manner::Ready } else { Manner::Usual },
            takes_busy: self.can_wait && pass >= Pass::Busy,
            release_bytes: if pass >= Pass::Calls { need.lacking_bytes } else { 0 },
        }
    }

    /// Gets a pool more memory: from its children whose turn is `rank` or later, or else from its parent.
    fn help(
        &mut self,
        pool: &Member<D>,
        refusal: Refusal,
        pass: Pass,
        rank: &mut Rank,
    ) -> Result<bool, Failure> {
        let Some(need) = refusal.need else { return Ok(false) };
        let mut pending_bytes =
            if let Cause::Unfinished(bytes) = refusal.cause { bytes } else { 0 };
        // Nobody is asked to free what is in use, unless that can serve and queued work will not.
        let excess_bytes = pool.with_state(|state| state.children.excess_bytes())?;
        let may_suffice =
            excess_bytes >= need.lacking_bytes || pool.floor_bytes() < pool.budget_bytes();
        let may_ask = pass == Pass::Handlers && may_suffice && pending_bytes == 0;
        while let Some((turn, child)) = pool.debtor_from(*rank)? {
            let is_own = |it: &Member<D>| it.pointer() == child.pointer();
            let is_spared = is_own(self.asker) || self.beneficiary.is_some_and(is_own);
            if !is_spared {
                let haul = recall::recall(pool, &child, self.demand(pass, need))?;
                if haul.bytes > 0 {
                    *rank = if pass == Pass::Handlers { turn } else { turn.next() };
                    return Ok(true);
                }
                let is_due = may_ask && pending_bytes + haul.pending_bytes < need.lacking_bytes;
                if is_due && self.ask(pool, turn, &child, need.lacking_bytes)? {
                    *rank = turn;
                    continue;
                }
                pending_bytes += haul.pending_bytes;
            }
            *rank = turn.next();
        }
        if pending_bytes >= need.lacking_bytes || matches!(refusal.cause, Cause::Unfinished(_)) {
            self.limit = Some(Limit::Pending);
        } else if refusal.cause == Cause::Device {
            self.limit = self.limit.or(Some(Limit::Device));
        }
        self.borrow(pool, refusal, need, pass)
    }

    /// Asks a child's handler to free up to `bytes`, or else those of its children. Says whether one has.
    fn ask(
        &self,
        parent: &Member<D>,
        Rank { number, .. }: Rank,
        child: &Member<D>,
        bytes: u64,
    ) -> Result<bool, Failure> {
        let bytes = bytes.min(parent.with_state(|it| it.children.get(number).excess_bytes())?);
        if bytes == 0 || !child.is_share_open() {
            return Ok(false);
        }
        let handler = child.config.owner.upgrade().and_then(|it| it.handlers.on_recall.clone());
        let asker = &self.beneficiary.unwrap_or(self.asker).config.name;
        let (mut has_freed, mut rank) =
            (handler.is_some_and(|handler| handler(&Recall { asker, bytes })), Rank::FIRST);
        while !has_freed && let Some((turn, grandchild)) = child.debtor_from(rank)? {
            (has_freed, rank) = (self.ask(child, turn, &grandchild, bytes)?, turn.next());
        }
        Ok(has_freed)
    }

    /// Gets a child more memory from its parent, if it has one.
    fn borrow(
        &mut self,
        child: &Member<D>,
        Refusal { cause, .. }: Refusal,
        need: Need,
        pass: Pass,
    ) -> Result<bool, Failure> {
        let Some(share) = child.share()?.filter(|_| self.loans < MOST_LOANS) else {
            return Ok(false);
        };
        let (parent, started, demand) =
            (&*share.parent, child.start_timing(), self.demand(pass, need));
        let offer = Offer { may_be_busy: demand.takes_busy, may_cost_calls: pass >= Pass::Calls };
        let is_device_full = cause == Cause::Device && demand.manner != Manner::Ready;
        let (mut rank, mut is_last_try) = (Rank::FIRST, false);
        loop {
            let mut may_have_more = false;
            let lent = parent.attempt(|parent| {
                parent.state.memory.set_manner(demand.manner);
                if is_device_full && offer.may_cost_calls {
                    let reserved_bytes = parent.state.memory.budget().reserved_bytes();
                    lending::make_room_on_device(&mut Miss::of(parent), reserved_bytes, need)?;
                    return Ok(Lent::Bytes(0));
                }
                with_child(parent, child, |tie| {
                    may_have_more = tie.is_open() && need.lacking_bytes <= tie.headroom_bytes();
                    let is_of_use = need.shape == Shape::Run || !is_device_full;
                    let may_lend =
                        tie.is_open() && is_of_use && tie.parent.shared.check_awake().is_ok();
                    if may_lend { lending::lend(tie, need, offer) } else { Ok(Lent::Nothing) }
                })
            });
            let refusal = match lent {
                Ok(Lent::Bytes(bytes)) => {
                    self.loans += 1;
                    child.report((bytes > 0).then_some(Event::Borrowed { bytes }), started);
                    return Ok(true);
                }
                Ok(Lent::Nothing) => None,
                Err(Failure::Refused(refusal)) => Some(refusal),
                Err(failure) => return Err(failure),
            };
            let is_asker = child.pointer() == self.asker.pointer();
            if is_asker && need.shape == Shape::Run && !self.has_repaid && pass <= Pass::Busy {
                self.has_repaid = self.pass_after(pass) != Some(Pass::Busy);
                let has_excess =
                    parent.with_state(|it| it.children.get(share.number).excess_bytes() > 0)?;
                if has_excess && recall::recall(parent, child, demand)?.bytes > 0 {
                    self.loans += 1;
                    return Ok(true);
                }
            }
            let has_helped = match refusal.filter(|_| !is_last_try) {
                Some(refusal) => self.help(parent, refusal, pass, &mut rank)?,
                None => false,
            };
            if has_helped && is_device_full {
                // The help may have gone to the driver, where the child finds it with no loan.
                self.loans += 1;
                return Ok(true);
            } else if !has_helped {
                // Another thread's shortage may have brought a sibling's memory to the parent meanwhile.
                if !is_last_try && rank != Rank::FIRST && self.pass_after(pass).is_none() {
                    is_last_try = true;
                    continue;
                }
                self.limit = self.limit.or(may_have_more.then_some(Limit::Family));
                return Ok(false);
            }
        }
    }
}
