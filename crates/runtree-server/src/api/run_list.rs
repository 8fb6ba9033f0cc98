//! `GET /v1/runs`.

use axum::extract::{Query, State, rejection::QueryRejection};
use futures_util::TryStreamExt;
use runtree::{Code, Filter, Run, Status, inspect::Cursor};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{
    response::{ApiResult, create_json_response},
    state::StateExtractor,
};

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1_000;
/// A page ends early once the total size of its inputs and outputs exceeds this.
const MAX_PAGE_PAYLOAD_BYTES: usize = 8 << 20;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListQuery {
    /// Only runs with this status.
    #[param(inline)]
    status: Option<Status>,
    /// Only runs of the activity with this name or UUID.
    activity: Option<String>,
    /// Only runs with this idempotency key.
    key: Option<String>,
    /// The maximum number of runs on the page. Default: 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// The `next` field of the previous page.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Page)]
struct RunPage {
    runs: Vec<Run>,
    /// The cursor of the next page, or `null` on the last page.
    next: Option<String>,
}

/// List runs, newest first
#[utoipa::path(
    get,
    path = "/v1/runs",
    operation_id = "list",
    params(ListQuery),
    responses((status = OK, description = "A page of runs", body = RunPage)),
)]
pub(super) async fn list_runs(
    State(state): StateExtractor,
    query: Result<Query<ListQuery>, QueryRejection>,
) -> ApiResult {
    let Query(query) = query?;
    let page_size = query.limit.unwrap_or(DEFAULT_PAGE_SIZE);
    if !(1..=MAX_PAGE_SIZE).contains(&page_size) {
        let message = format!("limit must be from 1 to {MAX_PAGE_SIZE}, got {page_size}");
        return Err(Code::InvalidInput.with_message(message).into());
    }
    let mut filter = Filter::default();
    filter.status = query.status;
    filter.key = query.key;
    if let Some(activity) = query.activity {
        // An activity that is not in the catalog can have runs, which wait for its first worker.
        let definition = state.client.find_activity(&activity).await;
        filter.activity = Some(definition.map_or(activity, |definition| definition.name));
    }
    filter.cursor = query.cursor.map(|cursor| cursor.parse()).transpose()?;

    let mut matching_runs = state.client.list(filter);
    let mut page = RunPage { runs: Vec::new(), next: None };
    let mut payload_bytes = 0;
    while let Some(run) = matching_runs.try_next().await? {
        if page.runs.len() == page_size || payload_bytes > MAX_PAGE_PAYLOAD_BYTES {
            page.next = page.runs.last().map(|last_run| Cursor::from_run(last_run).to_string());
            break;
        }
        payload_bytes += run.input.as_str().len() + run.output.as_str().len();
        page.runs.push(run);
    }
    Ok(create_json_response(&page))
}
