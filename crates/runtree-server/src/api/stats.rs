//! Endpoints for activity statistics, workers and the backlog.

use axum::extract::{Query, State, rejection::QueryRejection};
use runtree::{WorkerInfo, inspect::ActivityInfo};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    response::{ApiResult, create_json_response},
    state::StateExtractor,
};

/// List the activities with their statistics
#[utoipa::path(
    get,
    path = "/v1/activities",
    operation_id = "activities",
    responses((
        status = OK,
        description = "The activities, sorted by name",
        body = Vec<ActivityInfo>,
    )),
)]
pub(super) async fn list_activities(State(state): StateExtractor) -> ApiResult {
    Ok(create_json_response(&state.client.inspect().list_activity_stats().await?))
}

/// List the workers
#[utoipa::path(
    get,
    path = "/v1/workers",
    operation_id = "workers",
    responses((status = OK, description = "The workers, sorted by name", body = Vec<WorkerInfo>)),
)]
pub(super) async fn list_workers(State(state): StateExtractor) -> ApiResult {
    Ok(create_json_response(&state.client.workers().await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct BacklogQuery {
    /// A comma-separated list of the activities to count. Default: all activities.
    only: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Backlog {
    /// The number of runs that are ready for a worker.
    pending: u64,
    /// The number of runs that occupy a worker slot.
    running: u64,
    /// The sum of `pending` and `running`: the number of worker slots that could be in use.
    demand: u64,
}

/// Get the run counts for autoscaling workers
///
/// Runs that are waiting, suspended or blocked are not counted.
#[utoipa::path(
    get,
    path = "/v1/backlog",
    operation_id = "backlog",
    params(BacklogQuery),
    responses((status = OK, description = "The totals of the selected activities", body = Backlog)),
)]
pub(super) async fn get_backlog(
    State(state): StateExtractor,
    query: Result<Query<BacklogQuery>, QueryRejection>,
) -> ApiResult {
    let mut activity_stats = state.client.inspect().get_activity_stats().await?;
    if let Some(activity_list) = &query?.only {
        let mut selected_names = Vec::new();
        for activity in activity_list.split(',').map(str::trim) {
            if activity_stats.contains_key(activity) {
                selected_names.push(activity.to_owned());
            } else {
                // A misspelled name must be an error, not an empty backlog.
                selected_names.push(state.client.find_activity(activity).await?.name);
            }
        }
        activity_stats.retain(|name, _| selected_names.contains(name));
    }
    let pending = activity_stats.values().map(|stats| stats.pending_count).sum();
    let running = activity_stats.values().map(|stats| stats.running_count).sum();
    Ok(create_json_response(&Backlog { pending, running, demand: pending + running }))
}
