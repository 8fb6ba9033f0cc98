//! Removes the index entries of claims whose attempts have all ended.
//!
//! A failover of the state store can lose the commit that ends an attempt, which would leave the
//! run `running` forever. So an entry is removed only after the store's replication id is confirmed
//! to be unchanged. If it has changed, the worker reconciles: it reclaims the attempts that the
//! store attributes to it and that it is not executing.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use runtree_core::{
    SHARD_COUNT, Shard,
    lease::ReclaimAttempts,
    schema::{Index, IndexScan},
    transaction::RemoveIndexEntry,
    types::HashMap,
};

use super::session::Session;
use crate::Result;

/// Each check costs a round trip to the state store, and ended claims accumulate between checks.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The time within which a committed claim is expected to be added to the tracker.
const CLAIM_START_DELAY: Duration = Duration::from_millis(100);
const SCAN_PAGE_SIZE: usize = 256;
/// Differs from every real replication id, so that the next check reconciles.
const UNKNOWN_REPLICATION_ID: &str = "unknown";

#[derive(Default)]
pub(super) struct ClaimTracker(Mutex<Claims>);

#[derive(Default)]
struct Claims {
    /// By index entry.
    active: HashMap<Bytes, ClaimState>,
    ended: Vec<(Shard, Bytes, ClaimState)>,
}

#[derive(Clone, Copy)]
enum ClaimState {
    Consistent,
    /// The replication id may have changed since the claim, so its commits may have been lost.
    NeedsReconciliation,
}

impl ClaimTracker {
    pub fn add_claim(&self, entry: &Bytes) {
        self.0.lock().active.insert(entry.clone(), ClaimState::Consistent);
    }

    pub fn finish_claim(&self, shard: Shard, entry: &Bytes) {
        let mut claims = self.0.lock();
        let state = claims.active.remove(entry).unwrap_or(ClaimState::NeedsReconciliation);
        claims.ended.push((shard, entry.clone(), state));
    }
}

pub(super) async fn run_claim_tracker(session: Arc<Session>) {
    let engine = session.engine();
    let mut replication_id = None;
    let mut removed_entries = Vec::new();
    let check_loop = async {
        loop {
            // After an error, reconciliation finds the entries that this check failed to remove.
            let result =
                remove_ended_claims(&session, replication_id.take(), &mut removed_entries).await;
            replication_id = Some(result.unwrap_or_else(|_| UNKNOWN_REPLICATION_ID.into()));
            tokio::time::sleep(engine.config.get_poll_interval(CHECK_INTERVAL)).await;
        }
    };
    session.draining.run_until_cancelled(check_loop).await;
}

/// Removes the entries of ended claims, or reconciles if the store's replication id differs from
/// `previous_replication_id`. Returns the current replication id.
///
/// `removed_entries` has the entries that the previous check removed. Their removal may have
/// reached a new primary that the outcomes of their attempts did not reach.
async fn remove_ended_claims(
    session: &Session,
    previous_replication_id: Option<String>,
    removed_entries: &mut Vec<(Shard, Bytes)>,
) -> Result<String> {
    let engine = session.engine();
    let ended_claims = std::mem::take(&mut session.claim_tracker.0.lock().ended);
    if !removed_entries.is_empty() {
        engine.committer.flush().await;
    }
    let replication_id = engine.store.get_status().await?.replication_id;
    if previous_replication_id.is_some_and(|previous_id| previous_id != replication_id) {
        reconcile_claims(session, removed_entries.clone()).await?;
        return Ok(replication_id);
    }
    removed_entries.clear();
    for (shard, entry, state) in ended_claims {
        removed_entries.push((shard, entry.clone()));
        match state {
            ClaimState::NeedsReconciliation => engine
                .committer
                .enqueue_command(shard, ReclaimAttempts { claim_entry: entry, crashed_by: None }),
            ClaimState::Consistent => engine
                .committer
                .enqueue_command(shard, RemoveIndexEntry(Index::ClaimedAttempts, entry)),
        }
    }
    Ok(replication_id)
}

/// Reclaims the attempts of `entries`, and of this session's entries in the state store, except
/// those of active claims.
async fn reconcile_claims(session: &Session, mut entries: Vec<(Shard, Bytes)>) -> Result<()> {
    let engine = session.engine();
    {
        let mut claims = session.claim_tracker.0.lock();
        for state in claims.active.values_mut() {
            *state = ClaimState::NeedsReconciliation;
        }
        claims.ended.clear();
    }
    for shard in 0..SHARD_COUNT {
        let mut scan =
            IndexScan::new(shard, Index::ClaimedAttempts, session.id.as_bytes(), SCAN_PAGE_SIZE);
        loop {
            let page = engine.reader.scan_index(&scan).await?;
            let Some(last_entry) = page.last() else { break };
            entries.extend(page.iter().map(|entry| (shard, entry.clone())));
            scan.advance_cursor(last_entry.clone());
        }
    }
    // A claim that the scan saw gets its response before any later commit does, and its attempts
    // start soon after that.
    engine.committer.flush().await;
    tokio::time::sleep(CLAIM_START_DELAY).await;
    entries.retain(|(_, entry)| !session.claim_tracker.0.lock().active.contains_key(entry));
    let reclaim_attempts = |(shard, entry)| {
        engine
            .committer
            .commit_command(shard, ReclaimAttempts { claim_entry: entry, crashed_by: None })
    };
    try_join_all(entries.into_iter().map(reclaim_attempts)).await?;
    Ok(())
}
