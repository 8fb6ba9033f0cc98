//! Updates from a running attempt.

use std::sync::Arc;

use super::{
    log::{append_log_line, replace_log_tail},
    progress::set_progress,
};
use crate::{
    recovery,
    schema::{LogLine, Run, VictimPriority, WaitSet},
    suspension::schedule_deadlock_check,
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{Id, Json, Millis, Problem, Progress},
};

/// Records an update from a running attempt. It has no effect if `attempt` is stale.
pub struct UpdateAttempt {
    pub run_id: Id,
    pub attempt: u32,
    pub update: AttemptUpdate,
}

pub enum AttemptUpdate {
    /// The attempt is in a wait, for this run among others if one is given.
    Waiting(Option<Id>),
    /// The attempt's only wait is for this child, and has no timeout.
    WaitingOnChild(Id),
    /// Replaces the signals that the attempt waits for, and its earliest deadline.
    WaitingFor {
        signal_names: Vec<Arc<str>>,
        deadline: Option<Millis>,
    },
    /// The attempt is no longer waiting.
    Resumed,
    /// Publishes the attempt's waits for deadlock detection, or withdraws them.
    Waits(Option<WaitSet>),
    /// The attempt has run for longer than its test window.
    TestWindowEnded,
    Progress(Progress),
    /// Appends a line to the log.
    Log(String),
    /// Replaces the attempt's log tail.
    LogTail(Vec<LogLine>),
    /// Sets a flow run's final options.
    FinalOptions(Json),
    /// Raises the total of the run's progress to this number of items.
    TotalItemCount(u64),
}

impl Command for UpdateAttempt {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt) else { return Ok(()) };
        let is_redundant = match self.update {
            AttemptUpdate::Waiting(_) => run.is_waiting,
            AttemptUpdate::Resumed | AttemptUpdate::Waits(_) | AttemptUpdate::WaitingFor { .. } => {
                !run.is_waiting
            }
            _ => false,
        };
        if is_redundant {
            return Ok(());
        }
        let mut run = Run::clone(&run);
        match &self.update {
            AttemptUpdate::Waiting(run_id) => run.begin_wait_interval(tx.now(), *run_id),
            AttemptUpdate::WaitingOnChild(child_id) => {
                run.begin_wait_interval(tx.now(), Some(*child_id));
                let targets = vec![vec![*child_id]];
                run.set_wait_set(Some(WaitSet { targets, priority: VictimPriority::Never }));
            }
            AttemptUpdate::Resumed => run.end_idle_interval(tx.now()),
            AttemptUpdate::Waits(waits) => {
                run.set_wait_set(waits.clone());
                schedule_deadlock_check(tx, &run);
            }
            AttemptUpdate::WaitingFor { signal_names, deadline } => {
                if !signal_names.is_empty() {
                    run.mark_children_followed();
                }
                let idle = run.idle_intervals.get_or_insert_default();
                idle.signal_names.clone_from(signal_names);
                idle.deadline = *deadline;
            }
            AttemptUpdate::TestWindowEnded => {
                let has_returned = false;
                recovery::end_quarantine(&mut run, has_returned);
            }
            AttemptUpdate::Progress(progress) => set_progress(tx, &mut run, *progress),
            AttemptUpdate::Log(text) => append_log_line(tx, &mut run, text.clone()),
            AttemptUpdate::LogTail(lines) => replace_log_tail(tx, &mut run, lines.clone()),
            AttemptUpdate::FinalOptions(options) => run.set_final_options(options),
            AttemptUpdate::TotalItemCount(item_count) => {
                if let Some(progress) = &mut run.progress {
                    progress.total = progress.total.max(*item_count);
                }
            }
        }
        tx.write_run(run);
        Ok(())
    }

    fn estimate_size_bytes(&self) -> usize {
        match &self.update {
            AttemptUpdate::LogTail(lines) => {
                RUN_OVERHEAD_BYTES + lines.iter().map(|line| line.text.len()).sum::<usize>()
            }
            _ => RUN_OVERHEAD_BYTES,
        }
    }
}
