//! Reading the outbox.

use runtree_core::{
    SHARD_COUNT,
    schema::{Index, IndexScan, OutboxEntry, Queue, QueueClass, get_prefix_upper_bound},
    types::HashMap,
};

use super::Reader;
use crate::Result;

impl Reader {
    /// Reads the oldest entry of each queue in `queue_classes`. It is a skip scan, which reads one
    /// entry for each queue and shard, so its cost does not depend on the backlog.
    pub async fn read_oldest_outbox_entries(
        &self,
        queue_classes: std::ops::RangeInclusive<QueueClass>,
    ) -> Result<HashMap<Queue, OutboxEntry>> {
        let first_prefix = [*queue_classes.start() as u8];
        let before = get_prefix_upper_bound(&[*queue_classes.end() as u8]);
        let build_scan = |shard| IndexScan {
            before: before.clone(),
            ..IndexScan::new(shard, Index::Outbox, &first_prefix, 1)
        };
        let mut scans: Vec<_> = (0..SHARD_COUNT).map(build_scan).collect();
        let mut oldest_by_queue = HashMap::<Queue, OutboxEntry>::default();
        while !scans.is_empty() {
            let pages = self.store.scan_indexes(&scans).await?;
            let mut first_entries =
                pages.iter().map(|page| page.first().and_then(|entry| OutboxEntry::decode(entry)));
            scans.retain_mut(|scan| {
                let Some(outbox_entry) = first_entries.next().flatten() else { return false };
                scan.advance_cursor(get_prefix_upper_bound(&outbox_entry.queue.to_outbox_prefix()));
                if oldest_by_queue
                    .get(&outbox_entry.queue)
                    .is_none_or(|current| outbox_entry.dispatched_at < current.dispatched_at)
                {
                    oldest_by_queue.insert(outbox_entry.queue.clone(), outbox_entry);
                }
                true
            });
        }
        Ok(oldest_by_queue)
    }
}
