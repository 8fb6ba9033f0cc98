//! Matches an attempt's requests with the children of earlier attempts, and of the runs that it
//! retries. See [`runtree_core::replay`] and [`runtree_core::retry`].

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use runtree_core::{
    ChildKind, Id, Json, MismatchDecision, OnInputChange, Run,
    journal::Journal,
    lifecycle::NewRun,
    replay::{ChildRequest, EarlierChildren, Mismatch, is_match_candidate},
    retry::{ChildResolution, needs_late_examination, resolve_child},
    schema::{OperationKind, OperationResult, RecordKind},
    types::{HashMap, HashSet},
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::attempt::Attempt;
use crate::{Result, retry::retry_indefinitely, services::submitter::SubmitRequest};

/// How long concurrent requests may take to claim an earlier child before another request is held
/// to be its repetition.
const CLAIM_DELAY: Duration = Duration::from_secs(1);

/// An operator's decision for one request, as the journal stores it.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct ChildMatch {
    earlier_id: Id,
    decision: MismatchDecision,
}

/// The ids of the earlier children.
struct EarlierIds {
    /// In creation order.
    list: Vec<Id>,
    set: HashSet<Id>,
    /// A step, a sleep or a wait for a signal began after the last of them.
    is_last_followed: bool,
}

#[derive(Default)]
pub(super) struct ChildReplay {
    earlier_ids: OnceCell<EarlierIds>,
    /// Their records are read only if a request matches none of them.
    earlier_children: OnceCell<Mutex<EarlierChildren>>,
    state: Mutex<ReplayState>,
}

#[derive(Default)]
struct ReplayState {
    /// The earlier children that this attempt has requested, or that a decision has replaced.
    matched_ids: HashSet<Id>,
    /// By the id of the requested child.
    decisions: HashMap<Id, ChildMatch>,
    /// For each child that a retry has resolved to another id, the id that its request derived.
    requested_ids: HashMap<Id, Id>,
}

impl Attempt {
    /// Returns the id by which earlier runs knew the child `id`.
    pub(super) fn get_requested_id(&self, id: Id) -> Id {
        let replay = self.children.lock().replay.clone();
        replay.and_then(|replay| replay.state.lock().requested_ids.get(&id).copied()).unwrap_or(id)
    }

    /// Returns the id by which every attempt and every retry of this run knows the run `id`. The id of
    /// its parent or its child changes when that is retried, but the mailbox stays the same.
    pub async fn resolve_stable_id(&self, id: Id) -> Result<Id> {
        if self.run.parent.is_none_or(|parent| parent.id != id) {
            return Ok(self.get_requested_id(id));
        }
        let parent_ids = [id];
        let parents =
            retry_indefinitely(|| self.engine().reader.read_existing_runs(&parent_ids)).await?;
        Ok(parents.first().map_or(id, |parent| parent.get_origin_id()))
    }

    /// Gives each of `children` the id of the existing child that it stands for, if there is one. On a
    /// replay mismatch it returns only once the attempt has ended.
    pub(super) async fn match_earlier_children(
        self: &Arc<Self>,
        kind: ChildKind,
        request: &SubmitRequest,
        children: &mut [NewRun],
    ) -> Result<()> {
        let is_retry = !self.run.get_earlier_runs().is_empty();
        if self.run.is_built_in() && !is_retry {
            return Ok(());
        }
        let replay = self.children.lock().replay.get_or_insert_default().clone();
        if !replay.earlier_ids.initialized() {
            // A separate task, so that a request which is no longer polled blocks no other.
            let (attempt, replay) = (self.clone(), replay.clone());
            self.spawn_wait(async move {
                replay
                    .earlier_ids
                    .get_or_try_init(|| attempt.read_earlier_ids(&replay))
                    .await
                    .map(drop)
            })
            .await?;
        }
        let earlier = replay.earlier_ids.get().expect("the ids have been read");
        let earlier_ids = &earlier.set;
        let mut new_children = Vec::new();
        let has_unmatched_children = {
            let mut state = replay.state.lock();
            for child in children.iter_mut() {
                let decision = state.decisions.get(&child.id).copied();
                if let Some(ChildMatch { earlier_id, decision: MismatchDecision::MatchByOrder }) =
                    decision
                {
                    child.id = earlier_id;
                }
                if earlier_ids.contains(&child.id) {
                    state.matched_ids.insert(child.id);
                } else if child.key.is_none() && decision.is_none() {
                    new_children.push(child);
                }
            }
            state.matched_ids.len() < earlier_ids.len()
        };
        let is_checked = self
            .get_definition()
            .is_some_and(|definition| definition.on_input_change == OnInputChange::Block);
        if is_checked && has_unmatched_children && !new_children.is_empty() {
            self.check_new_children(&replay, kind, request, new_children).await?;
        }
        if is_retry && kind != ChildKind::Queue {
            self.resolve_children(&replay, earlier_ids, children).await?;
        }
        Ok(())
    }

