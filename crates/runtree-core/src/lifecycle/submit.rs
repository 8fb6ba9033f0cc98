//! Submits root runs idempotently.

use std::sync::Arc;

use super::NewRun;
use crate::{
    reply::add_reply_recipient,
    schema::{Record, RecordKind, Run},
    transaction::{Command, Transaction},
    types::{Code, Problem},
};

/// Submits roots atomically: a key conflict rejects all of them. The output has those that already
/// existed and have ended.
pub struct SubmitRuns(pub Vec<NewRun>);

impl Command for SubmitRuns {
    type Output = Vec<Arc<Run>>;

    const IS_CLOSED_LOOP: bool = true;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        for new_run in self.0.iter().filter(|new_run| new_run.key.is_some()) {
            check_duplicate(tx, new_run)?;
        }
        let mut ended_runs = Vec::new();
        for new_run in &self.0 {
            if let Some(run) = submit_run(tx, new_run)?
                && run.status.is_final()
            {
                ended_runs.push(run);
            }
        }
        Ok(ended_runs)
    }

    fn estimate_size_bytes(&self) -> usize {
        self.0.iter().map(NewRun::estimate_size_bytes).sum()
    }
}

/// Submits roots independently, with one result for each. A result is `None` if the run was deleted
/// and only its idempotency key remains.
pub struct SubmitEach(pub Vec<NewRun>);

impl Command for SubmitEach {
    type Output = Vec<Result<Option<Arc<Run>>, Problem>>;

    fn apply(&self, tx: &mut Transaction) -> Result<Self::Output, Problem> {
        Ok(self.0.iter().map(|new_run| submit_run(tx, new_run)).collect())
    }

    fn estimate_size_bytes(&self) -> usize {
        self.0.iter().map(NewRun::estimate_size_bytes).sum()
    }
}

/// Creates a root, or returns the existing one. Returns `None` if only its key remains.
fn submit_run(tx: &mut Transaction, new_run: &NewRun) -> Result<Option<Arc<Run>>, Problem> {
    if !check_duplicate(tx, new_run)? {
        return Ok(Some(new_run.create_root(tx)));
    }
    let Some(existing_run) = tx.read_run_expecting_absent(new_run.id) else { return Ok(None) };
    add_reply_recipient(tx, existing_run, new_run.reply_to.as_deref()).map(Some)
}

/// Returns whether `new_run` was submitted before. Fails if its key was used with another input.
fn check_duplicate(tx: &mut Transaction, new_run: &NewRun) -> Result<bool, Problem> {
    let existing_run = tx.read_run_expecting_absent(new_run.id);
    let Some(key) = &new_run.key else { return Ok(existing_run.is_some()) };
    tx.check_run_readable(new_run.id)?;
    let key_record = tx.read_expecting_absent(RecordKind::IdempotencyKey.to_key(new_run.id));
    let stored_digest = match (existing_run, key_record) {
        (Some(run), _) => run.key.as_ref().map(|key| key.input_digest),
        (None, Some(Record::IdempotencyKey(digest))) => Some(*digest),
        (None, _) => return Ok(false),
    };
    if !stored_digest.is_some_and(|digest| key.matches_digest(digest, &new_run.input)) {
        return Err(Code::KeyConflict.with_message(format!(
            "the key {:?} of `{}` belongs to run {}, which has another input",
            key.text, new_run.activity, new_run.id
        )));
    }
    Ok(true)
}
