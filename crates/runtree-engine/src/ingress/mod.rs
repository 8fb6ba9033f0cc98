//! Creates runs, inbox items and signals from the messages that other services publish.
//!
//! A message is acknowledged once its run, item or signal is durable in the state store, or once its
//! copy is in the queue of rejected messages.

mod consumer;
mod rejected;
mod signals;
mod submission;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use futures_util::future::join_all;
use runtree_core::{Code, Problem, ReplyTo};
use runtree_storage::{InboundConsumer, InboundMessage, Ingress, ReplySender};
use serde_json::{Value, json};

pub use self::{
    consumer::run_consumer,
    rejected::{RejectedMessage, RetrySummary},
};
use crate::{
    Result, encoding,
    engine::Engine,
    services::{
        Services,
        catalog::Catalog,
        deferred_exchanges::DeferredExchanges,
        inboxes::{InboxService, PushResult},
        signals::{SignalReceipt, SignalService},
        submitter::{AcceptedSubmission, SubmittedRun, Submitter},
    },
};

/// The task that reads the connection may be queued on the thread that parses a batch. If it cannot
/// run for two heartbeats, the connection is dropped and the messages are delivered again.
const MAX_BYTES_BETWEEN_YIELDS: usize = 1 << 20;

/// What a valid message requests.
enum MessageKind {
    Run,
    Item,
    Signal,
}

/// The run, item or signal that a message created.
enum AcceptedMessage {
    Run(SubmittedRun),
    Item(PushResult),
    Signal(SignalReceipt),
}

/// Turns external messages into runs, items and signals, and manages those that it rejects.
#[derive(Clone)]
pub struct MessageProcessor {
    engine: Arc<Engine>,
    exchanges: Arc<DeferredExchanges>,
    submitter: Submitter,
    inboxes: Arc<InboxService>,
    catalog: Arc<Catalog>,
    signals: SignalService,
}

impl MessageProcessor {
    pub fn new(services: &Services) -> Self {
        Self {
            engine: services.engine.clone(),
            exchanges: services.exchanges.clone(),
            submitter: services.submitter.clone(),
            inboxes: services.inboxes.clone(),
            catalog: services.catalog.clone(),
            signals: services.signals.clone(),
        }
    }

    /// Commits each message in `batch`. Returns one result for each, in order.
    async fn submit_messages(
        &self,
        batch: Vec<&InboundMessage>,
    ) -> Result<Vec<Result<AcceptedMessage>>> {
        let mut submissions = Vec::new();
        let mut push_requests = Vec::new();
        let mut signal_requests = Vec::new();
        let max_payload = self.engine.namespace.get_max_payload();
        let reply_sender = self.engine.broker.get_reply_sender();
        let mut parse_message = |message: &InboundMessage| -> Result<MessageKind> {
            if let Some((reply_sender, queue)) = reply_sender.zip(message.reply_to()) {
                reply_sender.check_reply_queue(queue)?;
            }
            if message.is_signal() {
                signal_requests
                    .push(catch_parser_panic(|| signals::parse_signal(message, max_payload))?);
                return Ok(MessageKind::Signal);
            }
            let parse_result =
                catch_parser_panic(|| submission::parse_submission(message, max_payload));
            if message.is_item() {
                push_requests.push(submission::convert_to_push_request(parse_result?)?);
                Ok(MessageKind::Item)
            } else {
                submissions.push(parse_result?);
                Ok(MessageKind::Run)
            }
        };
        let mut parse_results = Vec::with_capacity(batch.len());
        let mut bytes_since_yield = 0;
        for message in batch {
            parse_results.push(parse_message(message));
            bytes_since_yield += message.body().len();
            if bytes_since_yield >= MAX_BYTES_BETWEEN_YIELDS {
                bytes_since_yield = 0;
                tokio::task::yield_now().await;
            }
        }

        let item_bytes = push_requests.iter().map(|request| request.item.as_str().len()).sum();
        self.engine.admit(item_bytes).await?;
        let signal_groups = self.group_by_recipient(signal_requests).await?;
        let prepared = self.submitter.prepare_submissions(submissions).await?;
        let mut run_results = self.submitter.commit_submissions(prepared).await.into_iter();
        let mut item_results = self.inboxes.push_each(push_requests).await.into_iter();
        let mut signal_results = self.commit_signals(signal_groups).await.into_iter();
        let results = parse_results.into_iter().filter_map(|parse_result| match parse_result {
            Ok(MessageKind::Item) => Some(item_results.next()?.map(AcceptedMessage::Item)),
            Ok(MessageKind::Run) => Some(run_results.next()?.map(AcceptedMessage::Run)),
            Ok(MessageKind::Signal) => Some(signal_results.next()?.map(AcceptedMessage::Signal)),
            Err(error) => Some(Err(error)),
        });
        Ok(results.collect())
    }
}

