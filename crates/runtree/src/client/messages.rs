//! The client's operations on signals, the items of inboxes, and rejected AMQP messages.

use futures_util::{Stream, future::BoxFuture};
use runtree_engine::{
    Result,
    ingress::{MessageProcessor, RejectedMessage, RetrySummary},
    services::{
        inboxes::{InboxItem, ItemSelection, PushRequest, PushResult},
        signals::{SignalReceipt, SignalRequest, SignalTarget},
    },
    view::RunId,
};
use serde::Serialize;

use super::Client;
use crate::{
    activity::ActivityRef,
    builders::{Push, SendSignal},
};

impl Client {
    /// Sends the signal `name` to the run `id`, or to its latest retry, and returns once it is durable.
    /// The signal is kept until the run [consumes](crate::Context::wait_for_signal) it.
    ///
    /// # Errors
    /// Fails if the run is unknown, has ended, or has 1,000 unconsumed signals, or if `value` exceeds the
    /// size limit.
    pub fn send_signal<O>(&self, id: RunId<O>, name: &str, value: impl Serialize) -> SendSignal {
        self.build_signal(SignalTarget::Run(id.cast()), name, &value)
    }

    /// Like [`Client::send_signal`], to the root of `activity` that has the idempotency key `run_key`.
    /// If that root does not exist yet, the signal is kept for 24 hours.
    pub fn send_signal_by_key(
        &self,
        activity: impl ActivityRef,
        run_key: &str,
        name: &str,
        value: impl Serialize,
    ) -> SendSignal {
        let target =
            SignalTarget::Key { activity: activity.into_target(), run_key: run_key.into() };
        self.build_signal(target, name, &value)
    }

    fn build_signal(&self, target: SignalTarget, name: &str, value: &impl Serialize) -> SendSignal {
        let signals = self.get_services().signals.clone();
        SendSignal::new(target, name, value, |request| {
            Box::pin(async move { signals.send_signal(request).await })
        })
    }

    /// Sends a signal on behalf of another service. Only runs of `external` activities are allowed.
    pub fn accept_signal(&self, request: SignalRequest) -> BoxFuture<'_, Result<SignalReceipt>> {
        Box::pin(self.get_services().signals.accept_signal(request))
    }

    /// Pushes `item` to `inbox`. Once the item is durable, returns where the inbox's rules have
    /// routed it.
    ///
    /// # Errors
    /// Fails if the inbox is not declared or is full, or if the item exceeds the size limit.
    pub fn push(&self, inbox: &str, item: impl Serialize) -> Push<PushResult> {
        self.push_all(inbox, [item]).into_single()
    }

    /// Like [`Client::push`] for each of `items`, but much faster.
    ///
    /// # Errors
    /// One invalid item rejects the whole batch. If the state store fails or a key conflicts
    /// partway through, some items remain stored; set [`Push::key`] to make the push safe to
    /// retry.
    pub fn push_all(
        &self,
        inbox: &str,
        items: impl IntoIterator<Item: Serialize>,
    ) -> Push<Vec<PushResult>> {
        let client = self.clone();
        Push::new(inbox, items, |requests| {
            Box::pin(async move { client.accept_items(requests).await })
        })
    }

    /// Like [`Client::push_all`], for `requests` that were received from another service.
    pub fn accept_items(
        &self,
        requests: Vec<PushRequest>,
    ) -> BoxFuture<'_, Result<Vec<PushResult>>> {
        Box::pin(self.get_services().inboxes.push_all(requests))
    }

    /// Streams the items of `inbox` that match `selection`, oldest first. The stream reads lazily.
    pub fn list_items(
        &self,
        inbox: &str,
        selection: ItemSelection,
    ) -> impl Stream<Item = Result<InboxItem>> + Send + Unpin + use<> {
        self.get_services().inboxes.list_items(inbox, selection)
    }

    /// Moves the selected items from `source_inbox` to the end of `target_inbox`, which may be the
    /// same inbox, and returns where each item was routed.
    ///
    /// The target's rules apply unless `skip_rules` is `true`. An item that is consumed
    /// concurrently is omitted.
    pub async fn move_items(
        &self,
        source_inbox: &str,
        selection: ItemSelection,
        target_inbox: &str,
        skip_rules: bool,
    ) -> Result<Vec<PushResult>> {
        self.get_services()
            .inboxes
            .move_items(source_inbox, selection, target_inbox, skip_rules)
            .await
    }

    /// Permanently deletes the selected items of `inbox`, and returns their count.
    pub async fn remove_items(&self, inbox: &str, selection: ItemSelection) -> Result<usize> {
        self.get_services().inboxes.remove_items(inbox, selection).await
    }

    /// Returns the oldest rejected AMQP messages, at most `limit`, and leaves them in their queue.
    ///
    /// # Errors
    /// Fails on the embedded store.
    pub async fn list_rejected_messages(&self, limit: u16) -> Result<Vec<RejectedMessage>> {
        MessageProcessor::new(self.get_services()).list_rejected(limit).await
    }

    /// Resubmits the rejected messages whose routing key is `activity`, or all of them if it is
    /// `None`. A message that is rejected again stays in the queue, with its new reason.
    pub async fn retry_rejected_messages(&self, activity: Option<&str>) -> Result<RetrySummary> {
        MessageProcessor::new(self.get_services()).retry_rejected(activity).await
    }

    /// Deletes the rejected messages whose routing key is `activity`, or all of them if it is
    /// `None`. Returns their count.
    pub async fn remove_rejected_messages(&self, activity: Option<&str>) -> Result<usize> {
        MessageProcessor::new(self.get_services()).remove_rejected(activity).await
    }
}
