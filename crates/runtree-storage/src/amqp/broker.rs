//! Implements [`Broker`] on RabbitMQ.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use lapin::{
    Channel, Consumer,
    options::{BasicAckOptions, QueueDeleteOptions},
};
use runtree_core::{Id, When, schema::Queue};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Amqp,
    connection::{AmqpConnection, Route},
    deferred,
    queues::{declare_quorum_queue, start_consumer},
};
use crate::{
    Result,
    broker::{Broker, Delivery, QueueDepth},
    ingress::Ingress,
    reply::ReplySender,
    schema::{amqp::CHECK_ROUTING_KEY, format_deferred_queue_name},
};

#[async_trait]
impl Broker for Amqp {
    async fn check_publishing(&self) -> Result<()> {
        let connection = self.get_publisher_connection().await?;
        publish_and_confirm(&connection, &self.qualify_name(CHECK_ROUTING_KEY), &[]).await
    }

    async fn publish(&self, queue: &Queue, body: Bytes) -> Result<()> {
        let connection = self.get_publisher_connection().await?;
        let declare = || async { self.declare_work_queue(&connection, queue).await.map(drop) };
        connection.get_declaration_cell(queue).get_or_try_init(declare).await?;
        publish_and_confirm(&connection, &self.qualify_name(queue), &body).await
    }

    async fn get_queue_depth(&self, queue: &Queue) -> Result<QueueDepth> {
        // Connect before taking a permit, so that in an outage all callers share one attempt.
        self.get_first_consumer_connection().await?;
        let _permit = self.declaration_permits.acquire().await;
        let connection = self.get_first_consumer_connection().await?;
        self.declare_work_queue(&connection, queue).await
    }

    async fn consume(&self, queue: &Queue, prefetch: u16) -> Result<BoxStream<'static, Delivery>> {
        let (connection, permit) = self.reserve_subscription_channel().await?;
        let channel = connection.open_channel().await?;
        let result =
            start_consumer(&connection, &channel, &self.qualify_name(queue), prefetch).await;
        if result.is_err() && connection.has_timed_out() {
            self.delete_queue_if_unresponsive(queue).await?;
        }
        let subscription = Subscription { consumer: result?, _channel: channel, _permit: permit };
        let deliveries = futures_util::stream::unfold(subscription, |mut subscription| async {
            let delivery = subscription.receive_delivery().await?;
            Some((delivery, subscription))
        });
        Ok(deliveries.boxed())
    }

    async fn delete_queue(&self, queue: &Queue) -> Result<()> {
        let connection = self.get_first_consumer_connection().await?;
        let channel = connection.open_channel().await?;
        let queue_name = self.qualify_name(queue).into();
        connection
            .run_call(channel.queue_delete(queue_name, QueueDeleteOptions::default()))
            .await?;
        Ok(())
    }

    async fn publish_deferred(&self, parent_id: Id, messages: Vec<(When, Bytes)>) -> Result<u32> {
        let exchange_name = self.qualify_name(format_deferred_queue_name(parent_id));
        let connection = self.get_publisher_connection().await?;
        deferred::publish_messages(&connection, &exchange_name, messages).await
    }

    async fn drain_deferred(&self, parent_id: Id) -> Result<Vec<Bytes>> {
        let exchange_name = self.qualify_name(format_deferred_queue_name(parent_id));
        let connection = self.get_first_consumer_connection().await?;
        deferred::drain_messages(&connection, &exchange_name).await
    }

    fn get_ingress(&self) -> Option<&dyn Ingress> {
        Some(self)
    }

    fn get_reply_sender(&self) -> Option<&dyn ReplySender> {
        Some(self)
    }

    async fn close(&self) {
        self.close_connections().await;
    }
}

impl Amqp {
    async fn declare_work_queue(
        &self,
        connection: &AmqpConnection,
        queue: &Queue,
    ) -> Result<QueueDepth> {
        let channel = connection.get_shared_channel().await?;
        declare_quorum_queue(connection, &channel, &self.qualify_name(queue)).await
    }

    /// A broker that is killed just after creating a quorum queue can restart with the queue's name
    /// but without its process. Such a queue reports no messages and no consumers, and
    /// `basic.consume` times out on it. It is deleted so that the next declaration recreates it.
    async fn delete_queue_if_unresponsive(&self, queue: &Queue) -> Result<()> {
        let connection = self.get_first_consumer_connection().await?;
        let depth = self.declare_work_queue(&connection, queue).await?;
        if depth.ready_count == 0 && depth.consumer_count == 0 {
            tracing::warn!("the queue {queue} is empty and does not respond; recreating it");
            self.delete_queue(queue).await?;
        }
        Ok(())
    }
}

async fn publish_and_confirm(
    connection: &AmqpConnection,
    queue_name: &str,
    body: &[u8],
) -> Result<()> {
    let channel = connection.get_shared_channel().await?;
    let confirm = connection.publish(&channel, Route::to_queue(queue_name), body).await?;
    let result = connection.wait_for_confirm(confirm).await;
    if result.is_err() {
        connection.discard_channel(&channel).await;
    }
    result
}

/// A consumer of a work queue. Dropping it closes the channel and releases the channel's permit.
struct Subscription {
    consumer: Consumer,
    _channel: Channel,
    _permit: OwnedSemaphorePermit,
}

impl Subscription {
    /// Returns `None` once the consumer is cancelled or has failed.
    async fn receive_delivery(&mut self) -> Option<Delivery> {
        let lapin::message::Delivery { data, redelivered, acker, .. } =
            self.consumer.next().await?.ok()?;
        let ack = async move {
            let _ = acker.ack(BasicAckOptions::default()).await;
        };
        Some(Delivery { body: data.into(), redelivered, ack: ack.boxed() })
    }
}
