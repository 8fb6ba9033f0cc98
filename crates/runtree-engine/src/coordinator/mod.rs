//! The background tasks, which also complete the work of processes that have crashed. Each is safe
//! to run in any number of processes concurrently.

mod deadlocks;
mod deferred_exchanges;
mod limiters;
mod outbox_relay;
mod reaper;
mod retention;
mod timers;
mod triggers;
mod waiters;

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use runtree_core::{
    Millis, SHARD_COUNT, Shard,
    schema::{Index, IndexScan, decode_entry_time, encode_timed_entry},
    to_millis,
};
use runtree_storage::IngressQueue;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    Result,
    engine::Engine,
    error_log::ErrorLogThrottle,
    ingress::{self, MessageProcessor},
    services::Services,
};

/// The pause after a failed iteration, so that an outage does not cause a busy loop.
const ERROR_RETRY_DELAY: Duration = Duration::from_millis(250);
/// Bounds the delay until a task finds an index entry that another process has written.
const INDEX_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The background tasks of one process. Dropping it stops them.
pub struct Coordinator {
    tasks: JoinSet<()>,
    ingress_consumers: JoinSet<()>,
    stop_ingress_token: CancellationToken,
}

impl Coordinator {
    /// Starts the tasks in a process that has no worker. It fails if the broker rejects the user.
    pub fn spawn(services: &Services) -> BoxFuture<'_, Result<Self>> {
        Box::pin(async move {
            services.engine.check_broker().await?;
            services.catalog.register_settings().await?;
            services.ingress_queues.declare_public_exchanges().await?;
            let mut coordinator = Self::start(services);
            coordinator.tasks.spawn(services.catalog.restore_registrations());
            Ok(coordinator)
        })
    }

    /// Stops the ingress consumers, and waits up to `timeout` for them to finish.
    pub async fn stop_ingress(&mut self, timeout: Duration) {
        self.stop_ingress_token.cancel();
        let join_consumers = async { while self.ingress_consumers.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(timeout, join_consumers).await;
    }

    /// Starts the tasks, without the checks and registrations of [`Self::spawn`].
    pub fn start(services: &Services) -> Self {
        let Services { engine, catalog, exchanges, workers, submitter, .. } = services;
        let mut tasks = JoinSet::new();
        tasks.spawn(run_task_loop(limiters::LimiterTask::new(engine.clone(), catalog.clone())));
        tasks.spawn(run_task_loop(timers::TimerTask { engine: engine.clone() }));
        tasks.spawn(run_task_loop(deadlocks::DeadlockTask {
            engine: engine.clone(),
            catalog: catalog.clone(),
        }));
        tasks.spawn(run_task_loop(deferred_exchanges::DeferredExchangeTask::new(
            engine.clone(),
            exchanges.clone(),
        )));
        tasks.spawn(run_task_loop(reaper::Reaper::new(engine.clone(), workers.clone())));
        // A scoped process runs only the tasks that its own runs need. An embedded store may never
        // be opened by an unscoped process, so there a scoped one also runs retention.
        let is_scoped = engine.scope.get().is_some();
        if !is_scoped || engine.broker.get_ingress().is_none() {
            tasks.spawn(run_task_loop(retention::RetentionTask::new(engine.clone())));
        }
        let mut ingress_consumers = JoinSet::new();
        let stop_ingress_token = CancellationToken::new();
        if !is_scoped {
            tasks.spawn(run_task_loop(triggers::TriggerSupervisor::new(
                engine.clone(),
                catalog.clone(),
                submitter.clone(),
            )));
            tasks.spawn(run_task_loop(outbox_relay::OutboxRelay::new(
                engine.clone(),
                exchanges.clone(),
            )));
            for ingress_queue in [IngressQueue::Submit, IngressQueue::Inbox, IngressQueue::Signal] {
                ingress_consumers.spawn(ingress::run_consumer(
                    MessageProcessor::new(services),
                    ingress_queue,
                    stop_ingress_token.clone(),
                ));
            }
        }
        Self { tasks, ingress_consumers, stop_ingress_token }
    }
}

trait MaintenanceTask: Send + 'static {
    /// Describes the task in log messages.
    const NAME: &str;

    /// Processes the work that is due, then sleeps until more may be due.
    fn run_once(&mut self) -> impl Future<Output = Result<()>> + Send;
}

async fn run_task_loop<T: MaintenanceTask>(mut task: T) {
    let error_log = ErrorLogThrottle::default();
    loop {
        let result = task.run_once().await;
        error_log.log_result(T::NAME, &result);
        if result.is_err() {
            tokio::time::sleep(ERROR_RETRY_DELAY).await;
        }
    }
}

/// Returns up to `limit` due entries of `index` from each shard, and the time of the next poll if
/// there are none.
async fn read_due_entries(
    engine: &Engine,
    index: Index,
    limit: usize,
) -> Result<(Vec<(Shard, Bytes)>, Millis)> {
    let now = engine.clock.now();
    let first_entry_scans: Vec<_> =
        (0..SHARD_COUNT).map(|shard| IndexScan::new(shard, index, &[], 1)).collect();
    let mut next_poll_at = now + to_millis(engine.config.get_poll_interval(INDEX_POLL_INTERVAL));
    let mut scans = Vec::new();
    let first_pages = engine.store.scan_indexes(&first_entry_scans).await?;
    for (scan, page) in first_entry_scans.iter().zip(first_pages) {
        match page.first().map(|first_entry| decode_entry_time(first_entry)) {
            Some(due_at) if due_at <= now => {
                scans.push(IndexScan {
                    before: encode_timed_entry(now + 1, &[]),
                    limit,
                    ..scan.clone()
                });
            }
            Some(due_at) => next_poll_at = next_poll_at.min(due_at),
            None => {}
        }
    }
    let pages =
        if scans.is_empty() { Vec::new() } else { engine.store.scan_indexes(&scans).await? };
    let entries = scans
        .iter()
        .zip(pages)
        .flat_map(|(scan, page)| page.into_iter().map(|entry| (scan.shard, entry)));
    Ok((entries.collect(), next_poll_at))
}
