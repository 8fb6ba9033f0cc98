//! Combines the routes and the middleware into one router.

use std::sync::Arc;

use axum::{Router, http::StatusCode, middleware::from_fn_with_state, routing::get};
use utoipa_axum::router::OpenApiRouter;

use crate::{
    api, auth, dashboard, metrics, middleware, probes,
    response::{ApiError, create_json_response},
    state::ServerState,
};

const METRICS_REQUIRE_TOKEN: ApiError = ApiError::new(
    StatusCode::NOT_FOUND,
    "not_found",
    "on a non-loopback address, /metrics is served only if RUNTREE_TOKEN is set",
);

/// The routes that a server serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RouteSet {
    /// The API, the dashboard, the probes and the metrics.
    Api,
    /// Only `/healthz`, `/readyz` and `/metrics`. On a non-loopback address, `/metrics` requires a
    /// token.
    Probes,
}

pub(crate) fn build_router(route_set: RouteSet, state: Arc<ServerState>) -> Router {
    let (api_routes, dashboard_routes) = match route_set {
        RouteSet::Api => (build_api_routes(), dashboard::build_routes(&state)),
        RouteSet::Probes => (build_monitoring_routes(&state), Router::new()),
    };
    // A layer wraps only the routes added before it. The dashboard has its own authentication.
    api_routes
        .fallback(async || ApiError::PATH_NOT_FOUND)
        .method_not_allowed_fallback(async || ApiError::METHOD_NOT_ALLOWED)
        .layer(from_fn_with_state(state.clone(), auth::require_token))
        .merge(dashboard_routes)
        .layer(from_fn_with_state(state.clone(), middleware::apply_request_policy))
        .with_state(state)
}

/// Builds every route that the OpenAPI document describes, and the route of that document.
fn build_api_routes() -> Router<Arc<ServerState>> {
    let (router, mut document) = OpenApiRouter::with_openapi(api::create_base_document())
        .merge(api::build_routes())
        .merge(probes::build_routes().merge(metrics::build_routes()))
        .split_for_parts();
    api::add_common_definitions(&mut document);
    api::make_signal_bodies_optional(&mut document);
    let document = Arc::new(document);
    router.route("/openapi.json", get(async move || create_json_response(&*document)))
}

fn build_monitoring_routes(state: &ServerState) -> Router<Arc<ServerState>> {
    let probe_routes = probes::build_routes();
    if state.is_loopback || state.get_token().is_some() {
        probe_routes.merge(metrics::build_routes()).into()
    } else {
        Router::from(probe_routes).route("/metrics", get(async || METRICS_REQUIRE_TOKEN))
    }
}
