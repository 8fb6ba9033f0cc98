//! The interface of the state store.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use runtree_core::{
    Millis,
    schema::{Commit, CommitResult, IndexScan, MemoryUsage, RecordKey, RecordKind},
};

use crate::Result;

/// The source of truth for every run: versioned records, sorted indexes and counters.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// Compare-and-swap: applies all of `commit` durably if its version checks pass, and otherwise
    /// none of it. After an error, it is unknown whether `commit` was applied.
    async fn commit(&self, commit: &Commit) -> Result<CommitResult>;

    /// Fails with the cause if commits are currently refused. Costs at most a few round trips.
    async fn check_writable(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the record of each of `keys`, in order. A record may come from a commit that is not
    /// yet durable.
    async fn read_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>>;

    /// Like [`StateStore::read_records`], but returns only once the records are durable, so that a
    /// failover cannot roll them back. Fails while commits are refused.
    async fn read_durable_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        self.read_records(keys).await
    }

    /// Returns every record of `kind`. It is not paginated, so `kind` must have few records.
    async fn read_all_records(&self, kind: RecordKind) -> Result<Vec<Bytes>>;

    /// Returns the number of records of `kind` in all shards.
    async fn count_records(&self, kind: RecordKind) -> Result<u64>;

    /// Returns the name and value of every counter. A name may occur once per shard.
    async fn read_counters(&self) -> Result<Vec<(Bytes, i64)>>;

    /// Returns the index entries that each of `scans` selects, in order.
    async fn scan_indexes(&self, scans: &[IndexScan]) -> Result<Vec<Vec<Bytes>>>;

    /// Reads the store's clock, capacity and replication id.
    async fn get_status(&self) -> Result<StoreStatus>;

    /// Streams the notification of every later commit. The stream ends if a notification may have
    /// been missed.
    async fn subscribe_to_notifications(&self) -> Result<BoxStream<'static, Bytes>>;

    /// Returns a handle to the same store that works on another async runtime even while the
    /// threads of the current runtime are blocked.
    fn clone_with_new_connection(&self) -> Arc<dyn StateStore>;

    /// Returns the worker records if the keys or tables still have their format 1 names. In that
    /// case, only this method and [`StateStore::get_status`] may be called until
    /// [`StateStore::migrate_layout`] has returned.
    async fn read_format_1_workers(&self) -> Result<Option<Vec<Bytes>>> {
        Ok(None)
    }

    /// Renames the keys or tables of format 1, so that every command of a 0.1.0 process fails. It
    /// is idempotent, and safe to interrupt and to run concurrently.
    async fn migrate_layout(&self) -> Result<()> {
        Ok(())
    }
}

/// The result of [`StateStore::get_status`].
#[derive(Clone, Debug)]
pub struct StoreStatus {
    /// The store's clock, which leases and timers use.
    pub now: Millis,
    /// Set if the store is nearly full, to the reason why it should accept no new root runs.
    pub full_reason: Option<String>,
    /// Changes when the store may have lost its latest commits, as in a failover.
    pub replication_id: String,
    /// `None` unless the store has a memory limit.
    pub memory_usage: Option<MemoryUsage>,
}
