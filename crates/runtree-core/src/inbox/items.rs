//! Inserts, removes and moves the items of inboxes.

use std::sync::Arc;

use super::{MoveOutcome, RoutingResult};
use crate::{
    schema::{InboxPartition, Index, Item, Record, RecordKind, Version, get_routing_version_key},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::Problem,
};

/// An item, with the version at which it was read.
#[derive(Clone, Debug)]
pub struct VersionedItem {
    pub item: Arc<Item>,
    pub version: Version,
}

/// Estimates the bytes that writing `item`, or creating its run, adds to a commit.
pub(crate) fn estimate_item_bytes(item: &Item) -> usize {
    RUN_OVERHEAD_BYTES + item.value.as_str().len()
}

pub(crate) fn insert_item(tx: &mut Transaction, item: Arc<Item>) {
    let partition = item.get_partition();
    tx.add_entry(Index::InboxItems, item.encode_index_entry());
    tx.add_to_counter(partition.encode_counter(&item.inbox), 1);
    if partition == InboxPartition::Pending {
        tx.notify_topic(partition.derive_id(&item.inbox));
    }
    tx.write_record(RecordKind::InboxItem.to_key(item.id), Record::InboxItem(item));
}

/// Removes an item from its inbox. Returns false if another command has removed or changed it.
pub(crate) fn try_remove_item(tx: &mut Transaction, versioned_item: &VersionedItem) -> bool {
    let VersionedItem { item, version } = versioned_item;
    let key = RecordKind::InboxItem.to_key(item.id);
    if !tx.has_version(key, *version) {
        return false;
    }
    tx.remove_entry(Index::InboxItems, item.encode_index_entry());
    tx.add_to_counter(item.get_partition().encode_counter(&item.inbox), -1);
    tx.delete_record(key);
    true
}

/// Replaces or deletes items.
pub struct MoveItems {
    pub routing_version: Version,
    /// Each item and its replacement. `None` deletes the item.
    pub items: Vec<(VersionedItem, Option<Arc<Item>>)>,
}

impl Command for MoveItems {
    type Output = RoutingResult<MoveOutcome>;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        if !tx.has_version(get_routing_version_key(), self.routing_version) {
            return Ok(RoutingResult::StaleRoutingVersion);
        }
        let mut results = Vec::with_capacity(self.items.len());
        for (original, replacement) in &self.items {
            let was_removed = try_remove_item(tx, original);
            if was_removed && let Some(replacement) = replacement {
                insert_item(tx, replacement.clone());
            }
            results.push(if was_removed { MoveOutcome::Moved } else { MoveOutcome::Conflict });
        }
        Ok(RoutingResult::Applied(results))
    }

    fn estimate_size_bytes(&self) -> usize {
        self.items.iter().map(|(original, _)| estimate_item_bytes(&original.item)).sum()
    }
}
