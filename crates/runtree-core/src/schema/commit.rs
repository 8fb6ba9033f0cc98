//! The state store's only write operation, and what the store reports.

use bytes::Bytes;

use super::{Index, RecordKey, Version, get_record_version};
use crate::types::Shard;

/// An atomic compare-and-swap on one shard: every write is applied if every check passes, and
/// otherwise none is.
///
/// A record or an index entry appears at most once among the writes. The store needs the fewest
/// commands if each list is sorted by record kind or index, and `checks` then by version.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub shard: Shard,
    /// The version that each record must have.
    pub checks: Vec<(RecordKey, Version)>,
    pub puts: Vec<(RecordKey, Bytes)>,
    pub deletes: Vec<RecordKey>,
    pub added_entries: Vec<(Index, Bytes)>,
    pub removed_entries: Vec<(Index, Bytes)>,
    /// The amount to add to each counter. See [`Counter`](super::Counter).
    pub counter_deltas: Vec<(Bytes, i64)>,
    /// An encoded [`CommitNotification`](super::CommitNotification) to publish to subscribers.
    pub notification: Option<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommitResult {
    Applied,
    /// The current values of the records whose checks failed.
    Conflict(Vec<(RecordKey, Option<Bytes>)>),
}

impl CommitResult {
    /// Whether the commit that writes `version` has been applied. A conflicting record with that
    /// version shows that an earlier send was applied and its response was lost.
    pub fn was_applied(&self, version: Version) -> bool {
        match self {
            Self::Applied => true,
            Self::Conflict(records) => {
                records.iter().any(|(_, record)| get_record_version(record.as_deref()) == version)
            }
        }
    }
}

/// The memory of a state store that has a limit. It includes other namespaces' data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryUsage {
    pub used_bytes: u64,
    pub limit_bytes: u64,
}
