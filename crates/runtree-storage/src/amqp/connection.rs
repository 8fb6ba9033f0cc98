//! One connection to RabbitMQ.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use amq_protocol::protocol::constants::REPLY_SUCCESS;
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, PublisherConfirm,
    options::{BasicPublishOptions, ConfirmSelectOptions},
    tcp::{OwnedIdentity, OwnedTLSConfig},
    uri::AMQPUri,
};
use parking_lot::Mutex;
use runtree_core::{Code, schema::Queue};
use tokio::sync::OnceCell;
use url::Url;

use super::{
    channel_budget::ChannelBudget, errors::map_error, frame_interceptor::FrameInterceptor,
};
use crate::{
    Result,
    address::Address,
    error::build_url_error,
    ingress::PERSISTENT_DELIVERY_MODE,
    reconnecting::Reconnecting,
    schema::amqp::INGRESS_CONNECTION_ROLE,
    server::{CONNECT_TIMEOUT, Server},
};

/// Applies unless the URL sets `heartbeat`. A dead connection is detected after two intervals.
const DEFAULT_HEARTBEAT_SECONDS: u16 = 5;
/// Declaring a quorum queue starts a Raft cluster, which takes seconds on a busy broker.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
/// Short, because a graceful close must not delay the exit of the process.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) struct AmqpConnection {
    server: Server,
    connection: Connection,
    pub channel_budget: ChannelBudget,
    /// For concurrent publishes and declarations. An error closes it, and it is then reopened.
    shared_channel: Reconnecting<Channel>,
    /// Separate, so that an error caused by an external `reply_to` cannot close `shared_channel`.
    reply_channel: Reconnecting<Channel>,
    /// Unused unless the connection comes from [`AmqpConnection::open_with_interceptor`].
    pub interceptor: Arc<FrameInterceptor>,
    declared_queues: Mutex<HashMap<Queue, Arc<OnceCell<()>>>>,
    has_timed_out: AtomicBool,
}

/// The destination of a published message.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    pub exchange: &'a str,
    pub routing_key: &'a str,
}

impl<'a> Route<'a> {
    /// Routes through the default exchange.
    pub fn to_queue(queue_name: &'a str) -> Self {
        Self { exchange: "", routing_key: queue_name }
    }
}

impl AmqpConnection {
    /// `role` becomes part of the connection's name.
    pub async fn open(address: &Address, role: &str) -> Result<Self> {
        let connect_to_host = |url| async move {
            let runtime = async_rs::Runtime::tokio_current();
            let tls_config = build_tls_config(address)?;
            let properties = build_connection_properties(role);
            let handshake = Connection::connect_uri_with_config(
                parse_uri(url)?,
                properties,
                tls_config,
                runtime,
            );
            Self::complete_handshake(&address.server, handshake, Arc::default()).await
        };
        address.connect_to_any_host(connect_to_host).await
    }

    /// Opens a connection that can consume external messages.
    pub async fn open_with_interceptor(address: &Address) -> Result<Self> {
        let connect_to_host = |url| async move {
            let interceptor = Arc::<FrameInterceptor>::default();
            let properties = build_connection_properties(INGRESS_CONNECTION_ROLE);
            let handshake = interceptor.clone().connect(
                parse_uri(url)?,
                properties,
                build_tls_config(address)?,
            );
            Self::complete_handshake(&address.server, handshake, interceptor).await
        };
        address.connect_to_any_host(connect_to_host).await
    }

    async fn complete_handshake(
        server: &Server,
        handshake: impl Future<Output = lapin::Result<Connection>>,
        interceptor: Arc<FrameInterceptor>,
    ) -> Result<Self> {
        let handshake = async { handshake.await.map_err(|error| map_error(server, &error)) };
        let connection = server.run_with_timeout(CONNECT_TIMEOUT, handshake).await?;
        Ok(Self {
            server: server.clone(),
            channel_budget: ChannelBudget::new(connection.configuration().channel_max()),
            connection,
            shared_channel: Reconnecting::default(),
            reply_channel: Reconnecting::default(),
            interceptor,
            declared_queues: Mutex::default(),
            has_timed_out: AtomicBool::new(false),
        })
    }

    pub fn is_alive(&self) -> bool {
        // A timeout is expected under a resource alarm, which would also block a new connection.
        let status = self.connection.status();
        status.connected() && (status.blocked() || !self.has_timed_out())
    }

