//! The dashboard. Its pages are rendered on the server and work without JavaScript.

mod bulk;
mod chart;
mod components;
mod error;
mod flows;
mod form;
mod format;
mod handler;
mod inboxes;
mod layout;
mod mismatch;
mod overview;
mod rejected;
mod run_detail;
mod run_list;
mod security;
mod session;
mod start;
mod timeline;
mod trigger_calendar;
mod trigger_form;
mod triggers;
mod urls;
mod waits;

use std::sync::Arc;

use axum::{
    Router,
    extract::DefaultBodyLimit,
    middleware::from_fn_with_state,
    routing::{MethodRouter, get, post},
};

use self::handler::erase;
use crate::{response::create_response, state::ServerState};

/// Allows for an uploaded calendar file and the dates that were parsed from it.
const MAX_BODY_BYTES: usize = 2 * runtree::calendar::MAX_FILE_BYTES;

pub(crate) fn build_routes(state: &Arc<ServerState>) -> Router<Arc<ServerState>> {
    let stylesheet = serve_asset("text/css; charset=utf-8", include_str!("style.css"));
    let script = serve_asset("text/javascript; charset=utf-8", include_str!("live.js"));
    let icon = serve_asset("image/svg+xml", include_str!("icon.svg"));
    Router::new()
        .route("/", get(erase(overview::show_overview)))
        .route("/runs", get(erase(run_list::show_runs)))
        .route("/runs/{id}", get(erase(run_detail::show_run)))
        .route("/runs/{id}/json", get(erase(run_detail::get_run_json)))
        .route(
            "/runs/{id}/complete",
            get(erase(run_detail::show_run)).post(erase(run_detail::complete_run)),
        )
        .route(
            "/runs/{id}/signal",
            get(erase(run_detail::show_run)).post(erase(run_detail::send_signal)),
        )
        .route(
            "/runs/{id}/resume",
            get(erase(run_detail::show_run)).post(erase(run_detail::resume_run)),
        )
        .route(
            "/confirm/{action}",
            get(erase(bulk::show_confirmation)).post(erase(bulk::execute_action)),
        )
        .route("/start", get(erase(start::show_form)).post(erase(start::start_run)))
        .route(
            "/rejected",
            get(erase(rejected::show_messages)).post(erase(rejected::resubmit_messages)),
        )
        .route(
            "/rejected/remove",
            get(erase(rejected::show_confirmation)).post(erase(rejected::remove_messages)),
        )
        .route("/flows", get(erase(flows::show_flows)))
        .route("/inboxes", get(erase(inboxes::show_inboxes)))
        .route("/inbox", get(erase(inboxes::show_items)).post(erase(inboxes::move_items)))
        .route("/triggers", get(erase(triggers::show_triggers)).post(erase(triggers::set_paused)))
        .route(
            "/trigger",
            get(erase(trigger_form::show_form)).post(erase(trigger_form::submit_form)),
        )
        .route("/non-working-days.xlsx", get(erase(trigger_calendar::download_template)))
        .route("/sign-out", post(erase(session::sign_out)))
        // A layer wraps only the routes added before it, so the routes below require no session.
        .route_layer(from_fn_with_state(state.clone(), session::require_session))
        .route("/sign-in", get(erase(session::show_form)).post(erase(session::sign_in)))
        .route("/assets/style.css", stylesheet)
        .route("/assets/live.js", script)
        .route("/assets/icon.svg", icon)
        .route_layer(from_fn_with_state(state.clone(), security::apply_browser_policy))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

fn serve_asset(
    content_type: &'static str,
    content: &'static str,
) -> MethodRouter<Arc<ServerState>> {
    get(erase(async move || create_response(content_type, content)))
}
