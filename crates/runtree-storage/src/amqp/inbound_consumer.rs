//! Implements [`InboundConsumer`] on RabbitMQ.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use amq_protocol::protocol::constants::REPLY_SUCCESS;
use async_trait::async_trait;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture, Shared},
};
use lapin::{Channel, Consumer, options::BasicAckOptions};
use runtree_core::{Code, Problem};
use tokio::sync::mpsc;

use super::{connection::AmqpConnection, queues::start_consumer};
use crate::{
    Result,
    ingress::{InboundConsumer, InboundMessage, IngressQueue},
    server::CONNECT_TIMEOUT,
};

/// Once a quorum queue has 32 unapplied acknowledgements, RabbitMQ's channel buffers further ones,
/// and discards them if it is closed. From half that count, they are flushed before the close.
const ACK_FLUSH_THRESHOLD: usize = 16;

pub(super) struct AmqpInboundConsumer {
    connection: Arc<AmqpConnection>,
    channel: Channel,
    queue: IngressQueue,
    /// Yields no deliveries, because they are intercepted. It ends when the subscription does.
    consumer: Consumer,
    deliveries: mpsc::UnboundedReceiver<InboundMessage>,
    /// An upper bound on the acknowledgements that the broker's channel may be buffering.
    unflushed_ack_count: AtomicUsize,
    /// The `basic.cancel` call, once it has been sent.
    cancellation: Option<Shared<BoxFuture<'static, lapin::Result<()>>>>,
}

impl AmqpInboundConsumer {
    /// `connection` must come from [`AmqpConnection::open_with_interceptor`].
    pub async fn subscribe(
        connection: Arc<AmqpConnection>,
        queue: IngressQueue,
        queue_name: &str,
        prefetch: u16,
    ) -> Result<Box<dyn InboundConsumer>> {
        let channel = connection.open_channel().await?;
        let deliveries = connection.interceptor.register_channel(channel.id());
        let consumer = start_consumer(&connection, &channel, queue_name, prefetch).await?;
        Ok(Box::new(Self {
            connection,
            channel,
            queue,
            consumer,
            deliveries,
            unflushed_ack_count: AtomicUsize::new(0),
            cancellation: None,
        }))
    }

    fn assign_queue(&self, mut messages: Vec<InboundMessage>) -> Vec<InboundMessage> {
        for message in &mut messages {
            message.queue = self.queue;
        }
        messages
    }

    async fn flush_acks_and_close(self) {
        // Release the buffer permits first: the broker's reply may be behind blocked deliveries.
        drop(self.deliveries);
        let close = async {
            // `basic.cancel` flushes the acknowledgements. It is avoided where possible, because it
            // may reorder the requeued messages. An ordered queue risks a redelivery instead.
            if !self.queue.is_ordered()
                && self.unflushed_ack_count.load(Relaxed) >= ACK_FLUSH_THRESHOLD
            {
                let queue_name = self.consumer.queue();
                let consumer = if self.cancellation.is_some() {
                    // A second cancel needs a new consumer, which requeues at most one message.
                    start_consumer(&self.connection, &self.channel, queue_name.as_str(), 1).await
                } else {
                    Ok(self.consumer)
                };
                if let Ok(consumer) = consumer {
                    let _ = self.channel.basic_cancel(consumer.tag(), Default::default()).await;
                }
            }
            self.channel.close(REPLY_SUCCESS, "done".into()).await
        };
        let _ = tokio::time::timeout(CONNECT_TIMEOUT, close).await;
    }
}

#[async_trait]
impl InboundConsumer for AmqpInboundConsumer {
    async fn receive_batch(&mut self, max_count: usize) -> Result<Vec<InboundMessage>> {
        let mut messages = Vec::new();
        tokio::select! {
            // Check for the end of the subscription first: it has requeued the buffered messages.
            biased;
            _ = self.consumer.next() => {}
            _ = self.deliveries.recv_many(&mut messages, max_count) => {}
        }
        if messages.is_empty() {
            return Err(build_closed_error());
        }
        Ok(self.assign_queue(messages))
    }

    fn cancel(&mut self) {
        if self.cancellation.is_some() {
            return;
        }
        let channel = self.channel.clone();
        let consumer_tag = self.consumer.tag();
        let cancel = async move { channel.basic_cancel(consumer_tag, Default::default()).await };
        let cancellation = cancel.boxed().shared();
        // The first poll sends the frame.
        let _ = cancellation.clone().now_or_never();
        self.cancellation = Some(cancellation);
        // `basic.cancel` waits until the queue has applied the earlier acknowledgements.
        self.unflushed_ack_count.store(0, Relaxed);
    }

    async fn drain(&mut self, max_count: usize) -> Result<Vec<InboundMessage>> {
        let mut messages = Vec::new();
        let receive = async {
            // `basic.cancel-ok` follows the last delivery, which may be blocked until the caller
            // drops earlier messages. So wait for either.
            tokio::select! {
                biased;
                Some(result) = OptionFuture::from(self.cancellation.clone()) => result?,
                _ = self.deliveries.recv_many(&mut messages, max_count) => {}
            }
            Ok(())
        };
        self.connection.run_call(receive).await?;
        if messages.is_empty() && !self.deliveries.is_empty() {
            self.deliveries.recv_many(&mut messages, max_count).await;
        }
        if self.is_open() { Ok(self.assign_queue(messages)) } else { Err(build_closed_error()) }
    }

    fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    async fn ack(&self, message: &InboundMessage, multiple: bool) -> Result<()> {
        // A drain sends one multiple ack per batch, which is too few to be buffered.
        let is_drain_ack = multiple && self.cancellation.is_some();
        if !is_drain_ack {
            self.unflushed_ack_count.fetch_add(1, Relaxed);
        }
        let options = BasicAckOptions { multiple };
        self.connection.run_call(self.channel.basic_ack(message.delivery_tag, options)).await
    }

    async fn close(self: Box<Self>) {
        self.flush_acks_and_close().await;
    }
}

fn build_closed_error() -> Problem {
    Code::Unreachable.with_message("RabbitMQ has ended the subscription")
}
