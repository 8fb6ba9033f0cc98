//! The lock on the rejected queue, and the index from which rejected messages are listed.
//!
//! AMQP cannot browse a queue: a reader consumes messages and requeues them. A quorum queue counts
//! each requeue, and under a `delivery-limit` policy drops the message. A classic queue does not
//! count requeues, but is not replicated. So the messages stay in the quorum queue, and a classic
//! queue holds one summary per message, in the same order. That index can be rebuilt at any time.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::try_join_all;
use lapin::{
    Channel, ErrorKind,
    options::{QueueDeclareOptions, QueuePurgeOptions},
};
use runtree_core::{Code, Problem};
use tokio::{sync::OwnedMutexGuard, time::Instant};

use super::{
    Amqp,
    connection::{AmqpConnection, Route},
    errors::RESOURCE_LOCKED,
    inbound_consumer::AmqpInboundConsumer,
    queues::{build_queue_arguments, declare_durable_queue},
};
use crate::{
    Result,
    ingress::{InboundConsumer, IngressQueue, RejectedQueueLock},
    schema::amqp::{REJECTED_INDEX_QUEUE, REJECTED_LOCK_QUEUE, REJECTED_QUEUE},
};

/// Below the 60 s after which the dashboard abandons a request.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The lock is an exclusive queue on a dedicated connection, so dropping this value releases the
/// lock and requeues all unacknowledged messages.
pub(super) struct AmqpRejectedQueueLock {
    connection: Arc<AmqpConnection>,
    queue_name: String,
    index_name: String,
    _process_guard: OwnedMutexGuard<()>,
}

impl AmqpRejectedQueueLock {
    pub async fn acquire(amqp: &Amqp) -> Result<Self> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let lock_mutex = amqp.rejected_queue_mutex.clone().lock_owned();
        let Ok(process_guard) = tokio::time::timeout_at(deadline, lock_mutex).await else {
            return Err(build_lock_timeout_error());
        };
        let connection = Arc::new(AmqpConnection::open_with_interceptor(&amqp.address).await?);
        let lock_name = amqp.qualify_name(REJECTED_LOCK_QUEUE);
        while !try_declare_exclusive_queue(&connection, &lock_name).await? {
            if Instant::now() >= deadline {
                return Err(build_lock_timeout_error());
            }
            tokio::time::sleep(LOCK_RETRY_INTERVAL).await;
        }
        Ok(Self {
            connection,
            queue_name: amqp.qualify_name(REJECTED_QUEUE),
            index_name: amqp.qualify_name(REJECTED_INDEX_QUEUE),
            _process_guard: process_guard,
        })
    }
}

#[async_trait]
impl RejectedQueueLock for AmqpRejectedQueueLock {
    async fn consume_messages(&self, prefetch: u16) -> Result<Box<dyn InboundConsumer>> {
        AmqpInboundConsumer::subscribe(
            self.connection.clone(),
            IngressQueue::Rejected,
            &self.queue_name,
            prefetch,
        )
        .await
    }

    async fn consume_index(&self, prefetch: u16) -> Result<Box<dyn InboundConsumer>> {
        AmqpInboundConsumer::subscribe(
            self.connection.clone(),
            IngressQueue::Rejected,
            &self.index_name,
            prefetch,
        )
        .await
    }

    async fn count_index_entries(&self) -> Result<u32> {
        let channel = self.connection.get_shared_channel().await?;
        declare_index(&self.connection, &channel, &self.index_name).await
    }

    async fn clear_index(&self) -> Result<()> {
        // Counting declares the index. Purging a missing queue would fail.
        self.count_index_entries().await?;
        let channel = self.connection.get_shared_channel().await?;
        let purge =
            channel.queue_purge(self.index_name.as_str().into(), QueuePurgeOptions::default());
        self.connection.run_call(purge).await?;
        Ok(())
    }

    async fn unlock(self: Box<Self>) {
        self.connection.close().await;
    }
}

/// Publishes `summaries` to the index, and waits for their confirms. It does not need the lock.
pub(super) async fn append_index_entries(
    connection: &AmqpConnection,
    index_name: &str,
    summaries: &[Vec<u8>],
) -> Result<()> {
    let channel = connection.open_confirm_channel().await?;
    declare_index(connection, &channel, index_name).await?;
    let mut confirms = Vec::new();
    for summary in summaries {
        confirms.push(connection.publish(&channel, Route::to_queue(index_name), summary).await?);
    }
    try_join_all(confirms.into_iter().map(|confirm| connection.wait_for_confirm(confirm))).await?;
    Ok(())
}

/// Returns the number of entries that are not delivered to any consumer.
async fn declare_index(
    connection: &AmqpConnection,
    channel: &Channel,
    index_name: &str,
) -> Result<u32> {
    let arguments = build_queue_arguments("classic");
    let depth = declare_durable_queue(connection, channel, index_name, arguments).await?;
    Ok(depth.ready_count)
}

/// Returns false if another connection owns the queue.
async fn try_declare_exclusive_queue(
    connection: &AmqpConnection,
    queue_name: &str,
) -> Result<bool> {
    let channel = connection.open_channel().await?;
    let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let arguments = build_queue_arguments("classic");
    let declare = async {
        match channel.queue_declare(queue_name.into(), options, arguments).await {
            Ok(_) => Ok(true),
            Err(error) if is_resource_locked(&error) => Ok(false),
            Err(error) => Err(error),
        }
    };
    connection.run_call(declare).await
}

fn is_resource_locked(error: &lapin::Error) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(reply) if reply.get_id() == RESOURCE_LOCKED)
}

fn build_lock_timeout_error() -> Problem {
    Code::Unreachable.with_message(format!(
        "another list, retry or remove has locked the rejected messages for over {}s",
        LOCK_TIMEOUT.as_secs()
    ))
}
