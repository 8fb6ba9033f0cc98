//! Declares queues and starts consumers.

use lapin::{
    Channel, Consumer,
    options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};

use super::connection::AmqpConnection;
use crate::{Result, broker::QueueDepth};

/// By default RabbitMQ 4 drops a message after 20 requeues, and its value for "unlimited" has a
/// different meaning on 3.x.
const DELIVERY_LIMIT: i32 = i32::MAX;

/// Declares a durable, replicated queue.
pub(super) async fn declare_quorum_queue(
    connection: &AmqpConnection,
    channel: &Channel,
    queue_name: &str,
) -> Result<QueueDepth> {
    declare_durable_queue(connection, channel, queue_name, build_quorum_arguments()).await
}

pub(super) fn build_quorum_arguments() -> FieldTable {
    let mut arguments = build_queue_arguments("quorum");
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(DELIVERY_LIMIT));
    arguments
}

/// Returns declaration arguments that override the default queue type of the vhost.
pub(super) fn build_queue_arguments(queue_type: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(queue_type.into()));
    arguments
}

pub(super) async fn declare_durable_queue(
    connection: &AmqpConnection,
    channel: &Channel,
    queue_name: &str,
    arguments: FieldTable,
) -> Result<QueueDepth> {
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    let queue =
        connection.run_call(channel.queue_declare(queue_name.into(), options, arguments)).await?;
    Ok(QueueDepth { ready_count: queue.message_count(), consumer_count: queue.consumer_count() })
}

/// `channel` must be dedicated to this consumer, so that closing it requeues all of the consumer's
/// unacknowledged messages at once.
pub(super) async fn start_consumer(
    connection: &AmqpConnection,
    channel: &Channel,
    queue_name: &str,
    prefetch: u16,
) -> Result<Consumer> {
    connection.run_call(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
    let options = BasicConsumeOptions::default();
    let consume =
        channel.basic_consume(queue_name.into(), "".into(), options, FieldTable::default());
    connection.run_call(consume).await
}
