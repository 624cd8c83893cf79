//! What the pool promises on the eight recorded workloads, checked on the simulated device.

use std::collections::VecDeque;
use std::sync::LazyLock;

use cupool::sim::{Gate, Sim};
use cupool::{Builder, MIB, Pool, Stats};
use cupool_cli::progress::Progress;
use cupool_cli::replay::{Failure, Held, Observer, Player, Settings, simulated};
use cupool_cli::trace::Trace;

const PAGE: u64 = 2 * MIB;

/// Each trace, with the tightest budget at which any peer completes it, in percent of its peak.
const BEST_PEERS: [(&str, u64); 8] = [
    ("bert-serve-1", 110),
    ("four-streams-1", 105),
    ("gpt2-train-1", 101),
    ("llm-continuous-1", 107),
    ("llm-generate-1", 101),
    ("lora-train-1", 102),
    ("moe-generate-1", 104),
    ("resnet-serve-1", 102),
];

struct Workload {
    name: &'static str,
    best_peer_percent: u64,
    trace: Trace,
}

static WORKLOADS: LazyLock<[Workload; 8]> = LazyLock::new(|| {
    BEST_PEERS.map(|(name, best_peer_percent)| {
        let trace = Trace::open(format!("../benches/traces/{name}.csv.gz")).unwrap();
        Workload { name, best_peer_percent, trace }
    })
});

/// A pool that is playing a workload.
struct Run {
    name: &'static str,
    pool: Pool<Sim>,
    player: Player<'static, Sim>,
}

impl Workload {
    /// Default settings, with a budget in percent of the peak of live bytes.
    fn builder(&self, percent: Option<u64>) -> Builder<Sim> {
        let settings = Settings::with_budget(percent.map(|n| self.trace.peak_live_bytes * n / 100));
        settings.builder(&simulated(&self.trace, settings), &self.trace)
    }

    fn start(&'static self, builder: Builder<Sim>) -> Run {
        let pool = builder.build().unwrap();
        Run { name: self.name, player: Player::new(&pool, &self.trace).unwrap(), pool }
    }

    fn growing(&'static self, percent: Option<u64>) -> Run {
        self.start(self.builder(percent))
    }

    /// What it reserves in twenty passes with no budget, over its peak of live bytes.
    fn footprint(&'static self) -> f64 {
        self.growing(None).passes(20).peak_reserved_bytes as f64 / self.trace.peak_live_bytes as f64
    }

    /// The smallest budget, in whole pages, within which its first pass completes.
    fn smallest_budget(&self) -> u64 {
        let completes = |&bytes: &u64| {
            let pool = self.builder(None).budget(bytes).build().unwrap();
            Player::new(&pool, &self.trace).unwrap().pass(&mut (), &Progress::default()).is_ok()
        };
        (self.trace.peak_live_bytes.div_ceil(PAGE)..)
            .map(|pages| pages * PAGE)
            .find(completes)
            .unwrap()
    }

    /// 24 rounds of it whose sizes never repeat.
    fn fresh(&self) -> &'static Self {
        Box::leak(Box::new(Self { trace: self.trace.fresh(), ..*self }))
    }

    fn is_single_stream(&self) -> bool {
        self.trace.streams.len() == 1
    }
}

impl Run {
    #[track_caller]
    fn pass(&mut self) -> Stats {
        if let Err(failure) = self.player.pass(&mut (), &Progress::default()) {
            panic!("{}: {failure}", self.name);
        }
        self.pool.driver().assert_clean();
        self.pool.stats()
    }

    #[track_caller]
    fn passes(&mut self, count: usize) -> Stats {
        (0..count).map(|_| self.pass()).last().unwrap()
    }

    /// What the calls for memory so far would have taken on an H200, in ms, with 2 MiB pages.
    fn driver_ms(&self) -> u64 {
        let micros = [
            ("create_page", 14),
            ("map", 36),
            ("unmap", 23),
            ("release_page", 17),
            ("reserve_addresses", 35),
            ("free_addresses", 35),
        ];
        micros.iter().map(|(call, micros)| self.pool.driver().calls(call) * micros).sum::<u64>()
            / 1000
    }

    fn memory_calls(&self) -> u64 {
        let calls = "memory reserve_addresses free_addresses create_page release_page map \
                     set_access unmap allocate free";
        calls.split(' ').map(|call| self.pool.driver().calls(call)).sum()
    }

    #[track_caller]
    fn pass_without_memory_calls(&mut self) -> Stats {
        let before = self.memory_calls();
        assert!(before > 0, "the calls are not being counted");
        let stats = self.pass();
        assert_eq!(self.memory_calls(), before, "{}", self.name);
        stats
    }
}

