//! The operations that are available to a running activity.

mod effects;
mod recorded;

pub use self::recorded::SignalWait;

use std::{sync::Arc, time::Duration};

use runtree_core::{ChildKind, Json, Problem, Progress, limits};
use runtree_engine::{
    retry::retry_indefinitely,
    trace,
    view::{self, Run, RunId},
    worker::Attempt,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    activity::ActivityRef,
    client::Client,
    error::{Error, Result},
    flow::encode_items,
    outcome::{Outcome, QueuedChild, decode_outcome, decode_outcomes, decode_outputs},
    params::build_set_param,
    request::{Request, build_batch_submit_request, build_submit_request},
};

/// An activity's handle to its run. Cloning is cheap.
///
/// Each attempt executes the activity from the beginning. `start`, `call` and `queue` then reuse
/// the child that an earlier attempt created with the same operation, condition, activity name and
/// input (or key). Steps, sleeps, signals and the outcomes of waits are recorded, so a later attempt
/// gets their results at once.
///
/// The operations retry for as long as the state store is unavailable, and fail once the attempt
/// has ended.
#[derive(Clone)]
pub struct Context {
    pub(crate) attempt: Arc<Attempt>,
    pub(crate) client: Client,
}

impl Context {
    /// Starts a child that runs concurrently, and returns its id once it is durable.
    ///
    /// A failure of the child does not affect this run, and this run may end before the child.
    pub fn start<A: ActivityRef>(
        &self,
        activity: A,
        input: A::Input,
    ) -> Request<RunId<A::Output>, Error> {
        let attempt = self.attempt.clone();
        Request::new(
            build_submit_request(activity, input),
            |request| attempt.create_children(ChildKind::Start, request),
            |ids| Ok(RunId::from_raw(ids[0])),
        )
    }

    /// Like [`Context::start`] for each of `inputs`, but much faster. One invalid input rejects the
    /// whole batch.
    pub fn start_all<A: ActivityRef>(
        &self,
        activity: A,
        inputs: impl IntoIterator<Item = A::Input>,
    ) -> Request<Vec<RunId<A::Output>>, Error> {
        let attempt = self.attempt.clone();
        Request::new(
            build_batch_submit_request(activity, inputs),
            |request| attempt.create_children(ChildKind::Start, request),
            |ids| Ok(ids.into_iter().map(RunId::from_raw).collect()),
        )
    }

    /// Executes a child immediately and returns its output. The child executes in this worker if
    /// the activity is registered here.
    ///
    /// A call that is still unfinished when this run ends is cancelled.
    ///
    /// # Errors
    /// If the child does not succeed, returns a permanent error, which is not retried.
    pub fn call<A: ActivityRef>(&self, activity: A, input: A::Input) -> Request<A::Output, Error> {
        let attempt = self.attempt.clone();
        Request::new(
            build_submit_request(activity, input),
            |request| attempt.call_children(request),
            |runs| runs[0].decode_output(),
        )
    }

    /// Like [`Context::call`] for each of `inputs`, distributed over the workers. Returns the
    /// outputs in input order. The first failure cancels the remaining children.
    pub fn call_all<A: ActivityRef>(
        &self,
        activity: A,
        inputs: impl IntoIterator<Item = A::Input>,
    ) -> Request<Vec<A::Output>, Error> {
        let attempt = self.attempt.clone();
        Request::new(
            build_batch_submit_request(activity, inputs),
            |request| attempt.call_children(request),
            decode_outputs,
        )
    }

    /// Queues a child to run after this run has ended. By default the child runs only if this run
    /// succeeds; see [`Request::when`].
    pub fn queue<A: ActivityRef>(
        &self,
        activity: A,
        input: A::Input,
    ) -> Request<QueuedChild, Error, true> {
        let attempt = self.attempt.clone();
        Request::new(
            build_submit_request(activity, input),
            |request| attempt.create_children(ChildKind::Queue, request),
            |ids| Ok(QueuedChild(RunId::from_raw(ids[0]))),
        )
    }

    /// Waits for the run `id` to end. It can be any run, not only a child. This run holds no slot
    /// while it waits. A run that did not succeed is reported as an [`Outcome`], not as an error.
    ///
    /// # Errors
    /// Fails immediately if `id` is unknown, is this run, or is a run that is deferred until this
    /// run ends. In a deadlock, this wait or another one in the cycle fails within seconds.
    pub async fn wait<O: DeserializeOwned>(&self, id: RunId<O>) -> Result<Outcome<O>> {
        Ok(self.wait_all([id]).await?.remove(0))
    }

