//! Declares the exchanges and queues through which other services publish, and counts their
//! messages.

use std::sync::Arc;

use runtree_storage::IngressQueue;
use tokio::sync::OnceCell;

use super::deferred_exchanges::DeferredExchanges;
use crate::{Result, engine::Engine};

/// The number of external messages in RabbitMQ's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageCounts {
    /// Messages that no process has consumed yet.
    pub submitted_count: u32,
    /// Messages in the queue of rejected messages.
    pub rejected_count: u32,
    /// False if RabbitMQ's permissions or a quota do not allow the queue for signals.
    pub has_signal_queue: bool,
}

/// The queues of submissions, inbox items, signals and rejected messages.
pub struct IngressQueues {
    engine: Arc<Engine>,
    exchanges: Arc<DeferredExchanges>,
    declared: OnceCell<()>,
}

impl IngressQueues {
    pub fn new(engine: Arc<Engine>, exchanges: Arc<DeferredExchanges>) -> Self {
        Self { engine, exchanges, declared: OnceCell::new() }
    }

    /// Counts the messages, and declares any missing queue. Returns `None` on the embedded store.
    pub async fn count_messages(&self) -> Result<Option<MessageCounts>> {
        let Some(broker) = self.engine.broker.get_ingress() else { return Ok(None) };
        let get_depth =
            |queue| self.exchanges.declare_within_quota(move || broker.count_ready_messages(queue));
        let submitted =
            get_depth(IngressQueue::Submit).await? + get_depth(IngressQueue::Inbox).await?;
        let rejected = get_depth(IngressQueue::Rejected).await?;
        // An installation that sends no signals over AMQP works without their queue.
        let signal_count = match get_depth(IngressQueue::Signal).await {
            Err(error) if error.is_transient() => return Err(error),
            result => result.ok(),
        };
        Ok(Some(MessageCounts {
            submitted_count: submitted + signal_count.unwrap_or(0),
            rejected_count: rejected,
            has_signal_queue: signal_count.is_some(),
        }))
    }

    /// Declares the exchanges to which other services publish. Fails only on a permanent error:
    /// if the broker is unreachable, a coordinator declares them after it recovers.
    pub async fn declare_public_exchanges(&self) -> Result<()> {
        // No outer timeout: each call has its own, and a slow broker must be waited for.
        let declare = || async {
            match Box::pin(self.count_messages()).await {
                Err(error) if !error.is_transient() => Err(error),
                _ => Ok(()),
            }
        };
        self.declared.get_or_try_init(declare).await.copied()
    }
}
