//! Which run trees retention deletes, and how many.

use std::sync::Arc;

use crate::{
    retention::{compute_byte_budget, get_max_bytes, is_failure},
    schema::{MemoryUsage, NamespaceSettings, Run, estimate_retained_bytes},
    types::{HashMap, HashSet, Id, Millis},
};

/// A number of runs and their estimated size: those of a tree, or those still to be deleted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub run_count: u64,
    pub byte_count: u64,
}

impl Usage {
    pub const UNLIMITED: Self = Self { run_count: u64::MAX, byte_count: u64::MAX };

    pub fn from_run_count(run_count: u64) -> Self {
        Self { run_count, byte_count: 0 }
    }

    pub fn from_byte_count(byte_count: u64) -> Self {
        Self { run_count: 0, byte_count }
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    pub fn subtract(&mut self, other: Self) {
        self.run_count = self.run_count.saturating_sub(other.run_count);
        self.byte_count = self.byte_count.saturating_sub(other.byte_count);
    }
}

/// Which trees a pass may delete.
#[derive(Clone, Copy)]
pub struct DeletionCriteria {
    /// All of its runs have ended by this time.
    pub ended_by: Millis,
    pub includes_failures: bool,
}

impl DeletionCriteria {
    pub fn matches(self, run: &Run) -> bool {
        run.is_deletable()
            && run.ended_at.is_some_and(|ended_at| ended_at <= self.ended_by)
            && (self.includes_failures || !is_failure(run))
    }
}

/// The settings that a process applies if it executes only its own runs. It stores none, so the
/// higher of its `own` and the namespace's `stored` value applies.
pub fn merge_scoped_settings(
    stored: NamespaceSettings,
    own: NamespaceSettings,
    memory: Option<MemoryUsage>,
) -> NamespaceSettings {
    let effective = NamespaceSettings {
        retention_ms: Some(stored.get_retention_ms()),
        max_runs: Some(stored.get_max_runs()),
        max_bytes: Some(get_max_bytes(stored, memory)),
        ..stored
    };
    effective.raise_to(own)
}

/// How much a namespace is over one of its limits.
#[derive(Clone, Copy)]
pub struct Excess {
    pub amount: Usage,
    limit: Usage,
}

impl Excess {
    pub fn from_run_count(settings: NamespaceSettings, run_count: u64) -> Self {
        let max_runs = settings.get_max_runs();
        Self {
            amount: Usage::from_run_count(run_count.saturating_sub(max_runs)),
            limit: Usage::from_run_count(max_runs),
        }
    }

    /// Over the budget, the amount has a twentieth of the budget added, so that the next pass is
    /// not due at once.
    pub fn from_retained_bytes(
        settings: NamespaceSettings,
        memory: Option<MemoryUsage>,
        retained_bytes: u64,
    ) -> Self {
        let budget = compute_byte_budget(settings, memory, retained_bytes);
        let byte_count =
            if retained_bytes > budget { retained_bytes - budget + budget / 20 } else { 0 };
        Self { amount: Usage::from_byte_count(byte_count), limit: Usage::from_byte_count(budget) }
    }

    /// Removes and returns the part of the amount that trees with a failed run must cover, given
    /// that they use `failed_usage`. They are deleted only beyond nine tenths of the limit, which
    /// leaves room for recent results until those are read.
    pub fn take_failure_share(&mut self, failed_usage: Usage) -> Usage {
        let mut share = failed_usage;
        share.subtract(Usage {
            run_count: self.limit.run_count / 10 * 9,
            byte_count: self.limit.byte_count / 10 * 9,
        });
        share.run_count = share.run_count.min(self.amount.run_count);
        share.byte_count = share.byte_count.min(self.amount.byte_count);
        self.amount.subtract(share);
        share
    }
}

/// The usage of each run tree in which all runs so far have matched the criteria.
pub struct TreeUsages {
    criteria: DeletionCriteria,
    pub by_root: HashMap<Id, Usage>,
    /// Pairs of a root and a retry that depends on its run tree, if that retry still exists.
    pub dependents: Vec<(Id, Id)>,
}

impl TreeUsages {
    /// Removes the `roots` that do not match, and begins an empty total for each other one.
    pub fn new(roots: &mut Vec<Arc<Run>>, criteria: DeletionCriteria) -> Self {
        roots.retain(|root| criteria.matches(root));
        let by_root = roots.iter().map(|root| (root.id, Usage::default())).collect();
        Self { criteria, by_root, dependents: Vec::new() }
    }

    /// Adds a run to its tree's total, or excludes the tree if the run does not match.
    pub fn add_run(&mut self, run: &Run) {
        if !self.criteria.matches(run) {
            self.by_root.remove(&run.get_root_id());
        } else if let Some(usage) = self.by_root.get_mut(&run.get_root_id()) {
            usage.run_count += 1;
            usage.byte_count += estimate_retained_bytes(run);
            let retry_ids =
                run.metadata().retried_as.into_iter().chain(run.metadata().retained_for);
            self.dependents.extend(retry_ids.map(|retry_id| (run.get_root_id(), retry_id)));
        }
    }

    /// Excludes the trees on which one of `existing_retries` depends.
    pub fn exclude_dependencies(&mut self, existing_retries: &[Arc<Run>]) {
        let retry_ids: HashSet<_> = existing_retries.iter().map(|retry| retry.id).collect();
        for (root_id, _) in self.dependents.iter().filter(|(_, id)| retry_ids.contains(id)) {
            self.by_root.remove(root_id);
        }
    }

    /// Keeps the first matching `roots` that are needed to cover `excess`, and subtracts them from
    /// it.
    pub fn select_roots(&self, roots: &mut Vec<Arc<Run>>, excess: &mut Usage) {
        roots.retain(|root| match self.by_root.get(&root.id) {
            Some(usage) if !excess.is_zero() => {
                excess.subtract(*usage);
                true
            }
            _ => false,
        });
    }
}

/// Removes the detached `roots` whose parent, one of `parents`, is still active. Another attempt of
/// that parent would create them again.
pub fn exclude_replayable_roots(roots: &mut Vec<Arc<Run>>, parents: &[Arc<Run>]) {
    let active_parent_ids: HashSet<_> =
        parents.iter().filter(|parent| !parent.is_deletable()).map(|parent| parent.id).collect();
    roots.retain(|root| {
        root.get_streaming_flow_id().is_some()
            || root.parent.is_none_or(|parent_ref| !active_parent_ids.contains(&parent_ref.id))
    });
}
