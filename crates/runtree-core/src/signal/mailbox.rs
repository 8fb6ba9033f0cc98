//! Reads, expires and deletes mailboxes.

use std::sync::Arc;

use crate::{
    schema::{Mailbox, Payload, Record, RecordKind, Run},
    transaction::Transaction,
    types::{Id, Millis},
};

/// The digests of idempotency keys are spread over this many pages, so that a signal rewrites few.
pub(super) const KEY_PAGE_COUNT: u32 = u64::BITS;

pub(super) fn read_mailbox(tx: &mut Transaction, mailbox_id: Id) -> Option<Arc<Mailbox>> {
    match tx.read_record(RecordKind::Mailbox.to_key(mailbox_id))? {
        Record::Mailbox(mailbox) => Some(mailbox.clone()),
        _ => None,
    }
}

pub(super) fn write_mailbox(tx: &mut Transaction, mailbox_id: Id, mailbox: Mailbox) {
    tx.write_record(RecordKind::Mailbox.to_key(mailbox_id), Record::Mailbox(Arc::new(mailbox)));
}

/// Notes in the record of `owner` that its mailbox must be deleted with it.
pub(super) fn attach_mailbox(tx: &mut Transaction, owner: &Run) {
    if !owner.metadata().has_mailbox {
        let mut owner = owner.clone();
        owner.metadata_mut().has_mailbox = true;
        tx.write_run(owner);
    }
}

/// Handles the timer of the mailbox `id`, which received signals before its run existed. Does
/// nothing if `id` is not that of a mailbox.
pub(crate) fn expire_mailbox(tx: &mut Transaction, id: Id, due_at: Millis) {
    let Some(Record::Mailbox(mailbox)) = tx.read_expecting_absent(RecordKind::Mailbox.to_key(id))
    else {
        return;
    };
    if mailbox.expires_at != Some(due_at) {
        return;
    }
    let owner_id = mailbox.owner_id;
    match tx.read_run(owner_id) {
        Some(owner) => attach_mailbox(tx, &owner),
        None => delete_mailbox(tx, id),
    }
}

pub(crate) fn delete_mailbox(tx: &mut Transaction, mailbox_id: Id) {
    let Some(mailbox) = read_mailbox(tx, mailbox_id) else { return };
    for signal in mailbox.signals.iter().filter(|signal| signal.value == Payload::External) {
        tx.delete_record(RecordKind::SignalValue.to_page_key(mailbox_id, signal.sequence_number));
    }
    for page in (0..KEY_PAGE_COUNT).filter(|page| mailbox.key_pages & (1 << page) != 0) {
        tx.delete_record(RecordKind::SignalKeys.to_page_key(mailbox_id, page));
    }
    if let Some(expires_at) = mailbox.expires_at {
        tx.remove_timer(expires_at, mailbox_id);
    }
    tx.delete_record(RecordKind::Mailbox.to_key(mailbox_id));
}
