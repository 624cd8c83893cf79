//! The command, as a user runs it.

mod common;

use common::{cupool, json, scratch};
use cupool::MIB;
use cupool_cli::progress::Progress;
use cupool_cli::replay::{self, Patterns, Settings};
use cupool_cli::trace::Trace;
use serde_json::json;

const LOG: &str = "tests/samples/rmm-two-threads.csv";
const WHOLE: &str = "tests/samples/torch-whole.pickle";
const GENERATE: &str = "../benches/traces/llm-generate-1.csv.gz";
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

#[test]
fn with_no_arguments_it_replays_the_bundled_trace_and_names_the_memory() {
    let ran = cupool(&["replay"]);
    assert_eq!((ran.code, ran.stderr.as_str()), (0, ""));
    for words in ["(bundled)", "simulated (", "peak reserved", "ns warm"] {
        assert!(ran.stdout.contains(words), "{}", ran.stdout);
    }
    let report = json(&["replay"]);
    assert_eq!(report["memory"], "simulated");
    assert!(report["events"] == 16_264 && report["page_moves"].is_u64());
    assert_eq!(report["peak_live_bytes"], 3_179_123_083_u64);
    assert!(report["peak_reserved_bytes"].as_u64().unwrap() >= 3_179_123_083);
    assert!(report["ns_per_op"].is_f64() && report["p999_ns"].is_u64());
    // Only a pool with no budget maps views while it could grow.
    assert_eq!(json(&["replay", "--budget", "8GiB"])["page_moves"], 0);
}

#[test]
fn threads_verify_on_host_and_simulated_memory() {
    for (memory, method) in [("host", "addresses and patterns"), ("simulated", "addresses")] {
        let report = json(&["replay", LOG, "--memory", memory, "--threads", "3", "--verify"]);
        assert_eq!((&report["memory"], &report["threads"]), (&json!(memory), &json!(3)));
        assert_eq!((&report["events"], &report["verified_by"]), (&json!(133), &json!(method)));
    }
}

/// The simulated device also judges the order of these fills and copies.
#[test]
fn patterns_as_on_a_gpu_survive_page_moves_and_frees_on_other_streams() {
    let crossing =
        format!("{HEADER}1,0,allocate,1,9000000,0\n1,0,free,1,9000000,7\n1,0,allocate,1,9000000,0");
    let crossing = Trace::read(crossing.as_bytes(), "log", None).unwrap();
    for trace in [Trace::open(WHOLE).unwrap(), crossing] {
        let settings = Settings::with_budget(Some(trace.peak_live_bytes / 100 * 103 + 2 * MIB));
        let sim = replay::simulated(&trace, settings);
        replay::verify(&sim, &trace, settings, Some(Patterns::Whole), &Progress::default())
            .unwrap();
        sim.assert_clean();
    }
}

#[test]
fn running_out_exits_1() {
    for (budget, cause) in [("1GiB", "out of memory"), ("1000", "too small"), ("0", "too small")] {
        let ran = cupool(&["replay", "--budget", budget, "--json"]);
        assert!(ran.code == 1 && ran.stderr.contains(cause), "{}", ran.stderr);
        let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
        assert!(report["error"].as_str().unwrap().contains(cause));
    }
    assert_eq!(json(&["replay", LOG, "--budget", "1.5 GiB"])["budget_bytes"], 3_u64 << 29);
}

#[test]
fn bad_input_exits_2_with_file_line_and_cause() {
    let bad =
        scratch("bad.csv", format!("{HEADER}1,0,allocate,0x10,5,0\n1,0,allocate,0x20,many,0\n"));
    let cases: [(&[&str], &str); 10] = [
        (&["replay", &bad], "bad.csv: line 3: Size \"many\""),
        (&["fit", &bad], "bad.csv: line 3: Size \"many\""),
        (&["plot", &bad, "-o", "unwritten.html"], "bad.csv: line 3: Size \"many\""),
        (&["replay", "no\x1bsuch.csv"], "no\\u{1b}such.csv: "),
        (&["replay", "--budget", "lots"], "such as 8GiB"),
        (&["replay", "--budget", "99999999999TiB"], "such as 8GiB"),
        (&["replay", "--threads", "0"], "--threads"),
        (&["replay", "--passes", "0"], "--passes"),
        (&["replay", "--memory", "device"], "--memory device: "),
        (&["plot", LOG, "-o", "no/such/folder.html"], "folder.html: "),
    ];
    for (arguments, cause) in cases {
        let ran = cupool(arguments);
        assert!(ran.code == 2 && ran.stderr.contains(cause), "{arguments:?}: {}", ran.stderr);
    }
}

