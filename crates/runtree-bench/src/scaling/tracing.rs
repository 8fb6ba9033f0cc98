//! The `bulk` workload with a worker that exports a trace of every run.

use futures_util::{TryStreamExt, stream};
use runtree::Result;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::support::format_peak_memory;
use crate::{harness, systems::runtree::Runtree, workload::Workload};

/// The behaviour of the mock OTLP collector.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Collector {
    /// The worker has no endpoint, so tracing is off.
    Disabled,
    /// Accepts each request and discards it.
    Responsive,
    /// Never responds.
    Unresponsive,
}

pub async fn measure_tracing(run_count: i64) -> Result<String> {
    let mut measurements = Vec::new();
    for (label, collector) in [
        ("no collector", Collector::Disabled),
        ("responsive collector", Collector::Responsive),
        ("unresponsive collector", Collector::Unresponsive),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = match collector {
            Collector::Disabled => String::new(),
            _ => format!("http://{}", listener.local_addr()?),
        };
        let mut system = Runtree::connect(&[]).await?;
        system.start_worker(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint)]).await?;
        let connections = stream::poll_fn(|cx| listener.poll_accept(cx).map(Some));
        let server =
            connections.try_for_each_concurrent(None, async |(socket, _)| match collector {
                // An error on one connection must not stop the server.
                Collector::Responsive => discard_requests(socket).await.or(Ok(())),
                _ => std::future::pending().await,
            });
        let rate = tokio::select! {
            result = system.measure_workload(Workload::Bulk, run_count) => result?,
            _ = server => return Err("the mock collector stopped".into()),
        };
        let peak_memory = format_peak_memory(&system)?;
        measurements
            .push(format!("{label} {} in {peak_memory}", Workload::Bulk.format_value(rate)));
        harness::reset_redis().await?;
    }
    Ok(measurements.join(", "))
}

/// Responds to each HTTP/1.1 request on `socket` with an empty 200 response.
async fn discard_requests(socket: TcpStream) -> Result {
    let mut socket = BufReader::new(socket);
    let mut line = String::new();
    let mut content_length = 0;
    while socket.read_line(&mut line).await? > 0 {
        if let Some(value) = line.strip_prefix("content-length:") {
            content_length = value.trim().parse()?;
        } else if line == "\r\n" {
            socket.read_exact(&mut vec![0; content_length]).await?;
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await?;
        }
        line.clear();
    }
    Ok(())
}
