//! The HTTP API of runtree, with its dashboard, metrics and probes. It accesses runtree only
//! through a [`Client`](runtree::Client).
//!
//! ```no_run
//! # async fn serve(client: runtree::Client) -> Result<(), runtree::Problem> {
//! use runtree_server::{RouteSet, Server};
//!
//! let server = Server::bind("127.0.0.1:7420", RouteSet::Api, &client).await?;
//! let running_server = server.spawn(|| Ok(()));
//! running_server.stop().await;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod api;
mod auth;
mod capacity;
mod connections;
mod dashboard;
mod metrics;
mod middleware;
mod probes;
mod response;
mod router;
mod sampler;
mod server;
mod state;

pub use crate::{
    router::RouteSet,
    server::{DEFAULT_ADDRESS, RunningServer, Server},
};
