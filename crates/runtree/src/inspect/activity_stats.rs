//! Run counts for each activity, and the health probe.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::try_join;
use runtree_core::{
    Code, Definition, FlowPlan, KeepActive, Limit, Status,
    flow::get_batch_activity_name,
    get_name_scope,
    lease::WorkerState,
    schema::{Counter, DURATION_BUCKET_BOUNDS_MS, QueueClass},
    types::{HumanDuration, format_rate},
};
use runtree_engine::{Result, retry::retry_with_timeout};
use serde::Serialize;

use super::Inspector;

/// Short, so that the probe responds before its caller times out.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The statistics of one activity's runs in the whole namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Load))]
#[non_exhaustive]
pub struct ActivityStats {
    /// The number of ready workers that have registered the activity.
    #[serde(rename = "workers")]
    pub worker_count: usize,
    /// The number of runs that are ready for a worker: the backlog.
    #[serde(rename = "pending")]
    pub pending_count: u64,
    /// How long the oldest run of the backlog has been in its queue, in seconds.
    #[serde(rename = "oldest_seconds")]
    pub backlog_age_seconds: f64,
    /// The number of pending runs that a concurrency or rate limit blocks. They are not part of the
    /// backlog.
    #[serde(rename = "limited")]
    pub limited_count: u64,
    /// The number of manual runs that await completion.
    #[serde(rename = "open")]
    pub open_count: u64,
    /// The number of runs that occupy a slot.
    #[serde(rename = "running")]
    pub running_count: u64,
    /// The number of runs that are waiting in a worker. They occupy no slot.
    #[serde(rename = "waiting")]
    pub waiting_count: u64,
    /// The number of suspended runs, which need no worker until a wait can return.
    #[serde(rename = "suspended")]
    pub suspended_count: u64,
    /// The number of pending runs that a replay mismatch blocks. They are not part of the backlog.
    #[serde(rename = "blocked")]
    pub blocked_count: u64,
    /// The number of runs in a delay or a retry back-off.
    #[serde(rename = "scheduled")]
    pub scheduled_count: u64,
    /// The number of runs that are deferred until another run ends.
    #[serde(rename = "deferred")]
    pub deferred_count: u64,
    /// The cumulative number of succeeded runs. Retention does not reduce the cumulative counts.
    #[serde(rename = "succeeded")]
    pub succeeded_count: u64,
    /// The cumulative number of failed runs.
    #[serde(rename = "failed")]
    pub failed_count: u64,
    /// The cumulative number of cancelled runs.
    #[serde(rename = "cancelled")]
    pub cancelled_count: u64,
    /// The cumulative number of skipped runs.
    #[serde(rename = "skipped")]
    pub skipped_count: u64,
    /// The durations of the ended runs, measured from the start of their first attempt.
    #[serde(skip)]
    pub durations: DurationHistogram,
}

/// A histogram of run durations.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DurationHistogram {
    counts: [u64; DURATION_BUCKET_BOUNDS_MS.len() + 1],
    sum: Duration,
}

impl DurationHistogram {
    /// Returns the upper bound and the run count of each bucket. The counts are not cumulative, and
    /// the last bucket has no upper bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bounds = DURATION_BUCKET_BOUNDS_MS.map(Duration::from_millis).map(Some);
        bounds.into_iter().chain([None]).zip(self.counts)
    }

    /// Returns the sum of all durations.
    pub fn sum(&self) -> Duration {
        self.sum
    }
}

impl ActivityStats {
    fn add_counter(&mut self, counter: Counter, value: u64) {
        match counter {
            Counter::DurationSum => self.durations.sum += Duration::from_millis(value),
            Counter::Waiting => self.waiting_count += value,
            Counter::Suspended => self.suspended_count += value,
            Counter::ReplayMismatch => self.blocked_count += value,
            Counter::Throttled => self.limited_count += value,
            Counter::PendingManual => self.open_count += value,
            Counter::Runs(status) => self.add_runs(status, value),
            Counter::DurationBucket(status, bucket_index) => {
                self.durations.counts
                    [usize::from(bucket_index).min(DURATION_BUCKET_BOUNDS_MS.len())] += value;
                self.add_runs(status, value);
            }
        }
    }

    fn add_runs(&mut self, status: Status, run_count: u64) {
        match status {
            Status::Deferred => self.deferred_count += run_count,
            Status::Scheduled => self.scheduled_count += run_count,
            Status::Pending => self.pending_count += run_count,
            Status::Running => self.running_count += run_count,
            Status::Succeeded => self.succeeded_count += run_count,
            Status::Failed => self.failed_count += run_count,
            Status::Cancelled => self.cancelled_count += run_count,
            Status::Skipped => self.skipped_count += run_count,
        }
    }
}

