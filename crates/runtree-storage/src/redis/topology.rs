//! Finds which primary holds each shard.

use std::sync::OnceLock;

use redis::{ErrorKind, RedisError, RedisResult, Value, cluster_routing::Slot};
use runtree_core::{SHARD_COUNT, Shard};

use super::connection::RedisConnection;
use crate::schema::redis::Keyspace;

/// The shards that one primary holds.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct ShardGroup {
    /// `None` outside Cluster mode.
    pub node_id: Option<String>,
    /// Ascending, and never empty.
    pub shards: Vec<Shard>,
}

pub(super) async fn read_shard_groups(
    connection: &RedisConnection,
    keyspace: &Keyspace,
) -> RedisResult<Vec<ShardGroup>> {
    if !connection.is_cluster() {
        return Ok(vec![ShardGroup { node_id: None, shards: (0..SHARD_COUNT).collect() }]);
    }
    let mut command = redis::cmd("CLUSTER");
    command.arg("SLOTS");
    let ranges: Vec<Value> = connection.query(&keyspace.build_routing_key(0), command).await?;
    let mut groups = Vec::<ShardGroup>::new();
    for (shard, slot) in (0..).zip(get_slots(keyspace)) {
        let node_id = ranges.iter().find_map(|range| find_owner(range, *slot));
        if node_id.is_none() {
            return Err(RedisError::from((ErrorKind::Io, "a Cluster slot has no primary")));
        }
        match groups.iter_mut().find(|group| group.node_id == node_id) {
            Some(group) => group.shards.push(shard),
            None => groups.push(ShardGroup { node_id, shards: vec![shard] }),
        }
    }
    Ok(groups)
}

/// Returns the id of the primary of one `CLUSTER SLOTS` entry, if that entry includes `slot`.
fn find_owner(range: &Value, slot: u16) -> Option<String> {
    let [Value::Int(first_slot), Value::Int(last_slot), primary, ..] = range.as_sequence()? else {
        return None;
    };
    if !(*first_slot..=*last_slot).contains(&slot.into()) {
        return None;
    }
    let [_host, _port, node_id, ..] = primary.as_sequence()? else { return None };
    redis::from_redis_value_ref(node_id).ok()
}

/// Returns the slot of each shard. It depends only on the hash tag, so it is the same in every
/// namespace.
fn get_slots(keyspace: &Keyspace) -> &'static [u16] {
    static SLOTS: OnceLock<Vec<u16>> = OnceLock::new();
    // `Slot` does not expose its number.
    let find_number = |slot| (0..=u16::MAX).find(|number| Slot::new(*number) == Some(slot));
    SLOTS.get_or_init(|| {
        (0..SHARD_COUNT)
            .filter_map(|shard| find_number(Slot::for_key(keyspace.build_routing_key(shard))))
            .collect()
    })
}
