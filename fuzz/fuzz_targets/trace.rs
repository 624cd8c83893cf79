//! Any file is refused with a cause, or reads as a trace that can be replayed.
#![no_main]

use std::io::Read;

use cupool_cli::trace::{Action, Kind, MAX_LIVE_BYTES, Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // What is no pickle and no gzip gets a header: the search for one would take all the time.
    let header: &[u8] = match bytes {
        [0x80, ..] | [0x1f, 0x8b, ..] => b"",
        _ if bytes.starts_with(b"Thread,Time,Action,") => b"",
        _ => b"Thread,Time,Action,Pointer,Size,Stream\n",
    };
    match Trace::read(header.chain(bytes), "input", None) {
        Ok(trace) => check(&trace),
        Err(error) => assert!(error.file == "input" && !error.cause.is_empty()),
    }
});

fn check(trace: &Trace) {
    let mut blocks = vec![None; trace.max_live_blocks];
    let (mut sums, mut peaks) = ([0_u64; 2], [0; 2]);
    let (mut allocations, mut containers) = (Vec::new(), trace.containers.iter());
    for event in &trace.events {
        assert!(usize::from(event.stream) < trace.streams.len());
        let block = &mut blocks[event.block as usize];
        if event.action == Action::Allocate {
            assert_eq!(block.replace(event.bytes), None, "a live block is allocated again");
            let start = trace.origins[allocations.len()].address;
            allocations.push((event.kind, start..start.saturating_add(event.bytes)));
            if event.kind == Kind::InGraph {
                let (kind, run) = &allocations[*containers.next().unwrap() as usize];
                assert!(
                    *kind == Kind::GraphMemory && run.contains(&start),
                    "it is outside its run"
                );
            }
        } else {
            assert_eq!(block.take(), Some(event.bytes), "a free matches no live block");
        }
        let counts = [event.kind != Kind::GraphMemory, event.kind != Kind::InGraph];
        for index in (0..2).filter(|&index| counts[index]) {
            match event.action {
                Action::Allocate => sums[index] += event.bytes,
                Action::Free => sums[index] -= event.bytes,
            }
            peaks[index] = peaks[index].max(sums[index]);
        }
    }
    assert_eq!([trace.peak_live_bytes, trace.peak_needed_bytes], peaks);
    assert!(peaks.iter().all(|&bytes| bytes <= MAX_LIVE_BYTES));
    assert_eq!((trace.origins.len(), containers.next()), (allocations.len(), None));
    assert!(trace.origins.iter().all(|origin| (origin.stack as usize) < trace.stacks.len()));
    assert!(trace.stacks.iter().all(|stack| (stack.holder as usize) < trace.frames.len()));
}
