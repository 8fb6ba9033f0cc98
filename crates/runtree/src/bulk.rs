//! Bulk cancellation and retry, in two steps: select the runs, then execute an operation on their
//! ids. A caller can ask for confirmation between the steps.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, stream};
use runtree_core::{Code, Problem, Status, retry::RetryMode};
use runtree_engine::view::{Run, RunId};

use crate::{
    client::Client,
    inspect::{Cursor, Filter},
};

/// The maximum number of runs in one bulk operation.
const MAX_BULK_RUN_COUNT: usize = 1_000;
/// The number of runs that are cancelled or retried concurrently.
const MAX_CONCURRENT_OPERATIONS: usize = 64;

/// The action for which runs are selected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BulkAction {
    /// Cancel runs that have not ended.
    Cancel,
    /// Retry runs that have ended.
    Retry,
}

impl BulkAction {
    fn is_applicable_to(self, run: &Run) -> bool {
        match self {
            Self::Cancel => !run.status.is_final(),
            Self::Retry => run.status.is_final(),
        }
    }
}

/// The runs to which a [`BulkAction`] would apply.
#[derive(Clone, Debug)]
pub struct BulkSelection {
    /// The selected runs, at most 1,000.
    pub runs: Vec<Run>,
    /// The number of matching runs that [`select_matching_runs`] excluded.
    pub excluded_count: usize,
    /// The cursor at which to continue the search, if older runs may match too.
    pub next_cursor: Option<Cursor>,
}

/// Selects the run `id`, or no run if its status does not allow `action`.
pub async fn select_single_run(
    client: &Client,
    action: BulkAction,
    id: RunId,
) -> Result<BulkSelection, Problem> {
    let run = client.show(id).await?;
    let runs = if action.is_applicable_to(&run) { vec![run] } else { Vec::new() };

    Ok(BulkSelection { runs, excluded_count: 0, next_cursor: None })
}

/// Selects one page of the runs that match `filter` and whose status allows `action`.
///
/// - A retry excludes a run that was already retried, and a run that has a matching ancestor at
///   any depth, because the retry of that ancestor covers it.
/// - A cancellation excludes the deferred children of a matching parent. Their `when` conditions
///   decide whether they run, and one may be the compensation for this cancellation.
pub async fn select_matching_runs(
    client: &Client,
    action: BulkAction,
    filter: &Filter,
) -> Result<BulkSelection, Problem> {
    let page = client.inspect().search_runs(filter.clone(), MAX_BULK_RUN_COUNT).await?;
    let mut runs = page.runs;
    runs.retain(|run| action.is_applicable_to(run));
    let matching_count = runs.len();

    let ancestors = read_ancestors(client, action, filter, &runs).await?;
    runs.retain(|run| !is_excluded(run, action, &ancestors));
    Ok(BulkSelection {
        excluded_count: matching_count - runs.len(),
        runs,
        next_cursor: page.next_cursor,
    })
}

struct Ancestor {
    /// The result of [`get_covering_parent_id`].
    parent_id: Option<RunId>,
    is_match: bool,
}

/// Returns the parent of `run`, if applying `action` to that parent also covers `run`.
fn get_covering_parent_id(run: &Run, action: BulkAction) -> Option<RunId> {
    run.parent.filter(|_| match action {
        // A child that has a retry is represented by that retry.
        BulkAction::Retry => run.is_created_by_parent_attempt || run.retry_of.is_some(),
        BulkAction::Cancel => run.status == Status::Deferred,
    })
}

/// Reads the ancestors of `runs` by id, one level at a time, since they can be on another page.
async fn read_ancestors(
    client: &Client,
    action: BulkAction,
    filter: &Filter,
    runs: &[Run],
) -> Result<HashMap<RunId, Ancestor>, Problem> {
    let mut ancestors = HashMap::new();
    let mut unread_ids: HashSet<_> =
        runs.iter().filter_map(|run| get_covering_parent_id(run, action)).collect();
    while !unread_ids.is_empty() {
        for run in client.inspect().get_run_summaries(std::mem::take(&mut unread_ids)).await? {
            let is_match = action.is_applicable_to(&run) && filter.matches(&run);
            let parent_id = get_covering_parent_id(&run, action)
                .filter(|_| action == BulkAction::Retry && !is_match);
            unread_ids.extend(parent_id);
            ancestors.insert(run.id, Ancestor { parent_id, is_match });
        }
        unread_ids.retain(|id| !ancestors.contains_key(id));
    }
    Ok(ancestors)
}

fn is_excluded(run: &Run, action: BulkAction, ancestors: &HashMap<RunId, Ancestor>) -> bool {
    let parent = get_covering_parent_id(run, action).and_then(|id| ancestors.get(&id));
    let mut chain = std::iter::successors(parent, |ancestor| ancestors.get(&ancestor.parent_id?));
    (action == BulkAction::Retry && run.retried_as.is_some())
        || chain.any(|ancestor| ancestor.is_match)
}

/// What [`execute_bulk_operation`] does to each run. Repeating it creates no second retry.
#[derive(Clone, Copy, Debug)]
pub enum BulkOperation {
    /// Cancels the run, as [`Client::cancel`] does.
    Cancel,
    /// Retries the run with this mode, as [`Client::retry`] does.
    Retry(Option<RetryMode>),
}

/// The result of [`execute_bulk_operation`]. Each list is in the order of the given ids.
#[derive(Clone, Debug, Default)]
pub struct BulkOutcome {
    /// For each successful operation, the id of the cancelled run or of the new run.
    pub run_ids: Vec<RunId>,
    /// The error of each failed operation.
    pub errors: Vec<Problem>,
    /// The runs whose retry failed with [`Code::RetryModeRequired`].
    pub mode_required_ids: Vec<RunId>,
}

/// Applies `operation` to each of `run_ids`. A failure for one run does not affect the others.
///
/// # Errors
///
/// [`Code::OverLimit`] if there are more than 1,000 `run_ids`. No run is changed in that case.
pub async fn execute_bulk_operation(
    client: &Client,
    operation: BulkOperation,
    run_ids: Vec<RunId>,
) -> Result<BulkOutcome, Problem> {
    if run_ids.len() > MAX_BULK_RUN_COUNT {
        return Err(Code::OverLimit.with_message(format!(
            "a bulk operation must have at most {MAX_BULK_RUN_COUNT} runs, got {}",
            run_ids.len()
        )));
    }
    let mut results = stream::iter(run_ids)
        .map(|id| async move { (id, execute_for_run(client, operation, id).await) })
        .buffered(MAX_CONCURRENT_OPERATIONS);
    let mut outcome = BulkOutcome::default();
    while let Some((requested_id, result)) = results.next().await {
        match result {
            Ok(id) => outcome.run_ids.push(id),
            Err(error) => {
                if error.code() == Code::RetryModeRequired {
                    outcome.mode_required_ids.push(requested_id);
                }
                outcome.errors.push(error);
            }
        }
    }
    Ok(outcome)
}

async fn execute_for_run(
    client: &Client,
    operation: BulkOperation,
    id: RunId,
) -> Result<RunId, Problem> {
    match operation {
        BulkOperation::Cancel => Ok(client.cancel(id).await?.id),
        BulkOperation::Retry(mode) => client.retry(id).mode(mode).await,
    }
}
