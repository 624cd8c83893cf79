//! What a file may cost of the host's memory, with the command under a limit on it.
#![cfg(unix)]

#[expect(dead_code, reason = "these tests run the command through a shell")]
mod common;

use std::io::Write;
use std::process::Command;

use common::scratch;

/// Runs `cupool fit` with so many MiB of addresses, and returns its exit code and its message.
fn fit_within(mib: u32, file: &str) -> (Option<i32>, String) {
    let script = format!("ulimit -v {} && exec \"$0\" fit \"$1\"", mib << 10);
    let arguments = ["-c", &script, env!("CARGO_BIN_EXE_cupool"), file];
    let output = Command::new("sh").args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

/// A gzip file of `head`, and then `count` times 1 MiB of `unit`.
fn packed(head: &[u8], unit: &[u8], count: usize) -> Vec<u8> {
    let member = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    [member(head), member(&unit.repeat((1 << 20) / unit.len())).repeat(count)].concat()
}

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

#[test]
fn segments_that_share_one_list_of_blocks_are_refused_at_once() {
    // The memo's first value is the block, and its second the list of 7,000 of it.
    let block =
        [b"}\x94(", &text("size")[..], b"K\x01", &text("state"), &text("active"), b"u"].concat();
    let mut file = [b"\x80\x04", &block[..], b"]\x94(", &b"h\x00".repeat(7000), b"e]("].concat();
    for segment in 1..7000_u32 {
        let address = [&text("address")[..], b"J", &(segment << 13).to_le_bytes()].concat();
        let rest = [&text("total_size")[..], b"K\x01", &text("stream"), b"K\x00", &text("blocks")];
        file.extend([b"}(", &address[..], &rest.concat(), b"h\x01u"].concat());
    }
    file.extend(b"e.");
    let (code, message) = fit_within(128, &scratch("shared.pickle", file));
    assert!(code == Some(2) && message.contains("many times over"), "{code:?}: {message}");
}

#[test]
fn a_packed_file_is_refused_before_it_costs_far_more_than_its_size() {
    let lists = [b"(", &[b']'; 1000][..], b"e"].concat();
    for (name, file) in [
        ("lists.pickle.gz", packed(b"\x80\x04]", &lists, 16)),
        ("text.pickle.gz", packed(b"\x80\x04X\xff\xff\xff\x3f", b" ", 380)),
    ] {
        let (code, message) = fit_within(512, &scratch(name, file));
        assert!(code == Some(2) && message.contains("unpack it first"), "{code:?}: {message}");
    }
}

#[test]
fn running_out_of_the_hosts_memory_is_an_error() {
    let log = packed(b"Action,Pointer,Size,Stream\n", b"allocate,0,0,0\n", 40);
    let (code, message) = fit_within(64, &scratch("long.csv.gz", log));
    assert!(code == Some(3) && message.contains("host is out of memory"), "{code:?}: {message}");
}
