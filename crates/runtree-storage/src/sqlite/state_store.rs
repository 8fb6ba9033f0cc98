//! Implements [`StateStore`] on SQLite.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use runtree_core::schema::{
    Commit, CommitResult, IndexScan, RecordKey, RecordKind, get_record_version,
};
use rusqlite::{Connection, OptionalExtension};

use super::{
    Sqlite,
    database::SyncMode,
    events::{self, Event},
    migration, read_blob,
};
use crate::{
    Result,
    state_store::{StateStore, StoreStatus},
};

/// With less free disk space, new root runs are refused, so that accepted runs can still finish.
/// A small disk reserves a tenth of its size instead.
const RESERVED_DISK_BYTES: u64 = 128 << 20;

#[async_trait]
impl StateStore for Sqlite {
    async fn commit(&self, commit: &Commit) -> Result<CommitResult> {
        let commit = commit.clone();
        self.database
            .write(SyncMode::Full, move |connection| apply_commit(connection, &commit))
            .await
    }

    async fn read_records(&self, keys: &[RecordKey]) -> Result<Vec<Option<Bytes>>> {
        let keys = keys.to_vec();
        self.database.read(move |connection| select_records(connection, keys.iter())).await
    }

    async fn read_all_records(&self, kind: RecordKind) -> Result<Vec<Bytes>> {
        let select_all = move |connection: &Connection| {
            connection
                .prepare_cached("SELECT value FROM records_v2 WHERE kind = ?")?
                .query_map([kind as u8], read_blob)?
                .collect()
        };
        self.database.read(select_all).await
    }

    async fn count_records(&self, kind: RecordKind) -> Result<u64> {
        let select_count = move |connection: &Connection| {
            let sql = "SELECT count(*) FROM records_v2 WHERE kind = ?";
            connection.query_one(sql, [kind as u8], |row| row.get(0))
        };
        self.database.read(select_count).await.map(i64::unsigned_abs)
    }

    async fn read_counters(&self) -> Result<Vec<(Bytes, i64)>> {
        let select_all = |connection: &Connection| {
            connection
                .prepare_cached("SELECT field, value FROM counts_v2")?
                .query_map([], |row| Ok((read_blob(row)?, row.get(1)?)))?
                .collect()
        };
        self.database.read(select_all).await
    }

    async fn scan_indexes(&self, scans: &[IndexScan]) -> Result<Vec<Vec<Bytes>>> {
        let scans = scans.to_vec();
        let run_scans = move |connection: &Connection| {
            scans.iter().map(|scan| select_index_entries(connection, scan)).collect()
        };
        self.database.read(run_scans).await
    }

    async fn get_status(&self) -> Result<StoreStatus> {
        let full_reason = self.get_full_reason().await?;
        Ok(StoreStatus {
            now: self.database.now(),
            full_reason,
            replication_id: String::new(),
            memory_usage: None,
        })
    }

    async fn subscribe_to_notifications(&self) -> Result<BoxStream<'static, Bytes>> {
        let events = self.event_bus.subscribe(&self.database).await?;
        let notifications = futures_util::stream::unfold(events, |mut events| async {
            loop {
                match events.recv().await.ok()? {
                    Event::Notification(notification) => return Some((notification, events)),
                    Event::MessageReady(_) => {}
                    Event::Gap => return None,
                }
            }
        });
        Ok(notifications.boxed())
    }

    fn clone_with_new_connection(&self) -> Arc<dyn StateStore> {
        // SQLite calls run on the caller's blocking threads, so the connections can be shared.
        Arc::new(self.clone())
    }

    async fn read_format_1_workers(&self) -> Result<Option<Vec<Bytes>>> {
        self.database.read(migration::read_format_1_workers).await
    }

    async fn migrate_layout(&self) -> Result<()> {
        self.database.write(SyncMode::Full, migration::rename_tables).await
    }
}