    /// Like [`Context::wait`] for each of `ids`. Returns the outcomes in the same order.
    pub async fn wait_all<O: DeserializeOwned>(
        &self,
        ids: impl IntoIterator<Item = RunId<O>>,
    ) -> Result<Vec<Outcome<O>>> {
        let ids = ids.into_iter().map(RunId::to_raw).collect();
        let runs = self.attempt.clone().wait_for_runs(ids, None).await?;
        Ok(decode_outcomes(runs.unwrap_or_default())?)
    }

    /// Like [`Context::wait_all`], but returns `None` unless all runs end within `timeout`.
    ///
    /// Prefer this to an outer timeout, which runtree cannot observe: this wait never counts as
    /// part of a deadlock, and does not delegate the run's limiter permit to a descendant. Its deadline
    /// and its result are recorded, so a later attempt neither restarts it nor sees another result.
    pub async fn wait_all_timeout<O: DeserializeOwned>(
        &self,
        ids: impl IntoIterator<Item = RunId<O>>,
        timeout: Duration,
    ) -> Result<Option<Vec<Outcome<O>>>> {
        let ids = ids.into_iter().map(RunId::to_raw).collect();
        let runs = self.attempt.clone().wait_for_runs(ids, Some(timeout)).await?;
        Ok(runs.map(decode_outcomes).transpose()?)
    }

    /// Like [`Context::wait`], but returns `None` unless the run ends within `timeout`.
    pub async fn wait_timeout<O: DeserializeOwned>(
        &self,
        id: RunId<O>,
        timeout: Duration,
    ) -> Result<Option<Outcome<O>>> {
        Ok(self.wait_all_timeout([id], timeout).await?.and_then(|mut outcomes| outcomes.pop()))
    }

    /// Waits for the first of `ids` to end, and returns its id and its outcome. The others continue.
    /// A later attempt gets the same run.
    ///
    /// # Errors
    /// Fails as [`Context::wait`] does, or if `ids` is empty.
    pub async fn wait_any<O: DeserializeOwned>(
        &self,
        ids: impl IntoIterator<Item = RunId<O>>,
    ) -> Result<(RunId<O>, Outcome<O>)> {
        let ids = ids.into_iter().map(RunId::to_raw).collect();
        let run = self.attempt.clone().wait_for_any_run(ids, None).await?;
        let run = run.expect("a wait without a timeout returns a run");
        Ok((RunId::from_raw(run.run.id), decode_outcome(&run)?))
    }

    /// Like [`Context::wait_any`], but returns `None` unless a run ends within `timeout`.
    pub async fn wait_any_timeout<O: DeserializeOwned>(
        &self,
        ids: impl IntoIterator<Item = RunId<O>>,
        timeout: Duration,
    ) -> Result<Option<(RunId<O>, Outcome<O>)>> {
        let ids = ids.into_iter().map(RunId::to_raw).collect();
        let Some(run) = self.attempt.clone().wait_for_any_run(ids, Some(timeout)).await? else {
            return Ok(None);
        };
        Ok(Some((RunId::from_raw(run.run.id), decode_outcome(&run)?)))
    }

    /// Returns the run that created this one, or that this one was queued after. A queued child can
    /// read from it how its parent ended.
    ///
    /// Returns `None` for a root run, or if retention has deleted the parent.
    pub async fn parent(&self) -> Result<Option<Run>> {
        let _operation = self.attempt.begin_read();
        let reader = &self.attempt.engine().reader;
        let parent_ids = Vec::from_iter(self.attempt.run.parent.map(|parent_ref| parent_ref.id));
        let read_parent = || async {
            let runs = reader.read_existing_runs(&parent_ids).await?;
            reader.read_run_views(&runs, false).await
        };
        Ok(retry_indefinitely(read_parent).await?.pop())
    }

    /// Returns the flow run that this run belongs to, with its `progress` and `options`, or `None`
    /// outside a flow.
    pub async fn flow(&self) -> Result<Option<Run>> {
        let _operation = self.attempt.begin_read();
        Ok(self.client.get_services().flows.find_flow_run(self.attempt.run.clone()).await?)
    }

    /// Stores all `items` of a flow in one call, without a limit on their number. Call it from the
    /// flow's [source](crate::Flow::source), and return the result as the source's output.
    ///
    /// # Errors
    /// Fails if this run is not a flow's source, or if `items` yields an error.
    pub async fn store_flow_items<I: Serialize>(
        &self,
        items: impl IntoIterator<Item = Result<I, Problem>, IntoIter: Send>,
    ) -> Result<Json> {
        let _operation = self.attempt.begin_operation("store_flow_items").await?;
        let flow_id = self.parent_id().ok_or("only a flow's source can supply items")?;
        let flows = &self.client.get_services().flows;
        Ok(flows.supply_items(flow_id.to_raw(), encode_items(items.into_iter())).await?)
    }

