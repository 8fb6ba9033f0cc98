//! Lists, moves and removes the items of an inbox.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use runtree_core::{
    Code, Json,
    inbox::{MoveItems, MoveOutcome, RoutingResult, VersionedItem},
    schema::{self, CATALOG_SHARD, InboxPartition, IndexScan},
};
use serde::Serialize;

use super::{InboxService, PushResult};
use crate::{
    Result,
    reader::inbox::build_partition_scan,
    services::catalog::RoutingTable,
    view::{RunId, to_timestamp},
};

/// The number of items in one read, and in one commit that moves or removes them.
const PAGE_SIZE: usize = 1_000;

/// An item in an inbox. It serializes to the JSON that the command line prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InboxItem {
    /// The item's id. The run that a trigger starts for the item has the same id.
    pub id: RunId,
    /// The item's value.
    pub item: Json,
    /// The idempotency key that the item was pushed with.
    pub key: Option<String>,
    /// Why the item was dead-lettered, or `None` if it is pending.
    pub reason: Option<String>,
    /// When the item was pushed.
    pub arrived_at: Timestamp,
}

/// A selection of an inbox's items.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ItemSelection {
    /// All pending items, which wait for a trigger or a flow to consume them.
    Pending,
    /// All dead-lettered items.
    DeadLettered,
    /// The items with these ids. If one is not in the inbox, the whole operation fails.
    Ids(Vec<RunId>),
}

type PageStream = stream::BoxStream<'static, Result<Vec<VersionedItem>>>;

/// Where items are moved to.
#[derive(Clone, Copy)]
struct Destination<'a> {
    inbox: &'a str,
    skip_rules: bool,
}

impl InboxService {
    /// Streams the items of `selection` in pages, excluding those that arrive after this call.
    async fn stream_pages(&self, inbox: &str, selection: ItemSelection) -> Result<PageStream> {
        let engine = &self.engine;
        if let Err(error) = self.catalog.read_routing_table().await?.get_inbox(inbox)
            && engine.reader.count_inbox_items(inbox).await? == 0
        {
            return Err(error);
        }
        let partition_scan = match selection {
            ItemSelection::Pending => {
                build_partition_scan(InboxPartition::Pending, inbox, PAGE_SIZE)
            }
            ItemSelection::DeadLettered => {
                build_partition_scan(InboxPartition::DeadLettered, inbox, PAGE_SIZE)
            }
            ItemSelection::Ids(ids) => {
                let mut pages = Vec::new();
                for id in ids {
                    let stored = engine.reader.read_items(&[id.0]).await?.pop();
                    let Some(stored) = stored.filter(|stored| *stored.item.inbox == *inbox) else {
                        return Err(Code::UnknownItem
                            .with_message(format!("inbox `{inbox}` has no item {id}")));
                    };
                    pages.push(Ok(vec![stored]));
                }
                return Ok(stream::iter(pages).boxed());
            }
        };
        // Without an upper bound, the scan would include items that are pushed or moved into the
        // partition meanwhile, and might never end.
        let reverse_scan = IndexScan { is_descending: true, limit: 1, ..partition_scan.clone() };
        let upper_bound = match engine.reader.scan_index(&reverse_scan).await?.pop() {
            // The bound is exclusive, and appending a zero byte gives an entry's successor.
            Some(last_entry) => [&last_entry[..], &[0]].concat().into(),
            None => partition_scan.after.clone(),
        };
        let scan = IndexScan { before: upper_bound, ..partition_scan };
        let pages =
            stream::try_unfold((engine.reader.clone(), scan), async |(reader, mut scan)| {
                let mut entries = reader.scan_index(&scan).await?;
                let page = reader.read_item_page(&mut entries).await?;
                let Some(last_entry) = entries.pop() else { return Ok(None) };
                scan.advance_cursor(last_entry);
                Ok(Some((page, (reader, scan))))
            });
        Ok(pages.boxed())
    }

