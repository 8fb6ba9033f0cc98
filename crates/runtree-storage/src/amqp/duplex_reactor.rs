//! Lets lapin run over an in-memory stream.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use async_rs::{Tokio, traits::Reactor};
use futures_util::{AsyncRead, AsyncWrite, Stream};
use tokio::io::DuplexStream;
use tokio_util::compat::Compat;

/// Tokio's reactor with [`DuplexStream`] as its socket type. lapin accepts only the socket type of
/// its reactor.
#[derive(Clone, Debug)]
pub(super) struct DuplexReactor(pub Tokio);

impl Reactor for DuplexReactor {
    type TcpStream = Compat<DuplexStream>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
