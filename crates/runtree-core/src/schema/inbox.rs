//! The stored items of inboxes.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{IdempotencyKey, RecordKey, RecordKind, ReplyTo, names::id_prefix};
use crate::types::{Id, Json, Millis, Shard, Trace};

/// The shard of the catalog and of every inbox and trigger, so that one commit can check the
/// routing version, remove an item and create its run.
pub const CATALOG_SHARD: Shard = 0;

/// Returns the key of the record that is rewritten with every change to the definition of an inbox
/// or a trigger. Its version is the routing version: a command that was prepared under another
/// routing version is rejected.
pub fn get_routing_version_key() -> RecordKey {
    RecordKind::RoutingVersion.to_key(Id::default())
}

/// The two partitions of an inbox. The discriminants are stored, in the names of counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InboxPartition {
    Pending = 0x80,
    DeadLettered = 0x81,
}

impl InboxPartition {
    /// Derives the prefix of the partition's `InboxItems` entries. For `Pending` it is also the
    /// topic that is notified when an item arrives.
    pub fn derive_id(self, inbox: &str) -> Id {
        let prefix = match self {
            Self::Pending => id_prefix::PENDING_PARTITION,
            Self::DeadLettered => id_prefix::DEAD_LETTER_PARTITION,
        };
        Id::from_name_parts(&[prefix, inbox, ""])
    }

    /// Encodes the name of the counter of the partition's items.
    pub fn encode_counter(self, inbox: &str) -> Bytes {
        [&[self as u8], inbox.as_bytes()].concat().into()
    }

    /// Returns the inbox whose items `counter` counts, or `None` for another kind of counter.
    pub fn decode_counter_inbox(counter: &[u8]) -> Option<&str> {
        let (tag, inbox) = counter.split_first()?;
        if ![Self::Pending as u8, Self::DeadLettered as u8].contains(tag) {
            return None;
        }
        str::from_utf8(inbox).ok()
    }
}

/// An item in an inbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    /// Also the id of the run that a trigger creates for the item.
    pub id: Id,
    pub inbox: Arc<str>,
    pub value: Json,
    pub key: Option<IdempotencyKey>,
    /// Orders the items of an inbox.
    pub sequence_number: u64,
    pub arrived_at: Millis,
    /// Why the item was dead-lettered. `None` while it is pending.
    pub dead_letter_reason: Option<String>,
    pub trace: Option<Box<Trace>>,
    pub reply_to: Option<Box<ReplyTo>>,
}

impl Item {
    /// Derives the id of the item that is pushed to `inbox` with the idempotency key `key`.
    pub fn derive_id(inbox: &str, key: &str) -> Id {
        Id::from_name_parts(&[id_prefix::INBOX_ITEM, inbox, key]).with_shard(CATALOG_SHARD)
    }

    /// Derives the id of the item's idempotency key record. It differs from the item's id, which
    /// its run's key record will use.
    pub fn derive_key_record_id(&self) -> Id {
        Id::from_name_parts(&[id_prefix::INBOX_ITEM_KEY, &self.id.to_string(), ""])
            .with_shard(CATALOG_SHARD)
    }

    pub fn get_partition(&self) -> InboxPartition {
        match self.dead_letter_reason {
            Some(_) => InboxPartition::DeadLettered,
            None => InboxPartition::Pending,
        }
    }

    /// Encodes the item's `InboxItems` entry. It includes the value's size, so that a reader can
    /// bound the bytes that it loads.
    pub fn encode_index_entry(&self) -> Bytes {
        let partition_id = self.get_partition().derive_id(&self.inbox);
        let size_bytes = self.value.as_str().len() as u32;
        let fields = [
            &partition_id.as_bytes()[..],
            &self.sequence_number.to_be_bytes(),
            self.id.as_bytes(),
            &size_bytes.to_be_bytes(),
        ];
        fields.concat().into()
    }

    /// Decodes the item's id and its size in bytes from an `InboxItems` entry.
    pub fn decode_index_entry(entry: &[u8]) -> Option<(Id, usize)> {
        let id_offset = size_of::<Id>() + size_of::<u64>();
        let (id_bytes, remainder) = entry.get(id_offset..)?.split_first_chunk()?;
        let size_bytes = u32::from_be_bytes(*remainder.first_chunk()?);
        Some((Id::from_bytes(*id_bytes), size_bytes as usize))
    }
}
