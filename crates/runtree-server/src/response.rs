//! JSON responses, and error responses in the problem details format of RFC 9457.

use std::borrow::Cow;

use axum::{
    extract::rejection::{PathRejection, QueryRejection},
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use runtree::{Code, Problem};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) type ApiResult = Result<Response, ApiError>;

pub(crate) const JSON_CONTENT_TYPE: &str = "application/json";
pub(crate) const PROBLEM_CONTENT_TYPE: &str = "application/problem+json";

/// The `Retry-After` header of every response with status 503.
const RETRY_AFTER_SECONDS: &str = "5";

pub(crate) fn create_response(content_type: &'static str, body: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, content_type)], body).into_response()
}

pub(crate) fn create_json_response(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).expect("response types always serialize to JSON");
    create_response(JSON_CONTENT_TYPE, body)
}

/// An HTTP error, which is sent as [`ProblemDetails`].
pub(crate) struct ApiError {
    pub status: StatusCode,
    code: Cow<'static, str>,
    pub detail: Cow<'static, str>,
}

/// The reason that a request was rejected or failed (RFC 9457).
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(crate) struct ProblemDetails<'a> {
    /// Always `about:blank`.
    r#type: &'a str,
    /// The reason phrase of the HTTP status code.
    title: &'a str,
    /// The HTTP status code.
    status: u16,
    /// A stable error code, such as `unknown_activity`.
    code: &'a str,
    /// A human-readable description of the cause.
    detail: &'a str,
}

impl ApiError {
    pub const PATH_NOT_FOUND: Self =
        Self::new(StatusCode::NOT_FOUND, "not_found", "no route matches the request path");
    pub const METHOD_NOT_ALLOWED: Self = Self::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        "the request method is not allowed for this path",
    );

    pub const fn new(status: StatusCode, code: &'static str, detail: &'static str) -> Self {
        Self { status, code: Cow::Borrowed(code), detail: Cow::Borrowed(detail) }
    }

    pub fn with_detail(self, detail: String) -> Self {
        Self { detail: detail.into(), ..self }
    }
}

fn get_http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidInput => StatusCode::BAD_REQUEST,
        Code::NotExternal => StatusCode::FORBIDDEN,
        Code::UnknownActivity
        | Code::UnknownRun
        | Code::UnknownInbox
        | Code::UnknownItem
        | Code::UnknownTrigger => StatusCode::NOT_FOUND,
        Code::KeyConflict | Code::WrongStatus | Code::RetryModeRequired => StatusCode::CONFLICT,
        Code::OverLimit => StatusCode::PAYLOAD_TOO_LARGE,
        Code::TableFull | Code::InboxFull | Code::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl From<Problem> for ApiError {
    fn from(error: Problem) -> Self {
        let code = match error.code() {
            // A handler parses a setting, such as a duration, only from the text of its request.
            Code::InvalidSetting => Code::InvalidInput,
            code => code,
        };
        let code_name = serde_json::json!(code).as_str().unwrap_or_default().to_owned();
        Self {
            status: get_http_status(code),
            code: code_name.into(),
            detail: error.to_string().into(),
        }
    }
}

impl From<QueryRejection> for ApiError {
    fn from(rejection: QueryRejection) -> Self {
        Code::InvalidInput.with_message(rejection.body_text()).into()
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Code::InvalidInput.with_message(rejection.body_text()).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = create_json_response(&ProblemDetails {
            r#type: "about:blank",
            title: self.status.canonical_reason().unwrap_or_default(),
            status: self.status.as_u16(),
            code: &self.code,
            detail: &self.detail,
        });
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(PROBLEM_CONTENT_TYPE));
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        } else if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static(RETRY_AFTER_SECONDS));
        }
        response
    }
}
