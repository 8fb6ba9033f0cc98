//! Prepares for one run to wait for another.

use super::schedule_run;
use crate::{
    limiter,
    schema::Run,
    transaction::{Command, Transaction},
    types::{Code, Id, Problem, Status},
};

/// Prepares for the run `waiter_id` to wait for the run `target_id`.
///
/// It fails if the target is the waiter or is queued after it. It applies priority inheritance to
/// the roots that the target depends on, so that a worker takes them even if it accepts no other
/// roots. And it lets the target use the waiter's permits.
pub struct PrepareWait {
    pub waiter_id: Id,
    pub target_id: Id,
    /// The wait has no timeout, so the target may use the waiter's permits.
    pub may_delegate_permits: bool,
}

impl PrepareWait {
    fn build_deadlock_error(&self) -> Problem {
        let Self { waiter_id, target_id, .. } = self;
        Code::Deadlock.with_message(if waiter_id == target_id {
            format!("run {waiter_id} cannot wait on itself")
        } else {
            format!("run {waiter_id} cannot wait on {target_id}, which is queued after it")
        })
    }
}

impl Command for PrepareWait {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        // Follow the chain of deferred runs from the target to the first run that is not deferred.
        let mut roots_to_promote = Vec::new();
        let mut next_id = Some(self.target_id);
        while let Some(run_id) = next_id {
            if run_id == self.waiter_id {
                return Err(self.build_deadlock_error());
            }
            let Some(run) = tx.read_run(run_id) else { break };
            next_id = match run.parent {
                Some(parent) if run.status == Status::Deferred => Some(parent.id),
                _ => None,
            };
            if run.root_id.is_none() && !run.is_high_priority && !run.status.is_final() {
                roots_to_promote.push(run);
            }
        }
        for root in roots_to_promote {
            let mut root = Run::clone(&root);
            root.is_high_priority = true;
            if root.status == Status::Pending && !root.is_dispatch_blocked() {
                // Dispatch it again, to the queue of its new priority.
                schedule_run(tx, &mut root, 0);
            }
            tx.write_run(root);
        }
        if self.may_delegate_permits {
            limiter::add_delegators_for_wait(tx, self.waiter_id, self.target_id);
        }
        Ok(())
    }
}
