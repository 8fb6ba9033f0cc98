//! The builder that `start`, `call` and `queue` return.

use std::time::Duration;

use futures_util::future::BoxFuture;
use runtree_core::{Json, Problem, When};
use runtree_engine::services::submitter::{SubmitRequest, add_input_number};

use crate::activity::ActivityRef;

type SubmitFn<T, E> =
    Box<dyn FnOnce(Result<SubmitRequest, Problem>) -> BoxFuture<'static, Result<T, E>> + Send>;

/// A request to create one or more runs. Set its options, then await it to submit it.
///
/// It resolves to `Result<T, E>`. `QUEUE` is `true` for a request from `queue`, which also has
/// [`Request::when`].
#[must_use = "a request does nothing until it is awaited"]
pub struct Request<T, E = Problem, const QUEUE: bool = false> {
    /// An error in encoding the input is reported when the request is awaited.
    request: Result<SubmitRequest, Problem>,
    submit: SubmitFn<T, E>,
}

pub(crate) fn build_submit_request<A: ActivityRef>(
    activity: A,
    input: A::Input,
) -> Result<SubmitRequest, Problem> {
    let input = Json::encode(&input).map_err(|error| error.with_context("the input"))?;
    Ok(SubmitRequest::new(activity.into_target(), vec![input], false))
}

pub(crate) fn build_batch_submit_request<A: ActivityRef>(
    activity: A,
    inputs: impl IntoIterator<Item = A::Input>,
) -> Result<SubmitRequest, Problem> {
    let encode =
        |(index, input)| Json::encode(&input).map_err(|error| add_input_number(error, index));
    let inputs = inputs.into_iter().enumerate().map(encode).collect::<Result<_, _>>()?;
    Ok(SubmitRequest::new(activity.into_target(), inputs, true))
}

impl<T, E, const QUEUE: bool> Request<T, E, QUEUE> {
    /// Creates a request. Awaiting it calls `submit`, and then `convert` on the untyped result.
    pub(crate) fn new<R: 'static>(
        request: Result<SubmitRequest, Problem>,
        submit: impl FnOnce(SubmitRequest) -> BoxFuture<'static, Result<R, Problem>> + Send + 'static,
        convert: impl FnOnce(R) -> Result<T, Problem> + Send + 'static,
    ) -> Self
    where
        E: From<Problem>,
    {
        let submit = |request: Result<SubmitRequest, Problem>| -> BoxFuture<'static, Result<T, E>> {
            let submission = request.map(submit);
            Box::pin(async move { Ok(convert(submission?.await?)?) })
        };
        Self { request, submit: Box::new(submit) }
    }

    fn update_request(mut self, update: impl FnOnce(&mut SubmitRequest)) -> Self {
        if let Ok(request) = &mut self.request {
            update(request);
        }
        self
    }

    /// Sets an idempotency key of at most 512 bytes: requests with the same key and activity create
    /// one run.
    ///
    /// The key of a root run is retained for at least 24 hours, and reusing it with a different
    /// input is an error. The key of a child is scoped to its parent, and the first input wins. In
    /// a batch, the runs get the keys `key/1`, `key/2` and so on.
    pub fn key(self, key: impl Into<String>) -> Self {
        self.update_request(|request| request.key = Some(key.into()))
    }

    /// Keeps the run `scheduled` for `delay`. For a queued run, the delay starts when the run is
    /// released. Default: no delay.
    pub fn delay(self, delay: Duration) -> Self {
        self.update_request(|request| request.delay = delay)
    }

    /// Gives the run high priority: like a child, it is dispatched before other root runs.
    pub fn priority(self) -> Self {
        self.update_request(|request| request.is_high_priority = true)
    }

    /// Sets the timeout of each attempt of the run, overriding the activity's timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.update_request(|request| request.timeout = Some(timeout))
    }

    /// Sets the scope in which the activity names of the run and its children are resolved.
    /// Default: the parent's scope, or the activity's if there is no parent.
    pub fn scope(self, scope: &str) -> Self {
        self.update_request(|request| request.scope = Some(scope.trim_matches('/').into()))
    }

    /// Lets a child read and write its parent's [parameters](crate::Context::param). The request
    /// fails if the run has no parent or is detached.
    pub fn share_params(self) -> Self {
        self.update_request(|request| request.shares_params = true)
    }

    /// Makes a started or queued child the root of a new run tree, which is cancelled and deleted
    /// independently. A `call` with this option fails.
    pub fn detached(self) -> Self {
        self.update_request(|request| request.is_detached = true)
    }
}

impl<T, E> Request<T, E, true> {
    /// Sets which outcomes of the parent release the run. Default: [`When::Success`].
    pub fn when(self, when: When) -> Self {
        self.update_request(|request| request.when = when)
    }
}

impl<T, E, const QUEUE: bool> IntoFuture for Request<T, E, QUEUE> {
    type Output = Result<T, E>;
    type IntoFuture = BoxFuture<'static, Result<T, E>>;

    fn into_future(self) -> Self::IntoFuture {
        (self.submit)(self.request)
    }
}
