//! Implements [`Broker`] on SQLite.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use runtree_core::{
    Id, When,
    schema::{Queue, RecordKind},
};
use rusqlite::Connection;

use super::{
    Sqlite,
    consumer::Consumer,
    database::SyncMode,
    events,
    messages::{count_ready_messages, drain_queue, insert_message},
};
use crate::{
    Result,
    broker::{Broker, Delivery, QueueDepth},
    schema::format_deferred_queue_name,
};

/// Counting takes linear time, so a longer queue is reported as having this many messages.
const MAX_REPORTED_DEPTH: u32 = 10_000;

#[async_trait]
impl Broker for Sqlite {
    async fn check_publishing(&self) -> Result<()> {
        Ok(())
    }

    async fn publish(&self, queue: &Queue, body: Bytes) -> Result<()> {
        let queue_name = queue.to_string();
        let publish = move |connection: &Connection| {
            insert_message(connection, &queue_name, &body)?;
            events::publish_message_ready(connection, &queue_name)
        };
        self.database.write(SyncMode::Normal, publish).await
    }

    async fn get_queue_depth(&self, queue: &Queue) -> Result<QueueDepth> {
        let queue_name = queue.to_string();
        let now_ms = self.database.now() as i64;
        let read_depth = move |connection: &Connection| {
            // Consumers are not stored, but each belongs to a worker, so this is an upper bound.
            let consumer_count = connection.query_one(
                "SELECT count(*) FROM records_v2 WHERE kind = ?",
                [RecordKind::Worker as u8],
                |row| row.get(0),
            )?;
            let ready_count =
                count_ready_messages(connection, &queue_name, now_ms, MAX_REPORTED_DEPTH)?;
            Ok(QueueDepth { ready_count, consumer_count })
        };
        self.database.read(read_depth).await
    }

    async fn consume(&self, queue: &Queue, prefetch: u16) -> Result<BoxStream<'static, Delivery>> {
        let events = self.event_bus.subscribe(&self.database).await?;
        let consumer =
            Consumer::new(self.database.clone(), events, queue.to_string().into(), prefetch);
        let deliveries = futures_util::stream::unfold(consumer, |mut consumer| async {
            let delivery = consumer.receive_delivery().await?;
            Some((delivery, consumer))
        });
        Ok(deliveries.boxed())
    }

    async fn publish_deferred(&self, parent_id: Id, messages: Vec<(When, Bytes)>) -> Result<u32> {
        let queue_name = format_deferred_queue_name(parent_id).to_string();
        let publish = move |connection: &Connection| {
            // Deferred messages are never hidden, so all of them are visible at time 0.
            let previous_count = count_ready_messages(connection, &queue_name, 0, u32::MAX)?;
            for (_, body) in &messages {
                insert_message(connection, &queue_name, body)?;
            }
            Ok(previous_count)
        };
        self.database.write(SyncMode::Normal, publish).await
    }

    async fn drain_deferred(&self, parent_id: Id) -> Result<Vec<Bytes>> {
        let queue_name = format_deferred_queue_name(parent_id).to_string();
        let drain = move |connection: &Connection| drain_queue(connection, &queue_name);
        self.database.write(SyncMode::Normal, drain).await
    }

    async fn close(&self) {
        self.database.flush_writes().await;
    }
}
