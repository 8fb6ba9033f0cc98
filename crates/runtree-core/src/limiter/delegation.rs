//! Reentrant concurrency limits: while a run waits, it delegates its permit to one descendant at a
//! time.
//!
//! The delegator and the delegate are in one shard, so one commit checks that the offer is open and
//! admits the delegate. The delegator's code continues only after it has reclaimed the permit.

use std::sync::Arc;

use super::wait_queue::{enqueue_at_current_stage, schedule_permit_check};
use crate::{
    schema::{AdmissionStage, Run},
    transaction::{Command, Transaction},
    types::{ChildKind, Code, Id, Problem, Status},
};

/// Finds the unfinished run that uses the permit of `delegator`. A delegate may have ended after
/// delegating the permit further.
fn find_active_delegate(tx: &mut Transaction, delegator: &Run) -> Option<Arc<Run>> {
    let mut delegate = tx.read_run(delegator.get_delegate_id()?)?;
    while delegate.status.is_final() {
        delegate = tx.read_run(delegate.get_delegate_id()?)?;
    }
    Some(delegate)
}

/// Delegates the permit of `delegator`, if the offer `offer_number` is still open and no other run
/// is using the permit. Returns whether it did.
pub(super) fn try_delegate_permit(
    tx: &mut Transaction,
    delegator: &Run,
    offer_number: u32,
    delegate_id: Id,
) -> bool {
    if delegator.get_open_offer() != Some(offer_number)
        || find_active_delegate(tx, delegator).is_some()
    {
        return false;
    }
    let mut delegator = delegator.clone();
    delegator.metadata_mut().delegation.get_or_insert_default().delegate_id = Some(delegate_id);
    tx.write_run(delegator);
    true
}

/// Returns the delegators of `run`, and `run` itself if it has a concurrency limit, as (limiter id,
/// run id). For that limiter only the outermost and the nearest are kept, to bound the list.
fn get_delegators_including_self(run: &Run) -> Vec<(Id, Id)> {
    let mut delegators = run.metadata().delegators.clone();
    if let Some(limit_key) = run.get_limit_key() {
        let mut has_outermost = false;
        delegators.retain(|(limiter_id, _)| {
            if *limiter_id != limit_key {
                return true;
            }
            let is_outermost = !has_outermost;
            has_outermost = true;
            is_outermost
        });
        delegators.push((limit_key, run.id));
    }
    delegators
}

/// Returns the runs that may delegate a permit to a new child of `parent`, or to its descendants.
pub(crate) fn get_child_delegators(
    parent: &Run,
    child_kind: ChildKind,
    child_limit_key: Option<Id>,
) -> Vec<(Id, Id)> {
    let mut delegators = match child_kind {
        // The parent has ended by the time that a queued child runs.
        ChildKind::Queue => parent.metadata().delegators.clone(),
        ChildKind::Start | ChildKind::Call => get_delegators_including_self(parent),
    };
    // Only a call is certain to be awaited. Another child becomes eligible once a run waits for it.
    if child_kind != ChildKind::Call {
        delegators.retain(|(limiter_id, _)| Some(*limiter_id) != child_limit_key);
    }
    delegators
}

/// Lets the run `target_id`, which `waiter_id` is about to wait for, use the permits of the waiter
/// and its delegators that would otherwise block it.
pub(crate) fn add_delegators_for_wait(tx: &mut Transaction, waiter_id: Id, target_id: Id) {
    let Some(target) = tx.read_unfinished_run(target_id) else { return };
    let Some(admission) = target.metadata().admission else { return };
    if admission.stage != AdmissionStage::ConcurrencyLimit || waiter_id.shard() != target_id.shard()
    {
        return;
    }
    let Some(waiter) = tx.read_run(waiter_id) else { return };
    let mut new_delegators = get_delegators_including_self(&waiter);
    new_delegators.retain(|delegator @ (limiter_id, _)| {
        Some(*limiter_id) == admission.limit_key
            && !target.metadata().delegators.contains(delegator)
    });
    if new_delegators.is_empty() {
        return;
    }
    let mut target = Run::clone(&target);
    target.metadata_mut().delegators.extend(new_delegators);
    if target.status == Status::Pending {
        enqueue_at_current_stage(tx, &target);
    }
    tx.write_run(target);
}

/// Lets descendants use the permit of a run that is in a wait with no timeout.
pub struct OfferPermit {
    pub run_id: Id,
    pub attempt: u32,
}

impl Command for OfferPermit {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        if let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt)
            && run.get_open_offer().is_none()
        {
            let mut run = Run::clone(&run);
            open_offer(tx, &mut run);
            tx.write_run(run);
        }
        Ok(())
    }
}

/// Offers the permit of `run` to its descendants, unless it is offered. The caller must write it.
pub(crate) fn open_offer(tx: &mut Transaction, run: &mut Run) {
    if run.get_open_offer().is_none() {
        let delegation = run.metadata_mut().delegation.get_or_insert_default();
        delegation.is_offered = true;
        delegation.offer_number += 1;
        schedule_permit_check(tx, run);
    }
}

/// Withdraws a run's offer. The output is the delegate that must end before the run continues.
pub struct ReclaimPermit {
    pub run_id: Id,
    pub attempt: u32,
}

impl Command for ReclaimPermit {
    type Output = Option<Id>;

    fn apply(&self, tx: &mut Transaction) -> Result<Option<Id>, Problem> {
        let Some(run) = tx.read_run_at_attempt(self.run_id, self.attempt) else {
            return Err(Code::Fenced.with_message("this attempt is over"));
        };
        if run.get_open_offer().is_some() {
            let mut run = Run::clone(&run);
            run.metadata_mut().delegation.get_or_insert_default().is_offered = false;
            tx.write_run(run);
        }
        Ok(find_active_delegate(tx, &run).map(|delegate| delegate.id))
    }
}
