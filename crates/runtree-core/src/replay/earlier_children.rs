//! The children of earlier attempts that the current attempt has not requested.

use std::{collections::VecDeque, sync::Arc};

use super::input_fields::InputIndex;
use crate::{
    schema::Run,
    types::{ChildKind, Failure, FailureKind, HashMap, HashSet, Id, Json, Millis, Status, When},
};

/// The length at which an input is cut in a mismatch's message, so that both inputs fit.
const MAX_SHOWN_INPUT_BYTES: usize = 1_500;

/// A request that matches no existing child.
pub struct ChildRequest<'a> {
    pub kind: ChildKind,
    pub when: When,
    pub activity: &'a Arc<str>,
    pub input: &'a Json,
    /// The activity has `recoveries = 0`.
    pub is_at_most_once: bool,
}

type GroupKey = (ChildKind, When, Arc<str>);

impl ChildRequest<'_> {
    fn to_group_key(&self) -> GroupKey {
        let when = if self.kind == ChildKind::Queue { self.when } else { When::default() };
        (self.kind, when, self.activity.clone())
    }
}

/// The earlier child that a request appears to repeat.
#[derive(Clone)]
pub struct Mismatch {
    pub earlier_id: Id,
    pub earlier_created_at: Millis,
    earlier_input: Json,
}

fn shorten_input(input: &Json) -> String {
    let text = input.as_str();
    let shown_text = &text[..text.floor_char_boundary(MAX_SHOWN_INPUT_BYTES)];
    if shown_text.len() < text.len() { format!("{shown_text}…") } else { text.into() }
}

impl Mismatch {
    pub fn to_failure(&self, request: &ChildRequest) -> Failure {
        let message = format!(
            "this {} of `{}` has the input {}, but an earlier attempt made run {} with the input \
             {}; correct the code and resume the run, or resume it with --match-by-order to keep \
             that child or with --start-new to create another",
            request.kind,
            request.activity,
            shorten_input(request.input),
            self.earlier_id,
            shorten_input(&self.earlier_input),
        );
        Failure::new(FailureKind::ReplayMismatch, message)
    }
}

/// Whether a new child could repeat the effect of `child`, which an earlier attempt of `parent`, or
/// a run that it retries, has created.
pub fn is_match_candidate(parent: &Run, child: &Run) -> bool {
    let Some(parent_ref) = child.parent.filter(|parent_ref| parent_ref.attempt.is_some()) else {
        return false;
    };
    let is_own_child = child.is_listed_by(parent.id);
    let is_excluded_queue_child =
        parent_ref.when.is_some_and(|when| when == When::Success || !is_own_child);
    if child.key.is_some() || is_excluded_queue_child {
        return false;
    }
    // A retry reuses the partial results of a failed child, which a new child would repeat.
    let has_partial_results = child.children.count() > 0
        || child.metadata().retried_as.is_some()
        || child.metadata().journal.is_some_and(|journal| journal.has_success);
    !child.status.is_final()
        || child.status == Status::Succeeded
        || (!is_own_child && has_partial_results)
}

/// The candidates with one operation, condition and activity.
#[derive(Default)]
struct CandidateGroup {
    /// Indexes in `candidates`, in creation order.
    indexes: VecDeque<usize>,
    inputs: InputIndex,
    has_at_most_once_child: bool,
    /// It is the only child of its activity, and another child or a recorded operation followed it.
    is_single_stage: bool,
    has_warned: bool,
}

pub struct EarlierChildren {
    candidates: Vec<Mismatch>,
    groups: HashMap<GroupKey, CandidateGroup>,
}

impl EarlierChildren {
    /// `children` has all earlier children in creation order, with the input of each that is a
    /// [candidate](is_match_candidate). `is_last_followed` says whether a step, a sleep or a wait for a
    /// signal began after the last of them.
    pub fn new(mut children: Vec<(Arc<Run>, Option<Json>)>, is_last_followed: bool) -> Self {
        // A child and its retry are one child, with the id that the parent's code derives.
        let listed_ids: HashSet<_> = children.iter().map(|(child, _)| child.id).collect();
        let mut seen_ids = HashSet::default();
        children.retain(|(child, _)| {
            let is_requested = child.parent.is_some_and(|parent| parent.attempt.is_some());
            let is_retry = child.get_earlier_runs().iter().any(|run| listed_ids.contains(&run.id))
                || child.retry_of.is_some_and(|id| listed_ids.contains(&id));
            is_requested && !is_retry && seen_ids.insert(child.id)
        });
        let mut child_counts = HashMap::<&str, usize>::default();
        for (child, _) in &children {
            *child_counts.entry(&child.activity).or_default() += 1;
        }
        let mut earlier = Self { candidates: Vec::new(), groups: HashMap::default() };
        for (child_index, (child, input)) in children.iter().enumerate() {
            let (Some(input), Some(parent)) = (input, child.parent) else { continue };
            let key = (parent.child_kind, parent.when.unwrap_or_default(), child.activity.clone());
            let group = earlier.groups.entry(key).or_default();
            group.indexes.push_back(earlier.candidates.len());
            group.inputs.insert(earlier.candidates.len(), input);
            group.has_at_most_once_child |= child.is_at_most_once() && !child.metadata().is_manual;
            group.is_single_stage = child_counts[&*child.activity] == 1
                && (is_last_followed || child_index + 1 < children.len());
            earlier.candidates.push(Mismatch {
                earlier_id: child.id,
                earlier_created_at: child.created_at,
                earlier_input: input.clone(),
            });
        }
        earlier
    }

    /// Returns a warning for the first `request` of its group that is no mismatch, but leaves an earlier
    /// child unmatched. Call it after [`EarlierChildren::find_mismatch`].
    pub fn take_warning(&mut self, request: &ChildRequest) -> Option<String> {
        let group = self.groups.get_mut(&request.to_group_key())?;
        if group.indexes.is_empty() || std::mem::replace(&mut group.has_warned, true) {
            return None;
        }
        Some(format!(
            "this {} of `{}` made a new child, though an earlier attempt made one with \
             another input; if they are meant to be the same, give it a key",
            request.kind, request.activity
        ))
    }

    /// Returns the child that `request` appears to repeat, among those not in `matched_ids`.
    pub fn find_mismatch(
        &mut self,
        request: &ChildRequest,
        matched_ids: &HashSet<Id>,
    ) -> Option<Mismatch> {
        let group = self.groups.get_mut(&request.to_group_key())?;
        let is_unmatched = |index: usize| !matched_ids.contains(&self.candidates[index].earlier_id);
        while group.indexes.pop_front_if(|index| !is_unmatched(*index)).is_some() {}
        let first_index = *group.indexes.front()?;
        let matches_any_input =
            request.is_at_most_once || group.has_at_most_once_child || group.is_single_stage;
        let index = group.inputs.find(request.input, is_unmatched);
        Some(self.candidates[index.or(matches_any_input.then_some(first_index))?].clone())
    }
}
