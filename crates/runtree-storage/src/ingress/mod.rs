//! Ingress: the messages that external services publish to runtree.

mod consumer;
mod message;
mod properties;
mod rejected_queue;

use async_trait::async_trait;

pub(crate) use self::message::PERSISTENT_DELIVERY_MODE;
pub use self::{
    consumer::InboundConsumer, message::InboundMessage, properties::MessageProperties,
    rejected_queue::RejectedQueueLock,
};
use crate::{
    Result,
    schema::amqp::{INBOX_QUEUE, REJECTED_QUEUE, SIGNAL_QUEUE, SUBMIT_QUEUE},
};

/// Consumes, republishes and rejects external messages. A method that counts, consumes or
/// publishes first declares the queue and its exchange if they are missing.
#[async_trait]
pub trait Ingress: Send + Sync {
    /// Returns the number of messages in `queue` that are not delivered to any consumer.
    async fn count_ready_messages(&self, queue: IngressQueue) -> Result<u32>;

    /// Consumes `queue`, with at most `prefetch` unacknowledged messages.
    async fn consume_messages(
        &self,
        queue: IngressQueue,
        prefetch: u16,
    ) -> Result<Box<dyn InboundConsumer>>;

    /// Appends copies of `messages` to `queue`, which delivered them. A copy has a delivery count
    /// of 0. Returns the result of the broker's confirmation of each copy, in order.
    async fn republish_messages(
        &self,
        queue: IngressQueue,
        messages: &[InboundMessage],
    ) -> Result<Vec<Result<()>>>;

    /// Appends a copy of each message to [`IngressQueue::Rejected`], with the reason that is paired
    /// with it. `now_seconds`, in Unix time, is recorded unless the message was rejected before.
    async fn publish_rejected(
        &self,
        rejections: &[(&InboundMessage, String)],
        now_seconds: u64,
    ) -> Result<()>;

    /// Appends the `summaries` of messages that [`Ingress::publish_rejected`] has stored to the
    /// index. Each becomes the body of one message of [`RejectedQueueLock::consume_index`].
    async fn append_to_rejected_index(&self, summaries: &[Vec<u8>]) -> Result<()>;

    /// Waits, with a timeout, until no other reader in any process holds the lock.
    async fn lock_rejected_queue(&self) -> Result<Box<dyn RejectedQueueLock>>;
}

/// A queue of external messages. In RabbitMQ, each is a quorum queue bound to a fanout exchange of
/// the same name. Publishing through the exchange preserves a message's routing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IngressQueue {
    /// Run submissions. The routing key is the activity name.
    Submit,
    /// Inbox items. The routing key is the inbox name.
    Inbox,
    /// Signals. The routing key is a run id or an activity name.
    Signal,
    /// The dead-letter queue, for messages of the other queues that were not accepted.
    Rejected,
}

impl IngressQueue {
    /// Whether the broker delivers to a single active consumer, so that messages keep their order.
    /// Cancelling that consumer activates another, which may overtake its prefetched messages.
    pub fn is_ordered(self) -> bool {
        self == Self::Signal
    }
    /// The name of the queue and of its exchange, relative to the namespace.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Submit => SUBMIT_QUEUE,
            Self::Inbox => INBOX_QUEUE,
            Self::Signal => SIGNAL_QUEUE,
            Self::Rejected => REJECTED_QUEUE,
        }
    }
}