    /// Streams the items of `selection` in `inbox`, oldest first. Pages are read lazily.
    pub fn list_items(
        self: &Arc<Self>,
        inbox: &str,
        selection: ItemSelection,
    ) -> stream::BoxStream<'static, Result<InboxItem>> {
        let service = self.clone();
        let inbox = inbox.to_owned();
        let build_view = |stored: VersionedItem| {
            let schema::Item { id, value, key, dead_letter_reason: reason, arrived_at, .. } =
                Arc::unwrap_or_clone(stored.item);
            Ok(InboxItem {
                id: RunId::new(id),
                item: value,
                key: key.map(|key| key.text),
                reason,
                arrived_at: to_timestamp(arrived_at),
            })
        };
        let pages = stream::once(async move { service.stream_pages(&inbox, selection).await })
            .try_flatten();
        pages.map_ok(move |page| stream::iter(page).map(build_view)).try_flatten().boxed()
    }

    /// Moves items from the inbox `from` to the tail of `to`, which may be the same, and returns
    /// the destination of each. The rules of `to` apply unless `skip_rules`. An item that is
    /// consumed concurrently is omitted.
    pub async fn move_items(
        &self,
        from: &str,
        selection: ItemSelection,
        to: &str,
        skip_rules: bool,
    ) -> Result<Vec<PushResult>> {
        self.catalog.read_routing_table().await?.get_inbox(to)?;
        self.move_or_remove_items(from, selection, Some(Destination { inbox: to, skip_rules }))
            .await
    }

    /// Deletes the items of `selection` permanently, and returns their number.
    pub async fn remove_items(&self, inbox: &str, selection: ItemSelection) -> Result<usize> {
        Ok(self.move_or_remove_items(inbox, selection, None).await?.len())
    }

    /// Moves items to `destination`, or deletes them if it is `None`. Returns the affected items.
    async fn move_or_remove_items(
        &self,
        inbox: &str,
        selection: ItemSelection,
        destination: Option<Destination<'_>>,
    ) -> Result<Vec<PushResult>> {
        let mut pages = self.stream_pages(inbox, selection).await?;
        let mut affected_items = Vec::new();
        while let Some(page) = pages.try_next().await? {
            // Repeats if the routing table changes before the commit.
            let (moves, outcomes) = loop {
                let routing_table = self.catalog.read_routing_table().await?;
                let mut moves = Vec::with_capacity(page.len());
                for stored in &page {
                    let moved_item = match destination {
                        Some(destination) => Some(self.build_moved_item(
                            &routing_table,
                            &stored.item,
                            destination,
                        )?),
                        None => None,
                    };
                    moves.push((stored.clone(), moved_item));
                }
                let command = MoveItems {
                    routing_version: routing_table.routing_version,
                    items: moves.clone(),
                };
                if let RoutingResult::Applied(outcomes) =
                    self.engine.committer.commit_with_timeout(CATALOG_SHARD, command).await?
                {
                    break (moves, outcomes);
                }
            };
            for ((stored, moved_item), outcome) in moves.into_iter().zip(outcomes) {
                if outcome == MoveOutcome::Moved {
                    affected_items
                        .push(PushResult::from_item(&moved_item.unwrap_or(stored.item), true));
                }
            }
        }
        Ok(affected_items)
    }

    /// Builds the record that `item` has after a move to `destination`.
    fn build_moved_item(
        &self,
        routing_table: &RoutingTable,
        item: &schema::Item,
        destination: Destination,
    ) -> Result<Arc<schema::Item>> {
        let (inbox_name, _) = routing_table.get_inbox(destination.inbox)?;
        let (inbox, reason) = if destination.skip_rules {
            (inbox_name.clone(), None)
        } else {
            routing_table.routing.route_item(inbox_name, &item.value)
        };
        let sequence_number = self.engine.ids.generate_sequence_number();
        Ok(Arc::new(schema::Item {
            inbox,
            dead_letter_reason: reason,
            sequence_number,
            ..item.clone()
        }))
    }
}