/// An activity in the catalog, with its statistics. The CLI prints its JSON form.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ActivityInfo {
    /// The fully qualified name.
    pub name: String,
    /// The UUID, if the activity has one.
    pub id: Option<String>,
    /// Whether other services may start the activity.
    pub external: bool,
    /// The input fields that must be present and not blank.
    pub required: Vec<String>,
    /// The number of failed attempts after which a run fails.
    pub attempts: u32,
    /// The delay before the first retry.
    pub backoff: HumanDuration,
    /// The maximum duration of one attempt.
    pub timeout: Option<HumanDuration>,
    /// How many times a run is executed again after its worker is lost while executing it.
    pub recoveries: u32,
    /// Whether the activity has no handler, so that its runs are completed manually.
    pub manual: bool,
    /// The flow's plan, if the activity is a flow.
    pub flow: Option<FlowPlan>,
    /// The concurrency limit.
    pub limit: Option<Limit>,
    /// The rate limit on starting attempts.
    pub rate: Option<String>,
    /// How long a run waits in a worker before it is suspended.
    pub suspend_after: Option<HumanDuration>,
    /// The lifetime of an instance.
    pub keep_active: Option<KeepActive>,
    /// The statistics of the activity's runs.
    #[serde(flatten)]
    pub stats: ActivityStats,
}

impl Inspector {
    /// Returns the statistics of each activity that has had a run or has a worker, keyed by name.
    /// The cost is independent of the number of runs.
    pub async fn get_activity_stats(&self) -> Result<BTreeMap<String, ActivityStats>> {
        let engine = &self.engine;
        let mut stats_by_name = BTreeMap::<String, ActivityStats>::new();
        for (field, value) in retry_with_timeout(|| engine.store.read_counters()).await? {
            if let Some((counter, activity)) = Counter::decode(&field) {
                let stats = stats_by_name.entry(activity.into()).or_default();
                stats.add_counter(counter, value.max(0) as u64);
            }
        }

        let oldest_entries = retry_with_timeout(|| {
            engine.reader.read_oldest_outbox_entries(QueueClass::Children..=QueueClass::Quarantine)
        })
        .await?;
        let get_backlog_age_seconds = |stats: &ActivityStats, routing_activity: &str| {
            // The outbox entry of cancelled runs remains until a worker consumes it.
            if stats.pending_count == 0 {
                return 0.0;
            }
            let max_age_ms = oldest_entries
                .values()
                .filter(|entry| *entry.queue.activity == *routing_activity)
                .map(|entry| engine.clock.now().saturating_sub(entry.dispatched_at))
                .max();
            max_age_ms.unwrap_or(0) as f64 / 1e3
        };
        for (name, stats) in &mut stats_by_name {
            stats.backlog_age_seconds = get_backlog_age_seconds(stats, name);
        }

        for worker in self.list_workers().await? {
            if worker.state == WorkerState::Ready {
                for activity in worker.activities {
                    stats_by_name.entry(activity).or_default().worker_count += 1;
                }
            }
        }

        // A flow and its batches use the workers and the queues of the flow's item activity.
        for Definition { name, flow, .. } in self.catalog.list_activities().await? {
            let Some(plan) = flow else { continue };
            let item_activity =
                match self.catalog.find_in_scope(get_name_scope(&name), &plan.each).await {
                    Ok(definition) => definition.name,
                    Err(_) => plan.each,
                };
            let worker_count =
                stats_by_name.get(&item_activity).map_or(0, |stats| stats.worker_count);
            let inherit_queue_stats = |stats: &mut ActivityStats| {
                stats.worker_count = worker_count;
                stats.backlog_age_seconds = get_backlog_age_seconds(stats, &item_activity);
            };
            if let Some(batch_stats) = stats_by_name.get_mut(&get_batch_activity_name(&name)) {
                inherit_queue_stats(batch_stats);
            }
            inherit_queue_stats(stats_by_name.entry(name).or_default());
        }
        Ok(stats_by_name)
    }

    /// Like [`Client::activities`](crate::Client::activities), with each activity's statistics.
    pub async fn list_activity_stats(&self) -> Result<Vec<ActivityInfo>> {
        let mut stats_by_name = self.get_activity_stats().await?;
        let build_info = |activity: Definition| ActivityInfo {
            stats: stats_by_name.remove(&activity.name).unwrap_or_default(),
            name: activity.name,
            id: activity.id.map(|id| id.to_string()),
            external: activity.external,
            required: activity.required,
            attempts: activity.retries.attempts,
            backoff: activity.retries.backoff.into(),
            timeout: activity.timeout.map(Into::into),
            recoveries: activity.recoveries,
            manual: activity.manual,
            flow: activity.flow.map(|plan| *plan),
            limit: activity.limit,
            rate: activity.rate.map(format_rate),
            suspend_after: activity.suspend_after.map(Into::into),
            keep_active: activity.keep_active,
        };
        Ok(self.catalog.list_activities().await?.into_iter().map(build_info).collect())
    }

    /// Checks that the state store responds and that the broker accepts a message.
    ///
    /// # Errors
    /// Fails with [`Code::Unreachable`] unless both succeed within 2 s. The error names only the
    /// component, so it is safe to show to an unauthenticated caller.
    pub async fn check_health(&self) -> Result<()> {
        let store_probe =
            run_probe(self.engine.store.get_status(), "the state store does not respond");
        let broker_probe =
            run_probe(self.engine.broker.check_publishing(), "the broker does not accept messages");
        try_join(store_probe, broker_probe).await?;
        Ok(())
    }
}

/// Awaits `request`, and replaces its error or a timeout with `error_message`.
async fn run_probe<T>(request: impl Future<Output = Result<T>>, error_message: &str) -> Result<()> {
    match tokio::time::timeout(PROBE_TIMEOUT, request).await {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(_)) | Err(_) => Err(Code::Unreachable.with_message(error_message)),
    }
}
