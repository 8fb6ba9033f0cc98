//! The routes under `/v1`, and the OpenAPI document that is generated from them.
//!
//! The doc comments of handlers, parameters and body types are the document's descriptions.
//! Generated clients depend on operation ids and schema names, so `operation_id` and `schema(as)`
//! keep them independent of the Rust names.

mod body;
mod headers;
mod inbox;
mod run;
mod run_list;
mod signal;
mod stats;
mod submit;

use std::sync::Arc;

use utoipa::{
    OpenApi,
    openapi::{
        self, Content, Ref, Required, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};

pub(crate) use self::{body::MAX_BUFFERED_BODY_BYTES, run::MAX_WAIT};
use crate::{response, state::ServerState};

/// The status range and the description of the error responses that every operation has.
const ERROR_RESPONSES: [(&str, &str); 2] =
    [("4XX", "The request was rejected"), ("5XX", "The request failed, or its outcome is unknown")];

pub(crate) fn build_routes() -> OpenApiRouter<Arc<ServerState>> {
    OpenApiRouter::new()
        .routes(routes!(submit::submit_runs, run_list::list_runs))
        .routes(routes!(run::get_run))
        .routes(routes!(run::get_run_tree))
        .routes(routes!(run::get_run_logs))
        .routes(routes!(run::get_run_params))
        .routes(routes!(run::cancel_run))
        .routes(routes!(run::retry_run))
        .routes(routes!(run::resume_run))
        .routes(routes!(run::complete_run))
        .routes(routes!(signal::send_signal))
        .routes(routes!(signal::send_signal_by_key))
        .routes(routes!(inbox::push_items))
        .routes(routes!(inbox::list_inboxes))
        .routes(routes!(inbox::list_triggers))
        .routes(routes!(stats::list_activities))
        .routes(routes!(stats::list_workers))
        .routes(routes!(stats::get_backlog))
}

#[derive(OpenApi)]
#[openapi(
    info(title = "runtree", description = "Start runs, wait for them and inspect them."),
    components(schemas(response::ProblemDetails)),
    security(("token" = [])),
)]
struct BaseDocument;

/// Returns the OpenAPI document without any paths.
pub(crate) fn create_base_document() -> openapi::OpenApi {
    BaseDocument::openapi()
}

/// Marks the body of each signal as optional. The macro can do that only by adding `null` to the
/// schema in a `oneOf`, which then excludes `null`, because `Json` matches it too.
pub(crate) fn make_signal_bodies_optional(document: &mut openapi::OpenApi) {
    for (_, item) in document.paths.paths.iter_mut().filter(|(path, _)| path.contains("/signals/"))
    {
        if let Some(openapi::RefOr::T(body)) =
            item.post.as_mut().and_then(|post| post.request_body.as_mut())
        {
            body.required = Some(Required::False);
        }
    }
}

/// Adds the security scheme to `document`, and [`ERROR_RESPONSES`] to each of its operations.
pub(crate) fn add_common_definitions(document: &mut openapi::OpenApi) {
    let bearer_scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer_scheme);
    let path_items = document.paths.paths.values_mut();
    let operations = path_items.flat_map(|item| [&mut item.get, &mut item.post]).flatten();
    for operation in operations {
        for (status_range, description) in ERROR_RESPONSES {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let error_response = ResponseBuilder::new()
                .description(description)
                .content(response::PROBLEM_CONTENT_TYPE, content);
            operation.responses.responses.insert(status_range.into(), error_response.into());
        }
    }
}
