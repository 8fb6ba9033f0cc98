//! The interface for reading rejected messages.

use async_trait::async_trait;

use super::InboundConsumer;
use crate::Result;

/// Exclusive access to the rejected queue and to its index, which has one summary per message.
///
/// A reader needs the lock because a consumer does not see the messages that are delivered to
/// another. Dropping this value also releases the lock.
#[async_trait]
pub trait RejectedQueueLock: Send + Sync {
    /// Consumes the rejected messages. The caller must acknowledge every delivered message, because
    /// a requeue counts towards the queue's delivery limit.
    async fn consume_messages(&self, prefetch: u16) -> Result<Box<dyn InboundConsumer>>;

    /// Consumes the index, which [`count_index_entries`](Self::count_index_entries) must have
    /// declared. Closing the consumer requeues the entries in their original order.
    async fn consume_index(&self, prefetch: u16) -> Result<Box<dyn InboundConsumer>>;

    /// Declares the index if it is missing, and returns the number of its ready entries.
    async fn count_index_entries(&self) -> Result<u32>;

    /// Deletes all entries of the index.
    async fn clear_index(&self) -> Result<()>;

    /// Releases the lock, and waits briefly for the broker to confirm that.
    async fn unlock(self: Box<Self>);
}
