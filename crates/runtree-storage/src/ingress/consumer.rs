//! The interface of a consumer of external messages.

use async_trait::async_trait;

use super::InboundMessage;
use crate::Result;

/// A subscription to one queue of external messages.
///
/// Dropping or closing it requeues the unacknowledged messages, and each requeue counts towards a
/// quorum queue's delivery limit. To avoid that, call [`cancel`](Self::cancel), and then
/// acknowledge everything that [`drain`](Self::drain) returns.
#[async_trait]
pub trait InboundConsumer: Send + Sync {
    /// Waits for a message, and returns it with any that are already buffered, up to `max_count` in
    /// total. Fails if the subscription has ended. It is cancel safe: dropping the future loses no
    /// message.
    async fn receive_batch(&mut self, max_count: usize) -> Result<Vec<InboundMessage>>;

    /// Cancels the subscription, so that later acknowledgements cause no new deliveries. It does
    /// not wait for the broker. Afterwards call [`drain`](Self::drain), not
    /// [`receive_batch`](Self::receive_batch).
    fn cancel(&mut self);

    /// Returns up to `max_count` of the messages that were delivered before
    /// [`cancel`](Self::cancel). The result is empty when none is left.
    async fn drain(&mut self, max_count: usize) -> Result<Vec<InboundMessage>>;

    /// False once the channel has closed, which requeues the unacknowledged messages.
    fn is_open(&self) -> bool;

    /// Acknowledges `message`, which this consumer delivered. If `multiple` is true, it also
    /// acknowledges all messages with a lower [delivery tag](InboundMessage::delivery_tag).
    async fn ack(&self, message: &InboundMessage, multiple: bool) -> Result<()>;

    /// Waits, with a timeout, until the broker has applied the acknowledgements and requeued the
    /// other messages.
    async fn close(self: Box<Self>);
}