/// A poison message that makes a parser panic would otherwise stop every consumer in turn.
fn catch_parser_panic<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(parse))
        .unwrap_or_else(|_| Err(Code::InvalidInput.with_message("the message cannot be parsed")))
}

/// Whether the state store caused `error`, and not the message.
fn is_store_error(error: &Problem) -> bool {
    error.is_transient() || error.code() == Code::Denied
}

/// Dead-letters the messages of `batch` whose result is an error, and acknowledges all. Returns the
/// number of rejected messages. After an error of the state store it rejects none, and fails.
async fn acknowledge_batch<T>(
    ingress: &dyn Ingress,
    subscription: &dyn InboundConsumer,
    batch: &[InboundMessage],
    results: &[Result<T>],
) -> Result<usize> {
    let mut failures = Vec::new();
    let has_failures = results.iter().any(Result::is_err);
    for (message, result) in batch.iter().zip(results) {
        match result {
            // Acknowledge it immediately: dead-lettering may fail or be slow, and an accepted
            // message must not be redelivered.
            Ok(_) if has_failures => subscription.ack(message, false).await?,
            Ok(_) => {}
            Err(error) => failures.push((message, error)),
        }
    }
    if let Some((_, error)) = failures.iter().find(|(_, error)| is_store_error(error)) {
        return Err(Problem::clone(error));
    }
    let rejections: Vec<_> =
        failures.iter().map(|(message, error)| (*message, error.to_string())).collect();
    rejected::store_rejected(ingress, &rejections).await?;
    // One cumulative acknowledgement covers every message that is still unacknowledged.
    if let Some(last_unacknowledged) = failures.last().map(|(message, _)| *message).or(batch.last())
    {
        subscription.ack(last_unacknowledged, true).await?;
    }
    Ok(failures.len())
}

/// Builds the reply to a message with `result`. Returns `None` if a run will send the reply.
fn build_immediate_reply(result: &Result<AcceptedMessage>) -> Option<Value> {
    match result {
        Ok(AcceptedMessage::Run((id, None))) => Some(json!(AcceptedSubmission::removed(*id))),
        Ok(AcceptedMessage::Item(PushResult { id, reason: Some(reason), .. })) => Some(json!({
            "id": id,
            "status": "set_aside",
            "error": {"kind": Code::InvalidInput, "message": reason},
        })),
        Ok(AcceptedMessage::Signal(SignalReceipt { run, duplicate })) => {
            Some(json!({"status": "accepted", "run": run, "duplicate": duplicate}))
        }
        Ok(_) => None,
        // The same fields as a failed run has, so that a publisher can handle both alike.
        Err(error) => Some(json!({
            "status": "rejected",
            "error": {"kind": error.code(), "message": error.to_string()},
        })),
    }
}

/// Replies to the messages of `batch` that have a reply address and that no run will reply to.
/// `is_selected` chooses them by their result.
async fn send_immediate_replies(
    reply_sender: &dyn ReplySender,
    batch: &[InboundMessage],
    results: &[Result<AcceptedMessage>],
    is_selected: fn(&Result<AcceptedMessage>) -> bool,
) {
    let mut replies = Vec::new();
    for (message, result) in batch.iter().zip(results) {
        if is_selected(result)
            && let Some(document) = build_immediate_reply(result)
            && let Some(address) = submission::parse_reply_address(message)
            && reply_sender.check_reply_queue(&address.queue).is_ok()
        {
            replies.push((address, document));
        }
    }
    let send_reply = async |(address, document): (ReplyTo, Value)| {
        let (content_type, body) = encoding::encode_document(&document, address.is_msgpack)?;
        reply_sender.send_reply(&address, content_type, &body).await
    };
    let send_results = join_all(replies.into_iter().map(send_reply)).await;
    if let Some(error) = send_results.into_iter().find_map(Result::err) {
        tracing::warn!("cannot send the reply to a submitted message: {error}");
    }
}
