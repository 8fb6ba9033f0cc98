//! Flows, which apply one activity to many items.

use std::marker::PhantomData;

use futures_util::{StreamExt, stream};
use runtree_core::{Definition, FlowPlan, Json, Problem, Progress, flow::FlowInput};
use runtree_engine::services::flows::ItemStream;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::activity::{Activity, ActivityRef, ActivityTarget};

/// The definition of a flow, which runs one activity for each item of type `I`. Start it like an
/// activity, with a [`Batch`] as its input.
///
/// Any worker that has registered the item activity can execute the flow. The output of a flow run
/// is its final [`Progress`].
pub struct Flow<I = Json> {
    name: &'static str,
    each: &'static str,
    before: Option<&'static str>,
    after: Option<&'static str>,
    source: Option<&'static str>,
    inbox: Option<&'static str>,
    options: &'static str,
    external: bool,
    items: PhantomData<fn(I)>,
}

impl<I> Flow<I> {
    /// Creates a flow named `name` that runs the activity `each` for each item.
    pub const fn new<O>(name: &'static str, each: Activity<I, O>) -> Self {
        Self {
            name,
            each: each.name(),
            before: None,
            after: None,
            source: None,
            inbox: None,
            options: "{}",
            external: false,
            items: PhantomData,
        }
    }

    /// Sets a hook that runs once, before any item. Its input is `{"run", "options"}`. Its output
    /// is `null`, `{"options": …}` or `{"skip": true}`.
    pub const fn before<A, B>(mut self, activity: Activity<A, B>) -> Self {
        self.before = Some(activity.name());
        self
    }

    /// Sets a hook that runs once after the flow run has ended, whatever its outcome. Its input is
    /// `{"run", "options", "status", "done", "failed"}`.
    pub const fn after<A, B>(mut self, activity: Activity<A, B>) -> Self {
        self.after = Some(activity.name());
        self
    }

    /// Sets an activity that produces the items page by page. Its input is
    /// `{"run", "options", "cursor"}`. Its output is `{"items", "next"}`, where a `next` of `null`
    /// marks the last page.
    pub const fn source<A, B>(mut self, activity: Activity<A, B>) -> Self {
        self.source = Some(activity.name());
        self
    }

    /// Makes a flow run consume the items of `inbox` as they arrive, until the run is cancelled.
    /// Use it instead of [`Flow::source`].
    pub const fn inbox(mut self, inbox: &'static str) -> Self {
        self.inbox = Some(inbox);
        self
    }

    /// Sets the flow's options from the text of a JSON object. runtree reads `assignment_size`
    /// (items per batch, default 100), `parallel` (default 16) and `on_failure` (`"fail"`, `"stop"`
    /// or `"ignore"`).
    ///
    /// If `json` is not an object, starting or declaring the flow fails.
    pub const fn options(mut self, json: &'static str) -> Self {
        self.options = json;
        self
    }

    /// Allows other services to start the flow over AMQP or HTTP. Default: not allowed.
    pub const fn external(mut self) -> Self {
        self.external = true;
        self
    }
}

impl<I> Clone for Flow<I> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I> Copy for Flow<I> {}

impl<I> From<Flow<I>> for Definition {
    fn from(flow: Flow<I>) -> Self {
        let mut plan = FlowPlan::new(flow.each);
        plan.before = flow.before.map(Into::into);
        plan.after = flow.after.map(Into::into);
        plan.source = flow.source.map(Into::into);
        plan.inbox = flow.inbox.map(Into::into);
        // Invalid JSON is stored as a string, which validation then rejects as not an object.
        plan.options =
            flow.options.parse().or_else(|_| Json::encode(flow.options)).unwrap_or(plan.options);
        let mut definition = Self::new(flow.name);
        definition.flow = Some(plan.into());
        definition.external = flow.external;
        definition
    }
}

impl<I: Serialize + DeserializeOwned + Send + 'static> ActivityRef for Flow<I> {
    type Input = Batch<I>;
    type Output = Progress;

    fn into_target(self) -> ActivityTarget {
        ActivityTarget::Defined(self.into())
    }
}

/// The input of a flow run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Batch<I = Json>(FlowInput<I>);

impl<I> Batch<I> {
    /// Creates an input that takes the items from the flow's source or inbox.
    pub fn from_source() -> Self {
        Self(FlowInput::default())
    }

    /// Creates an input that contains `items`, which must fit in
    /// [`max_payload`](crate::Settings::max_payload).
    /// [`Client::start_flow`](crate::Client::start_flow) accepts any number of items.
    pub fn items(items: impl IntoIterator<Item = I>) -> Self {
        Self(FlowInput::from_items(items.into_iter().collect()))
    }

    /// Creates an input with one item, for which the `before` and `after` hooks do not run.
    pub fn single(item: I) -> Self {
        Self(FlowInput { single: Some(item), ..FlowInput::default() })
    }

    /// Sets a JSON object that is merged into the flow's options for this run.
    pub fn options(self, options: Json) -> Self {
        Self(FlowInput { options: Some(options), ..self.0 })
    }
}

pub(crate) fn encode_items<'a, I: Serialize>(
    items: impl Iterator<Item = Result<I, Problem>> + Send + 'a,
) -> ItemStream<'a> {
    stream::iter(items.map(|item| Json::encode(&item?))).boxed()
}
