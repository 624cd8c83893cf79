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

use super::asker::{Answer, Asker};
use super::lending::{self, Lent, Offer};
use super::recall::{self, Demand};
use super::sleepers;
use super::tie::{Member, with_child};
use crate::backing::{Manner, bytes_in};
use crate::driver::Driver;
use crate::error::{Cause, Failure, Limit, Need, Refusal, Shape};
use crate::miss::Miss;
use crate::pool::{Event, Rank, Share, State};

/// How often one request may be lent memory. Once is enough, unless other pools take that memory first.
const MOST_LOANS: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    /// Free memory whose work has finished, and unspent budget.
    Idle,
    /// Also free memory that the asker's stream must wait for.
    Busy,
    /// Also what takes driver calls: pages that are released and made again, or mapped into a view. This includes
    /// the lingering pages of sleeping children.
    Calls,
    /// Also memory in use, which the handlers of the children above their floors are asked to free.
    Handlers,
}

/// One request's search through a family.
pub(crate) struct Shortage<'a, D: Driver> {
    asker: Asker<'a, D>,
    manner: Manner,
    /// `None` once the search is over.
    pass: Option<Pass>,
    /// The next of the asker's children to look in.
    rank: Rank,
    loans: u32,
    /// The last pass in which the asker has given its own free leases back.
    repaid_in: Option<Pass>,
    can_wait: bool,
    /// What stood in the way in the last pass, if that was not the asker's own budget.
    limit: Option<Limit>,
}

