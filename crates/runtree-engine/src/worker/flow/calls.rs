//! Calls the activities of a flow: the item activity, the `before` hook and the source.

use std::sync::Arc;

use runtree_core::{Definition, Json};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Result,
    retry::retry_indefinitely,
    services::{catalog::ActivityTarget, submitter::SubmitRequest},
    view::RunId,
    worker::attempt::Attempt,
};

/// The input of a `before` hook and of a source. The field names are part of the public API.
#[derive(Serialize)]
pub(super) struct HookInput<'a> {
    pub run: RunId,
    pub options: &'a Json,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<&'a Json>,
}

/// Builds a request for a run of the activity with exactly this `name`, which need not be in the
/// catalog.
pub(super) async fn build_call_request(
    attempt: &Arc<Attempt>,
    name: &str,
    input: Json,
) -> Result<SubmitRequest> {
    let catalog_definition =
        retry_indefinitely(|| attempt.session.worker.catalog.find_by_exact_name(name)).await?;
    let mut definition = catalog_definition.unwrap_or_else(|| Definition::new(name));
    definition.name.insert(0, '/');
    // An invalid input must fail the child run, which can be listed, and not its caller.
    Ok(SubmitRequest {
        skips_validation: true,
        ..SubmitRequest::new(ActivityTarget::Defined(definition), vec![input], false)
    })
}

/// Calls the activity `name` and returns its output. `key` identifies the call across attempts, and
/// is stored.
pub(super) async fn call_hook(
    attempt: &Arc<Attempt>,
    name: &str,
    key: String,
    input: HookInput<'_>,
) -> Result<Json> {
    let request = SubmitRequest {
        key: Some(key),
        ..build_call_request(attempt, name, Json::encode_envelope(&input)?).await?
    };
    attempt.clone().call_children(request).await?[0].decode_output()
}

/// Decodes the `output` of the activity `name`. `null` decodes to the default value.
pub(super) fn decode_hook_output<T: DeserializeOwned + Default>(
    name: &str,
    output: &Json,
) -> Result<T> {
    match output.decode::<Option<T>>() {
        Ok(value) => Ok(value.unwrap_or_default()),
        Err(error) => Err(error.with_context(format_args!("the output of `{name}`"))),
    }
}
