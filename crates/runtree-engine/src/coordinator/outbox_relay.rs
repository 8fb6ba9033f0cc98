//! The relay of the transactional outbox: it republishes the pending runs whose message was lost or
//! never sent.
//!
//! An entry's age is not evidence of a loss, because its message may be in a backlog. But a queue
//! delivers in order, so a message is lost if its queue is empty or is delivering later messages.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use runtree_core::{
    Code, Millis, SHARD_COUNT,
    lease::{Lease, RENEWALS_PER_LEASE},
    outbox::RepublishRuns,
    schema::{Index, IndexScan, OutboxEntry, Queue, QueueClass, RecordKind},
    to_millis,
    types::HashMap,
};
use tokio::time::Instant;

use super::MaintenanceTask;
use crate::{Result, engine::Engine, services::deferred_exchanges::DeferredExchanges};

/// How far the order of publishing may differ from the order of committing.
const REORDER_TOLERANCE: Duration = Duration::from_secs(1);
/// Half of `REORDER_TOLERANCE`, so that polling adds little to the time until a loss is detected.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The number of entries that are republished before the publisher's backpressure is applied.
const REPUBLISH_PAGE_SIZE: usize = 64;

pub(super) struct OutboxRelay {
    engine: Arc<Engine>,
    exchanges: Arc<DeferredExchanges>,
    /// For each queue whose oldest entry appears lost: that entry, and when it was first suspected.
    suspected_lost_entries: HashMap<Queue, (OutboxEntry, Instant)>,
}

impl OutboxRelay {
    pub fn new(engine: Arc<Engine>, exchanges: Arc<DeferredExchanges>) -> Self {
        Self { engine, exchanges, suspected_lost_entries: HashMap::default() }
    }
}

impl MaintenanceTask for OutboxRelay {
    const NAME: &str = "checking for lost messages";

    async fn run_once(&mut self) -> Result<()> {
        let engine = &self.engine;
        tokio::time::sleep(engine.config.get_poll_interval(POLL_INTERVAL)).await;
        let now = engine.clock.now();
        let mut previously_suspected = std::mem::take(&mut self.suspected_lost_entries);
        let mut oldest_entries = engine
            .reader
            .read_oldest_outbox_entries(QueueClass::Children..=QueueClass::Roots)
            .await?;
        oldest_entries
            .retain(|_, outbox| outbox.dispatched_at + to_millis(REORDER_TOLERANCE) < now);
        if oldest_entries.is_empty() {
            return Ok(());
        }
        let workers: Vec<Lease> = engine.reader.read_all_records(RecordKind::Worker).await?;
        // A worker that has buffered the message reports it at its next lease renewal.
        let max_lease_ms = workers.iter().map(|worker| worker.duration_ms).max().unwrap_or(0);
        let confirmation_delay =
            Duration::from_millis(max_lease_ms) / RENEWALS_PER_LEASE + REORDER_TOLERANCE;

        let mut quota_error = None;
        for (queue, outbox) in oldest_entries {
            let queue_name = queue.to_string();
            let oldest_delivery_time = workers
                .iter()
                .filter(|worker| worker.expires_at > now)
                .flat_map(|worker| &worker.oldest_delivery_times)
                .filter(|(reported_queue, _)| *reported_queue == queue_name)
                .map(|(_, published_at)| *published_at)
                .min();
            let delivered_until = match oldest_delivery_time {
                Some(published_at) => published_at,
                None => {
                    match self
                        .exchanges
                        .declare_within_quota(|| engine.broker.get_queue_depth(&queue))
                        .await
                    {
                        Ok(depth) if depth.ready_count == 0 => now,
                        Ok(_) => continue,
                        // The other queues must still be checked.
                        Err(error) if error.code() == Code::QuotaExceeded => {
                            quota_error = Some(error);
                            continue;
                        }
                        Err(error) => return Err(error),
                    }
                }
            };
            let cutoff = delivered_until.saturating_sub(to_millis(REORDER_TOLERANCE));
            if outbox.dispatched_at >= cutoff {
                continue;
            }
            let suspected_since = match previously_suspected.remove(&queue) {
                Some((suspected_entry, suspected_since)) if suspected_entry == outbox => {
                    suspected_since
                }
                _ => Instant::now(),
            };
            if suspected_since.elapsed() < confirmation_delay {
                self.suspected_lost_entries.insert(queue, (outbox, suspected_since));
            } else {
                republish_entries(engine, &queue, cutoff).await?;
            }
        }
        match quota_error {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}

/// Republishes the outbox entries of `queue` that are older than `cutoff`.
async fn republish_entries(engine: &Engine, queue: &Queue, cutoff: Millis) -> Result<()> {
    tracing::info!("republishing the runs whose messages were lost from queue {queue}");
    let prefix = queue.to_outbox_prefix();
    let before = bytes::Bytes::from([&prefix[..], &cutoff.to_be_bytes()].concat());
    for shard in 0..SHARD_COUNT {
        let scan = [IndexScan {
            before: before.clone(),
            ..IndexScan::new(shard, Index::Outbox, &prefix, REPUBLISH_PAGE_SIZE)
        }];
        loop {
            let entries = engine.store.scan_indexes(&scan).await?.concat();
            let lost_entries = entries.iter().filter_map(|entry| OutboxEntry::decode(entry));
            let commits: Vec<_> = lost_entries
                .map(|outbox_entry| {
                    engine
                        .committer
                        .commit_command(shard, RepublishRuns { outbox_entry, message_count: 1 })
                })
                .collect();
            if try_join_all(commits).await?.is_empty() {
                break;
            }
            engine.publisher.wait_for_capacity().await;
        }
    }
    Ok(())
}
