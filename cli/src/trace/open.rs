//! Opening a recording, and choosing its reader by its first bytes.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::allowance::Allowance;
use super::{Error, Trace, rmm, torch};

impl Trace {
    /// The name of the [`bundled`](Self::bundled) trace.
    pub const BUNDLED: &str = "resnet-serve-1";

    /// ResNet-50 serving batches of varied size, as recorded from PyTorch.
    pub fn bundled() -> Self {
        let log: &[u8] = include_bytes!("../../traces/resnet-serve-1.csv.gz");
        Self::read(log, Self::BUNDLED, None).expect("the bundled trace is valid")
    }

    /// Reads a log, or a snapshot of one device, from a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = path.as_ref().display().to_string();
        match File::open(path) {
            Ok(input) => Self::read(input, &file, None),
            Err(error) => Err(Error { file, ..error.into() }),
        }
    }

    /// Reads a log or a snapshot, plain or gzipped, telling them apart by content.
    ///
    /// `file` names the input in errors. `device` picks one of a snapshot's devices, and is needed
    /// only if several were used.
    pub fn read(input: impl Read, file: &str, device: Option<u32>) -> Result<Self, Error> {
        let allowance = Allowance::default();
        unpack(BufReader::new(allowance.counting(input)), device, &allowance)
            .map_err(|error| Error { file: file.to_owned(), ..error })
    }
}

fn unpack(
    mut input: impl BufRead,
    device: Option<u32>,
    allowance: &Allowance,
) -> Result<Trace, Error> {
    if input.fill_buf()?.starts_with(b"\x1f\x8b") {
        parse(BufReader::new(MultiGzDecoder::new(input)), device, allowance)
    } else {
        parse(input, device, allowance)
    }
}

fn parse(
    mut input: impl BufRead,
    device: Option<u32>,
    allowance: &Allowance,
) -> Result<Trace, Error> {
    match input.fill_buf()? {
        [] => Err(Error::new(None, "the file is empty")),
        [b'P', b'K', 3, 4, ..] => Err(Error::new(
            None,
            "this is a zip archive, a workbook or a checkpoint; give a CSV log or a memory snapshot",
        )),
        [torch::PROTO, ..] => {
            torch::read(input, device, allowance).map_err(|cause| Error::new(None, cause))
        }
        _ => rmm::read(input, allowance),
    }
}
