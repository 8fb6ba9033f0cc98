//! Keeps deferred exchanges from exhausting the broker's quota of queues or exchanges.
//!
//! AMQP does not report a quota until a declaration exceeds it. The process whose declaration
//! fails halves the namespace's limit on deferred exchanges (multiplicative decrease), and evicts
//! those above it. Their messages are copies, so the children are later published from the
//! state store.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use runtree_core::{
    Code, Id, SHARD_COUNT,
    deferred::{BeginEviction, FinishEviction},
    schema::{ExchangeLimit, Index, IndexScan, RecordKey, RecordKind, decode_entry_run_ids},
    to_millis,
    transaction::ReplaceRecords,
};

use tokio::time::{Instant, sleep};

use super::DeferredExchanges;
use crate::{Result, engine::Engine};

/// After this the limit is lifted, in case the quota has been raised.
const LIMIT_TTL: Duration = Duration::from_hours(1);
/// How long a failed declaration is retried while deferred exchanges remain.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const SCAN_PAGE_SIZE: usize = 256;
const MAX_CONCURRENT_EVICTIONS: usize = 16;

fn get_limit_key() -> RecordKey {
    RecordKind::ExchangeLimit.to_key(Id::default())
}

/// Reads the namespace's limit on deferred exchanges, if a quota has caused one.
pub(super) async fn read_exchange_limit(engine: &Engine) -> Result<Option<u64>> {
    let limit =
        engine.reader.read_records::<ExchangeLimit>(&[get_limit_key()]).await?.pop().flatten();
    Ok(limit.filter(|limit| limit.expires_at > engine.clock.now()).map(|limit| limit.max_count))
}

impl DeferredExchanges {
    /// Runs `declare`, which declares a queue that the namespace needs. While that exceeds the
    /// quota, it evicts deferred exchanges and retries.
    pub async fn declare_within_quota<T, F: Future<Output = Result<T>>>(
        &self,
        mut declare: impl FnMut() -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            let started_at = Instant::now();
            match declare().await {
                Err(error) if error.code() == Code::QuotaExceeded && started_at < deadline => {
                    if !Box::pin(self.reduce_exchanges(started_at)).await? {
                        return Err(error);
                    }
                }
                result => return result,
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Handles the quota error of a declaration that began at `declared_at`. Returns false if the
    /// namespace has no deferred exchange to evict.
    pub(super) async fn reduce_exchanges(&self, declared_at: Instant) -> Result<bool> {
        let engine = &*self.engine;
        let mut last_reduction = self.last_reduction.lock().await;
        // Declarations that failed concurrently cause one reduction.
        if last_reduction.is_some_and(|finished_at| finished_at > declared_at) {
            return Ok(true);
        }
        let count = engine.store.count_records(RecordKind::DeferredExchange).await?;
        if count == 0 {
            return Ok(false);
        }
        let max_count = read_exchange_limit(engine).await?.unwrap_or(u64::MAX).min(count / 2);
        let limit =
            ExchangeLimit { max_count, expires_at: engine.clock.now() + to_millis(LIMIT_TTL) };
        let key = get_limit_key();
        let mut command = ReplaceRecords::default();
        command.put_record(key, &limit);
        engine.committer.commit_with_timeout(key.id.shard(), command).await?;
        tracing::warn!(
            "RabbitMQ's quota of queues or exchanges is reached, so deferred exchanges are limited \
             to {max_count} for the next hour; other queued children wait in the state store"
        );
        let parents = find_parents_with_exchange(engine, (count - max_count) as usize).await?;
        let evictions = stream::iter(parents).map(Ok);
        evictions
            .try_for_each_concurrent(MAX_CONCURRENT_EVICTIONS, |parent_id| async move {
                let lease_ms = to_millis(engine.config.lease);
                let command = BeginEviction { parent_id, lease_duration_ms: lease_ms };
                let has_lease = engine.committer.commit_command(parent_id.shard(), command).await?;
                if has_lease {
                    evict_exchange(engine, parent_id).await?;
                }
                Ok(())
            })
            .await?;
        *last_reduction = Some(Instant::now());
        Ok(true)
    }
}

/// Deletes the deferred exchange of `parent_id`, and releases the caller's lease on it.
pub(super) async fn evict_exchange(engine: &Engine, parent_id: Id) -> Result<()> {
    engine.broker.drain_deferred(parent_id).await?;
    let retry_after_ms = to_millis(engine.config.lease);
    engine
        .committer
        .commit_command(parent_id.shard(), FinishEviction { parent_id, retry_after_ms })
        .await
}

/// Finds up to `max_count` of the runs that have a deferred exchange.
async fn find_parents_with_exchange(engine: &Engine, max_count: usize) -> Result<Vec<Id>> {
    // Their next check is later than the next retry of the runs that have none, so scan backwards.
    let build_scan = |shard| IndexScan {
        is_descending: true,
        ..IndexScan::new(shard, Index::DeferredExchanges, &[], SCAN_PAGE_SIZE)
    };
    let mut scans = Vec::from_iter((0..SHARD_COUNT).map(build_scan));
    let mut parents = Vec::new();
    while !scans.is_empty() && parents.len() < max_count {
        let pages = engine.store.scan_indexes(&scans).await?;
        let ids = Vec::from_iter(
            pages.iter().flatten().flat_map(|index_entry| decode_entry_run_ids(index_entry)),
        );
        let marker_keys =
            Vec::from_iter(ids.iter().map(|id| RecordKind::DeferredExchange.to_key(*id)));
        let markers = engine.reader.read_raw_records(&marker_keys).await?;
        parents.extend(ids.into_iter().zip(markers).filter_map(|(id, marker)| marker.map(|_| id)));
        let advance_scan = |(mut scan, mut page): (IndexScan, Vec<_>)| {
            scan.advance_cursor(page.pop()?);
            Some(scan)
        };
        scans = scans.into_iter().zip(pages).filter_map(advance_scan).collect();
    }
    parents.truncate(max_count);
    Ok(parents)
}
