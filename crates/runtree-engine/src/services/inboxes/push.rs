//! Pushes items. The pushing process evaluates the routing rules, and the commit checks that their
//! version is still current.

use std::sync::Arc;

use runtree_core::{
    IdempotencyKey, Json, ReplyTo, Trace,
    inbox::{PushItems, PushOutcome, RoutingResult},
    limits,
    schema::{CATALOG_SHARD, Item, RecordKind},
    transaction::RUN_OVERHEAD_BYTES,
    types::HashMap,
};
use serde::Serialize;

use super::InboxService;
use crate::{
    Result,
    retry::retry_indefinitely,
    services::{
        catalog::RoutingTable,
        submitter::{MAX_COMMAND_BYTES, split_by_size},
    },
    trace,
    view::RunId,
};

/// Another service's request to push an item. Create it with [`PushRequest::new`], then set the
/// optional fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PushRequest {
    /// The name of the inbox to push to.
    pub inbox: String,
    /// The item's value.
    pub item: Json,
    /// The idempotency key. See `Push::key`.
    pub key: Option<String>,
    pub(crate) trace: Option<Trace>,
    pub(crate) reply: Option<ReplyTo>,
    /// If set, the item is dead-lettered immediately with this reason.
    pub(crate) reason: Option<String>,
}

impl PushRequest {
    /// Creates a request to push `item` to `inbox`, with no idempotency key.
    pub fn new(inbox: impl Into<String>, item: Json) -> Self {
        Self { inbox: inbox.into(), item, key: None, trace: None, reply: None, reason: None }
    }

    /// Makes the item's run continue its publisher's trace. A malformed `traceparent` is ignored.
    pub fn continue_trace(&mut self, traceparent: &str, tracestate: &str) {
        self.trace = Trace::parse(traceparent, tracestate);
    }
}

/// The destination of a pushed or moved item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
#[cfg_attr(feature = "openapi", schema(as = Pushed))]
pub struct PushResult {
    /// The item's id. The run that a trigger starts for the item has the same id.
    pub id: RunId,
    /// The inbox that the rules routed the item to. None if its idempotency key was used before.
    pub inbox: Option<String>,
    /// Why the item was dead-lettered, if it was.
    pub reason: Option<String>,
}

impl PushResult {
    pub(super) fn from_item(item: &Item, is_new: bool) -> Self {
        let id = RunId::new(item.id);
        if !is_new {
            return Self { id, inbox: None, reason: None };
        }
        Self { id, inbox: Some(item.inbox.to_string()), reason: item.dead_letter_reason.clone() }
    }
}

/// Builds a push request for each of `items`, with the current trace context.
pub fn build_push_requests(inbox: &str, items: Vec<Json>) -> Vec<PushRequest> {
    let trace = trace::get_current_trace();
    items
        .into_iter()
        .map(|item| PushRequest { trace: trace.clone(), ..PushRequest::new(inbox, item) })
        .collect()
}

/// Whether one item's conflicting idempotency key fails the other items of its command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PushMode {
    Atomic,
    Independent,
}

/// The result of committing a chunk of items.
enum CommitOutcome {
    /// One result for each item, in order.
    Applied(Vec<Result<PushResult>>),
    /// Nothing was written, and the items must be routed again.
    StaleRoutingTable,
}

impl InboxService {
    /// Pushes all of `requests`. One invalid item fails the whole call.
    pub async fn push_all(&self, requests: Vec<PushRequest>) -> Result<Vec<PushResult>> {
        let engine = &self.engine;
        let item_count = requests.len();
        let mut items = Vec::with_capacity(item_count);
        for (index, request) in requests.into_iter().enumerate() {
            match self.build_item(request) {
                Ok(item) => items.push(item),
                Err(error) if item_count == 1 => return Err(error),
                Err(error) => return Err(error.with_context(format_args!("item {}", index + 1))),
            }
        }
        let Some(first_item) = items.first() else { return Ok(Vec::new()) };
        let mut routing_table = self.catalog.get_routing_table_for_inbox(&first_item.inbox).await?;
        let mut pushed = Vec::with_capacity(item_count);
        while pushed.len() < item_count {
            let routed = self.route_items(&mut routing_table, &items[pushed.len()..]).await?;
            for chunk in split_into_chunks(routed.into_iter().collect::<Result<_>>()?) {
                engine.admit(chunk.iter().map(|item| item.value.as_str().len()).sum()).await?;
                let outcome = engine
                    .committer
                    .run_with_timeout(self.commit_items(&routing_table, chunk, PushMode::Atomic))
                    .await?;
                let CommitOutcome::Applied(results) = outcome else {
                    routing_table = self.catalog.read_routing_table().await?;
                    break;
                };
                for result in results {
                    pushed.push(result?);
                }
            }
        }
        Ok(pushed)
    }

