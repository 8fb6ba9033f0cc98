//! Typed activity definitions, and references to activities.

use std::{marker::PhantomData, time::Duration};

use runtree_core::{Definition, Json, KeepActive, Limit, OnInputChange, Rate, Retries};
pub use runtree_engine::services::catalog::ActivityTarget;
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

/// The definition of an activity with input type `I` and output type `O`, usually a constant.
///
/// The value is a complete definition, so a run can be submitted before any worker has registered
/// the activity; it stays `pending` until one has. `attempts`, `timeout` and `recoveries` are taken
/// from the value that the worker registered.
pub struct Activity<I = (), O = ()> {
    name: &'static str,
    id: Option<Uuid>,
    external: bool,
    required: &'static [&'static str],
    retries: Retries,
    timeout: Option<Duration>,
    recoveries: u32,
    manual: bool,
    /// The maximum number of concurrent runs, and the field that partitions the limit.
    limit: Option<(u32, Option<&'static str>)>,
    rate: Option<Rate>,
    keep_active: Option<KeepActive>,
    idle_timeout: Duration,
    hook_timeout: Duration,
    suspend_after: Option<Duration>,
    on_input_change: OnInputChange,
    types: PhantomData<fn(I) -> O>,
}

impl<I, O> Activity<I, O> {
    /// Creates an activity with the default settings. `name` may have at most 128 bytes.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            id: None,
            external: false,
            required: &[],
            retries: Retries::DEFAULT,
            timeout: None,
            recoveries: Definition::DEFAULT_RECOVERIES,
            manual: false,
            limit: None,
            rate: None,
            keep_active: None,
            idle_timeout: Definition::DEFAULT_IDLE_TIMEOUT,
            hook_timeout: Definition::DEFAULT_HOOK_TIMEOUT,
            suspend_after: None,
            on_input_change: OnInputChange::Block,
            types: PhantomData,
        }
    }

    /// Assigns a UUID, which identifies the activity like its name and is stable across renames.
    ///
    /// # Panics
    /// Panics if `uuid` is not a valid UUID. In a constant, that is a compile error.
    pub const fn id(mut self, uuid: &str) -> Self {
        let Ok(id) = Uuid::try_parse(uuid) else { panic!("an activity's id must be a UUID") };
        self.id = Some(id);
        self
    }

    /// Allows other services to start the activity over AMQP or HTTP. Default: not allowed.
    pub const fn external(mut self) -> Self {
        self.external = true;
        self
    }

    /// Rejects a submission if one of these `fields` of its input is missing, `null` or blank.
    pub const fn required(mut self, fields: &'static [&'static str]) -> Self {
        self.required = fields;
        self
    }

    /// Sets the number of failed attempts after which the run fails. Default: 1, which means no
    /// retry.
    pub const fn attempts(mut self, attempts: u32) -> Self {
        self.retries.attempts = attempts;
        self
    }

    /// Sets the delay before the first retry. See [`Retries::backoff`]. Default: 1 s.
    pub const fn backoff(mut self, backoff: Duration) -> Self {
        self.retries.backoff = backoff;
        self
    }

    /// Sets the maximum duration of one attempt, including time spent waiting. Default: no timeout.
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets how many times a run is executed again after it crashes its worker. Default: 3.
    ///
    /// With 0, the run executes at most once: any interruption after its code may have started
    /// fails it with `worker_lost`.
    pub const fn recoveries(mut self, recoveries: u32) -> Self {
        self.recoveries = recoveries;
        self
    }

    /// Makes this a manual activity, which has no handler. A run stays open until
    /// [`Client::complete`](crate::Client::complete) ends it or it times out.
    pub const fn manual(mut self) -> Self {
        self.manual = true;
        self
    }

    /// Limits the number of concurrent runs across all workers to `max_running`, from 1 to 10,000.
    /// Default: no limit.
    pub const fn limit(mut self, max_running: u32) -> Self {
        self.limit = Some((max_running, None));
        self
    }

    /// Like [`Activity::limit`], with a separate limit for each value of `field`, such as
    /// `input.customer`.
    pub const fn limit_per(mut self, max_running: u32, field: &'static str) -> Self {
        self.limit = Some((max_running, Some(field)));
        self
    }

    /// Limits the rate across all workers: at most `count` attempts start in each `period`, evenly
    /// spaced. Default: no limit.
    pub const fn rate(mut self, count: u32, period: Duration) -> Self {
        self.rate = Some(Rate::new(count, period));
        self
    }

    /// Sets the lifetime of an [`Instance`](crate::Instance). Default: one run.
    pub const fn keep_active(mut self, lifetime: KeepActive) -> Self {
        self.keep_active = Some(lifetime);
        self
    }

    /// Sets how long an instance with [`KeepActive::Worker`] may be idle before it is unloaded.
    /// Default: 5 minutes.
    pub const fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Sets the timeout for each of an instance's `load`, `init`, `term` and `unload` hooks.
    /// Default: 1 minute.
    pub const fn hook_timeout(mut self, timeout: Duration) -> Self {
        self.hook_timeout = timeout;
        self
    }

    /// Suspends a run that has waited for `delay`, or whose worker stops: it then uses no worker until
    /// one of its waits can return, when a new attempt replays it. Default: a run is suspended only if its
    /// worker is at `max_waiting`.
    ///
    /// Only runtree's own waits wake a run. So set this only if the code does no work beside a wait,
    /// except in steps, and uses runtree's timeouts and sleeps.
    pub const fn suspend_after(mut self, delay: Duration) -> Self {
        self.suspend_after = Some(delay);
        self
    }

    /// Sets what a run does when a later attempt requests a child with a changed input. Default:
    /// [`OnInputChange::Block`].
    pub const fn on_input_change(mut self, action: OnInputChange) -> Self {
        self.on_input_change = action;
        self
    }

    /// Returns the activity's name.
    pub const fn name(&self) -> &'static str {
        self.name
    }
}

