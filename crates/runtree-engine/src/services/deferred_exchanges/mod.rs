//! Publishes queued children to their parent's deferred exchange, and releases them when it ends.
//!
//! An exchange costs RabbitMQ as much as a hundred messages, so only long-running parents get one,
//! at a bounded rate. The state store stays the source of truth: a child that the exchange's queues
//! lack is published from its record.

mod quota;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join;
use runtree_core::{
    ChildKind, Code, DeferredExchangeState, Id, Run, Status,
    deferred::{AcquireExchangeLease, ExchangeTask, ReleaseExchangeLease},
    schema::{Queue, RecordKind, RunBatchMessage, decode_record},
    to_millis,
    types::HashMap,
};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::{Result, engine::Engine};

/// How often an eager publish polls for the lease, which is held for a few round trips.
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Bounds how long an unreachable broker delays the caller of an eager publish.
const EAGER_PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay before a failed task is retried, so that a broker outage causes no busy loop.
const TASK_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The lease durations between checks of an exchange for lost messages. Checks can be rare, since
/// the messages are only copies.
const LEASES_PER_CHECK: u32 = 10;

/// Declares, drains and evicts parents' deferred exchanges.
pub struct DeferredExchanges {
    engine: Arc<Engine>,
    /// When this process last finished evicting exchanges. It is locked during an eviction.
    last_reduction: Mutex<Option<Instant>>,
}

impl DeferredExchanges {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, last_reduction: Mutex::default() }
    }

    /// Returns how many more exchanges may be declared, within `max_count` and the broker's quota.
    pub async fn count_free_exchanges(&self, max_count: u64) -> Result<u64> {
        let engine = &self.engine;
        let (quota_limit, count) = try_join(
            quota::read_exchange_limit(engine),
            engine.store.count_records(RecordKind::DeferredExchange),
        )
        .await?;
        Ok(quota_limit.unwrap_or(u64::MAX).min(max_count).saturating_sub(count))
    }

    /// Builds the command that acquires the lease on the exchange of `parent_id`. `has_capacity`
    /// says whether a new exchange may be declared.
    pub fn build_lease_command(
        &self,
        parent_id: Id,
        is_eager: bool,
        has_capacity: bool,
    ) -> AcquireExchangeLease {
        AcquireExchangeLease {
            parent_id,
            is_eager,
            can_declare_exchange: has_capacity,
            lease_duration_ms: to_millis(self.engine.config.lease),
        }
    }

    /// If `park_after` is 0, publishes the newly queued children of `parent` to its exchange. It is
    /// best effort, and gives up after `EAGER_PUBLISH_TIMEOUT`.
    pub async fn publish_deferred_if_eager(&self, parent: Id) {
        let engine = &self.engine;
        if !engine.config.park_after.is_zero() {
            return;
        }
        let publish = async {
            let has_capacity = self.count_free_exchanges(u64::MAX).await? > 0;
            loop {
                let command = self.build_lease_command(parent, true, has_capacity);
                match engine.committer.commit_with_timeout(parent.shard(), command).await? {
                    ExchangeTask::LeasedElsewhere => sleep(LEASE_POLL_INTERVAL).await,
                    task => return self.run_exchange_task(task).await,
                }
            }
        };
        if let Ok(Err(error)) = tokio::time::timeout(EAGER_PUBLISH_TIMEOUT, Box::pin(publish)).await
        {
            tracing::warn!(
                "cannot publish to the deferred exchange of run {parent}, so its queued child \
                 waits in the state store: {error}"
            );
        }
    }

    /// Performs the `task` that came with a lease on an exchange, and then releases the lease.
    pub async fn run_exchange_task(&self, task: ExchangeTask) -> Result<()> {
        let engine = &self.engine;
        let started_at = Instant::now();
        let is_release = matches!(task, ExchangeTask::Drain(_));
        let (parent_id, result) = match task {
            ExchangeTask::None | ExchangeTask::LeasedElsewhere => return Ok(()),
            ExchangeTask::Publish { parent, previous_state } => {
                (parent.id, publish_deferred(engine, &parent, previous_state).await)
            }
            ExchangeTask::Drain(parent) => (parent.id, release_children(engine, &parent).await),
        };
        if !is_release && result.as_ref().is_err_and(|error| error.code() == Code::QuotaExceeded) {
            // Reduce before evicting, so that the reduction counts this exchange and stores a limit
            // even if there is no other.
            let reduction = Box::pin(self.reduce_exchanges(started_at)).await;
            let eviction = Box::pin(quota::evict_exchange(engine, parent_id)).await;
            return reduction.and(eviction);
        }
        if is_release && result.is_err() {
            // Back off while holding the lease, since this task is due again as soon as that ends.
            sleep(TASK_RETRY_DELAY).await;
        }
        let check_delay =
            if result.is_ok() { engine.config.lease * LEASES_PER_CHECK } else { TASK_RETRY_DELAY };
        let command = ReleaseExchangeLease {
            parent_id,
            is_drained: is_release && result.is_ok(),
            park_after_ms: to_millis(engine.config.park_after),
            check_after_ms: to_millis(check_delay),
        };
        let is_exchange_tracked =
            engine.committer.commit_command(parent_id.shard(), command).await?;
        if !is_exchange_tracked && !is_release {
            // The lease expired, and this task declared the exchange after another had deleted it.
            engine.broker.drain_deferred(parent_id).await?;
        }
        result
    }
}

