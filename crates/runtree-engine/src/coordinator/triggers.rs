//! Fires the triggers, each in a separate task.
//!
//! Any number of processes may compete, because one commit both consumes an item and creates its
//! run. A process that loses this race becomes a standby until the head of the inbox stops
//! advancing.

use std::{slice, sync::Arc, time::Duration};

use futures_util::future::try_join;
use runtree_core::{
    Code, Id, Json, Millis, MisfirePolicy, Schedule, TriggerOrigin, TriggerState,
    derive_trigger_id,
    flow::build_flow_input_for_item,
    lifecycle::NewRun,
    schema::{CATALOG_SHARD, InboxPartition, Item, Version, get_routing_version_key},
    to_millis,
    trigger::{FireTrigger, TriggerEvent},
    types::HashSet,
};
use tokio::{task::JoinSet, time::sleep};

use super::{MaintenanceTask, run_task_loop};
use crate::{
    Result,
    engine::Engine,
    notification::topics::TopicSubscription,
    reader::inbox,
    services::{
        catalog::{ActiveTrigger, ActivityTarget, Catalog},
        submitter::{SubmitRequest, Submitter},
    },
    trace,
};

/// Bounds the size of one commit.
const MAX_RUNS_PER_COMMIT: usize = 1_000;
/// The smaller limit that applies when a trigger catches up on missed schedule times.
const MAX_SCHEDULED_RUNS_PER_COMMIT: usize = MAX_RUNS_PER_COMMIT / 10;
/// The time in which an active process is expected to consume the first item of an inbox. It is
/// also the pause after a rejected commit.
const STANDBY_INTERVAL: Duration = Duration::from_millis(20);
/// How often a trigger polls, in case a notification was lost or the state store's clock was set.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Bounds the delay until a change to the trigger definitions applies.
const ROUTING_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Restarts the trigger tasks whenever the routing version changes.
pub(super) struct TriggerSupervisor {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    submitter: Submitter,
    routing_version: Version,
    tasks: JoinSet<()>,
}

impl TriggerSupervisor {
    pub fn new(engine: Arc<Engine>, catalog: Arc<Catalog>, submitter: Submitter) -> Self {
        Self {
            engine,
            catalog,
            submitter,
            routing_version: Version::default(),
            tasks: JoinSet::new(),
        }
    }
}

impl MaintenanceTask for TriggerSupervisor {
    const NAME: &str = "reading the triggers";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        // Subscribes locally, because a process with no triggers need not receive the store's
        // notifications.
        let mut routing_subscription =
            engine.notifications.topics.subscribe(get_routing_version_key().id);
        let routing_table = self.catalog.read_routing_table().await?;
        if self.routing_version != routing_table.routing_version {
            self.routing_version = routing_table.routing_version;
            let build_task = |trigger: &Arc<ActiveTrigger>| {
                let inbox_topic = InboxPartition::Pending
                    .derive_id(trigger.definition.inbox.as_deref().unwrap_or_default());
                let trigger_topic = derive_trigger_id(&trigger.definition.name);
                run_task_loop(TriggerTask {
                    engine: engine.clone(),
                    catalog: self.catalog.clone(),
                    submitter: self.submitter.clone(),
                    trigger: trigger.clone(),
                    routing_version: routing_table.routing_version,
                    inbox_subscription: engine.notifications.subscribe_to_topic(inbox_topic),
                    resume_subscription: engine.notifications.subscribe_to_topic(trigger_topic),
                    is_standby: false,
                })
            };
            self.tasks = routing_table.triggers.values().map(build_task).collect();
        }
        routing_subscription
            .wait_for_notification(engine.config.get_poll_interval(ROUTING_POLL_INTERVAL))
            .await;
        Ok(())
    }
}

struct TriggerTask {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    submitter: Submitter,
    trigger: Arc<ActiveTrigger>,
    routing_version: Version,
    /// Notified when an item is pushed to the trigger's inbox.
    inbox_subscription: TopicSubscription,
    /// Notified when the trigger is resumed.
    resume_subscription: TopicSubscription,
    /// Whether the last commit created no run, as when another process won the race.
    is_standby: bool,
}

struct RunCapacity {
    /// The number of runs that the trigger may start.
    available_count: usize,
    /// The trigger's in-flight runs that have ended.
    ended_ids: HashSet<Id>,
}

