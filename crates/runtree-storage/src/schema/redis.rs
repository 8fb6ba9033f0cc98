//! The names of keys, fields and channels in Redis.
//!
//! A shard has one hash per record kind and one sorted set per index. The shard number is their
//! hash tag, so in a Cluster they are in one slot and one script can write them all.

use std::sync::Arc;

use runtree_core::{Shard, schema::RecordKind};

/// The suffix of the hash that holds a shard's counters.
pub const COUNTERS_SUFFIX: &str = "counts";
/// The suffix of the hash that holds a shard's replica marker.
pub const REPLICA_MARKER_SUFFIX: &str = "replication";
pub const REPLICA_MARKER_FIELD: &str = "primary";

/// The suffixes of a format 1 shard's hashes, except that of the format marker.
#[rustfmt::skip]
pub const FORMAT_1_HASH_SUFFIXES: [&str; 21] = [
    "runs", "inputs", "outputs", "children", "logs", "keys", "parked", "workers", "permits",
    "activities", "params", "books", "lots", "pages", "inboxes", "triggers", "edition", "items",
    "firings", "witnesses", "counts",
];
/// The suffixes of a format 1 shard's sorted sets.
#[rustfmt::skip]
pub const FORMAT_1_SORTED_SET_SUFFIXES: [&str; 11] = [
    "created", "outbox", "held", "timers", "parking", "lines", "gates", "shelves", "by-activity",
    "failed", "cancelled",
];
/// The only member of each format 1 key after the migration.
pub const FORMAT_1_TOMBSTONE: &str = "migrated to format 2";

/// Builds the key and channel names of one namespace.
#[derive(Clone)]
pub struct Keyspace {
    namespace: Arc<str>,
    notification_channel: Arc<str>,
}

impl Keyspace {
    pub fn new(namespace: &str, database: i64) -> Self {
        // Pub/sub channels are shared by all databases of a server.
        let notification_channel = match database {
            0 => format!("{namespace}:signals"),
            _ => format!("{namespace}:signals:{database}"),
        };
        Self { namespace: namespace.into(), notification_channel: notification_channel.into() }
    }

    /// The pub/sub channel of commit notifications.
    pub fn notification_channel(&self) -> &str {
        &self.notification_channel
    }

    /// `suffix` is the name of a record kind or of an index, or one of this module's suffixes.
    pub fn build_key(&self, shard: Shard, suffix: &str) -> String {
        // Every release reads the format marker from the same key.
        if suffix == RecordKind::Format.as_str() {
            return self.build_format_1_key(shard, suffix);
        }
        format!("{}:{{{shard}}}:v2:{suffix}", self.namespace)
    }

    pub fn build_format_1_key(&self, shard: Shard, suffix: &str) -> String {
        format!("{}:{{{shard}}}:{suffix}", self.namespace)
    }

    /// A key by which a command is routed to the primary of `shard`.
    pub fn build_routing_key(&self, shard: Shard) -> String {
        self.build_key(shard, COUNTERS_SUFFIX)
    }
}
