//! Putting the parent or the child to sleep, with their graphs, and waking them.

use cupool::Error;

use super::{PINNED, World};
use crate::input::Input;

impl World {
    /// The pinned pool is the program's own, and is sometimes filled first.
    pub(super) fn sleep(&mut self, input: &mut Input) -> Result<(), Error> {
        let (index, keeps) = (input.below(PINNED), input.one_in(2));
        let pool = self.pool(index);
        let was_asleep = pool.is_asleep();
        // It polls the launches of its graphs, which no gate may hold.
        self.gates.clear();
        let more = || self.lanes[PINNED][0].alloc::<u8>(32_768).ok();
        let _ballast: Vec<_> = std::iter::from_fn(more).take(input.pick(&[0, 0, 0, 16])).collect();
        let result = pool.sleep(keeps.then_some(&self.lanes[PINNED][0]));
        assert!(pool.is_asleep() == (was_asleep || result.is_ok()) || self.has_faults);
        if !keeps && !was_asleep && pool.is_asleep() {
            self.note_discard(index);
        }
        result.map(drop)
    }

    /// A cell with no buffer may be a graph's temporary, which a wake need not fill.
    fn note_discard(&mut self, pool: usize) {
        let mut values = vec![None; self.values.len()];
        for item in self.items.iter().chain(self.abroad.iter().map(|(_, item)| item)) {
            values[item.cell] = if item.pool == pool { Some(0) } else { self.values[item.cell] };
        }
        self.values = values;
    }

    /// The parent may have spent the child's budget meanwhile.
    pub(super) fn wake(&mut self, input: &mut Input) -> Result<(), Error> {
        let first = usize::from(input.one_in(4));
        for pool in [first, 1 - first].map(|index| self.pool(index)) {
            // The child waits for its parent's work, if that holds the budget.
            if pool.is_asleep() && pool.name() == "child" {
                self.gates.clear();
            }
            let result = pool.wake();
            assert_eq!(pool.is_asleep(), result.is_err());
            result?;
        }
        Ok(())
    }
}
