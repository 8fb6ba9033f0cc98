//! Finds runnable work that is not running, and its cause.

use std::{collections::BTreeMap, fmt, time::Duration};

use runtree_core::{
    Millis, SHARD_COUNT,
    deadlock::Deadlock,
    lease::{Lease, WorkerState},
    schema::{
        Index, IndexScan, OutboxEntry, Queue, QueueClass, RecordKind, VictimPriority,
        decode_claim_entry, decode_entry_run_ids, decode_entry_time,
    },
    types::{HashMap, HumanDuration},
};
use runtree_engine::{Result, retry::retry_with_timeout, services::deadlock::find_deadlocks};
use serde::Serialize;

use super::{ActivityStats, Inspector};

/// Background tasks and idle workers act well within this time.
const OVERDUE_MS: Millis = 10_000;
/// Like [`OVERDUE_MS`], for work that takes several steps, such as republishing a lost message.
const LONG_OVERDUE_MS: Millis = 30_000;
/// The maximum number of index entries to read from one shard, which bounds the cost of a check.
const SCAN_LIMIT: usize = 1_000;

/// The reason that runnable work is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StallCause {
    /// No ready worker has registered the activity.
    NoWorker,
    /// All slots of the activity's workers are in use.
    SlotsBusy,
    /// The activity has `recoveries = 0`, so its waiting runs cannot be suspended, and all of its
    /// workers have reached `max_waiting`.
    MaxWaiting,
    /// Runs requested a child with a changed input, and stay pending until they are resumed.
    ReplayMismatch,
    /// The activity's workers have free slots, but the broker delivers no message.
    NotDelivered,
    /// The runs are quarantined after repeated worker crashes, and start one group at a time.
    Isolation,
    /// A worker's lease has expired, and its runs have not been recovered yet.
    WorkerLost,
    /// No process runs the background tasks.
    NoCoordinator,
    /// The state store is nearly full, so new roots and schedules do not start.
    StoreFull,
    /// The state store cannot make a write durable.
    #[serde(rename = "writes_refused")]
    WritesRejected,
}

impl StallCause {
    /// Returns whether the work is only delayed, and continues without an operator's action.
    pub fn is_delay(self) -> bool {
        matches!(self, Self::SlotsBusy | Self::WorkerLost)
    }

    /// Returns the suggested fix for an operator.
    pub fn get_fix(self) -> &'static str {
        match self {
            Self::NoWorker => {
                "start a worker that registers it (for a flow, its `each`), or cancel its runs"
            }
            Self::SlotsBusy => "add workers, or raise slots",
            Self::MaxWaiting => {
                "add workers, raise max_waiting, or raise recoveries so that waiting runs can be suspended"
            }
            Self::ReplayMismatch => {
                "compare the two inputs in each run's error, then use `runtree resume ID`"
            }
            Self::NotDelivered => "check RabbitMQ, and that a coordinator is running",
            Self::Isolation => {
                "find out why workers crash; more workers clear the quarantine sooner"
            }
            Self::WorkerLost => "find out why the worker stopped; a coordinator recovers its runs",
            Self::NoCoordinator => "start a coordinator, or a worker without --no-coordinator",
            Self::StoreFull => "add memory or disk space, or lower max_bytes with `runtree apply`",
            Self::WritesRejected => "restore Redis's replicas or persistence, as the message says",
        }
    }
}

impl fmt::Display for StallCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Runnable work that is not running.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stall {
    /// The reason for the stall.
    pub cause: StallCause,
    /// The affected activity, or `None` if the stall affects the whole namespace.
    pub activity: Option<String>,
    /// A sentence that describes the cause. Names are enclosed in backticks.
    pub detail: String,
}

impl Stall {
    fn for_namespace(cause: StallCause, detail: String) -> Self {
        Self { cause, activity: None, detail }
    }

    fn for_activity(cause: StallCause, activity: &str, detail: impl fmt::Display) -> Self {
        Self { cause, activity: Some(activity.into()), detail: format!("`{activity}` {detail}") }
    }
}

fn truncate_to_seconds(age_ms: Millis) -> HumanDuration {
    HumanDuration(Duration::from_secs(age_ms / 1_000))
}

