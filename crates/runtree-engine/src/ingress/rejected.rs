//! The dead-letter queue of rejected messages, and its index of summaries.
//!
//! No message is ever requeued, since a quorum queue's `delivery-limit` policy would drop it.
//! Listing reads the index. The other operations acknowledge every message, after republishing
//! those to keep.

use std::time::Duration;

use jiff::Timestamp;
use runtree_core::{Code, Problem, limits};
use runtree_storage::{InboundConsumer, InboundMessage, Ingress, IngressQueue, RejectedQueueLock};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{AcceptedMessage, MessageProcessor, is_store_error};
use crate::{Result, view::RunId};

/// Bounds the wait for a delivery, since another consumer may have taken the counted messages.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// The prefetch count of one subscription of a [`QueuePass`].
const MAX_BATCH_MESSAGES: u16 = 64;
/// Half of the memory that a connection allows for delivered messages.
const MAX_BATCH_BYTES: usize = 32 << 20;
/// How far the index may lag behind the queue: an entry is appended after its message is confirmed.
const INDEX_LAG_TIMEOUT: Duration = Duration::from_secs(2);
const INDEX_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// A summary of a rejected message. The complete message is in the queue `runtree.rejected`.
// The index stores this as JSON, so the field names must not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RejectedMessage {
    /// The message's routing key.
    pub activity: String,
    /// Whether the message was an inbox item. If so, the routing key is the inbox's name.
    pub is_item: bool,
    /// Whether the message was a signal. If so, the routing key is a run id or an activity's name.
    #[serde(default)]
    pub is_signal: bool,
    /// Why the message was rejected.
    pub reason: String,
    /// When the message was first rejected.
    pub rejected_at: Option<Timestamp>,
    /// The `message_id` property, which is the idempotency key.
    pub key: Option<String>,
    /// The `content_type` property.
    pub content_type: Option<String>,
    /// The length of the body in bytes.
    #[serde(rename = "bytes")]
    pub body_size_bytes: usize,
    /// The first 4 KiB of the body, as text.
    pub body: String,
}

/// The result of `Client::retry_rejected_messages`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RetrySummary {
    /// For each accepted message, the id of its run or item, or of its signal's recipient.
    pub run_ids: Vec<RunId>,
    /// The number of messages that were rejected again.
    pub rejected_count: usize,
}

impl RejectedMessage {
    fn new(message: &InboundMessage, reason: &str, now: Timestamp) -> Self {
        let body_prefix = &message.body()[..message.body().len().min(limits::MAX_TEXT_BYTES)];
        let rejected_at_seconds =
            message.rejected_at().map_or(now.as_second(), |seconds| seconds as i64);
        Self {
            activity: message.routing_key().into(),
            is_item: message.is_item(),
            is_signal: message.is_signal(),
            reason: reason.into(),
            rejected_at: Timestamp::from_second(rejected_at_seconds).ok(),
            key: message.message_id().map(Into::into),
            content_type: message.content_type().map(Into::into),
            body_size_bytes: message.body().len(),
            body: String::from_utf8_lossy(body_prefix).into(),
        }
    }
}

/// Appends copies of messages, each with its reason, to the queue and to its index.
pub(super) async fn store_rejected(
    ingress: &dyn Ingress,
    messages: &[(&InboundMessage, String)],
) -> Result<()> {
    if messages.is_empty() {
        return Ok(());
    }
    let now = Timestamp::now();
    ingress.publish_rejected(messages, now.as_second() as u64).await?;
    let summaries =
        messages.iter().map(|(message, reason)| RejectedMessage::new(message, reason, now));
    let summaries: Vec<_> = summaries.flat_map(|summary| serde_json::to_vec(&summary)).collect();
    if let Err(error) = ingress.append_to_rejected_index(&summaries).await {
        tracing::warn!(
            "cannot update the index of rejected messages, so the next listing will rebuild \
             it: {error}"
        );
    }
    Ok(())
}

