//! The counters of each activity. They are updated in the commit that changes a run, so they are
//! exact.

use bytes::Bytes;

use super::Run;
use crate::types::{Millis, Status};

/// The inclusive upper bounds of the duration histogram's buckets. A bucket is stored by its index.
pub const DURATION_BUCKET_BOUNDS_MS: [Millis; 9] =
    [10, 50, 250, 1_000, 5_000, 30_000, 120_000, 600_000, 3_600_000];

/// A counter of one activity. Each run is in exactly one counter other than `DurationSum`. The
/// counters of ended runs are cumulative: deleting a run does not decrement them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counter {
    /// Runs with this status that are in no other counter. For a final status, these are the runs
    /// that ended without starting.
    Runs(Status),
    /// Running runs that are waiting in a worker.
    Waiting,
    /// Runs that started and then ended with this status, after a duration in this bucket.
    DurationBucket(Status, u8),
    /// The sum of the durations of those runs, in milliseconds.
    DurationSum,
    /// Pending runs that are blocked by a concurrency limit or a rate limit.
    Throttled,
    /// Pending runs of a manual activity.
    PendingManual,
    /// Running runs that are suspended.
    Suspended,
    /// Pending runs that are blocked by a replay mismatch.
    ReplayMismatch,
}

impl Counter {
    pub fn for_run(run: &Run) -> Self {
        if let Some(duration_ms) = get_duration_ms(run) {
            let bucket = DURATION_BUCKET_BOUNDS_MS.partition_point(|bound| *bound < duration_ms);
            Self::DurationBucket(run.status, bucket as u8)
        } else if run.is_suspended() {
            Self::Suspended
        } else if run.is_waiting {
            Self::Waiting
        } else if !run.is_dispatch_blocked() {
            Self::Runs(run.status)
        } else if run.is_blocked_by_mismatch() {
            Self::ReplayMismatch
        } else if run.metadata().is_manual {
            Self::PendingManual
        } else {
            Self::Throttled
        }
    }

    /// Returns the status of the counted runs.
    pub fn get_status(self) -> Option<Status> {
        match self {
            Self::Runs(status) | Self::DurationBucket(status, _) => Some(status),
            Self::Waiting | Self::Suspended => Some(Status::Running),
            Self::Throttled | Self::PendingManual | Self::ReplayMismatch => Some(Status::Pending),
            Self::DurationSum => None,
        }
    }

    /// Encodes the counter's stored name: a tag, a status, a bucket and `activity`.
    pub fn encode(self, activity: &str) -> Bytes {
        let prefix = match self {
            Self::Runs(status) => [0, status as u8, 0],
            Self::Waiting => [1, 0, 0],
            Self::DurationBucket(status, bucket) => [2, status as u8, bucket],
            Self::DurationSum => [3, 0, 0],
            Self::Throttled => [4, 0, 0],
            Self::PendingManual => [5, 0, 0],
            // Tag 6 is the counter of retained bytes.
            Self::Suspended => [7, 0, 0],
            Self::ReplayMismatch => [8, 0, 0],
        };
        [&prefix, activity.as_bytes()].concat().into()
    }

    /// Decodes a stored name into the counter and its activity. Returns `None` for a counter that
    /// does not belong to an activity.
    pub fn decode(name: &[u8]) -> Option<(Self, &str)> {
        let (&[tag, status, bucket], activity) = name.split_first_chunk()?;
        let status = *Status::ALL.get(usize::from(status))?;
        let counter = match tag {
            0 => Self::Runs(status),
            1 => Self::Waiting,
            2 => Self::DurationBucket(status, bucket),
            3 => Self::DurationSum,
            4 => Self::Throttled,
            5 => Self::PendingManual,
            7 => Self::Suspended,
            8 => Self::ReplayMismatch,
            _ => return None,
        };
        Some((counter, str::from_utf8(activity).ok()?))
    }
}

/// Returns the time from the first claim of `run` to its end, if it has both.
pub(crate) fn get_duration_ms(run: &Run) -> Option<Millis> {
    Some(run.ended_at?.saturating_sub(run.started_at?))
}