    async fn read_earlier_ids(&self, replay: &ChildReplay) -> Result<EarlierIds> {
        let reader = &self.engine().reader;
        let run_ids = Vec::from_iter(self.run.get_earlier_runs().iter().map(|earlier| earlier.id));
        let mut parents = retry_indefinitely(|| reader.read_existing_runs(&run_ids)).await?;
        parents.push(self.run.clone());
        let mut ids = Vec::new();
        for parent in &parents {
            let child_refs = retry_indefinitely(|| reader.read_child_refs(parent, 0)).await?;
            ids.extend(child_refs.iter().map(|child| child.id));
        }
        if let Some(journal) = self.load_existing_journal().await? {
            let mut state = replay.state.lock();
            for (name, result) in journal.lock().list_results(OperationKind::ChildMatch) {
                if let OperationResult::Value(value) = result {
                    let child_match: ChildMatch = value.decode()?;
                    if child_match.decision == MismatchDecision::StartNew {
                        state.matched_ids.insert(child_match.earlier_id);
                    }
                    state.decisions.insert(name.parse()?, child_match);
                }
            }
        }
        // Retries list some children again, so the last child is one of the parent that has most.
        let furthest_parent = parents
            .iter()
            .max_by_key(|parent| (parent.children.count(), parent.metadata().followed_child_count));
        let is_last_followed = furthest_parent.is_some_and(|parent| {
            parent.metadata().followed_child_count == parent.children.count()
        });
        Ok(EarlierIds { set: ids.iter().copied().collect(), list: ids, is_last_followed })
    }

    async fn read_earlier_children(&self, replay: &ChildReplay) -> Result<Mutex<EarlierChildren>> {
        let reader = &self.engine().reader;
        let earlier =
            replay.earlier_ids.get().expect("the ids are read before any request is checked");
        let children = retry_indefinitely(|| reader.read_existing_runs(&earlier.list)).await?;
        let candidates = {
            let matched_ids = &replay.state.lock().matched_ids;
            let is_candidate = |child: &&Arc<_>| {
                is_match_candidate(&self.run, child) && !matched_ids.contains(&child.id)
            };
            Vec::from_iter(children.iter().filter(is_candidate).cloned())
        };
        let inputs =
            retry_indefinitely(|| reader.read_payloads(RecordKind::Input, &candidates)).await?;
        let mut inputs: HashMap<_, _> =
            candidates.iter().map(|child| child.id).zip(inputs).collect();
        let add_input = |child: Arc<Run>| {
            let input = inputs.remove(&child.id);
            (child, input)
        };
        Ok(Mutex::new(EarlierChildren::new(
            children.into_iter().map(add_input).collect(),
            earlier.is_last_followed,
        )))
    }

