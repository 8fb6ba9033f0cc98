//! The builders that `push`, `send_signal` and `retry` return.

use std::marker::PhantomData;

use futures_util::future::BoxFuture;
use runtree_core::{Json, Problem, limits, retry::RetryMode};
use runtree_engine::{
    services::{
        inboxes::{PushRequest, PushResult, build_push_requests},
        retry::RetryService,
        signals::{SignalReceipt, SignalRequest, SignalTarget},
    },
    view::RunId,
};
use serde::Serialize;

type SendFn<R, T> = Box<dyn FnOnce(R) -> BoxFuture<'static, Result<T, Problem>> + Send>;

/// A request to push items to an inbox. Optionally set a key, then await it.
#[must_use = "a push does nothing until it is awaited"]
pub struct Push<T, E = Problem> {
    requests: Result<Vec<PushRequest>, Problem>,
    is_batch: bool,
    send: SendFn<Vec<PushRequest>, Vec<PushResult>>,
    /// Converts the results to the output of `push` or `push_all`.
    convert: fn(Vec<PushResult>) -> T,
    error_type: PhantomData<fn() -> E>,
}

impl<E> Push<Vec<PushResult>, E> {
    pub(crate) fn new(
        inbox: &str,
        items: impl IntoIterator<Item: Serialize>,
        send: impl FnOnce(Vec<PushRequest>) -> BoxFuture<'static, Result<Vec<PushResult>, Problem>>
        + Send
        + 'static,
    ) -> Self {
        let items = items.into_iter().map(|item| Json::encode(&item)).collect::<Result<_, _>>();
        let requests = items.map(|items| build_push_requests(inbox, items));
        Self {
            requests,
            is_batch: true,
            send: Box::new(send),
            convert: |results| results,
            error_type: PhantomData,
        }
    }

    /// Converts a push of a list with one item.
    pub(crate) fn into_single(self) -> Push<PushResult, E> {
        let Self { requests, send, error_type, .. } = self;
        Push {
            requests,
            is_batch: false,
            send,
            convert: |mut results| results.remove(0),
            error_type,
        }
    }
}

impl<T, E> Push<T, E> {
    /// Sets an idempotency key: for at least 24 hours, pushes with the same key and inbox create
    /// one item.
    ///
    /// Reusing the key with a different item is an error. In a batch, the items get the keys
    /// `key/1`, `key/2` and so on.
    pub fn key(mut self, key: &str) -> Self {
        for (request, index) in self.requests.iter_mut().flatten().zip(0..) {
            request.key = Some(limits::format_indexed_key(key, index, self.is_batch));
        }
        self
    }
}

impl<T: 'static, E: From<Problem>> IntoFuture for Push<T, E> {
    type Output = Result<T, E>;
    type IntoFuture = BoxFuture<'static, Result<T, E>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { requests, send, convert, .. } = self;
        Box::pin(async move { Ok(convert(send(requests?).await?)) })
    }
}

/// A request to send a signal. Optionally set a key, then await it.
#[must_use = "a signal is not sent until it is awaited"]
pub struct SendSignal<E = Problem> {
    request: Result<SignalRequest, Problem>,
    send: SendFn<SignalRequest, SignalReceipt>,
    error_type: PhantomData<fn() -> E>,
}

impl<E> SendSignal<E> {
    pub(crate) fn new(
        target: SignalTarget,
        name: &str,
        value: &impl Serialize,
        send: impl FnOnce(SignalRequest) -> BoxFuture<'static, Result<SignalReceipt, Problem>>
        + Send
        + 'static,
    ) -> Self {
        let value = Json::encode(value).map_err(|error| error.with_context("the signal's value"));
        let request = value.map(|value| SignalRequest::new(target, name, value));
        Self { request, send: Box::new(send), error_type: PhantomData }
    }

    /// Sets an idempotency key of at most 512 bytes: a run receives one signal for each name and
    /// key, and the first value wins.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        if let Ok(request) = &mut self.request {
            request.key = Some(key.into());
        }
        self
    }
}

impl<E: From<Problem>> IntoFuture for SendSignal<E> {
    type Output = Result<SignalReceipt, E>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { request, send, .. } = self;
        Box::pin(async move { Ok(send(request?).await?) })
    }
}

/// A request to retry a run. Optionally set a mode, then await it for the new run's id.
#[must_use = "a retry does nothing until it is awaited"]
pub struct Retry<O> {
    pub(crate) service: RetryService,
    pub(crate) id: RunId<O>,
    pub(crate) mode: Option<RetryMode>,
}

impl<O> Retry<O> {
    /// Reuses the results even if a compensation may have undone them, or if a run with
    /// `recoveries = 0` was interrupted and will execute again.
    pub fn keep_results(self) -> Self {
        self.mode(Some(RetryMode::KeepResults))
    }

    /// Reuses nothing: the run and all of its children execute again.
    pub fn from_start(self) -> Self {
        self.mode(Some(RetryMode::FromStart))
    }

    /// Sets the mode, where `None` is the default: reuse results, and fail if that may be unsafe.
    pub fn mode(self, mode: Option<RetryMode>) -> Self {
        Self { mode, ..self }
    }
}

impl<O> IntoFuture for Retry<O> {
    type Output = Result<RunId<O>, Problem>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let (service, id, mode) = (self.service, self.id.to_raw(), self.mode);
        Box::pin(async move { service.retry_run(id, mode).await.map(RunId::from_raw) })
    }
}
