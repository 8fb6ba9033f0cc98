//! Implements [`StateStore`] on Redis.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, future::try_join, stream::BoxStream};
use redis::InfoDict;
use runtree_core::{
    Code,
    schema::{Commit, CommitResult, IndexScan, RecordKey, RecordKind},
};

use super::{RESPONSE_TIMEOUT, Redis, connection::RedisConnection, memory, migration};
use crate::{
    Result,
    reconnecting::Reconnecting,
    schema::redis::COUNTERS_SUFFIX,
    state_store::{StateStore, StoreStatus},
};

/// A subscriber only receives, so without pings it would not detect a dead connection.
const SUBSCRIBER_PING_INTERVAL: Duration = Duration::from_secs(2);

#[async_trait]
impl StateStore for Redis {
    async fn commit(&self, commit: &Commit) -> Result<CommitResult> {
        let failed_checks = self.send_commit(commit).await?;
        if failed_checks.is_empty() {
            return Ok(CommitResult::Applied);
        }
        let mut conflicts = Vec::with_capacity(failed_checks.len());
        for (check_index, record) in failed_checks {
            let (key, _) = commit.checks[check_index];
            let current_record = if record.is_empty() { None } else { Some(record) };
            conflicts.push((key, current_record));
        }
        Ok(CommitResult::Conflict(conflicts))
    }

    async fn check_writable(&self) -> Result<()> {
        self.check_all_primaries().await
    }

    async fn read_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        let groups: Vec<Vec<Option<Bytes>>> =
            self.query_each(&self.build_read_pipeline(keys)).await?;
        Ok(groups.into_iter().flatten().collect())
    }

    async fn read_durable_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        self.read_acknowledged(keys).await
    }

    async fn read_all_records(&self, kind: RecordKind) -> Result<Vec<Bytes>> {
        Ok(self.query_all_shards::<Vec<Bytes>>("HVALS", kind.as_str()).await?.concat())
    }

    async fn count_records(&self, kind: RecordKind) -> Result<u64> {
        Ok(self.query_all_shards::<u64>("HLEN", kind.as_str()).await?.iter().sum())
    }

    async fn read_counters(&self) -> Result<Vec<(Bytes, i64)>> {
        Ok(self.query_all_shards::<Vec<(Bytes, i64)>>("HGETALL", COUNTERS_SUFFIX).await?.concat())
    }

    async fn scan_indexes(&self, scans: &[IndexScan]) -> Result<Vec<Vec<Bytes>>> {
        let mut pipeline = redis::pipe();
        for scan in scans {
            let lower_bound = encode_exclusive_bound(&scan.after);
            let upper_bound = encode_exclusive_bound(&scan.before);
            pipeline.cmd("ZRANGE").arg(self.keyspace.build_key(scan.shard, scan.index.as_str()));
            if scan.is_descending {
                pipeline.arg(upper_bound).arg(lower_bound).arg("REV");
            } else {
                pipeline.arg(lower_bound).arg(upper_bound);
            }
            pipeline.arg("BYLEX").arg("LIMIT").arg(0).arg(scan.limit);
        }
        self.query_each(&pipeline).await
    }

    async fn get_status(&self) -> Result<StoreStatus> {
        // In a Cluster, the primary of shard 0 provides the clock for all shards.
        let routing_key = self.keyspace.build_routing_key(0);
        let mut info_command = redis::cmd("INFO");
        info_command.arg(&["memory", "replication"]);
        let read_status = |connection: Arc<RedisConnection>| async move {
            // Idle workers call this regularly, so they too record a replica that attaches.
            connection.refresh_report(&self.checker);
            let read_time = connection.query::<(u64, u64)>(&routing_key, redis::cmd("TIME"));
            try_join(read_time, connection.query_all_primaries::<InfoDict>(info_command)).await
        };
        let ((seconds, microseconds), node_infos) = self.run_with_connection(read_status).await?;

        let is_demoted =
            |info: &InfoDict| info.get::<String>("role").is_some_and(|role| role != "master");
        if node_infos.iter().any(is_demoted) {
            // A demoted primary would keep serving reads, with increasingly stale data.
            self.get_connection().await?.mark_lost();
            let server = &self.address.server;
            return Err(server.build_error(Code::Unreachable, "is no longer the primary"));
        }
        let mut replication_ids: Vec<String> =
            node_infos.iter().filter_map(|info| info.get("master_replid")).collect();
        replication_ids.sort_unstable();
        Ok(StoreStatus {
            now: seconds * 1000 + microseconds / 1000,
            full_reason: node_infos.iter().find_map(memory::get_full_reason),
            replication_id: replication_ids.concat(),
            memory_usage: memory::get_usage(&node_infos),
        })
    }

    async fn subscribe_to_notifications(&self) -> Result<BoxStream<'static, Bytes>> {
        let subscribe = |connection: Arc<RedisConnection>| async move {
            let mut pubsub = connection.client.get_async_pubsub().await?;
            pubsub.subscribe(self.keyspace.notification_channel()).await?;
            Ok(pubsub.split())
        };
        let (mut sink, messages) = self.run_with_connection(subscribe).await?;
        let ping_until_failure = async move {
            while let Ok(Ok(())) = tokio::time::timeout(RESPONSE_TIMEOUT, sink.ping()).await {
                tokio::time::sleep(SUBSCRIBER_PING_INTERVAL).await;
            }
        };
        let notifications =
            messages.map(|message| Bytes::copy_from_slice(message.get_payload_bytes()));
        Ok(notifications.take_until(ping_until_failure).boxed())
    }

    fn clone_with_new_connection(&self) -> Arc<dyn StateStore> {
        let connection = Reconnecting::default();
        Arc::new(Self::new(self.address.clone(), self.keyspace.clone(), self.options, connection))
    }

    async fn read_format_1_workers(&self) -> Result<Option<Vec<Bytes>>> {
        migration::read_format_1_workers(self).await
    }

    async fn migrate_layout(&self) -> Result<()> {
        migration::rename_keys(self).await
    }
}

/// Encodes a bound of `ZRANGE ... BYLEX`.
fn encode_exclusive_bound(bound: &[u8]) -> Vec<u8> {
    [b"(", bound].concat()
}
