//! A session: the state and the tasks of a worker under one lease.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use runtree_core::{
    AttemptOwner, Code, Id, Millis, Problem, Run,
    lease::WorkerState,
    lifecycle::{ClaimRuns, QuarantineMode},
    schema::{Queue, Version},
    types::HashMap,
};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    claim_tracker::{self, ClaimTracker},
    deadlock_monitor::{self, DeadlockMonitor},
    direct_claim::DirectClaim,
    dispatcher,
    heartbeat::Heartbeat,
    quarantine, restart, scoped_dispatcher,
    shared::WorkerShared,
    suspender::{self, Suspender},
};
use crate::{Result, engine::Engine, trace};

/// How often a draining session checks whether it is idle. It bounds the delay of a shutdown.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The number of consecutive idle checks that end a drain. One is not enough, because a parent
/// whose child has just ended is about to resume.
const REQUIRED_IDLE_CHECKS: u32 = 2;

pub struct Session {
    pub worker: Arc<WorkerShared>,
    pub id: Id,
    /// Cancelled when the session must claim no more runs.
    pub draining: CancellationToken,
    /// Cancelled when all attempts must stop.
    pub stopped: CancellationToken,
    /// The tasks that the session waits for when it ends, including claims and attempts.
    pub tasks: TaskTracker,
    /// See [`runtree_core::lease::Lease::oldest_delivery_times`].
    pub oldest_delivery_times: Mutex<HashMap<Queue, Millis>>,
    pub(super) claim_tracker: ClaimTracker,
    pub(super) direct_claim: DirectClaim,
    pub(super) deadlock_monitor: DeadlockMonitor,
    pub(super) suspender: Suspender,
    /// Whether a quarantined run has an exclusive window, during which no other run is started.
    is_exclusive: AtomicBool,
}

impl Session {
    /// Acquires a lease and begins to claim runs.
    pub async fn start(worker: &Arc<WorkerShared>) -> Result<Arc<Self>> {
        let stopped = CancellationToken::new();
        let session = Arc::new(Self {
            worker: worker.clone(),
            id: worker.engine.ids.generate_id(),
            draining: stopped.child_token(),
            stopped,
            tasks: TaskTracker::new(),
            oldest_delivery_times: Mutex::default(),
            claim_tracker: ClaimTracker::default(),
            direct_claim: DirectClaim::default(),
            deadlock_monitor: DeadlockMonitor::default(),
            suspender: Suspender::default(),
            is_exclusive: false.into(),
        });
        Heartbeat::start(session.clone()).await?;
        if worker.engine.scope.get().is_some() {
            session.tasks.spawn(scoped_dispatcher::run_scoped_dispatcher(session.clone()));
        } else {
            session.tasks.spawn(dispatcher::run_dispatcher(session.clone()));
        }
        session.tasks.spawn(quarantine::run_quarantine_task(session.clone()));
        session.tasks.spawn(restart::run_restart_task(session.clone()));
        // Not tracked by `tasks`, because they must keep running for the attempts that finish during
        // a drain.
        tokio::spawn(suspender::run_suspender(session.clone()));
        tokio::spawn(deadlock_monitor::run_deadlock_monitor(session.clone()));
        session.tasks.spawn(claim_tracker::run_claim_tracker(session.clone()));
        Ok(session)
    }

    pub fn engine(&self) -> &Engine {
        &self.worker.engine
    }

    pub fn is_exclusive(&self) -> bool {
        self.is_exclusive.load(Relaxed)
    }

    pub(super) fn set_exclusive(&self, is_exclusive: bool) {
        self.is_exclusive.store(is_exclusive, Relaxed);
    }

