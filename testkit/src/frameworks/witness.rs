//! Follows a pool's events, and checks them against its snapshot and its figures.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cupool::sim::Sim;
use cupool_python::{Action, Event, FrameworkPool, Observer};

/// What the events so far add up to.
#[derive(Default)]
pub struct Witness(Mutex<Books>);

#[derive(Default)]
struct Books {
    /// The borders of the reserved addresses. A border that two ranges share is left out.
    borders: BTreeMap<u64, i32>,
    /// Each active block's requested size, and whether it is live.
    blocks: BTreeMap<u64, (u64, bool)>,
}

fn add_range(borders: &mut BTreeMap<u64, i32>, address: u64, bytes: u64, sign: i32) {
    for (border, step) in [(address, sign), (address + bytes, -sign)] {
        let sum = borders.remove(&border).unwrap_or(0) + step;
        borders.extend((sum != 0).then_some((border, sum)));
    }
}

impl Observer for Witness {
    fn is_watching(&self) -> bool {
        true
    }

    fn see(&self, &Event { action, address, bytes, .. }: &Event) {
        let Books { borders, blocks } = &mut *self.0.lock().unwrap();
        match action {
            Action::Allocate => assert_eq!(blocks.insert(address, (bytes, true)), None),
            Action::Free => assert_eq!(blocks.insert(address, (bytes, false)), Some((bytes, true))),
            Action::Complete => assert_eq!(blocks.remove(&address), Some((bytes, false))),
            Action::Map | Action::Borrow => add_range(borders, address, bytes, 1),
            Action::Unmap | Action::Return => add_range(borders, address, bytes, -1),
        }
    }
}

impl Witness {
    /// After a driver's fault, a pool may hold memory that it cannot use, and that no snapshot has.
    pub fn check(&self, pool: &FrameworkPool<Sim>, has_faults: bool) {
        let (mut seen, usage, mut reserved_bytes) = (Books::default(), pool.usage().unwrap(), 0);
        let see = |pieces: &[cupool_python::Piece]| {
            for piece in pieces {
                add_range(&mut seen.borders, piece.address, piece.bytes, 1);
                let block = (piece.address, (piece.requested_bytes, piece.is_live));
                seen.blocks.extend(piece.is_active.then_some(block));
                reserved_bytes += piece.bytes as i64;
            }
        };
        pool.snapshot(see).unwrap();
        let books = self.0.lock().unwrap();
        // A snapshot leaves out the blocks whose memory is asleep.
        let is_reserved = |address| seen.borders.range(..=address).map(|it| it.1).sum::<i32>() > 0;
        let mut shown = books.blocks.clone();
        shown.retain(|&address, _| !pool.is_asleep() || is_reserved(address));
        assert_eq!(seen.blocks, shown);
        let requested_bytes: u64 = books.blocks.values().map(|block| block.0).sum();
        assert_eq!(usage.requested_bytes.all.current, requested_bytes as i64);
        assert!(usage.reserved_bytes.large.current >= 0);
        if !has_faults {
            assert_eq!(seen.borders, books.borders);
            assert_eq!(usage.reserved_bytes.all.current, reserved_bytes);
        }
    }
}
