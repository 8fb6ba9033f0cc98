//! Maintenance of the transactional outbox.
//!
//! The commit that makes runs pending also adds an [`OutboxEntry`], and the message is published
//! afterwards. An entry that outlives its message is how a lost message is found and republished.

use crate::{
    lifecycle::fail_run_if_corrupt,
    schema::{Index, OutboxEntry, Run, RunBatchMessage},
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Problem, Status},
};

/// Replaces an outbox entry: those of its runs that are still pending are published again.
pub struct RepublishRuns {
    pub outbox_entry: OutboxEntry,
    /// The approximate number of messages to split the runs into.
    pub message_count: usize,
}

impl Command for RepublishRuns {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        republish_runs(tx, &self.outbox_entry, self.message_count);
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        self.outbox_entry.runs.len() * RUN_OVERHEAD_BYTES
    }
}

/// Removes an outbox entry whose runs have all been claimed, or are no longer pending.
pub struct RemoveOutboxEntry {
    pub outbox_entry: OutboxEntry,
    /// Reads the runs, and republishes any that is pending. A store that can lose an acknowledged
    /// commit needs this: without the entry, nothing would find a run whose claim was lost.
    pub should_republish_pending: bool,
}

impl Command for RemoveOutboxEntry {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        if self.should_republish_pending {
            republish_runs(tx, &self.outbox_entry, 1);
        } else {
            tx.remove_entry(Index::Outbox, self.outbox_entry.encode());
        }
        Ok(())
    }
}

fn republish_runs(tx: &mut Transaction, entry: &OutboxEntry, message_count: usize) {
    let mut pending_runs = Vec::new();
    for (run_id, dispatch_number) in &entry.runs {
        let Some(run) = tx.read_run(*run_id) else {
            fail_run_if_corrupt(tx, *run_id, &entry.queue.activity);
            continue;
        };
        if run.status == Status::Pending && run.dispatch_number == *dispatch_number {
            pending_runs.push(run);
        }
    }
    let max_runs_per_message = if message_count > 1 {
        pending_runs.len().div_ceil(message_count)
    } else {
        RunBatchMessage::MAX_RUN_COUNT
    };
    for run in &pending_runs {
        let mut run = Run::clone(run);
        run.make_pending(tx.now());
        tx.dispatch_run(&run, max_runs_per_message);
        tx.write_run(run);
    }
    tx.remove_entry(Index::Outbox, entry.encode());
}
