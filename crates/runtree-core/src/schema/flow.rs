//! The stored state of flows.
//!
//! The lifecycle does not depend on [`crate::flow`]. It reads what a flow needs from the run's
//! record, through the accessors here: hooks to queue, runs to await, an item set to retain and a
//! run to report progress to.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Run, RunKind};
use crate::types::{FlowPlan, Id, Json, Millis, Progress};

/// A run's role in a flow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FlowRole {
    /// The flow's own run.
    #[serde(rename = "Flow")]
    Flow(FlowRun),
    /// Calls `item_activity` for each item of one batch.
    #[serde(rename = "Assignment")]
    Batch { item_activity: Arc<str> },
    /// The flow's `after` hook, whose input is written when it is released.
    #[serde(rename = "After")]
    AfterHook,
    /// Dead-letters the items of a streaming flow's batch that did not succeed.
    #[serde(rename = "Leftovers")]
    BatchCleanup { item_activity: Arc<str> },
}

impl FlowRole {
    /// Returns the role of a run that retries a run with this role.
    pub(crate) fn into_retry_role(self) -> Option<Self> {
        match self {
            Self::Flow(flow) => Some(Self::Flow(FlowRun {
                final_options: None,
                // The retry reads its source again.
                item_set_id: flow.item_set_id.filter(|_| !flow.is_item_set_from_source),
                is_item_set_from_source: false,
                in_flight_run_ids: Vec::new(),
                ..flow
            })),
            Self::Batch { .. } | Self::BatchCleanup { .. } => Some(self),
            Self::AfterHook => None,
        }
    }
}

/// The state of a flow's own run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowRun {
    /// The plan with resolved activity names, and with the submitter's options merged in.
    pub plan: FlowPlan,
    /// The options after the `before` hook has changed them.
    pub final_options: Option<Json>,
    /// The stored items. `None` if they are in the run's input or are fetched page by page.
    pub item_set_id: Option<Id>,
    /// The item set was written by the flow's source, and not by its submitter.
    pub is_item_set_from_source: bool,
    /// The batches of a streaming flow that are not known to have ended.
    pub in_flight_run_ids: Vec<Id>,
}

impl FlowRun {
    /// Returns the final options, or the plan's until those are set.
    pub fn get_options(&self) -> &Json {
        self.final_options.as_ref().unwrap_or(&self.plan.options)
    }
}

/// The header of a reference-counted, paged list of flow items. A flow run shares it with its
/// retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ItemSet {
    pub page_count: u32,
    pub(crate) reference_count: u32,
    /// When the set is deleted, if `reference_count` is zero at that time.
    pub(crate) expires_at: Millis,
    /// The total size of its pages. Format 1 did not record it.
    #[serde(default)]
    pub(crate) byte_count: u64,
}

/// A child that the lifecycle queues for a run, to be released whatever the run's final status.
pub(crate) struct Hook {
    pub activity: Arc<str>,
    pub role: FlowRole,
}

impl Run {
    /// Returns the flow state, if this is a flow's own run.
    pub fn as_flow(&self) -> Option<&FlowRun> {
        match &self.metadata().flow_role {
            Some(FlowRole::Flow(flow)) => Some(flow),
            _ => None,
        }
    }

    pub(crate) fn as_flow_mut(&mut self) -> Option<&mut FlowRun> {
        match self.metadata.as_mut()?.flow_role.as_mut()? {
            FlowRole::Flow(flow) => Some(flow),
            _ => None,
        }
    }

    /// Returns the activity whose workers execute the run. A built-in run goes to the workers of
    /// its flow's item activity, because it needs no other code.
    pub fn get_routing_activity(&self) -> Arc<str> {
        match &self.metadata().flow_role {
            Some(FlowRole::Flow(flow)) => flow.plan.each.as_str().into(),
            Some(FlowRole::Batch { item_activity } | FlowRole::BatchCleanup { item_activity }) => {
                item_activity.clone()
            }
            Some(FlowRole::AfterHook) | None => self.activity.clone(),
        }
    }

    /// Whether runtree executes the run itself, as part of a flow.
    pub fn is_built_in(&self) -> bool {
        self.kind().is_built_in()
    }

    /// Returns the streaming flow run that dispatched this batch, and awaits it when it ends.
    pub fn get_streaming_flow_id(&self) -> Option<Id> {
        match self.kind() {
            RunKind::StreamingBatch => Some(self.parent?.id),
            _ => None,
        }
    }

    /// Returns the runs, other than its calls, that must end before the run's call tree is
    /// complete.
    pub(crate) fn get_awaited_run_ids(&self) -> &[Id] {
        self.as_flow().map_or(&[], |flow| &flow.in_flight_run_ids)
    }

    /// Returns the progress of a new run. A flow reports its counts from the start.
    pub(crate) fn get_initial_progress(&self) -> Option<Progress> {
        self.as_flow().map(|_| Progress::new(0, 0, Some(0)))
    }

    /// Sets the final options of a flow's own run. Does nothing for another run.
    pub(crate) fn set_final_options(&mut self, options: &Json) {
        if let Some(flow) = self.as_flow_mut() {
            flow.final_options = Some(options.clone());
        }
    }

    /// Makes this retry of the flow run `original` use the items that its source has stored,
    /// since the source's result is reused. Does nothing for another run.
    pub(crate) fn inherit_flow_items(&mut self, original: &Run) {
        if let Some(original_flow) = original.as_flow()
            && let Some(flow) = self.as_flow_mut()
            && original_flow.is_item_set_from_source
        {
            flow.item_set_id = original_flow.item_set_id;
            flow.is_item_set_from_source = true;
        }
    }

    /// Returns the item set that must be retained as long as the run is.
    pub(crate) fn get_item_set_id(&self) -> Option<Id> {
        self.as_flow()?.item_set_id
    }

    /// Returns the run to which this run's progress is added.
    pub(crate) fn get_progress_target_id(&self) -> Option<Id> {
        match self.kind() {
            RunKind::Batch | RunKind::StreamingBatch => Some(self.parent?.id),
            _ => None,
        }
    }

    /// Returns the hook to queue when the run is created, so that no final status can miss it.
    pub(crate) fn get_creation_hook(&self) -> Option<Hook> {
        let activity = self.as_flow()?.plan.after.as_deref()?;
        Some(Hook { activity: activity.into(), role: FlowRole::AfterHook })
    }

    /// Returns the hook to queue when the run ends without succeeding.
    pub(crate) fn get_failure_hook(&self) -> Option<Hook> {
        self.get_streaming_flow_id()?;
        let role = FlowRole::BatchCleanup { item_activity: self.get_routing_activity() };
        Some(Hook { activity: self.activity.clone(), role })
    }

    /// Builds the input that this queued run receives when `parent` releases it, if it gets one
    /// then. An `after` hook is told how its flow run ended.
    pub(crate) fn build_release_input(&self, parent: &Run) -> Option<Json> {
        if self.kind() != RunKind::AfterHook {
            return None;
        }
        let flow = parent.as_flow()?;
        let progress = parent.progress.unwrap_or_default();
        let summary = json!({
            "run": parent.id,
            "status": parent.status,
            "done": progress.done,
            "failed": progress.failed,
        });
        // The options are appended as text, so that their numbers keep their precision.
        Some(Json::append_field(&summary.to_string(), "options", flow.get_options()))
    }
}
