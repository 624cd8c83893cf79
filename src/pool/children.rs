//! A parent's list of its children.

use std::ops::Range;

use super::Shared;
use crate::driver::Driver;
use crate::sync::Watch;

/// A child, or what one that has gone has left to its graphs.
struct Child<D: Driver> {
    number: u64,
    name: String,
    /// What it has of its parent's budget.
    bytes: u64,
    region: Option<Range<u64>>,
    pool: Option<Watch<Shared<D>>>,
}

pub(crate) struct Children<D: Driver> {
    list: Vec<Child<D>>,
    /// The regions of children that were dropped asleep, when the driver had no pages to put back.
    pub(crate) lost: Vec<Range<u64>>,
    last_number: u64,
}

impl<D: Driver> Children<D> {
    pub(crate) fn new() -> Self {
        Self { list: Vec::new(), lost: Vec::new(), last_number: 0 }
    }

    /// Each one's name and budget.
    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, u64)> {
        self.list.iter().map(|child| (child.name.as_str(), child.bytes))
    }

    /// The oldest first.
    pub(crate) fn watches(&self) -> Vec<Watch<Shared<D>>> {
        self.list.iter().filter_map(|child| child.pool.clone()).collect()
    }

    pub(crate) fn bytes(&self) -> u64 {
        let lost = self.lost.iter().map(|region| region.end - region.start);
        self.all().map(|(_, bytes)| bytes).chain(lost).sum()
    }

    /// The parts of the pool's memory that are not its own to use.
    pub(crate) fn regions(&self) -> impl Iterator<Item = Range<u64>> {
        self.list.iter().flat_map(|child| &child.region).chain(&self.lost).cloned()
    }

    pub(crate) fn add(&mut self, name: &str, bytes: u64, region: Option<Range<u64>>) -> u64 {
        self.last_number += 1;
        let number = self.last_number;
        self.list.push(Child { number, name: name.into(), bytes, region, pool: None });
        number
    }

    fn get(&mut self, number: u64) -> &mut Child<D> {
        let found = self.list.iter_mut().find(|child| child.number == number);
        found.expect("a child is listed until its share is dropped")
    }

    pub(crate) fn set_pool(&mut self, number: u64, pool: Watch<Shared<D>>) {
        self.get(number).pool = Some(pool);
    }

    /// What a child has of the budget, which changes as it sleeps and wakes.
    pub(crate) fn bytes_of(&mut self, number: u64) -> &mut u64 {
        &mut self.get(number).bytes
    }

    /// Forgets a child that has gone, unless it has left `kept_bytes` to its graphs.
    pub(crate) fn remove(&mut self, number: u64, kept_bytes: u64) {
        let child = self.get(number);
        (child.bytes, child.pool) = (kept_bytes, None);
        self.list.retain(|child| child.number != number || kept_bytes > 0);
    }
}