impl MaintenanceTask for TriggerTask {
    const NAME: &str = "firing a trigger";

    async fn run_once(&mut self) -> Result<()> {
        let trigger = self.trigger.clone();
        let result = match &trigger.schedule {
            Ok(schedule) => self.fire_due_events(schedule).await,
            Err(error) => Err(error.clone()),
        };
        result.map_err(|error| {
            error.with_context(format_args!("trigger `{}`", trigger.definition.name))
        })
    }
}

impl TriggerTask {
    /// Creates a run for each due schedule time and inbox item, or waits until one may be due.
    async fn fire_due_events(&mut self, schedule: &Schedule) -> Result<()> {
        let engine = &self.engine;
        let active_trigger = self.trigger.clone();
        let trigger = &active_trigger.definition;
        let now = engine.clock.now();
        let poll_interval = engine.config.get_poll_interval(POLL_INTERVAL);
        // Sleeps for one poll interval at most.
        let sleep_until = |wake_at: Option<Millis>| {
            let remaining_ms = wake_at.map_or(to_millis(poll_interval), |wake_at| {
                wake_at.saturating_sub(engine.clock.now())
            });
            sleep(poll_interval.min(Duration::from_millis(remaining_ms)))
        };
        if schedule.find_next_working_time(now) != Some(now) {
            sleep_until(schedule.find_next_working_time(now)).await;
            return Ok(());
        }
        self.inbox_subscription.mark_seen();
        self.resume_subscription.mark_seen();
        let (state, mut entries) =
            try_join(engine.reader.read_trigger_state(&trigger.name), self.read_inbox_entries())
                .await?;
        let processed_until = state.processed_until.max(active_trigger.schedule_start);
        let next_time = schedule.find_next_occurrence(processed_until);
        if state.is_paused {
            self.resume_subscription.wait_for_notification(poll_interval).await;
            return Ok(());
        } else if trigger.inbox.is_some() && entries.is_empty() {
            self.inbox_subscription.wait_for_notification(poll_interval).await;
            return Ok(());
        } else if trigger.cron.is_some() && next_time.is_none_or(|next_time| next_time > now) {
            sleep_until(next_time).await;
            return Ok(());
        }

        let Some(capacity) = self.check_capacity(state).await? else { return Ok(()) };
        let mut request = SubmitRequest::new(
            ActivityTarget::Defined(self.catalog.find_external(&trigger.activity).await?),
            Vec::new(),
            false,
        );
        // An item was validated when it was pushed, and a flow's input adds a wrapper to it.
        request.skips_validation = trigger.inbox.is_some()
            && matches!(&request.target, ActivityTarget::Defined(target) if target.flow.is_some());
        if trigger.cron.is_some() {
            engine.capacity.admit(trigger.input.as_str().len()).await?;
        }
        let mut events = Vec::new();
        let times: Vec<_> = match trigger.missed {
            MisfirePolicy::All => schedule
                .iter_occurrences(processed_until, now)
                .take(capacity.available_count.min(MAX_SCHEDULED_RUNS_PER_COMMIT))
                .collect(),
            _ => schedule.find_last_occurrence(processed_until, now).into_iter().collect(),
        };
        for scheduled_at in times {
            let mut run =
                self.build_run(&mut request, trigger.input.clone(), Some(scheduled_at)).await?;
            drop(trace::start_send_spans(slice::from_mut(&mut run), None, "schedule", false));
            events.push(TriggerEvent::Occurrence(scheduled_at, run));
        }
        entries.truncate(capacity.available_count);
        let items = engine.reader.read_item_page(&mut entries).await?;
        for versioned in &items {
            events.push(TriggerEvent::Item(
                versioned.clone(),
                self.build_item_run(&mut request, &versioned.item).await?,
            ));
        }

        engine.publisher.wait_for_capacity().await;
        let event_count = events.len();
        let command = FireTrigger {
            routing_version: self.routing_version,
            trigger_id: derive_trigger_id(&trigger.name),
            valid_until: schedule.find_end_of_day(now).unwrap_or(Millis::MAX),
            max_running: trigger.max_running,
            ended_run_ids: capacity.ended_ids,
            events,
        };
        let Some(created_count) = engine.committer.commit_command(CATALOG_SHARD, command).await?
        else {
            // The definition may be stale, so the supervisor must read the routing table again.
            engine.notifications.topics.notify_topic(get_routing_version_key().id);
            sleep(STANDBY_INTERVAL).await;
            return Ok(());
        };
        self.is_standby = created_count == 0;
        if created_count == event_count {
            for versioned in &items {
                trace::record_inbox_span(&versioned.item, now);
            }
        }
        Ok(())
    }

