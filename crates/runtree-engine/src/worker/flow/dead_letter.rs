//! Returns the unsuccessful items of a streaming flow to its inbox, as dead letters.

use std::sync::Arc;

use runtree_core::{
    ChildKind, Id, Json, Status,
    flow::{FlowBatch, OnFailure},
};

use crate::{
    Result, retry::retry_indefinitely, services::inboxes::PushRequest, worker::attempt::Attempt,
};

/// Executes a batch's cleanup run: it dead-letters the items that its parent, the batch, did not
/// finish. Returns their number.
pub(super) async fn dead_letter_unfinished_items(attempt: &Arc<Attempt>) -> Result<Json> {
    let reader = &attempt.engine().reader;
    let batch_id = attempt.run.parent.map(|parent_ref| parent_ref.id).unwrap_or_default();
    let batch_run = retry_indefinitely(|| reader.read_run(batch_id)).await?;
    let FlowBatch { items, on_failure, inbox } =
        retry_indefinitely(|| reader.read_input(&batch_run)).await?.decode()?;
    // A batch calls its items in order, so a call has the index of its item.
    let child_refs = retry_indefinitely(|| reader.read_child_refs(&batch_run, 0)).await?;
    let call_ids: Vec<_> = child_refs
        .iter()
        .filter(|child| child.kind == ChildKind::Call)
        .map(|child| child.id)
        .collect();
    let calls = retry_indefinitely(|| reader.read_runs(&call_ids)).await?;
    let inbox = inbox.as_deref().unwrap_or_default();
    let reason = format!("its assignment, run {}, ended as {}", batch_run.id, batch_run.status);
    let mut dead_letter_count = 0;
    for (index, item) in items.into_iter().enumerate() {
        let call = calls.get(index).and_then(Option::as_ref);
        match call.map(|call| call.status) {
            Some(Status::Succeeded) => continue,
            Some(Status::Failed) if on_failure == OnFailure::Ignore => continue,
            _ => dead_letter_count += 1,
        }
        dead_letter_item(attempt, inbox, batch_run.id, index, item, &reason).await?;
    }
    Json::encode(&dead_letter_count)
}

/// Dead-letters `item` in `inbox`. It is idempotent, with a key of `batch_id` and `item_index`.
pub(super) async fn dead_letter_item(
    attempt: &Arc<Attempt>,
    inbox: &str,
    batch_id: Id,
    item_index: usize,
    item: Json,
    reason: &str,
) -> Result<()> {
    let request = PushRequest {
        key: Some(format!("{batch_id}/{}", item_index + 1)),
        reason: Some(reason.into()),
        ..PushRequest::new(inbox, item)
    };
    for result in attempt.session.worker.inboxes.push_each(vec![request]).await {
        result?;
    }
    Ok(())
}
