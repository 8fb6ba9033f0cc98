//! Replies to the publishers of a run, with at-least-once delivery.
//!
//! The commit that ends the run requests the replies as an effect, and sets a retry timer in case
//! its process crashes before sending them.

use std::sync::Arc;

use crate::{
    schema::{ReplyTo, Run},
    transaction::{Command, Transaction},
    types::{Code, Id, Millis, Problem, limits::MAX_REPLY_RECIPIENTS},
};

/// How long a process has to send the replies before another one does.
const INITIAL_RETRY_INTERVAL_MS: Millis = 10_000;
/// The interval doubles with each nack, up to this.
const MAX_RETRY_INTERVAL_MS: Millis = 5 * 60 * 1_000;
/// Enough to reach [`MAX_RETRY_INTERVAL_MS`] without overflow.
const MAX_DOUBLING_COUNT: u8 = 8;

/// Adds `recipient`, if there is one, to an existing `run`. Returns the updated run.
pub(crate) fn add_reply_recipient(
    tx: &mut Transaction,
    run: Arc<Run>,
    recipient: Option<&ReplyTo>,
) -> Result<Arc<Run>, Problem> {
    let Some(recipient) = recipient else { return Ok(run) };
    let recipients = run.pending_replies.as_ref().map_or(&[][..], |replies| &replies.recipients);
    if recipients.contains(recipient) {
        return Ok(run);
    }
    if recipients.len() >= MAX_REPLY_RECIPIENTS {
        return Err(Code::OverLimit.with_message(format!(
            "run {} already has {MAX_REPLY_RECIPIENTS} pending replies, which is the limit",
            run.id
        )));
    }
    let mut run = Run::clone(&run);
    let replies = run.pending_replies.get_or_insert_default();
    replies.recipients.push(recipient.clone());
    replies.nack_count = 0;
    if run.status.is_final() {
        schedule_replies(tx, &mut run);
    }
    Ok(tx.write_run(run))
}

/// Requests the pending replies of an ended `run`, if it has any, and resets their retry timer.
pub(crate) fn schedule_replies(tx: &mut Transaction, run: &mut Run) {
    let Some(replies) = &mut run.pending_replies else { return };
    let interval_ms = INITIAL_RETRY_INTERVAL_MS << replies.nack_count.min(MAX_DOUBLING_COUNT);
    tx.remove_timer(replies.retry_at, run.id);
    replies.retry_at = tx.now() + interval_ms.min(MAX_RETRY_INTERVAL_MS);
    tx.add_timer(replies.retry_at, run.id);
    tx.request_replies(run.id);
}

/// Records the outcome of sending a run's replies.
pub struct RecordReplies {
    pub run_id: Id,
    /// The recipients whose reply was confirmed, or can never be delivered.
    pub completed_recipients: Vec<ReplyTo>,
    /// A queue has rejected a reply. It is retried for as long as the run is retained.
    pub was_nacked: bool,
    /// The run's nack count when the replies were sent, so that overlapping sends count once.
    pub nack_count: u8,
}

impl Command for RecordReplies {
    type Output = ();

    fn apply(&self, tx: &mut Transaction) -> Result<(), Problem> {
        let Some(run) = tx.read_run(self.run_id) else { return Ok(()) };
        let mut run = Run::clone(&run);
        let Some(mut replies) = run.pending_replies.take() else { return Ok(()) };
        replies.recipients.retain(|recipient| !self.completed_recipients.contains(recipient));
        if self.was_nacked && self.nack_count == replies.nack_count {
            replies.nack_count = replies.nack_count.saturating_add(1);
        }
        if replies.recipients.is_empty() {
            tx.remove_timer(replies.retry_at, run.id);
        } else {
            run.pending_replies = Some(replies);
        }
        tx.write_run(run);
        Ok(())
    }
}
