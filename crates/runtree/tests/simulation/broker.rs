//! An in-memory broker that may lose, duplicate and reorder messages.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use runtree_core::{Id, When, schema::Queue};
use runtree_storage::{Broker, Delivery, QueueDepth, Result};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Simulation,
    process::{Connection, Process, build_unreachable_error},
};

struct Message {
    body: Bytes,
    is_redelivered: bool,
}

pub struct Consumer {
    pub process_id: u64,
    id: u64,
    queue: Queue,
    prefetch: usize,
    /// The bodies of unacknowledged messages, by delivery tag.
    unacked: BTreeMap<u64, Bytes>,
    sender: mpsc::UnboundedSender<(u64, Message)>,
}

pub struct SimulatedBroker {
    ready: BTreeMap<Queue, VecDeque<Message>>,
    consumers: VecDeque<Consumer>,
    pub deferred_messages: BTreeMap<Id, Vec<Bytes>>,
    /// The deferred exchanges that were deleted. One that a late write declares again would expire
    /// on a real broker, so it does not count as a leak.
    pub drained_exchanges: BTreeSet<Id>,
    last_delivery_tag: u64,
    outage_ends_at: Instant,
    /// Until this time publishing blocks and consuming continues, as under RabbitMQ's memory alarm.
    pub blocked_until: Instant,
}

impl SimulatedBroker {
    pub fn new() -> Self {
        Self {
            ready: BTreeMap::new(),
            consumers: VecDeque::new(),
            deferred_messages: BTreeMap::new(),
            drained_exchanges: BTreeSet::new(),
            last_delivery_tag: 0,
            outage_ends_at: Instant::now(),
            blocked_until: Instant::now(),
        }
    }

    pub fn start_outage(&mut self, duration: Duration) {
        self.outage_ends_at = Instant::now() + duration;
        self.disconnect(|_| true);
    }

    pub fn delete_all_messages(&mut self) {
        self.disconnect(|_| true);
        self.ready.clear();
        self.deferred_messages.clear();
    }

    pub fn disconnect(&mut self, should_disconnect: impl Fn(&Consumer) -> bool) {
        let (disconnected, remaining): (VecDeque<_>, _) =
            self.consumers.drain(..).partition(should_disconnect);
        self.consumers = remaining;
        for Consumer { queue, unacked, .. } in disconnected {
            let ready = self.ready.entry(queue).or_default();
            for body in unacked.into_values().rev() {
                ready.push_front(Message { body, is_redelivered: true });
            }
        }
        self.deliver_messages();
    }

    /// Delivers ready messages round-robin to consumers that are below their prefetch limit.
    fn deliver_messages(&mut self) {
        let can_receive = |ready: &BTreeMap<_, VecDeque<_>>, consumer: &Consumer| {
            consumer.unacked.len() < consumer.prefetch
                && ready.get(&consumer.queue).is_some_and(|ready| !ready.is_empty())
        };
        while let Some(index) =
            self.consumers.iter().position(|consumer| can_receive(&self.ready, consumer))
        {
            let mut consumer = self.consumers.remove(index).unwrap();
            let message = self.ready.get_mut(&consumer.queue).unwrap().pop_front().unwrap();
            self.last_delivery_tag += 1;
            consumer.unacked.insert(self.last_delivery_tag, message.body.clone());
            let _ = consumer.sender.send((self.last_delivery_tag, message));
            self.consumers.push_back(consumer);
        }
    }
}

/// Runs `operation` on the broker, or fails if the broker is in an outage.
fn access_broker<T>(
    simulation: &Simulation,
    operation: impl FnOnce(&mut SimulatedBroker) -> T,
) -> Result<T> {
    let mut broker = simulation.broker.lock();
    let result = if broker.outage_ends_at > Instant::now() {
        Err(build_unreachable_error())
    } else {
        Ok(operation(&mut broker))
    };
    broker.deliver_messages();
    result
}

/// Requeues a consumer's unacknowledged messages when its stream is dropped.
struct Subscription {
    process: Arc<Process>,
    consumer_id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.process.killed.is_cancelled() {
            self.process
                .simulation
                .broker
                .lock()
                .disconnect(|consumer| consumer.id == self.consumer_id);
        }
    }
}