/// Diagnoses a queue whose oldest run has been pending for `age_ms`. `workers` are the ready
/// workers that have registered its activity.
fn diagnose_queue(queue: &Queue, age_ms: Millis, workers: &[&Lease]) -> Option<Stall> {
    if workers.is_empty() || age_ms < OVERDUE_MS {
        return None;
    }
    let queue_name = queue.to_string();
    let is_at_max_waiting = |worker: &Lease| {
        queue.class == QueueClass::Roots
            && worker.activities_at_max_waiting.iter().any(|name| **name == *queue.activity)
    };
    let is_saturated = |worker: &Lease| {
        let has_deliveries =
            worker.oldest_delivery_times.iter().any(|(name, _)| *name == queue_name);
        is_at_max_waiting(worker) || worker.busy_count >= worker.slot_count || has_deliveries
    };
    let (cause, reason) = if workers.iter().all(|worker| is_at_max_waiting(worker)) {
        (
            StallCause::MaxWaiting,
            "all of its workers are at max_waiting, and recoveries = 0 forbids suspension",
        )
    } else if age_ms < LONG_OVERDUE_MS {
        return None;
    } else if workers.iter().all(|worker| is_saturated(worker)) {
        (StallCause::SlotsBusy, "all slots of its workers are in use")
    } else {
        (StallCause::NotDelivered, "its workers have free slots but receive no message")
    };
    let detail =
        format_args!("has had a run pending for {}, and {reason}", truncate_to_seconds(age_ms));
    Some(Stall::for_activity(cause, &queue.activity, detail))
}

impl Inspector {
    /// Lists the runnable work that is not running, with the cause of each stall. The cost is
    /// independent of the number of runs.
    ///
    /// A run that is suspended, or blocked by a delay, a concurrency limit or a rate limit, is not
    /// runnable.
    pub async fn list_stalls(&self) -> Result<Vec<Stall>> {
        let engine = &self.engine;
        let mut stalls = Vec::new();
        if let Err(error) = engine.store.check_writable().await {
            stalls.push(Stall::for_namespace(StallCause::WritesRejected, error.to_string()));
        }
        if let Some(reason) = retry_with_timeout(|| engine.capacity.refresh()).await? {
            let detail = format!("new roots are rejected: {reason}");
            stalls.push(Stall::for_namespace(StallCause::StoreFull, detail));
        }
        let leases: Vec<Lease> = engine.reader.read_all_records(RecordKind::Worker).await?;
        let now = engine.clock.now();
        for lease in &leases {
            let has_runs = lease.busy_count + lease.waiting_count > 0;
            if lease.expires_at < now && has_runs {
                let detail = format!(
                    "the worker `{}` is lost, and its runs have not been recovered yet",
                    lease.name
                );
                stalls.push(Stall::for_namespace(StallCause::WorkerLost, detail));
            }
        }
        stalls.extend(self.find_overdue_background_task(&leases).await?);
        stalls.extend(self.list_activity_stalls(&leases).await?);
        Ok(stalls)
    }

