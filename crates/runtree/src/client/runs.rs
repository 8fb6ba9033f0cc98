//! The client's operations on runs.

use std::collections::BTreeMap;

use futures_util::{Stream, future::BoxFuture};
use runtree_core::{Id, Json, MismatchDecision, Problem, flow::FlowInput};
use runtree_engine::{
    notification::watch::EndedRun,
    services::{
        flows::ItemStream,
        submitter::{AcceptedSubmission, Submission, SubmitRequest},
    },
    view::{Run, RunId},
};
use serde::{Serialize, de::DeserializeOwned};

use super::Client;
use crate::{
    activity::ActivityRef,
    builders::Retry,
    flow::encode_items,
    inspect::{Filter, LogLine, Tree},
    outcome::{Outcome, decode_outcomes, decode_outputs},
    params::build_set_param,
    request::{Request, build_batch_submit_request, build_submit_request},
};

impl Client {
    /// Submits a run of `activity`, and returns its id once it is durable.
    ///
    /// # Errors
    /// Fails if the activity is unknown, a required input field is missing, the input exceeds a
    /// limit, the key was used with a different input, or the state store is nearly full.
    pub fn start<A: ActivityRef>(&self, activity: A, input: A::Input) -> Request<RunId<A::Output>> {
        let client = self.clone();
        Request::new(
            build_submit_request(activity, input),
            |request| client.submit_start(request),
            |ids| Ok(RunId::from_raw(ids[0])),
        )
    }

    /// Like [`Client::start`] for each of `inputs`, but much faster.
    ///
    /// # Errors
    /// One invalid input rejects the whole batch. If the state store fails or a key conflicts
    /// partway through, some runs remain submitted; set [`Request::key`] to make the request safe
    /// to retry.
    pub fn start_all<A: ActivityRef>(
        &self,
        activity: A,
        inputs: impl IntoIterator<Item = A::Input>,
    ) -> Request<Vec<RunId<A::Output>>> {
        let client = self.clone();
        Request::new(
            build_batch_submit_request(activity, inputs),
            |request| client.submit_start(request),
            |ids| Ok(ids.into_iter().map(RunId::from_raw).collect()),
        )
    }

    /// Submits a run, waits for it and returns its output. Dropping the future does not cancel the
    /// run.
    ///
    /// # Errors
    /// Fails as [`Client::start`] does, or with [`CallFailed`](crate::Code::CallFailed) if the run
    /// does not succeed.
    pub fn call<A: ActivityRef>(&self, activity: A, input: A::Input) -> Request<A::Output> {
        let client = self.clone();
        Request::new(
            build_submit_request(activity, input),
            |request| client.submit_call(request),
            |runs| runs[0].decode_output(),
        )
    }

    /// Like [`Client::call`] for each of `inputs`. The first failure cancels the remaining runs.
    pub fn call_all<A: ActivityRef>(
        &self,
        activity: A,
        inputs: impl IntoIterator<Item = A::Input>,
    ) -> Request<Vec<A::Output>> {
        let client = self.clone();
        Request::new(
            build_batch_submit_request(activity, inputs),
            |request| client.submit_call(request),
            decode_outputs,
        )
    }

    /// Submits a run that is deferred until the run `after` has ended, and returns its id. `after`
    /// may have ended already. See [`Request::when`] for the condition.
    pub fn queue<A: ActivityRef, T>(
        &self,
        activity: A,
        input: A::Input,
        after: RunId<T>,
    ) -> Request<RunId<A::Output>, Problem, true> {
        let client = self.clone();
        let parent_id = after.to_raw();
        Request::new(
            build_submit_request(activity, input),
            move |request| client.submit_queue(request, parent_id),
            |id| Ok(RunId::from_raw(id)),
        )
    }

    /// Waits for the run `id` to end. A run that did not succeed is reported as an [`Outcome`], not
    /// as an error. The id of an inbox item refers to the run that will process the item.
    ///
    /// # Errors
    /// Fails immediately if `id` is unknown.
    pub async fn wait<O: DeserializeOwned>(&self, id: RunId<O>) -> Result<Outcome<O>, Problem> {
        Ok(self.wait_all([id]).await?.remove(0))
    }