/// Reads the deferred children of `parent` from `start_index` on, each with its encoded record.
async fn read_deferred_children(
    engine: &Engine,
    parent: &Run,
    start_index: u32,
) -> Result<Vec<(Arc<Run>, Bytes)>> {
    let child_count = parent
        .deferred_exchange
        .map_or(0, |state| state.published_until_index.saturating_sub(start_index));
    let child_refs = engine.reader.read_child_refs(parent, start_index).await?;
    let keys: Vec<_> = child_refs
        .into_iter()
        .take(child_count as usize)
        .filter(|child| child.kind == ChildKind::Queue)
        .map(|child| RecordKind::Run.to_key(child.id))
        .collect();
    let records = engine.reader.read_raw_records(&keys).await?.into_iter().flatten();
    records.map(|record| Ok((decode_record(&record)?, record))).collect()
}

fn build_message(record: Bytes) -> RunBatchMessage {
    RunBatchMessage { outbox_entries: Vec::new(), records: vec![record], is_merge_disabled: true }
}

/// Returns the id and the encoded record of the run in the message `body`.
fn decode_message(body: Bytes) -> Option<(Id, Bytes)> {
    let record = RunBatchMessage::decode(&body).ok()?.records.pop()?;
    let run: Run = decode_record(&record).ok()?;
    Some((run.id, record))
}

/// Publishes to the exchange of `parent` the children that were queued since `previous_state`.
async fn publish_deferred(
    engine: &Engine,
    parent: &Run,
    previous_state: DeferredExchangeState,
) -> Result<()> {
    let build_messages = async |start_index| -> Result<Vec<_>> {
        let children = read_deferred_children(engine, parent, start_index).await?;
        let mut messages = Vec::with_capacity(children.len());
        for (child, record) in children {
            let condition = child.parent.and_then(|parent_ref| parent_ref.when).unwrap_or_default();
            messages.push((condition, build_message(record).encode()));
        }
        Ok(messages)
    };
    let new_messages = build_messages(previous_state.published_until_index).await?;
    let previous_message_count = engine.broker.publish_deferred(parent.id, new_messages).await?;
    if previous_message_count < previous_state.published_count {
        // The broker has lost messages and cannot report which, so replace them all.
        engine.broker.drain_deferred(parent.id).await?;
        engine.broker.publish_deferred(parent.id, build_messages(0).await?).await?;
    }
    Ok(())
}

/// Drains and deletes the exchange of `parent`, and publishes the children that its end released.
async fn release_children(engine: &Engine, parent: &Run) -> Result<()> {
    let children = read_deferred_children(engine, parent, 0).await?;
    let bodies = engine.broker.drain_deferred(parent.id).await?;
    let mut drained_records: HashMap<_, _> =
        bodies.into_iter().filter_map(decode_message).collect();
    for (child, record) in children {
        // Any other pending child has been published from the state store.
        if child.status == Status::Pending
            && child.dispatch_number == 1
            && child.is_released_from_exchange()
        {
            let message = build_message(drained_records.remove(&child.id).unwrap_or(record));
            let queue = Queue::for_run(&child);
            if !engine.scope.get().is_some_and(|scope| scope.takes_message(&queue, &message)) {
                engine.publisher.wait_for_capacity().await;
                engine.publisher.publish(queue, message);
            }
        }
    }
    Ok(())
}