    /// Pushes each of `requests` independently, retrying through any outage. Returns one result for
    /// each, in order.
    pub async fn push_each(&self, requests: Vec<PushRequest>) -> Vec<Result<PushResult>> {
        let validated: Vec<_> =
            requests.into_iter().map(|request| self.build_item(request)).collect();
        let valid_items: Vec<_> = validated.iter().flatten().cloned().collect();
        let mut results = Vec::with_capacity(valid_items.len());
        for chunk in split_into_chunks(valid_items) {
            let chunk_result = retry_indefinitely(|| self.push_chunk(&chunk)).await;
            results.extend(chunk_result.unwrap_or_else(|error| vec![Err(error); chunk.len()]));
        }
        merge_results(validated, results)
    }

    async fn push_chunk(&self, items: &[Arc<Item>]) -> Result<Vec<Result<PushResult>>> {
        let mut routing_table = self.catalog.get_routing_table_for_inbox(&items[0].inbox).await?;
        loop {
            let routed = self.route_items(&mut routing_table, items).await?;
            let valid_items = routed.iter().flatten().cloned().collect();
            match self.commit_items(&routing_table, valid_items, PushMode::Independent).await? {
                CommitOutcome::Applied(results) => return Ok(merge_results(routed, results)),
                CommitOutcome::StaleRoutingTable => {
                    routing_table = self.catalog.read_routing_table().await?
                }
            }
        }
    }

    /// Validates `request`, and builds the item's record as it is before routing.
    fn build_item(&self, request: PushRequest) -> Result<Arc<Item>> {
        let PushRequest { inbox, item, key, trace, reply, reason } = request;
        let engine = &self.engine;
        if reason.is_none() {
            limits::validate_name(&inbox)?;
            limits::validate_payload_size(
                "the item",
                item.as_str().len(),
                engine.namespace.get_max_payload(),
            )?;
        }
        let id = match &key {
            Some(key) => {
                limits::validate_key(key)?;
                Item::derive_id(&inbox, key)
            }
            None => engine.ids.generate_id(),
        };
        Ok(Arc::new(Item {
            id: id.with_shard(CATALOG_SHARD),
            inbox: inbox.into(),
            key: key.map(|key| IdempotencyKey::new(key, &item)),
            value: item,
            sequence_number: engine.ids.generate_sequence_number(),
            arrived_at: engine.clock.now(),
            dead_letter_reason: reason,
            trace: trace.map(Box::new),
            reply_to: reply.map(Box::new),
        }))
    }

