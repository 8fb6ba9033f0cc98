//! The indexes of a shard, and range scans over them.

use bytes::Bytes;

use super::names::index;
use crate::types::{Shard, Status};

/// The indexes of a shard. Each is a sorted set of byte strings. The discriminants are stored.
///
/// An entry is only a hint about where to look. The run's record is authoritative, so a stale entry
/// has no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Index {
    /// All runs, by creation time.
    Created = 1,
    /// Pending runs, by queue. See [`OutboxEntry`](super::OutboxEntry).
    Outbox = 2,
    /// Running attempts, by worker.
    ClaimedAttempts = 3,
    /// Timers, by due time.
    Timers = 4,
    /// Runs with queued children, by the time at which their deferred exchange needs work.
    DeferredExchanges = 5,
    /// Runs that wait for a limiter. See [`WaitQueueEntry`](super::WaitQueueEntry).
    LimiterWaitQueues = 6,
    /// Requests to evaluate a limiter, by due time.
    LimiterChecks = 7,
    /// Inbox items, by partition and arrival order.
    InboxItems = 8,
    /// The entries of `Created`, by activity.
    CreatedByActivity = 9,
    /// Failed runs, by creation time.
    Failed = 10,
    /// Cancelled runs, by creation time.
    Cancelled = 11,
    /// Suspended runs, by the run that they wait for.
    Waiters = 12,
    /// Suspended runs that may have timers of their own, by activity.
    RestartableRuns = 13,
    /// Runs whose waits must be checked for a deadlock with a suspended victim, by due time.
    DeadlockChecks = 14,
}

impl Index {
    /// Returns the index of the runs with `status`. Only rare final statuses have one.
    pub fn for_status(status: Status) -> Option<Self> {
        match status {
            Status::Failed => Some(Self::Failed),
            Status::Cancelled => Some(Self::Cancelled),
            _ => None,
        }
    }

    /// Returns the stored name, which is the suffix of a Redis key.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Created => index::CREATED,
            Self::Outbox => index::OUTBOX,
            Self::ClaimedAttempts => index::CLAIMED_ATTEMPTS,
            Self::Timers => index::TIMERS,
            Self::DeferredExchanges => index::DEFERRED_EXCHANGES,
            Self::LimiterWaitQueues => index::LIMITER_WAIT_QUEUES,
            Self::LimiterChecks => index::LIMITER_CHECKS,
            Self::InboxItems => index::INBOX_ITEMS,
            Self::CreatedByActivity => index::CREATED_BY_ACTIVITY,
            Self::Failed => index::FAILED,
            Self::Cancelled => index::CANCELLED,
            Self::Waiters => index::WAITERS,
            Self::RestartableRuns => index::RESTARTABLE_RUNS,
            Self::DeadlockChecks => index::DEADLOCK_CHECKS,
        }
    }
}

/// A request for up to `limit` entries of `index` that are strictly between `after` and `before`.
#[derive(Clone, Debug)]
pub struct IndexScan {
    pub shard: Shard,
    pub index: Index,
    pub after: Bytes,
    pub before: Bytes,
    pub limit: usize,
    pub is_descending: bool,
}

impl IndexScan {
    /// Creates an ascending scan of the first `limit` entries that begin with `prefix`.
    pub fn new(shard: Shard, index: Index, prefix: &[u8], limit: usize) -> Self {
        Self {
            shard,
            index,
            after: Bytes::copy_from_slice(prefix),
            before: get_prefix_upper_bound(prefix),
            limit,
            is_descending: false,
        }
    }

    /// Narrows the range, so that the scan continues after `last_entry` in its direction.
    pub fn advance_cursor(&mut self, last_entry: Bytes) {
        if self.is_descending {
            self.before = last_entry;
        } else {
            self.after = last_entry;
        }
    }
}

/// Returns a bound above every entry that begins with `prefix`. No entry continues with sixteen
/// `0xff` bytes.
pub fn get_prefix_upper_bound(prefix: &[u8]) -> Bytes {
    [prefix, &[0xff; 16]].concat().into()
}
