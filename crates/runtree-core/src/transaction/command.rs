//! The interface of every state transition.

use bytes::Bytes;

use super::Transaction;
use crate::{
    schema::{Index, to_activity_entry},
    types::Problem,
};

/// A rough size of what a run's record and index entries add to a commit.
pub const RUN_OVERHEAD_BYTES: usize = 1 << 10;

/// A change to the records of one shard: a pure function of the records that it reads and the time.
///
/// A command may be applied many times before one result is committed, and once more if the
/// response to that commit is lost. So it must be idempotent, and must return any error before it
/// writes.
pub trait Command: Send + Sync + 'static {
    type Output: Send + 'static;

    /// Whether the sender is likely to send another command as soon as this one completes.
    const IS_CLOSED_LOOP: bool = false;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem>;

    /// Estimates the bytes that the command writes, so that the size of a commit can be bounded.
    fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES
    }
}

/// Removes an entry from an index. A `Created` entry is also removed from `CreatedByActivity`.
pub struct RemoveIndexEntry(pub Index, pub Bytes);

impl Command for RemoveIndexEntry {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Self(index, entry) = self;
        tx.remove_entry(*index, entry.clone());
        if *index == Index::Created {
            tx.remove_entry(Index::CreatedByActivity, to_activity_entry(entry));
        }
        Ok(())
    }
}