    /// Whether any call on this connection has exceeded [`RESPONSE_TIMEOUT`].
    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out.load(Relaxed)
    }

    /// Awaits `call` for at most [`RESPONSE_TIMEOUT`], and maps its error.
    pub async fn run_call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        match self.server.run_with_timeout(RESPONSE_TIMEOUT, async { Ok(call.await) }).await {
            Ok(response) => response.map_err(|error| map_error(&self.server, &error)),
            Err(timeout_error) => {
                self.has_timed_out.store(true, Relaxed);
                Err(timeout_error)
            }
        }
    }

    pub async fn open_channel(&self) -> Result<Channel> {
        self.run_call(self.connection.create_channel()).await
    }

    /// Opens a channel with publisher confirms enabled.
    pub async fn open_confirm_channel(&self) -> Result<Channel> {
        let channel = self.open_channel().await?;
        self.run_call(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok(channel)
    }

    pub async fn get_shared_channel(&self) -> Result<Arc<Channel>> {
        self.shared_channel.get_or_connect(is_channel_open, || self.open_confirm_channel()).await
    }

    pub async fn get_reply_channel(&self) -> Result<Arc<Channel>> {
        self.reply_channel.get_or_connect(is_channel_open, || self.open_confirm_channel()).await
    }

    /// Discards the shared channel or the reply channel after a nack. On RabbitMQ 3.10, a channel
    /// that first uses a queue just after its leader has died nacks every message until that node
    /// has restarted.
    pub async fn discard_channel(&self, channel: &Arc<Channel>) {
        self.shared_channel.discard(channel).await;
        self.reply_channel.discard(channel).await;
    }

    /// Returns the cell that is initialized once `queue` has been declared on this connection.
    pub fn get_declaration_cell(&self, queue: &Queue) -> Arc<OnceCell<()>> {
        self.declared_queues.lock().entry(queue.clone()).or_default().clone()
    }

    /// Publishes a persistent message, without waiting for its confirm.
    pub async fn publish(
        &self,
        channel: &Channel,
        route: Route<'_>,
        body: &[u8],
    ) -> Result<PublisherConfirm> {
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT_DELIVERY_MODE);
        self.publish_with_properties(channel, route, body, properties).await
    }

    pub async fn publish_with_properties(
        &self,
        channel: &Channel,
        route: Route<'_>,
        body: &[u8],
        properties: BasicProperties,
    ) -> Result<PublisherConfirm> {
        self.run_call(channel.basic_publish(
            route.exchange.into(),
            route.routing_key.into(),
            BasicPublishOptions::default(),
            body,
            properties,
        ))
        .await
    }

    /// Fails unless the broker acknowledges the message.
    pub async fn wait_for_confirm(&self, confirm: PublisherConfirm) -> Result<()> {
        if self.run_call(confirm).await?.is_ack() {
            return Ok(());
        }
        Err(self.server.build_error(Code::Unreachable, "did not accept a message"))
    }

    /// Closes the connection gracefully, ignoring errors.
    pub async fn close(&self) {
        let close = self.connection.close(REPLY_SUCCESS, "done".into());
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
    }
}

/// Converts the URL of one host, and applies the default heartbeat and vhost.
pub(super) fn parse_uri(url: &Url) -> Result<AMQPUri> {
    // The parser's error is discarded because it may quote the password.
    let Ok(mut uri) = url.as_str().parse::<AMQPUri>() else {
        return Err(build_url_error("RabbitMQ", "its host or a query parameter is invalid"));
    };
    uri.query.heartbeat.get_or_insert(DEFAULT_HEARTBEAT_SECONDS);
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    Ok(uri)
}

fn is_channel_open(channel: &Channel) -> bool {
    channel.status().connected()
}

fn build_tls_config(address: &Address) -> Result<OwnedTLSConfig> {
    let certificates = address.read_certificates()?;
    let identity = certificates
        .client_identity
        .map(|identity| OwnedIdentity::PKCS8 { pem: identity.certificate, key: identity.key });
    Ok(OwnedTLSConfig { identity, cert_chain: certificates.ca_certificate })
}

fn build_connection_properties(role: &str) -> ConnectionProperties {
    let connection_name = format!("runtree {role}, process {}", std::process::id());
    ConnectionProperties::default().with_connection_name(connection_name.into())
}
