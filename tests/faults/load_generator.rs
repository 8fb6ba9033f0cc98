//! Submits run trees of the mixed workload at a constant rate. Like a production client, it uses
//! idempotency keys and retries each request until it gets a response.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use runtree::{Code, Problem, RunId};
use runtree_tests::{
    EVENT_LOG_FILE, TEST_TIMEOUT, TestEnvironment,
    mixed_workload::{Event, MIXED_ACTIVITY, Task, TaskKind},
    wait_until,
};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::audit::{AuditReport, audit_runs};

/// Bounds the backlog that accumulates during an outage.
const MAX_UNFINISHED_TREES: usize = 2_000;
/// With `TREES_PER_INTERVAL`, gives a rate of 250 run trees a second.
const SUBMIT_INTERVAL: Duration = Duration::from_millis(20);
const TREES_PER_INTERVAL: usize = 5;
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct LoadGenerator<'a> {
    env: &'a TestEnvironment,
    finished_tree_count: AtomicUsize,
    /// Number of requests that failed with `TableFull`.
    pub store_full_count: AtomicUsize,
    /// Number of requests that failed with `Unreachable`.
    pub unreachable_count: AtomicUsize,
}

impl<'a> LoadGenerator<'a> {
    pub fn new(env: &'a TestEnvironment) -> Self {
        Self {
            env,
            finished_tree_count: 0.into(),
            store_full_count: 0.into(),
            unreachable_count: 0.into(),
        }
    }

    /// Waits until 100 more run trees have finished.
    pub async fn wait_for_progress(&self) {
        let target_count = self.finished_tree_count.load(Relaxed) + 100;
        wait_until("100 more run trees have finished", async || {
            self.finished_tree_count.load(Relaxed) >= target_count
        })
        .await;
    }

    /// Submits run trees until `faults` has completed and at least `min_tree_count` are submitted.
    /// Then waits for them to finish, and audits them.
    pub async fn run_with_faults(
        &self,
        min_tree_count: usize,
        faults: impl Future<Output = ()>,
    ) -> AuditReport {
        let mut roots = Vec::new();
        let mut unfinished_trees = FuturesUnordered::new();
        let mut faults = Box::pin(faults.fuse());
        let mut have_faults_ended = false;
        let mut submit_timer = interval(SUBMIT_INTERVAL);
        submit_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !have_faults_ended || roots.len() < min_tree_count {
            tokio::select! {
                () = &mut faults => have_faults_ended = true,
                Some(()) = unfinished_trees.next() => {}
                _ = submit_timer.tick(), if unfinished_trees.len() < MAX_UNFINISHED_TREES => {
                    for _ in 0..TREES_PER_INTERVAL {
                        let root = build_root_task(roots.len());
                        roots.push(root.clone());
                        unfinished_trees.push(self.run_tree(root));
                    }
                }
                () = sleep(TEST_TIMEOUT), if have_faults_ended => break,
            }
        }
        // The audit reports the runs that are still unfinished after the timeout.
        let _ = timeout(TEST_TIMEOUT / 2, unfinished_trees.count()).await;
        audit_runs(self.env, &roots).await
    }

    async fn run_tree(&self, root: Task) {
        // A lost run counts as finished here. The audit reports it.
        self.submit_and_wait(root).await;
        self.finished_tree_count.fetch_add(1, Relaxed);
    }

    /// Returns `None` if the state store has lost the run.
    async fn submit_and_wait(&self, root: Task) -> Option<()> {
        let client = &self.env.client;
        let event_log_path = self.env.get_path(EVENT_LOG_FILE);
        let delay = Duration::from_millis(if root.kind == TaskKind::Leaf { 150 } else { 0 });
        let start_root = || client.start(MIXED_ACTIVITY, root.clone()).key(&root.name).delay(delay);
        let root_id: RunId<u32> = self.retry_request(start_root).await?;
        if root.kind == TaskKind::Hang {
            for (child, condition) in root.build_children() {
                let queue_child = || {
                    let request = client.queue(MIXED_ACTIVITY, child.clone(), root_id);
                    request.when(condition.unwrap()).key(&child.name)
                };
                self.retry_request(queue_child).await?;
            }
            sleep(Duration::from_millis(50)).await;
            Event::AttemptReturned { task_name: root.name.clone(), attempt: None }
                .append_to(&event_log_path);
            self.retry_request(|| client.cancel(root_id)).await?;
        }
        let outcome = self.retry_request(|| client.wait(root_id)).await?;
        Event::from_outcome(&root, &outcome).append_to(&event_log_path);
        self.retry_request(|| client.wait_family(root_id)).await?;
        Some(())
    }

    /// Retries `send_request` after transient errors. Returns `None` if the run is unknown.
    async fn retry_request<T, F: IntoFuture<Output = Result<T, Problem>>>(
        &self,
        send_request: impl Fn() -> F,
    ) -> Option<T> {
        loop {
            let error = match send_request().await {
                Ok(response) => return Some(response),
                Err(error) => error,
            };
            let error_counter = match error.code() {
                Code::UnknownRun => return None,
                Code::TableFull => &self.store_full_count,
                Code::Unreachable => &self.unreachable_count,
                _ => panic!("{error}"),
            };
            error_counter.fetch_add(1, Relaxed);
            sleep(RETRY_DELAY).await;
        }
    }
}

/// The resulting run trees have four runs on average.
fn build_root_task(index: usize) -> Task {
    use TaskKind::*;
    let common_kinds = [Leaf, FanOut, Call, Succeed, Fail, FailFirstAttempt, FanOut];
    let kind = match index % 50 {
        0 => Slow,
        1 => Hang,
        _ => common_kinds[index % common_kinds.len()],
    };
    Task { name: index.to_string(), kind }
}
