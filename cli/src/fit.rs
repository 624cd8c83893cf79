//! Finds how large a pool a trace needs, by replaying it on the simulated device.
//!
//! A larger budget changes where blocks go, so success at one budget does not promise success at
//! the next. Every figure here is one at which [`PASSES`] passes in a row succeeded, and one page
//! below which they did not.

use cupool::sim::Sim;
use cupool::{Builder, MIB};

use crate::progress::Progress;
use crate::replay::{
    Failure, MAX_SIMULATED_BYTES, Placement, Player, Settings, block_slots, simulated,
};
use crate::trace::Trace;

/// How many passes in a row each budget serves.
pub const PASSES: u32 = 50;
/// The smallest page of a GPU, and so the step between budgets.
const PAGE_BYTES: u64 = 2 * MIB;
/// The driver's calls that get, map or give back memory.
const MEMORY_CALLS: [&str; 7] = [
    "reserve_addresses",
    "free_addresses",
    "create_page",
    "release_page",
    "map",
    "set_access",
    "unmap",
];

/// The sizes of a pool's tables, as `Builder`'s methods of the same names take them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Capacities {
    pub blocks: u32,
    pub lanes: u32,
    pub pages: u32,
}

/// What a pool had the driver do in one pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DriverWork {
    /// Pages mapped into views.
    pub page_moves: u64,
    /// Calls that get, map or give back memory.
    pub calls: u64,
}

/// A budget, and what the passes within it cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// Its size.
    pub bytes: u64,
    /// The first pass, from an empty pool.
    pub cold: DriverWork,
    /// The last pass.
    pub warm: DriverWork,
    /// The last pass that called the driver for memory, counted from 1.
    pub last_busy_pass: u32,
}

/// What a trace needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    /// The smallest budget within which a growing pool serves it.
    pub smallest: Budget,
    /// The smallest within which no page moves.
    pub no_moves: Budget,
    /// The smallest within which a fixed pool serves it.
    pub fixed: Budget,
    /// Capacities with room to spare, with which all three budgets hold.
    pub capacities: Capacities,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Completes,
    NoMoves,
    Fixed,
}

struct Search<'a> {
    trace: &'a Trace,
    progress: &'a Progress,
}

/// Searches for the budgets and the capacities.
pub fn fit(trace: &Trace, progress: &Progress) -> Result<Fit, Failure> {
    let search = Search { trace, progress };
    let floor_bytes = trace.peak_needed_bytes.max(1).next_multiple_of(PAGE_BYTES);
    let smallest = search.budget(Goal::Completes, floor_bytes)?;
    let no_moves = search.budget(Goal::NoMoves, smallest.bytes)?;
    let fixed = search.budget(Goal::Fixed, floor_bytes)?;
    let capacities = search.capacities([
        (Goal::Completes, smallest.bytes),
        (Goal::NoMoves, no_moves.bytes),
        (Goal::Fixed, fixed.bytes),
    ])?;
    Ok(Fit { smallest, no_moves, fixed, capacities })
}