/// Whether the index has one entry for each message. It does not after 0.1.0 has rejected a
/// message, another program has consumed one, or the broker has lost the index.
async fn is_index_current(ingress: &dyn Ingress, queue: &dyn RejectedQueueLock) -> Result<bool> {
    let mut entry_count = queue.count_index_entries().await?;
    let message_count = ingress.count_ready_messages(IngressQueue::Rejected).await?;
    if entry_count > message_count {
        return Ok(false);
    }
    let deadline = Instant::now() + INDEX_LAG_TIMEOUT;
    while entry_count < message_count && Instant::now() < deadline {
        sleep(INDEX_POLL_INTERVAL).await;
        entry_count = queue.count_index_entries().await?;
    }
    Ok(entry_count >= message_count)
}

async fn read_index(queue: &dyn RejectedQueueLock, limit: u16) -> Result<Vec<RejectedMessage>> {
    let count = queue.count_index_entries().await?.min(limit.into()) as usize;
    let mut summaries = Vec::new();
    if count == 0 {
        return Ok(summaries);
    }
    let mut entries = queue.consume_index(count as u16).await?;
    while summaries.len() < count
        && let Ok(batch) =
            timeout(DELIVERY_TIMEOUT, entries.receive_batch(count - summaries.len())).await
    {
        for entry in batch? {
            summaries.push(serde_json::from_slice(entry.body()).map_err(|error| {
                Code::Unreadable.with_message(format!(
                    "the index of rejected messages has an invalid entry ({error}); delete the \
                     queue whose name ends in `.rejected.index`, and it will be rebuilt"
                ))
            })?);
        }
    }
    entries.close().await;
    Ok(summaries)
}

/// What a [`QueuePass`] does with the messages that it selects.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Keep,
    Retry,
    Remove,
}

/// One pass over the whole queue. It republishes the messages that stay, in their order, and so
/// also rebuilds the index.
struct QueuePass<'a> {
    processor: &'a MessageProcessor,
    action: Action,
    /// None selects every message.
    routing_key: Option<&'a str>,
    retried: RetrySummary,
    removed_count: usize,
    /// After an error of the state store, the pass keeps the remaining messages and returns it.
    store_error: Option<Problem>,
}

impl<'a> QueuePass<'a> {
    fn new(processor: &'a MessageProcessor, action: Action, routing_key: Option<&'a str>) -> Self {
        let retried = RetrySummary::default();
        Self { processor, action, routing_key, retried, removed_count: 0, store_error: None }
    }

    async fn lock_and_run(mut self) -> Result<Self> {
        let queue = self.processor.lock_rejected_queue().await?;
        let result = self.run(&*queue).await;
        queue.unlock().await;
        result.map(|()| self)
    }

    async fn run(&mut self, queue: &dyn RejectedQueueLock) -> Result<()> {
        let ingress = self.processor.get_ingress()?;
        if self.action != Action::Remove || self.routing_key.is_some() {
            // Consume no message while an alarm would block its copy.
            self.processor.engine.broker.check_publishing().await?;
        }
        let mut remaining = ingress.count_ready_messages(IngressQueue::Rejected).await? as usize;
        if let Err(error) = queue.clear_index().await {
            // Retry and remove must work while the node that has the index is down.
            tracing::warn!("cannot clear the index of rejected messages: {error}");
        }
        while remaining > 0 {
            // The prefetch is exact and is never refilled, so no copy is delivered and returned.
            let prefetch = remaining.min(MAX_BATCH_MESSAGES.into());
            let mut subscription = queue.consume_messages(prefetch as u16).await?;
            let result = self.process_subscription(&mut *subscription, prefetch).await;
            subscription.close().await;
            match result? {
                0 => break,
                count => remaining = remaining.saturating_sub(count),
            }
        }
        self.store_error.take().map_or(Ok(()), Err)
    }

    /// Returns the number of messages that the subscription delivered.
    async fn process_subscription(
        &mut self,
        subscription: &mut dyn InboundConsumer,
        prefetch: usize,
    ) -> Result<usize> {
        let mut batch = Vec::<InboundMessage>::new();
        while batch.len() < prefetch
            && batch.iter().map(|message| message.body().len()).sum::<usize>() < MAX_BATCH_BYTES
            && let Ok(delivered) =
                timeout(DELIVERY_TIMEOUT, subscription.receive_batch(prefetch)).await
        {
            batch.extend(delivered?);
        }
        subscription.cancel();
        let mut count = 0;
        while !batch.is_empty() {
            count += batch.len();
            self.process_batch(subscription, batch).await?;
            batch = subscription.drain(prefetch).await?;
        }
        Ok(count)
    }

