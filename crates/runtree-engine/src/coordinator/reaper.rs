//! The reaper, which reclaims the runs of workers whose leases have expired.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use runtree_core::{
    Id,
    lease::{Lease, WorkerState},
    schema::{RecordKind, decode_versioned_record},
    transaction::ReplaceResult,
};
use tokio::time::Instant;

use super::MaintenanceTask;
use crate::{Result, engine::Engine, services::worker_registry::WorkerRegistry};

/// Leases are checked this often per lease duration, so that polling adds little to the recovery
/// time.
const POLLS_PER_LEASE: u32 = 10;
/// Bounds the delay that polling adds when the lease is long.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Reaper {
    engine: Arc<Engine>,
    workers: WorkerRegistry,
    /// The start and the end of the period in which the state store has been continuously
    /// available.
    store_available_interval: Option<(Instant, Instant)>,
    /// The time of the last scan for claim permissions that have no worker record.
    last_orphan_scan_at: Option<Instant>,
}

impl Reaper {
    pub fn new(engine: Arc<Engine>, workers: WorkerRegistry) -> Self {
        Self { engine, workers, store_available_interval: None, last_orphan_scan_at: None }
    }
}

impl MaintenanceTask for Reaper {
    const NAME: &str = "checking for expired leases";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        let lease_duration = engine.config.lease;
        let store_available_interval = self.store_available_interval.take();
        engine.capacity.refresh().await?;
        // While commits are rejected, reads still succeed but no lease can be renewed.
        engine.store.check_writable().await?;
        let now = engine.clock.now();
        // Claim permissions are read before worker records, because a worker writes its record
        // first.
        let mut orphaned_worker_ids = BTreeSet::<Id>::new();
        if self.last_orphan_scan_at.is_none_or(|scanned_at| scanned_at.elapsed() >= lease_duration)
        {
            orphaned_worker_ids
                .extend(engine.reader.read_all_records::<Id>(RecordKind::ClaimPermission).await?);
            self.last_orphan_scan_at = Some(Instant::now());
        }
        let records = engine.store.read_all_records(RecordKind::Worker).await?;
        let available_since = match store_available_interval {
            Some((start, end)) if end.elapsed() < lease_duration / 2 => start,
            _ => Instant::now(),
        };

        // An unreadable record must not prevent the other workers from being reaped.
        let mut lost_workers = Vec::new();
        let mut result = Ok(());
        for record in records {
            let (version, worker) = match decode_versioned_record::<Lease>(&record) {
                Ok(lease) => lease,
                Err(error) => {
                    // Any of these ids may belong to the unreadable record.
                    orphaned_worker_ids.clear();
                    result = Err(error);
                    continue;
                }
            };
            orphaned_worker_ids.remove(&worker.id);
            if worker.state != WorkerState::Lost {
                if !worker.is_reclaimable(now, available_since.elapsed().as_millis() as u64) {
                    continue;
                }
                let command = worker.build_mark_lost_command(version);
                if engine.committer.commit_with_timeout(worker.id.shard(), command).await?
                    == ReplaceResult::Conflict
                {
                    continue;
                }
                tracing::warn!(
                    worker = worker.name,
                    "a worker's lease has expired; reclaiming its runs"
                );
            }
            lost_workers.push((worker.id, worker.estimate_crash_time()));
        }
        // A delayed grant of claim permission can be applied after its worker has been removed.
        let orphaned_workers = orphaned_worker_ids.into_iter().map(|worker_id| (worker_id, now));
        for (worker_id, crashed_by) in lost_workers.into_iter().chain(orphaned_workers) {
            match self.workers.reclaim_worker(worker_id, Some(crashed_by)).await {
                Err(error) if error.is_transient() => return Err(error),
                reclaim_result => result = result.and(reclaim_result),
            }
        }
        self.store_available_interval = Some((available_since, Instant::now()));
        let poll_interval = (lease_duration / POLLS_PER_LEASE).min(MAX_POLL_INTERVAL);
        tokio::time::sleep(engine.config.get_poll_interval(poll_interval)).await;
        result
    }
}