    async fn list_activity_stalls(&self, leases: &[Lease]) -> Result<Vec<Stall>> {
        let engine = &self.engine;
        let stats_by_name = self.get_activity_stats().await?;
        let mut stalls = Vec::new();
        for (activity, ActivityStats { pending_count, worker_count, blocked_count, .. }) in
            &stats_by_name
        {
            if *blocked_count > 0 {
                let detail = format_args!("has {blocked_count} blocked by a replay mismatch");
                stalls.push(Stall::for_activity(StallCause::ReplayMismatch, activity, detail));
            }
            if *pending_count > 0 && *worker_count == 0 {
                let detail =
                    format_args!("has {pending_count} pending and no worker that is ready");
                stalls.push(Stall::for_activity(StallCause::NoWorker, activity, detail));
            }
        }
        let now = engine.clock.now();
        let oldest_entries = retry_with_timeout(|| {
            engine.reader.read_oldest_outbox_entries(QueueClass::Children..=QueueClass::Roots)
        })
        .await?;
        let mut oldest_entries = Vec::from_iter(oldest_entries.into_values());
        oldest_entries.sort_by(|first, second| first.queue.cmp(&second.queue));
        for OutboxEntry { queue, dispatched_at: enqueued_at, .. } in oldest_entries {
            let serves_queue = |lease: &&Lease| {
                lease.state == WorkerState::Ready
                    && lease.expires_at >= now
                    && lease.activities.iter().any(|name| **name == *queue.activity)
            };
            let workers = Vec::from_iter(leases.iter().filter(serves_queue));
            stalls.extend(diagnose_queue(&queue, now.saturating_sub(enqueued_at), &workers));
        }
        let mut quarantined_counts = BTreeMap::<_, usize>::new();
        for entry in
            self.scan_all_shards(Index::Outbox, &[QueueClass::Quarantine as u8], SCAN_LIMIT).await?
        {
            if let Some(outbox) = OutboxEntry::decode(&entry) {
                *quarantined_counts.entry(outbox.queue.activity).or_default() += outbox.runs.len();
            }
        }
        for (activity, run_count) in quarantined_counts {
            if stats_by_name.get(&*activity).is_some_and(|stats| stats.pending_count > 0) {
                let detail = format_args!(
                    "has {run_count} pending in isolation, after repeated worker crashes"
                );
                stalls.push(Stall::for_activity(StallCause::Isolation, &activity, detail));
            }
        }
        Ok(stalls)
    }

    async fn scan_all_shards(
        &self,
        index: Index,
        prefix: &[u8],
        limit: usize,
    ) -> Result<Vec<bytes::Bytes>> {
        let scans = Vec::from_iter(
            (0..SHARD_COUNT).map(|shard| IndexScan::new(shard, index, prefix, limit)),
        );
        Ok(retry_with_timeout(|| self.engine.store.scan_indexes(&scans)).await?.concat())
    }

    /// Detects that no coordinator is running. Coordinators hold no lease, so their absence is
    /// inferred from overdue work.
    async fn find_overdue_background_task(&self, leases: &[Lease]) -> Result<Option<Stall>> {
        let engine = &self.engine;
        let mut due_times = Vec::new();
        // Finalization is due at time 0, so its age is that of its run's end.
        let mut finalizing_ids = Vec::new();
        for (index, task) in
            [(Index::Timers, "a timer"), (Index::LimiterChecks, "a limit's admission")]
        {
            for entry in self.scan_all_shards(index, &[], 1).await? {
                match decode_entry_time(&entry) {
                    0 => finalizing_ids.extend(decode_entry_run_ids(&entry)),
                    due_at => due_times.push((due_at, task)),
                }
            }
        }
        for run in engine.reader.read_existing_runs(&finalizing_ids).await? {
            if let Some(ended_at) = run.ended_at {
                due_times.push((ended_at + LONG_OVERDUE_MS, "the finalization of an ended run"));
            }
        }
        for lease in leases {
            let due_at = lease.expires_at + lease.duration_ms;
            due_times.push((due_at, "the recovery of a lost worker's runs"));
        }

        let Some((due_at, task)) = due_times.into_iter().min() else { return Ok(None) };
        let age_ms = engine.clock.now().saturating_sub(due_at);
        let detail = format!(
            "{task} is overdue by {}, so no coordinator is running",
            truncate_to_seconds(age_ms)
        );
        Ok((age_ms >= OVERDUE_MS).then(|| Stall::for_namespace(StallCause::NoCoordinator, detail)))
    }

    /// Lists the deadlocks that no worker has resolved yet. It reads the records of running runs.
    pub(crate) async fn list_deadlocks(&self) -> Result<Vec<Deadlock>> {
        let entries = self.scan_all_shards(Index::ClaimedAttempts, &[], SCAN_LIMIT).await?;
        let attempts: HashMap<_, _> =
            entries.iter().flat_map(|entry| decode_claim_entry(entry)).collect();
        let claimed_ids = Vec::from_iter(attempts.into_keys());
        let mut runs = self.engine.reader.read_existing_runs(&claimed_ids).await?;
        runs.retain(|run| {
            run.get_wait_set().is_some_and(|waits| waits.priority != VictimPriority::Never)
        });
        let waiting_ids = Vec::from_iter(runs.iter().map(|run| run.id));
        find_deadlocks(&self.engine.reader, &self.catalog, &waiting_ids).await
    }
}
