//! The text that the terminal and the page share.

use crate::fact::Verdict;
use crate::report::{Hop, Report};

impl Report {
    /// Reads `2 of 3 passed, 1 failed, 0 unknown`.
    pub(super) fn headline(&self) -> String {
        let count = |verdict| {
            self.hops
                .iter()
                .filter(|hop| hop.verdict == verdict)
                .count()
        };
        let [passed, failed, unknown] = [Verdict::Pass, Verdict::Fail, Verdict::Unknown].map(count);
        let total = self.hops.len();
        format!("{passed} of {total} passed, {failed} failed, {unknown} unknown")
    }
}

impl Hop {
    pub(super) fn negotiated_text(&self) -> String {
        self.negotiated
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default()
    }
}

pub(super) fn day(seconds: i64) -> String {
    certs::date(seconds)[.."2000-01-01".len()].to_owned()
}
