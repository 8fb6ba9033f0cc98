//! The invariants of retention: it deletes nothing that a retry needs, and in the end everything.

use std::time::Duration;

use runtree::{Code, Definitions, Problem, RunId, Settings};
use runtree_core::{
    Id,
    limits::{EARLY_SIGNAL_TTL_MS, IDEMPOTENCY_KEY_TTL_MS},
    schema::{Commit, Index, RecordKind},
};
use tokio::time::{sleep, timeout};

use super::{Oracle, describe_run};
use crate::{COMPLETION_POLL_INTERVAL, Simulation};

const FINAL_RETENTION: Duration = Duration::from_secs(1);
/// The virtual time in which retention and timers must delete everything. After a pass that a
/// stall has prolonged, retention pauses for a multiple of that time.
const DELETION_TIMEOUT: Duration = Duration::from_mins(5);

/// The records that belong to the catalog, a worker or an inbox, and not to a run.
const PERMANENT_RECORD_KINDS: [RecordKind; 10] = [
    RecordKind::Format,
    RecordKind::Settings,
    RecordKind::Activity,
    RecordKind::Inbox,
    RecordKind::InboxItem,
    RecordKind::RoutingVersion,
    RecordKind::Trigger,
    RecordKind::TriggerState,
    RecordKind::Worker,
    RecordKind::ClaimPermission,
];

impl Oracle {
    pub fn is_deleted(&self, run_id: Id) -> bool {
        self.deleted_ids.contains(&run_id)
    }

    /// Checks that a client's request about `run` has failed only if retention has deleted it.
    pub fn check_found<T>(&mut self, run: RunId, result: &Result<T, Problem>) {
        let Err(error) = result else { return };
        check_invariant!(
            self,
            error.code() == Code::UnknownRun && self.is_deleted(run.to_raw()),
            "a request about run {run} failed: {error}"
        );
    }

    pub(super) fn check_deletions(&mut self, commit: &Commit) {
        for (key, _) in commit.puts.iter().filter(|(key, _)| key.kind == RecordKind::Run) {
            check_invariant!(self, !self.is_deleted(key.id), "run {} was created again", key.id);
        }
        for key in commit.deletes.iter().filter(|key| key.kind == RecordKind::Run) {
            self.deleted_ids.insert(key.id);
            let run = &self.runs[&key.id];
            let dependent = self.runs.values().find(|other| {
                let is_retry = other.get_earlier_runs().iter().any(|earlier| earlier.id == run.id);
                !other.status.is_final() && (is_retry || run.is_listed_by(other.id))
            });
            check_invariant!(
                self,
                run.status.is_final() && dependent.is_none(),
                "{} was deleted before its end, or while {:?} depends on it",
                describe_run(run),
                dependent.map(describe_run)
            );
        }
    }
}

/// Describes the records and the index entries that belong to runs, or that should expire.
fn list_leaks(simulation: &Simulation) -> Vec<String> {
    let store = simulation.store.lock();
    let keys = store.records.keys().filter(|key| !PERMANENT_RECORD_KINDS.contains(&key.kind));
    let mut leaks = Vec::from_iter(keys.map(|key| format!("{key:?}")));
    for ((index, _), entries) in &store.entries {
        if *index != Index::InboxItems {
            leaks.extend(entries.iter().map(|entry| format!("{entry:?} in {index:?}")));
        }
    }
    leaks
}

/// Has retention delete every run, lets all keys and mailboxes expire, and checks what remains.
pub async fn check_leaks(simulation: &Simulation) {
    let delete_everything = async {
        let mut settings = Settings::default();
        settings.retention = FINAL_RETENTION;
        let definitions = Definitions::default().settings(&settings);
        simulation
            .retry_until_success(async |client| {
                client.apply(&definitions, Default::default()).await
            })
            .await;
        while simulation.store.lock().list_records(RecordKind::Run).next().is_some() {
            sleep(COMPLETION_POLL_INTERVAL).await;
        }
        let max_ttl_ms = IDEMPOTENCY_KEY_TTL_MS.max(EARLY_SIGNAL_TTL_MS);
        simulation.shift_clock(2 * max_ttl_ms as i64);
        while !list_leaks(simulation).is_empty() {
            sleep(COMPLETION_POLL_INTERVAL).await;
        }
    };
    let is_complete = timeout(DELETION_TIMEOUT, delete_everything).await.is_ok();
    let leaks = list_leaks(simulation);
    check_invariant!(
        simulation.oracle.lock(),
        is_complete,
        "retention leaked {}",
        leaks.join(", ")
    );
}
