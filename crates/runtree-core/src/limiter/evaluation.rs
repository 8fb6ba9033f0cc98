//! Decides which waiting runs a limiter admits.
//!
//! The limiter's state, its permit holders and its wait queues are in different shards, so the
//! caller does the reading: [`LimiterEvaluation::begin`] takes the state and the holders,
//! [`LimiterEvaluation::build_scans`] names the wait queue entries that it needs, and
//! [`LimiterEvaluation::finish`] turns those into commands.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    limiter::AdmitRuns,
    schema::{
        ABSENT_VERSION, Index, IndexScan, LimiterId, LimiterPermit, LimiterState, RecordKind, Run,
        Version, WaitQueueEntry,
    },
    transaction::ReplaceRecords,
    types::{Definition, HashSet, Id, Millis, Rate, SHARD_COUNT, Shard},
};

/// The most runs that one evaluation admits, which bounds the size of its commits.
const MAX_ADMISSIONS: usize = 1_000;
/// A limiter with no permits is deleted once its next admission time is this far in the past.
const IDLE_STATE_TTL_MICROS: u64 = 1_000_000;

/// A run that offers its permit to a descendant, and the number of that offer.
type PermitOffer = (Id, u32);

/// One evaluation of a limiter, between its two reads.
pub struct LimiterEvaluation {
    limiter: LimiterId,
    now: Millis,
    stored_version: Version,
    stored_state: LimiterState,
    state: LimiterState,
    rate: Option<Rate>,
    /// How many more permits may be granted. None if the limit has been removed.
    available_count: Option<usize>,
    /// Permits in the stored state whose runs have yet to be admitted.
    undelivered_permits: Vec<LimiterPermit>,
    offers: Vec<PermitOffer>,
}

/// The commands that carry an evaluation out.
pub struct AdmissionPlan {
    /// It must be applied before the admissions. None if the state is unchanged.
    pub state_update: Option<ReplaceRecords>,
    pub admissions: Vec<(Shard, AdmitRuns)>,
    /// When a rate limiter must be evaluated again.
    pub next_check_at: Option<Millis>,
    /// More runs may be admissible now.
    pub is_truncated: bool,
}

impl LimiterEvaluation {
    /// `holders` has the record of the run of each permit in `stored_state`, in order.
    pub fn begin(
        limiter: &LimiterId,
        definition: Option<&Definition>,
        stored_version: Version,
        stored_state: LimiterState,
        holders: &[Option<Arc<Run>>],
        now: Millis,
    ) -> Self {
        let rate = definition.and_then(|found| found.rate).filter(|_| limiter.is_rate_limit);
        let limit =
            definition.and_then(|found| found.limit.as_ref()).filter(|_| !limiter.is_rate_limit);
        let mut state = stored_state.clone();
        state.limiter = Some(limiter.clone());
        state.update_next_admission_time(rate, now, holders);
        state.remove_released_permits(limiter, holders);

        // The process that granted these permits died, or has yet to admit their runs.
        let is_waiting = |run: &&Arc<Run>| {
            run.is_dispatch_blocked()
                && run
                    .metadata()
                    .admission
                    .is_some_and(|admission| admission.stage == limiter.get_admission_stage())
        };
        let waiting_ids: HashSet<_> =
            holders.iter().flatten().filter(is_waiting).map(|run| run.id).collect();
        let undelivered_permits = state
            .permits
            .iter()
            .filter(|permit| waiting_ids.contains(&permit.run_id))
            .copied()
            .collect();

        let (available_count, offers) = match (rate, limit) {
            (Some(rate), _) => (Some(state.count_available_tokens(rate, now)), Vec::new()),
            (None, Some(limit)) => (
                Some(state.count_available_permits(limit.running)),
                state.list_open_offers(holders.iter().flatten()),
            ),
            (None, None) => (None, Vec::new()),
        };
        Self {
            limiter: limiter.clone(),
            now,
            stored_version,
            stored_state,
            state,
            rate,
            available_count,
            undelivered_permits,
            offers,
        }
    }

    fn get_max_grant_count(&self) -> usize {
        self.available_count.unwrap_or(MAX_ADMISSIONS).min(MAX_ADMISSIONS)
    }

