//! Liveness and readiness probes. They require no token, so they reveal only the health status.

use std::sync::Arc;

use axum::extract::State;
use runtree::Code;
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    response::ApiError,
    state::{ServerState, StateExtractor},
};

pub(crate) const LIVENESS_PATH: &str = "/healthz";
pub(crate) const READINESS_PATH: &str = "/readyz";
pub(crate) const PATHS: [&str; 2] = [LIVENESS_PATH, READINESS_PATH];

pub(crate) fn build_routes() -> OpenApiRouter<Arc<ServerState>> {
    OpenApiRouter::new().routes(routes!(check_liveness)).routes(routes!(check_readiness))
}

/// Check liveness
#[utoipa::path(
    get,
    path = "/healthz",
    operation_id = "healthz",
    security(),
    responses((status = OK, description = "The process is alive", body = String)),
)]
async fn check_liveness() -> &'static str {
    "ok\n"
}

/// Check readiness
///
/// Fails while the state store or the broker is unreachable, and while the process's worker is
/// connecting or stopping.
#[utoipa::path(
    get,
    path = "/readyz",
    operation_id = "readyz",
    security(),
    responses((status = OK, description = "The process is ready", body = String)),
)]
async fn check_readiness(State(state): StateExtractor) -> Result<&'static str, ApiError> {
    state.client.inspect().check_health().await?;
    (state.check_readiness)().map_err(|reason| Code::Unreachable.with_message(reason))?;
    Ok("ok\n")
}
