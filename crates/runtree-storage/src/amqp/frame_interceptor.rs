//! A proxy between the socket and lapin that intercepts the frames of deliveries.
//!
//! RabbitMQ forwards a publisher's properties without validating them. lapin drops its connection
//! on a property that it cannot parse, such as a header name that is not UTF-8, and the message
//! would be redelivered to every new connection. So lapin never sees an external message.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use amq_protocol::{
    frame::{AMQPFrame, parse_frame},
    protocol::{AMQPClass, connection::AMQPMethod},
};
use async_rs::{Runtime, Tokio, util::RuntimeParts};
use futures_util::StreamExt;
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    tcp::{AMQPUriTcpExt, OwnedTLSConfig},
    types::{AMQPValue, ChannelId},
    uri::AMQPUri,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_util::{
    codec::{FramedRead, LengthDelimitedCodec},
    compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt},
};

use super::{
    delivery_decoder::{DecodedFrame, DeliveryDecoder},
    duplex_reactor::DuplexReactor,
};
use crate::ingress::InboundMessage;

const HEARTBEAT_FRAME: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xce];
/// The interval of synthetic heartbeats: half of the shortest one that AMQP can negotiate.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// While message bodies of this total size are in memory, the socket is not read.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// The size of the socket's read buffer and of the stream to lapin.
const IO_BUFFER_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct FrameInterceptor {
    /// The version in the broker's `connection.start`, which lapin does not expose.
    pub server_version: OnceLock<String>,
    senders_by_channel: Mutex<HashMap<ChannelId, mpsc::UnboundedSender<InboundMessage>>>,
}

impl FrameInterceptor {
    /// Opens a lapin connection whose frames pass through this interceptor.
    pub async fn connect(
        self: Arc<Self>,
        uri: AMQPUri,
        properties: ConnectionProperties,
        tls_config: OwnedTLSConfig,
    ) -> lapin::Result<Connection> {
        let lapin_runtime =
            Runtime::new(RuntimeParts::new(Tokio::current(), DuplexReactor(Tokio::current())));
        let socket_runtime = Runtime::tokio_current();
        let tokio_handle = tokio::runtime::Handle::current();
        let open_stream = async move |uri: AMQPUri, _| {
            let socket =
                uri.connect_with_config_async(tls_config.as_ref(), &socket_runtime).await?;
            let (lapin_end, proxy_end) = tokio::io::duplex(IO_BUFFER_BYTES);
            tokio_handle.spawn(self.clone().proxy_frames(socket.compat(), proxy_end));
            Ok(AsyncTcpStream::Plain(lapin_end.compat()))
        };
        Connection::connector(uri, lapin_runtime, open_stream, properties).await
    }

    /// Returns a receiver for the later deliveries on `channel_id`. The channel's prefetch bounds
    /// its length.
    pub fn register_channel(
        &self,
        channel_id: ChannelId,
    ) -> mpsc::UnboundedReceiver<InboundMessage> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.senders_by_channel.lock().insert(channel_id, sender);
        receiver
    }

    /// Runs until either side closes or fails.
    async fn proxy_frames(
        self: Arc<Self>,
        socket: impl AsyncRead + AsyncWrite,
        lapin_stream: DuplexStream,
    ) {
        let (mut from_broker, mut to_broker) = tokio::io::split(socket);
        let (mut from_lapin, mut to_lapin) = tokio::io::split(lapin_stream);
        tokio::select! {
            _ = self.route_inbound_frames(&mut from_broker, &mut to_lapin) => {}
            _ = tokio::io::copy(&mut from_lapin, &mut to_broker) => {}
        }
    }

    /// Sends each delivery to the receiver of its channel, and every other frame to lapin.
    async fn route_inbound_frames(
        &self,
        from_broker: impl AsyncRead + Unpin,
        mut to_lapin: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let mut frames =
            FramedRead::with_capacity(from_broker, build_frame_codec(), IO_BUFFER_BYTES);
        let mut decoder = DeliveryDecoder::default();
        let mut last_heartbeat_at = Instant::now();
        let buffer_permits = Arc::new(Semaphore::new(MAX_BUFFERED_BYTES));
        while let Some(frame) = frames.next().await {
            let frame = frame?;
            let (channel_id, mut message) = match decoder.decode_frame(&frame) {
                DecodedFrame::Unrelated => {
                    self.record_server_version(&frame);
                    to_lapin.write_all(&frame).await?;
                    continue;
                }
                DecodedFrame::Incomplete => continue,
                DecodedFrame::Complete { channel_id, message } => (channel_id, message),
            };

            let permit_count = message.body.len().min(MAX_BUFFERED_BYTES) as u32;
            loop {
                // A broker that is sending deliveries sends no heartbeats. lapin sees neither, and
                // would close the connection as dead.
                if last_heartbeat_at.elapsed() >= HEARTBEAT_INTERVAL {
                    last_heartbeat_at = Instant::now();
                    to_lapin.write_all(&HEARTBEAT_FRAME).await?;
                }
                let acquire = buffer_permits.clone().acquire_many_owned(permit_count);
                if let Ok(permit) = timeout(HEARTBEAT_INTERVAL, acquire).await {
                    message.buffer_permit = permit.ok();
                    break;
                }
            }
            // Without a receiver the channel is closing, and the broker requeues the message.
            if let Some(sender) = self.senders_by_channel.lock().get(&channel_id) {
                let _ = sender.send(message);
            }
        }
        Ok(())
    }

    fn record_server_version(&self, frame: &[u8]) {
        if let Ok((_, AMQPFrame::Method(_, AMQPClass::Connection(AMQPMethod::Start(start))))) =
            parse_frame(frame)
            && let Some(AMQPValue::LongString(version)) =
                start.server_properties.inner().get("version")
        {
            self.server_version.get_or_init(|| version.to_string());
        }
    }
}

/// Splits a byte stream into whole frames. A frame has a 1-byte type, a 2-byte channel id, a 4-byte
/// payload length, the payload and a 1-byte end marker.
fn build_frame_codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder()
        .length_field_offset(3)
        .length_adjustment(8)
        .num_skip(0)
        .new_codec()
}
