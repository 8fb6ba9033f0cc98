//! The structures that a [`Run`](super::Run) and its log contain.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ChildOrigin;
use crate::types::{ChildKind, Id, Json, Millis, When};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogLine {
    pub logged_at: Millis,
    pub attempt: u32,
    pub text: String,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Option<Json>", into = "Option<Json>")]
pub enum Payload {
    Inline(Json),
    /// A large value has a separate record, so that the run's record stays cheap to rewrite.
    External,
}

impl From<Option<Json>> for Payload {
    fn from(json: Option<Json>) -> Self {
        json.map_or(Self::External, Self::Inline)
    }
}

impl From<Payload> for Option<Json> {
    fn from(payload: Payload) -> Self {
        match payload {
            Payload::Inline(json) => Some(json),
            Payload::External => None,
        }
    }
}

/// A child's reference to its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParentRef {
    pub id: Id,
    pub child_kind: ChildKind,
    /// The release condition of a queued child.
    pub when: Option<When>,
    /// The parent's latest attempt that requested this child. `None` if no attempt did, as when a
    /// client queued it.
    pub attempt: Option<u32>,
}

/// The reply address of a publisher that is waiting for a run to end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplyTo {
    pub queue: String,
    pub correlation_id: Option<String>,
    /// The request was MessagePack and not JSON, so the reply is too.
    pub is_msgpack: bool,
}

/// The replies that have yet to be sent for a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingReplies {
    pub recipients: Vec<ReplyTo>,
    /// Once the run has ended, when to send the replies again.
    pub retry_at: Millis,
    /// How many times the broker has rejected at least one of them.
    pub nack_count: u8,
}

/// The worker that claimed a run's latest attempt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptOwner {
    pub worker_name: Arc<str>,
    /// A nonce, so that a claim that is repeated after a lost response recognizes its own attempt.
    pub claim_token: u64,
    /// The activity's `recoveries` setting in that worker.
    pub recoveries: u32,
}

/// A parent's reference to a child.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildRef {
    pub id: Id,
    pub kind: ChildKind,
    /// The child is the root of its own run tree.
    pub is_detached: bool,
    #[serde(default)]
    pub origin: ChildOrigin,
}

impl ChildRef {
    /// Whether the child is in its parent's run tree, and so is deleted with it.
    pub fn is_owned(&self) -> bool {
        !self.is_detached && self.origin == ChildOrigin::Created
    }
}

/// A run's children, in creation order. Each full page has a separate record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChildList {
    pub full_page_count: u32,
    /// The children after the last full page.
    pub tail: Vec<ChildRef>,
    pub call_count: u32,
    pub queued_count: u32,
}

impl ChildList {
    /// The number of children in a full page. It is part of the stored format.
    pub const PAGE_SIZE: u32 = 32;

    pub fn count(&self) -> u32 {
        self.full_page_count * Self::PAGE_SIZE + self.tail.len() as u32
    }
}

/// The position at which an ended run resumes processing its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FinalizationCursor {
    pub phase: FinalizationPhase,
    /// The first child that `phase` has not processed.
    pub next_child_index: u32,
}

impl FinalizationCursor {
    pub(crate) fn at_start_of(phase: FinalizationPhase) -> Self {
        Self { phase, next_child_index: 0 }
    }
}

/// The phases of finalization, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FinalizationPhase {
    /// Cancel unfinished calls, and started children too if the run was cancelled.
    #[serde(rename = "Stop")]
    CancelChildren,
    /// Wait until the call tree of every call is complete.
    #[serde(rename = "Await")]
    AwaitCalls,
    /// Release or skip the queued children.
    #[serde(rename = "Release")]
    ReleaseQueued,
}

/// The state of the broker exchange that has a copy of a run's queued children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeferredExchangeState {
    /// When a coordinator should next process the exchange. If `is_leased`, when the lease expires.
    pub due_at: Millis,
    pub is_leased: bool,
    /// The queued children with an index below this have been published to the exchange.
    pub published_until_index: u32,
    /// The number of those children.
    pub published_count: u32,
}
