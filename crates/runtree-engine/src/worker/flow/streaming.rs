//! Executes a streaming flow, which dispatches the items of its inbox in batches as they arrive.

use std::{pin::pin, sync::Arc, time::Duration};

use runtree_core::{
    Code, Run, Status,
    flow::{DispatchBatches, FlowBatch, FlowPolicy, OnFailure},
    inbox::VersionedItem,
    lifecycle::NewRun,
    schema::{CATALOG_SHARD, InboxPartition},
};

use super::batch::{MAX_BATCH_BYTES, build_batch_request};
use crate::{
    Result,
    reader::inbox,
    retry::retry_indefinitely,
    services::submitter::split_by_size,
    trace,
    worker::{
        attempt::Attempt,
        wait_state::{WaitKind, WakeOn},
    },
};

/// Bounds the size of one commit.
const MAX_ITEMS_PER_COMMIT: usize = 4_000;
/// How often the inbox is polled, in case a notification was lost.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Holds no slot. It returns only when the attempt ends, or at a failure that stops the flow.
pub(super) async fn run_streaming_flow(
    attempt: &Arc<Attempt>,
    inbox: &str,
    policy: FlowPolicy,
) -> Result<!> {
    let engine = attempt.engine();
    let flow_run = &attempt.run;
    let mut inbox_subscription =
        engine.notifications.subscribe_to_topic(InboxPartition::Pending.derive_id(inbox));
    let mut in_flight_ids =
        flow_run.as_flow().map(|flow| flow.in_flight_run_ids.clone()).unwrap_or_default();
    let dispatch_loop = async {
        loop {
            inbox_subscription.mark_seen();
            let (mut watch, ended_ids) =
                retry_indefinitely(|| engine.watch_existing_runs(in_flight_ids.clone())).await?;
            if policy.on_failure == OnFailure::Stop
                && watch.list_ended_runs().any(|batch_run| has_failures(batch_run))
            {
                return Err(Code::CallFailed.with_message(format!(
                    "an item failed; `runtree inbox list {inbox} --aside` shows it"
                )));
            }
            let max_batch_count = policy.parallel.saturating_sub(watch.list_open_ids().count());
            let max_item_count =
                (max_batch_count * policy.assignment_size).min(MAX_ITEMS_PER_COMMIT);
            let scan = inbox::build_partition_scan(InboxPartition::Pending, inbox, max_item_count);
            let items = retry_indefinitely(|| async {
                let mut entries = engine.reader.scan_index(&scan).await?;
                engine.reader.read_item_page(&mut entries).await
            })
            .await?;
            if items.is_empty() {
                let interval = engine.config.get_poll_interval(POLL_INTERVAL);
                tokio::select! {
                    biased;
                    () = inbox_subscription.wait_for_notification(interval),
                        if max_batch_count > 0 => {}
                    _ = watch.wait_for_next() => {}
                }
                continue;
            }
            let batches =
                build_batches(attempt, inbox, items, max_batch_count, policy.on_failure).await?;
            let command = DispatchBatches {
                flow_id: flow_run.id,
                attempt: flow_run.attempt,
                ended_run_ids: ended_ids,
                batches,
            };
            if let Some(current_ids) =
                engine.committer.commit_command(CATALOG_SHARD, command).await?
            {
                in_flight_ids = current_ids;
            } else {
                // The commit may have been applied, and its response lost.
                let stored_run = retry_indefinitely(|| engine.reader.read_run(flow_run.id)).await?;
                if let Some(flow) = stored_run.as_flow() {
                    in_flight_ids.clone_from(&flow.in_flight_run_ids);
                }
            }
        }
    };
    let (wait_guard, _) = attempt.begin_wait(WaitKind::DeadlockFree, None, WakeOn::default())?;
    wait_guard.run_wait(pin!(dispatch_loop)).await
}

fn has_failures(batch_run: &Run) -> bool {
    batch_run.status != Status::Succeeded
        || batch_run.progress.is_some_and(|progress| progress.failed > Some(0))
}

/// Spreads `items` over as many as `max_batch_count` batches, to limit head-of-line blocking.
async fn build_batches(
    attempt: &Arc<Attempt>,
    inbox: &str,
    items: Vec<VersionedItem>,
    max_batch_count: usize,
    on_failure: OnFailure,
) -> Result<Vec<(NewRun, Vec<VersionedItem>)>> {
    let flow_run = &attempt.run;
    // With this minimum size for an item, the byte limit also limits a batch's item count.
    let items_per_batch = items.len().div_ceil(max_batch_count);
    let min_item_bytes = MAX_BATCH_BYTES.div_ceil(items_per_batch);
    let chunks = split_by_size(items, MAX_BATCH_BYTES, |versioned| {
        versioned.item.value.as_str().len().max(min_item_bytes)
    });
    let mut batches = Vec::new();
    for chunk in chunks.take(max_batch_count).collect::<Vec<_>>() {
        let items = chunk.iter().map(|versioned| versioned.item.value.clone()).collect();
        let mut request = build_batch_request(
            &FlowBatch { items, on_failure, inbox: Some(inbox.into()) },
            flow_run,
        )?;
        request.scope = Some(flow_run.get_scope().into());
        let mut runs =
            retry_indefinitely(|| attempt.session.worker.submitter.build_runs(&request)).await?;
        runs[0].id = attempt.engine().ids.generate_id().with_shard(CATALOG_SHARD);
        drop(trace::start_send_spans(&mut runs, attempt.get_trace().as_ref(), "start", true));
        batches.push((runs.remove(0), chunk));
    }
    Ok(batches)
}
