//! The operations on inboxes and their items.

mod items;
mod push;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use runtree_core::{
    Code, Inbox, Rule,
    catalog::{Definitions, list_inbox_consumers},
    schema::ABSENT_VERSION,
    types::HashMap,
};
use serde::Serialize;
use tokio::time::Instant;

pub use self::{
    items::{InboxItem, ItemSelection},
    push::{PushRequest, PushResult, build_push_requests},
};
use super::catalog::Catalog;
use crate::{Result, engine::Engine};

/// How long a cached item count is used. Other processes' pushes go unnoticed for this long, so
/// `max_items` is a soft limit.
const ITEM_COUNT_TTL: Duration = Duration::from_secs(1);

/// An inbox and its item counts. It serializes to the JSON that the command line prints.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct InboxInfo {
    /// The inbox's name.
    pub name: String,
    /// The routing rules, in order of evaluation.
    pub rules: Vec<Rule>,
    /// The number of pending items.
    #[serde(rename = "held")]
    pub pending_count: u64,
    /// The number of dead-lettered items.
    #[serde(rename = "aside")]
    pub dead_lettered_count: u64,
    /// The maximum number of items, pending and dead-lettered together.
    pub max_items: u64,
    /// The consumer of the items, such as `trigger invoices` or `flow live`.
    #[serde(rename = "taken_by")]
    pub consumer: Option<String>,
}

/// An inbox's item count at `read_at`, plus the items that this process has pushed since.
struct CachedItemCount {
    read_at: Instant,
    item_count: u64,
}

/// Pushes, lists, moves and removes the items of inboxes.
pub struct InboxService {
    engine: Arc<Engine>,
    catalog: Arc<Catalog>,
    item_counts: Mutex<HashMap<String, CachedItemCount>>,
}

impl InboxService {
    pub fn new(engine: Arc<Engine>, catalog: Arc<Catalog>) -> Self {
        Self { engine, catalog, item_counts: Mutex::default() }
    }

    /// Adds `added_count` to the cached item count of `inbox`, or fails if the sum would exceed its
    /// `max_items`. It fails only after reading the current count.
    async fn reserve_capacity(&self, inbox: &Inbox, added_count: u64) -> Result<()> {
        let Inbox { name, max_items, .. } = inbox;
        if let Some(cached) = self.item_counts.lock().get_mut(name)
            && cached.read_at.elapsed() < ITEM_COUNT_TTL
            && cached.item_count + added_count <= *max_items
        {
            cached.item_count += added_count;
            return Ok(());
        }
        let item_count = self.engine.reader.count_inbox_items(name).await?;
        if item_count + added_count > *max_items {
            return Err(Code::InboxFull.with_message(format!(
                "inbox `{name}` holds {item_count} items, and {added_count} more would exceed its \
                 max_items of {max_items}"
            )));
        }
        let cached =
            CachedItemCount { read_at: Instant::now(), item_count: item_count + added_count };
        self.item_counts.lock().insert(name.clone(), cached);
        Ok(())
    }

    /// Returns the inboxes that are declared or have items, sorted by name.
    pub async fn list_inboxes(&self) -> Result<Vec<InboxInfo>> {
        let routing_table = self.catalog.read_routing_table().await?;
        if routing_table.routing_version == ABSENT_VERSION {
            return Ok(Vec::new());
        }
        let counts = self.engine.reader.read_inbox_counts().await?;
        let activities = self.catalog.list_activities().await?;
        let mut definitions = Definitions::default();
        definitions.activities = activities;
        definitions.triggers =
            routing_table.triggers.values().map(|trigger| trigger.definition.clone()).collect();
        let build_info = |Inbox { name, rules, max_items, .. }| {
            let [pending_count, dead_lettered_count] = counts.get_partition_counts(&name);
            let consumer = list_inbox_consumers(&definitions, &name).pop();
            InboxInfo { name, rules, pending_count, dead_lettered_count, max_items, consumer }
        };
        // A push may race with the removal of its inbox, and the item must stay visible.
        let mut inboxes: BTreeMap<_, _> =
            counts.list_non_empty_inboxes().map(|name| (name.into(), Inbox::new(name))).collect();
        inboxes.extend(routing_table.inboxes.clone());
        Ok(inboxes.into_values().map(build_info).collect())
    }
}
