//! Names and sizes as they are printed.

use std::fmt;

const NAME_BYTES: usize = 23;

/// The first 23 bytes of a name, held inline so that an error can carry it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Name {
    bytes: [u8; NAME_BYTES],
    len: u8,
}

impl Name {
    pub(crate) fn new(text: &str) -> Self {
        let len = (0..=NAME_BYTES).rfind(|&len| text.is_char_boundary(len)).unwrap_or(0);
        let mut bytes = [0; NAME_BYTES];
        bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
        Self { bytes, len: len as u8 }
    }
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).unwrap_or_default()
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

/// Prints a number of bytes in the largest binary unit that it reaches.
///
/// ```
/// assert_eq!(cupool::Bytes(3 << 19).to_string(), "1.50 MiB");
/// assert_eq!(cupool::Bytes(512).to_string(), "512 B");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} B", self.0),
            unit => write!(
                f,
                "{:.2} {}",
                self.0 as f64 / (1u64 << (10 * unit)) as f64,
                UNITS[unit as usize]
            ),
        }
    }
}
