//! The input of a flow's run, and the validation of new flow runs.

use serde::{Deserialize, Deserializer, Serialize};

use crate::{
    flow::{OnFailure, merge_options},
    lifecycle::NewRun,
    schema::names::{BATCH_ACTIVITY_SUFFIX, ITEM_SOURCE_SUFFIX},
    schema::{FlowRole, FlowRun},
    types::{Code, Definition, FlowPlan, Id, Json},
};

type Result<T> = std::result::Result<T, crate::Problem>;

/// The input of a flow's run. Field names are stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "I: Deserialize<'de>"))]
pub struct FlowInput<I = Json> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub options: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<Vec<I>>,
    #[serde(
        default,
        deserialize_with = "deserialize_some",
        skip_serializing_if = "Option::is_none"
    )]
    pub single: Option<I>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredItems>,
}

/// The input of a batch's run. Field names are stored.
#[derive(Serialize, Deserialize)]
pub struct FlowBatch {
    pub items: Vec<Json>,
    pub on_failure: OnFailure,
    /// The inbox of a streaming flow, where the items that do not succeed are dead-lettered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inbox: Option<String>,
}

/// A summary that replaces stored items in an input or an output. Field names are stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredItems {
    pub count: u64,
    /// Makes an idempotency key conflict if it is used again with other items.
    pub digest: Id,
}

/// Reads a field that is present as `Some`, even if it is `null`.
fn deserialize_some<'de, D: Deserializer<'de>, I: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Option<I>, D::Error> {
    I::deserialize(deserializer).map(Some)
}

impl<I> Default for FlowInput<I> {
    fn default() -> Self {
        Self { options: None, items: None, single: None, stored: None }
    }
}

impl<I> FlowInput<I> {
    pub fn from_items(items: Vec<I>) -> Self {
        Self { items: Some(items), ..Self::default() }
    }
}

impl FlowInput {
    /// Accepts an object, an array of items, or `null` for the items of the flow's source.
    pub fn parse(input: &Json) -> Result<Self> {
        let parsed = match input.as_str().as_bytes()[0] {
            b'n' => Ok(Self::default()),
            b'[' => input.decode().map(Self::from_items),
            _ => input.decode(),
        };
        parsed.map_err(|error| {
            error.with_context("a flow takes {\"options\", \"items\"} or {\"single\"}")
        })
    }
}

/// Builds the input of the flow run that a trigger starts for `item`. If `item` is not a valid flow
/// input, it becomes the run's only item.
pub fn build_flow_input_for_item(item: &Json) -> Result<Json> {
    if FlowInput::parse(item).is_ok() {
        return Ok(item.clone());
    }
    Json::encode_envelope(&FlowInput::from_items(vec![item]))
}

/// Whether `run` is of a real-time flow, and so must be in the shard of the inboxes.
pub fn is_streaming_flow(run: &NewRun) -> bool {
    let role = run.metadata.as_ref().and_then(|extras| extras.flow_role.as_ref());
    matches!(role, Some(FlowRole::Flow(flow)) if flow.plan.inbox.is_some())
}

/// Fails if one of `children` is a run of a real-time flow.
pub fn reject_streaming_children(children: &[NewRun]) -> Result<()> {
    if let Some(child) = children.iter().find(|child| is_streaming_flow(child)) {
        return Err(Code::InvalidInput.with_message(format!(
            "`{}` is a real-time flow, so its run must be a root, and cannot be a child",
            child.activity
        )));
    }
    Ok(())
}

/// Returns the activity name of the batches of `flow`. The name is stored, and must not change.
pub fn get_batch_activity_name(flow: &str) -> String {
    format!("{flow}{BATCH_ACTIVITY_SUFFIX}")
}

/// Returns the name of the source activity that reads the item file of `flow`. The name is stored.
pub fn get_item_source_name(flow: &str) -> String {
    format!("{flow}{ITEM_SOURCE_SUFFIX}")
}

/// Validates `definition`, and its default options if it is a flow.
pub fn check_flow_definition(definition: &Definition) -> Result<()> {
    definition.validate()?;
    if let Some(plan) = &definition.flow
        && let Err(error) = merge_options(&plan.options, None)
    {
        return Err(
            Code::InvalidSetting.with_message(format!("flow `{}`: {error}", definition.name))
        );
    }
    Ok(())
}

/// Validates `input`, and builds a new run's state with its own copy of `plan`. With
/// `will_store_items`, the caller stores the items separately from `input`.
pub fn build_flow_run(mut plan: FlowPlan, input: &Json, will_store_items: bool) -> Result<FlowRun> {
    let FlowInput { options, items, single, stored } = FlowInput::parse(input)?;
    plan.options = merge_options(&plan.options, options.as_ref())?;
    let has_items = items.is_some() || will_store_items;
    let is_single = single.is_some();
    if stored.is_some() {
        return Err(
            Code::InvalidInput.with_message("the input field `stored` is reserved for runtree")
        );
    }
    if has_items && is_single {
        return Err(Code::InvalidInput.with_message("give a flow `items` or `single`, not both"));
    }
    if has_items || is_single {
        // A run that is given its items does not consume the inbox.
        plan.inbox = None;
    } else if plan.source.is_none() && plan.inbox.is_none() {
        return Err(Code::InvalidInput.with_message("this flow has no source, so it needs items"));
    }
    if is_single {
        plan.before = None;
        plan.after = None;
    }
    Ok(FlowRun {
        plan,
        final_options: None,
        item_set_id: None,
        is_item_set_from_source: false,
        in_flight_run_ids: Vec::new(),
    })
}
