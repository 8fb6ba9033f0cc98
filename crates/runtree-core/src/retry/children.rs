//! Matches a retry's request for a child with the earlier runs' children.

use super::plan::has_unknown_effect;
use crate::{
    schema::Run,
    types::{ChildKind, Id},
};

/// What a retry does with a child that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChildResolution {
    /// It uses the child's result, or attaches to it if it has not ended.
    Reuse,
    /// The child is represented by its retry, which must be resolved next.
    FollowRetry(Id),
    /// It creates the child's retry.
    Retry,
}

pub fn resolve_child(parent: &Run, child: &Run) -> ChildResolution {
    match child.metadata().retried_as {
        // The attempts of one run agree on its children.
        _ if child.is_listed_by(parent.id) => ChildResolution::Reuse,
        Some(retry_id) => ChildResolution::FollowRetry(retry_id),
        None if child.is_reusable() => ChildResolution::Reuse,
        // It was still running when the retry was planned, so nobody has decided to repeat it.
        None if has_unknown_effect(child) && !parent.metadata().is_reuse_forced => {
            ChildResolution::Reuse
        }
        None => ChildResolution::Retry,
    }
}

/// Whether `child`, which `parent` would retry, may have failed after that retry was planned, with
/// descendants that nobody has examined. If a [`RetryPlanner`](super::RetryPlanner) then finds a
/// risk, `parent` must see the failure instead.
pub fn needs_late_examination(parent: &Run, child: &Run) -> bool {
    let is_call = child.parent.is_some_and(|parent| parent.child_kind == ChildKind::Call);
    // A call has ended before its caller's retry is planned, unless it is a retry of its own.
    let may_have_been_running = !is_call || child.root_id.is_none();
    may_have_been_running
        && child.children.count() > 0
        && !parent.metadata().is_reuse_forced
        && resolve_child(parent, child) == ChildResolution::Retry
}
