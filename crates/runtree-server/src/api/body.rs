//! Reads request bodies, with limits on size, time and total memory.

use std::{fmt, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    http::StatusCode,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use runtree::{Code, Problem};
use tokio::sync::SemaphorePermit;

use crate::{response::ApiError, state::ServerState};

const MAX_BODY_BYTES: usize = 16 << 20;
/// The maximum number of submissions or inbox items in one body.
pub(super) const MAX_BATCH_SIZE: usize = 10_000;
/// The total size of the bodies that are buffered at the same time. Further requests wait.
pub(crate) const MAX_BUFFERED_BODY_BYTES: usize = 16 * MAX_BODY_BYTES;
/// A body up to this size reserves no memory, so it never waits behind slow uploads.
const MAX_UNRESERVED_BODY_BYTES: u64 = 64 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(30);

const READ_TIMED_OUT: ApiError = ApiError::new(
    StatusCode::REQUEST_TIMEOUT,
    "timeout",
    "the request body was not received within the timeout of 30 s",
);

/// A request body in memory. It counts against [`MAX_BUFFERED_BODY_BYTES`] until it is dropped.
pub(super) struct BufferedBody<'a> {
    pub bytes: Bytes,
    _memory_permit: Option<SemaphorePermit<'a>>,
}

pub(super) async fn read_body(
    state: &ServerState,
    body: Body,
) -> Result<BufferedBody<'_>, ApiError> {
    let size_hint = body.size_hint();
    if size_hint.lower() > MAX_BODY_BYTES as u64 {
        return Err(create_too_large_error().into());
    }
    let max_size = size_hint.upper().unwrap_or(MAX_BODY_BYTES as u64);
    let memory_permit = if max_size > MAX_UNRESERVED_BODY_BYTES {
        // The semaphore is never closed, so this cannot fail.
        state.body_memory.acquire_many(max_size as u32).await.ok()
    } else {
        None
    };
    match tokio::time::timeout(READ_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(BufferedBody { bytes: body.to_bytes(), _memory_permit: memory_permit }),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(create_too_large_error().into()),
        Ok(Err(error)) => Err(Code::InvalidInput
            .with_message(format!("the request body is truncated: {error}"))
            .into()),
        Err(_elapsed) => Err(READ_TIMED_OUT),
    }
}

fn create_too_large_error() -> Problem {
    let limit_mib = MAX_BODY_BYTES >> 20;
    Code::OverLimit.with_message(format!("the request body exceeds the limit of {limit_mib} MiB"))
}

pub(super) fn create_invalid_body_error(cause: impl fmt::Display) -> Problem {
    Code::InvalidInput.with_message(format!("invalid request body: {cause}"))
}
