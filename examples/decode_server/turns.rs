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
/// its addresses, its graphs and its cached prefixes.
pub fn by_sleeping<D: Launcher + Addressable>(
    machine: &Machine<D>,
    workload: &Workload,
    settings: Settings,
) -> Result<Run> {
    let load = |weights| -> Result<_> {
        // Pinning memory is slow, so each model has its place on the host from the start.
        let on_host = machine.pinned.child("sleeping model", settings.pool_bytes()).fixed();
        let on_host = on_host.build()?.lane(&machine.compute)?;
        let mut engine = Engine::load(machine, weights, settings)?;
        engine.capture()?;
        engine.pool.sleep(Some(&on_host))?;
        Ok((engine, on_host))
    };
    let mut models = [load(&workload.models[0])?, load(&workload.models[1])?];

    let mut run = Run::default();
    for requests in &workload.turns {
        let [(engine, on_host), (other, _)] = &mut models;
        run.time("wake", || engine.pool.wake())?;
        let both = other.pool.wake();
        ensure!(matches!(both, Err(Error::OutOfMemory(_))), "waking both models gave {both:?}");
        let total = machine.gpu.total_stats()?;
        ensure!(total.sleeping_bytes == total.reserved_bytes, "the models hold {total:?}");
        run.serve(|counts| engine.serve(requests, counts))?;
        run.time("sleep", || engine.pool.sleep(Some(on_host)))?;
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
