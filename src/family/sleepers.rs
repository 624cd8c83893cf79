//! The share of a child that sleeps.
//!
//! A sleeping child's own books keep its whole share, which it needs in order to wake. Its entry in the parent's list
//! has only what it still holds. After a switch that can include *lingering* pages, which are mapped only so that the
//! next wake has less to copy. The backup has their contents too, so any shortage in the family may take them.

use super::tie::{Member, Tie, with_child};
use crate::backing::Memory;
use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::miss::{self, Miss};
use crate::pool::{Children, Contents, Fate, Locked, Share, Sleep, State};
use crate::stream::ALL_ADDRESSES;

/// Makes a sleeping child's entry say what the child holds.
fn settle_entry<D: Driver>(
    (parent, children): (&mut Memory, &mut Children<D>),
    number: u64,
    (memory, contents): (&Memory, &Contents),
) {
    parent.budget_mut().take_back(children.get(number).bytes);
    parent.budget_mut().lend(memory.held_bytes());
    children.edit(number, |entry| {
        entry.bytes = memory.held_bytes();
        entry.lingering_bytes = memory.resident_bytes(&contents.own);
    });
}

/// Gives the parent all of these sleeping siblings' shares but what they still hold. A switch that has failed
/// may have moved budget ahead of the pages, so the entries are corrected under one hold of the parent's lock.
pub(crate) fn settle<D: Driver>(sleepers: &[(&Member<D>, &Contents)]) -> Result<(), Error> {
    let share = sleepers.first().map(|(child, _)| child.share()).transpose()?.flatten();
    let Some(Share { parent, .. }) = share else { return Ok(()) };
    parent.with_state(|State { memory, children, .. }| {
        sleepers.iter().try_for_each(|(child, contents)| {
            child.with_state(|own| {
                let number = own.share().expect("a sibling has a parent").number;
                settle_entry((memory, children), number, (&own.memory, contents))
            })
        })
    })?
}

/// Gives the driver up to `bytes` of a sleeping child's lingering pages, and the parent their budget. Says whether
/// the child had any.
pub(super) fn take_lingering<D: Driver>(
    parent: &Member<D>,
    child: &Member<D>,
    bytes: u64,
) -> Result<bool, Failure> {
    if child.check_awake().is_ok() {
        return Ok(false);
    }
    // The contents stay in the child's state throughout, so a wake on another thread only waits for the lock.
    let evicted = child.locked(|Locked { scope, state, .. }| {
        let State { memory, sleep: Sleep { contents, backup, .. }, .. } = &mut **state;
        let Some(contents) = contents.as_mut() else {
            return Ok(false);
        };
        // The driver may have failed a sleep before all its copies were queued.
        if contents.fate == Fate::Saved && backup.has_unsaved() {
            // SAFETY: the pool is asleep, and unmaps only what it has saved.
            unsafe { backup.save(scope, &ALL_ADDRESSES, memory.open_own_stream(scope)?)? };
        }
        backup.finish(scope.driver())?;
        let steps = memory.steps(&memory.last_resident(&contents.own, bytes));
        for step in &steps {
            contents.evicted.insert(step);
            // SAFETY: the pool refuses every use, and its earlier work and its copies have been waited for.
            unsafe { memory.unmap_step(scope, step)? };
            memory.release_step(scope, step)?;
        }
        Ok(!steps.is_empty())
    });
    // This makes no driver call, so that it also counts the pages that went before a driver's failure.
    parent.with_state(|State { memory, children, .. }| {
        child.with_state(|own| {
            let number = own.share().expect("a child has a parent").number;
            if let Some(contents) = own.sleep.contents.as_ref() {
                settle_entry((memory, children), number, (&own.memory, contents));
            }
        })
    })??;
    Ok(evicted?)
}

/// How much of a waking child's share to ask its parent for.
#[derive(Clone, Copy)]
pub(crate) enum Portion {
    /// All that the child lacks, less this number of bytes, which a sibling will hand over.
    AllBut(u64),
    /// As much as the parent has unspent.
    Unspent,
    /// Also as much as the parent has in free pages, which it releases.
    Free,
}

/// What a waking child's entry lacks of its share.
fn lacking_bytes<D: Driver>(tie: &Tie<D>) -> u64 {
    tie.child.state.memory.budget().share_bytes() - tie.entry().bytes
}

/// An attempt to give a waking child its share again.
pub(crate) fn regain_share<D: Driver>(
    parent: &mut Locked<D>,
    child: &Member<D>,
    portion: Portion,
) -> Result<(), Failure> {
    with_child(parent, child, |tie| {
        tie.edit_entry(|entry| entry.lingering_bytes = 0);
        if lacking_bytes(tie) == 0 {
            return Ok(());
        }
        tie.parent.shared.check_awake()?;
        let room_bytes = tie.parent.state.memory.budget().room_bytes();
        let bytes = match portion {
            Portion::AllBut(bytes) => lacking_bytes(tie).saturating_sub(bytes),
            Portion::Unspent => lacking_bytes(tie).min(room_bytes),
            Portion::Free => lacking_bytes(tie)
                .min(room_bytes + miss::free_page_bytes(&mut Miss::of(&mut tie.parent))?),
        };
        if bytes == 0 {
            return Ok(());
        } else if !tie.is_inside() {
            tie.parent.state.memory.budget_mut().thaw(bytes);
        }
        miss::find_budget(&mut Miss::of(&mut tie.parent), bytes)?;
        tie.parent.state.memory.budget_mut().lend(bytes);
        tie.edit_entry(|entry| entry.bytes += bytes);
        Ok(())
    })
}

/// Two figures of a child: the budget that its parent has set aside for it and that it has not spent, and the budget
/// that it must get back before it can wake.
pub(crate) fn idle_and_lacking_bytes<D: Driver>(child: &Member<D>) -> Result<(u64, u64), Error> {
    let Some(Share { parent, number }) = child.share()? else { return Ok((0, 0)) };
    parent.with_state(|state| {
        let bytes = state.children.get(number).bytes;
        child.with_state(|State { memory, .. }| {
            (bytes - memory.held_bytes(), memory.budget().share_bytes() - bytes)
        })
    })?
}

/// Moves `bytes` of budget from a child that is about to evict pages to a sibling that is about to map them. No
/// other pool can take that budget in between.
pub(crate) fn hand_over<D: Driver>(
    from: &Member<D>,
    to: &Member<D>,
    bytes: u64,
) -> Result<(), Error> {
    let Some((from, to)) = from.share()?.zip(to.share()?) else { return Ok(()) };
    from.parent.with_state(|State { children, .. }| {
        children.edit(from.number, |it| (it.bytes, it.lingering_bytes) = (it.bytes - bytes, 0));
        children.edit(to.number, |it| it.bytes += bytes);
    })
}
