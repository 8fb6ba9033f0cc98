//! The server's lifecycle: bind, spawn and stop.

use std::{fmt::Display, net::SocketAddr, sync::Arc};

use futures_util::future::BoxFuture;
use runtree::{Client, Code, Problem};
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    api, connections,
    router::{RouteSet, build_router},
    sampler::MetricsSampler,
    state::{ReadinessCheck, ServerState},
};

/// The default listen address of the API.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

/// A server that has bound its address but does not accept connections yet.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    route_set: RouteSet,
    client: Client,
}

impl Server {
    /// Binds `address`, which has the form `HOST:PORT`.
    ///
    /// # Errors
    ///
    /// - [`Code::InvalidSetting`] if `address` cannot be resolved, or if `route_set` is
    ///   [`RouteSet::Api`], `address` is not a loopback address and `client` has no token.
    /// - [`Code::Denied`] if `address` cannot be bound, for example because it is in use.
    pub async fn bind(
        address: &str,
        route_set: RouteSet,
        client: &Client,
    ) -> Result<Self, Problem> {
        let create_error = |code: Code, cause: &dyn Display| {
            code.with_message(format!("cannot listen on {address}: {cause}"))
        };
        // The minimum is deterministic, and is an IPv4 address if there is one.
        let resolved_address = tokio::net::lookup_host(address).await.ok().and_then(Iterator::min);
        let Some(resolved_address) = resolved_address else {
            let cause = format!("expected a host and a port, such as {DEFAULT_ADDRESS}");
            return Err(create_error(Code::InvalidSetting, &cause));
        };
        let has_token = client.settings().token.is_some();
        if route_set == RouteSet::Api && !is_loopback(resolved_address) && !has_token {
            let cause = "the API requires a token on a non-loopback address; set RUNTREE_TOKEN";
            return Err(create_error(Code::InvalidSetting, &cause));
        }
        let map_io_error = |error: std::io::Error| create_error(Code::Denied, &error);
        let listener = TcpListener::bind(resolved_address).await.map_err(map_io_error)?;
        let address = listener.local_addr().map_err(map_io_error)?;
        Ok(Self { listener, address, route_set, client: client.clone() })
    }

    /// The bound address. If port 0 was requested, it has the port that the system assigned.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves requests in background tasks. `/readyz` fails while the state store or the broker is
    /// unreachable, or while `check_readiness` returns `Err` with a reason.
    ///
    /// Connections use at most half of the process's soft limit on open files, and requests three
    /// quarters of the connections. Further requests get status 503, except for the probes.
    pub fn spawn(
        self,
        check_readiness: impl Fn() -> Result<(), &'static str> + Send + Sync + 'static,
    ) -> RunningServer {
        self.spawn_tasks(Box::new(check_readiness))
    }

    /// Not generic, so that the tasks are compiled once, in this crate, and not for each caller.
    fn spawn_tasks(self, check_readiness: ReadinessCheck) -> RunningServer {
        let shutdown = CancellationToken::new();
        let tasks = TaskTracker::new();
        let state = Arc::new(ServerState {
            client: self.client,
            is_loopback: is_loopback(self.address),
            check_readiness,
            body_memory: Semaphore::new(api::MAX_BUFFERED_BODY_BYTES),
            shutdown: shutdown.clone(),
            sampler: MetricsSampler::default(),
        });
        // The futures are boxed so that tokio's task code is instantiated once for both.
        let spawn_until_shutdown = |task: BoxFuture<'static, ()>| {
            tasks.spawn(shutdown.clone().run_until_cancelled_owned(task));
        };
        if self.route_set == RouteSet::Api {
            let state = state.clone();
            let sampling_loop = async move { state.sampler.run_sampling_loop(&state.client).await };
            spawn_until_shutdown(Box::pin(sampling_loop));
        }
        let router = build_router(self.route_set, state);
        let accept_loop =
            connections::accept_connections(self.listener, router, tasks.clone(), shutdown.clone());
        spawn_until_shutdown(Box::pin(accept_loop));
        tasks.close();
        RunningServer { shutdown_guard: shutdown.drop_guard(), tasks }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// A handle to a spawned server. Dropping it starts a shutdown in the background.
#[must_use = "the server stops when this handle is dropped"]
pub struct RunningServer {
    shutdown_guard: DropGuard,
    tasks: TaskTracker,
}

impl RunningServer {
    /// Shuts the server down. Long polls return immediately, and other requests have 2 s to finish.
    pub async fn stop(self) {
        drop(self.shutdown_guard);
        self.tasks.wait().await;
    }
}
