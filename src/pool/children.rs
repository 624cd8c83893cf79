//! A parent's list of its children. A shortage reads only the children that are above their floors.

use std::ops::Range;

use super::{Handle, Shared};
use crate::driver::Driver;
use crate::sync::Watch;

/// A child's turn in a shortage: its recall order, and then its number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    order: i32,
    pub(crate) number: u64,
}

impl Rank {
    /// The turn before any child's.
    pub(crate) const FIRST: Self = Self { order: i32::MIN, number: 0 };

    pub(crate) fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
}

/// A child, or what one that has gone has left to its graphs.
pub(crate) struct Child<D: Driver> {
    pub(crate) name: String,
    pub(crate) order: i32,
    /// Its share of the parent's budget. A sleeping child has only the part that it could not give back.
    pub(crate) bytes: u64,
    pub(crate) floor_bytes: u64,
    /// The pages that it still has mapped in its sleep, and that a shortage may take.
    pub(crate) lingering_bytes: u64,
    /// The run that a fixed parent has leased for the floor. No shortage takes any of it back.
    pub(crate) floor_run: Range<u64>,
    pub(crate) is_inside: bool,
    pub(crate) pool: Option<Watch<Shared<D>>>,
}

impl<D: Driver> Child<D> {
    /// What it has above its floor, or in lingering pages, which no floor protects.
    pub(crate) fn excess_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.floor_bytes).max(self.lingering_bytes)
    }
}

pub(crate) struct Children<D: Driver> {
    /// By number.
    list: Vec<(u64, Child<D>)>,
    /// The children that are above their floors, in order. It has room for all of them.
    debtors: Vec<Rank>,
    /// The sums of what the children have above their floors, and of the shares of those that are inside.
    excess_bytes: u64,
    inside_bytes: u64,
    last_number: u64,
}

impl<D: Driver> Children<D> {
    pub(crate) fn new() -> Self {
        let (list, debtors, excess_bytes, inside_bytes, last_number) = Default::default();
        Self { list, debtors, excess_bytes, inside_bytes, last_number }
    }

    /// The oldest first.
    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = &Child<D>> {
        self.list.iter().map(|(_, child)| child)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub(crate) fn watches(&self) -> Vec<Watch<Shared<D>>> {
        self.all().filter_map(|child| child.pool.clone()).collect()
    }

    pub(crate) fn excess_bytes(&self) -> u64 {
        self.excess_bytes
    }

    pub(crate) fn inside_bytes(&self) -> u64 {
        self.inside_bytes
    }

    /// The first living child above its floor whose turn is `rank` or later. Dropping its handle may end
    /// the child, so that must wait until the lock is released.
    pub(crate) fn debtor_from(&self, rank: Rank) -> Option<(Rank, Handle<D>)> {
        let mut later = self.debtors[self.debtors.partition_point(|&it| it < rank)..].iter();
        later.find_map(|&rank| Some((rank, self.get(rank.number).pool.as_ref()?.keep()?)))
    }

    /// Adds a child that has no share yet, and returns its number.
    pub(crate) fn add(&mut self, child: Child<D>) -> u64 {
        debug_assert_eq!(child.bytes, 0);
        self.last_number += 1;
        self.list.push((self.last_number, child));
        self.debtors.reserve(self.list.len() - self.debtors.len());
        self.last_number
    }

    fn position(&self, number: u64) -> usize {
        self.list.binary_search_by_key(&number, |it| it.0).expect("a child is listed until it ends")
    }

    pub(crate) fn get(&self, number: u64) -> &Child<D> {
        &self.list[self.position(number)].1
    }

    /// Changes a child's entry, and keeps the sums and the list of debtors in step.
    pub(crate) fn edit(&mut self, number: u64, change: impl FnOnce(&mut Child<D>)) {
        let position = self.position(number);
        let child = &mut self.list[position].1;
        let inside_bytes = |child: &Child<D>| if child.is_inside { child.bytes } else { 0 };
        self.excess_bytes -= child.excess_bytes();
        self.inside_bytes -= inside_bytes(child);
        change(child);
        self.excess_bytes += child.excess_bytes();
        self.inside_bytes += inside_bytes(child);
        let rank = Rank { order: child.order, number };
        match (self.debtors.binary_search(&rank), child.excess_bytes() > 0) {
            (Err(place), true) => self.debtors.insert(place, rank),
            (Ok(place), false) => _ = self.debtors.remove(place),
            _ => {}
        }
    }

    /// Forgets a child that has gone, unless it has left `kept_bytes` to its graphs.
    pub(crate) fn remove(&mut self, number: u64, kept_bytes: u64) {
        self.edit(number, |it| {
            (it.bytes, it.floor_bytes, it.lingering_bytes) = (kept_bytes, kept_bytes, 0);
            it.pool = None;
        });
        if kept_bytes == 0 {
            self.list.remove(self.position(number));
        }
    }
}