    /// Stops claiming runs, and waits up to `timeout` until the only remaining attempts are waiting
    /// parents that can be requeued.
    pub async fn drain(&self, timeout: Duration) {
        self.draining.cancel();
        self.worker.state.send_replace(WorkerState::Stopping);
        self.tasks.close();
        let wait_until_idle = async {
            let mut idle_check_count = 0;
            while idle_check_count < REQUIRED_IDLE_CHECKS {
                tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
                let is_idle = self.worker.count_busy_slots() == 0
                    && self.worker.at_most_once_count.load(Relaxed) == 0;
                idle_check_count = if is_idle { idle_check_count + 1 } else { 0 };
            }
        };
        tokio::select! {
            biased;
            () = wait_until_idle => {}
            () = self.tasks.wait() => {}
            () = tokio::time::sleep(timeout) => {}
        }
    }

    /// Stops all attempts, requeues their runs and releases the lease.
    pub async fn end(&self) -> Result<()> {
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.worker.registry.reclaim_worker(self.id, None).await
    }

    /// Builds the command that claims `run_ids`. Returns `None` if `activity` is not registered in
    /// this worker.
    pub fn build_claim(
        &self,
        activity: &Arc<str>,
        run_ids: Vec<Id>,
        quarantine_mode: QuarantineMode,
    ) -> Option<ClaimRuns> {
        let recoveries = self.worker.registrations.get(activity)?.definition.recoveries;
        let owner = AttemptOwner {
            worker_name: self.worker.name.clone(),
            claim_token: fastrand::u64(..),
            recoveries,
        };
        let activity = activity.clone();
        Some(ClaimRuns {
            run_ids,
            activity,
            worker_id: self.id,
            owner,
            quarantine_mode,
            traces: Vec::new(),
        })
    }

    /// Claims `runs`, which must have one activity and shard, and starts those that it wins.
    /// `slots` has a permit for each run. The tracker in `quarantine_test` counts the started
    /// attempts.
    ///
    /// The command is sent immediately, and the returned future must be awaited. It resolves to the
    /// run id and the attempt number of each claimed attempt.
    pub fn claim_runs(
        self: &Arc<Self>,
        runs: Vec<(Version, Arc<Run>)>,
        slots: OwnedSemaphorePermit,
        quarantine_test: Option<(QuarantineMode, TaskTracker)>,
    ) -> impl Future<Output = Result<Vec<(Id, u32)>>> + use<> {
        let (quarantine_mode, tracker) = quarantine_test.unzip();
        let run_ids = runs.iter().map(|(_, run)| run.id).collect();
        let first_run = runs.first().map(|(_, run)| run.clone());
        let commit = first_run.and_then(|first_run| {
            let mut claim = self.build_claim(
                &first_run.get_routing_activity(),
                run_ids,
                quarantine_mode.unwrap_or(QuarantineMode::None),
            )?;
            claim.traces = trace::create_missing_traces(
                runs.iter().map(|(_, run)| &**run),
                self.worker.engine.clock.now(),
            );
            Some(self.worker.engine.committer.commit_with_cached_runs(
                first_run.id.shard(),
                claim,
                runs,
            ))
        });
        let session = self.clone();
        async move {
            let Some(commit) = commit else { return Ok(Vec::new()) };
            let claimed = commit.await.inspect_err(|error| match error.code() {
                // The record may be from a newer release, whose workers can claim it.
                Code::Unreadable => tracing::error!("a run could not be claimed: {error}"),
                _ => session.stop_after_store_error(error),
            })?;
            let claimed_attempts = claimed.runs.iter().map(|run| (run.id, run.attempt)).collect();
            session.start_attempts(claimed.runs, claimed.claim_entry, slots, tracker);
            Ok(claimed_attempts)
        }
    }

    /// Stops the session after the state store has rejected a write. Releasing the lease then
    /// reclaims the affected runs, which would otherwise stay `running`.
    pub(super) fn stop_after_store_error(&self, error: &Problem) {
        tracing::warn!(
            "the state store rejected a write, so the worker releases its lease: {error}"
        );
        self.stopped.cancel();
    }
}
