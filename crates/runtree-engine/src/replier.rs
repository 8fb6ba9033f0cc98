//! Sends ended runs to the AMQP publishers that requested a reply.
//!
//! Each reply is attempted once. The run's timer resends any reply that is dropped here.

use std::sync::Arc;

use futures_util::future::join_all;
use runtree_core::{Code, Json, ReplyTo, Run, reply::RecordReplies, schema::RecordKind};
use runtree_storage::Broker;
use tokio::sync::Semaphore;

use crate::{
    Result,
    backlog_gauge::BacklogGauge,
    encoding,
    error_log::ErrorLogThrottle,
    reader::{Reader, get_inline_payload},
    view,
};

/// The permits for replies in flight, which bound their memory. A small reply takes one.
const MAX_IN_FLIGHT: u32 = 1_024;
/// Replies are dropped while this many runs are in the backlog.
const MAX_BACKLOG_COUNT: usize = 16 * MAX_IN_FLIGHT as usize;
/// Workers are slowed at this backlog, well before replies are dropped.
const BACKPRESSURE_COUNT: usize = 2 * MAX_IN_FLIGHT as usize;
/// The permits for a run with an external payload, so that at most 64 such runs are in memory.
const LARGE_REPLY_PERMITS: u32 = MAX_IN_FLIGHT / 64;
/// Under RabbitMQ's limit of 16 MiB for a message.
const MAX_REPLY_BYTES: usize = 15 << 20;

pub struct Replier {
    broker: Arc<dyn Broker>,
    reader: Reader,
    backlog: BacklogGauge,
    permits: Semaphore,
    error_log: ErrorLogThrottle,
    /// Separate from `error_log`, which successful replies to other queues would keep resetting.
    rejection_log: ErrorLogThrottle,
}

impl Replier {
    pub fn new(broker: Arc<dyn Broker>, reader: Reader) -> Self {
        Self {
            broker,
            reader,
            backlog: BacklogGauge::default(),
            permits: Semaphore::new(MAX_IN_FLIGHT as usize),
            error_log: ErrorLogThrottle::default(),
            rejection_log: ErrorLogThrottle::default(),
        }
    }

    pub async fn flush(&self) {
        self.backlog.wait_until_below(1).await;
    }

    /// Applies backpressure, so that runs do not end faster than their replies are sent, which
    /// would make their resend timers fire.
    pub async fn wait_for_capacity(&self) {
        self.backlog.wait_for_capacity(BACKPRESSURE_COUNT).await;
    }

    /// Sends the replies of `run` in the background. `commit_result` gets the command that records
    /// them.
    pub fn send_replies(
        self: &Arc<Self>,
        run: Arc<Run>,
        commit_result: impl FnOnce(RecordReplies) + Send + 'static,
    ) {
        if self.backlog.get() >= MAX_BACKLOG_COUNT {
            return;
        }
        self.backlog.add(1);
        let replier = self.clone();
        tokio::spawn(async move {
            let send_result = replier.send_to_recipients(run, commit_result).await;
            replier.error_log.log_result("replying", &send_result);
            replier.backlog.subtract(1);
        });
    }

    async fn send_to_recipients(
        &self,
        run: Arc<Run>,
        commit_result: impl FnOnce(RecordReplies),
    ) -> Result<()> {
        let (Some(broker), Some(pending_replies)) =
            (self.broker.get_reply_sender(), &run.pending_replies)
        else {
            return Ok(());
        };
        let is_small = [RecordKind::Input, RecordKind::Output]
            .iter()
            .all(|kind| get_inline_payload(*kind, &run).is_some());
        let _permits =
            self.permits.acquire_many(if is_small { 1 } else { LARGE_REPLY_PERMITS }).await;
        let mut command = RecordReplies {
            run_id: run.id,
            completed_recipients: Vec::new(),
            was_nacked: false,
            nack_count: pending_replies.nack_count,
        };
        let run_views = self.reader.read_run_views(std::slice::from_ref(&run), false).await;
        if let Err(error) = &run_views
            && !matches!(error.code(), Code::Unreadable | Code::UnknownRun)
        {
            return Err(error.clone());
        }
        let send_reply = async |recipient: &ReplyTo| {
            let run_view = &run_views.as_ref().map_err(Clone::clone)?[0];
            let (content_type, body) = encode_reply(run_view, recipient.is_msgpack)?;
            broker.send_reply(recipient, content_type, &body).await
        };
        let mut send_result = Ok(());
        let results = join_all(pending_replies.recipients.iter().map(send_reply)).await;
        for (recipient, result) in pending_replies.recipients.iter().zip(results) {
            match &result {
                Ok(()) => command.completed_recipients.push(recipient.clone()),
                Err(error) if error.is_transient() => send_result = result,
                // A queue may drain, and an operator may grant the permission.
                Err(error) if matches!(error.code(), Code::OverLimit | Code::Denied) => {
                    command.was_nacked = true;
                    self.rejection_log.log_result("replying to a queue", &result);
                }
                Err(error) => {
                    tracing::warn!(run = %run.id, "dropping an undeliverable reply: {error}");
                    command.completed_recipients.push(recipient.clone());
                }
            }
        }
        if command.was_nacked || !command.completed_recipients.is_empty() {
            commit_result(command);
        }
        send_result
    }
}

/// Returns the content type and body of a reply. The input is omitted if the body would exceed
/// [`MAX_REPLY_BYTES`]. It falls back to JSON if the body is still too large, or has a number that
/// MessagePack cannot represent.
fn encode_reply(run: &view::Run, is_msgpack: bool) -> Result<(&'static str, Vec<u8>)> {
    let encode = |run: &view::Run, is_msgpack| {
        encoding::encode_document(run, is_msgpack)
            .or_else(|_| encoding::encode_document(run, false))
    };
    let mut encoded = encode(run, is_msgpack)?;
    for is_msgpack in [is_msgpack, false] {
        let (_, encoded_body) = &encoded;
        if encoded_body.len() > MAX_REPLY_BYTES {
            encoded = encode(&view::Run { input: Json::null(), ..run.clone() }, is_msgpack)?;
        }
    }
    Ok(encoded)
}