    /// Like [`Client::wait`] for each of `ids`. Returns the outcomes in the same order.
    pub async fn wait_all<O: DeserializeOwned>(
        &self,
        ids: impl IntoIterator<Item = RunId<O>>,
    ) -> Result<Vec<Outcome<O>>, Problem> {
        let ids = ids.into_iter().map(RunId::to_raw).collect();
        decode_outcomes(self.get_services().runs.wait_for_runs(ids).await?)
    }

    /// Waits until the run `id` and all of its descendants, except detached ones, have ended.
    pub async fn wait_family<O>(&self, id: RunId<O>) -> Result<(), Problem> {
        self.get_services().runs.wait_for_run_tree(id.to_raw()).await
    }

    /// Cancels the run `id` and its started and called descendants. Its queued children are
    /// released or skipped according to their conditions. A run that has ended keeps its status.
    ///
    /// Returns the run, whose status stays `running` until its worker has stopped it.
    pub async fn cancel<O>(&self, id: RunId<O>) -> Result<Run, Problem> {
        self.get_services().runs.cancel_run(id.to_raw()).await
    }

    /// Completes the open manual run `id`: `Ok(output)` makes it succeed, and `Err(message)` makes
    /// it fail. Repeating the call with the same `result` has no effect.
    ///
    /// # Errors
    /// Fails if the run was already completed with a different result.
    pub async fn complete<O: Serialize>(
        &self,
        id: RunId<O>,
        result: Result<O, String>,
    ) -> Result<Run, Problem> {
        let result = match result {
            Ok(output) => {
                Ok(Json::encode(&output).map_err(|error| error.with_context("the output"))?)
            }
            Err(message) => Err(message),
        };
        self.get_services().runs.complete_run(id.to_raw(), result).await
    }

    /// Retries the ended run `id` as a new root run, and returns the new id. The new run reuses everything
    /// that succeeded, at any depth: the results of children, steps and flow items, and consumed signals.
    /// A run has one retry, which a repeated call returns.
    ///
    /// # Errors
    /// Fails with [`RetryModeRequired`](crate::Code::RetryModeRequired) if a `failure` or `always` child
    /// may have undone a result, or if a run with `recoveries = 0` was interrupted. Also fails if the run
    /// has not ended, or if nothing in it has failed and the retry is not [`Retry::from_start`].
    pub fn retry<O>(&self, id: RunId<O>) -> Retry<O> {
        Retry { service: self.get_services().retries.clone(), id, mode: None }
    }

    /// Starts another attempt of the run `id`, which a replay mismatch has blocked, and returns the run.
    /// Without a `decision`, the same mismatch blocks it again.
    pub async fn resume<O>(
        &self,
        id: RunId<O>,
        decision: Option<MismatchDecision>,
    ) -> Result<Run, Problem> {
        self.get_services().runs.resume_run(id.to_raw(), decision).await
    }

