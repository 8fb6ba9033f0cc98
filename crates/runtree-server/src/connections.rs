//! Accepts connections and serves their requests, within the server's [`Capacity`].

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    http::{Request, header},
    response::{IntoResponse, Response},
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    capacity::{Capacity, ConnectionSlot},
    probes,
};

/// The time allowed for sending a request's headers. It is also the idle timeout of a connection.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The size of a connection's buffers, which also limits the size of a request's headers.
const MAX_BUFFER_BYTES: usize = 64 << 10;
/// The time that a request in progress has to finish after a shutdown starts.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
/// Prevents a busy loop while `accept` keeps failing.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(crate) async fn accept_connections(
    listener: TcpListener,
    router: Router,
    tasks: TaskTracker,
    shutdown: CancellationToken,
) {
    let capacity = Arc::new(Capacity::from_descriptor_limit());
    tracing::info!(max_requests = capacity.requests.max_count, "the HTTP server has started");
    for connection_id in 0..=u64::MAX {
        let Ok((stream, _)) = listener.accept().await else {
            // The likely cause is a lack of descriptors, which ends when connections close.
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let slot = capacity.acquire_slot(connection_id).await;
        tasks.spawn(serve_connection(stream, slot, router.clone(), shutdown.clone()));
    }
}

async fn serve_connection(
    stream: TcpStream,
    slot: ConnectionSlot,
    router: Router,
    shutdown: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| serve_request(request, &slot, &router));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        biased;
        () = slot.eviction.cancelled() => {}
        _ = connection.as_mut() => {}
        () = shutdown.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, connection).await;
        }
    }
}

async fn serve_request(
    request: Request<Incoming>,
    slot: &ConnectionSlot,
    router: &TowerToHyperService<Router>,
) -> Result<Response, Infallible> {
    let limit = match request.uri().path() {
        probes::LIVENESS_PATH => None,
        probes::READINESS_PATH => Some(&slot.capacity.readiness_probes),
        _ => Some(&slot.capacity.requests),
    };
    let _permit = match limit.map(|limit| limit.try_acquire()).transpose() {
        Ok(permit) => permit,
        Err(error) => return Ok(([(header::CONNECTION, "close")], error).into_response()),
    };
    slot.mark_busy();
    let response = router.call(request).await;
    slot.mark_idle();
    response
}