    /// Applies the routing rules to each of `items`. An item's result is an error if its inbox is
    /// unknown or its destination is full. Refreshes `routing_table` if it lacks an item's inbox.
    async fn route_items(
        &self,
        routing_table: &mut Arc<RoutingTable>,
        items: &[Arc<Item>],
    ) -> Result<Vec<Result<Arc<Item>>>> {
        if items.iter().any(|item| !routing_table.inboxes.contains_key(&item.inbox)) {
            *routing_table = self.catalog.read_routing_table().await?;
        }
        let mut routed = Vec::with_capacity(items.len());
        let mut added_counts = HashMap::<_, u64>::default();
        for item in items {
            // Evaluating rules may be slow, so yield to the other tasks of this thread.
            tokio::task::consume_budget().await;
            if item.dead_letter_reason.is_some() {
                routed.push(Ok(item.clone()));
                continue;
            }
            match routing_table.get_inbox(&item.inbox) {
                Ok((initial_inbox, _)) => {
                    let (inbox, reason) =
                        routing_table.routing.route_item(initial_inbox, &item.value);
                    *added_counts.entry(inbox.clone()).or_default() += 1;
                    routed.push(Ok(Arc::new(Item {
                        inbox,
                        dead_letter_reason: reason,
                        ..Item::clone(item)
                    })));
                }
                Err(error) => routed.push(Err(error)),
            }
        }
        for (name, added_count) in added_counts {
            let (_, inbox) = routing_table.get_inbox(&name)?;
            if self.reserve_capacity(inbox, added_count).await.is_ok() {
                continue;
            }
            // A newer version may have a higher `max_items`. The commit will report that this one
            // is stale, and the items will be routed again.
            if self.catalog.read_routing_table().await?.routing_version
                != routing_table.routing_version
            {
                continue;
            }
            // An item that repeats an idempotency key needs no capacity.
            let new_indexes = self.find_new_items(&routed, &name).await?;
            if let Err(error) = self.reserve_capacity(inbox, new_indexes.len() as u64).await {
                for index in new_indexes {
                    routed[index] = Err(error.clone());
                }
            }
        }
        Ok(routed)
    }

    /// Returns the indexes in `routed` of the items for `inbox` that repeat no stored idempotency
    /// key.
    async fn find_new_items(
        &self,
        routed: &[Result<Arc<Item>>],
        inbox: &str,
    ) -> Result<Vec<usize>> {
        let mut candidates = Vec::new();
        let mut record_keys = Vec::new();
        for (index, result) in routed.iter().enumerate() {
            if let Ok(item) = result
                && *item.inbox == *inbox
            {
                candidates.push((index, item));
                if item.key.is_some() {
                    record_keys
                        .push(RecordKind::IdempotencyKey.to_key(item.derive_key_record_id()));
                }
            }
        }
        let mut key_records = self.engine.reader.read_raw_records(&record_keys).await?.into_iter();
        let mut new_indexes = Vec::new();
        for (index, item) in candidates {
            let is_duplicate = item.key.is_some() && key_records.next().flatten().is_some();
            if !is_duplicate {
                new_indexes.push(index);
            }
        }
        Ok(new_indexes)
    }

    /// Commits `items`, provided that `routing_table`, which routed them, is still current.
    async fn commit_items(
        &self,
        routing_table: &RoutingTable,
        items: Vec<Arc<Item>>,
        mode: PushMode,
    ) -> Result<CommitOutcome> {
        let command = PushItems {
            routing_version: routing_table.routing_version,
            sender_id: self.engine.ids.get_process_id(),
            items: items.clone(),
            is_atomic: mode == PushMode::Atomic,
        };
        let RoutingResult::Applied(item_results) =
            self.engine.committer.commit_command(CATALOG_SHARD, command).await?
        else {
            return Ok(CommitOutcome::StaleRoutingTable);
        };
        let results = items.iter().zip(item_results).map(|(item, result)| {
            result.map(|outcome| PushResult::from_item(item, outcome == PushOutcome::Inserted))
        });
        Ok(CommitOutcome::Applied(results.collect()))
    }
}

/// Replaces each `Ok` of `first_stage` with the next result of `second_stage`, which has one result
/// for each of them.
fn merge_results<T, U>(
    first_stage: Vec<Result<T>>,
    second_stage: Vec<Result<U>>,
) -> Vec<Result<U>> {
    let mut second_stage = second_stage.into_iter();
    let mut merged = Vec::with_capacity(first_stage.len());
    for result in first_stage {
        match result {
            Ok(_) => merged.extend(second_stage.next()),
            Err(error) => merged.push(Err(error)),
        }
    }
    merged
}

/// Splits `items` into chunks of about [`MAX_COMMAND_BYTES`].
fn split_into_chunks(items: Vec<Arc<Item>>) -> impl Iterator<Item = Vec<Arc<Item>>> {
    split_by_size(items, MAX_COMMAND_BYTES, |item| RUN_OVERHEAD_BYTES + item.value.as_str().len())
}