impl<I, O> Clone for Activity<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for Activity<I, O> {}

impl<I, O> std::fmt::Debug for Activity<I, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Activity").field(&self.name).finish()
    }
}

impl<I, O> From<Activity<I, O>> for Definition {
    fn from(activity: Activity<I, O>) -> Self {
        let mut definition = Self::new(activity.name);
        definition.id = activity.id;
        definition.external = activity.external;
        definition.required = activity.required.iter().map(ToString::to_string).collect();
        definition.retries = activity.retries;
        definition.timeout = activity.timeout;
        definition.recoveries = activity.recoveries;
        definition.manual = activity.manual;
        definition.limit =
            activity.limit.map(|(max_running, field)| Limit::new(max_running, field));
        definition.rate = activity.rate;
        definition.keep_active = activity.keep_active;
        definition.idle_timeout = activity.idle_timeout;
        definition.hook_timeout = activity.hook_timeout;
        definition.suspend_after = activity.suspend_after;
        definition.on_input_change = activity.on_input_change;
        definition
    }
}

/// A reference to an activity: a typed [`Activity`] or [`Flow`](crate::Flow), a [`Definition`], or
/// a string with a name or UUID.
///
/// A string is resolved in the catalog. If it is unknown, the error suggests the nearest known
/// name.
pub trait ActivityRef {
    /// The input type of a run. It is [`Json`] unless the activity is typed.
    type Input: Serialize + DeserializeOwned + Send + 'static;
    /// The output type of a run. It is [`Json`] unless the activity is typed.
    type Output: Serialize + DeserializeOwned + Send + 'static;

    /// Converts the reference to a definition, or to a name to resolve.
    fn into_target(self) -> ActivityTarget;
}

impl<I, O> ActivityRef for Activity<I, O>
where
    I: Serialize + DeserializeOwned + Send + 'static,
    O: Serialize + DeserializeOwned + Send + 'static,
{
    type Input = I;
    type Output = O;

    fn into_target(self) -> ActivityTarget {
        ActivityTarget::Defined(self.into())
    }
}

impl ActivityRef for Definition {
    type Input = Json;
    type Output = Json;

    fn into_target(self) -> ActivityTarget {
        ActivityTarget::Defined(self)
    }
}

impl ActivityRef for &str {
    type Input = Json;
    type Output = Json;

    fn into_target(self) -> ActivityTarget {
        ActivityTarget::Named(self.to_owned())
    }
}
