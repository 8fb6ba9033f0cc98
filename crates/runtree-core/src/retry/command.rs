//! Creates the root of a retry.

use crate::{
    item_set::retain_item_set,
    lifecycle::{
        CallState, NewRun, append_child, end_run, inherit_results, initialize_run, mark_retried,
        schedule_run, store_output,
    },
    schema::{AdmissionState, ChildOrigin, ChildRef, FlowRole, Run, RunMetadata},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{ChildKind, Code, Id, Json, Millis, Problem, Status, string_enum},
};

string_enum! {
    /// What a retry does with the results of the run that it retries.
    RetryMode {
        /// Reuse everything that succeeded, even where that may be unsafe.
        KeepResults = "keep_results",
        /// Reuse nothing.
        FromStart = "from_start",
    }
}

/// Creates the retry of an ended run. The output is its id, also if it already exists.
pub struct RetryRun {
    pub original_id: Id,
    pub input: Json,
    pub reuses_results: bool,
    /// The mode is [`RetryMode::KeepResults`].
    pub is_reuse_forced: bool,
    /// The output of an original whose code must not execute again. The retry ends with it at once.
    pub output: Option<Json>,
    /// The retries of failed descendants that no code will request, to be listed as children.
    pub descendant_retry_ids: Vec<Id>,
    /// The roots of the run trees from which results may be reused.
    pub source_root_ids: Vec<Id>,
}

pub(super) fn check_ended(run: &Run) -> Result<(), Problem> {
    if run.status.is_final() {
        return Ok(());
    }
    Err(Code::WrongStatus.with_message(format!(
        "run {} is {}; only a run that has ended can be retried",
        run.id, run.status
    )))
}

/// A second retry would repeat the work of the deleted one.
pub fn build_deleted_retry_error(original_id: Id, retry_id: Id) -> Problem {
    Code::WrongStatus.with_message(format!(
        "run {original_id} was already retried as {retry_id}, which retention has deleted; to \
         execute it again, submit a new run"
    ))
}

impl RetryRun {
    fn check_sources(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let mut is_intact = true;
        for root_id in &self.source_root_ids {
            is_intact &=
                tx.read_run(*root_id).is_some_and(|root| !root.metadata().is_partly_deleted);
        }
        if is_intact {
            return Ok(());
        }
        Err(Code::WrongStatus.with_message(format!(
            "retention is deleting results of run {}, so it can be retried only from the start",
            self.original_id
        )))
    }

    fn retain_sources(&self, tx: &mut Transaction, retry_id: Id) {
        for root_id in &self.source_root_ids {
            let Some(root) = tx.read_run(*root_id) else { continue };
            let mut root = Run::clone(&root);
            let metadata = root.metadata_mut();
            metadata.dependent_count += 1;
            metadata.retained_for = Some(retry_id);
            tx.write_run(root);
        }
    }

    fn create_retry(&self, tx: &mut Transaction, original: &Run, retry_id: Id) {
        let new_run = NewRun::new(retry_id, original.activity.clone(), self.input.clone());
        let mut run = new_run.create_record(tx);
        // The retry refers to the same parent, whose record a compensating activity needs to read.
        run.parent = original.parent;
        run.retry_of = Some(original.id);
        run.key = original.key.clone();
        run.is_high_priority = original.is_high_priority;
        run.timeout_ms = original.timeout_ms;
        run.trace = original.trace.clone();
        run.metadata = build_retry_metadata(original.metadata(), tx.now()).into_optional_box();
        if self.reuses_results {
            inherit_results(tx, &mut run, original);
            run.metadata_mut().is_reuse_forced = self.is_reuse_forced;
        }
        for id in self.descendant_retry_ids.iter().copied() {
            let origin = ChildOrigin::Retried;
            let child = ChildRef { id, kind: ChildKind::Start, is_detached: false, origin };
            append_child(tx, &mut run, child);
        }
        if let Some(output) = &self.output {
            store_output(tx, &mut run, output);
            run.progress = original.progress;
            retain_item_set(tx, &mut run);
            end_run(tx, run, Status::Succeeded, CallState::Complete);
        } else {
            initialize_run(tx, &mut run);
            schedule_run(tx, &mut run, 0);
            tx.write_run(run);
        }
    }
}

impl Command for RetryRun {
    type Output = Id;

    fn apply(&self, tx: &mut Transaction) -> Result<Id, Problem> {
        let original = tx.read_existing_run(self.original_id)?;
        check_ended(&original)?;
        if let Some(retry_id) = original.metadata().retried_as {
            return tx
                .read_run(retry_id)
                .map(|_| retry_id)
                .ok_or_else(|| build_deleted_retry_error(original.id, retry_id));
        }
        self.check_sources(tx)?;
        let retry_id = original.id.derive_retry_id();
        self.create_retry(tx, &original, retry_id);
        mark_retried(tx, &original, retry_id);
        self.retain_sources(tx, retry_id);
        Ok(retry_id)
    }

    fn estimate_size_bytes(&self) -> usize {
        let output_bytes = self.output.as_ref().map_or(0, |output| output.as_str().len());
        (1 + self.source_root_ids.len()) * RUN_OVERHEAD_BYTES
            + self.input.as_str().len()
            + output_bytes
    }
}

/// Copies the metadata that a retry shares with the `original`. It rejoins wait queues at the back.
fn build_retry_metadata(original: &RunMetadata, now: Millis) -> RunMetadata {
    let admission = original.admission.map(|admission| {
        let sequence_number = AdmissionState::get_first_sequence_number(now);
        AdmissionState::new(admission.limit_key, admission.has_rate_limit, sequence_number)
    });
    RunMetadata {
        scope: original.scope.clone(),
        is_manual: original.is_manual,
        admission,
        flow_role: original.flow_role.clone().and_then(FlowRole::into_retry_role),
        trigger_origin: original.trigger_origin.clone(),
        ..RunMetadata::default()
    }
}
