//! Permit accounting. A concurrency limit is a counting semaphore whose permits are reentrant for
//! descendants.

use std::sync::Arc;

use crate::{
    schema::{LimiterId, LimiterPermit, LimiterState, Run},
    types::{HashMap, HashSet, Id, Status},
};

impl LimiterState {
    /// Removes the permits that are no longer in use. `holders` has the record of each permit's
    /// run.
    pub fn remove_released_permits(&mut self, limiter: &LimiterId, holders: &[Option<Arc<Run>>]) {
        // The delegator of each run whose permit has been removed.
        let mut removed_delegators = HashMap::<Id, Option<Id>>::default();
        let runs_by_id: HashMap<Id, &Run> =
            holders.iter().flatten().map(|run| (run.id, &**run)).collect();
        // A delegate follows its delegator in the list, and inherits that one's permit on removal.
        self.permits.retain_mut(|permit| {
            if let Some(delegator_id) = permit.delegator_id
                && let Some(inherited_delegator_id) = removed_delegators.get(&delegator_id)
            {
                permit.delegator_id = *inherited_delegator_id;
            }
            let is_in_use = runs_by_id.get(&permit.run_id).is_some_and(|run| {
                is_permit_held(limiter, permit, run)
                    && !is_offer_withdrawn(permit, run, &runs_by_id)
            });
            if !is_in_use {
                removed_delegators.insert(permit.run_id, permit.delegator_id);
            }
            is_in_use
        });
    }

    /// Counts the runs that a concurrency limit of `max_running` can admit now.
    pub fn count_available_permits(&self, max_running: u32) -> usize {
        let used_count = self.permits.iter().filter(|permit| permit.delegator_id.is_none()).count();
        (max_running as usize).saturating_sub(used_count)
    }

    /// Lists the `holders` that offer their permit and have not delegated it yet, as (run id, offer
    /// number).
    pub fn list_open_offers<'a>(
        &self,
        holders: impl Iterator<Item = &'a Arc<Run>>,
    ) -> Vec<(Id, u32)> {
        let delegator_ids = self.collect_delegator_ids();
        holders
            .filter(|run| !delegator_ids.contains(&run.id))
            .filter_map(|run| Some((run.id, run.get_open_offer()?)))
            .collect()
    }

    /// Returns the runs whose permits are currently delegated.
    pub(crate) fn collect_delegator_ids(&self) -> HashSet<Id> {
        self.permits.iter().filter_map(|permit| permit.delegator_id).collect()
    }
}

fn is_permit_held(limiter: &LimiterId, permit: &LimiterPermit, run: &Run) -> bool {
    if limiter.is_rate_limit {
        // A run that is back in the wait queue for a retry has consumed its permit.
        run.status == Status::Pending
            && (run.dispatch_number == permit.dispatch_number || !run.is_dispatch_blocked())
    } else {
        !run.status.is_final() && run.get_limit_key() == Some(limiter.id)
    }
}

/// Whether the delegator of `permit` reclaimed it before `run` was admitted.
fn is_offer_withdrawn(permit: &LimiterPermit, run: &Run, runs_by_id: &HashMap<Id, &Run>) -> bool {
    let Some(delegator) = permit.delegator_id.and_then(|id| runs_by_id.get(&id)) else {
        return false;
    };
    run.is_waiting_for_permit()
        && delegator.get_open_offer() != Some(permit.offer_number)
        && delegator.get_delegate_id() != Some(run.id)
}