impl Search<'_> {
    fn builder(&self, goal: Goal, budget_bytes: u64) -> Builder<Sim> {
        let settings = Settings::with_budget(Some(budget_bytes));
        let builder = settings.builder(&simulated(self.trace, settings), self.trace);
        if goal == Goal::Fixed { builder.fixed() } else { builder }
    }

    /// Plays the passes on one pool. Gives `None` as soon as a page moves, if none may.
    fn play(
        &self,
        goal: Goal,
        builder: Builder<Sim>,
        passes: u32,
    ) -> Result<Option<Budget>, Failure> {
        let pool = builder.build()?;
        let mut player = Player::new(&pool, self.trace)?;
        let mut budget = Budget { bytes: pool.stats().budget_bytes, ..Budget::default() };
        let so_far = || DriverWork {
            page_moves: pool.stats().page_moves,
            calls: MEMORY_CALLS.iter().map(|call| pool.driver().calls(call)).sum(),
        };
        for pass in 1..=passes {
            let size = cupool::Bytes(budget.bytes);
            self.progress.stage(format!("trying a budget of {size}, pass {pass}"));
            let before = so_far();
            player.pass(&mut (), self.progress)?;
            let DriverWork { page_moves, calls } = so_far();
            if goal == Goal::NoMoves && page_moves > 0 {
                return Ok(None);
            }
            budget.warm = DriverWork {
                page_moves: page_moves - before.page_moves,
                calls: calls - before.calls,
            };
            if pass == 1 {
                budget.cold = budget.warm;
            }
            if budget.warm.calls > 0 {
                budget.last_busy_pass = pass;
            }
        }
        Ok(Some(budget))
    }

    /// Says what the passes cost, if they meet the goal. Unless this is the last try, running out is
    /// only a no.
    fn attempt(
        &self,
        goal: Goal,
        builder: Builder<Sim>,
        passes: u32,
        is_last: bool,
    ) -> Result<Option<Budget>, Failure> {
        match self.play(goal, builder, passes) {
            Err(failure) if failure.ran_out() && !is_last => Ok(None),
            Ok(None) if is_last => {
                Err(cupool::Error::Invalid("no setting was found that avoids page moves").into())
            }
            outcome => outcome,
        }
    }

    /// Most budgets that fail do so in the first two passes, so those bring the search close, and few
    /// budgets are played to the end.
    fn budget(&self, goal: Goal, floor_bytes: u64) -> Result<Budget, Failure> {
        let close = self.climb(goal, floor_bytes, 2)?;
        self.climb(goal, close.bytes, PASSES)
    }

    /// Climbs from `floor_bytes` in widening steps, and then halves the last step.
    fn climb(&self, goal: Goal, floor_bytes: u64, passes: u32) -> Result<Budget, Failure> {
        let attempt = |pages: u64| {
            let bytes = pages * PAGE_BYTES;
            self.attempt(goal, self.builder(goal, bytes), passes, bytes > MAX_SIMULATED_BYTES / 2)
        };
        let floor = floor_bytes / PAGE_BYTES;
        let (mut fails, mut holds) = (floor - 1, floor);
        let mut found = loop {
            match attempt(holds)? {
                Some(budget) => break budget,
                None => (fails, holds) = (holds, holds + 1 + (holds - floor) / 2),
            }
        };
        while holds - fails > 1 {
            let middle = fails.midpoint(holds);
            match attempt(middle)? {
                Some(budget) => (holds, found) = (middle, budget),
                None => fails = middle,
            }
        }
        Ok(found)
    }

    /// Starts from what the trace is seen to use, and doubles until every goal is still met.
    fn capacities(&self, goals: [(Goal, u64); 3]) -> Result<Capacities, Failure> {
        const MAX_DOUBLINGS: u32 = 8;
        let mut pages = 1;
        self.progress.stage("counting pages");
        for (goal, bytes) in goals {
            let placement =
                Placement::of(self.trace, self.builder(goal, bytes), &[], self.progress)?;
            pages = pages.max(placement.peak_pages as u32);
        }
        let mut found = Capacities {
            blocks: (block_slots(self.trace) as u32).next_power_of_two(),
            lanes: (2 * self.trace.streams.len() as u32).max(8).next_power_of_two(),
            pages: (2 * pages).max(256).next_power_of_two(),
        };
        let mut doublings = 0;
        'search: loop {
            for (goal, bytes) in goals {
                let Capacities { blocks, lanes, pages } = found;
                let builder = self.builder(goal, bytes).blocks(blocks).lanes(lanes).pages(pages);
                if self.attempt(goal, builder, PASSES, doublings == MAX_DOUBLINGS)?.is_none() {
                    (found.blocks, found.pages, doublings) = (2 * blocks, 2 * pages, doublings + 1);
                    continue 'search;
                }
            }
            return Ok(found);
        }
    }
}
