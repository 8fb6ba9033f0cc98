//! The interface for replies to external services.

use async_trait::async_trait;
use runtree_core::ReplyTo;

use crate::Result;

/// Sends replies to the queues that external publishers name in `reply_to`.
#[async_trait]
pub trait ReplySender: Send + Sync {
    /// Fails with [`InvalidInput`](runtree_core::Code::InvalidInput) if `queue_name` is one of the
    /// namespace's own queues, where a reply would be consumed as work.
    fn check_reply_queue(&self, queue_name: &str) -> Result<()>;

    /// Publishes a reply, and waits for the broker's confirmation. If the queue does not exist or
    /// fails [`ReplySender::check_reply_queue`], the reply is dropped and the call succeeds. Fails
    /// with [`OverLimit`](runtree_core::Code::OverLimit) if the queue refuses the reply.
    async fn send_reply(&self, recipient: &ReplyTo, content_type: &str, body: &[u8]) -> Result<()>;
}
