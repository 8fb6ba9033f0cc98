//! The broker on RabbitMQ. Each activity has one quorum queue per queue class.

mod broker;
mod channel_budget;
mod connection;
mod deferred;
mod delivery_decoder;
mod duplex_reactor;
mod errors;
mod frame_interceptor;
mod inbound_consumer;
mod ingress;
mod queues;
mod rejected_queue;
mod reply;

use std::{fmt::Display, sync::Arc};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::connection::{AmqpConnection, parse_uri};
use crate::{
    Result,
    address::Address,
    reconnecting::Reconnecting,
    schema::amqp::{self as schema, CONSUMER_CONNECTION_ROLE, PUBLISHER_CONNECTION_ROLE},
};

/// A channel declares one queue at a time. Without this bound, a worker with hundreds of new queues
/// would time out on the last declarations, and discard a healthy connection.
const MAX_CONCURRENT_DECLARATIONS: usize = 16;

/// A client of RabbitMQ for one namespace.
pub struct Amqp {
    address: Address,
    namespace: String,
    /// A resource alarm blocks every connection that publishes, so consumers do not use this one.
    publisher_connection: Reconnecting<AmqpConnection>,
    /// The first also declares queues. The others are opened when `channel_max` requires them.
    consumer_connections: Mutex<Vec<Arc<Reconnecting<AmqpConnection>>>>,
    /// Consumes external messages, through a frame interceptor.
    ingress_connection: Reconnecting<AmqpConnection>,
    declaration_permits: Semaphore,
    /// Limits the process to one connection at a time that locks the rejected queue.
    rejected_queue_mutex: Arc<tokio::sync::Mutex<()>>,
}

impl Amqp {
    /// Validates `url`. Connections are opened on first use.
    pub fn new(url: &str, namespace: &str) -> Result<Self> {
        let address = Address::parse("RabbitMQ", url, &["amqp", "amqps"])?;
        for host_url in &address.urls {
            parse_uri(host_url)?;
        }
        Ok(Self {
            address,
            namespace: namespace.into(),
            publisher_connection: Reconnecting::default(),
            consumer_connections: Mutex::default(),
            ingress_connection: Reconnecting::default(),
            declaration_permits: Semaphore::new(MAX_CONCURRENT_DECLARATIONS),
            rejected_queue_mutex: Arc::default(),
        })
    }

    /// Connects, and returns the version that the broker reported in the handshake.
    pub async fn get_server_version(&self) -> Result<Option<String>> {
        let connection = self.get_ingress_connection().await?;
        Ok(connection.interceptor.server_version.get().cloned())
    }

    fn qualify_name(&self, relative_name: impl Display) -> String {
        schema::qualify_name(&self.namespace, relative_name)
    }

    async fn get_publisher_connection(&self) -> Result<Arc<AmqpConnection>> {
        let connect = || AmqpConnection::open(&self.address, PUBLISHER_CONNECTION_ROLE);
        self.publisher_connection.get_or_connect(AmqpConnection::is_alive, connect).await
    }

    async fn get_ingress_connection(&self) -> Result<Arc<AmqpConnection>> {
        let connect = || AmqpConnection::open_with_interceptor(&self.address);
        self.ingress_connection.get_or_connect(AmqpConnection::is_alive, connect).await
    }

    /// Returns the connection for declaring and deleting queues.
    async fn get_first_consumer_connection(&self) -> Result<Arc<AmqpConnection>> {
        self.get_consumer_connection(0).await
    }

    async fn get_consumer_connection(&self, index: usize) -> Result<Arc<AmqpConnection>> {
        let connection = {
            let mut connections = self.consumer_connections.lock();
            if connections.len() <= index {
                connections.resize_with(index + 1, Arc::default);
            }
            connections[index].clone()
        };
        let connect = || AmqpConnection::open(&self.address, CONSUMER_CONNECTION_ROLE);
        connection.get_or_connect(AmqpConnection::is_alive, connect).await
    }

    /// Returns the first consumer connection that has a free channel for a subscription, and the
    /// permit for that channel.
    async fn reserve_subscription_channel(
        &self,
    ) -> Result<(Arc<AmqpConnection>, OwnedSemaphorePermit)> {
        let mut index = 0;
        loop {
            let connection = self.get_consumer_connection(index).await?;
            if let Some(permit) = connection.channel_budget.try_acquire_for_subscription() {
                return Ok((connection, permit));
            }
            index += 1;
        }
    }

    async fn close_connections(&self) {
        let mut connections = Vec::new();
        connections.extend(self.publisher_connection.take());
        connections.extend(self.ingress_connection.take());
        for consumer_connection in self.consumer_connections.lock().iter() {
            connections.extend(consumer_connection.take());
        }
        join_all(connections.iter().map(|connection| connection.close())).await;
    }
}