    /// Handles each of `children`, which match no earlier child, that appears to repeat one.
    async fn check_new_children(
        self: &Arc<Self>,
        replay: &Arc<ChildReplay>,
        kind: ChildKind,
        request: &SubmitRequest,
        children: Vec<&mut NewRun>,
    ) -> Result<()> {
        if !replay.earlier_children.initialized() {
            let (attempt, replay) = (self.clone(), replay.clone());
            self.spawn_wait(async move {
                replay
                    .earlier_children
                    .get_or_try_init(|| attempt.read_earlier_children(&replay))
                    .await
                    .map(drop)
            })
            .await?;
        }
        let earlier_children = replay.earlier_children.get().expect("the children have been read");
        let catalog = &self.session.worker.catalog;
        let scope = request.scope.as_deref().unwrap_or_default();
        let definition =
            retry_indefinitely(|| catalog.resolve_target(&request.target, scope)).await?;
        let count_matches = || replay.state.lock().matched_ids.len();
        let mut has_waited = false;
        let mut decisions = Vec::new();
        for child in children {
            let child_request = ChildRequest {
                kind,
                when: request.when,
                activity: &child.activity,
                input: &child.input,
                is_at_most_once: definition.recoveries == 0,
            };
            let find_mismatch = || -> Option<Mismatch> {
                earlier_children
                    .lock()
                    .find_mismatch(&child_request, &replay.state.lock().matched_ids)
            };
            while !has_waited && find_mismatch().is_some() {
                let match_count = count_matches();
                tokio::time::sleep(CLAIM_DELAY).await;
                has_waited = count_matches() == match_count;
            }
            let Some(mismatch) = find_mismatch() else {
                let warning = earlier_children.lock().take_warning(&child_request);
                if let Some(warning) = warning {
                    self.append_log(warning);
                }
                continue;
            };
            let Some(decision) =
                self.run.get_mismatch_decision(&child.activity, mismatch.earlier_created_at)
            else {
                let failure = mismatch.to_failure(&child_request);
                return Err(self.interrupt_for_mismatch(failure, child.activity.clone()).await);
            };
            let earlier_id = mismatch.earlier_id;
            replay.state.lock().matched_ids.insert(earlier_id);
            let operation = Journal::get_unique_operation(
                OperationKind::ChildMatch,
                child.id.to_string().into(),
            );
            let value = Json::encode(&ChildMatch { earlier_id, decision })?;
            decisions.push((operation, Some(OperationResult::Value(value))));
            if decision == MismatchDecision::MatchByOrder {
                child.id = earlier_id;
            }
        }
        if decisions.is_empty() { Ok(()) } else { self.record_results(decisions).await }
    }

    async fn resolve_earlier_child(&self, child: Arc<Run>) -> Result<ChildResolution> {
        if needs_late_examination(&self.run, &child) {
            let retries = &self.session.worker.retries;
            if retry_indefinitely(|| retries.examine_run_tree(child.clone()))
                .await?
                .needs_decision()
            {
                return Ok(ChildResolution::Reuse);
            }
        }
        Ok(resolve_child(&self.run, &child))
    }

    /// Replaces the id of each of `children` that an earlier run has created with that of the run
    /// which represents it now, or of the retry that this run must create for it.
    async fn resolve_children(
        &self,
        replay: &ChildReplay,
        earlier_ids: &HashSet<Id>,
        children: &mut [NewRun],
    ) -> Result<()> {
        let reader = &self.engine().reader;
        let mut unresolved = Vec::from_iter(
            children
                .iter_mut()
                .filter(|child| earlier_ids.contains(&child.id))
                .map(|child| (child.id, child)),
        );
        while !unresolved.is_empty() {
            let ids = Vec::from_iter(unresolved.iter().map(|(_, child)| child.id));
            let mut resolutions = Vec::with_capacity(ids.len());
            for run in retry_indefinitely(|| reader.read_runs(&ids)).await? {
                resolutions.push(match run {
                    Some(run) => Some(self.resolve_earlier_child(run).await?),
                    None => None,
                });
            }
            let mut resolutions = resolutions.into_iter();
            let mut state = replay.state.lock();
            unresolved.retain_mut(|(requested_id, child)| {
                let resolution = resolutions.next().flatten();
                let mut is_unresolved = false;
                match resolution {
                    Some(ChildResolution::Reuse) => child.retry_of = None,
                    Some(ChildResolution::FollowRetry(retry_id)) => {
                        child.retry_of = Some(std::mem::replace(&mut child.id, retry_id));
                        is_unresolved = true;
                    }
                    Some(ChildResolution::Retry) => {
                        child.retry_of = Some(child.id);
                        child.id = child.id.derive_retry_id();
                    }
                    // Retention has deleted it, so it is created again.
                    None => {}
                }
                if child.id != *requested_id {
                    state.requested_ids.insert(child.id, *requested_id);
                }
                if earlier_ids.contains(&child.id) {
                    state.matched_ids.insert(child.id);
                }
                is_unresolved
            });
        }
        Ok(())
    }
}
