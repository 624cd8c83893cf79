//! The recorded workloads under the frameworks' rules. These count, and do not time.

use cupool::sim::Sim;
use cupool_capi::Settings;
use cupool_capi::ffi::Config;
use cupool_cli::trace::{Action, Trace};
use cupool_python::FrameworkPool;
use cupool_testkit::frameworks::rig::{PAGED, source};

const SINGLE_STREAM: [&str; 7] = [
    "bert-serve",
    "gpt2-train",
    "llm-continuous",
    "llm-generate",
    "lora-train",
    "moe-generate",
    "resnet-serve",
];

const ROUNDS: u64 = Trace::FRESH_ROUNDS;

fn recorded(name: &str) -> Trace {
    Trace::open(format!("../benches/traces/{name}-1.csv.gz")).unwrap()
}

fn repeated(name: &str) -> Trace {
    recorded(name).varied((0..ROUNDS).map(|_| 1.0))
}

fn fresh(name: &str) -> Trace {
    recorded(name).fresh()
}

struct Outcome {
    /// Peak reserved over peak live bytes.
    footprint: f64,
    /// The pages mapped in the second half of the trace.
    late_maps: u64,
    device_waits: u64,
}

/// Plays a trace with default settings, and a budget in percent of its peak. Every request must succeed.
fn play(trace: &Trace, percent: Option<u64>) -> Outcome {
    let budget_bytes = percent.map_or(0, |it| trace.peak_live_bytes * it / 100) as usize;
    // SAFETY: it has no name.
    let settings = unsafe { Settings::read(&Config { budget_bytes, ..Config::default() }) };
    let sim = Sim::new(80 << 30);
    let pool =
        FrameworkPool::for_pytorch(sim.clone(), &settings.unwrap(), None, source(&sim).unwrap())
            .unwrap();
    let streams: Vec<_> = trace.streams.iter().map(|_| sim.stream()).collect();
    let mut addresses = vec![0; trace.max_live_blocks];
    let (first, second) = trace.events.split_at(trace.events.len() / 2);
    let [early_maps, maps] = [first, second].map(|half| {
        for event in half {
            let (address, stream) =
                (&mut addresses[event.block as usize], &streams[usize::from(event.stream)]);
            match event.action {
                Action::Allocate => {
                    // SAFETY: the stream is borrowed.
                    *address =
                        unsafe { pool.alloc_routed(event.bytes as usize, stream.raw().0, PAGED) }
                            .unwrap();
                }
                Action::Free => pool.free(*address).unwrap(),
            }
        }
        sim.calls("map")
    });
    sim.assert_clean();
    Outcome {
        footprint: pool.stats().unwrap().peak_reserved_bytes as f64 / trace.peak_live_bytes as f64,
        late_maps: maps - early_maps,
        device_waits: sim.calls("synchronize_device"),
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn one_stream_within_2_percent_never_waits_and_stops_mapping_once_its_work_repeats() {
    for name in SINGLE_STREAM {
        let Outcome { late_maps, device_waits, .. } = play(&repeated(name), Some(102));
        assert_eq!((late_maps, device_waits), (0, 0), "{name}");
        assert_eq!(play(&fresh(name), Some(102)).device_waits, 0, "{name}");
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn four_streams_complete_every_round_within_2_percent() {
    for trace in [repeated("four-streams"), fresh("four-streams")] {
        let Outcome { late_maps, device_waits, .. } = play(&trace, Some(102));
        assert!(late_maps <= 6000 * ROUNDS / 2, "{late_maps} pages");
        assert!(device_waits <= 30 * ROUNDS, "{device_waits} waits");
    }
}

/// Their own peaks add up to 2.84 times the live bytes, and PyTorch's expandable segments hold 3.60.
#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn four_streams_with_no_budget_hold_no_more_than_expandable_segments() {
    for trace in [repeated("four-streams"), fresh("four-streams")] {
        let Outcome { footprint, device_waits, .. } = play(&trace, None);
        assert!(footprint <= 3.6 && device_waits == 0, "{footprint}, {device_waits} waits");
    }
}
