//! A server with three models on one card, whose load shifts from one model to the next.
//!
//! Each model is a child pool. The server runs twice on the same traffic: with the card split three ways, and
//! with a floor for each model and the rest shared. No allocation for a request ever waits for the driver, since
//! the parent is fixed and the KV cache is resized between steps.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cupool::slab::Batch;
use cupool::{Buffer, Driver, Error, Lane, MIB, Pool, ResizableSlab, Slab};

const CARD_BYTES: u64 = 6144 * MIB;
const KV_BLOCK_BYTES: u64 = MIB;
const STEPS: u32 = 3000;
/// A request that has waited so many steps for memory is lost.
const PATIENCE: u32 = 20;

/// A model's name, its weights and its part of a card that is split, in MiB.
const MODELS: [(&str, u64, u64); 3] =
    [("llm", 2048, 3584), ("embedder", 256, 1024), ("speech", 512, 1536)];
/// What a model's floor has beyond its weights, so that it can always serve one request.
const FLOOR_MIB: u64 = 128;

struct Request {
    arrival: u32,
    mib: u32,
    steps: u32,
}

/// What a running request holds. Dropping it frees the memory.
#[allow(dead_code, reason = "the memory is only held")]
enum Held<D: Driver> {
    State(Buffer<u8, D>),
    KvBlocks(Batch),
}

struct Model<D: Driver> {
    lane: Lane<D>,
    _weights: Buffer<u8, D>,
    /// Only the LLM has one.
    kv_cache: Option<ResizableSlab<u8, D>>,
    waiting: VecDeque<Request>,
    /// Each request's memory, and the step at which the request ends.
    running: Vec<(Held<D>, u32)>,
    lost: u32,
}

impl<D: Driver> Model<D> {
    fn load(pool: &Pool<D>, stream: &Arc<D::Stream>, weights_mib: u64) -> Result<Self> {
        let lane = pool.lane(stream)?;
        let _weights = lane.alloc_zeros((weights_mib * MIB) as usize)?;
        let max_blocks = (CARD_BYTES / KV_BLOCK_BYTES) as u32;
        let kv_cache = (pool.name() == "llm")
            .then(|| Slab::resizable(&lane, max_blocks, KV_BLOCK_BYTES as usize))
            .transpose()?;
        Ok(Self {
            lane,
            _weights,
            kv_cache,
            waiting: VecDeque::new(),
            running: Vec::new(),
            lost: 0,
        })
    }

    /// The request path. It takes only memory that is ready: the model's own, or what another model has free.
    fn admit(&self, request: &Request) -> Result<Option<Held<D>>> {
        if let Some(cache) = &self.kv_cache {
            return Ok(cache.take_batch(request.mib).map(Held::KvBlocks));
        }
        match self.lane.alloc_ready((u64::from(request.mib) * MIB) as usize) {
            Ok(mut state) => {
                state.zero(self.lane.stream()).map(|()| Ok(Some(Held::State(state))))?
            }
            Err(Error::OutOfMemory(_)) => Ok(None),
            Err(other) => Err(other.into()),
        }
    }

    fn step(&mut self, now: u32) -> Result<()> {
        self.running.retain(|&(_, end)| end > now);
        while let Some(request) = self.waiting.front() {
            match self.admit(request)? {
                Some(held) => self.running.push((held, now + request.steps)),
                None if now > request.arrival + PATIENCE => self.lost += 1,
                None => break,
            }
            self.waiting.pop_front();
        }
        Ok(())
    }

    /// Fits the KV cache to the requests that are running or next in line. This maps and unmaps pages, so a real
    /// server calls it from a thread of its own.
    fn keep_house(&self) -> Result<()> {
        let Some(cache) = &self.kv_cache else { return Ok(()) };
        let wanted = self.waiting.iter().take(2).map(|request| request.mib).sum();
        cache.trim(wanted)?;
        match cache.reserve(wanted) {
            Ok(()) | Err(Error::OutOfMemory(_)) => Ok(()),
            Err(other) => Err(other.into()),
        }
    }
}

/// Serves the traffic, and returns the share of the requests that were lost, in percent.
fn serve<D: Driver>(
    driver: D,
    stream: impl Fn() -> Result<Arc<D::Stream>>,
    shares: bool,
) -> Result<f64> {
    let card = Pool::builder(driver).budget(CARD_BYTES).fixed().build()?;
    let mut models = Vec::new();
    for (name, weights_mib, split_mib) in MODELS {
        let child = match shares {
            true => card.child(name, CARD_BYTES).floor((weights_mib + FLOOR_MIB) * MIB),
            false => card.child(name, split_mib * MIB),
        };
        models.push(Model::load(&child.build()?, &stream()?, weights_mib)?);
    }
    let (mut random, mut requests) = (fastrand::Rng::with_seed(1), 0);
    for now in 0..STEPS {
        for (turn, model) in (0..).zip(&mut models) {
            // Each model is busy for a third of the time.
            if random.f32() < if now * 3 / STEPS == turn { 0.5 } else { 0.02 } {
                let (mib, steps) = (random.u32(16..96), random.u32(20..140));
                model.waiting.push_back(Request { arrival: now, mib, steps });
                requests += 1;
            }
            model.step(now)?;
            model.keep_house()?;
        }
    }
    Ok(100.0 * f64::from(models.iter().map(|model| model.lost).sum::<u32>()) / f64::from(requests))
}

fn compare<D: Driver>(driver: D, stream: impl Fn() -> Result<Arc<D::Stream>>) -> Result<()> {
    let (split, shared) = (serve(driver.clone(), &stream, false)?, serve(driver, &stream, true)?);
    println!("Requests lost: {split:.1}% with the card split, and {shared:.1}% with floors.");
    ensure!(shared < split / 2.0, "sharing the card did not help");
    Ok(())
}

fn main() -> Result<()> {
    let context = cupool::context(0)?;
    compare(cupool::Cuda::new(&context)?, || Ok(context.new_stream()?))
}

#[test]
fn floors_lose_fewer_requests_than_a_split() -> Result<()> {
    let sim = cupool::sim::Sim::new(CARD_BYTES);
    compare(sim.clone(), || Ok(sim.stream()))
}
