//! What is measured on a trace, for any contestant. peers/replay.hpp mirrors it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;
use crate::contestants::Contestant;
use crate::device::{Device, MOST_THREADS, Stream};
use crate::player::{Player, median, nanoseconds_since};
use crate::report::row;
use crate::workload::Workload;

const WARM_UP_PASSES: usize = 2;
/// The passes between the cold one and those whose times are given as warm.
const SETTLING_PASSES: usize = 5;
/// The passes after which a footprint is taken, and the warm ones that are timed within a budget.
const FOOTPRINT_PASSES: usize = 20;
const BUDGET_PASSES: usize = 9;
const LEGACY_PASSES: usize = 3;
/// The numbers of threads that replay at once.
pub const THREAD_COUNTS: [usize; 3] = [1, 4, MOST_THREADS];
/// The warm-up is this times the number of threads, because the pool must first grow by one peak for each thread.
const THREAD_WARM_UP: Duration = Duration::from_millis(200);
/// The budget of the tight pass, over the trace's peak live bytes.
const TIGHT_BUDGET: f64 = 1.03;

/// One contestant on one trace.
pub struct Match<'a, C: Contestant> {
    /// Where it runs.
    pub device: &'a C::Device,
    /// What it replays.
    pub workload: &'a Workload,
}

/// Runs each of `workers` on a thread of its own, telling all when to start counting, and sums
/// their rates. Returns millions of operations a second.
pub fn total_rate<W: FnOnce(Instant) -> Result<f64> + Send>(
    warm_up: Duration,
    workers: impl IntoIterator<Item = W>,
) -> Result<f64> {
    let from = Instant::now() + warm_up;
    std::thread::scope(|scope| {
        let threads: Vec<_> = workers.into_iter().map(|w| scope.spawn(move || w(from))).collect();
        threads.into_iter().map(|t| Ok(t.join().map_err(|_| "a thread panicked")?? * 1e3)).sum()
    })
}

impl<'a, C: Contestant> Match<'a, C> {
    fn row(&self, measure: &str, value: f64) {
        row(measure, C::NAME, &self.workload.name, value);
    }

    fn tail(&self, measure: &str, mut times: Vec<f64>) {
        times.sort_unstable_by(f64::total_cmp);
        self.row(&format!("{measure}-p999"), times[times.len() * 999 / 1000]);
        self.row(&format!("{measure}-max"), times[times.len() - 1]);
    }

