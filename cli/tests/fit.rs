//! Replays bear out what `cupool fit` prints.

#[expect(dead_code, reason = "these tests write no file")]
mod common;

use common::{cupool, json};
use cupool::{MIB, Pool};
use cupool_cli::progress::Progress;
use cupool_cli::replay::{self, Player, Settings};
use cupool_cli::trace::Trace;
use serde_json::Value;

/// The report of a replay, unless it runs out.
fn replay(file: &str, budget_bytes: u64, passes: u32) -> Option<Value> {
    let [budget, passes] = [budget_bytes, passes.into()].map(|number| number.to_string());
    let ran = cupool(&["replay", file, "--budget", &budget, "--passes", &passes, "--json"]);
    assert!(ran.code <= 1, "{}", ran.stderr);
    (ran.code == 0).then(|| serde_json::from_str(&ran.stdout).unwrap())
}

fn check(file: &str) -> Value {
    let fit = json(&["fit", file]);
    let figure = |key: &str| fit[key].as_u64().unwrap();
    let (min, no_move) = (figure("min_budget_bytes"), figure("no_move_budget_bytes"));
    assert!(figure("peak_with_graphs_bytes") <= min && min <= no_move, "{fit}");
    assert_eq!(replay(file, min, 1).unwrap()["page_moves"], fit["page_moves_at_min_budget"]);
    let warm = replay(file, min, 50).unwrap();
    assert_eq!(warm["last_pass_page_moves"], fit["warm_page_moves_at_min_budget"], "{fit}");
    assert_eq!(replay(file, min - 1, 50), None, "{fit}");
    assert_eq!(replay(file, no_move, 50).unwrap()["page_moves"], 0, "{fit}");
    assert!(replay(file, no_move - 1, 50).is_none_or(|report| report["page_moves"] != 0), "{fit}");
    assert!(figure("driver_calls_at_min_budget") > figure("page_moves_at_min_budget"));
    assert_eq!(fit["pytorch_reserved_bytes"].is_u64(), file.ends_with("pickle"));

    let lines = fit["builder"].as_str().unwrap();
    assert!(lines.contains(&format!(".budget({} * cupool::MIB)", no_move / MIB)), "{lines}");
    let python = format!("cupool.torch.install(budget_bytes={} << 20)", no_move / MIB);
    assert_eq!(fit["python"] == python, file.ends_with("pickle"));
    let trace = Trace::open(file).unwrap();
    let [blocks, lanes, pages] = ["blocks", "lanes", "pages"].map(|key| figure(key) as u32);
    let pool = Pool::builder(replay::simulated(&trace, Settings::with_budget(None)));
    let pool = pool.budget(figure("fixed_budget_bytes")).fixed();
    let pool = pool.blocks(blocks).lanes(lanes).pages(pages).build().unwrap();
    let mut player = Player::new(&pool, &trace).unwrap();
    (0..50).for_each(|_| _ = player.pass(&mut (), &Progress::default()).unwrap());
    fit
}

#[test]
fn each_budget_of_a_sample_serves_50_passes() {
    for name in [
        "rmm-two-threads.csv",
        "torch-whole.pickle",
        "torch-truncated.pickle",
        "torch-graph.pickle",
    ] {
        check(&format!("tests/samples/{name}"));
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn each_budget_of_a_recorded_workload_serves_50_passes_and_a_little_more_stops_its_page_moves() {
    let files = std::fs::read_dir("../benches/traces").unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|it| it == "gz")).collect();
    assert_eq!(files.len(), 8);
    for file in files {
        let (file, fit) = (file.to_str().unwrap(), check(file.to_str().unwrap()));
        // With only a page or two to spare, the small heap is moved in every pass, and so are the views.
        if fit["warm_driver_calls_at_min_budget"] != 0 {
            let budget_bytes = fit["min_budget_bytes"].as_u64().unwrap() / 1000 * 1002;
            assert_eq!(replay(file, budget_bytes, 50).unwrap()["last_pass_page_moves"], 0, "{fit}");
        }
    }
}

#[test]
#[cfg_attr(debug_assertions, ignore = "takes minutes without --release")]
fn a_budget_within_which_pages_never_settle_is_reported_as_such() {
    let fit = check("tests/samples/many-kv-caches.csv.gz");
    assert!(fit["warm_driver_calls_at_min_budget"].as_u64() > Some(0), "{fit}");
    assert_eq!(fit["last_busy_pass_at_min_budget"], 50);
}
