//! What a run sends to other runs and to inboxes. Each request is matched with those of earlier
//! attempts by its target and its value, so a replay repeats none.

use runtree_core::{Id, Json, Problem, limits};
use runtree_engine::{
    services::{
        inboxes::{PushRequest, PushResult},
        signals::{SignalReceipt, SignalRequest, SignalTarget},
        submitter::SubmitRequest,
    },
    view::RunId,
};
use serde::Serialize;

use super::Context;
use crate::{
    activity::ActivityRef,
    builders::{Push, SendSignal},
    error::Error,
    request::{Request, build_submit_request},
};

/// Hashes `target`, and `key` if there is one or else `values`.
fn compute_identity<'a>(
    target: &[&str],
    key: Option<&str>,
    values: impl Iterator<Item = &'a Json>,
) -> Id {
    let digests = match key {
        Some(key) => vec![key.into(), String::new()],
        None => Vec::from_iter(values.map(|value| value.compute_digest().to_string())),
    };
    Id::from_name_parts(&Vec::from_iter(
        target.iter().copied().chain(digests.iter().map(String::as_str)),
    ))
}

impl Context {
    /// Like [`Client::send_signal`](crate::Client::send_signal). A later attempt does not send the
    /// signal again.
    pub fn send_signal<O>(
        &self,
        id: RunId<O>,
        name: &str,
        value: impl Serialize,
    ) -> SendSignal<Error> {
        self.build_signal(SignalTarget::Run(id.cast()), name, &value)
    }

    /// Like [`Client::send_signal_by_key`](crate::Client::send_signal_by_key). A later attempt does
    /// not send the signal again.
    pub fn send_signal_by_key(
        &self,
        activity: impl ActivityRef,
        run_key: &str,
        name: &str,
        value: impl Serialize,
    ) -> SendSignal<Error> {
        let target =
            SignalTarget::Key { activity: activity.into_target(), run_key: run_key.into() };
        self.build_signal(target, name, &value)
    }

    fn build_signal(
        &self,
        target: SignalTarget,
        name: &str,
        value: &impl Serialize,
    ) -> SendSignal<Error> {
        let cx = self.clone();
        SendSignal::new(target, name, value, |request| Box::pin(cx.send_signal_once(request)))
    }

    async fn send_signal_once(self, mut request: SignalRequest) -> Result<SignalReceipt, Problem> {
        request.scope = Some(self.attempt.run.get_scope().into());
        let (activity, run_key) = match &request.target {
            SignalTarget::Run(run_id) => {
                ("", self.attempt.resolve_stable_id(run_id.to_raw()).await?.to_string())
            }
            SignalTarget::Key { activity, run_key } => {
                (activity.get_written_name(), run_key.clone())
            }
        };
        let target = [activity, &run_key, &request.name];
        let identity =
            compute_identity(&target, request.key.as_deref(), [&request.value].into_iter());
        let send = async |key| {
            let mut request = request.clone();
            request.key.get_or_insert(key);
            Json::encode(&self.client.get_services().signals.send_signal(request).await?)
        };
        self.attempt.perform_once("send_signal", identity, send).await?.decode()
    }

    /// Like [`Client::push`](crate::Client::push). A later attempt does not push the item again.
    pub fn push(&self, inbox: &str, item: impl Serialize) -> Push<PushResult, Error> {
        self.push_all(inbox, [item]).into_single()
    }

    /// Like [`Client::push_all`](crate::Client::push_all). A later attempt does not push the same
    /// list of items again.
    pub fn push_all(
        &self,
        inbox: &str,
        items: impl IntoIterator<Item: Serialize>,
    ) -> Push<Vec<PushResult>, Error> {
        let cx = self.clone();
        Push::new(inbox, items, |requests| Box::pin(cx.push_once(requests)))
    }

    async fn push_once(self, requests: Vec<PushRequest>) -> Result<Vec<PushResult>, Problem> {
        let Some(first) = requests.first() else { return Ok(Vec::new()) };
        // The items count even with a key, so that a conflict with that key is still reported.
        let target = [&first.inbox, first.key.as_deref().unwrap_or_default()];
        let identity =
            compute_identity(&target, None, requests.iter().map(|request| &request.item));
        let push = async |key: String| {
            let mut requests = requests.clone();
            for (index, request) in requests.iter_mut().enumerate() {
                request.key.get_or_insert_with(|| limits::format_indexed_key(&key, index, true));
            }
            Json::encode(&self.client.accept_items(requests).await?)
        };
        self.attempt.perform_once("push", identity, push).await?.decode()
    }

    /// Like [`Client::queue`](crate::Client::queue): the new run is a child of `after`. A later
    /// attempt does not queue it again.
    pub fn queue_after<A: ActivityRef, T>(
        &self,
        activity: A,
        input: A::Input,
        after: RunId<T>,
    ) -> Request<RunId<A::Output>, Error, true> {
        let cx = self.clone();
        let parent_id = after.to_raw();
        Request::new(
            build_submit_request(activity, input),
            move |request| Box::pin(cx.queue_once(request, parent_id)),
            |id| Ok(RunId::from_raw(id)),
        )
    }

    async fn queue_once(self, request: SubmitRequest, parent_id: Id) -> Result<Id, Problem> {
        let (parent_text, when_text) = (parent_id.to_string(), request.when.to_string());
        let target = [&parent_text, &when_text, request.target.get_written_name()];
        let identity = compute_identity(&target, request.key.as_deref(), request.inputs.iter());
        let queue = async |key| {
            let mut request = request.clone();
            request.key.get_or_insert(key);
            Json::encode(&self.client.get_services().submitter.queue_run(request, parent_id).await?)
        };
        self.attempt.perform_once("queue", identity, queue).await?.decode()
    }
}
