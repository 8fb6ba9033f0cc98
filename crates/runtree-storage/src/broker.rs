//! The interface of the message broker.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{future::BoxFuture, stream::BoxStream};
use runtree_core::{Id, When, schema::Queue};

use crate::{Result, ingress::Ingress, reply::ReplySender};

/// Delivers messages to workers. It may lose or duplicate a message: lost messages are published
/// again from the state store's outbox, and duplicates are detected when runs are claimed.
#[async_trait]
pub trait Broker: Send + Sync {
    /// Connects, and verifies that this user can publish.
    async fn check_publishing(&self) -> Result<()>;

    /// Publishes `body` to `queue`, and waits for the broker's confirmation.
    async fn publish(&self, queue: &Queue, body: Bytes) -> Result<()>;

    /// Declares `queue` if it is missing, and returns its message and consumer counts.
    async fn get_queue_depth(&self, queue: &Queue) -> Result<QueueDepth>;

    /// Consumes `queue`, which must be declared, with at most `prefetch` unacknowledged messages.
    /// Dropping the stream requeues those messages. The stream ends if the queue or the connection
    /// is lost.
    async fn consume(&self, queue: &Queue, prefetch: u16) -> Result<BoxStream<'static, Delivery>>;

    /// Deletes `queue` and its messages. The messages of pending runs are published again. The
    /// default does nothing, which suits a broker in which an empty queue uses no resources.
    async fn delete_queue(&self, _queue: &Queue) -> Result<()> {
        Ok(())
    }

    /// Publishes `messages` to the deferred exchange of the run `parent_id`, and declares the
    /// exchange if it is missing. Returns the number of messages that it held before this call.
    async fn publish_deferred(&self, parent_id: Id, messages: Vec<(When, Bytes)>) -> Result<u32>;

    /// Removes and returns all messages in the deferred exchange of the run `parent_id`, and
    /// deletes the exchange.
    async fn drain_deferred(&self, parent_id: Id) -> Result<Vec<Bytes>>;

    /// Returns `None` if external services cannot publish to this broker.
    fn get_ingress(&self) -> Option<&dyn Ingress> {
        None
    }

    /// Returns `None` if external services cannot consume from this broker. A broker that has an
    /// [`Ingress`] must have a [`ReplySender`].
    fn get_reply_sender(&self) -> Option<&dyn ReplySender> {
        None
    }

    /// Closes the connections gracefully. A later call reconnects.
    async fn close(&self);
}

/// The message and consumer counts of a work queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueDepth {
    /// The number of messages that are not delivered to any consumer.
    pub ready_count: u32,
    /// An upper bound on the number of consumers.
    pub consumer_count: u32,
}

/// A message from a work queue.
pub struct Delivery {
    pub body: Bytes,
    /// Whether the message was delivered before and requeued.
    pub redelivered: bool,
    /// Acknowledges the message when awaited. If that fails, the message is redelivered.
    pub ack: BoxFuture<'static, ()>,
}
