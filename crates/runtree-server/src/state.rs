//! The state that all request handlers share.

use std::sync::Arc;

use runtree::Client;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::sampler::MetricsSampler;

/// Returns `Err` with the reason if the process is not ready.
pub(crate) type ReadinessCheck = Box<dyn Fn() -> Result<(), &'static str> + Send + Sync>;

/// Extracts the [`ServerState`] in a handler.
pub(crate) type StateExtractor = axum::extract::State<Arc<ServerState>>;

pub(crate) struct ServerState {
    pub client: Client,
    /// Whether the server listens on a loopback address.
    pub is_loopback: bool,
    pub check_readiness: ReadinessCheck,
    /// Bounds the memory of buffered request bodies, with one permit per byte.
    pub body_memory: Semaphore,
    /// Cancelled when the server starts to shut down.
    pub shutdown: CancellationToken,
    pub sampler: MetricsSampler,
}

impl ServerState {
    /// Returns the value of `RUNTREE_TOKEN`, if it is set.
    pub fn get_token(&self) -> Option<&str> {
        self.client.settings().token.as_deref()
    }
}
