//! Classifies a run by its role in a flow.

use super::{FlowRole, Run};

/// What a run does. It is computed from the run's record, and is not stored.
///
/// Whether a run is manual or has limits is independent of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunKind {
    /// An ordinary run of an activity, including a flow's item, its `before` hook and its source.
    Activity,
    /// A flow's `after` hook.
    AfterHook,
    /// The own run of a flow with a finite list of items.
    Flow,
    /// The own run of a flow that consumes an inbox.
    StreamingFlow,
    /// A batch that is a child of its flow run.
    Batch,
    /// A batch of a streaming flow. It is a root, but its flow run awaits it.
    StreamingBatch,
    /// A retry of a batch alone, as a root, which has no effect on the original's flow run.
    RetriedBatch,
    /// Dead-letters the items of a streaming batch that did not succeed.
    BatchCleanup,
}

impl RunKind {
    /// Whether runtree executes the run itself, and not an activity's code.
    pub fn is_built_in(self) -> bool {
        !matches!(self, Self::Activity | Self::AfterHook)
    }

    /// Whether the run calls a flow's item activity for each of its items.
    pub fn is_batch(self) -> bool {
        matches!(self, Self::Batch | Self::StreamingBatch | Self::RetriedBatch)
    }
}

impl Run {
    pub fn kind(&self) -> RunKind {
        match &self.metadata().flow_role {
            None => RunKind::Activity,
            Some(FlowRole::AfterHook) => RunKind::AfterHook,
            Some(FlowRole::Flow(flow)) if flow.plan.inbox.is_some() => RunKind::StreamingFlow,
            Some(FlowRole::Flow(_)) => RunKind::Flow,
            Some(FlowRole::Batch { .. }) if self.root_id.is_some() => RunKind::Batch,
            Some(FlowRole::Batch { .. }) if self.retry_of.is_some() => RunKind::RetriedBatch,
            Some(FlowRole::Batch { .. }) => RunKind::StreamingBatch,
            Some(FlowRole::BatchCleanup { .. }) => RunKind::BatchCleanup,
        }
    }
}
