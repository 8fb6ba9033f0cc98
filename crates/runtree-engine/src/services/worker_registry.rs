//! The records of workers, each of which is a lease.

use std::sync::Arc;

use futures_util::future::try_join_all;
use runtree_core::{
    Id, Millis, SHARD_COUNT,
    lease::{ReclaimAttempts, SetClaimPermission},
    schema::{Index, IndexScan, RecordKind},
    transaction::ReplaceRecords,
};

use crate::{Result, engine::Engine, retry::retry_with_timeout};

/// The attempts reclaimed in each shard at a time, which bounds the commands in flight.
const SCAN_PAGE_SIZE: usize = 256;

/// Grants and revokes workers' permission to claim runs, and reclaims their attempts.
#[derive(Clone)]
pub struct WorkerRegistry {
    engine: Arc<Engine>,
}

impl WorkerRegistry {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine }
    }

    /// Grants or revokes, in every shard, the permission of `worker_id` to claim runs.
    pub async fn set_claim_permission(&self, worker_id: Id, is_granted: bool) -> Result<()> {
        try_join_all((0..SHARD_COUNT).map(|shard| {
            self.engine
                .committer
                .commit_with_timeout(shard, SetClaimPermission { worker_id, is_granted })
        }))
        .await
        .map(drop)
    }

    /// Ends the lease of `worker`: revokes its claim permission, reclaims its attempts, and then
    /// deletes its record. Each step is idempotent, so any process can resume an interrupted call.
    pub async fn reclaim_worker(&self, worker: Id, crashed_by: Option<Millis>) -> Result<()> {
        self.set_claim_permission(worker, false).await?;
        let build_scan = |shard| {
            IndexScan::new(shard, Index::ClaimedAttempts, worker.as_bytes(), SCAN_PAGE_SIZE)
        };
        let scans: Vec<_> = (0..SHARD_COUNT).map(build_scan).collect();
        loop {
            let pages = retry_with_timeout(|| self.engine.store.scan_indexes(&scans)).await?;
            let mut commits = Vec::new();
            for (shard, page) in (0..).zip(pages) {
                for entry in page {
                    let command = ReclaimAttempts { claim_entry: entry, crashed_by };
                    commits.push(self.engine.committer.commit_with_timeout(shard, command));
                }
            }
            if try_join_all(commits).await?.is_empty() {
                break;
            }
        }
        let mut command = ReplaceRecords::default();
        command.delete_record(RecordKind::Worker.to_key(worker));
        self.engine.committer.commit_with_timeout(worker.shard(), command).await.map(drop)
    }
}