    async fn process_batch(
        &mut self,
        subscription: &dyn InboundConsumer,
        batch: Vec<InboundMessage>,
    ) -> Result<()> {
        let is_selected = |message: &InboundMessage| {
            self.routing_key.is_none_or(|key| key == message.routing_key())
        };
        // One result for each selected message, or none if they were not submitted.
        let mut results = Vec::new().into_iter();
        if self.action == Action::Retry && self.store_error.is_none() {
            let selected = batch.iter().filter(|message| is_selected(message)).collect();
            match self.processor.submit_messages(selected).await {
                Ok(submitted) => results = submitted.into_iter(),
                Err(error) => self.store_error = Some(error),
            }
        }
        let mut retained = Vec::new();
        let mut accepted = Vec::new();
        for message in &batch {
            let get_stored_reason = || message.rejection_reason().unwrap_or_default().to_owned();
            if !is_selected(message) {
                retained.push((message, get_stored_reason()));
                continue;
            }
            if self.action == Action::Remove {
                self.removed_count += 1;
                continue;
            }
            match results.next() {
                Some(Ok(accepted_message)) => {
                    accepted.push(message);
                    self.retried.run_ids.push(match accepted_message {
                        AcceptedMessage::Run((id, _)) => RunId::new(id),
                        AcceptedMessage::Item(pushed) => pushed.id,
                        AcceptedMessage::Signal(receipt) => receipt.run,
                    });
                }
                Some(Err(error)) if is_store_error(&error) => {
                    self.store_error = Some(error);
                    retained.push((message, get_stored_reason()));
                }
                Some(Err(error)) => {
                    self.retried.rejected_count += 1;
                    retained.push((message, error.to_string()));
                }
                None => retained.push((message, get_stored_reason())),
            }
        }
        if let Err(error) = store_rejected(self.processor.get_ingress()?, &retained).await {
            // These have been committed, and must not be submitted again.
            for message in accepted {
                subscription.ack(message, false).await?;
            }
            return Err(error);
        }
        match batch.last() {
            Some(last) => subscription.ack(last, true).await,
            None => Ok(()),
        }
    }
}

impl MessageProcessor {
    fn get_ingress(&self) -> Result<&dyn Ingress> {
        self.engine.broker.get_ingress().ok_or_else(|| {
            Code::InvalidSetting.with_message(
                "the embedded store receives no AMQP messages, so it has no rejected messages",
            )
        })
    }

    async fn lock_rejected_queue(&self) -> Result<Box<dyn RejectedQueueLock>> {
        let ingress = self.get_ingress()?;
        self.exchanges.declare_within_quota(|| ingress.lock_rejected_queue()).await
    }

    /// Returns the oldest `limit` rejected messages without removing them. Fails on the embedded
    /// store.
    pub async fn list_rejected(&self, limit: u16) -> Result<Vec<RejectedMessage>> {
        let processor = self.clone();
        let queue = self.lock_rejected_queue().await?;
        // Spawned for cancellation safety: an interrupted rebuild would reorder the messages.
        let task = tokio::spawn(async move {
            let read_summaries = async {
                let ingress = processor.get_ingress()?;
                let check_index = || is_index_current(ingress, &*queue);
                if !processor.exchanges.declare_within_quota(check_index).await? {
                    QueuePass::new(&processor, Action::Keep, None).run(&*queue).await?;
                }
                read_index(&*queue, limit).await
            };
            let result = read_summaries.await;
            queue.unlock().await;
            result
        });
        task.await.map_err(|error| Code::Unreachable.with_message(error.to_string()))?
    }

    /// Resubmits the rejected messages with `routing_key`, or all if it is `None`. A message that
    /// is rejected again stays in the queue with its new reason.
    pub async fn retry_rejected(&self, routing_key: Option<&str>) -> Result<RetrySummary> {
        Ok(QueuePass::new(self, Action::Retry, routing_key).lock_and_run().await?.retried)
    }

    /// Deletes the rejected messages with `routing_key`, or all if it is `None`. Returns their
    /// number.
    pub async fn remove_rejected(&self, routing_key: Option<&str>) -> Result<usize> {
        Ok(QueuePass::new(self, Action::Remove, routing_key).lock_and_run().await?.removed_count)
    }
}
