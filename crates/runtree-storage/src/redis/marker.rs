//! The replica marker, which records in Redis that a primary has had a replica.
//!
//! It is stored with the data, so it outlives every runtree process and a restart of Redis. It is
//! therefore also copied to the replicas, and moves with a Cluster's slots. Its value identifies
//! the primary that it describes, so that another primary does not apply it to itself.

use redis::{InfoDict, RedisResult};
use runtree_core::Shard;

use super::connection::RedisConnection;
use crate::schema::redis::{Keyspace, REPLICA_MARKER_FIELD, REPLICA_MARKER_SUFFIX};

const SCRIPT: &str = include_str!("marker.lua");

/// What identifies a primary in a marker.
pub(super) struct PrimaryIdentity {
    pub id: String,
    /// Whether a marker with another id was written by this same primary.
    owns_other_ids: bool,
}

impl PrimaryIdentity {
    /// A Cluster node keeps its `node_id` across restarts. Any other server has only its
    /// replication id, which changes at a promotion, at a restart, and when its backlog expires.
    /// With an append-only file, only a promotion keeps the previous id in `master_replid2`.
    pub fn new(node_id: Option<&str>, info: &InfoDict) -> Self {
        if let Some(id) = node_id {
            return Self { id: id.into(), owns_other_ids: false };
        }
        let previous_id: String = info.get("master_replid2").unwrap_or_default();
        let was_promoted = previous_id.bytes().any(|digit| digit != b'0');
        let id = info.get("master_replid").unwrap_or_else(|| "unknown".into());
        Self { id, owns_other_ids: !was_promoted }
    }

    pub fn owns_marker(&self, marker: &str) -> bool {
        !marker.is_empty() && (self.owns_other_ids || marker == self.id)
    }
}

/// Returns the markers of the first `shard_count` shards. An absent marker is an empty string.
pub(super) async fn read_markers(
    connection: &RedisConnection,
    keyspace: &Keyspace,
    shard_count: Shard,
) -> RedisResult<Vec<String>> {
    let mut pipeline = redis::pipe();
    for shard in 0..shard_count {
        pipeline
            .cmd("HMGET")
            .arg(keyspace.build_key(shard, REPLICA_MARKER_SUFFIX))
            .arg(REPLICA_MARKER_FIELD);
    }
    let markers: Vec<[Option<String>; 1]> = connection.query_each(&pipeline).await?;
    Ok(markers.into_iter().map(|[marker]| marker.unwrap_or_default()).collect())
}

/// Stores `value`, unless another process has changed the marker from `expected`.
pub(super) async fn replace_marker(
    connection: &RedisConnection,
    keyspace: &Keyspace,
    shard: Shard,
    expected: &str,
    value: &str,
) -> RedisResult<()> {
    let key = keyspace.build_key(shard, REPLICA_MARKER_SUFFIX);
    let mut command = redis::cmd("EVAL");
    command.arg(SCRIPT).arg(1).arg(&key).arg(&[REPLICA_MARKER_FIELD, expected, value]);
    connection.query(&key, command).await
}
