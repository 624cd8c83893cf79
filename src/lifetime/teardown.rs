//! A pool's end. Memory that work or a graph may still use stays with the process.

use std::time::{Duration, Instant};

use crate::backing::Supply;
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::family::leave;
use crate::graph::Graphs;
use crate::inspect::explain;
use crate::miss::{Miss, trim};
use crate::policy::Aim;
use crate::pool::{Holdings, Locked, Origin, Shared, State};
use crate::reclaim::{Reclaimer, forget_graphs};
use crate::sync::{Counted, Teardown, lock, pause};

/// The driver reports a destroyed graph from a thread of its own, mostly within 0.1 ms.
const GRAPH_PATIENCE: Duration =
    Duration::from_millis(if cfg!(any(loom, fuzzing)) { 0 } else { 50 });

/// What a teardown could not give back.
enum Left {
    Nothing,
    /// What graphs that outlive the pool use.
    GraphMemory,
    /// Memory whose work is not known to have finished.
    Anything,
}

/// Keeps the first error, and gives each step a second try, since there is no later chance.
struct Outcome(Result<(), Error>);

impl Outcome {
    fn attempt<E: Into<Error>>(&mut self, mut step: impl FnMut() -> Result<(), E>) -> bool {
        let first = step().map_err(E::into);
        self.0 = self.0.and(first);
        first.is_ok() || step().is_ok()
    }
}

impl<D: Driver> Teardown for Shared<D> {
    type Report = Result<(), Error>;

    fn tear_down(this: &Counted<Self>) -> (Self::Report, bool) {
        // Its streams and context call the driver when they are dropped, which a forked child must not do.
        match this.check_not_forked() {
            Ok(()) => (run(this), true),
            forked => (forked, false),
        }
    }
}

/// Waits for the pool's own work, and gives everything back. No handle and no buffer is left.
fn run<D: Driver>(shared: &Counted<Shared<D>>) -> Result<(), Error> {
    let mut outcome = Outcome(Ok(()));
    let scope = Scope::enter(&shared.driver).or_else(|error| {
        outcome.0 = Err(error);
        Scope::enter(&shared.driver)
    });
    let mut state = lock(&shared.state);
    let left = scope.as_ref().map_or(Left::Anything, |scope| {
        let pool = &mut Locked { shared, scope, state: &mut state, bookmark: &mut None };
        let left = release_memory(pool, &mut outcome);
        release_streams(pool, &mut outcome);
        left
    });
    let origin = std::mem::replace(&mut state.origin, Origin::Driver);
    drop(state);
    match (left, origin) {
        (Left::Nothing, Origin::Parent(share)) => leave(share, shared, true),
        (Left::GraphMemory, Origin::Parent(share)) => leave(share, shared, false),
        (Left::Nothing, origin) => drop(origin),
        // A region's bytes, or a parent's budget, must not be used again.
        (_, origin) => std::mem::forget(origin),
    }
    outcome.0
}

