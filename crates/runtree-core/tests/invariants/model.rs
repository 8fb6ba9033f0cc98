//! A model of clients, workers and coordinators whose steps interleave in any order.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use runtree_core::{
    AttemptOwner, ChildFingerprint, ChildKind, Code, Failure, FailureKind, Id, IdempotencyKey,
    Json, Millis, ReplyTo, Retries, Status, When,
    deferred::{AcquireExchangeLease, ExchangeTask, ReleaseExchangeLease},
    lease::{ReclaimAttempts, SetClaimPermission},
    lifecycle::{
        AttemptOutcome, AttemptUpdate, CancelRun, ClaimRuns, FinishAttempt, FireTimer, NewRun,
        QuarantineMode, SpawnChildren, SubmitEach, SubmitRuns, UpdateAttempt,
    },
    outbox::RepublishRuns,
    reply::RecordReplies,
    schema::{Index, OutboxEntry, decode_claim_entry, decode_entry_run_ids, decode_entry_time},
    transaction::RemoveIndexEntry,
};

use crate::store::MemoryStore;

pub const RETRIES: Retries = {
    let mut retries = Retries::DEFAULT;
    retries.attempts = 3;
    retries
};
pub const RECOVERIES: u32 = 1;
const ACTIVITY: &str = "a";
const STEP_DURATION_MS: Millis = 400;
const PARK_AFTER_MS: Millis = 500;
const ALWAYS_NACK: u32 = u32::MAX;