    /// Returns the first index entries of the trigger's inbox. A standby first waits until no other
    /// process is consuming them.
    async fn read_inbox_entries(&self) -> Result<Vec<bytes::Bytes>> {
        let engine = &self.engine;
        let Some(inbox) = &self.trigger.definition.inbox else {
            return Ok(Vec::new());
        };
        let read_first_entries = async |count| {
            engine
                .reader
                .scan_index(&inbox::build_partition_scan(InboxPartition::Pending, inbox, count))
                .await
        };
        let mut head = if self.is_standby { read_first_entries(1).await? } else { Vec::new() };
        while !head.is_empty() {
            sleep(STANDBY_INTERVAL).await;
            let previous_head = std::mem::replace(&mut head, read_first_entries(1).await?);
            if previous_head == head {
                break;
            }
        }
        if self.is_standby && head.is_empty() {
            return Ok(head);
        }
        let max_running = self.trigger.definition.max_running;
        read_first_entries(max_running.map_or(MAX_RUNS_PER_COMMIT, |count| count as usize)).await
    }

    /// Returns the trigger's capacity under `max_running`. If it has none, this waits up to one
    /// poll interval for a run to end, and returns `None`.
    async fn check_capacity(&self, state: TriggerState) -> Result<Option<RunCapacity>> {
        let Some(max_running) = self.trigger.definition.max_running else {
            return Ok(Some(RunCapacity {
                available_count: MAX_RUNS_PER_COMMIT,
                ended_ids: HashSet::default(),
            }));
        };
        let engine = &self.engine;
        let (mut watch, ended_ids) = engine.watch_existing_runs(state.in_flight_run_ids).await?;
        let available_count = (max_running as usize).saturating_sub(watch.list_open_ids().count());
        if available_count == 0 {
            // The wait fails if retention has deleted a run, which also means that the run has
            // ended.
            let timeout = engine.config.get_poll_interval(POLL_INTERVAL);
            let _ = tokio::time::timeout(timeout, watch.wait_for_next()).await;
            return Ok(None);
        }
        Ok(Some(RunCapacity { available_count, ended_ids: ended_ids.into_iter().collect() }))
    }

    async fn build_run(
        &self,
        request: &mut SubmitRequest,
        input: Json,
        scheduled_at: Option<Millis>,
    ) -> Result<NewRun> {
        request.inputs = vec![input];
        let mut run = self.submitter.build_runs(request).await?.remove(0);
        run.id = self.engine.ids.generate_id().with_shard(CATALOG_SHARD);
        let trigger_origin =
            TriggerOrigin { trigger: (*self.trigger.definition.name).into(), scheduled_at };
        run.metadata.get_or_insert_default().trigger_origin = Some(trigger_origin);
        Ok(run)
    }

    /// Builds the run for an inbox `item`. The inner error means that the item is invalid, and the
    /// outer error is any other failure.
    async fn build_item_run(
        &self,
        request: &mut SubmitRequest,
        item: &Item,
    ) -> Result<Result<NewRun>> {
        let is_flow =
            matches!(&request.target, ActivityTarget::Defined(target) if target.flow.is_some());
        let input =
            if is_flow { build_flow_input_for_item(&item.value) } else { Ok(item.value.clone()) };
        let result = match input {
            Ok(input) => self.build_run(request, input, None).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(run) => {
                let mut run = NewRun {
                    id: item.id,
                    key: item.key.clone(),
                    reply_to: item.reply_to.clone(),
                    ..run
                };
                let item_trace = item.trace.as_deref();
                drop(trace::start_send_spans(
                    slice::from_mut(&mut run),
                    item_trace,
                    "trigger",
                    false,
                ));
                Ok(Ok(run))
            }
            Err(error) if matches!(error.code(), Code::InvalidInput | Code::OverLimit) => {
                Ok(Err(error))
            }
            Err(error) => Err(error),
        }
    }
}
