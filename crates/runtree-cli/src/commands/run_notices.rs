//! Tells the user of `runtree run` what a run needs from them, if no live view shows it.

use std::{collections::HashSet, time::Duration};

use runtree::{Client, PendingReason, Problem, RunId};

use crate::{escape::escape_text, output};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Prints each notice about one run tree once, on stderr.
#[derive(Default)]
pub(super) struct RunNotices {
    printed_notices: HashSet<String>,
}

impl RunNotices {
    /// Polls the run tree until the future is dropped.
    pub async fn print_continuously(&mut self, client: &Client, root_id: RunId) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // After an outage, a later poll finds the same notices.
            for notice in list_notices(client, root_id).await.unwrap_or_default() {
                if self.printed_notices.insert(notice.clone()) {
                    output::print_notice(escape_text(&notice));
                }
            }
        }
    }
}

/// Describes each signal that the root waits for, and each replay mismatch in its tree.
async fn list_notices(client: &Client, root_id: RunId) -> Result<Vec<String>, Problem> {
    let inspector = client.inspect();
    let roots = inspector.get_run_summaries([root_id]).await?;
    let signal_names =
        roots.into_iter().filter_map(|run| run.waiting_for).flat_map(|wait| wait.signals);
    let mut notices = Vec::from_iter(
        signal_names.map(|name| format!("run {root_id} is waiting for the signal `{name}`")),
    );
    // A large tree is slow to read, and the counters show whether any run is blocked.
    if inspector.get_activity_stats().await?.values().all(|stats| stats.blocked_count == 0) {
        return Ok(notices);
    }
    let root = inspector.get_tree_summary(root_id).await?;
    let mut unvisited_trees = vec![&root];
    while let Some(tree) = unvisited_trees.pop() {
        if tree.run.awaits == Some(PendingReason::ReplayMismatch)
            && let Some(failure) = &tree.run.error
        {
            let run_id = tree.run.id;
            notices
                .push(format!("run {run_id} is blocked by a replay mismatch: {}", failure.message));
        }
        unvisited_trees.extend(&tree.children);
    }
    Ok(notices)
}
