//! Keeps retention from reading the same long-lived runs in every pass.
//!
//! A pass scans runs from the oldest. Those that it cannot delete, such as suspended runs, would be
//! read again each time. If they are many, later passes start near where the last one stopped, and
//! return to the oldest at a rate that does not depend on their number.

use crate::types::{HOUR_MS, Millis};

/// The time between two scans from the oldest run, for each run that the first could not delete.
const RESCAN_DELAY_PER_RUN_MS: Millis = 60;
/// Fewer runs than this are cheap enough to read in every pass.
const MIN_SKIPPED_RUN_COUNT: u64 = 1_000;
/// A pass overlaps the last one by this much, which covers the runs that were merely in progress.
const OVERLAP_MS: Millis = HOUR_MS;

/// The progress of the passes that have one set of criteria.
#[derive(Clone, Copy, Default)]
pub struct ScanFrontier {
    created_from: Millis,
    rescan_at: Millis,
}

impl ScanFrontier {
    /// Returns the creation time at which a pass starts.
    pub fn get_start(&self, now: Millis) -> Millis {
        if now < self.rescan_at { self.created_from } else { 0 }
    }

    /// Records a pass that has scanned the creation times `scanned`, and left `retained_count` runs
    /// in them. The next scan from the oldest run is at most `max_delay_ms` ahead.
    pub fn record_pass(
        &mut self,
        scanned: (Millis, Millis),
        retained_count: u64,
        now: Millis,
        max_delay_ms: Millis,
    ) {
        let (start, end) = scanned;
        self.created_from = start.max(end.saturating_sub(OVERLAP_MS));
        if start == 0 && retained_count >= MIN_SKIPPED_RUN_COUNT {
            self.rescan_at = now + max_delay_ms.min(retained_count * RESCAN_DELAY_PER_RUN_MS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Millis = 1_000 * HOUR_MS;
    const END: Millis = 500 * HOUR_MS;

    #[test]
    fn few_retained_runs_are_read_in_every_pass() {
        let mut frontier = ScanFrontier::default();
        frontier.record_pass((0, END), 999, NOW, Millis::MAX);
        assert_eq!(frontier.get_start(NOW), 0);
    }

    #[test]
    fn many_retained_runs_are_skipped_for_a_time_in_proportion_to_their_number() {
        for (max_delay_ms, expected_delay_ms) in [(24 * HOUR_MS, 60_000_000), (HOUR_MS, HOUR_MS)] {
            let mut frontier = ScanFrontier::default();
            frontier.record_pass((0, END), 1_000_000, NOW, max_delay_ms);
            frontier.record_pass(
                (frontier.get_start(NOW + 1), END + 1),
                5_000,
                NOW + 1,
                max_delay_ms,
            );
            assert_eq!(frontier.get_start(NOW + expected_delay_ms - 1), END + 1 - HOUR_MS);
            assert_eq!(frontier.get_start(NOW + expected_delay_ms), 0);
        }
    }
}