impl Sqlite {
    /// Returns the reason to refuse new root runs, if the disk is nearly full.
    async fn get_full_reason(&self) -> Result<Option<String>> {
        let Some(path) = &self.database.path else { return Ok(None) };
        let Ok(disk) = rustix::fs::statvfs(path) else { return Ok(None) };
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        let total_bytes = disk.f_blocks.saturating_mul(disk.f_frsize);
        let reserved_bytes = RESERVED_DISK_BYTES.min(total_bytes / 10);
        if free_bytes >= reserved_bytes {
            return Ok(None);
        }
        // The file never shrinks, but the pages that retention has freed are reused.
        let reusable_bytes = self.database.read(select_freelist_bytes).await?;
        if free_bytes + reusable_bytes >= reserved_bytes {
            return Ok(None);
        }
        Ok(Some(format!("the disk of {} has only {free_bytes} bytes free", path.display())))
    }
}

fn select_freelist_bytes(connection: &Connection) -> rusqlite::Result<u64> {
    let sql = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size";
    connection.query_one(sql, [], |row| row.get(0)).map(i64::unsigned_abs)
}

fn select_records<'a>(
    connection: &Connection,
    keys: impl ExactSizeIterator<Item = &'a RecordKey>,
) -> rusqlite::Result<Vec<Option<Bytes>>> {
    let mut select =
        connection.prepare_cached("SELECT value FROM records_v2 WHERE kind = ? AND field = ?")?;
    let mut records = Vec::with_capacity(keys.len());
    for key in keys {
        let result =
            key.with_field_bytes(|field| select.query_row((key.kind as u8, field), read_blob));
        records.push(result.optional()?);
    }
    Ok(records)
}

fn select_index_entries(connection: &Connection, scan: &IndexScan) -> rusqlite::Result<Vec<Bytes>> {
    let order = if scan.is_descending { "DESC" } else { "ASC" };
    let mut select = connection.prepare_cached(&format!(
        "SELECT entry FROM entries_v2 WHERE idx = ? AND shard = ? AND entry > ? AND entry < ? \
         ORDER BY entry {order}"
    ))?;
    let parameters = (scan.index as u8, scan.shard, &scan.after[..], &scan.before[..]);
    select.query_map(parameters, read_blob)?.take(scan.limit).collect()
}

/// Compare-and-swap. `connection` must be in a write transaction.
fn apply_commit(connection: &Connection, commit: &Commit) -> rusqlite::Result<CommitResult> {
    let current_records = select_records(connection, commit.checks.iter().map(|(key, _)| key))?;
    let mut conflicts = Vec::new();
    for ((key, expected_version), record) in commit.checks.iter().zip(current_records) {
        if get_record_version(record.as_deref()) != *expected_version {
            conflicts.push((*key, record));
        }
    }
    if !conflicts.is_empty() {
        return Ok(CommitResult::Conflict(conflicts));
    }

    let mut upsert_record = connection.prepare_cached(
        "INSERT INTO records_v2 VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
    )?;
    for (key, record) in &commit.puts {
        key.with_field_bytes(|field| upsert_record.execute((key.kind as u8, field, &record[..])))?;
    }
    let mut delete_record =
        connection.prepare_cached("DELETE FROM records_v2 WHERE kind = ? AND field = ?")?;
    for key in &commit.deletes {
        key.with_field_bytes(|field| delete_record.execute((key.kind as u8, field)))?;
    }
    let mut insert_entry =
        connection.prepare_cached("INSERT OR IGNORE INTO entries_v2 VALUES (?, ?, ?)")?;
    for (index, entry) in &commit.added_entries {
        insert_entry.execute((*index as u8, commit.shard, &entry[..]))?;
    }
    let mut delete_entry = connection
        .prepare_cached("DELETE FROM entries_v2 WHERE idx = ? AND shard = ? AND entry = ?")?;
    for (index, entry) in &commit.removed_entries {
        delete_entry.execute((*index as u8, commit.shard, &entry[..]))?;
    }
    let mut increment_counter = connection.prepare_cached(
        "INSERT INTO counts_v2 VALUES (?, ?) \
         ON CONFLICT DO UPDATE SET value = value + excluded.value",
    )?;
    for (counter_name, increment) in &commit.counter_deltas {
        increment_counter.execute((&counter_name[..], increment))?;
    }
    if let Some(notification) = &commit.notification {
        events::publish_notification(connection, notification)?;
    }
    Ok(CommitResult::Applied)
}
