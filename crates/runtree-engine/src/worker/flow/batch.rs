//! A batch of flow items, and its execution.

use std::sync::Arc;

use runtree_core::{
    Code, Definition, FlowRole, Json, Progress, Run,
    flow::{FlowBatch, OnFailure, get_batch_activity_name},
};

use super::{calls::build_call_request, dead_letter::dead_letter_item};
use crate::{
    Result,
    services::{catalog::ActivityTarget, submitter::SubmitRequest},
    worker::attempt::Attempt,
};

/// A batch gets no more items once it has this size, whatever its flow's `assignment_size` is.
pub(super) const MAX_BATCH_BYTES: usize = 512 << 10;

/// Builds the request for the run of `batch`, as a child of `flow`.
pub(super) fn build_batch_request(batch: &FlowBatch, flow: &Run) -> Result<SubmitRequest> {
    let definition = Definition::new(format!("/{}", get_batch_activity_name(&flow.activity)));
    let inputs = vec![Json::encode_envelope(batch)?];
    Ok(SubmitRequest {
        flow_role: Some(FlowRole::Batch { item_activity: flow.get_routing_activity() }.into()),
        skips_validation: true,
        ..SubmitRequest::new(ActivityTarget::Defined(definition), inputs, false)
    })
}

/// Calls `item_activity` for each item in order, and returns the item counts.
pub(super) async fn execute_batch(
    attempt: &Arc<Attempt>,
    item_activity: &str,
    FlowBatch { items, on_failure, inbox }: FlowBatch,
) -> Result<Progress> {
    let total_count = items.len() as u64;
    let mut succeeded_count = 0;
    let mut failed_count = 0;
    for (index, item) in items.into_iter().enumerate() {
        if failed_count > 0 && on_failure == OnFailure::Stop {
            let Some(inbox) = &inbox else { break };
            let reason = "its flow stopped at an earlier failure";
            dead_letter_item(attempt, inbox, attempt.run.id, index, item, reason).await?;
            continue;
        }
        let request = build_call_request(attempt, item_activity, item.clone()).await?;
        match attempt.clone().call_children(request).await {
            Ok(_) => succeeded_count += 1,
            Err(error) if error.code() == Code::CallFailed => {
                failed_count += 1;
                if let Some(inbox) = &inbox
                    && on_failure != OnFailure::Ignore
                {
                    let reason = error.to_string();
                    dead_letter_item(attempt, inbox, attempt.run.id, index, item, &reason).await?;
                }
            }
            Err(error) => return Err(error),
        }
        attempt.set_progress(Progress::new(succeeded_count, total_count, Some(failed_count)));
    }
    Ok(Progress::new(succeeded_count, total_count, Some(failed_count)))
}
