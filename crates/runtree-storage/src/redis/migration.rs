//! Renames a namespace's keys from their format 1 names to the current ones.

use std::sync::Arc;

use bytes::Bytes;
use runtree_core::{
    Id, SHARD_COUNT,
    schema::{RecordKind, get_record_format},
};

use super::{Redis, connection::RedisConnection, errors::unwrap_pipeline_error};
use crate::{
    Result,
    schema::redis::{FORMAT_1_HASH_SUFFIXES, FORMAT_1_SORTED_SET_SUFFIXES, FORMAT_1_TOMBSTONE},
    state_store::StateStore,
};

const SCRIPT: &str = include_str!("migration.lua");

/// Returns `None` unless the namespace has format 1.
pub(super) async fn read_format_1_workers(redis: &Redis) -> Result<Option<Vec<Bytes>>> {
    let format_marker =
        redis.read_records(&[RecordKind::Format.to_key(Id::default())]).await?.remove(0);
    if format_marker.as_deref().and_then(get_record_format) != Some(1) {
        return Ok(None);
    }
    let mut pipeline = redis::pipe();
    for shard in 0..SHARD_COUNT {
        pipeline
            .cmd("HVALS")
            .arg(redis.keyspace.build_format_1_key(shard, RecordKind::Worker.as_str()));
    }
    let read_workers = |connection: Arc<RedisConnection>| async move {
        match connection.query_each::<Vec<Bytes>>(&pipeline).await.map_err(unwrap_pipeline_error) {
            // An interrupted migration has left tombstones, so the workers can no longer write.
            Err(error) if error.code() == Some("WRONGTYPE") => Ok(Vec::new()),
            result => result,
        }
    };
    Ok(Some(redis.run_with_connection(read_workers).await?.concat()))
}

pub(super) async fn rename_keys(redis: &Redis) -> Result<()> {
    let suffixes = [&FORMAT_1_HASH_SUFFIXES[..], &FORMAT_1_SORTED_SET_SUFFIXES].concat();
    for shard in 0..SHARD_COUNT {
        let mut command = redis::cmd("EVAL");
        command.arg(SCRIPT).arg(suffixes.len() * 2);
        for suffix in &suffixes {
            command.arg(redis.keyspace.build_format_1_key(shard, suffix));
            command.arg(redis.keyspace.build_key(shard, suffix));
        }
        command.arg(FORMAT_1_HASH_SUFFIXES.len()).arg(FORMAT_1_TOMBSTONE);
        let routing_key = redis.keyspace.build_routing_key(shard);
        let run_script = |connection: Arc<RedisConnection>| async move {
            connection.query::<()>(&routing_key, command).await
        };
        redis.run_with_connection(run_script).await?;
    }
    Ok(())
}
