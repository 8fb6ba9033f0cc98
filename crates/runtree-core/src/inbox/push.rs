//! Pushes items to inboxes idempotently.

use std::sync::Arc;

use super::{PushOutcome, RoutingResult, estimate_item_bytes, insert_item};
use crate::{
    reply::add_reply_recipient,
    schema::{
        CATALOG_SHARD, Index, Item, Record, RecordKind, RunBatchMessage, Version,
        encode_timed_entry, get_routing_version_key,
    },
    transaction::{Command, Transaction},
    types::{Code, HOUR_MS, Id, Problem, limits::IDEMPOTENCY_KEY_TTL_MS},
};

/// Adds items that have already been routed.
pub struct PushItems {
    pub routing_version: Version,
    /// Identifies the sending process.
    pub sender_id: Id,
    pub items: Vec<Arc<Item>>,
    /// A key conflict in one item rejects all of them.
    pub is_atomic: bool,
}

impl PushItems {
    /// Writes the sender's commit marker.
    ///
    /// If the response to this commit is lost, its items may have been consumed by the time that it
    /// is sent again. The marker still has the commit's version, which shows that it was applied.
    /// A sender uses a new marker each hour, so that markers can expire.
    fn write_commit_marker(&self, tx: &mut Transaction) {
        let hour_start = tx.now() - tx.now() % HOUR_MS;
        let sender_bits = u128::from_be_bytes(*self.sender_id.as_bytes()) >> 8;
        let marker_id = Id::generate(hour_start, sender_bits, CATALOG_SHARD);
        let key = RecordKind::PushCommitMarker.to_key(marker_id);
        if tx.read_expecting_absent(key).is_none() {
            tx.add_timer(hour_start + IDEMPOTENCY_KEY_TTL_MS, marker_id);
        }
        tx.write_record(key, Record::Marker);
    }
}

impl Command for PushItems {
    type Output = RoutingResult<Result<PushOutcome, Problem>>;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        if !tx.has_version(get_routing_version_key(), self.routing_version) {
            return Ok(RoutingResult::StaleRoutingVersion);
        }
        if self.is_atomic {
            for item in &self.items {
                check_duplicate(tx, item)?;
            }
        }
        self.write_commit_marker(tx);

        let mut key_record_ids = Vec::new();
        let mut results = Vec::with_capacity(self.items.len());
        for item in &self.items {
            results.push(push_item(tx, item, &mut key_record_ids));
        }
        let keys_expire_at = tx.now() + IDEMPOTENCY_KEY_TTL_MS;
        for ids in key_record_ids.chunks(RunBatchMessage::MAX_RUN_COUNT) {
            tx.add_entry(Index::Timers, encode_timed_entry(keys_expire_at, ids));
        }
        Ok(RoutingResult::Applied(results))
    }

    fn estimate_size_bytes(&self) -> usize {
        self.items.iter().map(|item| estimate_item_bytes(item)).sum()
    }
}

/// Inserts `item` unless it is a duplicate. If it writes an
/// idempotency key record, it appends that record's id to `key_record_ids`.
fn push_item(
    tx: &mut Transaction,
    item: &Arc<Item>,
    key_record_ids: &mut Vec<Id>,
) -> Result<PushOutcome, Problem> {
    if check_duplicate(tx, item)? {
        if let Some(run) = tx.read_run_expecting_absent(item.id) {
            add_reply_recipient(tx, run, item.reply_to.as_deref())?;
        }
        return Ok(PushOutcome::Duplicate);
    }
    if let Some(key) = &item.key {
        let key_record_id = item.derive_key_record_id();
        let record = Record::IdempotencyKey(key.input_digest);
        tx.write_record(RecordKind::IdempotencyKey.to_key(key_record_id), record);
        key_record_ids.push(key_record_id);
    }
    insert_item(tx, item.clone());
    Ok(PushOutcome::Inserted)
}

/// Returns whether the key of `item` was used before. Fails if it was used with another value.
fn check_duplicate(tx: &mut Transaction, item: &Item) -> Result<bool, Problem> {
    let Some(key) = &item.key else { return Ok(false) };
    // The item and its run may both outlive the key record. All three are read, so that the commit
    // checks them all.
    let mut stored_digest = None;
    for record_key in [
        RecordKind::IdempotencyKey.to_key(item.derive_key_record_id()),
        RecordKind::InboxItem.to_key(item.id),
        RecordKind::Run.to_key(item.id),
    ] {
        let digest = match tx.read_expecting_absent(record_key) {
            Some(Record::IdempotencyKey(digest)) => Some(*digest),
            Some(Record::InboxItem(existing)) => existing.key.as_ref().map(|key| key.input_digest),
            Some(Record::Run(run)) => run.key.as_ref().map(|key| key.input_digest),
            _ => None,
        };
        stored_digest = stored_digest.or(digest);
    }
    let Some(stored_digest) = stored_digest else { return Ok(false) };
    if !key.matches_digest(stored_digest, &item.value) {
        return Err(Code::KeyConflict.with_message(format!(
            "the key {:?} belongs to item {}, which has another value",
            key.text, item.id
        )));
    }
    Ok(true)
}