    /// Returns the current value of the parameter `key`, or `None` if it is not set.
    ///
    /// The parameters are this run's own, unless its parent created it with
    /// [`Request::share_params`].
    ///
    /// # Errors
    /// Fails if the value cannot be deserialized as `T`.
    pub async fn param<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let _operation = self.attempt.begin_read();
        let runs = &self.client.get_services().runs;
        let value = retry_indefinitely(|| runs.read_params(&self.attempt.run)).await?.remove(key);
        let value = value.map(|value| value.decode()).transpose();
        Ok(value.map_err(|error| error.with_context(format_args!("the parameter `{key}`")))?)
    }

    /// Durably sets the parameter `key`, or removes it if `value` serializes to `null`. The last
    /// write wins.
    ///
    /// # Errors
    /// Fails if the parameters would exceed 256 KiB in total, or if the attempt has ended.
    pub async fn set_param(&self, key: &str, value: impl Serialize) -> Result {
        let run = &self.attempt.run;
        let command = build_set_param(run.id, Some(run.attempt), key, &value)?;
        drop(value);
        let _operation = self.attempt.begin_operation("set_param").await?;
        Ok(self.attempt.engine().committer.commit_command(run.id.shard(), command).await?)
    }

    /// Returns this run's id, which is the same in every attempt.
    pub fn id(&self) -> RunId {
        RunId::from_raw(self.attempt.run.id)
    }

    /// Returns the id of the run that created this one, or that this one was queued after.
    pub fn parent_id(&self) -> Option<RunId> {
        self.attempt.run.parent.map(|parent_ref| RunId::from_raw(parent_ref.id))
    }

    /// Returns the fully qualified name of this run's activity.
    pub fn activity(&self) -> &str {
        &self.attempt.run.activity
    }

    /// Returns the attempt number, starting at 1. A later attempt always has a higher number, so it
    /// can serve as a fencing token for the activity's side effects. It also increases after a
    /// suspension.
    pub fn attempt(&self) -> u32 {
        self.attempt.run.attempt
    }

    /// Returns the scheduled time, if a schedule started this run. It may be far in the past.
    pub fn scheduled_at(&self) -> Option<jiff::Timestamp> {
        view::get_scheduled_at(&self.attempt.run)
    }

    /// Appends `line` to the run's log, truncated to 4 KiB. Each attempt retains the first and the
    /// last 128 KiB of its log.
    pub fn log(&self, line: impl Into<String>) {
        self.attempt.append_log(limits::truncate_text(line.into()));
    }

    /// Reports that `done` of `total` steps are complete. It is cheap enough to call for every
    /// step.
    pub fn progress(&self, done: u64, total: u64) {
        self.attempt.set_progress(Progress::new(done, total, None));
    }

    /// Returns whether the attempt has been cancelled, has timed out, has been suspended, or has been
    /// released to another worker.
    ///
    /// The future of an async activity is dropped at that point. A blocking activity should poll
    /// this method and return when it is `true`.
    pub fn is_stopped(&self) -> bool {
        self.attempt.is_over()
    }

    /// Returns whether the attempt is ending because the run is being suspended or has a replay mismatch.
    /// The run then continues in a later attempt, so a blocking activity must not undo its work when an
    /// operation fails.
    pub fn is_interrupted(&self) -> bool {
        self.attempt.is_interrupted()
    }

    /// Blocks on an operation, or any other future, from a blocking activity.
    ///
    /// # Panics
    /// Panics in an async activity. Use `.await` there.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        self.attempt.get_worker().runtime.block_on(future.into_future())
    }

    /// Returns the W3C `traceparent` header for requests that this run sends to other services.
    pub fn traceparent(&self) -> String {
        trace::get_current_trace()
            .or_else(|| self.attempt.get_trace())
            .unwrap_or_else(|| trace::get_run_trace(&self.attempt.run))
            .to_traceparent()
    }

    /// Returns the W3C `tracestate` header that accompanies [`Context::traceparent`], if the run's
    /// publisher sent one.
    pub fn tracestate(&self) -> Option<String> {
        Some(self.attempt.get_trace()?.state?.to_string())
    }

    /// Returns the worker's client.
    ///
    /// Runs that it submits are not children of this run, so a later attempt does not reuse them.
    /// Waiting through the client keeps this run's slot occupied.
    pub fn client(&self) -> &Client {
        &self.client
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("id", &self.id()).field("attempt", &self.attempt()).finish()
    }
}
