//! Executes the built-in runs of a flow.
//!
//! A flow's run calls its `before` hook and then its batches, and each batch calls the activity for
//! its items in order. A new attempt of either replays those calls, and so skips the completed
//! ones.

mod batch;
mod calls;
mod dead_letter;
mod driver;
mod items;
mod streaming;

use std::sync::Arc;

use runtree_core::{FlowRole, Json, flow::FlowInput, lifecycle::AttemptOutcome};

use self::driver::FlowOutcome;
use super::attempt::Attempt;
use crate::Result;

/// Executes an attempt of a flow, of a batch, or of a batch's cleanup, according to its run's role.
pub async fn execute_flow_role(attempt: &Arc<Attempt>, input: Json) -> Result<AttemptOutcome> {
    let progress = match &attempt.run.metadata().flow_role {
        Some(FlowRole::Flow(flow)) => {
            match driver::execute_flow(attempt, flow, FlowInput::parse(&input)?).await? {
                FlowOutcome::Completed(progress) => progress,
                FlowOutcome::Skipped => return Ok(AttemptOutcome::Skipped),
            }
        }
        Some(FlowRole::BatchCleanup { .. }) => {
            return dead_letter::dead_letter_unfinished_items(attempt)
                .await
                .map(AttemptOutcome::Succeeded);
        }
        _ => {
            batch::execute_batch(attempt, &attempt.run.get_routing_activity(), input.decode()?)
                .await?
        }
    };
    Json::encode(&progress).map(AttemptOutcome::Succeeded)
}
