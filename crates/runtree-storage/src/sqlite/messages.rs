//! The statements on the table of broker messages. A delivered message stays in the table, hidden
//! by a visibility timeout, until it is acknowledged.

use bytes::Bytes;
use rusqlite::Connection;

use super::{events, read_blob};

/// How long a delivered message is hidden from other consumers. A live worker acknowledges or
/// requeues a message well within it.
const VISIBILITY_TIMEOUT_MS: i64 = 4_000;

pub(super) struct ClaimedMessage {
    pub id: i64,
    pub body: Bytes,
    pub redelivered: bool,
}

pub(super) fn insert_message(
    connection: &Connection,
    queue_name: &str,
    body: &[u8],
) -> rusqlite::Result<()> {
    connection
        .prepare_cached("INSERT INTO messages_v2 (queue, body) VALUES (?, ?)")?
        .execute((queue_name, body))?;
    Ok(())
}

/// Counts the messages that are visible at `now_ms`, up to `max_count`.
pub(super) fn count_ready_messages(
    connection: &Connection,
    queue_name: &str,
    now_ms: i64,
    max_count: u32,
) -> rusqlite::Result<u32> {
    let mut select = connection.prepare_cached(
        "SELECT count(*) FROM \
         (SELECT 1 FROM messages_v2 WHERE queue = ? AND held_until <= ? LIMIT ?)",
    )?;
    select.query_one((queue_name, now_ms, max_count), |row| row.get(0))
}

/// Assigns the oldest `max_count` visible messages to `consumer_id`, and hides them.
pub(super) fn claim_messages(
    connection: &Connection,
    queue_name: &str,
    consumer_id: i64,
    now_ms: i64,
    max_count: usize,
) -> rusqlite::Result<Vec<ClaimedMessage>> {
    let messages: Vec<_> = connection
        .prepare_cached(
            "SELECT body, id, holder IS NOT NULL FROM messages_v2 \
             WHERE queue = ? AND held_until <= ? ORDER BY id",
        )?
        .query_map((queue_name, now_ms), |row| {
            Ok(ClaimedMessage { body: read_blob(row)?, id: row.get(1)?, redelivered: row.get(2)? })
        })?
        .take(max_count)
        .collect::<rusqlite::Result<_>>()?;
    let visible_at = now_ms + VISIBILITY_TIMEOUT_MS;
    let mut update = connection
        .prepare_cached("UPDATE messages_v2 SET held_until = ?, holder = ? WHERE id = ?")?;
    for message in &messages {
        update.execute((visible_at, consumer_id, message.id))?;
    }
    Ok(messages)
}

/// Makes the unacknowledged messages of `consumer_id` visible.
pub(super) fn requeue_messages(
    connection: &Connection,
    queue_name: &str,
    consumer_id: i64,
) -> rusqlite::Result<()> {
    let requeued_count = connection
        .prepare_cached(
            "UPDATE messages_v2 SET held_until = 0 \
             WHERE queue = ? AND held_until > 0 AND holder = ?",
        )?
        .execute((queue_name, consumer_id))?;
    if requeued_count > 0 {
        events::publish_message_ready(connection, queue_name)?;
    }
    Ok(())
}

pub(super) fn delete_message(connection: &Connection, message_id: i64) -> rusqlite::Result<()> {
    connection.prepare_cached("DELETE FROM messages_v2 WHERE id = ?")?.execute([message_id])?;
    Ok(())
}

/// Deletes all messages of a queue, and returns their bodies.
pub(super) fn drain_queue(
    connection: &Connection,
    queue_name: &str,
) -> rusqlite::Result<Vec<Bytes>> {
    connection
        .prepare_cached("DELETE FROM messages_v2 WHERE queue = ? RETURNING body")?
        .query_map([queue_name], read_blob)?
        .collect()
}
