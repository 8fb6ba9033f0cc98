//! Sends commits and reads whose replies are returned only once they are durable.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use futures_util::future::try_join_all;
use redis::RedisResult;
use runtree_core::{
    Code, Problem,
    schema::{Commit, CommitNotification, RecordKey},
};

use super::{
    Redis,
    acknowledgement::{REPLICA_TIMEOUT, send_and_wait_for_replicas},
    commit_script::{self, ScriptOptions},
    connection::RedisConnection,
    durability::{Acknowledgement, DurabilityError},
    durability_check::{Primary, build_fsync_error},
    errors::unwrap_pipeline_error,
};
use crate::Result;

/// The index and the current record of each check that failed.
pub(super) type Conflicts = Vec<(usize, Bytes)>;

/// A reply, or why it is not durable.
type Acknowledged<T> = std::result::Result<T, DurabilityError>;

impl Redis {
    /// Runs the commit script by its digest, and again with its source if Redis has not cached it.
    pub(super) async fn send_commit(&self, commit: &Commit) -> Result<Conflicts> {
        let connection = self.get_connection().await?;
        let report = connection.get_report(&self.checker).await?;
        let primary = report.get_primary(commit.shard);
        self.check_primary(&connection, primary).await?;
        let commit = match primary.durability.acknowledgement {
            Acknowledgement::Reply => Cow::Borrowed(commit),
            _ => remove_notification_records(commit),
        };
        let send = async {
            let result = self.call_script(&connection, primary, &commit, false).await;
            match result.map_err(unwrap_pipeline_error) {
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    self.call_script(&connection, primary, &commit, true).await
                }
                result => result,
            }
        };
        self.run_acknowledged(&connection, send).await
    }

    async fn call_script(
        &self,
        connection: &Arc<RedisConnection>,
        primary: &Primary,
        commit: &Commit,
        send_source: bool,
    ) -> RedisResult<Acknowledged<Conflicts>> {
        let routing_key = self.keyspace.build_routing_key(commit.shard);
        let acknowledgement = primary.durability.acknowledgement;
        let force_replication = matches!(acknowledgement, Acknowledgement::Replicas(_));
        let options = ScriptOptions { send_source, force_replication };
        let call = commit_script::build_call(&self.keyspace, commit, options);
        match acknowledgement {
            Acknowledgement::Reply => connection.query(&routing_key, call).await.map(Ok),
            Acknowledgement::Fsync => {
                let conflicts = connection.query(&routing_key, call).await?;
                Ok(self.wait_until_durable(connection, primary).await?.map(|()| conflicts))
            }
            Acknowledgement::Replicas(count) => {
                let send = send_and_wait_for_replicas(
                    connection,
                    &routing_key,
                    call,
                    count,
                    REPLICA_TIMEOUT,
                );
                let (conflicts, actual_count) = send.await?;
                Ok(self.check_replica_count(actual_count, count).map(|()| conflicts))
            }
        }
    }

    /// Reads `keys`, and then waits until the primaries that hold them have made them durable.
    pub(super) async fn read_acknowledged(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        let connection = self.get_connection().await?;
        let report = connection.get_report(&self.checker).await?;
        let mut primaries = Vec::new();
        for primary in &report.primaries {
            if keys.iter().any(|key| primary.shards.contains(&key.id.shard())) {
                self.check_primary(&connection, primary).await?;
                primaries.push(primary);
            }
        }
        let read = async {
            let groups: Vec<Vec<Option<Bytes>>> =
                connection.query_each(&self.build_read_pipeline(keys)).await?;
            let outcome = self.wait_until_all_durable(&connection, primaries).await?;
            Ok(outcome.map(|()| groups.into_iter().flatten().collect()))
        };
        self.run_acknowledged(&connection, read).await
    }

    pub(super) async fn check_all_primaries(&self) -> Result<()> {
        let connection = self.get_connection().await?;
        let report = connection.get_report(&self.checker).await?;
        let mut replicated_primaries = Vec::new();
        for primary in &report.primaries {
            self.check_primary(&connection, primary).await?;
            // A replica that has just stopped still looks live in `INFO`.
            if let Acknowledgement::Replicas(_) = primary.durability.acknowledgement {
                replicated_primaries.push(primary);
            }
        }
        let wait = self.wait_until_all_durable(&connection, replicated_primaries);
        self.run_acknowledged(&connection, wait).await
    }

    /// Fails, before anything is written, if the check found a reason to refuse.
    async fn check_primary(
        &self,
        connection: &Arc<RedisConnection>,
        primary: &Primary,
    ) -> Result<()> {
        let Some(error) = &primary.durability.error else { return Ok(()) };
        // Another server may have been promoted, which only a new connection finds. With two
        // primaries, a new connection could instead move this process to the wrong one.
        if !matches!(error, DurabilityError::MultiplePrimaries { .. }) {
            self.connection.discard(connection).await;
        }
        Err(self.convert_durability_error(error))
    }

    async fn run_acknowledged<T>(
        &self,
        connection: &RedisConnection,
        call: impl Future<Output = RedisResult<Acknowledged<T>>>,
    ) -> Result<T> {
        self.run_call(connection, call).await?.map_err(|error| {
            // The next connection is probed before it writes.
            connection.mark_lost();
            self.convert_durability_error(&error)
        })
    }

    /// Waits until every write that `primary` has applied so far is acknowledged.
    async fn wait_until_durable(
        &self,
        connection: &Arc<RedisConnection>,
        primary: &Primary,
    ) -> RedisResult<Acknowledged<()>> {
        let acknowledgement = primary.durability.acknowledgement;
        let wait =
            || connection.wait_for_barrier(&self.keyspace, primary.shards[0], acknowledgement);
        Ok(match acknowledgement {
            Acknowledgement::Reply => Ok(()),
            Acknowledgement::Fsync => {
                let is_synced = wait().await? > 0;
                if is_synced { Ok(()) } else { Err(build_fsync_error()) }
            }
            Acknowledgement::Replicas(count) => self.check_replica_count(wait().await?, count),
        })
    }

    async fn wait_until_all_durable(
        &self,
        connection: &Arc<RedisConnection>,
        primaries: Vec<&Primary>,
    ) -> RedisResult<Acknowledged<()>> {
        let mut waits = Vec::new();
        for primary in primaries {
            waits.push(self.wait_until_durable(connection, primary));
        }
        Ok(try_join_all(waits).await?.into_iter().collect())
    }

    fn check_replica_count(&self, actual_count: u8, required_count: u8) -> Acknowledged<()> {
        if actual_count < required_count {
            let configured_count = self.options.replica_count;
            return Err(DurabilityError::MissingReplicas { actual_count, configured_count });
        }
        Ok(())
    }

    /// The code is transient, so that workers keep their results and retry, as in an outage.
    fn convert_durability_error(&self, error: &DurabilityError) -> Problem {
        self.address.server.build_error(Code::Unreachable, error)
    }
}

/// A notification is published before its commit is acknowledged, so it must not carry the records
/// of finished runs. Subscribers then read those records with [`Redis::read_acknowledged`], which
/// waits for the acknowledgement.
fn remove_notification_records(commit: &Commit) -> Cow<'_, Commit> {
    match commit.notification.as_deref().map(CommitNotification::decode) {
        Some(Ok(notification)) if !notification.records.is_empty() => {
            let encoded = CommitNotification { records: Vec::new(), ..notification }.encode();
            Cow::Owned(Commit { notification: Some(encoded), ..commit.clone() })
        }
        _ => Cow::Borrowed(commit),
    }
}