    /// One scan for the descendants of each offering run, then one for each shard's wait queue.
    pub fn build_scans(&self) -> Vec<IndexScan> {
        let entry_count = self.get_max_grant_count() + self.undelivered_permits.len() + 1;
        let build_scan = |shard, queue_id: Id| {
            IndexScan::new(shard, Index::LimiterWaitQueues, queue_id.as_bytes(), entry_count)
        };
        let mut scans = Vec::from_iter(
            self.offers.iter().map(|(run_id, _)| build_scan(run_id.shard(), *run_id)),
        );
        if self.get_max_grant_count() > 0 {
            scans.extend((0..SHARD_COUNT).map(|shard| build_scan(shard, self.limiter.id)));
        }
        scans
    }

    /// `pages` has the result of each of [`Self::build_scans`].
    pub fn finish(mut self, pages: &[Vec<Bytes>]) -> AdmissionPlan {
        let (descendant_pages, queue_pages) = pages.split_at(self.offers.len());
        // A run whose permit was just pruned competes with the others again.
        let mut granted_ids = self.undelivered_permits.iter().map(|permit| permit.run_id).collect();
        let mut new_permits = grant_permits(
            &queue_pages.concat(),
            self.get_max_grant_count(),
            &mut granted_ids,
            None,
        );
        let is_truncated = new_permits.len() >= MAX_ADMISSIONS;
        for (offer, entries) in self.offers.iter().zip(descendant_pages) {
            new_permits.extend(grant_permits(entries, 1, &mut granted_ids, Some(*offer)));
        }
        if let Some(rate) = self.rate {
            self.state.consume_tokens(rate, self.now, new_permits.len());
        }
        // Without a limit, runs are admitted and no permit is recorded.
        if self.available_count.is_some() {
            self.state.permits.extend(&new_permits);
        }

        let state_update = self.build_state_update();
        let mut permits = self.undelivered_permits;
        permits.extend(new_permits);
        permits.sort_by_key(|permit| permit.run_id.shard());
        let admissions = permits
            .chunk_by(|first, second| first.run_id.shard() == second.run_id.shard())
            .map(|holds| {
                (
                    holds[0].run_id.shard(),
                    AdmitRuns { stage: self.limiter.get_admission_stage(), permits: holds.into() },
                )
            })
            .collect();
        let next_check_at = self.rate.and_then(|_| self.state.get_next_check_time(self.now));
        AdmissionPlan { state_update, admissions, next_check_at, is_truncated }
    }

    fn build_state_update(&self) -> Option<ReplaceRecords> {
        let key = RecordKind::LimiterState.to_key(self.limiter.id);
        let is_idle = self.state.permits.is_empty()
            && self.state.next_admission_micros + IDLE_STATE_TTL_MICROS < self.now * 1_000;
        let mut command = ReplaceRecords::default();
        command.expect_version(key, self.stored_version);
        if is_idle && self.stored_version != ABSENT_VERSION {
            command.delete_record(key);
        } else if !is_idle && self.state != self.stored_state {
            command.put_record(key, &self.state);
        } else {
            return None;
        }
        Some(command)
    }
}

/// Permits for the first `max_count` runs of these wait queue entries that are not in
/// `granted_ids`, to which it adds them.
fn grant_permits(
    entries: &[Bytes],
    max_count: usize,
    granted_ids: &mut HashSet<Id>,
    offer: Option<PermitOffer>,
) -> Vec<LimiterPermit> {
    let mut waiting =
        Vec::from_iter(entries.iter().filter_map(|entry| WaitQueueEntry::decode(entry)));
    waiting.sort_unstable();
    let delegator_id = offer.map(|(run_id, _)| run_id);
    let offer_number = offer.map_or(0, |(_, offer_number)| offer_number);
    waiting
        .into_iter()
        .filter(|entry| granted_ids.insert(entry.run_id))
        .take(max_count)
        .map(|WaitQueueEntry { run_id, dispatch_number, .. }| LimiterPermit {
            run_id,
            dispatch_number,
            delegator_id,
            offer_number,
        })
        .collect()
}