async fn acknowledge_delivery(process: Arc<Process>, consumer_id: u64, tag: u64) {
    let remove_message = move |broker: &mut SimulatedBroker| {
        for consumer in &mut broker.consumers {
            consumer.unacked.remove(&tag);
        }
    };
    // As in AMQP, an acknowledgement is lost only together with its channel.
    if process
        .simulate_write(move |simulation| access_broker(simulation, remove_message))
        .await
        .is_err()
    {
        process.simulation.broker.lock().disconnect(|consumer| consumer.id == consumer_id);
    }
}

#[async_trait]
impl Broker for Connection {
    async fn check_publishing(&self) -> Result<()> {
        self.process.simulate_read(|simulation| access_broker(simulation, |_| ())).await
    }

    async fn publish(&self, queue: &Queue, body: Bytes) -> Result<()> {
        let queue = queue.clone();
        let blocked_until = self.process.simulation.broker.lock().blocked_until;
        if blocked_until > Instant::now() {
            tokio::time::sleep_until(blocked_until).await;
        }
        let publish = |simulation: &Simulation, broker: &mut SimulatedBroker| {
            let ready = broker.ready.entry(queue).or_default();
            let copy_count = if simulation.should_inject_fault(simulation.write_fault_per_mille) {
                fastrand::usize(..4)
            } else {
                1
            };
            for body in std::iter::repeat_n(body, copy_count) {
                let is_reordered =
                    simulation.should_inject_fault(simulation.write_fault_per_mille * 2);
                let index =
                    if is_reordered { fastrand::usize(..=ready.len()) } else { ready.len() };
                ready.insert(index, Message { body, is_redelivered: false });
            }
        };
        self.process
            .simulate_write(|simulation| {
                access_broker(simulation, |broker| publish(simulation, broker))
            })
            .await
    }

    async fn get_queue_depth(&self, queue: &Queue) -> Result<QueueDepth> {
        let get_depth = |broker: &mut SimulatedBroker| QueueDepth {
            ready_count: broker.ready.get(queue).map_or(0, VecDeque::len) as u32,
            consumer_count: broker
                .consumers
                .iter()
                .filter(|consumer| consumer.queue == *queue)
                .count() as u32,
        };
        self.process.simulate_read(|simulation| access_broker(simulation, get_depth)).await
    }

    async fn consume(&self, queue: &Queue, prefetch: u16) -> Result<BoxStream<'static, Delivery>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let id = fastrand::u64(..);
        let subscription = Subscription { process: self.process.clone(), consumer_id: id };
        let consumer = Consumer {
            process_id: self.process.id,
            id,
            queue: queue.clone(),
            prefetch: prefetch.into(),
            unacked: BTreeMap::new(),
            sender,
        };
        let add_consumer = |broker: &mut SimulatedBroker| broker.consumers.push_back(consumer);
        self.process.simulate_read(|simulation| access_broker(simulation, add_consumer)).await?;
        let deliveries = futures_util::stream::unfold(
            (receiver, subscription),
            move |(mut receiver, subscription)| async move {
                let (tag, Message { body, is_redelivered }) = receiver.recv().await?;
                let process = subscription.process.clone();
                process.simulate_network_hop(false).await;
                let ack = acknowledge_delivery(process, id, tag).boxed();
                let delivery = Delivery { body, redelivered: is_redelivered, ack };
                Some((delivery, (receiver, subscription)))
            },
        );
        Ok(deliveries.boxed())
    }

    async fn publish_deferred(&self, parent: Id, messages: Vec<(When, Bytes)>) -> Result<u32> {
        let park = move |broker: &mut SimulatedBroker| {
            let exchange_messages = broker.deferred_messages.entry(parent).or_default();
            let previous_count = exchange_messages.len() as u32;
            exchange_messages.extend(messages.into_iter().map(|(_, body)| body));
            previous_count
        };
        self.process.simulate_write(|simulation| access_broker(simulation, park)).await
    }

    async fn drain_deferred(&self, parent: Id) -> Result<Vec<Bytes>> {
        let unpark = move |broker: &mut SimulatedBroker| {
            broker.drained_exchanges.insert(parent);
            broker.deferred_messages.remove(&parent).unwrap_or_default()
        };
        self.process.simulate_write(move |simulation| access_broker(simulation, unpark)).await
    }

    async fn close(&self) {}
}
