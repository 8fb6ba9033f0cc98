//! Detects that a process that executes only its own runs is blocked by another process's run.

use std::sync::Arc;

use runtree_core::{
    Code, Millis, Run, Status,
    lease::Lease,
    schema::{Index, IndexScan, LimiterState, RecordKind, WaitQueueEntry},
};
use runtree_engine::Result;

use super::Inspector;

/// A worker with the activity and a free slot starts a pending run well within this time.
const ABANDONED_AFTER_MS: Millis = 3_000;
/// The number of wait queue entries to read from each shard, starting with the newest.
const SCAN_LIMIT: usize = 256;

impl Inspector {
    /// Checks that the runs of a worker with [`only_own_runs`](crate::Worker::only_own_runs) can
    /// start. Call it on that worker's client; for any other client it returns `Ok`.
    ///
    /// # Errors
    /// Fails if one of those runs waits for a concurrency or rate limit whose permits belong to
    /// other processes' runs, and no worker is available to execute them.
    pub async fn check_own_runs_can_start(&self) -> Result<()> {
        let reader = &self.engine.reader;
        let Some(scope) = self.engine.scope.get() else { return Ok(()) };
        let now = self.engine.clock.now();
        let mut leases: Vec<Lease> = reader.read_all_records(RecordKind::Worker).await?;
        leases.retain(|lease| lease.expires_at >= now);
        // A scoped worker lists no activities. If there is a second one, it may own the run.
        if leases.iter().filter(|lease| lease.activities.is_empty()).count() > 1 {
            return Ok(());
        }
        let stats_by_name = self.get_activity_stats().await?;
        let is_unserved = |activity: &str| {
            stats_by_name.get(activity).is_some_and(|stats| {
                stats.worker_count == 0 && stats.pending_count > 0 && stats.limited_count > 0
            })
        };
        if !stats_by_name.keys().any(|activity| is_unserved(activity)) {
            return Ok(());
        }
        let is_abandoned = |run: &Arc<Run>| {
            run.status == Status::Pending
                && run.due_at + ABANDONED_AFTER_MS < now
                && !scope.contains(run)
        };
        let limiter_states: Vec<LimiterState> =
            reader.read_all_records(RecordKind::LimiterState).await?;
        for state in limiter_states {
            let Some(limiter) = state.limiter else { continue };
            if !is_unserved(&limiter.activity) {
                continue;
            }
            let holder_ids = Vec::from_iter(state.permits.iter().map(|permit| permit.run_id));
            let holders = reader.read_existing_runs(&holder_ids).await?;
            if holders.is_empty() || !holders.iter().all(is_abandoned) {
                continue;
            }
            for shard in scope.list_shards() {
                let scan = IndexScan {
                    is_descending: true,
                    ..IndexScan::new(
                        shard,
                        Index::LimiterWaitQueues,
                        limiter.id.as_bytes(),
                        SCAN_LIMIT,
                    )
                };
                let entries = reader.scan_index(&scan).await?;
                let waiting_ids = Vec::from_iter(
                    entries.iter().filter_map(|entry| Some(WaitQueueEntry::decode(entry)?.run_id)),
                );
                let waiting_runs = reader.read_existing_runs(&waiting_ids).await?;
                if waiting_runs.iter().any(|run| scope.contains(run)) {
                    return Err(Code::WrongStatus.with_message(format!(
                        "the limit or rate of `{}` is held by run {id}, which this process did not \
                         submit and no worker executes; start a worker, or use `runtree cancel {id}`",
                        limiter.activity,
                        id = holders[0].id
                    )));
                }
            }
        }
        Ok(())
    }
}
