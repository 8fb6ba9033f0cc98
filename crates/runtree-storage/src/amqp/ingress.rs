//! Implements [`Ingress`] on RabbitMQ.

use async_trait::async_trait;
use futures_util::future::join_all;
use lapin::{
    BasicProperties, Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions},
    types::{AMQPValue, FieldTable},
};

use super::{
    Amqp,
    connection::{AmqpConnection, Route},
    inbound_consumer::AmqpInboundConsumer,
    queues::{build_quorum_arguments, declare_durable_queue},
    rejected_queue::{AmqpRejectedQueueLock, append_index_entries},
};
use crate::{
    Result,
    broker::Broker,
    ingress::{InboundConsumer, InboundMessage, Ingress, IngressQueue, RejectedQueueLock},
    schema::amqp::REJECTED_INDEX_QUEUE,
};

#[async_trait]
impl Ingress for Amqp {
    async fn count_ready_messages(&self, queue: IngressQueue) -> Result<u32> {
        let connection = self.get_ingress_connection().await?;
        // Permissions or a quota may exclude the signal queue alone, and an error closes the channel.
        let channel = if queue == IngressQueue::Signal {
            connection.open_channel().await?.into()
        } else {
            connection.get_shared_channel().await?
        };
        declare_ingress_queue(&connection, &channel, queue, &self.qualify_name(queue.as_str()))
            .await
    }

    async fn consume_messages(
        &self,
        queue: IngressQueue,
        prefetch: u16,
    ) -> Result<Box<dyn InboundConsumer>> {
        // Counting declares the queue.
        self.count_ready_messages(queue).await?;
        let connection = self.get_ingress_connection().await?;
        let queue_name = self.qualify_name(queue.as_str());
        AmqpInboundConsumer::subscribe(connection, queue, &queue_name, prefetch).await
    }

    async fn republish_messages(
        &self,
        queue: IngressQueue,
        messages: &[InboundMessage],
    ) -> Result<Vec<Result<()>>> {
        // Copies that a resource alarm blocked would arrive after their timeout, as duplicates.
        self.check_publishing().await?;
        let mut copies = Vec::with_capacity(messages.len());
        for message in messages {
            copies.push((message, message.build_republished_properties()));
        }
        self.publish_copies(queue, copies).await
    }

    async fn publish_rejected(
        &self,
        rejections: &[(&InboundMessage, String)],
        now_seconds: u64,
    ) -> Result<()> {
        let mut copies = Vec::with_capacity(rejections.len());
        for (message, reason) in rejections {
            copies.push((*message, message.build_rejected_properties(reason, now_seconds)));
        }
        let confirm_results = self.publish_copies(IngressQueue::Rejected, copies).await?;
        confirm_results.into_iter().collect()
    }

    async fn append_to_rejected_index(&self, summaries: &[Vec<u8>]) -> Result<()> {
        let connection = self.get_publisher_connection().await?;
        append_index_entries(&connection, &self.qualify_name(REJECTED_INDEX_QUEUE), summaries).await
    }

    async fn lock_rejected_queue(&self) -> Result<Box<dyn RejectedQueueLock>> {
        Ok(Box::new(AmqpRejectedQueueLock::acquire(self).await?))
    }
}

impl Amqp {
    /// Publishes each message with new properties. Returns the result of each confirm.
    async fn publish_copies(
        &self,
        queue: IngressQueue,
        copies: Vec<(&InboundMessage, BasicProperties)>,
    ) -> Result<Vec<Result<()>>> {
        let connection = self.get_publisher_connection().await?;
        let exchange_name = self.qualify_name(queue.as_str());
        let channel = connection.open_confirm_channel().await?;
        // Declared on every call, because the state store cannot restore a lost external message.
        declare_ingress_queue(&connection, &channel, queue, &exchange_name).await?;
        let mut confirms = Vec::new();
        for (message, properties) in copies {
            let route = Route { exchange: &exchange_name, routing_key: message.routing_key() };
            let confirm = connection
                .publish_with_properties(&channel, route, message.body(), properties)
                .await?;
            confirms.push(confirm);
        }
        Ok(join_all(confirms.into_iter().map(|confirm| connection.wait_for_confirm(confirm))).await)
    }
}

/// Declares and binds the queue and the exchange called `name`. Returns the number of ready
/// messages.
async fn declare_ingress_queue(
    connection: &AmqpConnection,
    channel: &Channel,
    queue: IngressQueue,
    name: &str,
) -> Result<u32> {
    let mut arguments = build_quorum_arguments();
    if queue.is_ordered() {
        arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
    }
    // The queue comes first, because an exchange without a queue confirms messages and drops them.
    let depth = declare_durable_queue(connection, channel, name, arguments).await?;
    let declare_exchange = channel.exchange_declare(
        name.into(),
        ExchangeKind::Fanout,
        ExchangeDeclareOptions { durable: true, ..Default::default() },
        FieldTable::default(),
    );
    connection.run_call(declare_exchange).await?;
    let bind_queue = channel.queue_bind(
        name.into(),
        name.into(),
        "".into(),
        QueueBindOptions::default(),
        FieldTable::default(),
    );
    connection.run_call(bind_queue).await?;
    Ok(depth.ready_count)
}
