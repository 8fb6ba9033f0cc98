//! Briefly delays the message of a single awaited run.
//!
//! An idle worker claims such a run directly from the commit notification. If the run ends within
//! the delay, its message is never published, and so does not compete with the run for disk I/O.

use std::{sync::Arc, time::Duration};

use runtree_core::{
    outbox::RemoveOutboxEntry,
    schema::{OutboxEntry, Queue, RunBatchMessage},
};

use super::{effects::EffectRunner, shard::ShardCommitter};
use crate::notification::watch::RunWatch;

/// Long enough for a short run to be claimed and to end. It is also the latency added to a run that
/// no worker claims directly.
const PUBLISH_DELAY: Duration = Duration::from_millis(2);

/// Publishes `message`, whose only run was also sent in the commit notification, unless that run
/// ends within [`PUBLISH_DELAY`].
pub(super) fn publish_after_delay(
    runner: &Arc<EffectRunner>,
    committer: &ShardCommitter,
    queue: Queue,
    message: RunBatchMessage,
) {
    let outbox_entry = message.outbox_entries.first().and_then(|entry| OutboxEntry::decode(entry));
    let outbox_entry = outbox_entry
        .filter(|outbox_entry| runner.notifications.is_only_watched_run(outbox_entry.runs[0].0));
    let Some(outbox_entry) =
        outbox_entry.filter(|_| runner.publish_delay_backoff.lock().should_linger())
    else {
        runner.publisher.publish(queue, message);
        return;
    };
    let mut watch = RunWatch::new(&runner.notifications, vec![outbox_entry.runs[0].0]);
    let task_runner = runner.clone();
    let committer = committer.clone();
    runner.publisher.publish_if(queue, message, async move {
        let timed_out =
            !matches!(tokio::time::timeout(PUBLISH_DELAY, watch.wait_for_all()).await, Ok(Ok(())));
        task_runner.publish_delay_backoff.lock().record_result(timed_out);
        if !timed_out {
            committer.enqueue_command(RemoveOutboxEntry {
                outbox_entry,
                should_republish_pending: task_runner.may_lose_commits,
            });
        }
        timed_out
    });
}
