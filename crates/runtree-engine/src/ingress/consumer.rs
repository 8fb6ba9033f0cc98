//! The loop that consumes one ingress queue.
//!
//! A quorum queue counts every message that a consumer returns, and under a `delivery-limit` policy
//! drops it after a few returns. So a subscription ends only after it has processed its prefetched
//! messages, and a batch that fails is retried in memory and then republished.
//!
//! Both would reorder messages, so the consumer of an ordered queue does neither. It returns its
//! messages instead, but only when the process stops or cannot use the state store.

use std::time::Duration;

use runtree_core::Code;
use runtree_storage::{InboundConsumer, InboundMessage, Ingress, IngressQueue, ReplySender};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{MessageProcessor, acknowledge_batch, send_immediate_replies};
use crate::{Result, error_log::ErrorLogThrottle};

/// An idle subscription is renewed this often, which redeclares a deleted queue or exchange.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// The prefetch count adapts between these bounds, so that the prefetched messages total about
/// [`TARGET_PREFETCH_BYTES`].
const MIN_PREFETCH: u16 = 16;
const MAX_PREFETCH: u16 = 4_096;
/// Half of the memory that a connection allows for delivered messages.
const TARGET_PREFETCH_BYTES: usize = 32 << 20;
/// Hysteresis: the prefetch count changes only when it is off by this factor, since a change needs
/// a new subscription.
const PREFETCH_CHANGE_FACTOR: u16 = 4;
/// A batch is a fraction of the prefetch count, so that the broker keeps delivering during a
/// commit.
const BATCHES_PER_PREFETCH: usize = 4;
/// The prefetch count of an ordered queue. It is constant, since a change needs a new subscription.
const ORDERED_PREFETCH: u16 = 512;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The interval between subscriptions to a signal queue that RabbitMQ refuses. An installation may
/// run without that queue, and RabbitMQ logs each refusal.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How long a failing batch is retried in memory, which keeps the order through a failover. After
/// that another process may succeed, and the broker's consumer timeout must not be reached.
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stopping process starts new batches of prefetched messages. The caller aborts the
/// task a few seconds later, and that must not fall between a commit and its acknowledgement.
const STOP_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

fn get_task_name(queue: IngressQueue) -> &'static str {
    if queue == IngressQueue::Signal {
        "consuming signal messages"
    } else {
        "consuming submitted messages"
    }
}

struct Consumer<'a> {
    processor: &'a MessageProcessor,
    ingress: &'a dyn Ingress,
    reply_sender: &'a dyn ReplySender,
    queue: IngressQueue,
    stop: &'a CancellationToken,
    prefetch: u16,
    error_log: ErrorLogThrottle,
}

/// Consumes `queue` until `stop` is cancelled, and then finishes the current batch, since a
/// redelivered message would create a duplicate run.
pub async fn run_consumer(
    processor: MessageProcessor,
    queue: IngressQueue,
    stop: CancellationToken,
) {
    let Some(ingress) = processor.engine.broker.get_ingress() else { return };
    let Some(reply_sender) = processor.engine.broker.get_reply_sender() else { return };
    let mut consumer = Consumer {
        processor: &processor,
        ingress,
        reply_sender,
        queue,
        stop: &stop,
        prefetch: if queue.is_ordered() { ORDERED_PREFETCH } else { MIN_PREFETCH },
        error_log: ErrorLogThrottle::default(),
    };
    while !stop.is_cancelled() {
        let result = consumer.run_subscription().await;
        if let Err(error) = &result {
            consumer.error_log.log_result(get_task_name(queue), &result);
            let is_refused = queue == IngressQueue::Signal
                && matches!(error.code(), Code::Denied | Code::QuotaExceeded);
            let interval = if is_refused { REFUSED_RETRY_INTERVAL } else { RETRY_INTERVAL };
            stop.run_until_cancelled(sleep(interval)).await;
        }
    }
}

