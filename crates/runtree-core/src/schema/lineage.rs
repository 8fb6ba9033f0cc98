//! The stored state of retries and of replay mismatches.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Run, names::id_prefix};
use crate::types::{Id, Millis, Status, string_enum};

/// A run whose results a retry reuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EarlierRun {
    pub id: Id,
    /// The journal pages below this position are stored under `id` or a still earlier run.
    pub journal_end_position: u32,
}

string_enum! {
    /// How a run came to be in its parent's list of children.
    #[derive(Default)]
    ChildOrigin {
        /// The parent created it.
        #[default]
        Created = "created",
        /// An earlier run created it, and the parent, a retry, reuses its result.
        Reused = "reused",
        /// It retries a failed descendant of a run whose result the parent reuses.
        Retried = "retried",
    }
}

string_enum! {
    /// How an operator resolves a replay mismatch.
    MismatchDecision {
        /// The request gets the child of the earlier attempt, which keeps its input.
        MatchByOrder = "match_by_order",
        /// The request creates a new child.
        StartNew = "start_new",
    }
}

/// The latest replay mismatch of a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MismatchState {
    /// The activity of the child whose input has changed.
    pub activity: Arc<str>,
    pub blocked_at: Millis,
    /// The attempt that found it.
    pub attempt: u32,
    /// `None` while the run is blocked.
    pub decision: Option<MismatchDecision>,
}

impl Id {
    /// Derives the id of this run's only retry, in the same shard.
    pub fn derive_retry_id(self) -> Self {
        Self::from_name_parts(&[id_prefix::RETRY, &self.to_string(), "", ""])
            .with_shard(self.shard())
    }
}

impl Run {
    /// Returns the runs whose results this run reuses, oldest first.
    pub fn get_earlier_runs(&self) -> &[EarlierRun] {
        &self.metadata().earlier_runs
    }

    /// Returns the id of the first run in its chain of retries that reuse results.
    pub fn get_origin_id(&self) -> Id {
        self.get_earlier_runs().first().map_or(self.id, |earlier| earlier.id)
    }

    pub fn is_blocked_by_mismatch(&self) -> bool {
        self.metadata().mismatch.as_ref().is_some_and(|mismatch| mismatch.decision.is_none())
    }

    /// Returns the operator's decision for a mismatch with an earlier child of `activity`.
    ///
    /// It covers the attempt that was resumed. That attempt may be suspended before it has requested
    /// every child, so it also covers the children of the same activity that existed at the time.
    pub fn get_mismatch_decision(
        &self,
        activity: &str,
        child_created_at: Millis,
    ) -> Option<MismatchDecision> {
        let mismatch = self.metadata().mismatch.as_ref()?;
        let is_same_change =
            *mismatch.activity == *activity && child_created_at <= mismatch.blocked_at;
        mismatch.decision.filter(|_| is_same_change || self.attempt == mismatch.attempt + 1)
    }

    /// Whether the run is in the list of children of `parent_id`.
    pub fn is_listed_by(&self, parent_id: Id) -> bool {
        self.metadata().reused_by == Some(parent_id)
            || self.parent.is_some_and(|parent| parent.id == parent_id)
    }

    /// Whether a retry would keep the run's result as it is. That of a flow or a batch is incomplete
    /// if an item has failed.
    pub fn has_complete_result(&self) -> bool {
        let has_failed_items = self.progress.is_some_and(|progress| progress.failed > Some(0));
        self.status == Status::Succeeded && !(self.is_built_in() && has_failed_items)
    }

    /// Whether a retry of its parent reuses or attaches the run, instead of executing it again.
    pub fn is_reusable(&self) -> bool {
        !self.status.is_final() || self.has_complete_result()
    }
}
