//! Migrates run records from format 1.

use crate::{
    lifecycle::{CallState, end_run, round_params_size},
    recovery::set_interruption_error,
    schema::Run,
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Id, Problem, Status},
};

/// What format 2 stores in a run's record, and format 1 stored elsewhere or not at all.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunMigration {
    pub id: Id,
    pub payload_bytes: u64,
    pub params_bytes: usize,
    /// The descendant to which the run has delegated its permit.
    pub delegate_id: Option<Id>,
}

/// Migrates those of the runs that have not been migrated yet.
pub struct MigrateRuns(pub Vec<RunMigration>);

impl Command for MigrateRuns {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        for migration in &self.0 {
            if let Some(run) = tx.read_run(migration.id)
                && run.payload_bytes.is_none()
            {
                migrate_run(tx, Run::clone(&run), migration);
            }
        }
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        self.0.len() * RUN_OVERHEAD_BYTES
    }
}

fn migrate_run(tx: &mut Transaction, mut run: Run, migration: &RunMigration) {
    run.payload_bytes = Some(migration.payload_bytes);
    if run.metadata().has_params {
        run.metadata_mut().params_bytes = round_params_size(migration.params_bytes);
    }
    if run.children.count() > 0 {
        run.metadata_mut().has_format_1_child_ids = true;
    }
    // A delegate that is still in the wait queue was never admitted, and waits for a new offer.
    if let Some(delegate_id) = migration.delegate_id
        && tx.read_run(delegate_id).is_some_and(|delegate| !delegate.is_waiting_for_permit())
    {
        run.metadata_mut().delegation.get_or_insert_default().delegate_id = Some(delegate_id);
    }
    if is_interrupted_at_most_once(&run) {
        set_interruption_error(&mut run, "stopped");
        end_run(tx, run, Status::Failed, CallState::Unknown);
    } else {
        tx.write_run(run);
    }
}

/// Release 0.1.0 made an interrupted run pending again even with `recoveries = 0`.
fn is_interrupted_at_most_once(run: &Run) -> bool {
    run.status == Status::Pending
        && run.is_at_most_once()
        && run.attempt > run.failure_count
        && !run.is_waiting_for_permit()
}
