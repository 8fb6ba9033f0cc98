//! Deletes ended runs.

use crate::{
    item_set::release_item_set,
    journal::delete_journal,
    schema::{Index, Payload, Record, RecordKind, Run, encode_timed_entry},
    signal::delete_mailbox,
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Id, Problem, Status, limits::IDEMPOTENCY_KEY_TTL_MS},
};

/// Deletes runs of one run tree.
///
/// The output is false, and nothing is deleted, if one of the runs is not deletable or has a new
/// child, or if a new retry depends on the tree.
pub struct DeleteRuns {
    /// The id of each run, and the number of children that the caller saw it have.
    pub runs: Vec<(Id, u32)>,
    pub root_id: Id,
    /// The `dependent_count` of the root when the caller found that no retry depends on the tree.
    pub expected_dependent_count: u32,
}

impl Command for DeleteRuns {
    type Output = bool;

    fn apply(&self, tx: &mut Transaction) -> Result<bool, Problem> {
        // Every run is read before any is rejected, so that one round trip loads the missing ones.
        let root = tx.read_run(self.root_id);
        let mut are_all_deletable = root
            .as_ref()
            .is_none_or(|root| root.metadata().dependent_count == self.expected_dependent_count);
        let mut runs = Vec::new();
        for (run_id, expected_child_count) in &self.runs {
            if let Some(run) = tx.read_run(*run_id) {
                are_all_deletable &=
                    run.is_deletable() && run.children.count() == *expected_child_count;
                runs.push(run);
            }
        }
        if !are_all_deletable {
            return Ok(false);
        }
        // A retry must not mistake a deleted child for one that was never created.
        if let Some(root) = root.filter(|root| !root.metadata().is_partly_deleted)
            && runs.iter().all(|run| run.id != root.id)
        {
            let mut root = Run::clone(&root);
            root.metadata_mut().is_partly_deleted = true;
            tx.write_run(root);
        }
        for run in runs {
            delete_run(tx, &run);
        }
        Ok(true)
    }

    fn estimate_size_bytes(&self) -> usize {
        self.runs.len() * RUN_OVERHEAD_BYTES
    }
}

fn delete_run(tx: &mut Transaction, run: &Run) {
    tx.delete_record(RecordKind::Run.to_key(run.id));
    if run.input == Payload::External {
        tx.delete_record(RecordKind::Input.to_key(run.id));
    }
    if run.status == Status::Succeeded && run.output == Payload::External {
        tx.delete_record(RecordKind::Output.to_key(run.id));
    }
    for page in 0..run.children.full_page_count {
        tx.delete_record(RecordKind::Children.to_page_key(run.id, page));
    }
    for page in 0..run.log_page_count {
        tx.delete_record(RecordKind::Log.to_page_key(run.id, page));
    }
    if run.metadata().has_params {
        tx.delete_record(RecordKind::Params.to_key(run.id));
    }
    if let Some(index) = Index::for_status(run.status) {
        tx.remove_entry(index, encode_timed_entry(run.created_at, &[run.id]));
    }
    if let Some(replies) = &run.pending_replies {
        tx.remove_timer(replies.retry_at, run.id);
    }
    delete_journal(tx, run);
    if run.metadata().has_mailbox {
        delete_mailbox(tx, run.get_mailbox_id());
    }
    release_item_set(tx, run);

    // The idempotency key of a submitted root outlives the run.
    let key_expires_at = run.created_at + IDEMPOTENCY_KEY_TTL_MS;
    if let Some(key) = &run.key
        && run.parent.is_none()
        && run.retry_of.is_none()
        && key_expires_at > tx.now()
    {
        let record = Record::IdempotencyKey(key.input_digest);
        tx.write_record(RecordKind::IdempotencyKey.to_key(run.id), record);
        tx.add_timer(key_expires_at, run.id);
    }
}
