//! Sends a signal.

use std::sync::Arc;

use super::mailbox::{KEY_PAGE_COUNT, attach_mailbox, read_mailbox, write_mailbox};
use crate::{
    schema::{Mailbox, Payload, Record, RecordKind, Run, Signal, derive_mailbox_id},
    suspension::wake_run,
    transaction::{Command, RUN_OVERHEAD_BYTES, Transaction},
    types::{
        Code, Id, Json, Problem, Status,
        limits::{EARLY_SIGNAL_TTL_MS, MAX_UNCONSUMED_SIGNALS},
    },
};

/// The largest value that is stored in the mailbox's record, which is rewritten for each signal.
const MAX_INLINE_BYTES: usize = 128;

/// Derives the topic on which a running attempt of `run_id` learns of a signal `name`.
pub fn derive_signal_topic_id(run_id: Id, name: &str) -> Id {
    Id::from_name_parts(&[&run_id.to_string(), name])
}

/// Adds a signal to the mailbox of a run, or of its latest retry.
pub struct SendSignal {
    pub run_id: Id,
    /// `run_id` is derived from an activity and a key, so the run may not exist yet.
    pub is_addressed_by_key: bool,
    pub name: Arc<str>,
    pub value: Json,
    /// The idempotency key. A sender that has none passes a random one.
    pub key: String,
}

#[derive(Debug)]
pub struct SentSignal {
    /// The recipient. `None` if it does not exist yet.
    pub run: Option<Arc<Run>>,
    /// A signal with the same name and key was sent before.
    pub is_duplicate: bool,
}

impl SendSignal {
    fn find_recipient(&self, tx: &mut Transaction) -> Result<Option<Arc<Run>>, Problem> {
        let Some(mut run) = tx.read_run(self.run_id) else {
            tx.check_run_readable(self.run_id)?;
            if !self.is_addressed_by_key {
                return Err(self.run_id.to_not_found_error());
            }
            if tx.read_expecting_absent(RecordKind::IdempotencyKey.to_key(self.run_id)).is_some() {
                return Err(Code::WrongStatus.with_message(format!(
                    "run {} has ended and was deleted, so it cannot receive a signal",
                    self.run_id
                )));
            }
            return Ok(None);
        };
        while let Some(retry) = run.metadata().retried_as.and_then(|id| tx.read_run(id)) {
            run = retry;
        }
        Ok(Some(run))
    }

    fn check_recipient(&self, run: &Run) -> Result<(), Problem> {
        let reason = if run.status.is_final() {
            format!("has ended as {}", run.status)
        } else if run.is_built_in() || run.metadata().is_manual {
            "has no code, because it is a flow or is manual".into()
        } else {
            return Ok(());
        };
        Err(Code::WrongStatus.with_message(format!(
            "run {} {reason}, so it cannot receive the signal `{}`",
            run.id, self.name
        )))
    }

    fn append_signal(&self, tx: &mut Transaction, mailbox_id: Id, mailbox: &mut Mailbox) {
        let sequence_number = mailbox.next_sequence_number;
        mailbox.next_sequence_number += 1;
        let value = if self.value.as_str().len() <= MAX_INLINE_BYTES {
            Payload::Inline(self.value.clone())
        } else {
            let key = RecordKind::SignalValue.to_page_key(mailbox_id, sequence_number);
            tx.write_record(key, Record::Payload(self.value.clone()));
            Payload::External
        };
        let name = self.name.clone();
        let signal = Signal { name, sequence_number, value, sent_at: tx.now(), is_rejected: false };
        mailbox.signals.push(signal);
    }

    fn notify_recipient(&self, tx: &mut Transaction, run: &Run) {
        match run.get_suspension() {
            Some(suspension) if suspension.conditions.signal_names.contains(&self.name) => {
                wake_run(tx, run.clone());
            }
            None if run.status == Status::Running => {
                tx.notify_topic(derive_signal_topic_id(run.id, &self.name))
            }
            _ => {}
        }
    }
}

impl Command for SendSignal {
    type Output = SentSignal;

    fn apply(&self, tx: &mut Transaction) -> Result<SentSignal, Problem> {
        // The usual mailbox is requested before any error, so that one round trip loads both.
        read_mailbox(tx, derive_mailbox_id(self.run_id));
        let run = self.find_recipient(tx)?;
        let owner_id = run.as_ref().map_or(self.run_id, |run| run.get_origin_id());
        let mailbox_id = derive_mailbox_id(owner_id);
        let mut mailbox = read_mailbox(tx, mailbox_id)
            .map_or_else(|| Mailbox { owner_id, ..Mailbox::default() }, Arc::unwrap_or_clone);

        let digest = Id::from_name_parts(&[&self.name, &self.key]);
        let page = u32::from(digest.as_bytes()[0]) % KEY_PAGE_COUNT;
        let page_key = RecordKind::SignalKeys.to_page_key(mailbox_id, page);
        let mut digests = Vec::new();
        if mailbox.key_pages & (1 << page) != 0
            && let Some(Record::SignalKeys(stored_digests)) = tx.read_record(page_key)
        {
            digests.extend_from_slice(stored_digests);
        }
        if digests.contains(&digest) {
            return Ok(SentSignal { run, is_duplicate: true });
        }
        if let Some(run) = &run {
            self.check_recipient(run)?;
        }
        if mailbox.signals.len() >= MAX_UNCONSUMED_SIGNALS {
            return Err(Code::OverLimit.with_message(format!(
                "run {} has {MAX_UNCONSUMED_SIGNALS} unconsumed signals, which is the limit",
                run.map_or(self.run_id, |run| run.id)
            )));
        }

        digests.push(digest);
        tx.write_record(page_key, Record::SignalKeys(Arc::new(digests)));
        mailbox.key_pages |= 1 << page;
        self.append_signal(tx, mailbox_id, &mut mailbox);
        if let Some(expires_at) = mailbox.expires_at.take() {
            tx.remove_timer(expires_at, mailbox_id);
        }
        if let Some(run) = &run {
            self.notify_recipient(tx, run);
            if let Some(owner) = tx.read_run(owner_id) {
                attach_mailbox(tx, &owner);
            }
        } else {
            let expires_at = tx.now() + EARLY_SIGNAL_TTL_MS;
            mailbox.expires_at = Some(expires_at);
            tx.add_timer(expires_at, mailbox_id);
        }
        write_mailbox(tx, mailbox_id, mailbox);
        Ok(SentSignal { run, is_duplicate: false })
    }

    fn estimate_size_bytes(&self) -> usize {
        RUN_OVERHEAD_BYTES + self.value.as_str().len()
    }
}
