//! `POST /v1/runs`.

use std::fmt;

use axum::{
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::IntoResponse,
};
use runtree::{AcceptedSubmission, Code, HumanDuration, Json, Problem, RunId, Submission, When};
use runtree_core::limits;
use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::{
    body::{MAX_BATCH_SIZE, create_invalid_body_error, read_body},
    headers::{get_trace_headers, parse_content_type, parse_idempotency_key},
};
use crate::{
    response::{ApiResult, create_json_response},
    state::StateExtractor,
};

/// A request to create one run.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Submission)]
struct SubmitBody<'a> {
    /// The name or UUID of an `external` activity.
    #[schema(min_length = 1, max_length = 128)]
    activity: String,
    /// The input of the run. Default: `null`.
    #[serde(borrow)]
    #[schema(value_type = Json, required = false)]
    input: Option<&'a RawValue>,
    /// The idempotency key. Submissions with the same key and activity create only one run.
    #[schema(min_length = 1, max_length = 512)]
    key: Option<String>,
    /// How long the run stays `scheduled` before it can start.
    delay: Option<HumanDuration>,
    /// Defers the run until the run with this id has ended.
    after: Option<RunId>,
    /// The outcome of the run `after` on which this run starts. Default: `success`.
    when: Option<When>,
}

#[expect(dead_code, reason = "used only in the OpenAPI document")]
mod schemas {
    use super::{AcceptedSubmission, SubmitBody, ToSchema};

    /// One submission, or a list of submissions.
    #[derive(ToSchema)]
    #[schema(as = Submissions)]
    #[serde(untagged)]
    pub(super) enum SubmitRequest<'a> {
        Single(SubmitBody<'a>),
        List(Vec<SubmitBody<'a>>),
    }

    /// The result of one submission, or a list of results if the request was a list.
    #[derive(ToSchema)]
    #[schema(as = Acceptances)]
    #[serde(untagged)]
    pub(super) enum SubmitResponse {
        Single(AcceptedSubmission),
        List(Vec<AcceptedSubmission>),
    }
}

/// Start a run, or a list of up to 10,000 runs
///
/// The response is sent once the runs are durable. One invalid submission rejects the whole list.
/// The exception is a key conflict, after which other submissions with keys may have been created.
#[utoipa::path(
    post,
    path = "/v1/runs",
    operation_id = "submit",
    request_body = schemas::SubmitRequest,
    params(
        (
            "Idempotency-Key" = Option<String>, Header, max_length = 512,
            description = "The default for `key`. In a list: `KEY/1`, `KEY/2` and so on",
        ),
        ("traceparent" = Option<String>, Header, description = "The W3C trace context to continue"),
        ("tracestate" = Option<String>, Header, description = "Propagated with `traceparent`"),
    ),
    responses((
        status = ACCEPTED,
        description = "The run, or the runs in the order of the submissions",
        body = schemas::SubmitResponse,
    )),
)]
pub(super) async fn submit_runs(
    State(state): StateExtractor,
    headers: HeaderMap,
    body: Body,
) -> ApiResult {
    let body = read_body(&state, body).await?;
    let text = parse_content_type(&headers).decode_text(&body.bytes)?;
    let text = text.trim_ascii_start();
    let is_list = text.starts_with('[');
    let mut submissions =
        if is_list { parse_submission_list(text)? } else { vec![parse_submission(text)?] };
    let trace_headers = get_trace_headers(&headers);
    let idempotency_key = parse_idempotency_key(&headers)?;
    for (index, submission) in submissions.iter_mut().enumerate() {
        if submission.key.is_none() {
            submission.key =
                idempotency_key.map(|key| limits::format_indexed_key(key, index, is_list));
        }
        submission.continue_trace(trace_headers.traceparent, trace_headers.tracestate);
    }
    let results = state.client.accept_submissions(submissions).await?;
    let response = match results.as_slice() {
        [result @ AcceptedSubmission::Run(run)] if !is_list => {
            let location = format!("/v1/runs/{}", run.id);
            ([(header::LOCATION, location)], create_json_response(result)).into_response()
        }
        [result] if !is_list => create_json_response(result),
        results => create_json_response(&results),
    };
    Ok((StatusCode::ACCEPTED, response).into_response())
}

fn parse_submission_list(text: &str) -> Result<Vec<Submission>, Problem> {
    let list: BoundedList = serde_json::from_str(text).map_err(create_invalid_body_error)?;
    if list.total_count > MAX_BATCH_SIZE {
        return Err(Code::OverLimit.with_message(format!(
            "the list must have at most {MAX_BATCH_SIZE} submissions, got {}",
            list.total_count
        )));
    }
    let mut submissions = Vec::with_capacity(list.elements.len());
    for (index, element) in list.elements.into_iter().enumerate() {
        let submission = parse_submission(element.get())
            .map_err(|error| error.with_context(format_args!("input {}", index + 1)))?;
        submissions.push(submission);
    }
    Ok(submissions)
}

fn parse_submission(text: &str) -> Result<Submission, Problem> {
    // serde would also accept an array, as the field values in order.
    if !text.starts_with('{') {
        let cause = r#"it must be JSON such as {"activity": "name", "input": 1}"#;
        return Err(create_invalid_body_error(cause));
    }
    let body: SubmitBody = serde_json::from_str(text).map_err(create_invalid_body_error)?;
    // A name or key that is too long violates the schema, so the status is 400. It would otherwise
    // be 413, which tells the client to send a smaller batch.
    limits::validate_name(&body.activity).map_err(create_invalid_body_error)?;
    if let Some(key) = &body.key {
        limits::validate_key(key).map_err(create_invalid_body_error)?;
    }
    let input = match body.input {
        Some(raw_input) => raw_input.get().parse()?,
        None => Json::null(),
    };
    let mut submission = Submission::new(body.activity, input);
    submission.key = body.key;
    submission.after = body.after;
    submission.when = body.when;
    submission.delay = body.delay.map(|HumanDuration(delay)| delay).unwrap_or_default();
    Ok(submission)
}

/// A JSON array of unparsed elements. Elements beyond [`MAX_BATCH_SIZE`] are counted but not
/// stored, which bounds the memory for an oversized array.
#[derive(Default)]
struct BoundedList<'a> {
    elements: Vec<&'a RawValue>,
    total_count: usize,
}

impl<'de> Deserialize<'de> for BoundedList<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> de::Visitor<'de> for BoundedList<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut sequence: A) -> Result<Self, A::Error> {
        while let Some(element) = sequence.next_element()? {
            self.total_count += 1;
            if self.total_count <= MAX_BATCH_SIZE {
                self.elements.push(element);
            }
        }
        Ok(self)
    }
}
