//! Waits for runs, and sleeps.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use runtree::{Client, Code, HumanDuration, Outcome, Problem, RunId};

use super::{Caller, convert_error};
use crate::protocol::{
    OperationResult, RunOutcome, SleepRequest, WaitAllRequest, WaitRequest, encode_value,
};

/// The lower bound of a client's wait timeout, so that even a timeout of 0 reads the runs once.
const MIN_CLIENT_WAIT_TIMEOUT: Duration = Duration::from_millis(100);

impl Caller<'_> {
    pub(super) async fn wait_for_runs(self, request: WaitAllRequest) -> OperationResult {
        let WaitRequest { ids, timeout } = request.wait;
        let run_ids = ids.iter().copied();
        let outcomes = match (self, timeout) {
            (Self::Client(client), _) => {
                run_with_timeout(timeout, client.wait_all(run_ids)).await?
            }
            (Self::Run(context), None) => context.wait_all(run_ids).await.map_err(convert_error)?,
            (Self::Run(context), Some(timeout)) => context
                .wait_all_timeout(run_ids, timeout.0)
                .await
                .map_err(convert_error)?
                .ok_or_else(|| create_timeout_error(timeout))?,
        };
        if !request.returns_outcomes {
            return encode_value(Vec::from_iter(outcomes.iter().map(Outcome::status)));
        }
        let outcomes = ids.into_iter().zip(outcomes);
        encode_value(Vec::from_iter(outcomes.map(|(id, outcome)| RunOutcome::new(id, outcome))))
    }

    pub(super) async fn wait_for_any_run(self, request: WaitRequest) -> OperationResult {
        let WaitRequest { ids, timeout } = request;
        let (run_id, outcome) = match (self, timeout) {
            (Self::Client(client), _) => {
                let run_id = run_with_timeout(timeout, wait_for_first_end(client, &ids)).await?;
                let run_id = find_earliest_end(client, &ids).await?.unwrap_or(run_id);
                (run_id, client.wait(run_id).await?)
            }
            (Self::Run(context), None) => context.wait_any(ids).await.map_err(convert_error)?,
            (Self::Run(context), Some(timeout)) => context
                .wait_any_timeout(ids, timeout.0)
                .await
                .map_err(convert_error)?
                .ok_or_else(|| create_timeout_error(timeout))?,
        };
        encode_value(RunOutcome::new(run_id, outcome))
    }

    pub(super) async fn sleep(self, request: SleepRequest) -> OperationResult {
        let context = self.require_context("sleep")?;
        let result = match (request.duration, request.until) {
            (Some(HumanDuration(duration)), None) => context.sleep(duration).await,
            (None, Some(deadline)) => context.sleep_until(deadline).await,
            _ => {
                let message = "sleep needs exactly one of `duration` and `until`";
                return Err(Code::InvalidInput.with_message(message));
            }
        };
        encode_value(result.map_err(convert_error)?)
    }
}

fn create_timeout_error(timeout: HumanDuration) -> Problem {
    Code::Unreachable.with_message(format!("still waiting after {timeout}"))
}

/// Awaits a client's `wait`, for at most `timeout`.
async fn run_with_timeout<T>(
    timeout: Option<HumanDuration>,
    wait: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    let Some(timeout) = timeout else { return wait.await };
    tokio::time::timeout(timeout.0.max(MIN_CLIENT_WAIT_TIMEOUT), wait)
        .await
        .map_err(|_| create_timeout_error(timeout))?
}

/// Returns the id of any of `run_ids` that has ended, once there is one.
async fn wait_for_first_end(client: &Client, run_ids: &[RunId]) -> Result<RunId, Problem> {
    let wait_for_run = |run_id: RunId| async move { client.wait(run_id).await.map(|_| run_id) };
    let mut waits: FuturesUnordered<_> = run_ids.iter().copied().map(wait_for_run).collect();
    waits.next().await.unwrap_or_else(|| {
        Err(Code::InvalidInput.with_message("wait_any needs at least 1 run, got 0"))
    })
}

/// Returns the one of `run_ids` that ended first, so that the result of a wait does not depend on
/// the order of its reads. It fails if one of them is unknown.
async fn find_earliest_end(client: &Client, run_ids: &[RunId]) -> Result<Option<RunId>, Problem> {
    let runs = client.inspect().get_run_summaries(run_ids.iter().copied()).await?;
    let existing_ids: HashSet<_> = runs.iter().map(|run| run.id).collect();
    // An id without a run is valid if it is that of an inbox item, which only a wait can tell.
    let missing_ids = run_ids.iter().copied().filter(|run_id| !existing_ids.contains(run_id));
    if let Ok(result) =
        tokio::time::timeout(MIN_CLIENT_WAIT_TIMEOUT, client.wait_all(missing_ids)).await
    {
        result?;
    }
    let ended_runs = runs.iter().filter(|run| run.status.is_final());
    Ok(ended_runs.min_by_key(|run| run.ended_at).map(|run| run.id))
}