#[test]
fn a_plot_never_overwrites_its_recording() {
    let log = scratch("precious.csv", std::fs::read(LOG).unwrap());
    assert_eq!(cupool(&["plot", &log, "-o", &log]).code, 2);
    assert_eq!(std::fs::read(log).unwrap(), std::fs::read(LOG).unwrap());
}

#[test]
fn a_flag_chooses_among_a_snapshots_devices() {
    // Taking a snapshot adds this entry to every device's history.
    let taken = json!({ "action": "snapshot", "addr": 0, "size": 0, "stream": 0 });
    let alloc =
        |bytes| json!([{ "action": "alloc", "addr": 4096, "size": bytes, "stream": 0 }, taken]);
    let block = json!({ "size": 512, "requested_size": 7, "state": "active_pending_free" });
    let segment =
        json!({ "device": 2, "address": 512, "total_size": 512, "stream": 0, "blocks": [block] });
    let free = json!([{ "size": 512, "state": "inactive" }]);
    let cached =
        json!({ "device": 3, "address": 512, "total_size": 512, "stream": 0, "blocks": free });
    let histories = json!([alloc(100), [taken, taken], alloc(300), []]);
    let snapshot = json!({ "segments": [segment, cached], "device_traces": histories });
    let file =
        scratch("devices.pickle", serde_pickle::to_vec(&snapshot, Default::default()).unwrap());
    assert_eq!(json(&["replay", &file, "--device", "0"])["peak_live_bytes"], 100);
    assert_eq!(json(&["fit", &file, "--device", "2"])["peak_live_bytes"], 307);
    assert!(cupool(&["fit", &file]).stderr.contains("devices 0, 2: choose one with --device"));
    assert!(cupool(&["fit", &file, "--device", "1"]).stderr.contains("nothing on device 1"));
}

#[test]
fn a_snapshot_with_no_history_gets_no_budget() {
    let block = json!({ "size": 512, "state": "active_allocated" });
    let segment = json!({ "address": 512, "total_size": 512, "stream": 0, "blocks": [block] });
    let last = json!({ "action": "alloc", "addr": 512, "size": 512, "stream": 0 });
    let snapshot = json!({ "segments": [segment], "device_traces": [[last]] });
    let one = scratch("one.pickle", serde_pickle::to_vec(&snapshot, Default::default()).unwrap());
    for file in
        ["tests/samples/torch-no-history.pickle", "tests/samples/torch-bare-segments.pickle", &one]
    {
        let ran = cupool(&["fit", file]);
        assert!(ran.code == 2 && !ran.stdout.contains("budget"), "{}", ran.stdout);
        assert!(ran.stderr.contains("no history") && ran.stderr.contains("_record_memory_history"));
        assert!(!cupool(&["fit", file, "--json"]).stdout.contains("budget_bytes"));
        assert_eq!(json(&["replay", file])["has_history"], false);
    }
}

#[test]
fn a_failure_names_its_event_and_its_pass() {
    let rows = "1,0,allocate,0x10,5,0\n1,0,allocate,0x20,9000000,0\n1,0,free,0x900,70,0\n";
    let log = scratch("earlier.csv", HEADER.to_owned() + rows);
    let ran = cupool(&["replay", &log, "--budget", "8MiB"]);
    assert!(ran.stderr.contains("at event 1: "), "{}", ran.stderr);

    // This budget serves one pass and no more.
    let arguments = ["replay", GENERATE, "--budget", "4362MiB", "--passes"];
    assert_eq!(cupool(&[&arguments[..], &["1"]].concat()).code, 0);
    let ran = cupool(&[&arguments[..], &["50"]].concat());
    assert!(ran.code == 1 && ran.stderr.contains(" of pass 2: "), "{}", ran.stderr);
}

#[test]
fn a_log_past_the_default_capacities_replays() {
    let row = |n: u64| format!("1,0,allocate,{:#x},100,{:#x}\n", n + 1, n % 300);
    let log = scratch("many.csv", HEADER.to_owned() + &(0..270_000).map(row).collect::<String>());
    let report = json(&["replay", &log]);
    assert_eq!((&report["max_live_blocks"], &report["streams"]), (&json!(270_000), &json!(300)));
}
