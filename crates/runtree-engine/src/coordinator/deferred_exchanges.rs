//! The background task that publishes queued children to deferred exchanges, and drains those.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    deferred::ExchangeTask,
    schema::{Index, decode_entry_run_ids, decode_entry_time},
};
use tokio::{task::JoinSet, time::sleep};

use super::{MaintenanceTask, read_due_entries};
use crate::{
    Result, engine::Engine, error_log::ErrorLogThrottle,
    services::deferred_exchanges::DeferredExchanges,
};

/// With `PUBLISH_INTERVAL`, limits publishing to 50 parents per second.
const MAX_PARENTS_PER_INTERVAL: usize = 5;
const PUBLISH_INTERVAL: Duration = Duration::from_millis(100);
/// Each deferred exchange consumes broker resources, so their number is bounded.
const MAX_EXCHANGE_COUNT: u64 = 5_000;
/// The maximum number of concurrent exchange tasks, and of entries that are read from a shard at
/// once.
const MAX_CONCURRENT_TASKS: usize = 16;

pub(super) struct DeferredExchangeTask {
    engine: Arc<Engine>,
    exchanges: Arc<DeferredExchanges>,
    exchange_tasks: JoinSet<()>,
    error_log: Arc<ErrorLogThrottle>,
}

impl DeferredExchangeTask {
    pub fn new(engine: Arc<Engine>, exchanges: Arc<DeferredExchanges>) -> Self {
        Self { engine, exchanges, exchange_tasks: JoinSet::new(), error_log: Arc::default() }
    }
}

impl MaintenanceTask for DeferredExchangeTask {
    const NAME: &str = "processing deferred exchanges";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        let (mut entries, next_poll_at) =
            read_due_entries(engine, Index::DeferredExchanges, MAX_CONCURRENT_TASKS).await?;
        if entries.is_empty() {
            engine.wakeups.deferred_exchanges.sleep_until(&engine.clock, next_poll_at).await;
            return Ok(());
        }
        // Entries that drain an exchange have the time 0. They sort first and are not rate-limited.
        entries.sort_by(|(_, left), (_, right)| left.cmp(right));
        let drain_count =
            entries.partition_point(|(_, due_entry)| decode_entry_time(due_entry) == 0);
        let publish_count = (entries.len() - drain_count).min(MAX_PARENTS_PER_INTERVAL);
        let mut free_exchange_count = if publish_count == 0 {
            0
        } else {
            self.exchanges.count_free_exchanges(MAX_EXCHANGE_COUNT).await?
        };
        let rate_limit_timer =
            sleep(PUBLISH_INTERVAL * publish_count as u32 / MAX_PARENTS_PER_INTERVAL as u32);

        let parent_ids: Vec<_> = entries[..drain_count + publish_count]
            .iter()
            .flat_map(|(_, due_entry)| decode_entry_run_ids(due_entry))
            .collect();
        for parent_id in parent_ids {
            while self.exchange_tasks.len() >= MAX_CONCURRENT_TASKS {
                self.exchange_tasks.join_next().await;
            }
            let command =
                self.exchanges.build_lease_command(parent_id, false, free_exchange_count > 0);
            let exchange_task = engine.committer.commit_command(parent_id.shard(), command).await?;
            if matches!(&exchange_task, ExchangeTask::Publish { previous_state, .. } if previous_state.published_count == 0)
            {
                free_exchange_count = free_exchange_count.saturating_sub(1);
            }
            let exchanges = self.exchanges.clone();
            let error_log = self.error_log.clone();
            self.exchange_tasks.spawn(async move {
                let result = exchanges.run_exchange_task(exchange_task).await;
                error_log.log_result(Self::NAME, &result);
            });
        }
        rate_limit_timer.await;
        Ok(())
    }
}