impl<'a, D: Driver> Shortage<'a, D> {
    pub(crate) fn new(
        asker: &'a Member<D>,
        beneficiary: Option<&'a Member<D>>,
        donor: Option<&'a Member<D>>,
        manner: Manner,
    ) -> Self {
        let (pass, rank) = (Some(Pass::Idle), Rank::FIRST);
        let (loans, repaid_in, can_wait, limit) = Default::default();
        let asker = Asker { pool: asker, beneficiary, donor };
        Self { asker, manner, pass, rank, loans, repaid_in, can_wait, limit }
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
            let has_helped = self.help((self.asker.pool, None), refusal, pass, &mut rank)?;
            self.rank = if has_helped { rank } else { Rank::FIRST };
            if has_helped {
                return Ok(true);
            }
            self.pass = self.pass_after(pass);
            if self.pass == Some(Pass::Calls) && self.may_need_view()? {
                self.manner = Manner::LastResort;
                return Ok(true);
            } else if self.pass.is_none() {
                // Another thread's shortage may have brought memory from a child to the asker meanwhile.
                return Ok(rank != Rank::FIRST);
            }
        }
        Ok(false)
    }

    /// Whether the asker is the child of a fixed pool, and may have its share in several runs.
    fn may_need_view(&self) -> Result<bool, Failure> {
        let share = self.asker.pool.share()?.filter(|_| self.asker.pool.config.memory.is_inside);
        let Some(Share { parent, number }) = share else { return Ok(false) };
        let run_bytes =
            parent.with_state(|state| bytes_in(&state.children.get(number).floor_run))?;
        Ok(run_bytes < self.asker.pool.budget_bytes())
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
    /// `borrower` is the child that has asked the pool for that memory, if one has.
    fn help(
        &mut self,
        (pool, borrower): (&Member<D>, Option<&Member<D>>),
        refusal: Refusal,
        pass: Pass,
        rank: &mut Rank,
    ) -> Result<bool, Failure> {
        let Some(need) = refusal.need else { return Ok(false) };
        let is_unfinished = matches!(refusal.cause, Cause::Unfinished(_));
        // Nobody is asked to free what is in use, unless that can serve and queued work will not.
        let may_ask = pass == Pass::Handlers
            && !is_unfinished
            && (pool.floor_bytes() < pool.budget_bytes()
                || excess_bytes(pool, borrower.or(self.asker.beneficiary))? >= need.lacking_bytes);
        let mut pending_bytes = 0;
        while let Some((turn, child)) = pool.debtor_from(*rank)? {
            let is_borrower = borrower.is_some_and(|it| it.pointer() == child.pointer());
            let is_debtor = !is_borrower && !self.asker.is_for(&child) && child.is_share_open();
            if pass >= Pass::Calls && sleepers::take_lingering(pool, &child, need.lacking_bytes)? {
                *rank = turn;
                return Ok(true);
            }
            // A child whose handler has freed something is looked in again, and may be asked again.
            let mut is_due = is_debtor;
            while is_due {
                let haul = recall::recall(pool, &child, self.demand(pass, need))?;
                if haul.bytes > 0 {
                    *rank = if pass == Pass::Handlers { turn } else { turn.next() };
                    return Ok(true);
                }
                let lacking_bytes =
                    need.lacking_bytes.saturating_sub(pending_bytes + haul.pending_bytes);
                let answer =
                    if may_ask { self.asker.ask(&child, lacking_bytes)? } else { Answer::No };
                is_due = answer == Answer::Freed;
                pending_bytes += match answer {
                    Answer::Freed => 0,
                    Answer::No => haul.pending_bytes,
                    Answer::Later(bytes) => haul.pending_bytes + bytes,
                };
            }
            *rank = turn.next();
        }
        if pass == Pass::Handlers {
            pending_bytes += self.asker.leaving_bytes(pool)?;
        }
        if pending_bytes >= need.lacking_bytes || is_unfinished {
            self.limit = Some(Limit::Pending);
        } else if refusal.cause == Cause::Device {
            self.limit = self.limit.or(Some(Limit::Device));
        }
        self.borrow(pool, refusal, need, pass)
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
        let (parent, started) = (&*share.parent, child.start_timing());
        let is_device_full = cause == Cause::Device && self.manner != Manner::Ready;
        let (mut rank, mut is_last_try) = (Rank::FIRST, false);
        loop {
            let (lent, has_headroom) = self.lend(parent, child, (need, is_device_full), pass);
            let refusal = match lent {
                Ok(Lent::Bytes(bytes)) => {
                    self.loans += 1;
                    child.report((bytes > 0).then_some(Event::Borrowed { bytes }), started);
                    return Ok(true);
                }
                Ok(Lent::Nothing) => None,
                Err(Failure::Refused(refusal)) => Some(refusal).filter(|_| !is_last_try),
                Err(failure) => return Err(failure),
            };
            let has_repaid = self.repay(&share, child, need, pass)?;
            let has_helped = match refusal {
                Some(refusal) if !has_repaid => {
                    self.help((parent, Some(child)), refusal, pass, &mut rank)?
                }
                _ => false,
            };
            // The child's need has changed if it has repaid. It has also changed if the device was full, since
            // the family has made room there by releasing pages, and the child can now make its own.
            if has_repaid || (has_helped && is_device_full) {
                self.loans += 1;
                return Ok(true);
            } else if has_helped {
                continue;
            }
            // Another thread's shortage may have brought a sibling's memory to the parent meanwhile.
            is_last_try = !is_last_try && rank != Rank::FIRST && self.pass_after(pass).is_none();
            if !is_last_try {
                self.limit = self.limit.or(has_headroom.then_some(Limit::Family));
                return Ok(false);
            }
        }
    }

    /// One attempt of a parent to help its child. Also says whether the child's budget has room for what it lacks.
    fn lend(
        &self,
        parent: &Member<D>,
        child: &Member<D>,
        (need, is_device_full): (Need, bool),
        pass: Pass,
    ) -> (Result<Lent, Failure>, bool) {
        let (Demand { manner, takes_busy, .. }, mut has_headroom) =
            (self.demand(pass, need), false);
        let offer = Offer { may_be_busy: takes_busy, may_cost_calls: pass >= Pass::Calls };
        let lent = parent.attempt(|parent| {
            parent.state.memory.set_manner(manner);
            if is_device_full && offer.may_cost_calls {
                let reserved_bytes = parent.state.memory.budget().reserved_bytes();
                lending::make_room_on_device(&mut Miss::of(parent), reserved_bytes, need)?;
                return Ok(Lent::Bytes(0));
            }
            with_child(parent, child, |tie| {
                tie.child.state.memory.set_manner(manner);
                has_headroom = tie.is_open() && need.lacking_bytes <= tie.headroom_bytes();
                // Credit is of no use on a full device.
                let is_of_use = need.shape == Shape::Run || !is_device_full;
                match tie.is_open() && is_of_use && tie.parent.shared.check_awake().is_ok() {
                    true => lending::lend(tie, need, offer),
                    false => Ok(Lent::Nothing),
                }
            })
        });
        (lent, has_headroom)
    }

    /// Returns the asker's own free leases to its parent, where they may merge with the parent's free memory into the run
    /// that the asker needs. This happens once in the idle pass and once in the busy pass. Says whether any lease went back.
    fn repay(
        &mut self,
        share: &Share<D>,
        child: &Member<D>,
        need: Need,
        pass: Pass,
    ) -> Result<bool, Failure> {
        let is_due = child.pointer() == self.asker.pool.pointer()
            && need.shape == Shape::Run
            && pass <= Pass::Busy
            && self.repaid_in.replace(pass) != Some(pass)
            && share.parent.with_state(|it| it.children.get(share.number).excess_bytes() > 0)?;
        Ok(is_due && recall::recall(&share.parent, child, self.demand(pass, need))?.bytes > 0)
    }
}

/// What a pool's children have above their floors, leaving one child out.
fn excess_bytes<D: Driver>(pool: &Member<D>, except: Option<&Member<D>>) -> Result<u64, Failure> {
    let share = except.map(|child| child.share()).transpose()?.flatten();
    let number = share.filter(|it| it.parent.pointer() == pool.pointer()).map(|it| it.number);
    Ok(pool.with_state(|State { children, .. }| {
        children.excess_bytes() - number.map_or(0, |it| children.get(it).excess_bytes())
    })?)
}