impl Consumer<'_> {
    async fn run_subscription(&mut self) -> Result<()> {
        let subscribe = async {
            // While the state store accepts no writes, leave the messages in the broker.
            self.processor.engine.admit(0).await?;
            let subscribe = || self.ingress.consume_messages(self.queue, self.prefetch);
            self.processor.exchanges.declare_within_quota(subscribe).await
        };
        let Some(subscription) = self.stop.run_until_cancelled(subscribe).await else {
            return Ok(());
        };
        let mut subscription = subscription?;
        let result = if self.queue.is_ordered() {
            self.consume_in_order(&mut *subscription).await
        } else {
            self.consume_messages(&mut *subscription).await
        };
        subscription.close().await;
        result
    }

    /// Processes the batches of an ordered queue, until the process stops or cannot use the state
    /// store. Closing the subscription then returns the other messages to the head of the queue.
    async fn consume_in_order(&self, subscription: &mut dyn InboundConsumer) -> Result<()> {
        let engine = &self.processor.engine;
        let batch_size = usize::from(self.prefetch) / BATCHES_PER_PREFETCH;
        loop {
            let receive = timeout(RENEWAL_INTERVAL, subscription.receive_batch(batch_size));
            let Some(delivery) = self.stop.run_until_cancelled(receive).await else {
                return Ok(());
            };
            let Ok(batch) = delivery else {
                // Standby consumers leave during an outage, so that the messages are not returned
                // once by each of them. Counting redeclares a deleted exchange.
                engine.admit(0).await?;
                self.ingress.count_ready_messages(self.queue).await?;
                self.error_log.log_result(get_task_name(self.queue), &Ok(()));
                continue;
            };
            let mut batch = batch?;
            self.process_with_retries(subscription, &mut batch).await?;
            while !batch.is_empty() && !self.stop.is_cancelled() {
                engine.admit(0).await?;
                self.process_with_retries(subscription, &mut batch).await?;
            }
            if self.stop.is_cancelled() {
                return Ok(());
            }
        }
    }

    /// Processes batches until the subscription must be renewed or the process stops.
    async fn consume_messages(&mut self, subscription: &mut dyn InboundConsumer) -> Result<()> {
        let batch_size = usize::from(self.prefetch) / BATCHES_PER_PREFETCH;
        loop {
            let delivery = self
                .stop
                .run_until_cancelled(timeout(
                    RENEWAL_INTERVAL,
                    subscription.receive_batch(batch_size),
                ))
                .await;
            let Some(Ok(batch)) = delivery else {
                self.error_log.log_result(get_task_name(self.queue), &Ok(()));
                return self.drain_messages(subscription, batch_size).await;
            };
            let mut batch = batch?;
            let new_prefetch = choose_prefetch(self.prefetch, &batch, batch.len() == batch_size);
            self.process_with_retries(subscription, &mut batch).await?;
            if !batch.is_empty() {
                return self.republish_messages(subscription, batch, batch_size).await;
            }
            if let Some(prefetch) = new_prefetch {
                self.prefetch = prefetch;
                return self.drain_messages(subscription, batch_size).await;
            }
        }
    }

    /// Ends the subscription, and processes the prefetched messages.
    async fn drain_messages(
        &self,
        subscription: &mut dyn InboundConsumer,
        batch_size: usize,
    ) -> Result<()> {
        subscription.cancel();
        let mut stopped_at = None;
        loop {
            let mut batch = subscription.drain(batch_size).await?;
            let is_overdue = self.stop.is_cancelled()
                && stopped_at.get_or_insert_with(Instant::now).elapsed() > STOP_DRAIN_TIMEOUT;
            if batch.is_empty() || is_overdue {
                return Ok(());
            }
            self.process_with_retries(subscription, &mut batch).await?;
            if !batch.is_empty() {
                return self.republish_messages(subscription, batch, batch_size).await;
            }
        }
    }

    /// Ends the subscription, and moves `batch` and the prefetched messages to the queue's tail.
    async fn republish_messages(
        &self,
        subscription: &mut dyn InboundConsumer,
        mut batch: Vec<InboundMessage>,
        batch_size: usize,
    ) -> Result<()> {
        // Cancel before the first acknowledgement, or the copies would be delivered here again.
        subscription.cancel();
        while !batch.is_empty() {
            if let Err(error) = self.republish_batch(subscription, &mut batch).await {
                if self.stop.is_cancelled() || !subscription.is_open() {
                    return Err(error);
                }
                // The broker has an alarm or the queue is full, and the state store may recover
                // first.
                self.process_with_retries(subscription, &mut batch).await?;
            }
            if batch.is_empty() {
                batch = subscription.drain(batch_size).await?;
            }
        }
        Ok(())
    }

    /// Leaves in `batch` the messages whose copies the broker did not confirm.
    async fn republish_batch(
        &self,
        subscription: &dyn InboundConsumer,
        batch: &mut Vec<InboundMessage>,
    ) -> Result<()> {
        let results = self.ingress.republish_messages(self.queue, batch).await?;
        for (message, result) in batch.iter().zip(&results) {
            if result.is_ok() {
                subscription.ack(message, false).await?;
            }
        }
        retain_failed(batch, &results);
        results.into_iter().collect()
    }

    /// Retries until `batch` is empty, [`RETRY_TIMEOUT`] has passed or the process stops. Fails if
    /// the subscription is lost.
    async fn process_with_retries(
        &self,
        subscription: &dyn InboundConsumer,
        batch: &mut Vec<InboundMessage>,
    ) -> Result<()> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            let result = self.process_batch(subscription, batch).await;
            self.error_log.log_result(get_task_name(self.queue), &result);
            if batch.is_empty() {
                return result;
            }
            self.stop.run_until_cancelled(sleep(RETRY_INTERVAL)).await;
            if !subscription.is_open() {
                return result;
            }
            if self.stop.is_cancelled() || Instant::now() >= deadline {
                return Ok(());
            }
        }
    }

    /// Leaves in `batch` the messages that are neither accepted nor stored as rejected.
    async fn process_batch(
        &self,
        subscription: &dyn InboundConsumer,
        batch: &mut Vec<InboundMessage>,
    ) -> Result<()> {
        let results = self.processor.submit_messages(batch.iter().collect()).await?;
        match acknowledge_batch(self.ingress, subscription, batch, &results).await {
            Ok(0) => {}
            Ok(count) => {
                tracing::warn!(
                    count,
                    "messages were rejected; `runtree rejected list` shows the reasons"
                );
            }
            Err(error) => {
                send_immediate_replies(self.reply_sender, batch, &results, Result::is_ok).await;
                retain_failed(batch, &results);
                return Err(error);
            }
        }
        send_immediate_replies(self.reply_sender, batch, &results, |_| true).await;
        batch.clear();
        Ok(())
    }
}

/// Keeps in `batch` the messages whose entry in `results` is an error.
fn retain_failed<T>(batch: &mut Vec<InboundMessage>, results: &[Result<T>]) {
    let mut results = results.iter();
    batch.retain(|_| results.next().is_some_and(Result::is_err));
}

/// Returns the prefetch count for the mean message size of `batch`, if `prefetch` is off by
/// [`PREFETCH_CHANGE_FACTOR`]. Only a full batch, which indicates a backlog, increases it.
fn choose_prefetch(prefetch: u16, batch: &[InboundMessage], is_full_batch: bool) -> Option<u16> {
    let mean_size = batch.iter().map(|message| message.body().len()).sum::<usize>() / batch.len();
    let target = (TARGET_PREFETCH_BYTES / mean_size.max(1))
        .clamp(MIN_PREFETCH.into(), MAX_PREFETCH.into()) as u16;
    let is_too_high = target * PREFETCH_CHANGE_FACTOR <= prefetch;
    let is_too_low = is_full_batch && target >= prefetch * PREFETCH_CHANGE_FACTOR;
    (is_too_high || is_too_low).then_some(target)
}
