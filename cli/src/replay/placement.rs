//! Notes where a pool puts each block, and how it grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cupool::sim::Sim;
use cupool::{Builder, Lane, Pool, Stats};

use super::{Failure, Held, Observer, Player};
use crate::progress::Progress;
use crate::trace::Trace;

/// What a pool did with a trace, in one pass on the simulated device.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// The address of each allocation that was played, in order.
    pub addresses: Vec<u64>,
    /// The reserved bytes after each growth or move, with the index of the event that caused it.
    pub reserved: Vec<(usize, u64)>,
    /// The most pages in use after any event.
    pub peak_pages: u64,
    /// The figures at each stop.
    pub stops: Vec<Stop>,
}

/// A pool's figures between two events.
#[derive(Clone, Debug)]
pub struct Stop {
    /// How many of the trace's events had been played.
    pub played: usize,
    /// The pool's own.
    pub pool: Stats,
    /// Its lanes', in the order of the trace's streams.
    pub lanes: Vec<Stats>,
}

struct Notes {
    pool: Pool<Sim>,
    /// Raised when the pool's pages change. Relaxed, as one thread both raises and lowers it.
    changed: Arc<AtomicBool>,
    placement: Placement,
}

impl Placement {
    /// Builds the pool and plays the trace on it, with a stop after each of these counts of events.
    pub fn of(
        trace: &Trace,
        builder: Builder<Sim>,
        stops: &[usize],
        progress: &Progress,
    ) -> Result<Self, Failure> {
        let changed = Arc::new(AtomicBool::new(true));
        let flag = Arc::clone(&changed);
        let pool = builder.on_event(move |_| flag.store(true, Ordering::Relaxed)).build()?;
        let mut notes = Notes { pool, changed, placement: Self::default() };
        let (mut player, mut from) = (Player::new(&notes.pool, trace)?, 0);
        let mut stops = [stops, &[trace.events.len()]].concat();
        stops.sort_unstable();
        for played in stops {
            player.play(std::mem::replace(&mut from, played)..played, &mut notes, progress)?;
            let (pool, lanes) =
                (notes.pool.stats(), player.lanes().iter().map(Lane::stats).collect());
            notes.placement.stops.push(Stop { played, pool, lanes });
        }
        Ok(notes.placement)
    }
}

impl Observer<Sim> for Notes {
    fn allocated(&mut self, held: Held<'_, Sim>, address: u64) -> Result<(), Failure> {
        self.placement.addresses.push(address);
        if self.changed.swap(false, Ordering::Relaxed) {
            let stats = self.pool.stats();
            self.placement.reserved.push((held.event, stats.reserved_bytes));
            self.placement.peak_pages = self.placement.peak_pages.max(stats.pages_used);
        }
        Ok(())
    }
}
