//! Keeps a small file from costing a lot of the host's memory, as one that is packed can.

use std::cell::Cell;
use std::io::{self, Read};

const BASE_BYTES: u64 = 128 << 20;
const BYTES_PER_FILE_BYTE: u64 = 256;

/// The memory that reading may take, which grows with what has been read of the file as it is stored.
#[derive(Default)]
pub struct Allowance {
    file_bytes: Cell<u64>,
}

impl Allowance {
    /// Counts what is read from `file`.
    pub fn counting(&self, file: impl Read) -> impl Read {
        Counting { allowance: self, file }
    }

    /// Refuses the file if what it has cost so far is too much.
    pub fn check(&self, host_bytes: usize) -> Result<(), String> {
        if host_bytes as u64 > BASE_BYTES + BYTES_PER_FILE_BYTE * self.file_bytes.get() {
            return Err(format!(
                "the file takes more memory than the limit of {} MiB and {BYTES_PER_FILE_BYTE} times \
                 its size: if it is a real recording, unpack it first",
                BASE_BYTES >> 20
            ));
        }
        Ok(())
    }
}

struct Counting<'a, R> {
    allowance: &'a Allowance,
    file: R,
}

impl<R: Read> Read for Counting<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.allowance.file_bytes.update(|bytes| bytes + count as u64);
        Ok(count)
    }
}
