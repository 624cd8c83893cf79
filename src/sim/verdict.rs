//! The violations that a machine has recorded, and which of them a caller has read.

use super::report::Violation;

/// The first violations tell the story, and a long run must not hoard the rest.
const VIOLATIONS_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct Verdict {
    /// Oldest first.
    violations: Vec<Violation>,
    /// How many of `violations` a caller has read. Each read returns them all, so these are the oldest.
    read_count: usize,
    /// Whether a caller has ever been handed a violation, including those that it has taken.
    has_shown_any: bool,
}

impl Verdict {
    pub fn record(&mut self, violation: Violation) {
        if self.violations.len() < VIOLATIONS_KEPT {
            self.violations.push(violation);
        }
    }

    /// Returns all violations, and counts them as read.
    pub fn read(&mut self) -> &[Violation] {
        self.read_count = self.violations.len();
        self.has_shown_any |= self.read_count > 0;
        &self.violations
    }

    /// Returns all violations, and forgets them.
    pub fn take(&mut self) -> Vec<Violation> {
        self.has_shown_any |= !self.violations.is_empty();
        self.read_count = 0;
        std::mem::take(&mut self.violations)
    }

    pub fn unread(&self) -> &[Violation] {
        &self.violations[self.read_count..]
    }

    pub fn has_shown_any(&self) -> bool {
        self.has_shown_any
    }
}

/// One line for each violation.
pub(super) fn lines(violations: &[Violation]) -> String {
    violations.iter().map(Violation::to_string).collect::<Vec<_>>().join("\n")
}
