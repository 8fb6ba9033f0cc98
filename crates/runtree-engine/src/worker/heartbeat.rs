//! Renews a worker's lease. It has its own thread and connection, so that activities which block
//! the async threads do not cost the worker its lease.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    Code,
    lease::{Lease, RENEWALS_PER_LEASE, WorkerState},
    schema::{
        ABSENT_VERSION, Commit, CommitResult, RecordKind, Version, decode_versioned_record,
        encode_record,
    },
    to_millis,
};
use runtree_storage::StateStore;
use tokio::time::{Instant, timeout, timeout_at};

use super::session::Session;
use crate::{Result, committer::generate_version, retry::Backoff};

pub(super) struct Heartbeat {
    session: Arc<Session>,
    lease_duration: Duration,
    started_at: runtree_core::Millis,
    version: Version,
    /// The start time of the last successful renewal.
    renewed_at: Instant,
}

impl Heartbeat {
    /// Acquires the lease, and renews it until `session` stops.
    pub async fn start(session: Arc<Session>) -> Result<()> {
        let engine = session.engine();
        let mut heartbeat = Self {
            session: session.clone(),
            lease_duration: engine.config.lease,
            started_at: engine.clock.now(),
            version: ABSENT_VERSION,
            renewed_at: Instant::now(),
        };
        heartbeat.renew_lease(&*engine.store).await?;
        session.worker.registry.set_claim_permission(session.id, true).await?;
        // The worker may have been reaped between the two writes.
        heartbeat.renew_lease(&*engine.store).await?;
        // The session also stops if the task is dropped without having run.
        let stop_on_drop = session.stopped.clone().drop_guard();
        let task = async move {
            heartbeat.run_renewal_loop().await;
            drop(stop_on_drop);
        };
        let spawn_result =
            engine.config.runtime.spawner.spawn_isolated("heartbeat", Box::pin(task));
        spawn_result.map_err(|error| {
            Code::Unreachable.with_message(format!("could not start the heartbeat thread: {error}"))
        })
    }

    /// Renews the lease periodically, and whenever the worker's state changes. Returns when the
    /// session stops, the worker is fenced, or only one renewal interval of the lease remains.
    async fn run_renewal_loop(mut self) {
        let session = self.session.clone();
        let mut store = session.engine().store.clone_with_new_connection();
        let mut worker_state = session.worker.state.subscribe();
        worker_state.mark_changed();
        let renewal_loop = async {
            let interval = self.lease_duration / RENEWALS_PER_LEASE;
            loop {
                let _ = timeout_at(self.renewed_at + interval, worker_state.changed()).await;
                let deadline = self.renewed_at + self.lease_duration - interval;
                let renew_with_retries = async {
                    let mut backoff = Backoff::new();
                    loop {
                        // An unresponsive connection must not consume all of the remaining time.
                        match timeout(interval * 2, self.renew_lease(&*store)).await {
                            Ok(Ok(())) => return Ok(()),
                            Ok(Err(error)) if error.code() == Code::Fenced => return Err(error),
                            Ok(Err(_)) => backoff.sleep().await,
                            Err(_) => store = session.engine().store.clone_with_new_connection(),
                        }
                    }
                };
                if !matches!(timeout_at(deadline, renew_with_retries).await, Ok(Ok(()))) {
                    return;
                }
            }
        };
        session.stopped.run_until_cancelled(renewal_loop).await;
    }

    async fn renew_lease(&mut self, store: &dyn StateStore) -> Result<()> {
        let session = &self.session;
        let renewal_started_at = Instant::now();
        let now = store.get_status().await?.now;
        let mut activities: Vec<_> =
            session.worker.registrations.keys().map(ToString::to_string).collect();
        activities.sort();
        if session.engine().scope.get().is_some() {
            // A scoped worker executes no other process's runs of these activities.
            activities.clear();
        }
        let mut activities_at_max_waiting = activities.clone();
        activities_at_max_waiting
            .retain(|activity| session.worker.is_activity_at_max_waiting(activity));
        let oldest_delivery_times = std::mem::take(&mut *session.oldest_delivery_times.lock());
        let lease = Lease {
            id: session.id,
            name: session.worker.name.to_string(),
            state: *session.worker.state.borrow(),
            activities,
            slot_count: session.worker.slot_count,
            busy_count: session.worker.count_busy_slots(),
            waiting_count: session.worker.count_waiting(),
            activities_at_max_waiting,
            started_at: self.started_at,
            duration_ms: to_millis(self.lease_duration),
            expires_at: now + to_millis(self.lease_duration),
            oldest_delivery_times: oldest_delivery_times
                .into_iter()
                .map(|(queue, published_at)| (queue.to_string(), published_at))
                .collect(),
        };
        while let CommitResult::Conflict(current_records) =
            store_lease(store, &lease, &mut self.version).await?
        {
            let record = current_records.first().and_then(|(_, record)| record.as_deref());
            match record.map(decode_versioned_record::<Lease>) {
                // An earlier renewal was applied, and its response was lost.
                Some(Ok((version, stored_lease))) if stored_lease.state != WorkerState::Lost => {
                    self.version = version;
                }
                _ => return Err(Code::Fenced.with_message("the worker's lease has ended")),
            }
        }
        self.renewed_at = renewal_started_at;
        Ok(())
    }
}

/// Writes `lease` if its record still has `version`, which it then updates. This is the only write
/// that bypasses the committer, whose task a blocking activity could stall.
async fn store_lease(
    store: &dyn StateStore,
    lease: &Lease,
    version: &mut Version,
) -> Result<CommitResult> {
    let key = RecordKind::Worker.to_key(lease.id);
    let next_version = generate_version();
    let commit = Commit {
        shard: lease.id.shard(),
        checks: vec![(key, *version)],
        puts: vec![(key, encode_record(next_version, lease))],
        ..Commit::default()
    };
    let commit_result = store.commit(&commit).await?;
    if commit_result == CommitResult::Applied {
        *version = next_version;
    }
    Ok(commit_result)
}