fn release_memory<D: Driver>(pool: &mut Locked<D>, outcome: &mut Outcome) -> Left {
    let (scope, streams, mut is_idle) = (pool.scope, &pool.shared.streams, true);
    for stream in streams.all() {
        is_idle &= outcome.attempt(|| {
            streams.finish(scope, streams.fence(stream)).or_else(|_| streams.wait_for_device(scope))
        });
    }
    is_idle &= outcome.attempt(|| pool.state.sleep.backup.finish(scope.driver()));
    let (holdings, reclaimer) = &mut Reclaimer::of(pool);
    is_idle &= outcome.attempt(|| await_graphs(holdings, reclaimer.graphs));
    let is_reclaimed = outcome.attempt(|| reclaimer.reclaim_all(holdings));
    let State { guards, memory, graphs, children, lanes, .. } = &mut *pool.state;
    is_idle &= outcome.attempt(|| guards.finish((scope, memory.own_stream())));
    outcome.0 = outcome.0.and(guards.take_overrun());
    // A child that is still listed has left memory to its own graphs.
    let holders = graphs.count() + children.all().len();
    let is_held = !children.is_empty()
        || graphs.holds_freed_blocks()
        || (graphs.count() > 0
            && (!is_reclaimed || lanes.scratch(None).iter().any(|it| lanes.heap_bytes(it.2) > 0)));
    if is_idle && !is_held {
        // SAFETY: no buffer is left, all work has been waited for, and no graph holds a block.
        let is_empty = unsafe { memory.release_all(scope, |step| _ = outcome.attempt(step)) };
        return if is_empty { Left::Nothing } else { Left::Anything };
    }
    let mut bytes = memory.budget().reserved_bytes() + memory.budget().lent_bytes();
    let is_released =
        outcome.attempt(|| release_free_memory(pool).map(|kept_bytes| bytes = kept_bytes));
    outcome.0 = outcome.0.and(Err(Error::GraphsAlive { graphs: holders, bytes }));
    if is_idle && is_released { Left::GraphMemory } else { Left::Anything }
}

fn release_streams<D: Driver>(pool: &mut Locked<D>, outcome: &mut Outcome) {
    // Streams are dropped here, since cudarc binds their context to the thread as it does so.
    pool.shared.cores().iter().for_each(|core| drop(core.bind(None)));
    let (graph_events, relay) = pool.state.graphs.relay().dismantle();
    let mut relay_stream = None;
    for mut event in pool.shared.streams.dismantle(&mut relay_stream).chain(graph_events).map(Some)
    {
        outcome.attempt(|| pool.scope.destroy_event(&mut event));
    }
    for (driver, mut event) in pool.state.stray_events.drain(..) {
        outcome.attempt(|| Scope::enter(&driver)?.destroy_event(&mut event).map_err(Error::from));
    }
    for mut stream in [pool.state.memory.take_own_stream(), relay, relay_stream] {
        outcome.attempt(|| pool.scope.destroy_stream(&mut stream));
    }
}

/// Waits for the last launches of the graphs that it owned, and gives others the time to be
/// reported. One that is destroyed may still be running on a stream that the pool does not know.
fn await_graphs<D: Driver>(holdings: &mut Holdings<D>, graphs: &mut Graphs) -> Result<(), Error> {
    let shared = holdings.shared;
    forget_graphs_while(holdings, graphs, |_| !shared.launches().is_empty())?;
    for is_last_look in [false, true] {
        let started = Instant::now();
        forget_graphs_while(holdings, graphs, |graphs| {
            graphs.count() > 0 && started.elapsed() < GRAPH_PATIENCE
        })?;
        if graphs.count() > 0 && !is_last_look {
            shared.streams.wait_for_device(holdings.scope)?;
        }
    }
    Ok(())
}

fn forget_graphs_while<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    goes_on: impl Fn(&Graphs) -> bool,
) -> Result<(), Error> {
    for round in 0.. {
        forget_graphs(holdings, graphs)?;
        if !goes_on(graphs) {
            break;
        }
        pause(round);
    }
    Ok(())
}

/// Gives the driver all that no graph uses, unless that memory is to go back to a fixed parent. Returns how
/// much the graphs keep.
fn release_free_memory<D: Driver>(pool: &mut Locked<D>) -> Result<u64, Error> {
    let is_inside = pool.shared.config.memory.is_inside;
    pool.state.memory.budget_mut().set_frozen(is_inside);
    pool.state.memory.views_mut().retire_idle(0);
    let trimmed = trim(&mut Miss::of(pool), 0, Aim::AtMost);
    pool.state.memory.run_job(pool.scope)?;
    trimmed.map_err(|it| explain(pool.shared, pool.state, it))?;
    let memory = &pool.state.memory;
    let runs = memory.unowned().runs().iter().filter(|_| memory.supply() == Supply::Nothing);
    Ok(memory.held_bytes().saturating_sub(runs.map(|run| run.end - run.start).sum()))
}