    /// Starts `flow` with any number of `items`, which are stored as they are read. `options` is a
    /// JSON object that is merged into the flow's options.
    ///
    /// # Errors
    /// If `items` yields an error, returns that error and creates no run.
    pub fn start_flow<A: ActivityRef, I: Serialize + 'static>(
        &self,
        flow: A,
        options: Json,
        items: impl IntoIterator<Item = Result<I, Problem>, IntoIter: Send> + 'static,
    ) -> Request<RunId<A::Output>> {
        let client = self.clone();
        let items = encode_items(items.into_iter());
        let input = FlowInput { options: Some(options), ..FlowInput::default() };
        let request = Json::encode(&input).map(|input| SubmitRequest {
            will_store_items: true,
            ..SubmitRequest::new(flow.into_target(), vec![input], false)
        });
        Request::new(
            request,
            |request| client.submit_flow(request, input, items),
            |id| Ok(RunId::from_raw(id)),
        )
    }

    /// Streams the item runs of the flow run `flow` that have failed so far or were cancelled
    /// individually.
    pub fn list_failed_items<O>(
        &self,
        flow: RunId<O>,
    ) -> impl Stream<Item = Result<Run, Problem>> + Send + Unpin + use<O> {
        self.get_services().flows.list_failed_items(flow.to_raw())
    }

    /// Submits runs on behalf of another service, and returns them in the same order once they are
    /// durable. Only `external` activities are allowed.
    ///
    /// # Errors
    /// One invalid submission rejects the whole batch. If a key conflicts, other submissions that
    /// have keys may remain committed; resubmitting those returns the existing runs.
    pub async fn accept_submissions(
        &self,
        submissions: Vec<Submission>,
    ) -> Result<Vec<AcceptedSubmission>, Problem> {
        self.get_services().submitter.accept_submissions(submissions).await
    }

    /// Returns the current state of the run `id`. Fails if `id` is unknown.
    pub async fn show<O>(&self, id: RunId<O>) -> Result<Run, Problem> {
        self.inspect().get_run(id.to_raw()).await
    }

    /// Waits for the run `id` to end, and returns its final state. Fails immediately if `id` is
    /// unknown.
    pub async fn wait_for_run<O>(&self, id: RunId<O>) -> Result<Run, Problem> {
        self.inspect().wait_for_run(id.to_raw()).await
    }

    /// Returns the run `id` with its descendants.
    ///
    /// # Errors
    /// Fails if their inputs and outputs exceed 256 MiB in total.
    /// [`Inspector::get_tree_summary`](crate::inspect::Inspector::get_tree_summary) has no such
    /// limit.
    pub async fn tree<O>(&self, id: RunId<O>) -> Result<Tree, Problem> {
        self.inspect().build_tree(id.cast(), false).await
    }

    /// Returns the log lines of all attempts of the run `id`.
    pub async fn logs<O>(&self, id: RunId<O>) -> Result<Vec<LogLine>, Problem> {
        self.inspect().get_logs(id.to_raw()).await
    }

    /// Streams the retained runs that match `filter`, newest first. The stream reads lazily.
    pub fn list(
        &self,
        filter: Filter,
    ) -> impl Stream<Item = Result<Run, Problem>> + Send + Unpin + use<> {
        self.inspect().list_runs(filter)
    }

    /// Returns the parameters of the run `id`: its own, or those that it shares with its parent.
    pub async fn get_params<O>(&self, id: RunId<O>) -> Result<BTreeMap<String, Json>, Problem> {
        let services = self.get_services();
        let run = services.engine.reader.read_run(id.to_raw()).await?;
        services.runs.read_params(&run).await
    }

    /// Like [`Context::set_param`](crate::Context::set_param), for the run `id`.
    pub async fn set_param<O>(
        &self,
        id: RunId<O>,
        key: &str,
        value: impl Serialize,
    ) -> Result<(), Problem> {
        let command = build_set_param(id.to_raw(), None, key, &value)?;
        self.get_services()
            .engine
            .committer
            .commit_with_timeout(command.run_id.shard(), command)
            .await
    }

    // These methods are not generic, so their futures are compiled once instead of per activity.

    fn submit_start(self, request: SubmitRequest) -> BoxFuture<'static, Result<Vec<Id>, Problem>> {
        Box::pin(async move { self.get_services().submitter.start_runs(request).await })
    }

    fn submit_call(
        self,
        request: SubmitRequest,
    ) -> BoxFuture<'static, Result<Vec<EndedRun>, Problem>> {
        Box::pin(async move { self.get_services().submitter.call_runs(request).await })
    }

    fn submit_queue(
        self,
        request: SubmitRequest,
        parent_id: Id,
    ) -> BoxFuture<'static, Result<Id, Problem>> {
        Box::pin(async move { self.get_services().submitter.queue_run(request, parent_id).await })
    }

    fn submit_flow(
        self,
        request: SubmitRequest,
        input: FlowInput,
        items: ItemStream<'static>,
    ) -> BoxFuture<'static, Result<Id, Problem>> {
        Box::pin(async move { self.get_services().flows.start_flow(request, input, items).await })
    }
}
