//! Reads the items of inboxes, and their number.

use bytes::Bytes;
use runtree_core::{
    Id,
    inbox::VersionedItem,
    schema::{
        self, CATALOG_SHARD, InboxPartition, Index, IndexScan, RecordKind, decode_versioned_record,
    },
    types::{HashMap, HashSet},
};

use super::Reader;
use crate::{Result, retry::retry_with_timeout};

/// A page ends with the item that reaches this total size, which bounds the memory of one read.
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The namespace's counters, by name.
pub struct InboxCounts(HashMap<Bytes, i64>);

impl InboxCounts {
    /// Lists the inboxes that have items. A name occurs once for each non-empty partition.
    pub fn list_non_empty_inboxes(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(|(_, count)| **count > 0)
            .filter_map(|(name, _)| InboxPartition::decode_counter_inbox(name))
    }

    /// Returns the numbers of pending and of dead-lettered items in `inbox`.
    pub fn get_partition_counts(&self, inbox: &str) -> [u64; 2] {
        [InboxPartition::Pending, InboxPartition::DeadLettered].map(|partition| {
            self.0.get(&partition.encode_counter(inbox)).map_or(0, |count| (*count).max(0) as u64)
        })
    }
}

/// Builds a scan for the first `limit` entries of one partition of `inbox`.
pub fn build_partition_scan(partition: InboxPartition, inbox: &str, limit: usize) -> IndexScan {
    IndexScan::new(CATALOG_SHARD, Index::InboxItems, partition.derive_id(inbox).as_bytes(), limit)
}

impl Reader {
    pub async fn read_inbox_counts(&self) -> Result<InboxCounts> {
        Ok(InboxCounts(
            retry_with_timeout(|| self.store.read_counters()).await?.into_iter().collect(),
        ))
    }

    /// The number of items in an inbox, pending or dead-lettered.
    pub async fn count_inbox_items(&self, inbox: &str) -> Result<u64> {
        Ok(self.read_inbox_counts().await?.get_partition_counts(inbox).iter().sum())
    }

    /// Reads the items of the leading `entries` that fill a page, and truncates `entries` to those.
    pub async fn read_item_page(&self, entries: &mut Vec<Bytes>) -> Result<Vec<VersionedItem>> {
        let mut total_bytes = 0;
        let starts_within_page = |(_, item_bytes): &(Id, usize)| {
            total_bytes += item_bytes;
            total_bytes - item_bytes < MAX_PAGE_BYTES
        };
        let page = entries
            .iter()
            .filter_map(|entry| schema::Item::decode_index_entry(entry))
            .take_while(starts_within_page);
        let ids: Vec<_> = page.map(|(id, _)| id).collect();
        entries.truncate(ids.len());
        let mut items = self.read_items(&ids).await?;
        // An item that was moved since the scan has a different entry, and is omitted.
        let scanned_entries: HashSet<_> = entries.iter().collect();
        items.retain(|versioned| scanned_entries.contains(&versioned.item.encode_index_entry()));
        Ok(items)
    }

    pub async fn read_items(&self, ids: &[Id]) -> Result<Vec<VersionedItem>> {
        let keys: Vec<_> = ids.iter().map(|id| RecordKind::InboxItem.to_key(*id)).collect();
        let decode_item = |record: Bytes| {
            decode_versioned_record(&record).map(|(version, item)| VersionedItem { item, version })
        };
        self.read_raw_records(&keys).await?.into_iter().flatten().map(decode_item).collect()
    }
}
