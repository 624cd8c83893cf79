//! Reading logs and snapshots, as they are written and as they are mangled.

use std::io::Write;

use cupool_cli::trace::{Action, Error, Trace};
use serde_json::{Value, json};

const LOG: &str = include_str!("samples/rmm-two-threads.csv");
const WHOLE: &[u8] = include_bytes!("samples/torch-whole.pickle");
const TRUNCATED: &[u8] = include_bytes!("samples/torch-truncated.pickle");
const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, Error> {
    Trace::read(bytes.as_ref(), "input", None)
}

fn rows(rows: &[&str]) -> String {
    rows.iter().fold(HEADER.to_owned(), |log, row| log + "1,0," + row + "\n")
}

fn pickle(value: Value) -> Vec<u8> {
    serde_pickle::to_vec(&value, Default::default()).unwrap()
}

fn holder(trace: &Trace, stack: u32) -> &str {
    &trace.frames[trace.stacks[stack as usize].holder as usize]
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Checks that ids are dense and paired, and returns the bytes live at the end.
fn live_at_end(trace: &Trace) -> u64 {
    let mut blocks = vec![None; trace.max_live_blocks];
    for event in &trace.events {
        let allocated = (event.action == Action::Allocate).then_some(event.bytes);
        let before = std::mem::replace(&mut blocks[event.block as usize], allocated);
        assert_eq!(before, (event.action == Action::Free).then_some(event.bytes));
        assert!(usize::from(event.stream) < trace.streams.len());
    }
    blocks.into_iter().flatten().sum()
}

#[test]
fn the_bundled_trace_has_its_known_figures() {
    let trace = Trace::bundled();
    assert_eq!((trace.rows, trace.events.len()), (16_264, 16_264));
    assert_eq!((trace.peak_live_bytes, trace.max_live_blocks), (3_179_123_083, 329));
    live_at_end(&trace);
}

#[test]
fn a_log_from_rmm_has_null_pointers_and_failures() {
    let trace = read(LOG).unwrap();
    assert_eq!((trace.rows, trace.failures, trace.inherited), (133, 2, 0));
    assert_eq!(trace.streams, [0, 0x7f38_5c00_0c80]);
    live_at_end(&trace);
}

#[test]
fn a_whole_snapshot_peaks_where_pytorch_said() {
    let trace = read(WHOLE).unwrap();
    assert_eq!((trace.rows, trace.failures, trace.inherited), (653 + 564, 1, 0));
    assert_eq!(trace.peak_live_bytes, 1_348_926_924);
    assert_eq!(trace.recorded_reserved().next(), Some((None, 0)));
    let [refusal] = trace.refusals[..] else { panic!("{:?}", trace.refusals) };
    assert_eq!((refusal.event, refusal.bytes), (1217, Some(1 << 40)));
    assert_eq!(trace.needed_for_refusals_bytes(), Some(live_at_end(&trace) + (1 << 40)));
    assert_eq!(holder(&trace, refusal.stack), "<module> (train.py:9)");
}

#[test]
fn a_block_is_put_down_to_the_innermost_frame_outside_installed_packages() {
    const TORCH: &str = "/venv/lib/python3.12/site-packages/torch/nn/modules/module.py";
    const PACKAGE: &str = "/usr/lib/python3/dist-packages/vllm/worker.py";
    let cases: [(&[&str], usize); 12] = [
        (&["??", "alloc.cpp", TORCH, PACKAGE, "/home/torch/model.py", "/home/main.py"], 4),
        (&["/src/pytorch/torch/optim/adam.py", "/src/pytorch/test/train.py"], 1),
        (&["torch/nn/functional.py", "timm/models/resnet.py", "train.py"], 2),
        (&[TORCH, "models/net.py", "train.py"], 1),
        (&["C:\\Python\\Lib\\copy.py", "C:\\work\\train.py"], 1),
        (&["/tmp/torchinductor_me/ab/cab.py", "<eval_with_key>.3", "/srv/serve.py"], 2),
        (&[TORCH, "/usr/lib/python3.12/contextlib.py", "<ipython-input-3-ab>"], 2),
        (&[TORCH, "/usr/lib64/python3.9/contextlib.py", "/srv/bin/train.py"], 2),
        (&[TORCH, "/usr/include/c++/12/bits/vector.tcc", "/srv/train"], 2),
        // With no line of the user's, the nearest thing is the package that called PyTorch.
        (&[TORCH, PACKAGE, "<frozen runpy>", "/venv/bin/vllm"], 1),
        (&["??", TORCH], 1),
        (&["a.cpp", "b.cpp"], 0),
    ];
    for (files, line) in cases {
        let frame = |(line, file)| json!({ "name": "f", "filename": file, "line": line });
        let frames: Vec<_> = files.iter().enumerate().map(frame).collect();
        let entry =
            json!({ "action": "alloc", "addr": 1, "size": 1, "stream": 0, "frames": frames });
        let trace = read(pickle(json!({ "segments": [], "device_traces": [[entry]] }))).unwrap();
        let holder = holder(&trace, trace.origins[0].stack);
        assert!(holder.ends_with(&format!(":{line})")), "{holder} of {files:?}");
    }
}

#[test]
fn a_block_of_the_backward_pass_is_put_down_to_its_node() {
    let names = [
        "torch::unwind::unwind()",
        "at::empty(long)",
        "(anonymous namespace)::x::MmBackward0::apply(int)",
    ];
    let frames = names.map(|name| json!({ "name": name, "filename": "a.cpp", "line": 0 }));
    let entry = json!({ "action": "alloc", "addr": 1, "size": 1, "stream": 0, "frames": frames });
    let trace = read(pickle(json!({ "segments": [], "device_traces": [[entry]] }))).unwrap();
    assert_eq!(holder(&trace, trace.origins[0].stack), "x::MmBackward0::apply");
}

#[test]
fn of_many_failures_the_first_and_the_last_are_kept() {
    let failures: Vec<_> = (1..=100).map(|n| format!("allocate failure,(nil),{n},0")).collect();
    let failures = failures.iter().map(String::as_str);
    let trace = read(rows(&failures.chain(["allocate,1,1,0"]).collect::<Vec<_>>())).unwrap();
    let sizes: Vec<_> = trace.refusals.iter().filter_map(|refusal| refusal.bytes).collect();
    assert_eq!((trace.failures, sizes), (100, (1..=8).chain(93..=100).collect()));
}

#[test]
fn a_truncated_snapshot_is_rebuilt_from_its_final_state() {
    let (whole, truncated) = (read(WHOLE).unwrap(), read(TRUNCATED).unwrap());
    assert_eq!(truncated.rows, 132 + 176);
    assert_eq!(live_at_end(&truncated), live_at_end(&whole));
    let live = whole.events.iter().scan(0, |live, event| {
        match event.action {
            Action::Allocate => *live += event.bytes,
            Action::Free => *live -= event.bytes,
        }
        Some(*live)
    });
    let cut = whole.events.len() - truncated.rows as usize;
    assert_eq!(Some(truncated.peak_live_bytes), live.skip(cut - 1).max());
    assert_eq!(truncated.peak_recorded_reserved_bytes(), whole.peak_recorded_reserved_bytes());
}

#[test]
fn a_block_from_before_the_recording_is_live_from_the_start() {
    let trace = read(rows(&["allocate,0x100,5,0", "free,0x100,5,0", "free,0x900,70,0"])).unwrap();
    assert_eq!((trace.rows, trace.inherited, trace.peak_live_bytes), (3, 1, 75));
    assert_eq!(trace.origins.iter().map(|o| o.address).collect::<Vec<_>>(), [0x900, 0x100]);
    assert_eq!(live_at_end(&trace), 0);
}

#[test]
fn a_log_that_was_saved_again_reads_the_same() {
    let utf16 = format!("\u{feff}{LOG}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants: [Vec<u8>; 15] = [
        gzip(LOG.as_bytes()),
        utf16,
        LOG.replace(HEADER, "").into(),
        LOG.replace(HEADER, "What is free, and where\n").replace(',', ";").into(),
        LOG.replace(",free,", ",deallocate,").into(),
        format!("\u{feff}{}", LOG.replace('\n', "\r\n")).into(),
        LOG.replace('\n', "\r").into(),
        LOG.trim_end().into(),
        format!("sep=;\n{}", LOG.replace(',', ";")).into(),
        LOG.replace(',', "\t").into(),
        LOG.replace(',', " , ").to_uppercase().into(),
        format!("Run 7,,,,,\n\n{}", LOG.replace('\n', ",\n,,,,,\n")).into(),
        LOG.replace(",4131501,", ",\"4,131,501\",").into(),
        LOG.replace(",4131501,", ",4131501.00,").into(),
        LOG.replace("(nil)", "0000000000000000").replace("0x", "0000").into(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(read(variant), read(LOG), "variant {index}");
    }
}

#[test]
fn a_log_that_is_cut_inside_its_last_stream_has_no_new_one() {
    let log = rows(&["allocate,0x100,8,0x7f385c000c80", "free,0x100,8,0x7f385c000c80"]);
    for log in [log.replace("0x7f", "00007F"), log.replace("0x", ""), log.replace(HEADER, ""), log]
    {
        for end in log.rfind(',').unwrap() + 1..log.len() {
            assert_eq!(read(&log[..end]), read(&log), "{}", &log[..end]);
        }
    }
    // A row that has its newline is whole, and so is one that begins no known stream.
    for last in ["free,0x100,8,0x7f3\n", "free,0x100,8,0x7f4"] {
        let log = rows(&["allocate,0x100,8,0x7f385c000c80"]) + "1,0," + last;
        assert_eq!(read(log).unwrap().streams.len(), 2);
    }
    let error = read(rows(&["allocate,0x100,8,0"]) + "1,0,fr").unwrap_err().to_string();
    assert!(error.contains("line 3") && error.contains("cut short"), "{error}");
}

#[test]
fn a_bad_row_is_named_by_line_and_cause() {
    let cases = [
        ("allocate,0x200,4.13E+06,0", "a spreadsheet has rounded it"),
        ("allocate,0x200,1.024,0", "ambiguous"),
        ("allocate,0x200,-5,0", "not a whole number"),
        ("allocate,0x200,12.5,0", "not a whole number"),
        ("allocate,0x200,18446744073709551615,0", "over the limit"),
        ("allocate,0x200,1,024,0", "7 fields"),
        ("allocate,0x200,1", "5 fields"),
        ("allocate,here,1,0", "Pointer \"here\""),
        ("\x1b[2J,0x200,1,0", "Action \"\\u{1b}[2J\""),
        ("allocate,0x100,8,0", "still live"),
        ("free,0x100,9,0", "allocated with size 8"),
        ("free,0x900,8,0", "freed twice"),
    ];
    for (row, cause) in cases {
        let log = rows(&["free,0x900,8,0\n", "allocate,0x100,8,0", row]);
        for log in [log.replace('\n', "\r\n"), log.trim_end().to_owned(), log] {
            let error = read(log).unwrap_err().to_string();
            assert!(error.starts_with("input: line 5: ") && error.contains(cause), "{error}");
        }
    }
}

#[test]
fn a_file_that_is_no_trace_or_is_past_a_limit_is_refused() {
    let streams: Vec<_> = (1..2000).map(|n| format!("allocate,{n:#x},1,{n:#x}")).collect();
    let cases: [(Vec<u8>, &str); 15] = [
        (vec![], "empty"),
        (HEADER.into(), "no allocations"),
        (
            pickle(
                json!({ "segments": [], "device_traces": [[], [{ "action": "oom", "size": 2048 }]] }),
            ),
            "only one of 2.00 KiB that failed",
        ),
        ("Action,Pointer,Stream\n".into(), "no Size column"),
        ("hello\n".into(), "neither"),
        (gzip(LOG.as_bytes())[..900].into(), "line"),
        (gzip(&[HEADER.as_bytes(), &vec![b'x'; 2 << 20]].concat()), "longer than the limit"),
        (rows(&streams.iter().map(String::as_str).collect::<Vec<_>>()).into(), "more streams"),
        (WHOLE[..5000].into(), "cut short"),
        (b"\x80\x02cbuiltins\nprint\n)R.".into(), "objects or code"),
        (b"\x80\x02}.".into(), "not a PyTorch memory snapshot"),
        ([&b"\x80\x02)"[..], &[0x85; 100_000]].concat(), "nested deeper"),
        ([&b"\x80\x02"[..], &[b']'; 100_000], &[b'a'; 99_999]].concat(), "nested deeper"),
        ([&b"\x80\x02"[..], &vec![b'N'; 1_000_001]].concat(), "on the pickle's stack"),
        (b"\x80\x02]r\xff\xff\xff\xff.".into(), "damaged"),
    ];
    for (file, cause) in cases {
        let error = read(file).unwrap_err().to_string();
        assert!(error.contains(cause), "{error} lacks {cause}");
    }
}

#[test]
fn shared_values_in_a_pickle_are_not_expanded() {
    // Each tuple holds the one before it twice: 2^60 leaves if it were copied out.
    let mut file = b"\x80\x04)\x94".to_vec();
    for slot in 0..60 {
        file.extend([b'h', slot, 0x86, 0x94]);
    }
    file.push(b'.');
    assert!(read(file).unwrap_err().cause.contains("not a PyTorch memory snapshot"));
}

#[test]
fn no_damage_to_a_snapshot_makes_the_reader_panic() {
    let mut refused = 0;
    for round in 0..200_usize {
        let mut file = TRUNCATED.to_vec();
        file[round * 7919 % TRUNCATED.len()] = (round * 37) as u8;
        refused += usize::from(read(file).map(|trace| live_at_end(&trace)).is_err());
    }
    assert!(refused > 50);
}
