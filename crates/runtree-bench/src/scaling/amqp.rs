//! Cases in which an external service submits runs over AMQP.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use lapin::{
    BasicProperties, Channel, Connection, Consumer,
    options::{BasicAckOptions, BasicConsumeOptions},
    types::FieldTable,
};
use runtree::{Result, Run};

use super::support::{format_peak_memory, format_throughput};
use crate::{
    harness::{self, check_equal, compute_median},
    systems::runtree::Runtree,
    workload::{Input, split_into_batches, sum_expected_outputs},
};

/// RabbitMQ's pseudo-queue for direct reply-to.
const DIRECT_REPLY_QUEUE: &str = "amq.rabbitmq.reply-to";

/// Opens a channel with publisher confirms. The channel needs its connection to stay in scope.
pub async fn open_channel() -> Result<(Connection, Channel)> {
    let url = harness::read_env_variable("TEST_AMQP_URL")?;
    let connection = Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    Ok((connection, channel))
}

/// Returns the name of the submit exchange, which is also the name of its queue.
fn format_submit_name(system: &Runtree) -> String {
    format!("{}.submit", system.client.settings().namespace)
}

/// Publishes the inputs `0..message_count` with the routing key `add`, which names an activity or
/// an inbox. It waits for the confirms after each batch.
pub async fn publish_inputs(
    exchange: &str,
    channel: &Channel,
    message_count: i64,
    build_properties: impl Fn(i64) -> BasicProperties,
) -> Result {
    for batch in split_into_batches(message_count, 1_000) {
        let mut confirms = Vec::new();
        for number in batch {
            let body = serde_json::to_vec(&Input::new(number))?;
            let properties = build_properties(number);
            let confirm = channel
                .basic_publish(exchange.into(), "add".into(), Default::default(), &body, properties)
                .await?;
            confirms.push(confirm);
        }
        try_join_all(confirms).await?;
    }
    Ok(())
}

async fn start_consumer(
    channel: &Channel,
    queue: &str,
    options: BasicConsumeOptions,
) -> Result<Consumer> {
    Ok(channel.basic_consume(queue.into(), "".into(), options, FieldTable::default()).await?)
}

/// Drains the submit queue with a consumer that only acknowledges. One acknowledgement covers the
/// messages that have arrived, up to `max_ack_batch_size`.
async fn measure_baseline_consumer(
    system: &Runtree,
    message_count: i64,
    max_ack_batch_size: usize,
) -> Result<String> {
    let started_at = Instant::now();
    let (connection, channel) = open_channel().await?;
    channel.basic_qos(4_096, Default::default()).await?;
    let consumer =
        start_consumer(&channel, &format_submit_name(system), Default::default()).await?;
    let consumer_tag = consumer.tag();
    let mut batches = consumer.take(message_count as usize).ready_chunks(max_ack_batch_size);
    while let Some(mut batch) = batches.next().await {
        let last_delivery = batch.pop().ok_or("a batch of deliveries is empty")??;
        last_delivery.ack(BasicAckOptions { multiple: max_ack_batch_size > 1 }).await?;
    }
    let throughput = format_throughput(message_count, started_at);
    // Without the cancel, the queue may drop the last acknowledgements and redeliver those
    // messages.
    channel.basic_cancel(consumer_tag, Default::default()).await?;
    connection.close(200, "done".into()).await?;
    Ok(throughput)
}

/// Fills the submit queue three times. Two baseline consumers drain it, and then a coordinator.
async fn measure_queue_drain(
    message_count: i64,
    build_properties: impl Fn(i64) -> BasicProperties,
) -> Result<String> {
    // The worker declares the queue and registers the activity, and must then consume nothing.
    let mut system = Runtree::start(&[]).await?;
    system.processes.remove(0).kill().await?;
    let (_connection, channel) = open_channel().await?;
    let exchange = format_submit_name(&system);
    let mut baselines = Vec::new();
    for (label, max_ack_batch_size) in [("each", 1), ("in batches", 1_024)] {
        publish_inputs(&exchange, &channel, message_count, &build_properties).await?;
        let throughput =
            measure_baseline_consumer(&system, message_count, max_ack_batch_size).await?;
        baselines.push(format!("baseline, acknowledging {label}, {throughput}"));
    }

    publish_inputs(&exchange, &channel, message_count, &build_properties).await?;
    let started_at = Instant::now();
    system.spawn_coordinator("127.0.0.1:0")?;
    harness::wait_until(async || {
        // Poll less often as time passes, which keeps the measurement error near 1%.
        tokio::time::sleep(started_at.elapsed() / 100).await;
        Ok(count_pending_runs(&system).await? >= message_count)
    })
    .await?;
    let throughput = format_throughput(message_count, started_at);
    check_equal("the run count", count_pending_runs(&system).await?, message_count)?;
    Ok(format!("{throughput}; {}; peak {}", baselines.join("; "), format_peak_memory(&system)?))
}

async fn count_pending_runs(system: &Runtree) -> Result<i64> {
    Ok(system.client.inspect().get_activity_stats().await?["add"].pending_count as i64)
}

pub async fn measure_ingress(message_count: i64) -> Result<String> {
    measure_queue_drain(message_count, |_| BasicProperties::default()).await
}

/// As `measure_ingress`, with a message id as the idempotency key of each run.
pub async fn measure_keyed_ingress(message_count: i64) -> Result<String> {
    measure_queue_drain(message_count, |number| {
        BasicProperties::default().with_message_id(number.to_string().into())
    })
    .await
}

/// The time from the first publish to the last reply, and then the latency of a single request.
pub async fn measure_replies(request_count: i64) -> Result<String> {
    let system = Runtree::start(&[]).await?;
    let (_connection, channel) = open_channel().await?;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies = start_consumer(&channel, DIRECT_REPLY_QUEUE, options).await?;
    let mut send_requests_and_wait = async |request_count| -> Result {
        publish_inputs(&format_submit_name(&system), &channel, request_count, |_| {
            BasicProperties::default().with_reply_to(DIRECT_REPLY_QUEUE.into())
        })
        .await?;
        let mut output_sum = 0;
        for _ in 0..request_count {
            let reply = replies.try_next().await?.ok_or("the reply stream has ended")?;
            output_sum += serde_json::from_slice::<Run>(&reply.data)?.output.decode::<i64>()?;
        }
        check_equal("the output sum", output_sum, sum_expected_outputs(request_count))
    };

    let started_at = Instant::now();
    send_requests_and_wait(request_count).await?;
    let throughput = format_throughput(request_count, started_at);
    let mut latencies_ms = Vec::new();
    for _ in 0..200 {
        let started_at = Instant::now();
        send_requests_and_wait(1).await?;
        latencies_ms.push(started_at.elapsed().as_secs_f64() * 1e3);
    }
    Ok(format!("{throughput}; single request {:.2} ms", compute_median(latencies_ms)))
}
