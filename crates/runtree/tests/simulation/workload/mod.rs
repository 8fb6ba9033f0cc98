//! The workload: activities that report their actions to the oracle, and the clients that submit,
//! signal, cancel, retry and resume their runs.

mod flows;
mod trees;
mod workflow;
mod workflow_activity;
mod workflow_client;

use std::{sync::Arc, time::Duration};

use futures_util::future::{OptionFuture, join, join_all};
use runtree::{Client, Code, Context, Inbox, MismatchDecision, RetryMode, RunId, Worker};
use tokio::time::sleep;

pub use self::{
    trees::Plan,
    workflow::{SignalValue, WORKFLOW_INBOX, Workflow},
};
use crate::{Simulation, generate_duration, process::Process, sample_bernoulli};

const MISMATCH_POLL_INTERVAL: Duration = Duration::from_millis(300);

async fn start_attempt(cx: &Context, process: &Process) {
    process.hang_if_killed().await;
    let killed = process.killed.clone();
    process.simulation.oracle.lock().record_attempt_start(cx.id(), cx.attempt(), killed);
}

pub fn build_worker(client: &Client, process: &Arc<Process>) -> Worker {
    let mut worker = Worker::new(client);
    for mut activity in trees::ACTIVITIES {
        if let Some(delay) = process.simulation.tree_suspend_after
            && activity.name() != "at-most-once"
        {
            activity = activity.suspend_after(delay);
        }
        worker = worker.register_with(activity, process.clone(), trees::execute_plan);
    }
    for activity in workflow::ACTIVITIES {
        worker =
            worker.register_with(activity, process.clone(), workflow_activity::execute_workflow);
    }
    worker
        .register_with(flows::ITEM, process.clone(), flows::execute_item)
        .register(flows::HOOK, async |_, _| Ok(()))
        .inbox(Inbox::new("in").rule("item % 2 == 1", "odd"))
        .inbox(Inbox::new("odd"))
        .inbox(Inbox::new("feed"))
        .inbox(Inbox::new(WORKFLOW_INBOX))
}

/// Submits the whole workload, and stops the parts of it that would never end.
pub async fn run_workload(simulation: &Arc<Simulation>) {
    tokio::spawn(resume_blocked_runs(simulation.clone()));
    let submit_workflows =
        |count| join_all((0..count).map(|_| workflow_client::submit_workflow(simulation)));
    if simulation.retention.is_some() {
        // The other clients expect to find their runs.
        submit_workflows(fastrand::usize(1..4)).await;
        return;
    }
    let run_trees = (0..fastrand::usize(1..5)).map(|_| trees::submit_run_tree(simulation));
    tokio::join!(
        biased;
        join_all(run_trees),
        submit_workflows(fastrand::usize(..3)),
        OptionFuture::from(sample_bernoulli(300).then(|| flows::submit_batch_flow(simulation))),
        OptionFuture::from(sample_bernoulli(300).then(|| flows::exercise_triggers(simulation))),
        OptionFuture::from(sample_bernoulli(200).then(|| flows::submit_streaming_flow(simulation))),
    );
}

/// Checks that the run `id` is stored, and cancels it with a probability of `per_mille` in 1,000.
async fn check_and_maybe_cancel(simulation: &Simulation, id: RunId, per_mille: u32) {
    simulation.oracle.lock().check_accepted(id);
    if sample_bernoulli(per_mille) {
        sleep(generate_duration(0..1_500)).await;
        let result = simulation.retry_until_response(async |client| client.cancel(id).await).await;
        simulation.oracle.lock().check_found(id, &result);
    }
}

/// Retries the ended run `id`, sometimes with two concurrent requests, and with `keep_results` if a
/// decision is required. Returns `None` if the retry is refused.
async fn retry_run(simulation: &Simulation, id: RunId, mode: Option<RetryMode>) -> Option<RunId> {
    let request_retry = async |mode| {
        simulation.oracle.lock().record_retry_request(id, mode);
        let retry = |client: Client| client.retry(id).mode(mode).into_future();
        let result = simulation.retry_until_response(retry).await;
        simulation.oracle.lock().check_retry_response(id, &result);
        result
    };
    let concurrent_request = OptionFuture::from(sample_bernoulli(400).then(|| request_retry(mode)));
    match join(request_retry(mode), concurrent_request).await {
        (Ok(retry_id), _) | (_, Some(Ok(retry_id))) => Some(retry_id),
        // With a deleted run, `keep_results` permits a repeated execution.
        (Err(error), _)
            if error.code() == Code::RetryModeRequired
                && !error.to_string().contains("deleted by retention") =>
        {
            request_retry(Some(RetryMode::KeepResults)).await.ok()
        }
        (Err(_), _) => None,
    }
}

/// Resumes each run that a replay mismatch has blocked, as an operator would.
async fn resume_blocked_runs(simulation: Arc<Simulation>) {
    loop {
        sleep(MISMATCH_POLL_INTERVAL).await;
        let Some(id) = simulation.oracle.lock().find_blocked_run() else { continue };
        let decision = match fastrand::u8(..5) {
            0 => None,
            // A plan's later attempts omit children, so the order identifies none of them.
            1 | 2 if simulation.oracle.lock().is_workflow(id) => {
                Some(MismatchDecision::MatchByOrder)
            }
            _ => Some(MismatchDecision::StartNew),
        };
        simulation.oracle.lock().record_resume_request(id, decision);
        let id: RunId = RunId::from_raw(id);
        simulation.try_once(async |client| client.resume(id, decision).await).await;
    }
}