    fn streams(&self) -> &'a [Arc<Stream<C::Device>>] {
        &self.device.streams()[..self.workload.streams]
    }

    fn player(
        &self,
        contestant: &C,
        streams: &[Arc<Stream<C::Device>>],
    ) -> Result<Player<'a, C::Allocator>> {
        Ok(Player::new(contestant.allocator(streams)?, self.workload))
    }

    /// The cold pass, the warm passes and their tails.
    pub fn traces(&self) -> Result {
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, self.streams())?;
        self.tail("cold", player.time_each(|_| Ok(()))?);
        median(SETTLING_PASSES, || player.pass())?;
        self.row("warm", median(C::TIMED_PASSES, || player.pass())?);
        self.tail("warm", player.time_each(|_| Ok(()))?);
        self.tail("busy", player.time_each(|index| self.device.keep_busy(&self.streams()[index]))?);
        self.device.synchronize()
    }

    /// One round of the warm passes alone. The report takes the median of a contestant's rounds.
    pub fn warm(&self) -> Result {
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, self.streams())?;
        median(1 + SETTLING_PASSES, || player.pass())?;
        self.row("warm", median(C::TIMED_PASSES, || player.pass())?);
        Ok(())
    }

    /// A generated load's cold pass and its worst call, its warm passes, and what they hold.
    pub fn loads(&self) -> Result {
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, self.streams())?;
        let times = player.time_each(|_| Ok(()))?;
        self.row("load-cold", times.iter().sum::<f64>() / 1e6);
        self.row("load-max", times.into_iter().fold(0.0, f64::max) / 1e6);
        median(SETTLING_PASSES, || player.pass())?;
        self.row("load-warm", median(C::TIMED_PASSES, || player.pass())?);
        drop((player, contestant));
        self.held_after("load-footprint", FOOTPRINT_PASSES, |player| player.pass().map(drop))
    }

    /// What it holds after many passes from empty: with idle streams, and if the trace has several,
    /// with streams that run late.
    pub fn footprint(&self) -> Result {
        self.held_after("footprint", FOOTPRINT_PASSES, |player| player.pass().map(drop))?;
        if self.workload.streams > 1 {
            let keep_late = |index: usize| self.device.keep_late(&self.streams()[index]);
            self.held_after("footprint-busy", FOOTPRINT_PASSES, |player| {
                player.time_each(keep_late).map(drop)
            })?;
        }
        Ok(())
    }

    /// One pass of traffic that never repeats, from empty and with no budget.
    pub fn fresh(&self) -> Result {
        self.held_after("fresh-footprint", 1, |player| {
            player.pass().map(|time| self.row("fresh", time))
        })
    }

    /// The same within the budget that PyTorch needs for the trace.
    pub fn fresh_budget(&self) -> Result {
        let contestant = C::open(self.device, Some(self.workload.torch_budget_bytes))?;
        self.row("fresh-budget", self.player(&contestant, self.streams())?.pass()?);
        Ok(())
    }

    fn held_after(
        &self,
        measure: &str,
        passes: usize,
        pass: impl Fn(&mut Player<'a, C::Allocator>) -> Result,
    ) -> Result {
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, self.streams())?;
        (0..passes).try_for_each(|_| pass(&mut player))?;
        self.device.synchronize()?;
        self.row(
            measure,
            contestant.peak_reserved_bytes()? as f64 / self.workload.peak_live_bytes as f64,
        );
        Ok(())
    }

    /// The tail with every free on another thread.
    pub fn foreign(&self) -> Result {
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, self.streams())?;
        for _ in 0..WARM_UP_PASSES {
            player.time_each_dropping_elsewhere()?;
        }
        self.tail("foreign", player.time_each_dropping_elsewhere()?);
        Ok(())
    }

    /// Warm passes with the trace's first stream on the legacy default stream.
    pub fn legacy(&self) -> Result {
        let mut streams = self.streams().to_vec();
        streams[0] = self.device.legacy_stream();
        let contestant = C::open(self.device, None)?;
        let mut player = self.player(&contestant, &streams)?;
        median(WARM_UP_PASSES, || player.pass())?;
        self.row("legacy", median(LEGACY_PASSES, || player.pass())?);
        Ok(())
    }

    /// Start-up and one pass, and then warm passes, within the budget that PyTorch needs and within a tight one.
    pub fn budget(&self) -> Result {
        let tight_bytes = (self.workload.peak_live_bytes as f64 * TIGHT_BUDGET) as u64;
        let roomy = self.within("budget-torch", self.workload.torch_budget_bytes);
        self.within("budget-tight", tight_bytes).and(roomy)
    }

    fn within(&self, measure: &str, budget_bytes: u64) -> Result {
        let start = Instant::now();
        let contestant = C::open(self.device, Some(budget_bytes))?;
        let mut player = self.player(&contestant, self.streams())?;
        player.pass()?;
        self.row(measure, nanoseconds_since(start) / 1e6);
        self.row(&format!("{measure}-warm"), median(BUDGET_PASSES, || player.pass())?);
        Ok(())
    }

    /// Throughput of several threads on one allocator, each replaying the trace on its own stream.
    pub fn threads(&self) -> Result {
        for count in THREAD_COUNTS {
            let contestant = C::open(self.device, None)?;
            contestant.expect_bytes(count as u64 * self.workload.peak_live_bytes)?;
            let mut players = Vec::new();
            for stream in self.device.streams()[..count].chunks(1) {
                let mut player = self.player(&contestant, stream)?;
                player.pass()?;
                players.push(player);
            }
            let workers = players.into_iter().map(|player| {
                |from| {
                    self.device.bind_to_thread()?;
                    player.rate(from)
                }
            });
            // No thread stops between the warm-up and the count, since an idle lane would lose its memory.
            let rate = total_rate(THREAD_WARM_UP * count as u32, workers)?;
            row("threads", C::NAME, &count.to_string(), rate);
        }
        Ok(())
    }
}
