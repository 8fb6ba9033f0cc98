//! The test oracle: checks every commit, and every observation of the activities and the clients,
//! against the invariants. Each module adds the checks of one subject to [`Oracle`].

/// Records a violation with the given message, unless the condition is true.
macro_rules! check_invariant {
    ($oracle:expr, $condition:expr, $($message:tt)*) => {
        if !$condition {
            let message = format!($($message)*);
            $oracle.violations.push(message);
        }
    };
}

mod clock;
mod final_state;
mod flows;
mod limits;
mod lineages;
mod operations;
mod retention;
mod retries;
mod runs;
mod signals;
mod suspension;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash},
};

use runtree::Json;
use runtree_core::{
    Id, Millis, Payload, Run,
    schema::{Commit, RecordKey, RecordKind, decode_record},
};
use serde::de::DeserializeOwned;

pub use self::{
    clock::START_TIME_MS,
    final_state::{check_final_state, list_unfinished_work},
    operations::{Observation, OperationRef},
    retention::check_leaks,
};
use crate::coverage::Coverage;

#[derive(Default)]
pub struct Oracle {
    /// The latest record of each run, including the deleted ones.
    runs: BTreeMap<Id, Run>,
    deleted_ids: BTreeSet<Id>,
    /// The latest run of each plan id and each item.
    runs_by_input_id: BTreeMap<u32, Id>,
    started_attempts: BTreeMap<(Id, u32), runs::StartedAttempt>,
    /// Each queued child, paired with each attempt of its parent that queued it.
    queue_requests: BTreeSet<(Id, u32)>,
    /// The items whose push was acknowledged.
    pub pushed_items: Vec<u32>,
    lineages: lineages::Lineages,
    retries: retries::Retries,
    signals: signals::Signals,
    suspensions: suspension::Suspensions,
    pub clock: clock::Clock,
    pub coverage: Coverage,
    pub violations: Vec<String>,
    /// A digest of all commits.
    pub digest: DefaultHasher,
}

fn decode_inline<T: DeserializeOwned>(stored: &Payload) -> Option<T> {
    Option::<Json>::from(stored.clone())?.decode().ok()
}

/// Decodes the records of `kind` that `commit` writes.
fn decode_puts<T: DeserializeOwned>(commit: &Commit, kind: RecordKind) -> Vec<(RecordKey, T)> {
    let puts = commit.puts.iter().filter(|(key, _)| key.kind == kind);
    puts.map(|(key, record)| (*key, decode_record(record).unwrap())).collect()
}

fn describe_run(run: &Run) -> String {
    format!("{} {} ({}, attempt {})", run.activity, run.id, run.status, run.attempt)
}

impl Oracle {
    pub fn get_run(&self, id: Id) -> &Run {
        &self.runs[&id]
    }

    pub fn observe_commit(&mut self, commit: &Commit, now: Millis) {
        (now, &commit.puts, &commit.added_entries, &commit.removed_entries).hash(&mut self.digest);
        let runs = decode_puts::<Run>(commit, RecordKind::Run);
        let journal_pages = decode_puts(commit, RecordKind::Journal);
        // One commit may record an operation and then end its attempt or create a child.
        self.observe_journal_pages(&journal_pages);
        let inputs = BTreeMap::from_iter(decode_puts::<Json>(commit, RecordKind::Input));
        for (_, run) in &runs {
            if self.runs.contains_key(&run.id) {
                continue;
            }
            let external_input = inputs.get(&RecordKind::Input.to_key(run.id)).cloned();
            let input = external_input.map_or(run.input.clone(), Payload::Inline);
            self.check_new_run(run, &input);
            self.check_new_workflow(run, &input);
        }
        let mut released_runs = Vec::new();
        for (_, run) in &runs {
            let old = self.runs.insert(run.id, run.clone());
            if let Some(old) = &old {
                self.check_transition(old, run);
                self.check_suspension_transition(old, run, commit);
                self.check_workflow_transition(old, run);
            }
            self.check_retry_transition(old.as_ref(), run);
            if runs::is_release(old.as_ref(), run) {
                released_runs.push(run);
            }
        }
        for run in released_runs {
            self.check_release(run);
        }
        self.check_mailboxes(commit, &journal_pages);
        self.check_deletions(commit);
        if !runs.is_empty() {
            self.check_concurrency_limits();
        }
    }
}
