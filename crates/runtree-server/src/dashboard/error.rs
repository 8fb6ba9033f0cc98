//! The error page.

use axum::response::{IntoResponse, Response};
use maud::html;

use super::{components::render_sentence, layout::render_standalone_page};
use crate::response::ApiError;

pub(super) type PageResult = Result<Response, PageError>;

/// An [`ApiError`] that is sent as an HTML page instead of JSON.
pub(super) struct PageError(ApiError);

impl<T: Into<ApiError>> From<T> for PageError {
    fn from(error: T) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for PageError {
    fn into_response(self) -> Response {
        let ApiError { status, detail, .. } = self.0;
        let title = status.canonical_reason().unwrap_or_default();
        let content = html! {
            p { (render_sentence(&detail)) }
            a href="/" { "Go to the overview" }
        };
        (status, render_standalone_page(title, content)).into_response()
    }
}
