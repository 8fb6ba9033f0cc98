//! Executes a flow's own run: it calls the `before` hook, and then a batch for each group of items.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use runtree_core::{
    Code, FlowRun, Json, Progress,
    flow::{FlowBatch, FlowInput, FlowPolicy, OnFailure, merge_options},
    lifecycle::AttemptUpdate,
    schema::names::child_key::{BATCH_PREFIX, BEFORE_HOOK},
};
use serde::Deserialize;

use super::{
    batch::build_batch_request,
    calls::{HookInput, build_call_request, call_hook, decode_hook_output},
    items::{ItemReader, PageCursor},
    streaming::run_streaming_flow,
};
use crate::{Result, services::submitter::SubmitRequest, view::RunId, worker::attempt::Attempt};

pub(super) enum FlowOutcome {
    Completed(Progress),
    /// The `before` hook returned `skip`.
    Skipped,
}

/// The field names are part of the public API.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct BeforeHookOutput {
    options: Option<Json>,
    skip: bool,
}

pub(super) async fn execute_flow(
    attempt: &Arc<Attempt>,
    flow: &FlowRun,
    input: FlowInput,
) -> Result<FlowOutcome> {
    let plan = &flow.plan;
    if let Some(item) = input.single {
        let result = attempt
            .clone()
            .call_children(build_call_request(attempt, &plan.each, item).await?)
            .await;
        let progress = Progress::new(result.is_ok().into(), 1, Some(result.is_err().into()));
        attempt.set_progress(progress);
        return result.map(|_| FlowOutcome::Completed(progress));
    }
    let mut options = plan.options.clone();
    if let Some(hook_name) = &plan.before {
        let hook_input =
            HookInput { run: RunId::new(attempt.run.id), options: &options, cursor: None };
        let hook_output: BeforeHookOutput = decode_hook_output(
            hook_name,
            &call_hook(attempt, hook_name, BEFORE_HOOK.into(), hook_input).await?,
        )?;
        options = merge_options(&options, hook_output.options.as_ref())?;
        attempt.send_update(AttemptUpdate::FinalOptions(options.clone()));
        if hook_output.skip {
            return Ok(FlowOutcome::Skipped);
        }
    }

    if let Some(inbox) = &plan.inbox {
        let Err(error) = Box::pin(run_streaming_flow(attempt, inbox, options.decode()?)).await;
        return Err(error);
    }
    let FlowPolicy { assignment_size: batch_size, parallel, on_failure } = options.decode()?;
    let cursor = match (&input.items, &input.stored, &plan.source) {
        (None, Some(_), _) => PageCursor::open_item_set(attempt, flow.item_set_id).await?,
        (None, None, Some(source)) => {
            PageCursor::Source { name: source.clone(), page_number: 1, cursor: Json::null() }
        }
        _ => PageCursor::Exhausted,
    };
    let reader = ItemReader::new(attempt.clone(), options, cursor, input.items.unwrap_or_default());
    reader.report_total(input.stored.map_or(0, |stored| stored.count));
    let batch_calls =
        stream::try_unfold((reader, 1), move |(mut reader, batch_number)| async move {
            let items = reader.read_batch(batch_size).await?;
            if items.is_empty() {
                return Ok(None);
            }
            let batch = FlowBatch { items, on_failure, inbox: None };
            let call = call_batch(reader.attempt.clone(), batch_number, batch).boxed();
            Ok(Some((call, (reader, batch_number + 1))))
        });
    let mut batch_results = batch_calls.try_buffer_unordered(parallel).boxed();
    let mut succeeded_count = 0;
    let mut failed_count = 0;
    while (failed_count == 0 || on_failure != OnFailure::Stop)
        && let Some(progress) = batch_results.try_next().await?
    {
        succeeded_count += progress.done;
        failed_count += progress.failed.unwrap_or(0);
    }
    let total_count = succeeded_count + failed_count;
    if failed_count > 0 && on_failure != OnFailure::Ignore {
        return Err(Code::CallFailed.with_message(format!(
            "{failed_count} of {total_count} items failed; `runtree flow failed {}` lists them",
            attempt.run.id
        )));
    }
    Ok(FlowOutcome::Completed(Progress::new(succeeded_count, total_count, Some(failed_count))))
}

/// Calls `batch` as a child of the flow, and returns its item counts. `batch_number` starts at 1.
async fn call_batch(
    attempt: Arc<Attempt>,
    batch_number: u64,
    batch: FlowBatch,
) -> Result<Progress> {
    let request = SubmitRequest {
        // The key is stored, and identifies the batch across attempts.
        key: Some(format!("{BATCH_PREFIX}{batch_number}")),
        ..build_batch_request(&batch, &attempt.run)?
    };
    attempt.call_children(request).await?[0].decode_output()
}
