//! What the judge reports, and the failures it stages.

use std::fmt;

use crate::driver::DriverError;

/// A rule of the device that a program can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Two uses of one physical byte, one of them a write, with nothing to order them.
    Race,
    /// A use of memory that is not mapped, or that its user has no access to.
    BadAddress,
    /// An unmap or a free while work on the memory is not known to have finished.
    FreedInUse,
    /// A call that the real driver refuses.
    Refused,
    /// A call outside `enter` and `leave`, or under another context's.
    NotEntered,
    /// The host waited for work behind a gate that nobody opened.
    Deadlock,
    /// A stream capture was invalidated.
    CaptureInvalidated,
    /// [`SimStream::check`](super::SimStream::check) read other bytes than it expected.
    WrongBytes,
}

/// One breach of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The call, addresses and queues involved.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.detail)
    }
}

/// What has been made through the driver interface and not yet given back, on all devices.
/// It equals `Live::default()` when nothing has leaked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Live {
    /// Physical page handles.
    pub pages: usize,
    /// Mappings of pages.
    pub mappings: usize,
    /// Segments of every backing.
    pub segments: usize,
    /// Events.
    pub events: usize,
    /// Streams from `create_stream`. A [`SimStream`](super::SimStream) does not count.
    pub streams: usize,
    /// Graphs from `end_capture`. A [`SimGraph`](super::SimGraph) does not count.
    pub graphs: usize,
    /// Reserved address ranges.
    pub reservations: usize,
    /// Bytes of pages and segments.
    pub bytes: u64,
}

/// A driver failure to stage with [`Sim::inject`](super::Sim::inject). The call has no effect.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    calls_left: u64,
    name: Option<&'static str>,
    lasting: bool,
    code: Option<u32>,
}

impl Fault {
    /// Fails one call: the next for 0, the one after it for 1, and so on. Calls that ask for memory
    /// report that there is none, and the others an unknown error.
    pub fn nth(index: u64) -> Self {
        Self { calls_left: index, name: None, lasting: false, code: None }
    }

    /// Counts and fails only the [`Driver`](crate::driver::Driver) method of this name.
    pub fn of(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Fails every later call too, until [`Sim::heal`](super::Sim::heal).
    pub fn for_good(self) -> Self {
        Self { lasting: true, ..self }
    }

    /// Fails with this `CUresult`.
    pub fn code(self, code: u32) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Counts a call against the fault in `slot`, and returns its code if it is to fail.
    pub(super) fn strike(slot: &mut Option<Self>, call: &str) -> Option<u32> {
        let fault = slot.as_mut().filter(|fault| fault.name.is_none_or(|name| name == call))?;
        if fault.calls_left > 0 {
            fault.calls_left -= 1;
            return None;
        }
        let code = fault.code.unwrap_or(match call {
            "allocate" | "create_page" | "reserve_addresses" => DriverError::OUT_OF_MEMORY,
            _ => DriverError::UNKNOWN,
        });
        slot.take_if(|fault| !fault.lasting);
        Some(code)
    }
}

/// A failed call's `CUresult`, and the caller's mistake if it made one.
pub(super) struct Failure {
    pub code: u32,
    pub mistake: Option<&'static str>,
}

pub(super) type Outcome<T = ()> = Result<T, Failure>;

pub(super) const INVALID_HANDLE: u32 = 400;
pub(super) const ILLEGAL_STATE: u32 = 401;

/// A failure that a correct caller can meet.
pub(super) fn failed(code: u32) -> Failure {
    Failure { code, mistake: None }
}

/// A failure that is the caller's mistake.
pub(super) fn refused(code: u32, mistake: &'static str) -> Failure {
    Failure { code, mistake: Some(mistake) }
}

pub(super) fn invalid(mistake: &'static str) -> Failure {
    refused(DriverError::INVALID_VALUE, mistake)
}

pub(super) fn require(holds: bool, mistake: &'static str) -> Outcome {
    if holds { Ok(()) } else { Err(invalid(mistake)) }
}

/// Some bytes of one page or segment, from [`Sim::physical`](super::Sim::physical).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Physical {
    /// The number of the page or segment, which no other ever has.
    pub allocation: u64,
    /// The offsets of the bytes in it.
    pub range: std::ops::Range<u64>,
    /// Whether they are all of it.
    pub is_whole: bool,
}

impl Physical {
    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.allocation == other.allocation
            && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
    }
}
