//! The pool that is short, and what it asks of the children that use memory above their floors.

use super::tie::Member;
use crate::driver::Driver;
use crate::error::Failure;
use crate::pool::{Holdings, Rank, Recall};
use crate::reclaim::Reclaimer;

/// What has come of asking a child's handler.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    Freed,
    /// The handler has given up to so many bytes, which are not free until queued work has finished.
    Later(u64),
    No,
}

pub(super) struct Asker<'a, D: Driver> {
    pub(super) pool: &'a Member<D>,
    /// The child that the memory is for, if `pool` is its parent and is finding that child's floor.
    pub(super) beneficiary: Option<&'a Member<D>>,
    /// The pool that the same call is switching from. It gives nothing up until the request has succeeded.
    pub(super) donor: Option<&'a Member<D>>,
}

impl<D: Driver> Asker<'_, D> {
    /// Whether the memory is for this pool, which is then not asked to give any up.
    pub(super) fn is_for(&self, pool: &Member<D>) -> bool {
        [Some(self.pool), self.beneficiary]
            .iter()
            .flatten()
            .any(|it| it.pointer() == pool.pointer())
    }

    /// Asks a child's handler to free up to `bytes` of what the child uses above its floor. If that frees
    /// nothing, it asks the handlers of the child's own children.
    pub(super) fn ask(&self, child: &Member<D>, bytes: u64) -> Result<Answer, Failure> {
        if self.is_for(child) || !child.is_share_open() {
            return Ok(Answer::No);
        }
        let before_bytes = used_bytes(child)?;
        let bytes = bytes.min(before_bytes.saturating_sub(child.floor_bytes()));
        let handler = child.config.owner.upgrade().and_then(|it| it.handlers.on_recall.clone());
        let asker = &self.beneficiary.unwrap_or(self.pool).config.name;
        if bytes > 0 && handler.is_some_and(|handler| handler(&Recall { asker, bytes })) {
            let has_freed = used_bytes(child)? < before_bytes;
            return Ok(if has_freed { Answer::Freed } else { Answer::Later(bytes) });
        }
        let (mut answer, mut rank) = (Answer::No, Rank::FIRST);
        while answer == Answer::No
            && bytes > 0
            && let Some((turn, grandchild)) = child.debtor_from(rank)?
        {
            (answer, rank) = (self.ask(&grandchild, bytes)?, turn.next());
        }
        Ok(answer)
    }

    /// What a pool is about to get back from above the floors of children that are being torn down, or are falling asleep.
    pub(super) fn leaving_bytes(&self, pool: &Member<D>) -> Result<u64, Failure> {
        let (mut staying_bytes, mut rank) = (0, Rank::FIRST);
        while let Some((turn, child)) = pool.debtor_from(rank)? {
            if self.is_for(&child)
                || self.donor.is_some_and(|it| it.pointer() == child.pointer())
                || child.check_awake().is_ok()
                || child.with_state(|state| state.sleep.contents.is_some())?
            {
                staying_bytes +=
                    pool.with_state(|state| state.children.get(turn.number).excess_bytes())?;
            }
            rank = turn.next();
        }
        Ok(pool.with_state(|state| state.children.excess_bytes())?.saturating_sub(staying_bytes))
    }
}

/// What a child and its own children hold that is not free.
fn used_bytes<D: Driver>(pool: &Member<D>) -> Result<u64, Failure> {
    pool.attempt(|pool| {
        let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
        reclaimer.reclaim_all(&mut holdings)?;
        let Holdings { memory, lanes, .. } = holdings;
        let in_heaps =
            lanes.ordinary().iter().map(|&it| lanes.heap_bytes(it) - lanes.used_bytes(it));
        let unowned = memory.unowned().runs().iter().map(|run| run.end - run.start);
        Ok(memory.held_bytes().saturating_sub(in_heaps.chain(unowned).sum()))
    })
}