/// Each `usize` is a selector: it chooses among the runs, attempts or entries that exist when the
/// step is executed, and among the step's variations.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Submit { key: Option<u8>, input_size: u8, is_delayed: bool },
    Claim(usize),
    Spawn { selector: usize, relation: ChildRelation, input_size: u8, child_count: u32 },
    QueueAfter(usize, When),
    SetWaiting(usize, bool),
    Succeed(usize),
    Fail(usize),
    StopAttempt(usize),
    Cancel(usize),
    CrashWorker,
    FireTimer(usize),
    Republish(usize),
    ProcessExchange(usize),
    SendReplies(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct ChildRelation {
    pub kind: ChildKind,
    pub when: When,
    pub is_detached: bool,
}

#[derive(Default)]
pub struct Model {
    pub store: MemoryStore,
    /// Every attempt that was claimed and has not reported its outcome, including stale ones.
    attempts: Vec<(Id, u32)>,
    worker_id: Id,
    /// The source of unique ids and claim tokens.
    sequence_number: u32,
    /// Each child that was ever requested, and the last attempt that requested it.
    pub requesting_attempts: BTreeMap<Id, Option<u32>>,
    pub cancelled_run_ids: BTreeSet<Id>,
    /// The reply queues that expect a reply, will eventually accept it, and have not received it.
    pub queues_awaiting_reply: BTreeSet<String>,
    /// How many more replies each reply queue will reject.
    remaining_nack_counts: BTreeMap<String, u32>,
    /// The input size with which each idempotency key was first used.
    first_input_sizes: BTreeMap<u8, u8>,
    /// The attempt that executed the last step, if one did.
    pub acting_attempt: Option<(Id, u32)>,
}

fn select_element<T: Clone>(elements: &[T], selector: usize) -> Option<T> {
    elements.get(selector.checked_rem(elements.len())?).cloned()
}

/// Whether the process that executes a step crashes before its last command: one time in four.
fn should_crash(selector: usize) -> bool {
    selector % 4 == 3
}

/// Builds a value that is too large to be stored inline if `size` is 2 or more.
fn build_value(size: u8) -> Json {
    Json::encode(&"v".repeat(usize::from(size) * 400)).unwrap()
}

impl Model {
    pub fn new() -> Self {
        let mut model = Self::default();
        // This starts the first worker.
        model.execute_step(Step::CrashWorker);
        model
    }

    /// Returns `None` if there was nothing for `step` to act on.
    pub fn execute_step(&mut self, step: Step) -> Option<()> {
        self.store.now += STEP_DURATION_MS;
        self.acting_attempt = None;
        match step {
            Step::Submit { key, input_size, is_delayed } => {
                self.submit_run(key, input_size, is_delayed);
            }
            Step::Claim(selector) => self.claim_runs(selector)?,
            Step::Spawn { selector, mut relation, input_size, child_count } => {
                let (parent_id, attempt) = self.select_acting_attempt(selector)?;
                relation.is_detached &= relation.kind != ChildKind::Call;
                let input = build_value(input_size);
                let fingerprint =
                    ChildFingerprint::new(relation.kind, relation.when, ACTIVITY, None, &input);
                let child_ids = (0..child_count)
                    .map(|index| parent_id.derive_child_id(fingerprint, index))
                    .collect();
                self.spawn_children(parent_id, Some(attempt), relation, child_ids);
            }
            Step::QueueAfter(selector, when) => {
                let child_id = self.generate_id();
                let parent_id = select_element(&self.list_run_ids(), selector)?;
                let relation = ChildRelation { kind: ChildKind::Queue, when, is_detached: false };
                self.spawn_children(parent_id, None, relation, vec![child_id]);
            }
            Step::SetWaiting(selector, is_waiting) => {
                let (run_id, attempt) = self.select_acting_attempt(selector)?;
                let update =
                    if is_waiting { AttemptUpdate::Waiting(None) } else { AttemptUpdate::Resumed };
                self.store.execute_command(&UpdateAttempt { run_id, attempt, update }).unwrap();
            }
            Step::Succeed(selector) => {
                let output = build_value(selector as u8 % 3);
                self.finish_attempt(selector, AttemptOutcome::Succeeded(output))?;
            }
            Step::Fail(selector) => {
                let failure = Failure::new(FailureKind::Error, "no");
                let retries = (selector % 3 > 0).then_some(RETRIES);
                let outcome = AttemptOutcome::Failed { failure, retries, jitter: 0 };
                self.finish_attempt(selector, outcome)?;
            }
            Step::StopAttempt(selector) => {
                self.finish_attempt(selector, AttemptOutcome::Stopped)?
            }
            Step::Cancel(selector) => {
                let run_id = select_element(&self.list_run_ids(), selector)?;
                self.cancelled_run_ids.insert(run_id);
                self.store.execute_command(&CancelRun(run_id)).unwrap();
            }
            Step::CrashWorker => self.crash_worker(),
            Step::FireTimer(selector) => {
                let entry = select_element(&self.list_due_entries(Index::Timers), selector)?;
                self.store.execute_command(&FireTimer(entry)).unwrap();
            }
            Step::Republish(selector) => {
                let entry = select_element(&self.store.list_entries(Index::Outbox), selector)?;
                let outbox_entry = OutboxEntry::decode(&entry)?;
                let command = RepublishRuns { outbox_entry, message_count: selector % 3 + 1 };
                self.store.execute_command(&command).unwrap();
            }
            Step::ProcessExchange(selector) => self.process_exchange(selector)?,
            Step::SendReplies(selector) => self.send_replies(selector)?,
        }
        Some(())
    }

    fn generate_id(&mut self) -> Id {
        self.sequence_number += 1;
        Id::generate(0, self.sequence_number.into(), 0)
    }

    fn list_run_ids(&self) -> Vec<Id> {
        self.store.runs.keys().copied().collect()
    }

    fn list_due_entries(&self, index: Index) -> Vec<Bytes> {
        let mut entries = self.store.list_entries(index);
        entries.retain(|entry| decode_entry_time(entry) <= self.store.now);
        entries
    }

    fn select_acting_attempt(&mut self, selector: usize) -> Option<(Id, u32)> {
        self.acting_attempt = select_element(&self.attempts, selector);
        self.acting_attempt
    }

    fn build_claim(&mut self, run_ids: Vec<Id>) -> ClaimRuns {
        self.sequence_number += 1;
        let owner = AttemptOwner {
            worker_name: "w".into(),
            claim_token: self.sequence_number.into(),
            recoveries: RECOVERIES,
        };
        ClaimRuns {
            run_ids,
            activity: ACTIVITY.into(),
            worker_id: self.worker_id,
            owner,
            quarantine_mode: QuarantineMode::Group,
            traces: Vec::new(),
        }
    }

    fn submit_run(&mut self, key: Option<u8>, input_size: u8, is_delayed: bool) {
        let run_id = match key {
            Some(key) => Id::from_name_parts(&[&key.to_string()]).with_shard(0),
            None => self.generate_id(),
        };
        let queue = self.generate_id().to_string();
        let reply_to = ReplyTo { queue: queue.clone(), correlation_id: None, is_msgpack: false };
        let new_run = NewRun {
            reply_to: Some(Box::new(reply_to)),
            key: key.map(|key| IdempotencyKey::new(key.to_string(), &build_value(input_size))),
            delay_ms: if is_delayed { 1_000 } else { 0 },
            ..NewRun::new(run_id, ACTIVITY.into(), build_value(input_size))
        };
        let previous_run_count = self.store.runs.len();
        // `is_delayed` also selects the command, so that both are covered.
        let error = if is_delayed {
            self.store.execute_command(&SubmitRuns(vec![new_run])).err()
        } else {
            self.store.execute_command(&SubmitEach(vec![new_run])).unwrap().remove(0).err()
        };

        let nack_count = [0, 3, 0, 20, ALWAYS_NACK][self.sequence_number as usize % 5];
        self.remaining_nack_counts.insert(queue.clone(), nack_count);
        if error.is_none() && nack_count != ALWAYS_NACK {
            self.queues_awaiting_reply.insert(queue);
        }

        let first_input_size = key.and_then(|key| self.first_input_sizes.get(&key).copied());
        let is_conflict = first_input_size.is_some_and(|size| size != input_size);
        assert_eq!(error.map(|error| error.code()), is_conflict.then_some(Code::KeyConflict));
        assert_eq!(
            self.store.runs.len(),
            previous_run_count + usize::from(first_input_size.is_none()),
            "an idempotency key must create exactly one run"
        );
        if let Some(key) = key {
            self.first_input_sizes.entry(key).or_insert(input_size);
        }
    }

    fn claim_runs(&mut self, selector: usize) -> Option<()> {
        let entry = select_element(&self.store.list_entries(Index::Outbox), selector)?;
        let run_ids = OutboxEntry::decode(&entry)?.runs.iter().map(|(id, _)| *id).collect();
        let claim = self.build_claim(run_ids);
        let claimed_runs = self.store.execute_command(&claim).unwrap().runs;
        self.attempts.extend(claimed_runs.iter().map(|run| (run.id, run.attempt)));
        self.store.execute_command(&RemoveIndexEntry(Index::Outbox, entry)).unwrap();
        Some(())
    }

    fn spawn_children(
        &mut self,
        parent_id: Id,
        attempt: Option<u32>,
        relation: ChildRelation,
        child_ids: Vec<Id>,
    ) {
        let children =
            child_ids.iter().map(|id| NewRun::new(*id, ACTIVITY.into(), build_value(0))).collect();
        let is_single_call = relation.kind == ChildKind::Call && child_ids.len() == 1;
        let command = SpawnChildren {
            parent_id,
            attempt,
            kind: relation.kind,
            when: relation.when,
            is_detached: relation.is_detached,
            children,
            park_after_ms: PARK_AFTER_MS,
            inline_claim: is_single_call.then(|| self.build_claim(child_ids.clone())),
        };
        let new_child_count =
            child_ids.iter().filter(|id| !self.requesting_attempts.contains_key(id)).count();
        let expected_run_count = self.store.runs.len() + new_child_count;
        let Ok(spawned) = self.store.execute_command(&command) else { return };
        assert_eq!(self.store.runs.len(), expected_run_count, "a child must be created only once");
        self.requesting_attempts.extend(child_ids.into_iter().map(|id| (id, attempt)));
        if let Some(claim_entry) = &spawned.claim_entry {
            self.attempts.extend(decode_claim_entry(claim_entry));
        }
    }

    fn finish_attempt(&mut self, selector: usize, outcome: AttemptOutcome) -> Option<()> {
        let (run_id, attempt) = self.attempts.remove(selector.checked_rem(self.attempts.len())?);
        self.acting_attempt = Some((run_id, attempt));
        let completed_call_count =
            self.store.iter_calls(run_id).filter(|call| call.is_call_tree_complete()).count()
                as u32;
        let command = FinishAttempt { run_id, attempt, outcome, completed_call_count };
        self.store.execute_command(&command).ok()
    }

    fn send_replies(&mut self, selector: usize) -> Option<()> {
        let index = selector.checked_rem(self.store.unsent_replies.len())?;
        let (run_id, replies) = self.store.unsent_replies.remove(index);
        assert!(self.store.runs[&run_id].status.is_final(), "a reply preceded the end of its run");
        if should_crash(selector) {
            return Some(());
        }
        let mut completed_recipients = Vec::new();
        let mut was_nacked = false;
        for recipient in replies.recipients {
            let remaining_nack_count =
                self.remaining_nack_counts.get_mut(&recipient.queue).unwrap();
            if *remaining_nack_count > 0 {
                *remaining_nack_count -= 1;
                was_nacked = true;
            } else {
                self.queues_awaiting_reply.remove(&recipient.queue);
                completed_recipients.push(recipient);
            }
        }
        let nack_count = replies.nack_count;
        let command = RecordReplies { run_id, completed_recipients, was_nacked, nack_count };
        self.store.execute_command(&command).unwrap();
        Some(())
    }

    fn process_exchange(&mut self, selector: usize) -> Option<()> {
        let entry = select_element(&self.list_due_entries(Index::DeferredExchanges), selector)?;
        let parent_id = decode_entry_run_ids(&entry).next()?;
        let acquire = AcquireExchangeLease {
            parent_id,
            is_eager: false,
            can_declare_exchange: true,
            lease_duration_ms: 2_000,
        };
        let is_drained = match self.store.execute_command(&acquire).unwrap() {
            ExchangeTask::Publish { .. } => false,
            ExchangeTask::Drain(_) => true,
            ExchangeTask::None | ExchangeTask::LeasedElsewhere => return Some(()),
        };
        if !should_crash(selector) {
            let release = ReleaseExchangeLease {
                parent_id,
                is_drained,
                park_after_ms: PARK_AFTER_MS,
                check_after_ms: 5_000,
            };
            self.store.execute_command(&release).unwrap();
        }
        Some(())
    }

    /// Reaps the worker and starts another. The old attempts stay in the model, as if the worker
    /// were only paused.
    fn crash_worker(&mut self) {
        let late_claim = self.build_claim(self.list_run_ids());
        self.set_claim_permission(false);
        for claim_entry in self.store.list_entries(Index::ClaimedAttempts) {
            let command = ReclaimAttempts { claim_entry, crashed_by: Some(self.store.now) };
            self.store.execute_command(&command).unwrap();
        }
        assert_eq!(self.store.execute_command(&late_claim).unwrap_err().code(), Code::Fenced);
        assert!(self.store.runs.values().all(|run| run.status != Status::Running));
        self.worker_id = self.generate_id();
        self.set_claim_permission(true);
    }

    fn set_claim_permission(&mut self, is_granted: bool) {
        let command = SetClaimPermission { worker_id: self.worker_id, is_granted };
        self.store.execute_command(&command).unwrap();
    }
}
