//! Lets an idle worker claim a single run from its commit notification, before its message arrives.
//!
//! This only reduces latency: the run is still published unless it ends first. A worker that loses
//! the race for a claim backs off, so that many idle workers do not all compete for each run.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use runtree_core::{
    Id, Run,
    schema::{Version, decode_versioned_record},
};
use tokio::time::Instant;

use super::session::Session;

/// The range of the back-off after a lost race. It is random, so that workers resume at different
/// times.
const CLAIM_BACKOFF_MS: std::ops::Range<u64> = 1_000..3_000;
/// The number of earlier claims that are kept. A message follows its notification closely, so few
/// suffice.
const RECENT_CLAIM_COUNT: usize = 32;

#[derive(Default)]
pub(super) struct DirectClaim {
    backoff_until: Mutex<Option<Instant>>,
    /// The most recent pending records whose claim was committed, whether it was won or lost.
    recent_claims: Mutex<VecDeque<(Id, Version)>>,
}

impl DirectClaim {
    /// Whether a claim was committed for this `version` of `run`, which makes its message
    /// redundant.
    pub fn has_claimed(&self, run: Id, version: Version) -> bool {
        self.recent_claims.lock().contains(&(run, version))
    }
}

/// Claims the run in `record` if the worker is idle, has the run's activity and is not backing off.
pub(super) fn claim_notified_run(session: &Arc<Session>, record: &[u8]) {
    let is_backing_off =
        session.direct_claim.backoff_until.lock().is_some_and(|deadline| deadline > Instant::now());
    if is_backing_off || session.worker.count_busy_slots() > 0 {
        return;
    }
    let Ok((version, run)) = decode_versioned_record::<Arc<Run>>(record) else { return };
    let Ok(slot) = session.worker.slots.clone().try_acquire_owned() else { return };
    if !session.worker.registrations.contains_key(&run.get_routing_activity()) {
        return;
    }
    let run_id = run.id;
    let claim = session.claim_runs(vec![(version, run)], slot, None);
    let task_session = session.clone();
    session.tasks.spawn(async move {
        let Ok(claimed_attempts) = claim.await else { return };
        if claimed_attempts.is_empty() {
            let backoff = Duration::from_millis(fastrand::u64(CLAIM_BACKOFF_MS));
            *task_session.direct_claim.backoff_until.lock() = Some(Instant::now() + backoff);
        }
        let mut recent_claims = task_session.direct_claim.recent_claims.lock();
        recent_claims.truncate(RECENT_CLAIM_COUNT);
        recent_claims.push_front((run_id, version));
    });
}
