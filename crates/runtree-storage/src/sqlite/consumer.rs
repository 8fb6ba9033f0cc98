//! A consumer of one work queue in SQLite.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::FutureExt;
use rusqlite::Connection;
use tokio::sync::{Semaphore, broadcast};

use super::{
    database::{Database, SyncMode},
    events::{Event, IN_MEMORY_POLL_INTERVAL},
    messages::{self, ClaimedMessage},
};
use crate::{Result, broker::Delivery};

/// No event reports that the visibility timeout of a dead process's messages has expired, so an
/// idle consumer also polls its queue.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it requeues its unacknowledged messages.
pub(super) struct Consumer {
    database: Arc<Database>,
    events: broadcast::Receiver<Event>,
    queue_name: Arc<str>,
    id: i64,
    /// Each unacknowledged delivery holds one permit.
    prefetch_permits: Arc<Semaphore>,
    buffered_deliveries: VecDeque<Delivery>,
}

impl Consumer {
    pub fn new(
        database: Arc<Database>,
        events: broadcast::Receiver<Event>,
        queue_name: Arc<str>,
        prefetch: u16,
    ) -> Self {
        Self {
            database,
            events,
            queue_name,
            id: fastrand::i64(..),
            prefetch_permits: Arc::new(Semaphore::new(prefetch.into())),
            buffered_deliveries: VecDeque::new(),
        }
    }

    /// Waits for the next message. Returns `None` after a database error.
    pub async fn receive_delivery(&mut self) -> Option<Delivery> {
        while self.buffered_deliveries.is_empty() {
            // Wait until the prefetch allows at least one more message.
            let permit = self.prefetch_permits.clone().acquire_owned().await.ok()?;
            // Skip the earlier events: the query below sees their messages.
            self.events = self.events.resubscribe();
            let queue_name = self.queue_name.clone();
            let now_ms = self.database.now() as i64;
            // Read first, because claiming takes the write lock even if the queue is empty.
            let count_ready = move |connection: &Connection| {
                messages::count_ready_messages(connection, &queue_name, now_ms, 1)
            };
            if self.database.read(count_ready).await.ok()? == 0 {
                self.wait_for_event().await;
                continue;
            }
            drop(permit);
            self.fill_buffer(now_ms).await.ok()?;
        }
        self.buffered_deliveries.pop_front()
    }

    /// Returns when the queue may have a ready message, or after the poll interval.
    async fn wait_for_event(&mut self) {
        let poll_interval =
            if self.database.is_in_memory() { IN_MEMORY_POLL_INTERVAL } else { POLL_INTERVAL };
        let receive_relevant_event = async {
            loop {
                match self.events.recv().await {
                    Ok(Event::MessageReady(queue_name)) if queue_name == self.queue_name => return,
                    Ok(Event::MessageReady(_) | Event::Notification(_)) => {}
                    Ok(Event::Gap) | Err(_) => return,
                }
            }
        };
        let _ = tokio::time::timeout(poll_interval, receive_relevant_event).await;
    }

    /// Claims as many messages as the prefetch allows.
    async fn fill_buffer(&mut self, now_ms: i64) -> Result<()> {
        let queue_name = self.queue_name.clone();
        let consumer_id = self.id;
        let max_count = self.prefetch_permits.available_permits();
        let claim = self.database.write(SyncMode::Normal, move |connection| {
            messages::claim_messages(connection, &queue_name, consumer_id, now_ms, max_count)
        });
        for ClaimedMessage { id, body, redelivered } in claim.await? {
            let database = self.database.clone();
            let permit = self.prefetch_permits.clone().try_acquire_owned();
            let ack = async move {
                let delete =
                    move |connection: &Connection| messages::delete_message(connection, id);
                let _ = database.write(SyncMode::Normal, delete).await;
                drop(permit);
            };
            self.buffered_deliveries.push_back(Delivery { body, redelivered, ack: ack.boxed() });
        }
        Ok(())
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let queue_name = self.queue_name.clone();
        let consumer_id = self.id;
        // The write runs although its future is dropped.
        drop(self.database.write(SyncMode::Normal, move |connection| {
            messages::requeue_messages(connection, &queue_name, consumer_id)
        }));
    }
}
