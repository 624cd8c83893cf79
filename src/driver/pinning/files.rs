//! Reading the kernel's small text files into buffers on the stack.

use std::fmt::{Arguments, Write};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::FromRawFd;

use arrayvec::ArrayString;

/// Room for one file. What is needed from a longer file is near its start.
pub(super) type Text = [u8; 8192];

pub(super) const EMPTY: Text = [0; size_of::<Text>()];

/// Opens a file or a folder for reading.
pub(super) fn open(path: Arguments) -> Option<File> {
    let mut name = ArrayString::<{ libc::PATH_MAX as usize }>::new();
    write!(name, "{path}\0").ok()?;
    // SAFETY: the name ends in a zero.
    let descriptor = unsafe { libc::open(name.as_ptr().cast(), libc::O_RDONLY | libc::O_CLOEXEC) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })
}

/// A file's text. If the file does not fit, this is as many of its whole lines as do.
pub(super) fn read<'a>(path: Arguments, text: &'a mut Text) -> Option<&'a str> {
    let (mut file, mut length) = (open(path)?, 0);
    while length < text.len() {
        match file.read(&mut text[length..]) {
            Ok(0) => return str::from_utf8(&text[..length]).ok(),
            Ok(count) => length += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
    str::from_utf8(&text[..text.iter().rposition(|&byte| byte == b'\n')?]).ok()
}

/// The number after `key`, in text whose lines are like `MemTotal:  1024 kB` or `active_file 4096`.
pub(super) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        words.next().filter(|&word| word == key).and_then(|_| words.next()?.parse().ok())
    })
}
