//! Publish/subscribe between the processes that share a database. SQLite cannot push changes, so
//! writers append to the `events` table, and one task per process polls it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use rusqlite::Connection;
use tokio::{
    sync::{Notify, OnceCell, broadcast},
    time::Instant,
};

use super::database::Database;
use crate::Result;

/// A process that lags by more than this many events receives [`Event::Gap`].
const RETAINED_EVENT_COUNT: i64 = 4_096;
/// Old events are deleted once per this many inserts, to amortize the cost.
const INSERTS_PER_CLEANUP: i64 = 256;
const BROADCAST_CAPACITY: usize = 1_024;

// The poll interval is an eighth of the time since the last event, within these bounds. That gives
// low latency under load, and little CPU use when idle.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// An in-memory database has no other process, so every write is notified and polls are needless.
pub(super) const IN_MEMORY_POLL_INTERVAL: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub(super) enum Event {
    /// The queue with this name has a ready message.
    MessageReady(Arc<str>),
    /// An encoded commit notification.
    Notification(Bytes),
    /// Some events were deleted before this process read them.
    Gap,
}

pub(super) fn publish_message_ready(
    connection: &Connection,
    queue_name: &str,
) -> rusqlite::Result<()> {
    insert_event(connection, Some(queue_name), None)
}

pub(super) fn publish_notification(
    connection: &Connection,
    notification: &[u8],
) -> rusqlite::Result<()> {
    insert_event(connection, None, Some(notification))
}

fn insert_event(
    connection: &Connection,
    queue_name: Option<&str>,
    notification: Option<&[u8]>,
) -> rusqlite::Result<()> {
    connection
        .prepare_cached("INSERT INTO events (queue, signals) VALUES (?, ?)")?
        .execute((queue_name, notification))?;
    let sequence_number = connection.last_insert_rowid();
    if sequence_number % INSERTS_PER_CLEANUP == 0 {
        let last_expired = sequence_number - RETAINED_EVENT_COUNT;
        connection.execute("DELETE FROM events WHERE seq <= ?", [last_expired])?;
    }
    Ok(())
}

/// Broadcasts events within a process. The first subscription starts the polling task.
#[derive(Default)]
pub(super) struct EventBus {
    sender: OnceCell<broadcast::Sender<Event>>,
}

impl EventBus {
    /// Returns a receiver of all later events.
    pub async fn subscribe(&self, database: &Arc<Database>) -> Result<broadcast::Receiver<Event>> {
        let start_polling = || async {
            let last_sequence_number = database.read(read_last_sequence_number).await?;
            let sender = broadcast::Sender::new(BROADCAST_CAPACITY);
            tokio::spawn(poll_events(
                Arc::downgrade(database),
                database.write_notifier.clone(),
                last_sequence_number,
                sender.clone(),
            ));
            Ok(sender)
        };
        self.sender.get_or_try_init(start_polling).await.map(broadcast::Sender::subscribe)
    }
}

/// Broadcasts the events after `last_sequence_number`, until `database` is dropped.
async fn poll_events(
    database: Weak<Database>,
    write_notifier: Arc<Notify>,
    mut last_sequence_number: i64,
    sender: broadcast::Sender<Event>,
) {
    let mut last_event_at = Instant::now();
    while let Some(database) = database.upgrade() {
        let read_new_events =
            move |connection: &Connection| read_events_after(connection, last_sequence_number);
        // After an error, the next poll reads the same events.
        let events = database.read(read_new_events).await.unwrap_or_default();
        for (sequence_number, event) in events {
            if sequence_number != last_sequence_number + 1 {
                let _ = sender.send(Event::Gap);
            }
            last_sequence_number = sequence_number;
            last_event_at = Instant::now();
            let _ = sender.send(event);
        }
        let poll_interval = if database.is_in_memory() {
            IN_MEMORY_POLL_INTERVAL
        } else {
            (last_event_at.elapsed() / 8).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
        };
        drop(database);
        let _ = tokio::time::timeout(poll_interval, write_notifier.notified()).await;
    }
}

fn read_last_sequence_number(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_one("SELECT coalesce(max(seq), 0) FROM events", [], |row| row.get(0))
}

/// Returns each later event with its sequence number, in order.
fn read_events_after(
    connection: &Connection,
    sequence_number: i64,
) -> rusqlite::Result<Vec<(i64, Event)>> {
    connection
        .prepare_cached("SELECT seq, queue, signals FROM events WHERE seq > ? ORDER BY seq")?
        .query_map([sequence_number], |row| {
            let event = match row.get::<_, Option<String>>(1)? {
                Some(queue_name) => Event::MessageReady(queue_name.into()),
                None => Event::Notification(row.get::<_, Vec<u8>>(2)?.into()),
            };
            Ok((row.get(0)?, event))
        })?
        .collect()
}
