//! Two ways for two models to take turns on a budget that fits one.

use anyhow::{Result, ensure};
use cupool::Error;
use cupool::driver::{Addressable, Launcher};
use cupool::half::bf16;

use crate::engine::{Engine, Settings};
use crate::machine::Machine;
use crate::report::Run;
use crate::requests::Request;

pub struct Workload {
    /// Each model's weights.
    pub models: [Vec<bf16>; 2],
    /// The even turns are for the first model, and the odd ones for the second.
    pub turns: Vec<Vec<Request>>,
}

/// Each model is loaded and captured once. Between its turns it sleeps in pinned memory, and keeps
/// its addresses, its graphs and its cached prefixes. A switch copies out only the KV blocks that the turn has written.
pub fn by_switching<D: Launcher + Addressable>(
    machine: &Machine<D>,
    workload: &Workload,
    settings: Settings,
) -> Result<Run> {
    let on_host = machine.pinned.lane(&machine.compute)?;
    let load = |weights| -> Result<_> {
        let mut engine = Engine::load(machine, weights, settings)?;
        engine.capture()?;
        engine.pool.keep_backup(&on_host)?;
        Ok(engine)
    };
    let first = load(&workload.models[0])?;
    first.pool.sleep(Some(&on_host))?;
    let mut models = [first, load(&workload.models[1])?];

    let mut run = Run::default();
    for requests in &workload.turns {
        let [engine, other] = &mut models;
        // With overlap, the first step is queued behind copies that are still running. Dropping a `Waking` waits for them.
        let switch = || other.pool.switch_to(&engine.pool, Some(&on_host));
        let _waking = run.time("switch", || switch().map(|it| settings.overlap.then_some(it)))?;
        let both = other.pool.wake();
        ensure!(matches!(both, Err(Error::OutOfMemory(_))), "waking both models gave {both:?}");
        run.serve(|counts| engine.serve(requests, counts))?;
        models.swap(0, 1);
    }
    Ok(run)
}

/// A model is loaded and captured afresh for each turn.
pub fn by_loading<D: Launcher + Addressable>(
    machine: &Machine<D>,
    workload: &Workload,
    settings: Settings,
) -> Result<Run> {
    let mut run = Run::default();
    for (requests, weights) in workload.turns.iter().zip(workload.models.iter().cycle()) {
        let mut engine = run.time("load", || Engine::load(machine, weights, settings))?;
        run.time("capture", || engine.capture())?;
        run.serve(|counts| engine.serve(requests, counts))?;
        run.time("drop", || drop(engine));
    }
    Ok(run)
}
