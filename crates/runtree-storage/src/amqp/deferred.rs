//! A parent run's deferred exchange, and the holding queue of the same name that is bound to it.
//!
//! Each operation opens its own channel, because naming a missing exchange closes the channel, and
//! because lapin retains a channel's declarations for the lifetime of the channel.

use bytes::Bytes;
use futures_util::{TryStreamExt, future::try_join3};
use lapin::{
    Channel, ExchangeKind,
    options::{
        BasicConsumeOptions, ExchangeDeclareOptions, ExchangeDeleteOptions, QueueBindOptions,
        QueueDeleteOptions,
    },
    types::{AMQPValue, FieldTable},
};
use runtree_core::{Code, When};

use super::{
    connection::{AmqpConnection, Route},
    queues::{build_queue_arguments, declare_durable_queue},
};
use crate::Result;

/// RabbitMQ deletes a holding queue, and with it the exchange, if it is not redeclared for this
/// long. That cleans up a queue that a suspended coordinator or a blocked connection declares after
/// the queue's deletion.
const HOLDING_QUEUE_TTL_MS: i32 = 3_600_000;

/// Returns the number of messages that the holding queue had before this call.
pub(super) async fn publish_messages(
    connection: &AmqpConnection,
    exchange_name: &str,
    messages: Vec<(When, Bytes)>,
) -> Result<u32> {
    let _permit = connection.channel_budget.acquire_for_deferred_exchange().await;
    let channel = connection.open_confirm_channel().await?;
    let declare_queue = declare_holding_queue(connection, &channel, exchange_name);
    let declare_exchange = connection.run_call(channel.exchange_declare(
        exchange_name.into(),
        ExchangeKind::Topic,
        ExchangeDeclareOptions { durable: true, auto_delete: true, ..Default::default() },
        FieldTable::default(),
    ));
    let bind_queue = connection.run_call(channel.queue_bind(
        exchange_name.into(),
        exchange_name.into(),
        "*".into(),
        QueueBindOptions::default(),
        FieldTable::default(),
    ));
    // Pipelined, so that a broker that processes them after a timeout does not leave an exchange
    // without its queue.
    let (previous_count, (), ()) = try_join3(declare_queue, declare_exchange, bind_queue).await?;

    let mut confirms = Vec::new();
    for (condition, body) in messages {
        let route = Route { exchange: exchange_name, routing_key: &condition.to_string() };
        confirms.push(connection.publish(&channel, route, &body).await?);
    }
    for confirm in confirms {
        connection.wait_for_confirm(confirm).await?;
    }
    Ok(previous_count)
}

/// Returns the bodies of the held messages, and deletes the exchange and its queue.
pub(super) async fn drain_messages(
    connection: &AmqpConnection,
    exchange_name: &str,
) -> Result<Vec<Bytes>> {
    let _permit = connection.channel_budget.acquire_for_deferred_exchange().await;
    let channel = connection.open_channel().await?;
    let message_count = match declare_holding_queue(connection, &channel, exchange_name).await {
        // A quota error means that the queue does not exist, so neither does the exchange.
        Err(error) if error.code() == Code::QuotaExceeded => return Ok(Vec::new()),
        result => result?,
    };

    // No acknowledgements are needed: a message lost here is published from the state store.
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consume =
        channel.basic_consume(exchange_name.into(), "".into(), options, FieldTable::default());
    let mut consumer = connection.run_call(consume).await?;
    let mut bodies = Vec::new();
    while bodies.len() < message_count as usize {
        let Some(delivery) = connection.run_call(consumer.try_next()).await? else { break };
        bodies.push(delivery.data.into());
    }

    connection
        .run_call(channel.exchange_delete(exchange_name.into(), ExchangeDeleteOptions::default()))
        .await?;
    connection
        .run_call(channel.queue_delete(exchange_name.into(), QueueDeleteOptions::default()))
        .await?;
    Ok(bodies)
}

/// Returns the queue's message count. The queue is classic, because quorum queues are slow to
/// create and delete.
async fn declare_holding_queue(
    connection: &AmqpConnection,
    channel: &Channel,
    queue_name: &str,
) -> Result<u32> {
    let mut arguments = build_queue_arguments("classic");
    arguments.insert("x-expires".into(), AMQPValue::LongInt(HOLDING_QUEUE_TTL_MS));
    let depth = declare_durable_queue(connection, channel, queue_name, arguments).await?;
    Ok(depth.ready_count)
}