#[test]
fn each_completes_within_3_percent_of_its_peak_and_within_the_best_peers_budget() {
    for workload in WORKLOADS.iter() {
        workload.growing(Some(103)).pass();
        if workload.best_peer_percent < 103 {
            workload.growing(Some(workload.best_peer_percent)).pass();
        }
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn with_no_budget_the_twentieth_pass_reserves_little_more_than_is_live() {
    let ratios = WORKLOADS.each_ref().map(Workload::footprint);
    let mean = ratios.iter().product::<f64>().powf(1.0 / 8.0);
    assert!(mean <= 1.08 && ratios.iter().all(|&ratio| ratio <= 1.35), "{mean} from {ratios:?}");
}

/// Has each stream's work finish so many events after it was queued.
struct Late {
    lag: usize,
    gates: VecDeque<(usize, Gate)>,
    sim: Sim,
    events: usize,
}

impl Observer<Sim> for Late {
    fn allocated(&mut self, held: Held<'_, Sim>, _: u64) -> Result<(), Failure> {
        if self.events % 32 < 2 {
            self.gates.push_back((self.events, held.stream.hold()));
        }
        Ok(())
    }

    fn played(&mut self) {
        self.events += 1;
        while self.gates.front().is_some_and(|(queued, _)| queued + self.lag < self.events) {
            self.gates.pop_front();
            self.sim.run_unheld();
        }
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn four_streams_that_run_late_level_off_below_their_own_peaks_and_never_wait_for_each_other() {
    let workload = WORKLOADS.iter().find(|workload| !workload.is_single_stream()).unwrap();
    let mut run = workload.growing(None);
    let mut late =
        Late { lag: 2048, gates: VecDeque::new(), sim: run.pool.driver().clone(), events: 0 };
    let [early, last] = [(); 2].map(|()| {
        (0..60).for_each(|_| _ = run.player.pass(&mut late, &Progress::default()).unwrap());
        run.pool.stats()
    });
    assert!(
        last.reserved_bytes
            < run.player.lanes().iter().map(|it| it.stats().peak_requested_bytes).sum(),
        "{last:?}"
    );
    assert!(last.reserved_bytes <= early.reserved_bytes / 10 * 11, "{early:?}, then {last:?}");
    assert_eq!(late.sim.calls("wait_event"), 0);
}

#[test]
fn a_fixed_pool_never_asks_the_driver_for_memory() {
    for workload in WORKLOADS.iter() {
        let percent = if workload.is_single_stream() { 150 } else { 250 };
        workload.start(workload.builder(Some(percent)).fixed()).pass_without_memory_calls();
    }
}

#[test]
fn with_a_roomy_budget_one_stream_gets_no_view_and_its_second_pass_never_misses() {
    for workload in WORKLOADS.iter().filter(|workload| workload.is_single_stream()) {
        let mut run = workload.growing(Some(200));
        let misses = run.pass().misses;
        let stats = run.pass_without_memory_calls();
        assert_eq!((stats.page_moves, stats.misses), (0, misses), "{}", workload.name);
    }
}

#[test]
fn a_pool_that_is_frozen_after_one_pass_serves_the_next_with_no_more_memory() {
    for (workload, percent) in WORKLOADS.iter().flat_map(|it| [(it, None), (it, Some(103))]) {
        let mut run = workload.growing(percent);
        let growths = run.pass().growths;
        run.pool.freeze().unwrap();
        assert_eq!(run.pass().growths, growths);
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn work_that_repeats_stops_calling_the_driver_and_can_then_be_frozen() {
    for (workload, percent) in WORKLOADS.iter().flat_map(|it| [(it, None), (it, Some(103))]) {
        let mut run = workload.growing(percent);
        run.passes(10);
        (0..5).for_each(|_| _ = run.pass_without_memory_calls());
        run.pool.freeze().unwrap();
        (0..5).for_each(|_| _ = run.pass_without_memory_calls());
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn each_completes_300_passes_within_3_percent_and_within_1_percent_of_its_smallest_budget() {
    for workload in WORKLOADS.iter() {
        let tightest = workload.builder(None).budget(workload.smallest_budget() / 100 * 101);
        for mut run in [workload.growing(Some(103)), workload.start(tightest)] {
            let [early, late] = [20, 280].map(|count| run.passes(count));
            let sizes = |it: Stats| (it.address_bytes, it.pages_used, it.page_moves);
            assert_eq!(sizes(early), sizes(late), "{}", workload.name);
            assert!(late.slots_used <= early.slots_used * 5 / 4, "{}", workload.name);
        }
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn traffic_that_never_repeats_maps_few_pages() {
    let mut total_ms = 0;
    for workload in WORKLOADS.iter() {
        let mut run = workload.fresh().growing(Some(103));
        let pages = run.pass().page_moves;
        assert!(pages <= 15_000, "{}: {pages} pages", workload.name);
        total_ms += run.driver_ms();
    }
    assert!(total_ms < 3500, "{total_ms} ms");
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn lanes_that_keep_their_memory_hold_little_more_than_their_own_peaks() {
    let workload = WORKLOADS.iter().find(|it| !it.is_single_stream()).unwrap().fresh();
    let mut run = workload.start(workload.builder(Some(800)).take_from_lanes(false));
    let reserved_bytes = run.pass().peak_reserved_bytes;
    let peaks = run.player.lanes().iter().map(|lane| lane.stats().peak_requested_bytes);
    let ratio = reserved_bytes as f64 / peaks.sum::<u64>() as f64;
    assert!(ratio <= 1.35, "{ratio}");
}

#[test]
fn a_server_with_hundreds_of_caches_completes_within_5_percent() {
    let trace = Trace::open("tests/samples/many-kv-caches.csv.gz").unwrap();
    let workload =
        Box::leak(Box::new(Workload { name: "many-kv-caches", best_peer_percent: 0, trace }));
    workload.growing(Some(105)).passes(3);
}
