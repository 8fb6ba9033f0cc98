//! Waits until a write has reached the replicas (`WAIT`) or the disk (`WAITAOF`).
//!
//! Both commands cover only the writes of their own connection, and block it while they wait.

use std::time::Duration;

use redis::{Cmd, FromRedisValue, RedisResult, Value};
use runtree_core::{Shard, schema::Commit};

use super::{
    commit_script::{self, ScriptOptions},
    connection::RedisConnection,
};
use crate::schema::redis::Keyspace;

/// Far above the replication lag of a healthy replica, and well below the response timeout.
pub(super) const REPLICA_TIMEOUT: Duration = Duration::from_secs(1);
/// Twice the period of `appendfsync everysec`.
pub(super) const FSYNC_TIMEOUT: Duration = Duration::from_secs(2);

/// A write that changes nothing. Once it is acknowledged, so is every earlier write of any client.
fn build_barrier(keyspace: &Keyspace, shard: Shard) -> Cmd {
    let options = ScriptOptions { send_source: true, force_replication: true };
    commit_script::build_call(keyspace, &Commit { shard, ..Commit::default() }, options)
}

/// Sends `write` and then `WAIT`. Returns the reply to `write`, and the number of replicas that
/// acknowledged it within `timeout`.
pub(super) async fn send_and_wait_for_replicas<T: FromRedisValue>(
    connection: &RedisConnection,
    routing_key: &str,
    write: Cmd,
    replica_count: u8,
    timeout: Duration,
) -> RedisResult<(T, u8)> {
    let mut commands = redis::pipe();
    commands.add_command(write).cmd("WAIT").arg(replica_count).arg(timeout.as_millis() as u64);
    connection.query_pipeline(routing_key, commands).await
}

/// Returns the number of replicas, out of `replica_count`, that acknowledge a barrier within
/// `timeout`.
pub(super) async fn probe_replicas(
    connection: &RedisConnection,
    keyspace: &Keyspace,
    shard: Shard,
    replica_count: u8,
    timeout: Duration,
) -> RedisResult<u8> {
    let routing_key = keyspace.build_routing_key(shard);
    let barrier = build_barrier(keyspace, shard);
    let (_, acknowledged_count): (Value, u8) =
        send_and_wait_for_replicas(connection, &routing_key, barrier, replica_count, timeout)
            .await?;
    Ok(acknowledged_count)
}

/// Returns whether a barrier is synced within [`FSYNC_TIMEOUT`].
pub(super) async fn probe_fsync(
    connection: &RedisConnection,
    keyspace: &Keyspace,
    shard: Shard,
) -> RedisResult<bool> {
    let mut commands = redis::pipe();
    commands.add_command(build_barrier(keyspace, shard));
    commands.cmd("WAITAOF").arg(1).arg(0).arg(FSYNC_TIMEOUT.as_millis() as u64);
    let (_, (local_count, _)): (Value, (u8, u64)) =
        connection.query_pipeline(&keyspace.build_routing_key(shard), commands).await?;
    Ok(local_count > 0)
}
